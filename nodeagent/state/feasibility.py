"""Whether any host could ever run a task, and what is in the way, in a sentence.

Applying a command rests on `never_fits`, so a change in its verdict needs a new feature level.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from nodeagent.errors import Reason
from nodeagent.state.fit import Need, Obstacle, Room, lasting_obstacle
from nodeagent.wording import count, listed

NAMED_HOSTS = 2
NAMED_ENTRIES = 4
_IRRELEVANT = (Obstacle.OTHER_NODE, Obstacle.UNLISTED, Obstacle.NOT_HEAD, Obstacle.NEVER_HEAD)

Verdicts = list[tuple[Room, Obstacle | None]]


def _size(size: int) -> str:
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB")
    return f"{round(size / unit, 2):g} {name}"


def _wants(need: Need) -> list[str]:
    wants = []
    if need.all_gpus:
        wants.append(f"all {need.gpus} GPUs" if need.gpus > 1 else "every GPU")
    elif need.gpus:
        gpus = count(need.gpus, f"{need.gpu_model} GPU" if need.gpu_model else "GPU")
        wants.append(f"{gpus} of {_size(need.gpu_memory)}" if need.gpu_memory else gpus)
    if need.cpus:
        wants.append(count(need.cpus, "CPU"))
    if need.memory:
        wants.append(f"{_size(need.memory)} of memory")
    if ports := sorted({port for port, _ in need.ports}):
        wants.append(f"port {ports[0]}" if len(ports) == 1 else count(len(ports), "port"))
    return wants


def _entries(need: Need) -> str:
    few = len(need.hosts) <= NAMED_ENTRIES
    return listed(sorted(need.hosts)) if few else f"the {len(need.hosts)} listed"


def describe(need: Need) -> str:
    where = "the head" if need.head else need.node or "one host"
    if need.nodes > 1:
        where = f"each of {need.nodes} hosts"
    if need.hosts and not (need.head or need.node):
        where += f" out of {_entries(need)}"
    having = [f"{key}={value}" for key, value in need.labels]
    having += [f"the same {need.same}"] if need.same else []
    where += f" with {listed(having)}" if having else ""
    return f"needs {listed(_wants(need)) or ('Docker' if need.container else 'room')} on {where}"


def tally(need: Need, verdicts: Verdicts, reserved_for: str | None = None) -> str:
    names: defaultdict[Obstacle | None, list[str]] = defaultdict(list)
    for room, verdict in verdicts:
        if verdict not in _IRRELEVANT:
            names[verdict].append(room.host.name)
    parts: list[str] = []
    # Once a part has said "hosts", a bare number will do in the next.
    counted = bool(names.pop(None, None))
    if counted:
        most = max(map(len, by_label(need, unhindered(verdicts))))
        shared = f" with the same {need.same}" if need.same and most > 1 else ""
        parts.append(f"only {count(most, 'host')}{shared} would do")
    for verdict, hosts in sorted(names.items(), key=lambda item: (-len(item[1]), min(item[1]))):
        assert verdict is not None
        if len(hosts) <= (1 if counted else NAMED_HOSTS):
            who = listed(sorted(hosts))
        elif counted:
            who = str(len(hosts))
        else:
            who, counted = count(len(hosts), "host"), True
        singular, plural = verdict.value
        part = f"{who} {plural if len(hosts) > 1 else singular}"
        if verdict is Obstacle.GPUS_TAKEN and len(_wants(need)) > 1:
            part += " GPUs"
        if verdict is Obstacle.PORT_TAKEN and len({port for port, _ in need.ports}) > 1:
            part = part.replace("that port", _ports_taken(need, verdicts))
        parts.append(f"{part} for job {reserved_for}" if verdict is Obstacle.RESERVED else part)
    return ", ".join(parts) or _no_candidate(need, verdicts)


def _ports_taken(need: Need, verdicts: Verdicts) -> str:
    rooms = (room for room, verdict in verdicts if verdict is Obstacle.PORT_TAKEN)
    ports = sorted({port for room in rooms for port, _ in need.ports & room.ports})
    if not ports:  # Only preemptible tasks have them, and are in the way of their like.
        return "one of those ports"
    return f"{'ports' if len(ports) > 1 else 'port'} {listed(map(str, ports), NAMED_ENTRIES)}"


def _no_candidate(need: Need, verdicts: Verdicts) -> str:
    unlisted = [room for room, verdict in verdicts if verdict is Obstacle.UNLISTED]
    if need.node and unlisted:
        return f"{need.node} is not among its hosts ({_entries(need)})"
    for room in unlisted:
        if need.head and room.presence.head_epoch is not None:
            return f"the head, {room.host.name}, is not among its hosts ({_entries(need)})"
    if unlisted and len(unlisted) == len(verdicts):
        which = f" ({_entries(need)})" if need.head else ""
        return f"none of its hosts{which} is in the cluster"
    if need.head and need.hosts and verdicts:
        return f"none of its hosts ({_entries(need)}) can be head"
    if need.head:
        return f"{need.node} is not the head" if need.node else "there is no head"
    return f"there is no host named {need.node}" if need.node else "the cluster has no hosts"


def unhindered(verdicts: Verdicts) -> list[Room]:
    return [room for room, verdict in verdicts if verdict is None]


def never_fits(need: Need, rooms: Iterable[Room]) -> Reason | None:
    verdicts = [(room, lasting_obstacle(need, room.host)) for room in rooms]
    if enough(need, unhindered(verdicts)):
        return None
    return Reason("no_host_can_run", f"{describe(need)}: {tally(need, verdicts)}")


def enough(need: Need, rooms: Collection[Room]) -> bool:
    """Whether the task, or its whole gang, would find hosts among these."""
    if need.same is None or len(rooms) < need.nodes:
        return len(rooms) >= need.nodes
    return any(len(group) >= need.nodes for group in by_label(need, rooms))


def by_label(need: Need, rooms: Iterable[Room]) -> list[list[Room]]:
    groups: defaultdict[str | None, list[Room]] = defaultdict(list)
    for room in rooms:
        groups[room.host.facts.labels.get(need.same) if need.same else None].append(room)
    return list(groups.values())

"""`status`: problems first, then the cluster, then its nodes."""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import click
from click.decorators import pass_meta_key

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import Json, age_of, json_option, paragraph, remark, show_json, with_age
from nodeagent.ctl.table import table
from nodeagent.wording import count

WATCH_EVERY = 1.0
MAX_REMARKS_OF_A_KIND = 5
GPUS_SHOWN_UNASKED = 32
NODES_SHOWN_UNASKED = 20
TROUBLED_NODES_SHOWN = 12
_UNWELL = ("suspect", "failed")


@click.command()
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
@click.option(
    "-a",
    "--all",
    "all_nodes",
    is_flag=True,
    help=f"List every node, even beyond {NODES_SHOWN_UNASKED}.",
)
@click.option("--gpus", is_flag=True, help=f"List every GPU, even beyond {GPUS_SHOWN_UNASKED}.")
@json_option
@click.pass_obj
def status(
    client: AgentConnection, watch: bool, all_nodes: bool, gpus: bool, as_json: bool
) -> None:
    """Show the head, quorum, nodes, GPUs, jobs, and whatever is wrong."""
    answer = client.get(route("status"))
    if not watch:
        return show_json(answer) if as_json else _show(answer, all_nodes, gpus)
    while True:
        if as_json:
            click.echo(json.dumps(answer))
        else:
            click.clear() if sys.stdout.isatty() else click.echo()
            _show(answer, all_nodes, gpus)
        time.sleep(WATCH_EVERY)
        answer = client.patiently(lambda: client.get(route("status")), remark)


@pass_meta_key("feature_rows")
def _show(
    feature_rows: Callable[[Json], Iterable[tuple[str, str]]],
    status: Json,
    all_nodes: bool,
    all_gpus: bool,
) -> None:
    _remarks(status["problems"], "!", "red")
    if status["cluster"] is None:
        return
    if status["problems"]:
        click.echo()
    head, nodes = status["head"], status["nodes"]
    gpus = [(node, gpu) for node in nodes if node["state"] != "left" for gpu in node["gpus"]]
    jobs = ", ".join(f"{number} {state}" for state, number in status["jobs"].items() if number)
    standbys = status["standbys"]
    waiting = ", ".join(standbys) if len(standbys) <= 4 else count(len(standbys), "host")
    caps = ", ".join(f"{owner} {cap}" for owner, cap in status["gpu_caps"].items())
    jobs = (jobs or "none") + (f", {age_of(status['as_of'])}" if status.get("as_of") else "")
    unknown = sum(not _is_known(gpu, status["work_known"]) for _, gpu in gpus)
    doubt = f", {unknown} unknown" if 0 < unknown < len(gpus) else ""
    rows = {
        "Cluster": f"{status['cluster']}, seen from {status['node']}",
        "Head": (f"{head['name']} (epoch {head['epoch']})" if head else "none")
        + (f"; standing by: {waiting}" if standbys else ""),
        "Quorum": _quorum(status),
        "Nodes": ", ".join(
            f"{n} {state}" for state, n in Counter(n["state"] for n in nodes).items()
        ),
        "GPUs": f"{_free(gpus, status)} of {len(gpus)} free{doubt}" if gpus else "",
        "GPU caps": caps,
        "Jobs": jobs if status["work_known"] else "unknown, since no voter answers",
    }
    for heading, text in (*rows.items(), *feature_rows(status)):
        if text:
            paragraph(f"{heading:<9}{text}", 9)
    click.echo()
    headings = ("NODE", "ADDRESS", "STATE", "ROLE", "TASKS", "FREE GPUS", "LABELS")
    shown = nodes if all_nodes or len(nodes) <= NODES_SHOWN_UNASKED else _notable(status)
    table(headings, [_node_row(node, status) for node in shown])
    if others := Counter(node["state"] for node in nodes if node not in shown):
        states = ", ".join(f"{number} {state}" for state, number in others.items())
        paragraph(f"Not listed: {states}. --all lists every node.")
    if gpus and (all_gpus or len(gpus) <= GPUS_SHOWN_UNASKED):
        click.echo()
        gpu_table([node for node in nodes if node["state"] != "left"], status["work_known"])
    if status["warnings"]:
        click.echo()
        _remarks(status["warnings"], "Note:", "yellow")


def _notable(status: Json) -> list[Json]:
    """Nodes in trouble, then the head and the voters, so that the problems stay on the screen."""
    named = {problem["node"] for problem in status["problems"]}
    head = status["head"]["name"] if status["head"] else None
    troubled = [n for n in status["nodes"] if n["name"] in named or n["state"] in _UNWELL]
    troubled.sort(key=lambda node: node["state"] not in _UNWELL)
    del troubled[TROUBLED_NODES_SHOWN:]
    leading = [node for node in status["nodes"] if node["voter"] or node["name"] == head]
    return troubled + [node for node in leading if node not in troubled]


def _remarks(items: list[Json], mark: str, colour: str) -> None:
    seen: Counter[str] = Counter()
    for item in items:
        seen[item["code"]] += 1
        if seen[item["code"]] <= MAX_REMARKS_OF_A_KIND:
            paragraph(f"{mark} {with_age(item)}", len(mark) + 1, fg=colour)
    for code, number in seen.items():
        if (more := number - MAX_REMARKS_OF_A_KIND) > 0:
            paragraph(f"{mark} {more} more like that ({code}); see --json.", fg=colour)


def _quorum(status: Json) -> str:
    if not status["quorum"]:
        return "lost"
    voters = count(sum(node["voter"] for node in status["nodes"]), "voter")
    return f"yes, with {voters}; can bear {count(status['bearable_failures'], 'failure')}"


def _free(gpus: list[tuple[Json, Json]], status: Json) -> int | str:
    known = [(node, gpu) for node, gpu in gpus if _is_known(gpu, status["work_known"])]
    return sum(_is_free(*pair) for pair in known) if known else "?"


def _is_known(gpu: Json, work_known: bool) -> bool:
    return work_known and bool(gpu.get("use_known", True))


def _is_free(node: Json, gpu: Json) -> bool:
    usable = node["state"] in ("alive", "suspect") and not node["draining"]
    return bool(usable and gpu["healthy"] and not gpu["job"] and not gpu["foreign"])


def _node_row(node: Json, status: Json) -> list[object]:
    roles = {
        "head": status["head"] and status["head"]["name"] == node["name"],
        "standby": node["name"] in status["standbys"],
        "voter": node["voter"],
    }
    free = _free([(node, gpu) for gpu in node["gpus"]], status)
    models = "/".join(dict.fromkeys(gpu["model"].removeprefix("NVIDIA ") for gpu in node["gpus"]))
    return [
        node["name"],
        node["address"],
        "draining" if node["draining"] and node["state"] == "alive" else node["state"],
        ", ".join(role for role, held in roles.items() if held),
        f"{node['tasks']}{'?' if status.get('as_of') else ''}" if status["work_known"] else "?",
        f"{free} of {len(node['gpus'])} {models}" if models else None,
        " ".join(f"{key}={value}" for key, value in node["labels"].items()),
    ]


def gpu_table(nodes: list[Json], work_known: bool = True) -> None:
    def gib(mib: int | None) -> str:
        return "?" if mib is None else f"{mib / 1024:.1f}"

    def holder(gpu: Json) -> str | None:
        if not _is_known(gpu, work_known):
            return f"job {gpu['job']}?" if gpu["job"] else "?"
        if gpu["job"]:
            return f"job {gpu['job']}"
        return f"outside: {gpu['foreign']}" if gpu["foreign"] else None

    def troubles(node: Json, gpu: Json) -> Iterator[str]:
        drain = gpu.get("drained")
        if gpu["fault"] and not (drain and drain["code"] == gpu["fault"]["code"]):
            yield f"fault: {gpu['fault']['code']}"
        if drain:
            yield "drained"
        rests = (rest for rest in node.get("rests", ()) if not rest["on_trial"])
        if any(rest["gpu"] in (None, gpu["uuid"]) for rest in rests):
            yield "resting"

    rows = [
        [
            node["name"],
            gpu.get("index"),
            gpu["uuid"][:12],
            gpu["model"],
            "?" if gpu["use_percent"] is None else f"{gpu['use_percent']}%",
            f"{gib(gpu['memory_used_mib'])} of {gib(gpu['memory_mib'])} GiB",
            ", ".join(filter(None, (*troubles(node, gpu), holder(gpu)))) or None,
        ]
        for node in nodes
        for gpu in node["gpus"]
    ]
    table(("NODE", "GPU", "UUID", "MODEL", "USE", "MEMORY", "HELD BY"), rows)

"""How quickly jobs are taken and started, with three voters and three hosts that run tasks."""

import functools
import time
from collections.abc import Callable, Iterator

from bench.bell import Bell
from bench.crowd import CLIENTS, clients
from bench.figures import Figure, Target
from bench.systems.agents import WAITING_JOB, Nodeagent
from bench.systems.base import Scheduler
from bench.systems.nomad import Nomad
from bench.systems.packaged import Packaged
from nodeagent.client import Client
from tests.system.testbed import BUSYBOX, kernel
from tests.waiting import wait_for

BATCH = 200
SWEEP = 10_000
NOMAD_CLIENTS = (8, 32, 64)
ROUND_SECONDS = 3.0
REST_SECONDS = 0.2


def until_rung(bell: Bell, start: Callable[[], object]) -> float:
    """Milliseconds."""
    time.sleep(REST_SECONDS)
    began = time.monotonic()
    start()
    return 1000 * (bell.wait()[0] - began)


def start_times(system: Scheduler, rounds: int) -> list[float]:
    with Bell(system.network.folder) as bell:
        return list(_starts(system, bell, rounds))


def _starts(system: Scheduler, bell: Bell, rounds: int) -> Iterator[float]:
    """Through three hosts in turn. The first through each opens connections, and is left out."""
    endpoints = [system.endpoint(host) for host in system.hosts[:3]]
    before = system.succeeded()
    for number in range(3 + rounds):
        taken = until_rung(bell, functools.partial(system.submit, endpoints[number % 3], bell.ring))
        system.await_successes(before + number + 1)
        if number >= 3:
            yield taken


def submit(rounds: int) -> list[Figure]:
    ours, theirs = _each(start_times, rounds)
    return [Figure("Submit over HTTP → process runs", "ms", ours, theirs, Target(0.25))]


def packaged(rounds: int) -> list[Figure]:
    """The two take turns, so that a drift in the machine's speed falls on both."""
    with Packaged(3) as system, Nomad(clients=3) as nomad, Bell(system.shared) as bell:
        pairs = zip(_starts(system, bell, rounds), _starts(nomad, bell, rounds), strict=True)
        ours, theirs = map(list, zip(*pairs, strict=True))
    title = "Submit over HTTP → process runs, under systemd"
    return [Figure(title, "ms", ours, {"Nomad": theirs}, Target(0.25))]


def container(rounds: int) -> list[Figure]:
    ours, theirs = [], []
    with Nodeagent(3, docker=True) as system, Bell(system.network.folder) as bell:
        volume = f"{bell.path}:{bell.path}"
        for number in range(3 + rounds):
            host = system.hosts[number % 3]
            keys = {"image": BUSYBOX, "volumes": [volume]}
            start = functools.partial(
                system.submit, system.endpoint(host), bell.ring, False, **keys
            )
            ours.append(until_rung(bell, start))
            system.await_successes(number + 1)
            words = ("docker", f"--host=unix://{host.docker_socket}", "run", "-d", "--network=host")
            by_hand = (*words, "-v", volume, BUSYBOX, "/bin/sh", "-c", bell.ring)
            theirs.append(until_rung(bell, functools.partial(kernel.run, *by_hand)))
            wait_for(lambda engine=host.engine: not engine.containers(), "its end")
    peers = {"`docker run -d`": theirs[3:]}
    return [Figure("Submit over HTTP → container runs", "ms", ours[3:], peers, Target(1, 50))]


def _rate(system: Scheduler, count: int = CLIENTS) -> float:
    began = time.monotonic()
    done = clients(system, system.write, seconds=ROUND_SECONDS, count=count)
    return done / (time.monotonic() - began)


def throughput(rounds: int) -> list[Figure]:
    ours, theirs = _each(lambda system, rounds: [_rate(system) for _ in range(rounds)], rounds)
    title = f"Jobs durably accepted, {CLIENTS} clients"
    return [Figure(title, "/s", ours, theirs, Target(10), more_is_better=True)]


def sweep(rounds: int) -> list[Figure]:
    """The two take turns, so that a drift in the machine's speed falls on both."""
    ours, theirs = map(
        list, zip(*((_sweep_rate(), _best_of_nomad()) for _ in range(rounds)), strict=True)
    )
    title = f"{SWEEP:,} different jobs through `submit_many`, durably accepted"
    return [Figure(title, "/s", ours, {"Nomad's best": theirs}, Target(10), more_is_better=True)]


def _sweep_rate() -> float:
    with Nodeagent(3) as system:
        follower = next(host for host in system.hosts if host is not system.leader())
        script = system.network.folder / "train.py"
        script.write_text("loss = model(batch).sum()  # A line of a script.\n" * 200)
        jobs = [
            WAITING_JOB
            | {
                "command": ["python3", script, f"--seed={n}"],
                "name": f"seed-{n}",
                "env": {"RUN": n},
            }
            for n in range(SWEEP)
        ]
        with Client(system.cluster[follower.name].socket) as client:
            began = time.monotonic()
            client.submit_many(jobs)
            seconds = time.monotonic() - began
        for agent in system.cluster:
            agent.kill()
        for host in system.hosts:
            system.launch(host)
        system.settle()
        assert system.status()["jobs"]["pending"] == SWEEP, "jobs were lost with the agents"
        return SWEEP / seconds


def _best_of_nomad() -> float:
    """It has no request for several jobs, so it is given ever more clients, each time afresh."""
    rates = []
    for count in NOMAD_CLIENTS:
        with Nomad(clients=3) as nomad:
            rates.append(_rate(nomad, count))
    return max(rates)


def batch(rounds: int) -> list[Figure]:
    def seconds(system: Scheduler) -> float:
        with Bell(system.network.folder) as bell:
            before, began = system.succeeded(), time.monotonic()
            clients(system, lambda to: system.submit(to, bell.ring), BATCH)
            # Only then is the system asked, since a list of jobs costs it time.
            for _ in range(BATCH):
                bell.wait()
            system.await_successes(before + BATCH)
            return time.monotonic() - began

    # A new cluster for each round, since Nomad would still be clearing up after the last.
    each = [_each(lambda system, _: [seconds(system)], 1) for _ in range(rounds)]
    ours, theirs = [one[0] for one, _ in each], [other["Nomad"][0] for _, other in each]
    return [Figure(f"{BATCH} trivial jobs, all done", "s", ours, {"Nomad": theirs}, Target(0.25))]


def _each(
    measure: Callable[[Scheduler, int], list[float]], rounds: int
) -> tuple[list[float], dict[str, list[float]]]:
    """One after the other, so that they do not compete for the CPUs."""
    samples = {}
    for system in (Nodeagent(3), Nomad(clients=3)):
        with system:
            samples[system.name] = measure(system, rounds)
    return samples.pop("nodeagent"), samples

"""What the demo does, checks and says."""

import contextlib
import os
import shlex
import signal
import sys
import time
from pathlib import Path

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import Json, say
from nodeagent.ctl.table import table
from nodeagent.demo.cluster import DemoCluster, until
from nodeagent.errors import Refusal

HEAD, STANDBY, OBSERVER = "node-1", "node-2", "node-5"
HEAD_PRIORITIES = {HEAD: 1, STANDBY: 1, "node-3": 0, "node-4": 0, OBSERVER: 0}
COUNT = 'n=0; while :; do n=$((n + 1)); echo "$$ $n"; sleep 0.2; done'


def run_demo(keep: bool) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    cluster = DemoCluster(HEAD_PRIORITIES)
    try:
        _show_failover(cluster)
        if keep:
            _stay_up(cluster)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        cluster.close()
    _heading("All agents and jobs are stopped, and their folder is removed.")


def _heading(text: str) -> None:
    click.echo()
    say(text, bold=True)


def _show_failover(cluster: DemoCluster) -> None:
    observer = cluster.client(OBSERVER)
    say(f"Starting five agents on loopback. {HEAD} and {STANDBY} may be head.", bold=True)
    _form_cluster(cluster)
    first = _show_cluster(observer)

    _heading("Starting a job on each node, which counts five times a second.")
    jobs = {
        name: observer.post(route("jobs"), {"command": ["sh", "-c", COUNT], "node": name})["id"]
        for name in HEAD_PRIORITIES
    }
    before = {name: _count_beyond(observer, job, 0) for name, job in jobs.items()}

    _heading(f"Killing the agent of the head, {HEAD}, with SIGKILL, and submitting a job at once.")
    killed_at = time.monotonic()
    cluster.kill(HEAD)
    new_job = observer.post(route("jobs"), {"command": ["echo", "hello"]})["id"]
    times = {"A new job was accepted": time.monotonic() - killed_at}
    done = until(lambda: _if_succeeded(observer, new_job), "the new job")
    times[f"It had run to its end on {done['tasks'][0]['node']}"] = time.monotonic() - killed_at
    head = until(lambda: _head_after(observer, first["head"]["epoch"]), "a new head")
    times[f"{head['name']} was head, with epoch {head['epoch']}"] = time.monotonic() - killed_at
    table(("AFTER", "THE KILL"), [(f"{seconds:.2f} s", what) for what, seconds in times.items()])

    _heading(f"Starting {HEAD}'s agent again. It finds its job, and returns as a standby.")
    cluster.start(HEAD)
    cluster.await_agent(HEAD)
    until(lambda: HEAD in observer.get(route("status"))["standbys"], f"{HEAD} to stand by")
    _show_cluster(observer)

    _heading("Every job went on as the same process.")
    rows = []
    for name, job in jobs.items():
        pid, count = before[name]
        pid_now, count_now = _count_beyond(observer, job, count)
        if pid_now != pid:
            raise Refusal("demo_failed", f"The job on {name} was restarted.")
        rows.append((name, pid, pid_now, f"{count} to {count_now}"))
    table(("NODE", "PID BEFORE", "PID NOW", "COUNTED FROM"), rows)


def _form_cluster(cluster: DemoCluster) -> None:
    for name in HEAD_PRIORITIES:
        cluster.start(name)
    for name in HEAD_PRIORITIES:
        cluster.await_agent(name)
    token = cluster.client(HEAD).post(route("init"), {"name": "demo"})["token"]
    for name in HEAD_PRIORITIES:
        cluster.client(name).post(route("join"), {"token": token})


def _show_cluster(client: AgentConnection) -> Json:
    def settled() -> Json:
        status = client.get(route("status"))
        voters = {node["name"] for node in status["nodes"] if node["voter"]}
        alive = all(node["state"] == "alive" for node in status["nodes"])
        formed = alive and len(voters) == 3 and voters >= {HEAD, STANDBY}
        return status if formed and status["head"] and not status["problems"] else None

    status = until(settled, "three voters and a head")
    roles = {status["head"]["name"]: f"head, epoch {status['head']['epoch']}"}
    roles |= dict.fromkeys(status["standbys"], "standby")
    rows = [
        (node["name"], node["state"], "yes" if node["voter"] else None, roles.get(node["name"]))
        for node in status["nodes"]
    ]
    table(("NODE", "STATE", "VOTER", "ROLE"), rows)
    return status


def _count_beyond(client: AgentConnection, job: str, count: int) -> tuple[int, int]:
    """The pid and the count that the job last wrote."""

    def read() -> tuple[int, int] | None:
        with client.open("GET", route("jobs", job, "logs")) as response:
            words = response.read().split()
        return (int(words[-2]), int(words[-1])) if words and int(words[-1]) > count else None

    return until(read, f"job {job} to count")


def _if_succeeded(client: AgentConnection, job: str) -> Json:
    found = client.get(route("jobs", job))
    return found if found["state"] == "succeeded" else None


def _head_after(client: AgentConnection, epoch: int) -> Json:
    head = client.get(route("status"))["head"]
    return head if head and head["epoch"] > epoch else None


def _stay_up(cluster: DemoCluster) -> None:
    _heading("The cluster stays up until Ctrl-C. In another terminal, try:")
    say(f"  export PATH={shlex.quote(str(Path(sys.argv[0]).absolute().parent))}{os.pathsep}$PATH")
    say(f"  export NODEAGENT_SOCKET={shlex.quote(cluster.client(OBSERVER).path)}")
    say("  nodeagentctl status")
    say("  nodeagentctl run -- hostname")
    say(f"  kill -9 {cluster.agents[STANDBY].pid}    # the head's agent")
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            signal.pause()

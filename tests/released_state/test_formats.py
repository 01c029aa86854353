"""Every release opens the state of every earlier one, and leaves a later one's alone."""

import contextlib
import json
import subprocess
from pathlib import Path

import msgpack
import pytest

from nodeagent import features  # noqa: F401
from nodeagent.daemon.backup_file import read_ledger, restore_history
from nodeagent.daemon.folder import FORMAT
from nodeagent.history.store import HistoryStore
from nodeagent.state.job_filter import JobFilter
from tests.agents.rig import assert_refused, environment
from tests.released_state.__main__ import SETTINGS

EVERY_FORMAT = range(1, FORMAT + 1)


def unpacked(cluster, number):
    # Another boot id, so that the recorded pids are taken for none of this machine's.
    agent = cluster.add(boot_id="a later boot", **SETTINGS)
    archive = Path(__file__).with_name(f"format-{number}.tar.gz")
    subprocess.run(["tar", "-xzof", archive, "-C", agent.folder], check=True)
    return agent, json.loads((agent.folder / "shown.json").read_text())


@pytest.mark.parametrize("number", EVERY_FORMAT)
def test_a_released_state_folder_and_backup_open(cluster, number):
    agent, shown = unpacked(cluster, number)
    before = {job["name"]: job for job in shown["jobs"]}
    with (agent.folder / "backup").open("rb") as file:
        backup = read_ledger(file)
        restore_history(file, agent.folder / "restored/history.db")
    with contextlib.closing(HistoryStore(agent.folder / "restored/history.db")) as history:
        listed = history.catalog.page(JobFilter(), False, None, 10_000)
        jobs = [*backup.copy.snapshot.state.jobs, *(history.get(job.id) for job in listed)]
    assert {job.spec.name for job in jobs} - {None} == before.keys()

    agent.start()
    agent.await_head()
    for name, output in (("done", "done\n"), ("failed", "wrong\n")):
        job = agent.job(before[name]["id"])
        assert [job[key] for key in ("state", "exit_code", "ended_at", "command")] == [
            before[name][key] for key in ("state", "exit_code", "ended_at", "command")
        ]
        assert agent.output(job["id"]) == output
    if "trained" in before:
        agent.ctl("cp", f"{before['trained']['id']}:model.pt", agent.folder)
        assert (agent.folder / "model.pt").read_text() == "weights"
        assert agent.output(before["trained"]["id"]).endswith("19999\n20000\n")
    assert agent.status()["gpu_caps"] == {"alice": 4}
    assert [(pool["name"], pool["off"]) for pool in agent.status()["pools"]] == [("spare", 2)]
    events = [(event["id"], event["code"]) for event in agent.client.get("/v1/events")]
    assert events[: len(shown["events"])] == [(e["id"], e["code"]) for e in shown["events"]]
    # The service went with the reboot, which frees its GPU.
    agent.await_job(before["waiting"]["id"], lambda job: job["tasks"][0]["attempt"] == 1)
    agent.await_job(before["service"]["id"], lambda job: job["tasks"][0]["attempt"] > 1)


@pytest.mark.parametrize(
    ("name", "raised"),
    [
        ("identity", lambda data: msgpack.packb(msgpack.unpackb(data) | {"format": 99})),
        ("ledger.db", lambda data: data[:63] + bytes([99]) + data[64:]),
        ("exec/format", lambda data: b"99\n"),
    ],
)
def test_a_newer_format_is_refused_and_nothing_is_touched(cluster, name, raised):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in agent.state.rglob("*")}

    agent, _ = unpacked(cluster, FORMAT)
    (agent.state / name).write_bytes(raised((agent.state / name).read_bytes()))
    before = contents()
    result = subprocess.run(
        agent.command(), env=environment(), capture_output=True, text=True, timeout=60
    )
    assert_refused(result, "format", "nstall")
    assert contents() == before

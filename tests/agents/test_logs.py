"""What each reader is shown of a log: its gaps, its last lines and its times."""

import json
import re
import time
from datetime import datetime

import pytest

from nodeagent.errors import Refusal
from nodeagent.history.store import HistoryStore
from nodeagent.model.reports import TAIL_BYTES, TAIL_SPANS
from tests.waiting import wait_for

WIDTH, LINES = 1000, 70_000
PRINT = f"seq -f %0{WIDTH - 1}.0f {LINES}"
GAP = re.compile(r"\n\[nodeagent: output is missing here: (.*)\]\n")
STAMPED = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)\.(\d{9})Z (.*)")


def timed(text):
    """Each line's time in nanoseconds, and the line."""
    found = [STAMPED.fullmatch(line).groups() for line in text.splitlines()]
    seconds = [int(datetime.fromisoformat(f"{each[0]}Z").timestamp()) for each in found]
    return [(at * 10**9 + int(it[1]), it[2]) for at, it in zip(seconds, found, strict=True)]


def after(path):
    return f"until [ -e {path} ]; do sleep 0.01; done"


def lines(first, last):
    return "".join(f"{number:0{WIDTH - 1}}\n" for number in range(first, last + 1))


def test_a_long_log_keeps_its_start_and_end_and_no_reader_misses_the_gap(trio):
    agent, whole = trio[0], lines(1, LINES)
    job = agent.submit(PRINT, node="n2")
    agent.await_state(job, "succeeded")

    start, size, end = GAP.split(agent.output(job))
    missing = len(whole) - len(start) - len(end)
    assert whole.startswith(start) and whole.endswith(end)
    assert min(len(start), len(end)) >= 8 * 2**20 and size == f"{missing} bytes"
    assert agent.output(job, tail=10**6) == whole[-(10**6) :]
    assert (
        agent.output(job, tail=len(end) + 5)
        == f"\n[nodeagent: output is missing here: 5 bytes]\n{end}"
    )
    shown = agent.try_ctl("logs", job)
    assert GAP.split(shown.stdout) == [start, size, end]
    assert f"{missing} bytes" in shown.stderr

    assert agent.output(job, lines=2000) == lines(LINES - 1999, LINES)
    across = agent.output(job, lines=end.count("\n") + 1)
    assert GAP.split(across) == [start[start.rfind("\n", 0, start.rfind("\n")) + 1 :], size, end]


def test_the_last_lines_of_each_task_and_attempt_are_shown_with_their_times(trio):
    agent, began = trio[0], time.time_ns()
    script = "seq 3; printf $NODEAGENT_TASK-$NODEAGENT_ATTEMPT; [ $NODEAGENT_ATTEMPT = 2 ]"
    job = agent.submit(script, node="n2", array=2, retries=1)
    agent.await_state(job, "succeeded")
    assert agent.ctl("logs", "-n", 2, job) == "[0] 3\n[0] 0-2\n[1] 3\n[1] 1-2"
    shown = agent.ctl(
        "logs", "-ft", "--tail=1", "--task=1", "--attempt=1", job, env={"TZ": "JST-9"}
    )
    ((at, line),) = timed(shown)
    assert line == "1-1" and began < at < time.time_ns()
    first, _ = json.loads(agent.ctl("logs", "--json", "-t", "--tail=-1", job))
    assert [line for _, line in timed(first["text"])] == ["1", "2", "3", "0-2"]
    assert agent.output(job, lines=0) == "" and agent.output(job, lines="all") == "1\n2\n3\n0-2"
    assert "neither a number" in agent.try_ctl("logs", "--tail=some", job).stderr
    with pytest.raises(Refusal, match="either tail"):
        agent.output(job, lines=1, tail=1)


def test_following_from_the_end_goes_on_through_a_restart_with_the_times_of_writing(
    cluster, tmp_path
):
    (agent,) = cluster.form(1)
    tick = f"i=0; until [ -e {tmp_path}/a ]; do echo $((i+=1)); sleep 0.02; done"
    script = (
        f"{tick}; printf aw; sleep 0.01; echo ay; touch {tmp_path}/said; {after(tmp_path / 'b')}"
    )
    job = agent.submit(f"{script}; echo back")
    agent.await_state(job, "running")
    wait_for(lambda: agent.output(job), "a line to leave out")
    assert agent.output(job, lines=1).count("\n") == 1
    with agent.spawn_ctl("logs", "-ft", "--tail=0", job) as reader:
        first = reader.stdout.readline()
        agent.kill()
        left_at = time.time_ns()
        (tmp_path / "a").touch()
        wait_for((tmp_path / "said").exists, "the line that no agent sees")
        agent.start()
        back_at = time.time_ns()
        (tmp_path / "b").touch()
        shown = timed(first + reader.stdout.read())
    whole = timed(agent.output(job, timestamps=1))
    assert 2 < len(shown) < len(whole) and shown == whole[-len(shown) :]
    (away_at, away), (last_at, last) = shown[-2:]
    assert (away, last) == ("away", "back") and left_at < away_at < back_at < last_at


def test_a_reader_is_told_when_the_ledgers_lines_are_all_that_can_be_had(cluster):
    agent, host = cluster.form(2, eligible=1)
    long, short = (agent.submit(f"seq {count}", node="n2") for count in (400_000, 3))
    slow = agent.submit(
        f"for i in $(seq {TAIL_SPANS + 9}); do echo $i; sleep 0.002; done", node="n2"
    )
    for job in (long, short, slow):
        agent.await_state(job, "succeeded")
    history = HistoryStore(
        wait_for(lambda: next(agent.state.glob("history/*.db"), None), "a history")
    )
    wait_for(lambda: history.counts().get("succeeded") == 3, "the jobs' records")
    whole = "".join(f"{number}\n" for number in range(1, 400_001))
    assert agent.output(long) == whole
    stamped = {job: agent.output(job, timestamps=1, lines=3000) for job in (long, short, slow)}
    wait_for(lambda: not history.next_lacking_logs(0), "the history's copies")
    history.close()
    host.kill()

    for job, text in stamped.items():
        assert agent.output(job, timestamps=1, lines=3000) == text and timed(text)
    assert GAP.split(agent.output(long, lines=399_999))[1].startswith("n2 is not answering")

    (shown,) = json.loads(agent.ctl("logs", "--json", long))
    start, why, end = GAP.split(shown["text"])
    assert start == "" and len(end) >= TAIL_BYTES and whole.endswith(end)
    assert why.startswith("n2 is not answering, so this is only what the ledger kept")
    assert why in agent.try_ctl("logs", long).stderr
    assert agent.output(short) == "1\n2\n3\n"

"""Tables and sentences on terminals of several widths, and in a pipe."""

import contextlib
import io
import json
import sys
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

import click
import pytest

from nodeagent.ctl.events import events
from nodeagent.ctl.jobs import jobs
from nodeagent.ctl.results import results
from nodeagent.ctl.screen import width_of
from nodeagent.ctl.status import status
from nodeagent.ctl.table import shorten
from tests.ctl.large import context_with, large_status

AT = "2030-01-01T00:00:00+00:00"
REASON = "waiting for 8 GPUs: 3 hosts have too few free, and 2 are draining until their work ends"
HOST = "gpu-node-017.cluster.example.org"
NAMES = [f"llama-70b-finetune-lr3e-4-warmup-2000-seed-{seed}" for seed in (1, 2)] + ["実験" * 20]
JOBS = [
    {
        **{"id": f"{number:012}", "name": name, "owner": "alexandra.petrova", "state": "succeeded"},
        **{"exit_code": 137, "started_at": AT, "ended_at": "2030-01-12T10:00:00+00:00"},
        "tasks": [{"node": HOST, "gpus": [0] * 8}],
        "reason": None if number else {"code": "no_room", "message": REASON},
        "command": ["torchrun", "train.py", "--config", "configs/llama/70b/finetune.yaml"],
    }
    for number, name in enumerate(NAMES)
]
RESULT = {"job": "0" * 12, "task": 0, "attempt": 1, "owner": "alexandra.petrova", "node": HOST}
RESULT |= {"files": 123456, "size": 10**11, "in_use": True}
SCREENS = {
    "jobs": (jobs, [], JOBS),
    "status": (status, ["--gpus"], large_status(6, (2,), (3,), (4,))),
    "results": (results, [], {"results": [RESULT], "silent": []}),
    "events": (events, [], [{"id": 1, "at": AT, "code": "node_lost", "message": REASON}]),
}


@contextlib.contextmanager
def answering(answer, method, target):
    yield SimpleNamespace(headers={}, read=lambda: json.dumps(answer))


@pytest.fixture
def show(monkeypatch):
    """The clock stands still, so that an age is the same each time that it is shown."""
    now = datetime.now(UTC)
    stopped = SimpleNamespace(now=lambda zone: now, fromisoformat=datetime.fromisoformat)
    monkeypatch.setattr("nodeagent.ctl.screen.datetime", stopped)

    def show(screen, columns):
        command, flags, answer = SCREENS[screen]
        output = io.StringIO()
        output.isatty = lambda: columns is not None
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", output)
            patch.setenv("COLUMNS", str(columns or 20))
            agent = SimpleNamespace(get=lambda target: answer, open=partial(answering, answer))
            command.main(flags, parent=context_with(agent), standalone_mode=False)
        return click.unstyle(output.getvalue())

    return show


@pytest.mark.parametrize("columns", [50, 80, 100, 132])
@pytest.mark.parametrize("screen", SCREENS)
def test_no_line_is_wider_than_the_terminal_and_no_word_is_broken(show, screen, columns):
    text = show(screen, columns)
    assert max(map(width_of, text.splitlines())) <= columns
    assert {word for word in text.split() if "…" not in word} <= set(show(screen, None).split())


def test_jobs_keep_their_ids_their_reasons_and_what_tells_their_names_apart(show):
    text = show("jobs", 80)
    rows = [line.split() for line in text.splitlines() if line.startswith("0")]
    assert [row[0] for row in rows] == [job["id"] for job in JOBS]
    assert [row[1][-2:] for row in rows[:2]] == ["-1", "-2"]
    assert REASON in " ".join(text.split())


def test_a_pipe_gets_each_row_whole_on_one_line(show):
    _, *rows = show("jobs", None).splitlines()
    for row, job in zip(rows, JOBS, strict=True):
        assert job["name"] in row and HOST in row
        assert row.endswith(REASON if job["reason"] else " ".join(job["command"]))


@pytest.mark.parametrize("width", [9, 12, 20])
def test_names_stay_distinct_wherever_they_differ(width):
    names = [
        f"{start}-sweep-of-the-week-lr{rate}-with-a-long-warmup-{seed}"
        for start in "ab"
        for rate in (1, 3)
        for seed in (1, 2)
    ]
    assert shorten(names, width)[names[-1]] == "b…lr3…2"
    names += [f"{'x' * 30}{middle}{'x' * 30}" for middle in range(12)]
    short = shorten(names, width).values()
    assert len(set(short)) == len(names) and max(map(len, short)) <= width


def test_old_jobs_have_stopped_clocks_and_say_that_they_are_old(show, monkeypatch):
    job = JOBS[1] | {"state": "running", "ended_at": None, "as_of": "2030-01-01T00:05:07+00:00"}
    monkeypatch.setitem(SCREENS, "jobs", (jobs, [], [job]))
    row = show("jobs", None).splitlines()[1].split()
    assert (row[3], row[7]) == ("running?", "5m7s")


@pytest.mark.parametrize("columns", [60, 100, 132])
def test_what_a_job_waits_for_stays_whole_and_commands_keep_their_ends(show, monkeypatch, columns):
    start = datetime.now(UTC) + timedelta(hours=2, minutes=5, seconds=50)
    job = JOBS[1] | {"state": "pending", "name": None, "ended_at": None, "tasks": [], "gpus": 1}
    queued = job | {"id": "b", "queue_position": 7, "expected_start": start.isoformat()}
    sweep = job | {"id": "c", "held": True, "array": "500", "counts": {"failed": 2, "pending": 498}}
    monkeypatch.setitem(SCREENS, "jobs", (jobs, [], [sweep, queued]))
    text = show("jobs", columns)
    assert max(map(width_of, text.splitlines())) <= columns
    assert text.index("[#7 in queue, starts in ~2h") < text.index("[2 failed, 498 waiting, held]")
    assert text.count("aml") == 2


@pytest.mark.parametrize("columns", [60, 80, 160])
def test_a_busy_cluster_fits_a_screen_and_shows_who_waits_for_what(show, monkeypatch, columns):
    job = JOBS[1] | {"name": "train", "owner": "ann", "tasks": [], "exit_code": None}
    ended = [job | {"id": f"ended{n:07}"} for n in range(20)]
    job |= {"state": "running", "ended_at": None, "started_at": None, "submitted_at": AT}
    running = [job | {"id": f"runs{n:08}"} for n in range(29)]
    running.append(job | {"id": "in0the0way00", "owner": "bob"})
    job |= {"state": "pending", "reason": JOBS[0]["reason"], "behind": ["in0the0way00"]}
    waiting = [job | {"id": f"waits{n:07}", "queue_position": n + 1} for n in range(30)]
    monkeypatch.setitem(SCREENS, "jobs", (jobs, [], ended + running + waiting))
    text = show("jobs", columns)
    table, _, footer = text.partition("Not shown: ")
    starts = [line[:4] for line in table.splitlines()]
    assert len(starts) <= 31 and starts.count("ende") == 3 and "in0t" in starts
    words = " ".join(table.split())
    assert f"[#1 in queue, behind in0the0way00 of bob] {REASON}" in words
    assert words.count(REASON) == 1 and "[#2] same" in words
    on_hosts, waits = 29 - starts.count("runs"), 30 - starts.count("wait")
    assert footer.startswith(f"{on_hosts} on hosts, {waits} waiting, 17 finished.")
    piped = show("jobs", None)
    assert piped.count(REASON) == piped.count("\nwaits") > 1

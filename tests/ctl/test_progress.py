import os
import pty
import re
import select
import sys
import termios

import pytest

from nodeagent.ctl.progress import ProgressDisplay, StepState
from nodeagent.ray.cli.report import Failure, end_launch, step_of
from tests.waiting import wait_for


class Terminal:
    """Understands what the display sends: up, erase the line, and erase below."""

    def __init__(self, source):
        self._source, self._sent = source, b""

    def lines(self):
        while select.select([self._source], [], [], 0)[0]:
            self._sent += os.read(self._source, 4096)
        lines, at = [""], 0
        for number, code, text in re.findall(r"\x1b\[\??(\d*)(\w)|(.|\n)", self._sent.decode()):
            if text == "\n":
                at += 1
                lines += [""] * (at == len(lines))
            elif code == "A":
                at -= int(number)
            elif code in ("J", "K"):
                lines[at : at + 1 if code == "K" else None] = [""]
            lines[at] += text.strip("\r\n")
        return [" ".join(re.sub(r" \d+s ", "", line).split()) for line in lines[:-1]]

    def shows(self, *lines):
        wait_for(lambda: self.lines() == list(lines), f"the screen to be {lines}", interval=0.01)


@pytest.fixture
def terminal(monkeypatch):
    """Call it within the test, since pytest sets sys.stderr between a fixture and its test."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    monkeypatch.setenv("TERM", "xterm")
    with open(ours, "rb"), open(theirs, "w") as stream:
        yield lambda: monkeypatch.setattr(sys, "stderr", stream) or Terminal(ours)
        monkeypatch.undo()


def test_a_terminal_is_redrawn_in_place_below_the_remarks(terminal):
    screen = terminal()
    with ProgressDisplay() as display:
        display.show("gpu1", StepState.WORKING, "connecting")
        display.show("gpu2", StepState.WORKING, "joining")
        screen.shows("- gpu1 connecting", "- gpu2 joining", "2 at work")
        with display.paused():
            display.remark("Uploading.")
            screen.shows()
        display.show("gpu1", StepState.FAILED, "no\x1b[2J\nroute")
        display.show("gpu2", StepState.READY, "ready")
    screen.shows("Uploading.", r"! gpu1 no\x1b[2J\nroute", "+ gpu2 ready", "1 failed, 1 ready")


def test_a_log_gets_one_line_for_each_change(capsys):
    with ProgressDisplay() as display:
        for _ in range(2):
            display.show("gpu1", StepState.WORKING, "connecting")
        display.show("gpu1", StepState.FAILED, "no route")
    display.show("gpu1", StepState.READY, "too late")
    assert tuple(capsys.readouterr()) == ("", "gpu1: connecting\ngpu1: failed: no route\n")


def failed_host(name, **codes):
    state = {"ready": False, "failed": True}
    parts = [{"part": part, "code": code, "message": code, **state} for part, code in codes.items()]
    return {"host": name, "joined": True, "parts": parts, **state}


def test_only_hosts_with_something_to_mend_are_blamed(capsys):
    hosts = [
        failed_host("n1", redis="waiting_for_head", head="no_docker"),
        failed_host("n2", worker="waiting_for_head"),
        failed_host("gpu3", worker="not_joined") | {"joined": False},
    ]
    assert [step_of(host) for host in hosts[:2]] == ["head: no_docker", "worker: waiting_for_head"]
    ray = {"hosts": hosts, "ready": False, "head": None, "notes": []}
    refused = Failure("gpu3", "connecting", "key_refused", "Refused.")
    with pytest.raises(SystemExit, match="1"):
        end_launch("lab", ray, False, [refused], {"n1": "gpu1"})
    assert capsys.readouterr().err.splitlines() == [
        "gpu3: connecting: Refused.",
        "gpu1: head: no_docker",
        "2 hosts failed (gpu3 and gpu1). Mend that, and run this again.",
    ]

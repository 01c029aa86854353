import os
import pty
import select
import sys

from nodeagent.ctl.transfer_bar import TransferBar, transfer_line

MIB = 2**20


def test_the_line_has_bytes_total_rate_and_time_left_and_fits():
    figures = " 25%  25 MiB of 100 MiB, 1.0 MiB/s, 1m15s left"
    assert transfer_line(25 * MIB, 100 * MIB, MIB, 79) == f"[#####               ] {figures}"
    assert transfer_line(25 * MIB, 100 * MIB, MIB, 50) == figures
    assert transfer_line(25 * MIB, 100 * MIB, MIB, 4) == " 25%"
    assert transfer_line(25 * MIB, 100 * MIB, 0, 79).endswith("0 B/s, stalled")
    assert transfer_line(25 * MIB, None, MIB, 79) == "25 MiB, 1.0 MiB/s"
    assert transfer_line(3 * MIB, MIB, MIB, 40) == "100%  3.0 MiB of 3.0 MiB, finishing"


def test_a_terminal_gets_the_line_and_is_left_clean(monkeypatch):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as stream:
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys, "stderr", stream)
        bar = TransferBar()
        bar.show(MIB, 4 * MIB)
        assert select.select([screen], [], [], 30)[0]
        bar.clear()
        os.write(theirs, b"next")
        monkeypatch.undo()
        shown = b""
        while not shown.endswith(b"next"):
            shown += screen.read(4096)
    assert b"1.0 MiB of 4.0 MiB" in shown and shown.endswith(b"\r\x1b[Knext")

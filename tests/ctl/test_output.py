import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodeagent.ctl.output import EscapeFilter

PIECES = [b"\x1b", b"[", b"]", b"?", b"31", b";", b"m", b"n", b"A", b"\x07", b"\xc2", b"\x9b", b"x"]


def shown(*pieces):
    harmless = EscapeFilter()
    return (b"".join(map(harmless.feed, pieces)) + harmless.finish()).decode()


@pytest.mark.parametrize(
    ("written", "seen"),
    [
        ("é 训练\t1%\r2%\n".encode(), "é 训练\t1%\r2%\n"),
        (b"\x1b[1;31mred\x1b[K", "\x1b[1;31mred\x1b[K\x1b[0m"),
        (b"\x1b[?25lup\x1b[2A", "up"),
        (b"\x1b]52;c;aGk=\x07", r"\x1b]52;c;aGk=\x07"),
        (b"\x1b[6n\x1b[2J\x1b[>4;2m", r"\x1b[6n\x1b[2J\x1b[>4;2m"),
        (b"\x9b\xc2\x9b\xe2\x80\xae\x1b[3", r"\x9b\x9b\u202e\x1b[3"),
    ],
)
def test_colours_and_progress_bars_work_and_commands_are_text(written, seen):
    assert shown(written) == seen


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES)))
def test_no_command_gets_through_wherever_the_pieces_end(pieces):
    text = shown(*pieces)
    assert text == shown(b"".join(pieces))
    assert re.sub(r"\x1b\[[0-9;]*m", "", text).isprintable()

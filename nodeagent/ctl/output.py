"""A job's output on a terminal, where some bytes are commands.

Colours and a progress bar on one line work. Moves of the cursor are left out. Whatever else a
terminal would act on, such as setting the clipboard or typing a reply, is shown as text.
"""

import codecs
import re

from nodeagent.ctl.screen import plain

_TOKENS = re.compile(
    r"(?P<kept>\x1b\[[0-9;:]{0,64}m|\x1b\[[012]?K)"
    r"|(?P<move>\x1b\[[0-9;]{0,16}[A-H]|\x1b\[\?25[hl])"
    r"|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
)
_UNFINISHED = re.compile(r"\x1b(\[[0-9;:?]{0,64})?\Z")
_NO_COLOUR = "\x1b[0m"


class EscapeFilter:
    """Takes one log in pieces, which may end anywhere."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._held = ""
        self._coloured = False

    def feed(self, data: bytes) -> bytes:
        text = self._held + self._decoder.decode(data)
        unfinished = _UNFINISHED.search(text)
        cut = unfinished.start() if unfinished else len(text)
        self._held = text[cut:]
        return _TOKENS.sub(self._replace, text[:cut]).encode()

    def finish(self) -> bytes:
        """What was held back. A colour does not outlast its log."""
        rest = plain(self._held + self._decoder.decode(b"", final=True))
        return (rest + _NO_COLOUR if self._coloured else rest).encode()

    def _replace(self, token: re.Match[str]) -> str:
        self._coloured |= bool(token["kept"])
        return token["kept"] or ("" if token["move"] else plain(token[0]))

"""Text files as editors save them, and the wording of complaints about what they hold."""

import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path

from nodeagent.errors import Refusal

MAX_FILE_BYTES = 512 * 1024
ODD_SPACES = "\u00a0\u2007\u2009\u202f\u3000"
"""What web pages and word processors put where a person typed a space."""
CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
CURLY_QUOTE_ADVICE = "has curly quotes; retype them as straight ones"

_LINE_END = re.compile(r"\r\r\n|\r\n?")


class BadText(Exception):
    """A fault at a line of a text, or in the whole of it. The cause quotes no value."""

    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(cause)
        self.line = line
        self.cause = cause

    def at(self, path: Path) -> str:
        return f"{path}:{self.line}: {self.cause}" if self.line else f"{path}: {self.cause}"


class InvalidFile(Refusal):
    """Each of `errors` reads `FILE:LINE: cause`, or `FILE: cause` where no line is to blame."""

    def __init__(self, errors: list[str]) -> None:
        super().__init__("invalid_file", "\n".join(errors))
        self.errors = errors


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadText(None, f"cannot be read: {error.strerror}") from error
    except UnicodeEncodeError:
        raise BadText(None, "has a name that this locale cannot spell; use a UTF-8 one") from None
    if len(data) > MAX_FILE_BYTES:
        raise BadText(None, f"is larger than the limit of {MAX_FILE_BYTES // 1024} KiB")
    text = decode(data)
    if fence := re.match(r"\s*```", text):
        raise BadText(line_at(text, fence.end()), "is a Markdown fence; remove the ``` lines")
    return text


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, as text with no byte order mark and with LF line ends."""
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        before = _LINE_END.sub("\n", error.object[: error.start].decode(error.encoding, errors))
        line = line_at(before, len(before))
        raise BadText(line, "this is not valid Unicode text; save the file as UTF-8") from None
    # A mark lands at the start of a later line when files are joined with cat.
    text = _LINE_END.sub("\n", text).replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")
    if "\0" in text:
        raise BadText(line_at(text, text.index("\0")), "has a NUL byte, so it is not a text file")
    return text


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def shown(text: str) -> str:
    """Quoted for a message: short, and with invisible characters spelled out."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def shown_key(key: str) -> str:
    """As `shown`, less anything that may be a value typed into the key by mistake."""
    return shown(re.sub(r"(?s)(?<=.)([=: ]).+", r"\1...", key, count=1))


def nearest(name: str, names: Iterable[str], likeness: float = 0.0) -> str | None:
    wanted = name[:64].lower().replace("-", "_").strip("_ ")
    matches = difflib.get_close_matches(wanted, list(names), 1, likeness)
    return matches[0] if matches else None

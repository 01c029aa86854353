"""A command, given as a list of words or as one string."""

import re
import shlex

from nodeagent import values
from nodeagent.textfile import CURLY_QUOTE_ADVICE, CURLY_QUOTES, ODD_SPACES
from nodeagent.values import BadValue

SHELL = ("/bin/sh", "-c")
MAX_WORD_BYTES = 128 * 1024 - 1
"""Linux refuses to start a program with a longer argument."""

_PIECE = re.compile(r"""'[^']*'|"(?:[^"\\]+|\\.)*+"|\\.|.""", re.DOTALL)
_OPERATORS = frozenset("|&;<>()$`*?[\n") | {"\\\n"}
_SHELL_ONLY_START = re.compile(
    r"\w+=|(?:[!.:{]|alias|case|cd|command|eval|exec|exit|export|for|if|read|set|source|trap|type"
    r"|ulimit|umask|unset|until|wait|while)(?:\s|$)"
)


def command(value: object) -> tuple[str, ...]:
    if isinstance(value, list | tuple):
        words = tuple(_word(item, index) for index, item in enumerate(value))
    else:
        script = _text(value).strip()
        words = (*SHELL, script) if _needs_shell(script) else tuple(shlex.split(script))
    if not words or not words[0].strip():
        raise BadValue("is empty")
    return words


def _text(value: object) -> str:
    text = values.text(value)
    if len(text.encode()) > MAX_WORD_BYTES:
        raise BadValue("is over 128 KiB, which is the most Linux passes; upload it as a script")
    return text


def _word(item: object, index: int) -> str:
    try:
        return _text(item)
    except BadValue as error:
        raise BadValue(f"word {index + 1} {error.message}", index) from None


def _needs_shell(script: str) -> bool:
    needed = bool(_SHELL_ONLY_START.match(script))
    before = " "
    for match in _PIECE.finditer(script):
        piece = match[0]
        starts_word = before in (" ", "\t", "\n")
        if (piece == "#" and starts_word) or before + piece == "<<":
            # Quotes need not pair up in a comment or a here-document, so checking ends here.
            return True
        if piece in ("'", '"', "\\") and not needed:
            raise BadValue("ends in a backslash" if piece == "\\" else f"has an unclosed {piece}")
        if piece in CURLY_QUOTES and (starts_word or before == "="):
            raise BadValue(CURLY_QUOTE_ADVICE)
        if piece in ODD_SPACES:
            raise BadValue("has a non-breaking space; retype it, or put that word in quotes")
        expands = piece[0] == '"' and re.search(r"[$`]|\\\n", piece) is not None
        if piece in _OPERATORS or expands or (piece == "~" and starts_word):
            needed = True
        before = piece
    return needed

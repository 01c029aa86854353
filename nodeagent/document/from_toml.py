"""TOML, with the lines of its keys, which tomllib does not keep."""

import re
import tomllib
from dataclasses import dataclass

from nodeagent.document.tree import MAX_DEPTH, TOO_DEEP, Document, KeyPath, check_limits
from nodeagent.textfile import CURLY_QUOTE_ADVICE, CURLY_QUOTES, ODD_SPACES, BadText, line_at

# Atomic groups, because `*+` after a group can match wrongly in Debian 12's Python 3.11.2.
# A closing quote is optional, or an unclosed string would be scanned again from each \" in it.
_STRING = (
    r'"""(?>(?:[^"\\]+|\\.|"(?!""))*)"{0,5}'
    r"|'''.*?'{3,5}"
    r'|"(?>(?:[^"\\\n]+|\\.)*)"?'
    r"|'[^'\n]*'"
)
_KEY = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')"""
_DOTTED = rf"{_KEY}(?:[ \t]*\.[ \t]*{_KEY})*"
_STATEMENT = re.compile(
    rf"^[ \t]*(?:\[\[?[ \t]*(?P<table>{_DOTTED})[ \t]*\]|(?P<key>{_DOTTED})[ \t]*=)"
    rf"|#[^\n]*|{_STRING}",
    re.MULTILINE | re.DOTALL,
)
_ODD_SPACE = re.compile(rf"(#[^\n]*|{_STRING})|[{ODD_SPACES}]", re.DOTALL)
_NOT_STRUCTURE = re.compile(rf"#[^\n]*|{_STRING}", re.DOTALL)
_DEEP_KEY = re.compile(rf"(?:\.[\w \t-]++){{{MAX_DEPTH}}}")
_CAUSES = {
    "Cannot overwrite": "sets a key that is already set",
    "Invalid statement": "expected 'name = value' or '[table]'",
    "Invalid value": "has a value that is not valid; text goes in double quotes",
    "Expected newline": "has more after the value; text goes in double quotes",
    "Unescaped": "has an unknown escape; write a backslash as \\\\",
    "Illegal character": "has a quote that is not closed, or a control character",
    "Unterminated": "has a quote that is never closed",
}


class Decimal(str):
    """A TOML float as it was typed, so that 12.10 does not become 12.1."""


@dataclass(frozen=True, slots=True)
class TomlDocument(Document):
    below_header: tuple[tuple[str, str], ...] = ()
    """The table and name of each unquoted key that follows a [table] header."""


def parse_toml(text: str) -> TomlDocument:
    """Raises BadText."""
    text = _ODD_SPACE.sub(lambda match: match[1] or " ", text)
    # Beforehand, because tomllib's time and memory grow with the square of a dotted key's length.
    bare = _NOT_STRUCTURE.sub(lambda match: "_" + "\n" * match[0].count("\n"), text)
    if deep := _DEEP_KEY.search(bare):
        raise BadText(line_at(bare, deep.start()), TOO_DEEP)
    try:
        value = tomllib.loads(text, parse_float=Decimal)
    except ValueError as error:
        raise _explain(text, str(error)) from None
    except RecursionError:
        raise BadText(None, TOO_DEEP) from None
    check_limits(value)
    lines: dict[KeyPath, int] = {}
    below_header = []
    table: tuple[str, ...] = ()
    line, counted = 1, 0
    for match in _STATEMENT.finditer(text):
        dotted = match["table"] or match["key"]
        if not dotted:
            continue
        path = tuple(part.strip("\"'") for part in re.findall(_KEY, dotted))
        if match["table"]:
            table = path
        else:
            if table and path == (dotted,):
                below_header.append((table[0], dotted))
            path = table + path
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        for length in (1, 2):
            lines.setdefault(path[:length], line)
    return TomlDocument(value, lines, below_header=tuple(below_header))


def _explain(text: str, said: str) -> BadText:
    lines = text.rstrip().split("\n")
    place = re.search(r"at line (\d+)", said)
    line = min(int(place[1]), len(lines)) if place else len(lines)
    if set(lines[line - 1].partition("#")[0]) & set(CURLY_QUOTES):
        return BadText(line, CURLY_QUOTE_ADVICE)
    causes = (cause for words, cause in _CAUSES.items() if said.startswith(words))
    return BadText(line, next(causes, f"is not valid TOML: {said.partition(' (at ')[0][:100]}"))

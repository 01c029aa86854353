"""Which entries of a folder rsync would leave out, given Ray's options.

Unlike git, rsync lets the first match win, and matches a pattern with a slash inside it at any
depth. Ray has it read each line of an ignore file as an exclusion, so `!` brings nothing back.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nodeagent.jobfile.ignore import MAX_PATTERN, read_patterns

_PIECE = re.compile(r"(?s)\*+|\[[!^]?+\]?+(?>(?:\[:\w+:\]|\\.|[^\]])*)\]|\\?.")
_STAR, _DEEP = "[^/]*", "(?:.*)"
_CLASSES = {
    "[:alpha:]": "a-zA-Z",
    "[:alnum:]": "a-zA-Z0-9",
    "[:digit:]": "0-9",
    "[:xdigit:]": "0-9a-fA-F",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:space:]": r"\s",
    "[:blank:]": r" \t",
}


@dataclass(frozen=True, slots=True)
class _Rule:
    pattern: re.Pattern[str]
    folders_only: bool
    excludes: bool


@dataclass(frozen=True, slots=True)
class Filter:
    """Names are relative to the mount's source, and begin with a slash."""

    _rules: tuple[_Rule, ...]
    _ignore_files: tuple[str, ...]

    @classmethod
    def of(cls, excludes: Iterable[str], ignore_files: Iterable[str]) -> "Filter":
        rules: list[_Rule] = []
        for text in excludes:
            if text == "!":
                rules.clear()
            else:
                glob = text[2:] if text.startswith(("+ ", "- ")) else text
                rules += _rules(glob, "", excludes=not text.startswith("+ "))
        return cls(tuple(rules), tuple(os.path.basename(name) for name in ignore_files))

    def entering(self, folder: Path, name: str) -> "Filter":
        rules = list(self._rules)
        for file in (folder / each for each in self._ignore_files):
            if os.path.isfile(file):
                for line in read_patterns(file):
                    if line and line[0] not in "#;":
                        rules += _rules(line, name, excludes=True)
        return Filter(tuple(rules), self._ignore_files)

    def excludes(self, name: str, is_folder: bool) -> bool:
        for rule in self._rules:
            if (is_folder or not rule.folders_only) and rule.pattern.search(name):
                return rule.excludes
        return False


def _rules(text: str, folder: str, excludes: bool) -> list[_Rule]:
    glob = text.removesuffix("/")
    if glob.endswith("/***"):
        stem = glob.rstrip("*")
        return _rule(stem, folder, excludes) + _rule(f"{stem}**", folder, excludes)
    return _rule(text, folder, excludes)


def _rule(text: str, folder: str, excludes: bool) -> list[_Rule]:
    glob = text.removesuffix("/")
    if len(glob) > MAX_PATTERN:
        return []
    if not re.search(r"[*?[]", glob):
        body = re.escape(glob)
    elif any(piece[0] in ("[", "\\") for piece in _PIECE.finditer(glob)):
        return []
    else:
        body = _without_retries("".join(map(_translated, _PIECE.findall(glob))))
    if glob.startswith("/"):
        start = "^" + re.escape(folder)
    else:
        start = "^" if glob.startswith("**") else "/"
    try:
        return [_Rule(re.compile(rf"(?s){start}{body}\Z"), text.endswith("/"), excludes)]
    except re.error:
        # In rsync too, a malformed pattern matches nothing.
        return []


def _translated(piece: str) -> str:
    if piece[0] == "*":
        return _STAR if piece == "*" else _DEEP
    if piece == "?":
        return "[^/]"
    if piece[0] != "[":
        return re.escape(piece[-1])
    negation = "^" if piece[1] in "!^" else ""
    inner, before = "", "-"
    for each in re.findall(r"(?s)\[:\w+:\]|\\?.", piece[1 + len(negation) : -1]):
        makes_range = each == "-" and before != "-"
        inner += "-" if makes_range else _CLASSES.get(each, re.escape(each[-1]))
        before = each
    return f"(?!/)[{negation}{inner}]"


def _without_retries(regex: str) -> str:
    """The same matches, in a time that does not multiply with each wildcard.

    What follows a wildcard is best matched as early as it can be if another wildcard comes after
    it, so no later place need be tried.
    """

    def joined(parts: list[str], wildcard: str) -> str:
        middle = "".join(f"(?>{wildcard}{part})" for part in parts[1:-1])
        return parts[0] + middle + (wildcard + parts[-1] if len(parts) > 1 else "")

    return joined([joined(run.split(_STAR), f"{_STAR}?") for run in regex.split(_DEEP)], ".*?")

"""What .gitignore files leave out of a folder about which git cannot be asked.

pathspec matches each pattern. As in git, the last match in the deepest file wins, and a pattern
speaks only of the entry itself, never of what is inside it.
"""

import itertools
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec, Pattern

from nodeagent.errors import Refusal
from nodeagent.textfile import MAX_FILE_BYTES, BadText, decode

MAX_LINES = 10_000
MAX_PATTERN = 4096
"""A longer pattern is longer than any path, and matches nothing."""
# pathspec lets a pattern that matches a folder match its contents too, so it misreads `*` with
# `!*/` and `!*.py`, and `data/**` with `!data/.gitkeep`. Ending both pattern and path with a
# character that no name holds prevents that.
_END = "\0"
ANY_NAME = "nodeagent-any-name"
"""Rules that ignore this ignore everything."""


@dataclass(frozen=True, slots=True)
class _Rule:
    prefix: str
    """The folder that the pattern is relative to, with a final slash."""
    pattern: Pattern
    folders_only: bool


@dataclass(frozen=True, slots=True)
class IgnoreRules:
    _rules: tuple[_Rule, ...] = ()

    @classmethod
    def above(cls, folder: Path, top: Path) -> "IgnoreRules":
        """What the repository at `top` says of a folder in it, unless it ignores all of that."""
        rules = cls(tuple(_read(top / ".git/info/exclude", top)))
        steps = [each for each in (*folder.parents[::-1], folder) if each.is_relative_to(top)]
        for parent, child in itertools.pairwise(steps):
            rules = rules.entering(parent)
            if rules.ignores(str(child), is_folder=True):
                return cls()
        return rules

    def entering(self, folder: Path) -> "IgnoreRules":
        return IgnoreRules((*self._rules, *_read(folder / ".gitignore", folder)))

    def ignores(self, path: str, is_folder: bool) -> bool:
        for rule in reversed(self._rules):
            applies = is_folder or not rule.folders_only
            if applies and rule.pattern.match_file(path[len(rule.prefix) :] + _END):
                return bool(rule.pattern.include)
        return False


def read_patterns(file: Path) -> list[str]:
    """The lines of a file of patterns, whether git's or rsync's."""
    with file.open("rb") as opened:
        data = opened.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES or len(data.splitlines()) > MAX_LINES:
        limit = f"{MAX_FILE_BYTES // 1024} KiB or {MAX_LINES} lines"
        raise Refusal("upload_unreadable", f"{file}: is larger than the limit of {limit}")
    try:
        text = decode(data, errors="surrogateescape")
    except BadText as error:
        raise Refusal("upload_unreadable", error.at(file)) from None
    # Patterns are compared with names as bytes, in no particular encoding, whatever the locale.
    return os.fsdecode(text.encode(errors="surrogateescape")).split("\n")


def _read(file: Path, folder: Path) -> Iterator[_Rule]:
    for line in read_patterns(file) if file.is_file() else ():
        yield from _rules(line, os.path.join(folder, ""))


def _rules(line: str, prefix: str) -> list[_Rule]:
    trimmed = line.rstrip(" ")
    if (len(trimmed) - len(trimmed.rstrip("\\"))) % 2:
        if trimmed == line:
            return []
        trimmed += " "
    glob = trimmed.removesuffix("/")
    if glob in ("", "!") or len(glob) > MAX_PATTERN:
        return []
    glob += "/*" if glob.endswith("/**") else ""
    # Some releases of pathspec strip leading white space, which git keeps.
    glob = "\\" + glob if glob[0].isspace() else glob
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            patterns = GitIgnoreSpec.from_lines([glob + _END]).patterns
    except (ValueError, re.error):
        # In git too, a malformed pattern matches nothing.
        return []
    return [_Rule(prefix, each, trimmed.endswith("/")) for each in patterns]

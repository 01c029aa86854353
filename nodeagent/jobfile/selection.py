"""Which entries of a folder an upload holds: those that git would add, and empty folders.

The folder is walked as it is on disk, with no link followed, and git's lists only say what to keep.
So a tracked file that was deleted, or that lies behind a link now, is never read.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nodeagent.errors import Refusal
from nodeagent.jobfile.git import Git, GitFailed
from nodeagent.jobfile.ignore import ANY_NAME, IgnoreRules

FoundFile = tuple[Path, os.stat_result]


class Selection:
    def __init__(self, root: Path, with_environments: bool) -> None:
        """`root` has no link in it. What git tracks in an environment is always kept."""
        self._root, self._with_environments = root, with_environments
        self.environments: list[Path] = []
        """The venvs and conda environments in which the walk has met untracked files."""
        self.warnings: list[str] = []

    def walk(self) -> Iterator[FoundFile]:
        """Raises OSError and Refusal."""
        top = next(filter(_has_repository, (self._root, *self._root.parents)), None)
        try:
            if top is None:
                yield from self._by_ignore_files(self._root, IgnoreRules())
            else:
                yield from self._in_repository(self._root, top)
        except GitFailed as failure:
            cause = f"git cannot say what is ignored in {self._root} ({failure})"
            raise Refusal("upload_unreadable", cause) from None

    def _in_repository(self, folder: Path, top: Path) -> Iterator[FoundFile]:
        """A repository that ignores all of a folder, as one of dotfiles does, has no say in it."""
        try:
            git = Git(folder, top)
        except GitFailed as failure:
            self.warnings.append(
                f"git cannot list the files of {top} ({failure}), so whatever matches .gitignore "
                "is left out, even if it is tracked"
            )
            return self._by_ignore_files(folder, IgnoreRules.above(folder, top))
        is_listed = git.tracked or git.untracked
        if folder != top and not is_listed and git.ignored([ANY_NAME]):
            return self._by_ignore_files(folder, IgnoreRules())
        return self._by_git(git)

    def _by_git(self, git: Git) -> Iterator[FoundFile]:
        """A level at a time, so that one call to git decides on all its folders with no files."""
        self.warnings += (f"git says of {git.folder}: {line}" for line in git.warnings)
        with_tracked = _folders_of(git.tracked) | (git.tracked & git.repositories)
        with_untracked = _folders_of(git.untracked)
        listed = with_tracked | with_untracked
        level = [_Folder("", git.folder, IgnoreRules())]
        while level:
            met = []
            for folder in level:
                for name, path, status, rules in folder.entries():
                    if stat.S_ISDIR(status.st_mode):
                        met.append((name, path, status, rules))
                    elif name in git.tracked or (rules and name in git.untracked):
                        yield path, status
            ignored = git.ignored(name for name, *_ in met if name not in listed)
            level = []
            for name, path, status, rules in met:
                # A venv may ignore all of its own files, as uv's do.
                if name in ignored or (name not in listed and _is_environment(path)):
                    continue
                if rules and name in with_untracked and self._leaves_out(path):
                    rules = None
                if not rules and name not in with_tracked:
                    continue
                yield path, status
                if name not in git.repositories:
                    level.append(_Folder(f"{name}/", path, rules))
                elif _has_repository(path):
                    yield from self._in_repository(path, path)
                else:
                    yield from self._by_ignore_files(path, IgnoreRules())

    def _by_ignore_files(self, start: Path, inherited: IgnoreRules) -> Iterator[FoundFile]:
        pending = [(start, inherited)]
        while pending:
            folder, inherited = pending.pop()
            rules = inherited.entering(folder)
            for path, status in _entries(folder):
                is_folder = stat.S_ISDIR(status.st_mode)
                if rules.ignores(str(path), is_folder):
                    continue
                if is_folder and _is_environment(path):
                    ignores_itself = rules.entering(path).ignores(str(path / ANY_NAME), False)
                    if ignores_itself or self._leaves_out(path):
                        continue
                yield path, status
                if is_folder and _has_repository(path):
                    yield from self._in_repository(path, path)
                elif is_folder:
                    pending.append((path, rules))

    def _leaves_out(self, folder: Path) -> bool:
        if not _is_environment(folder):
            return False
        self.environments.append(folder)
        return not self._with_environments


@dataclass(frozen=True, slots=True)
class _Folder:
    """One that git has listed."""

    prefix: str
    path: Path
    rules: IgnoreRules | None
    """Those that git cannot read. None where nothing untracked is kept."""

    def entries(self) -> Iterator[tuple[str, Path, os.stat_result, IgnoreRules | None]]:
        rules = self.rules
        if rules and _is_unreadable_to_git(self.path / ".gitignore"):
            rules = rules.entering(self.path)
        for path, status in _entries(self.path):
            ignored = rules and rules.ignores(str(path), stat.S_ISDIR(status.st_mode))
            yield self.prefix + path.name, path, status, None if ignored else rules


def _is_unreadable_to_git(file: Path) -> bool:
    """Windows PowerShell's `>` writes UTF-16, in which git finds no pattern and says nothing."""
    if not os.path.isfile(file) or not os.access(file, os.R_OK):
        return False
    with file.open("rb") as opened:
        start = opened.read(4096)
    return b"\0" in start or (b"\r" in start and b"\n" not in start)


def _entries(folder: Path) -> Iterator[FoundFile]:
    return ((path, path.lstat()) for path in folder.iterdir() if path.name != ".git")


def _has_repository(folder: Path) -> bool:
    return os.path.lexists(folder / ".git")


def _is_environment(folder: Path) -> bool:
    marked = os.path.isfile(folder / "pyvenv.cfg") or os.path.isdir(folder / "conda-meta")
    return marked and not _has_repository(folder)


def _folders_of(names: Iterable[str]) -> set[str]:
    folders = set[str]()
    for name in names:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    return folders

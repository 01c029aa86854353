"""Asking git what it would add from a folder. Nothing in the repository is changed."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from nodeagent.files import folded

_SUBMODULE_MODE = "160000"
# A hook sets these for its own repository, which need not be the one that is uploaded.
_OF_ANOTHER_REPOSITORY = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"),
    *(f"GIT_{kind}_PATHSPECS" for kind in ("LITERAL", "GLOB", "NOGLOB", "ICASE")),
)
_DATA = ("index", "sharedindex.", "info", "objects", "refs")
"""How the names start of all that `ls-files` needs of a repository. None can run a program."""


class GitFailed(Exception):
    """Why, in a few words."""


class _Spellings:
    """On macOS, git's name for a file may differ from the disk's in case, or in form of accents."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._folders: dict[str, tuple[str, set[str]]] = {}
        """By git's name: the disk's, and what is in it."""

    def on_disk(self, name: str) -> str:
        folder, slash, last = name.rpartition("/")
        if folder not in self._folders:
            self._folders[folder] = folder and self.on_disk(folder), set()
            with contextlib.suppress(OSError):
                self._folders[folder][1].update(os.listdir(self._top / folder))
        folder, names = self._folders[folder]
        if last and last not in names and os.path.lexists(self._top / name):
            wanted = folded(last)
            last = next((each for each in names if folded(each) == wanted), last)
        return folder + slash + last


class Git:
    """What git lists, by names relative to the folder. A tracked one need not be on disk."""

    def __init__(self, folder: Path, top: Path) -> None:
        """`top` is the nearest folder with a `.git`. Raises GitFailed."""
        self.folder, self._top = folder, top
        self._without_settings = False
        try:
            self._list()
        except GitFailed as failure:
            # git refuses another user's repository, whose settings could run programs as this one.
            self._without_settings = True
            try:
                self._list()
            except (GitFailed, OSError):
                raise failure from None

    def ignored(self, names: Iterable[str]) -> set[str]:
        """Those that match the ignore rules, or lie in a folder that does. Raises GitFailed."""
        # Without the dot, a name that starts with a colon would be read as an option.
        asked = "".join(f"./{name}\0" for name in names)
        if not asked:
            return set()
        answer, _ = self._ask("check-ignore", "-z", "--no-index", "--stdin", stdin=asked)
        return {name.removeprefix("./") for name in answer}

    def _list(self) -> None:
        staged, _ = self._ask("ls-files", "-z", "--stage")
        others, self.warnings = self._ask("ls-files", "-z", "--others", "--exclude-standard")
        lines = {line.partition("\t")[2]: line for line in staged}
        submodules = (name for name, line in lines.items() if line.startswith(_SUBMODULE_MODE))
        nested = (name.removesuffix("/") for name in others if name.endswith("/"))
        on_disk = _Spellings(self.folder).on_disk
        self.tracked, self.untracked = set(map(on_disk, lines)), set(map(on_disk, others))
        # Git enters neither of these.
        self.repositories = set(map(on_disk, (*submodules, *nested)))

    def _ask(self, *words: str, stdin: str = "") -> tuple[list[str], tuple[str, ...]]:
        if not self._without_settings:
            return self._run(*words, stdin=stdin)
        with tempfile.TemporaryDirectory(prefix="nodeagent-git-") as view:
            Path(view, "HEAD").write_text("ref: refs/heads/none\n")
            for name, path in self._data().items():
                Path(view, name).symlink_to(path)
            return self._run(f"--git-dir={view}", f"--work-tree={self._top}", *words, stdin=stdin)

    def _data(self) -> dict[str, Path]:
        """A worktree has part of its repository in a common folder."""
        own = self._top / ".git"
        if own.is_file():
            own = self._top / _first_line(own).removeprefix("gitdir: ")
        common = own / _first_line(own / "commondir") if (own / "commondir").is_file() else own
        paths = (*common.iterdir(), *own.iterdir())
        return {path.name: path for path in paths if path.name.startswith(_DATA)}

    def _run(self, *words: str, stdin: str = "") -> tuple[list[str], tuple[str, ...]]:
        """The names that it printed, and its warnings."""
        env = {name: it for name, it in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY}
        command = ("git", "-C", str(self.folder), "-c", "core.fsmonitor=", *words)
        try:
            done = subprocess.run(command, input=os.fsencode(stdin), env=env, capture_output=True)
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            raise GitFailed("it is not installed" if missing else error.strerror) from None
        said = tuple(done.stderr.decode(errors="backslashreplace").splitlines())
        # check-ignore exits with 1 if nothing is ignored.
        if done.returncode and (done.returncode != 1 or "check-ignore" not in words):
            raise GitFailed(said[0] if said else f"it exited with {done.returncode}")
        return os.fsdecode(done.stdout).removesuffix("\0").split("\0") if done.stdout else [], said


def _first_line(file: Path) -> str:
    with file.open("rb") as opened:
        return os.fsdecode(opened.readline(4096)).rstrip("\r\n\0")

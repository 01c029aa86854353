"""Which of the variables that stay on this machine are news to the user.

A program cannot tell `FOO=1 nodeagentctl run` from what a shell always has, nor know what code on
the hosts reads. So a name is told if it stays behind now, and did not at the last submission.
"""

import contextlib
from collections.abc import Set

from nodeagent.ssh.login_folder import login_folder


class LeftVariables:
    """For one submission, of any number of jobs. Only names are stored."""

    def __init__(self) -> None:
        self._path = login_folder() / "left-variables"
        self._left: set[str] = set()
        try:
            self._stored = set(self._path.read_text("utf-8", "replace").splitlines())
        except OSError:
            self._stored = set()
        self._told = set(self._stored)

    def news_among(self, names: Set[str]) -> list[str]:
        news = sorted(names - self._told)
        self._told.update(names)
        self._left.update(names)
        if self._left != self._stored:
            self._stored = set(self._left)
            with contextlib.suppress(OSError):  # They will be told again.
                self._path.write_text("\n".join(self._left), "utf-8")
        return news

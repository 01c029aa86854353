"""`ssh` finds its files through the account and not HOME, so a test has to name its own."""

import os
import shutil

_SSH = shutil.which("ssh")


def path_with_ssh_at_home(home):
    """A PATH whose `ssh` reads home/.ssh/config, and no other configuration."""
    (home / "bin").mkdir(exist_ok=True)
    (home / "bin/ssh").write_text(f'#!/bin/sh\nexec {_SSH} -F "{home}/.ssh/config" "$@"\n')
    (home / "bin/ssh").chmod(0o755)
    return f"{home / 'bin'}:{os.environ['PATH']}"

"""The folder that a part shares with its sandbox: our hook, its messages, and our answers."""

import asyncio
import errno
import json
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.exec.accounts import Account
from nodeagent.exec.racing import readable

HOOK_MODULE = "nodeagent_ray_hook"
_INSIDE = Path(__file__).with_name("inside")
_MESSAGE_BYTES = 4 * 1024 * 1024
_ERROR_CHARACTERS = 1000


@dataclass(frozen=True, slots=True)
class HookMessage:
    kind: str
    """`asked`, and then `started` or `failed`."""
    id: str
    error: str = ""
    dashboard: bool = False
    flags: dict[str, object] = field(default_factory=dict)
    """Some of those that the command had, before we changed them."""
    python: str = ""
    cwd: str = ""
    logs: str = ""
    env: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def is_well_formed(self) -> bool:
        """Anything in the sandbox can send one. `id` goes into a file's name, `error` to anyone."""
        texts = (self.id, self.error, self.python, self.cwd, self.logs)
        return (
            all(isinstance(text, str) and "\0" not in text for text in texts)
            and all(isinstance(table, dict) for table in (self.flags, self.env))
            and bool(re.fullmatch("[0-9A-Za-z]{1,64}", self.id))
            and max(len(self.error), len(self.logs)) <= _ERROR_CHARACTERS
        )


class SharedFolder:
    def __init__(self, folder: Path, user: Account | None) -> None:
        """With no `user` it is for a container, whose user may be any. The way to it is closed."""
        self._outer, self._user = folder, user
        self.path = folder / "shared"
        self._descriptors: list[int] = []
        self._unread = b""

    def prepare(self) -> None:
        # First, since a container's has the token, and only a closed way to it.
        for stale in self.path.glob("*"):
            if not stale.is_dir():
                stale.unlink()
        for folder in (self._outer, self.path, self.path / "hook"):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o700 if folder == self._outer and self._user is None else 0o755)
        for source in _INSIDE.glob("[!_]*.py"):
            # Ray's own processes import these, so their folder is on PYTHONPATH.
            folder = self.path / "hook" if source.name.startswith("nodeagent_") else self.path
            shutil.copyfile(source, folder / source.name)
            (folder / source.name).chmod(0o644)
        for name in ("notes", "lifeline"):
            os.mkfifo(self.path / name, 0o600)
        self._share(self.path / "notes", 0o666)
        if self._user is None:
            # Whoever could write to it could keep the sandbox alive.
            (self.path / "lifeline").chmod(0o644)
        self._unread = b""
        self._descriptors = [os.open(self.path / "notes", os.O_RDWR | os.O_NONBLOCK)]

    async def hold_lifeline(self) -> None:
        """Returns once the sandbox reads it. The sandbox ends when this process lets go."""
        while True:
            try:
                flags = os.O_WRONLY | os.O_NONBLOCK
                self._descriptors.append(os.open(self.path / "lifeline", flags))
                return
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
            await asyncio.sleep(0.01)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    async def next_message(self, *kinds: str) -> HookMessage:
        while True:
            line, whole, rest = self._unread.partition(b"\n")
            if not whole:
                await readable(self._descriptors[0])
                self._unread = self._unread[-_MESSAGE_BYTES:] + os.read(self._descriptors[0], 65536)
                continue
            self._unread = rest
            try:
                message = HookMessage(**json.loads(line))
            except (ValueError, TypeError, RecursionError):
                continue
            if message.kind in kinds and message.is_well_formed:
                return message

    def write(self, name: str, content: object) -> None:
        draft = self.path / f".{name}"
        draft.touch(0o600)
        draft.write_text(json.dumps(content))
        self._share(draft, 0o644)
        draft.replace(self.path / name)

    def _share(self, path: Path, mode_for_any: int) -> None:
        if self._user is None:
            path.chmod(mode_for_any)
        elif not os.geteuid():
            os.chown(path, self._user.uid, self._user.gid)

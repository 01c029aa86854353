"""A cluster's instances in its cloud. Calls block, and may come from many threads at once."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, cast

from nodeagent.cloud import libraries
from nodeagent.cloud.child import ProviderProcess
from nodeagent.cloud.records import CloudError, CloudSpec, Instance, InstanceShape

READ_SECONDS = 180.0
CHANGE_SECONDS = 1200.0
_CLOSED = ("cloud_closed", "The connection to the cloud was closed.")


class CloudAccount:
    """Every call raises CloudError. The child starts on first use, and again if it has died."""

    def __init__(
        self, spec: CloudSpec, folder: Path, step: Callable[[str], None] = lambda text: None
    ) -> None:
        """`folder` is where the child's Python is kept: HOST_FOLDER, or else `user_folder()`."""
        self._on_host = folder == libraries.HOST_FOLDER
        self._spec = spec.for_hosts() if self._on_host else spec
        self._folder, self._step = folder, step
        self._child: ProviderProcess | None = None
        self._starting, self._closed = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def shapes(self) -> dict[str, InstanceShape]:
        """By node type. It changes nothing, and works before `prepare`."""
        return cast(dict[str, InstanceShape], self._call(READ_SECONDS, "shapes"))

    def instances(self) -> list[Instance]:
        """Only ours, stopped ones too. It changes nothing, and works before `prepare`."""
        return cast(list[Instance], self._call(READ_SECONDS, "instances"))

    def prepare(self, launch_key: str) -> tuple[CloudSpec, Path]:
        """On a laptop: makes what Ray's bootstrap makes, and launches with the result from then on.

        Gives that spec, which needs none of this machine's files, and the user's private key file.
        """
        spec, key, remarks = self._call(CHANGE_SECONDS, "prepare", launch_key)
        for remark in remarks:
            self._step(remark)
        self._spec = dataclasses.replace(spec, launch_secret=self._spec.launch_secret)
        return self._spec, Path(key)

    def login_key(self) -> Path | None:
        """The file that `prepare` would give, found without making anything."""
        key = self._call(READ_SECONDS, "login_key")
        return Path(key) if key else None

    def start(self, host: str, launch: str) -> Instance:
        """The host's instance that is on, else its stopped one started again, else a new one.

        `launch` is the same when a launch is tried again, and is not used once its instance ends.
        """
        return cast(Instance, self._call(CHANGE_SECONDS, "start", host, launch))

    def stop(self, instances: Sequence[Instance], terminate: bool = False) -> None:
        """Stops or terminates, as the file says. If any lacks our tags, none is touched."""
        self._call(CHANGE_SECONDS, "stop", [each.id for each in instances], terminate)

    def close(self) -> None:
        """Ends the child at once. Calls that are under way raise, as do later ones."""
        self._closed.set()
        with self._starting:
            if self._child:
                self._child.end(*_CLOSED)

    def _call(self, within: float, method: str, *arguments: object) -> Any:
        with self._starting:
            if self._closed.is_set():
                raise CloudError(*_CLOSED)
            if self._child is None or self._child.has_ended:
                kind = self._spec.kind
                python = libraries.python_for(kind, self._folder, self._step, self._closed)
                self._child = ProviderProcess(python, self._on_host)
            child = self._child
        spec = dataclasses.replace(self._spec, launch_secret="")
        return child.call(method, spec, arguments, within)

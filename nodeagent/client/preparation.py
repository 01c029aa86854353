"""Tying a job to the submitter's folder and shell, as `run` does."""

import functools
import numbers
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from nodeagent.client.connection import Remark
from nodeagent.client.handle import JobHandle
from nodeagent.errors import Refusal
from nodeagent.jobfile import inherit, shell
from nodeagent.jobfile.pitfalls import lacks_gpus, pitfalls, script_at
from nodeagent.jobfile.problems import InvalidJob, KeyProblem
from nodeagent.jobfile.reader import draft_spec, local_folder, resolve
from nodeagent.model.indexes import array_text
from nodeagent.model.launch import Inherited, Launch
from nodeagent.wording import listed

_NOTHING_NEW = Inherited()


class JobPreparer:
    """It reads the environment once, and makes each remark once, however many jobs it is given."""

    def __init__(self, remark: Remark, as_flags: bool = False) -> None:
        """With `as_flags`, advice names `run`'s flags and not a job file's keys."""
        self._remark, self._as_flags = functools.cache(remark), as_flags
        self._environ = dict(os.environ)
        self._passed_on = shell.passed_on(self._environ)
        self._secrets = shell.withheld(self._environ)
        self._script_at = functools.lru_cache(256)(script_at)
        self._exists = functools.lru_cache(256)(os.path.exists)
        self._captured: dict[object, dict[str, object]] = {}
        try:
            self._here = Path(os.path.realpath("."))
        except FileNotFoundError:
            raise Refusal("no_folder", "The current folder no longer exists.") from None

    def prepare(self, keys: Mapping[str, object]) -> tuple[dict[str, object], Path | None]:
        """The body for POST /v1/jobs, and the folder to upload for it. Raises InvalidJob.

        `keys` are a job file's, and `inherit`, which is false for `run --no-inherit`.
        """
        given = {key: _as_json(key, value) for key, value in keys.items()}
        if not isinstance(inherits := given.pop("inherit", True), bool):
            raise InvalidJob([KeyProblem("inherit", "must be True or False")])
        body, upload = resolve(given, self._here, self._environ)
        spec = draft_spec(body, upload)
        if isinstance(body.get("array"), list):
            body["array"] = array_text(spec)  # A request may have only so many values.
        # Another user's process must not get the submitter's PATH and settings.
        inherits = inherits and not (spec.launch.image or spec.launch.user)
        folder = local_folder(spec, upload) or (self._here if inherits else None)
        if problems := list(pitfalls(body, spec, folder, self._as_flags, self._script_at)):
            raise InvalidJob(problems)
        if lacks_gpus(body, spec, self._environ):
            option = "--gpus N" if self._as_flags else "gpus=N"
            self._remark(f"This job gets no GPU. Ask for some with {option}.")
        if inherits:
            body[inherit.KEY] = self._inherited(spec.launch, upload is not None)
        return body, upload

    def _inherited(self, launch: Launch, uploads: bool) -> dict[str, object]:
        secrets = [name for name in self._secrets if name not in launch.env]
        # Looking at files costs more than all the rest, and a sweep's jobs mostly name the same.
        files = filter(self._exists, shell.possible_paths(launch.command))
        own_folder = not (uploads or launch.workdir)
        alike = (launch.command[0], own_folder, "PATH" in launch.env, tuple(files), tuple(secrets))
        inherited = _NOTHING_NEW
        if alike not in self._captured:
            inherited = shell.capture(launch, uploads, self._environ)
            self._captured[alike] = asdict(inherited) | {"env": self._passed_on}
        # Most jobs need none of them, so a script hears only of those that the job speaks of.
        if secrets and not (self._as_flags and sys.stderr.isatty()):
            secrets = shell.mentioned(secrets, launch, inherited)
        if secrets:
            remedy = "-e NAME" if self._as_flags else 'env=["NAME"]'
            self._remark(
                f"Not passed on, as they look like secrets: {listed(secrets)}. Use {remedy}."
            )
        return self._captured[alike]


def _as_json(key: str, value: object) -> object:
    match value:
        case str() | int() | None:
            return value
        case list() | tuple() | range():
            return [_as_json(key, item) for item in value]
        case Mapping():
            return {name: _as_json(key, item) for name, item in value.items()}
        case numbers.Integral():
            return int(value)
        case numbers.Real():
            return float(value)
        case os.PathLike():
            return os.fsdecode(value)
        case JobHandle():
            return value.id
        case timedelta():
            return value.total_seconds()
    cause = f"cannot take a value of type {type(value).__name__}; give text, a number or a list"
    raise InvalidJob([KeyProblem(key, cause)])

"""Tying a job to the submitter's folder and shell, as `run` does."""

import functools
import numbers
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path

from nodeagent.client.connection import AgentConnection, Remark
from nodeagent.client.handle import JobHandle
from nodeagent.client.left_variables import LeftVariables
from nodeagent.client.remote_account import remote_account
from nodeagent.errors import Refusal
from nodeagent.jobfile import inherit, session, shell
from nodeagent.jobfile.pitfalls import lacks_gpus, pitfalls, script_at, scripts_of
from nodeagent.jobfile.problems import InvalidJob, KeyProblem
from nodeagent.jobfile.reader import draft_spec, local_folder, resolve
from nodeagent.jobfile.remote import RemotePaths
from nodeagent.jobfile.remote_variables import ShellVariables
from nodeagent.model.indexes import array_text
from nodeagent.model.launch import Inherited, Launch, TaskSession
from nodeagent.model.spec import JobSpec
from nodeagent.wording import listed

_NOTHING_NEW = Inherited()
_ADVICE_IN_PYTHON = ('upload="."', "inherit=False")


class JobPreparer:
    """It reads the environment once, and makes each remark once, however many jobs it is given."""

    def __init__(self, connection: AgentConnection, remark: Remark, as_flags: bool = False) -> None:
        """With `as_flags`, advice names `run`'s flags and not a job file's keys."""
        self._account = remote_account(connection, remark)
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

    def prepare(
        self, keys: Mapping[str, object], joined: TaskSession | None = None
    ) -> tuple[dict[str, object], Path | None]:
        """The body for POST /v1/jobs, and the folder to upload for it. Raises InvalidJob.

        `keys` are a job file's, and `inherit`, which is false for `run --no-inherit`.
        """
        given = {key: _as_json(key, value) for key, value in keys.items()}
        if not isinstance(inherits := given.pop("inherit", True), bool):
            raise InvalidJob([KeyProblem("inherit", "must be True or False")])
        if joined and (problems := list(session.clashes(given))):
            raise InvalidJob(problems)
        remote = self._remote_paths(inherits)
        body, upload = resolve(given, self._here, self._environ, remote)
        spec = draft_spec(body, upload)
        if joined:
            spec = replace(spec, launch=replace(spec.launch, session=joined))
            body[session.KEY] = asdict(joined)
        if isinstance(body.get("array"), list):
            body["array"] = array_text(spec)  # A request may have only so many values.
        # Another user's process must not get the submitter's PATH and settings.
        inherits = inherits and not (spec.launch.image or spec.launch.user)
        folder = local_folder(spec, upload, remote) or (
            self._here if inherits and not remote else None
        )
        if problems := list(pitfalls(body, spec, folder, self._as_flags, self._script_at)):
            raise InvalidJob(problems)
        if lacks_gpus(body, spec, self._environ):
            option = "--gpus N" if self._as_flags else "gpus=N"
            self._remark(f"This job gets no GPU. Ask for some with {option}.")
        if remote and (names := remote.variables_with_own_paths(spec.launch)):
            self._remark(f"Warning: the hosts lack this machine's paths, in {listed(names)}.")
        if inherits and remote:
            if passed := self._from_remote_shell(spec, folder):
                body["env"] = passed | dict(spec.launch.env)
        elif inherits:
            body[inherit.KEY] = self._inherited(spec.launch, upload is not None)
        return body, upload

    def _remote_paths(self, inherits: bool) -> RemotePaths | None:
        if self._account is None:
            return None
        upload, own = ("`--upload .`", "--no-inherit") if self._as_flags else _ADVICE_IN_PYTHON
        return RemotePaths(self._account, self._here, self._environ, upload, own, not inherits)

    @functools.cached_property
    def _variables(self) -> ShellVariables:
        return ShellVariables(self._environ, self._script_at)

    @functools.cached_property
    def _left(self) -> LeftVariables:
        return LeftVariables()

    def _from_remote_shell(self, spec: JobSpec, folder: Path | None) -> dict[str, str]:
        """The variables that go along. It says what else would have, from a shell on a host."""
        launch = spec.launch
        program = launch.command[0]
        if "PATH" not in launch.env and shell.is_from_active_environment(program, self._environ):
            self._remark(
                f"The job runs the host's {program}, since your environment stays on this machine. "
                f"For another, name it as in '~/venv/bin/{program}', or use an image."
            )
        folder = folder or self._here  # With a workdir, this may be a copy of the hosts' code.
        scripts = scripts_of(spec, folder, self._script_at)
        passed, kept = self._variables.for_job(scripts, folder, launch.env)
        if passed:
            self._remark(f"Passing on {listed(passed)} from this shell.")
        if kept:
            self._remark(f"Not passed on from this machine: {listed(kept)}. Use {self._naming}.")
        if news := self._left.news_among(self._variables.notable - {*passed, *kept, *launch.env}):
            self._remark(
                f"Not passed on, as no code here is seen to read them: {listed(news, len(news))}. "
                f"If the job does, use {self._naming}. This is said once."
            )
        return passed

    @property
    def _naming(self) -> str:
        return "-e NAME" if self._as_flags else 'env=["NAME"]'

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
            self._remark(
                f"Not passed on, as they look like secrets: {listed(secrets)}. Use {self._naming}."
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

"""Job files, and the step that ties a job to the submitter's files and environment."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from nodeagent import values
from nodeagent.document.tree import Document
from nodeagent.jobfile import pairs
from nodeagent.jobfile.cautions import cautions
from nodeagent.jobfile.keys import ALIASES, KEYS, to_spec
from nodeagent.jobfile.options import MAX_NAME_LENGTH
from nodeagent.jobfile.pitfalls import pitfalls
from nodeagent.jobfile.problems import InvalidJob, KeyProblem, located, problems_in
from nodeagent.jobfile.remote import HostAccount, RemotePaths
from nodeagent.jobfile.schema import is_unset
from nodeagent.model.spec import JobSpec
from nodeagent.textfile import InvalidFile
from nodeagent.values import BadValue

MAX_ENV_FILES = 16


@dataclass(frozen=True, slots=True)
class JobFile:
    document: dict[str, object] = field(repr=False)
    """The body for POST /v1/jobs, once the digest of `upload` is added."""
    upload: Path | None
    spec: JobSpec
    warnings: list[str]


def job_file_from(
    parsed: Document,
    path: Path,
    environ: Mapping[str, str] = os.environ,
    account: HostAccount | None = None,
) -> JobFile:
    """`account` is given where the hosts do not have this machine's files. Raises InvalidFile."""
    if not isinstance(parsed.value, dict):
        found = "is empty" if parsed.value is None else "is not a map of keys"
        advice = "a job file has lines such as 'command: python train.py'"
        raise InvalidFile([f"{path}:{parsed.line()}: {found}; {advice}"])

    # A pipe has no folder, and no name worth giving to a job.
    regular = path.is_file() and path.parent != Path("/dev")
    base = path.absolute().parent if regular else Path.cwd()
    remote = RemotePaths(account, base, environ) if account else None
    try:
        document, upload = resolve(parsed.value, base, environ, remote)
        if regular and "name" not in document:
            document["name"] = "".join(filter(str.isprintable, path.stem))[:MAX_NAME_LENGTH]
        spec = draft_spec(document, upload)
        folder = local_folder(spec, upload, remote)
        if problems := list(pitfalls(document, spec, folder, as_flags=False)):
            raise InvalidJob(problems)
    except InvalidJob as error:
        raise InvalidFile(located(error.problems, parsed, path)) from None
    warnings = located(cautions(parsed.value, spec, base), parsed, path)
    return JobFile(document, upload, spec, warnings)


def draft_spec(document: Mapping[str, object], upload: Path | None) -> JobSpec:
    """`to_spec` for a resolved document whose folder is not packed yet, and so has no digest."""
    if upload is None:
        return to_spec(document)
    spec = to_spec({**document, "upload": "0" * 64})
    return replace(spec, launch=replace(spec.launch, upload=None))


def local_folder(spec: JobSpec, upload: Path | None, remote: RemotePaths | None) -> Path | None:
    """The folder on this machine that a task's working folder is, or is a copy of."""
    workdir = spec.launch.workdir or ""
    if upload:
        return upload if os.path.isabs(workdir) else upload / workdir
    return Path(workdir) if workdir and not (spec.launch.image or remote) else None


def resolve(
    document: Mapping[str, object],
    base: Path,
    environ: Mapping[str, str],
    remote: RemotePaths | None = None,
) -> tuple[dict[str, object], Path | None]:
    """The document as the agent takes it, and the folder to upload. Raises InvalidJob."""
    paths = _Paths(base, environ, remote)
    resolved: dict[str, object] = {}
    from_files: dict[str, str] = {}
    own: dict[str, str] = {}
    upload = None
    problems: list[KeyProblem] = []
    for key, value in document.items():
        try:
            if is_unset(value) and not (key == "array" and isinstance(value, list | tuple)):
                # Kept only if unknown, so that a mistyped key is refused even with no value.
                if key not in KEYS and key not in ALIASES:
                    resolved[key] = None
            elif key == "env":
                own = pairs.environment(value, environ)
            elif key == "env_file":
                problems += _read_env_files(value, paths, from_files)
            elif key == "upload":
                upload = paths.folder(value)
            elif key in ("volumes", "volume"):
                resolved[key] = [paths.volume(entry) for entry in values.as_list(value)]
            elif key == "workdir" and not (document.get("image") or document.get("upload")):
                resolved[key] = paths.on_hosts(value)
            else:
                resolved[key] = list(value) if isinstance(value, tuple) else value
        except BadValue as error:
            problems += problems_in(key, error)
    if from_files or own:
        resolved["env"] = from_files | own
    if problems:
        try:
            draft_spec(resolved, upload)
        except InvalidJob as error:
            problems += error.problems
        raise InvalidJob(problems)
    if remote:
        remote.settle_command(resolved, draft_spec(resolved, upload).launch, upload is not None)
    return resolved, upload


@dataclass(frozen=True, slots=True)
class _Paths:
    base: Path
    environ: Mapping[str, str] = field(repr=False)
    remote: RemotePaths | None

    def on_hosts(self, value: object) -> str:
        return self.remote.on_hosts(_typed(value)) if self.remote else str(self.absolute(value))

    def absolute(self, value: object) -> Path:
        text = _typed(value)
        if text.partition("/")[0] == "~" and self.environ.get("HOME"):
            text = self.environ["HOME"] + text[1:]
        return Path(os.path.abspath(self.base / os.path.expanduser(text)))

    def folder(self, value: object) -> Path:
        path = self.absolute(value)
        if not os.path.isdir(path):
            raise BadValue(f"{path} is not a folder")
        return path

    def volume(self, entry: object) -> object:
        """Anything that is not plainly a relative path is left for `to_spec` to judge."""
        if not isinstance(entry, str) or not entry.isprintable():
            return entry
        source, colon, rest = entry.strip().partition(":")
        is_path = source.startswith((".", "~")) or "/" in source
        if not colon or not is_path or source.startswith("$" if self.remote else ("/", "$")):
            return entry
        return f"{self.on_hosts(source)}:{rest}"


def _typed(path: object) -> str:
    return values.line(os.fspath(path) if isinstance(path, Path) else path)


def _read_env_files(value: object, paths: _Paths, into: dict[str, str]) -> Iterator[KeyProblem]:
    # dotenv is slow to import, and most jobs have no env file.
    from nodeagent.jobfile.envfile import read_env_file

    if len(values.as_list(value)) > MAX_ENV_FILES:
        raise BadValue(f"names more than {MAX_ENV_FILES} files")
    for index, entry in enumerate(values.as_list(value)):
        try:
            into |= read_env_file(paths.absolute(entry), paths.environ)
        except BadValue as error:
            yield KeyProblem("env_file", error.message, index)
        except InvalidFile as error:
            yield from (KeyProblem("env_file", cause, index) for cause in error.errors)

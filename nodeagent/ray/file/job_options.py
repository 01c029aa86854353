"""An ordinary user's `run_options`, as the options of a job and with a job's rights.

None of their words reach Docker. Each flag is read into a `Launch`, and one with no place there is
refused. `apply` checks what is literal, and each host checks all of it once its shell has expanded
it. Only `apply` knows the user's own ulimits, so one that was not literal gets what everyone may.
"""

import csv
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nodeagent.errors import Refusal
from nodeagent.exec.docker.rights import check_options
from nodeagent.jobfile import container, pairs
from nodeagent.jobfile.options import OPTIONS
from nodeagent.jobfile.privilege import admin_only, exceeded_limits
from nodeagent.model.launch import Launch
from nodeagent.model.spec import JobSpec
from nodeagent.ray.file.options import RunOption, run_options
from nodeagent.ray.file.shell import is_literal, tokens
from nodeagent.ray.plan import RayPlan
from nodeagent.textfile import shown
from nodeagent.values import BadValue
from nodeagent.wording import listed

_LONG = {"-v": "--volume", "-e": "--env", "-w": "--workdir", "-m": "--memory"}
_JOB_KEYS = {
    "--shm-size": "shm_size",
    "--ipc": "ipc",
    "--workdir": "workdir",
    "--entrypoint": "entrypoint",
    "--cpus": "cpus",
    "--memory": "memory",
}
_ALLOWED = ("--volume", "--mount", "--env", "--env-file", "--ulimit", *_JOB_KEYS)
_SOME_HOME = "/home/user"


def require_job_rights(plan: RayPlan, hard_limits: Mapping[str, int]) -> None:
    """For `apply` by a user who is no admin, and has these limits. Raises Refusal."""
    for role in (plan.head, plan.worker):
        if role.container is not None:
            for option in _typed(role.container.options):
                _require_allowed(option)
            launch = _launch_of(_literal(role.container.options), _SOME_HOME, {})
            _require_rights(launch, hard_limits, "a host")


def env_files(words: Sequence[str], home: str) -> list[str]:
    named = (option.value for option in run_options(words) if option.flag == "--env-file")
    return [posixpath.join(home, path) for path in named]


def checked_launch(
    typed: str,
    words: Sequence[str],
    file_texts: Iterable[str],
    login: Mapping[str, str],
    host: str,
) -> Launch:
    """`words` are `typed` as the user's shell has expanded it, with the variables `login`.

    `file_texts` are those of `env_files`. Raises Refusal.
    """
    launch = _launch_of(list(run_options(words)), login.get("HOME", "/"), login)
    lines = (line.lstrip() for text in file_texts for line in re.split(r"\r?\n", text))
    try:
        env = _variables((line for line in lines if line and line[0] != "#"), login)
    except BadValue:
        # Its own words would quote the file, and a reason is public.
        message = "run_options: a file of --env-file has a line that is not NAME=VALUE."
        raise Refusal("bad_run_options", message) from None
    launch = replace(launch, env=env | launch.env)
    applied = _launch_of(_literal(typed), _SOME_HOME, {}).ulimits
    _require_rights(launch, {limit.name: limit.hard for limit in applied}, host)
    return launch


def _typed(text: str) -> list[RunOption]:
    options = run_options([token.text for token in tokens(text)])
    return [option for option in options if option.flag and _stays(option.flag)]


def _literal(text: str) -> list[RunOption]:
    return [option for option in _typed(text) if _stays(option.value)]


def _stays(word: str) -> bool:
    """Whether a shell is sure to leave it as it is."""
    return is_literal(word) and not re.search(r"[~*?\[{]", word)


def _is_ignored(option: RunOption) -> bool:
    """A job's container has an init in any case, and its GPUs with no runtime named."""
    runtime = (option.flag, option.value) == ("--runtime", "nvidia")
    return not option.is_kept or option.flag == "--init" or runtime


def _require_allowed(option: RunOption) -> None:
    if not option.flag:
        raise Refusal("bad_run_options", "run_options has a word that is no option's value.")
    if _LONG.get(option.flag, option.flag) not in _ALLOWED and not _is_ignored(option):
        raise Refusal(
            "forbidden",
            f"Only an admin's Ray cluster may have {shown(option.flag)} in run_options. Yours has "
            f"the rights of your jobs, and may have {listed(_ALLOWED, most=len(_ALLOWED))}.",
        )


def _launch_of(options: Sequence[RunOption], home: str, login: Mapping[str, str]) -> Launch:
    launch = Launch()
    for option in options:
        _require_allowed(option)
        try:
            if not _is_ignored(option):
                flag = _LONG.get(option.flag, option.flag)
                launch = replace(launch, **_changes(launch, flag, option.value, home, login))
        except BadValue as error:
            message = f"run_options: {option.flag}: {error.message}."
            raise Refusal("bad_run_options", message) from None
    return launch


def _changes(
    launch: Launch, flag: str, value: str, home: str, login: Mapping[str, str]
) -> dict[str, Any]:
    if flag in _JOB_KEYS:
        return {_JOB_KEYS[flag]: OPTIONS[_JOB_KEYS[flag]].read(value)}
    if flag == "--env":
        return {"env": launch.env | _variables([value], login)}
    if flag == "--ulimit":
        limits = (*launch.ulimits, *container.ulimits(value))
        return {"ulimits": tuple({limit.name: limit for limit in limits}.values())}
    if flag == "--env-file":
        return {}
    volume = _as_volume(value) if flag == "--mount" else value
    # Docker's command would run in the home folder.
    volume = posixpath.join(home, volume) if volume.startswith(".") else volume
    return {"mounts": container.mounts([*map(str, launch.mounts), volume])}


def _as_volume(mount: str) -> str:
    """The value of `--mount`, as `--volume` has it."""
    source, target, mode = "", "", "rw"
    try:
        fields = next(csv.reader([mount]), [])
    except csv.Error:
        raise BadValue("must be one line of fields with commas between them") from None
    for field in fields:
        match field.partition("="):
            case ("type", _, "bind" | "volume"):
                pass
            case (_, _, path) if ":" in path:
                raise BadValue("a path cannot have a colon")
            case ("source" | "src", _, path):
                source = path
            case ("target" | "dst" | "destination", _, path):
                target = path
            case ("readonly" | "ro", _, ("" | "1" | "true" | "0" | "false") as switch):
                mode = "rw" if switch in ("0", "false") else "ro"
            case _:
                rule = "only a bind or a volume, with source, target and readonly"
                raise BadValue(f"{shown(field)} is for admins; your cluster may have {rule}")
    return f"{source}:{target}:{mode}"


def _variables(entries: Iterable[str], login: Mapping[str, str]) -> dict[str, str]:
    """As Docker reads them: quotes are text, and a bare name passes on the user's own, if any."""
    found = {}
    for name, has_value, value in (entry.partition("=") for entry in entries):
        if has_value or name in login:
            found[name] = pairs.variable(name, value if has_value else login[name])
    return found


def _require_rights(launch: Launch, hard_limits: Mapping[str, int], host: str) -> None:
    spec = JobSpec(launch)
    if uses := admin_only(spec):
        names = listed(f"`--{use}`" for use in uses)
        advice = "; --shm-size gives shared memory" if launch.ipc == "host" else ""
        message = f"Only an admin's Ray cluster may have {names} in run_options{advice}."
        raise Refusal("forbidden", message)
    if exceeded := exceeded_limits(spec, hard_limits):
        most = listed(f"`--ulimit {name}` above {limit}" for name, limit in exceeded.items())
        raise Refusal(
            "forbidden",
            f"Only an admin's Ray cluster may have {most} in run_options. Yours may go up to your "
            "own hard limit, if the file has the number itself and not a variable.",
        )
    check_options(launch, host)

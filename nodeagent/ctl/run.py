"""`run`. Its options are a job file's keys, and are read by the same code."""

import fcntl
import os
import stat
import sys
import termios
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nodeagent.client.connection import AgentConnection
from nodeagent.ctl.follow import attend
from nodeagent.ctl.screen import json_option, remark
from nodeagent.ctl.submit import submit
from nodeagent.errors import Refusal
from nodeagent.wording import listed

if TYPE_CHECKING:
    from nodeagent.model.launch import Launch

_REPEATABLE = ("env", "env_file", "hosts", "label", "volume", "device", "publish", "ulimit")
_SHORT = {"env": "-e", "volume": "-v", "publish": "-p", "workdir": "-w"}
_OPTIONS = {
    "name": ("NAME", "A name to refer to the job by."),
    "image": ("IMAGE", "Run in a container from this image. Without it, a plain process."),
    "gpus": ("N|all", "GPUs for each task. all is for an every-node service."),
    "gpu_model": ("WORDS", "Only GPUs whose model has these words, such as A100."),
    "gpu_memory": ("SIZE", "Only GPUs with at least this much memory."),
    "cpus": ("N", "CPUs for each task."),
    "memory": ("SIZE", "Memory for each task, such as 8G."),
    "node": ("NAME", "Run on this node."),
    "hosts": ("HOST,...", "Only these hosts, by node name or IP address."),
    "label": ("KEY=VALUE", "Only hosts with this label."),
    "nodes": ("N", "A gang: one task on each of N hosts, started together."),
    "same": ("LABEL", "Keep a gang within one value of this label."),
    "array": ("N", "N independent tasks, told apart by NODEAGENT_TASK."),
    "env": ("NAME[=VALUE]", "Set a variable, or pass on your own."),
    "env_file": ("FILE", "Read variables from a file."),
    "upload": ("DIR", "Send this folder along, less what git ignores, and run in it."),
    "workdir": ("DIR", "The working folder, in place of the current one."),
    "retries": ("N", "Start again after a failure, up to N times."),
    "timeout": ("TIME", "Stop an attempt after this long, such as 1h30m."),
    "stop_grace": ("TIME", "The time between the stop signal and SIGKILL."),
    "stop_signal": ("NAME", "The signal that asks it to stop, in place of SIGTERM."),
    "priority": ("N", "Higher goes first. The default is 0."),
    "service": (None, "Restart it whenever it ends."),
    "replicas": ("N", "Copies of a service."),
    "update": ("rolling|at-once", "How an update replaces a service's copies."),
    "placement": ("any|every-node|head", "Where it runs."),
    "on_lost": ("wait|replace", "What to do when its host goes silent."),
    "lost_after": ("TIME", "How long a host may be silent before that."),
    "health_cmd": ("COMMAND", "A service's health check: a command beside it."),
    "health_port": ("PORT", "A service's health check: a port that must answer."),
    "health_path": ("PATH", "With --health-port, a path to GET."),
    "health_interval": ("TIME", "The time between health checks."),
    "health_timeout": ("TIME", "The time that one health check may take."),
    "health_failures": ("N", "Restart after this many failed checks in a row."),
    "health_start_period": ("TIME", "The time that a service gets to first pass its check."),
    "volume": ("SOURCE:TARGET[:ro]", "Mount a folder or a Docker volume."),
    "publish": ("HOST:CONTAINER", "Publish a port."),
    "device": ("DEVICE", "Pass a device into the container."),
    "ulimit": ("NAME=SOFT[:HARD]", "Set a resource limit."),
    "shm_size": ("SIZE", "The size of /dev/shm."),
    "ipc": ("MODE", "Docker's IPC mode."),
    "network": ("NAME", "Docker's network. The default is the host's."),
    "user": ("USER[:GROUP]", "Run as this user, not as yourself."),
    "entrypoint": ("PROGRAM", "Replace the image's entry point."),
    "pull": ("missing|always|never", "When to pull the image."),
    "privileged": (None, "Run a privileged container."),
}


def _job_options(command: Callable[..., None]) -> Callable[..., None]:
    for key, (metavar, text) in reversed(_OPTIONS.items()):
        names = filter(None, [_SHORT.get(key), f"--{key.replace('_', '-')}"])
        kind: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True}
        command = click.option(*names, multiple=key in _REPEATABLE, help=text, **kind)(command)
    return command


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-d", "--detach", is_flag=True, help="Print the job's id, and do not follow it.")
@click.option("--no-inherit", is_flag=True, help="Leave out your folder, venv and variables.")
@_job_options
@json_option
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@click.pass_obj
def run(
    client: AgentConnection,
    /,
    detach: bool,
    no_inherit: bool,
    as_json: bool,
    command: tuple[str, ...],
    **keys: object,
) -> None:
    """Run a job, follow its output and exit with its code. Ctrl-C detaches.

    A process runs in your current folder, with your venv, umask and variables, less secrets.
    """
    _refuse_input()
    document = {key: value for key, value in keys.items() if value not in (None, False, ())}
    job = submit(client, "jobs", *_resolve(document | {"command": list(command)}, not no_inherit))
    attend(client, job, detach, as_json)


def _resolve(document: dict[str, object], inherits: bool) -> tuple[dict[str, object], Path | None]:
    from nodeagent.jobfile import inherit
    from nodeagent.jobfile.pitfalls import lacks_gpus, pitfalls
    from nodeagent.jobfile.problems import InvalidJob
    from nodeagent.jobfile.reader import draft_spec, local_folder, resolve

    try:
        here = Path(os.path.realpath("."))
        resolved, upload = resolve(document, here, os.environ)
        spec = draft_spec(resolved, upload)
        # Another user's process must not get the submitter's PATH and settings.
        inherits = inherits and not (spec.launch.image or spec.launch.user)
        folder = local_folder(spec, upload) or (here if inherits else None)
        if problems := list(pitfalls(resolved, spec, folder, as_flags=True)):
            raise InvalidJob(problems)
    except InvalidJob as error:
        lines = (
            f"--{problem.key.replace('_', '-')}: {problem.message}"
            if problem.key in _OPTIONS
            else str(problem)
            for problem in error.problems
        )
        raise Refusal(error.code, "\n".join(lines)) from None
    except FileNotFoundError:
        raise Refusal("no_folder", "The current folder no longer exists.") from None
    if lacks_gpus(resolved, spec, os.environ):
        remark("This job gets no GPU. Ask for some with --gpus N.")
    if inherits:
        resolved[inherit.KEY] = _from_shell(spec.launch, upload is not None)
    return resolved, upload


def _from_shell(launch: "Launch", uploads: bool) -> dict[str, object]:
    from dataclasses import asdict

    from nodeagent.jobfile import shell

    inherited = shell.capture(launch, uploads, os.environ)
    secrets = shell.withheld(launch, os.environ)
    # Most jobs need none of them, so a script's log gets only those that the job speaks of.
    if secrets := secrets if sys.stderr.isatty() else shell.mentioned(secrets, launch, inherited):
        remark(f"Not passed on, as they look like secrets: {listed(secrets)}. Use -e NAME.")
    return asdict(inherited)


def _refuse_input() -> None:
    """`while read` has taken some of its file, and may be all that a pipe is for."""
    if sys.stdin is None:
        return
    source = os.fstat(0)
    advice = (
        "A job does not get your input. Write `-- sh -c 'COMMAND < FILE'`, or add `< /dev/null`."
    )
    if stat.S_ISREG(source.st_mode) and source.st_size and not os.lseek(0, 0, os.SEEK_CUR):
        raise Refusal("invalid_job", advice)
    if stat.S_ISFIFO(source.st_mode) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))):
        remark(advice)


COMMANDS = (run,)

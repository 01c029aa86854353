"""`run`. Its options are a job file's keys, and are read by the same code."""

import fcntl
import os
import stat
import sys
import termios
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from nodeagent.client.connection import AgentConnection
from nodeagent.ctl.follow import attend
from nodeagent.ctl.screen import json_option, remark
from nodeagent.ctl.submit import submit
from nodeagent.errors import Refusal
from nodeagent.jobfile.options import OPTIONS

_FLAGS = {option.flag or option.key: option for option in OPTIONS.values() if option.help}


def _job_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, option in reversed(_FLAGS.items()):
        names = filter(None, [option.short, f"--{name.replace('_', '-')}"])
        kind: dict[str, Any] = {"metavar": option.metavar} if option.metavar else {"is_flag": True}
        add_flag = click.option(*names, multiple=option.repeatable, help=option.help, **kind)
        command = add_flag(command)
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
    document |= {"command": list(command), "inherit": not no_inherit}
    job = submit(client, "jobs", *_prepare(client, document))
    attend(client, job, detach, as_json)


def _prepare(
    client: AgentConnection, document: dict[str, object]
) -> tuple[dict[str, object], Path | None]:
    from nodeagent.client.preparation import JobPreparer
    from nodeagent.jobfile.problems import InvalidJob

    try:
        return JobPreparer(client, remark, as_flags=True).prepare(document)
    except InvalidJob as error:
        lines = (
            f"--{problem.key.replace('_', '-')}: {problem.message}"
            if problem.key in _FLAGS
            else str(problem)
            for problem in error.problems
        )
        raise Refusal(error.code, "\n".join(lines)) from None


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

"""`run`. Its options are a job file's keys, and are read by the same code."""

import fcntl
import os
import stat
import sys
import termios
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from nodeagent.client.connection import AgentConnection
from nodeagent.ctl import terminal
from nodeagent.ctl.follow import attend
from nodeagent.ctl.screen import json_option, remark
from nodeagent.ctl.submit import submit
from nodeagent.errors import Refusal
from nodeagent.jobfile.options import OPTIONS
from nodeagent.model.launch import TaskSession

_FLAGS = {option.flag or option.key: option for option in OPTIONS.values() if option.help}
_LOGIN_SHELL = ("sh", "-c", 'exec "$SHELL" -l')


def _job_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, option in reversed(_FLAGS.items()):
        names = filter(None, [option.short, f"--{name.replace('_', '-')}"])
        kind: dict[str, Any] = {"metavar": option.metavar} if option.metavar else {"is_flag": True}
        add_flag = click.option(*names, multiple=option.repeatable, help=option.help, **kind)
        command = add_flag(command)
    return command


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-d", "--detach", is_flag=True, help="Print the job's id, and do not follow it.")
@click.option("-i", "--interactive", is_flag=True, help="Pass standard input on.")
@click.option("-t", "--tty", is_flag=True, help="Give the command a terminal.")
@click.option("--no-inherit", is_flag=True, help="Leave out your folder, venv and variables.")
@_job_options
@json_option
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@click.pass_obj
def run(
    client: AgentConnection,
    /,
    detach: bool,
    interactive: bool,
    tty: bool,
    no_inherit: bool,
    as_json: bool,
    command: tuple[str, ...],
    **keys: object,
) -> None:
    """Run a job, follow its output and exit with its code. Ctrl-C detaches.

    A process runs in your current folder, with your venv, umask and variables, less secrets.

    With -i or -t the job ends with this command. `run -it` alone gives you a shell.
    """
    document = {key: value for key, value in keys.items() if value not in (None, False, ())}
    document |= {"command": list(command), "inherit": not no_inherit}
    if interactive or tty:
        if flag := ("--detach" if detach else "--json" if as_json else None):
            raise click.UsageError(f"{flag} cannot go with -i or -t, which join you to the job.")
        _run_with_session(client, document, interactive, tty)
    _refuse_input()
    job = submit(client, "jobs", *_prepare(client, document))
    attend(client, job, detach, as_json)


def _run_with_session(
    client: AgentConnection, document: dict[str, object], with_input: bool, with_terminal: bool
) -> NoReturn:
    # This is slow to import, and most jobs have no session.
    from nodeagent.ctl.interactive import attend_session

    session = TaskSession(with_input)
    if with_terminal:
        session = TaskSession(with_input, *terminal.size(), os.environ.get("TERM") or "xterm")
    if not (document["command"] or "image" in document):
        if not with_input:
            raise click.UsageError("Name a command, or write -it for a shell that you can type at.")
        is_this_shell = document["inherit"] and not (client.is_remote or "user" in document)
        own = os.environ.get("SHELL") if is_this_shell else None
        document["command"] = [own] if own else list(_LOGIN_SHELL)
    try:
        job = submit(client, "jobs", *_prepare(client, document, session))
    except Refusal as refusal:
        # An earlier release takes it for a mistyped key.
        if refusal.code == "invalid_job" and refusal.message.startswith("session: unknown key"):
            message = "The agent in use is too old for `run -i` or `-t`; upgrade it."
            raise Refusal("agent_too_old", message) from None
        raise
    attend_session(client, job, session)


def _prepare(
    client: AgentConnection, document: dict[str, object], session: TaskSession | None = None
) -> tuple[dict[str, object], Path | None]:
    from nodeagent.client.preparation import JobPreparer
    from nodeagent.jobfile.problems import InvalidJob

    try:
        return JobPreparer(client, remark, as_flags=True).prepare(document, session)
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
        "A job does not get your input. Write `-- sh -c 'COMMAND < FILE'`, or add `< /dev/null`. "
        "With -i it gets it, and ends with this command."
    )
    if stat.S_ISREG(source.st_mode) and source.st_size and not os.lseek(0, 0, os.SEEK_CUR):
        raise Refusal("invalid_job", advice)
    if stat.S_ISFIFO(source.st_mode) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))):
        remark(advice)

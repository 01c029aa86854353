"""`exec`."""

import os
import sys

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl import terminal
from nodeagent.ctl.job_names import pick_id
from nodeagent.errors import Refusal

MAX_ROUTE_BYTES = 8000


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-i", "--interactive", is_flag=True, help="Pass standard input on.")
@click.option("-t", "--tty", is_flag=True, help="Give the command a terminal.")
@click.option(
    "--task", type=click.IntRange(0), metavar="N", help="Beside this task, not the first."
)
@click.argument("job")
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@click.pass_obj
def exec(
    client: AgentConnection,
    interactive: bool,
    tty: bool,
    task: int | None,
    job: str,
    command: tuple[str, ...],
) -> None:
    """Run a command beside a running task, on whichever host it is."""
    # These are slow to import, and `nodeagentctl --help` loads every command.
    import asyncio

    from nodeagent.ctl.session import run_session

    if command[:1] == ("--",):
        command = command[1:]
    elif command[:1] and command[0].startswith("-"):
        raise click.UsageError("Options go before JOB, and the command after `--`.")
    if not command or not job.strip():
        raise click.UsageError("Name a job and a command, such as `exec -it JOB -- bash`.")
    if any("\ud800" <= char <= "\udfff" for word in command for char in word):
        raise Refusal("bad_request", "The command has bytes that are not UTF-8.")
    rows, columns = terminal.size() if tty else (None, None)
    term = (os.environ.get("TERM") or "xterm") if tty else None
    target = route(
        *("jobs", pick_id(client, job), "exec"),
        task=task, command=command, stdin=int(interactive), rows=rows, columns=columns, term=term,
        resumable=1,
    )  # fmt: skip
    if len(target) > MAX_ROUTE_BYTES:
        raise Refusal("bad_request", "The command is too long; pipe it to `exec -i JOB -- sh`.")
    client.get(target)
    sys.exit(asyncio.run(run_session(client, target, interactive, tty)))

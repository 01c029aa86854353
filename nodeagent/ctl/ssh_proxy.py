"""`ssh-proxy`, which is OpenSSH's ProxyCommand into a job, and `ssh-config`, which sets that up."""

import os
import re
import shlex
import sys

import click

from nodeagent.client.choice import choose_connection
from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl import terminal
from nodeagent.ctl.job_names import find_job
from nodeagent.ctl.screen import remark
from nodeagent.errors import Refusal
from nodeagent.own_python import own_python

DOMAIN = "nodeagent"
_SSH_OPTIONS = """\
    # The agent says who you are and where the job is. Each connection has a new host key.
    StrictHostKeyChecking no
    UserKnownHostsFile /dev/null
    LogLevel ERROR
    # The job's owner controls its sshd, which must get no password, key or screen of yours.
    BatchMode yes
    ForwardAgent no
    ForwardX11 no
    # ssh would hide why a shared connection was refused.
    ControlPath none
    # The connection waits while an agent restarts or a host is replaced.
    ServerAliveInterval 0
Host *"""
"""The last line keeps what follows in the file for every host, as it was."""


def _checked_domain(_ctx: click.Context, _parameter: click.Parameter, name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]*(\.[a-z0-9-]+)*", name):
        raise click.BadParameter("use small letters, digits and hyphens, with dots between.")
    return name


_domain_option = click.option(
    "--domain",
    default=DOMAIN,
    metavar="NAME",
    callback=_checked_domain,
    help=f"What follows the job in a host name, in place of `{DOMAIN}`. Give each cluster its own.",
)


@click.command()
@_domain_option
@click.pass_context
def ssh_config(ctx: click.Context, domain: str) -> None:
    """Print the lines for ~/.ssh/config that make `ssh JOB.nodeagent` enter a job."""
    words = [*_own_command(), *_choice_of_cluster(ctx), "ssh-proxy"]
    command = shlex.join(words if domain == DOMAIN else [*words, "--domain", domain])
    if not command.isprintable():
        raise Refusal("bad_request", f"An SSH configuration cannot hold the command {command!r}.")
    click.echo(f"Host *.{domain}")
    # %h would be in small letters.
    click.echo(f"    ProxyCommand {command.replace('%', '%%')} --login '%r' -- '%n'")
    click.echo(_SSH_OPTIONS)


def _own_command() -> list[str]:
    """An editor's PATH is not the shell's."""
    program = os.path.abspath(sys.argv[0])
    if os.path.basename(program) == "nodeagentctl":
        return [program]
    return [*own_python(), "-m", "nodeagent.nodeagentctl"]


def _choice_of_cluster(ctx: click.Context) -> list[str]:
    """Nor has it the shell's variables. With no choice made here, `connect` decides each time."""
    given = ctx.meta.get("agent_options", ctx.find_root().params)
    socket, ssh = given["socket"], given["ssh"]
    if not (socket or ssh):
        socket, ssh = os.environ.get("NODEAGENT_SOCKET"), os.environ.get("NODEAGENT_SSH")
        choose_connection(socket, ssh or None, remark)  # It refuses what is malformed.
    if ssh:
        return ["--ssh", ssh]
    return ["--socket", os.path.abspath(socket)] if socket else []


@click.command()
@click.option("--login", required=True, metavar="NAME", help="The name that ssh logs in with.")
@_domain_option
@click.argument("host", metavar="JOB[.taskN][.nodeagent]")
@click.pass_obj
def ssh_proxy(client: AgentConnection, login: str, domain: str, host: str) -> None:
    """Carry an SSH connection into a job. It is for the ProxyCommand that `ssh-config` prints."""
    # These are slow to import, and `nodeagentctl --help` loads every command.
    import asyncio

    from nodeagent.ctl.session import run_session

    if os.isatty(terminal.STDIN):
        raise click.UsageError("It is for ssh to run; `nodeagentctl ssh-config` sets that up.")
    name, task = job_and_task(host, domain)
    job = client.retrying(lambda: find_job(client, name), remark).id
    try:
        ready = client.retrying(
            lambda: client.post(route("jobs", job, "sshd", task=task, login=login)), remark
        )
    except Refusal as refusal:
        if refusal.code != "not_found":
            raise
        message = "The agent in use is too old to lead SSH into a job; upgrade it."
        raise Refusal("agent_too_old", message) from None
    target = route(
        *("jobs", job, "exec"),
        task=ready["rank"], attempt=ready["attempt"], command=ready["command"], stdin=1,
        resumable=1,
    )  # fmt: skip
    sys.exit(asyncio.run(run_session(client, target, with_input=True, with_terminal=False)))


def job_and_task(host: str, domain: str) -> tuple[str, int | None]:
    name = host.removesuffix(f".{domain}")
    if found := re.fullmatch(r"(.+)\.task([0-9]{1,9})", name):
        return found[1], int(found[2])
    return name, None

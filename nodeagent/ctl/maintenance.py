"""`node`, `head` and `cap`."""

import pwd
import time

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import remark, say
from nodeagent.errors import Refusal
from nodeagent.wording import count

CHECK_DRAIN_EVERY = 0.5


@click.group()
def node() -> None:
    """Take a host out of service, and put it back."""


@node.command()
@click.argument("name", metavar="NODE")
@click.option("--now", is_flag=True, help="Also stop its jobs, which start again elsewhere.")
@click.option("--wait", is_flag=True, help="Return only when it is empty.")
@click.pass_obj
def drain(client: AgentConnection, name: str, now: bool, wait: bool) -> None:
    """Place nothing new on NODE, and move its services and the head away. Jobs run to their end."""
    client.post(route("nodes", name, "drain"), {"now": now})
    told = None
    while (tasks := client.get(route("nodes", name))["tasks"]) and wait:
        if tasks != told:
            remark(f"{name} still runs {count(tasks, 'task')}.")
            told = tasks
        time.sleep(CHECK_DRAIN_EVERY)
    rest = f"still runs {count(tasks, 'task')}" if tasks else "is empty"
    say(f"{name} is draining, and {rest}.")


@node.command()
@click.argument("name", metavar="NODE")
@click.pass_obj
def resume(client: AgentConnection, name: str) -> None:
    """End NODE's draining."""
    client.post(route("nodes", name, "resume"))
    say(f"{name} takes work again.")


@node.command()
@click.argument("name", metavar="NODE")
@click.option("--force", is_flag=True, help="Even if it is up: nothing runs there any more.")
@click.pass_obj
def forget(client: AgentConnection, name: str, force: bool) -> None:
    """Give your word that NODE is off. Its tasks count as lost, and may start elsewhere."""
    client.post(route("nodes", name, "forget"), {"force": True} if force else None)
    say(f"{name} is forgotten.")


@click.group()
def head() -> None:
    """Choose the head."""


@head.command()
@click.argument("name", metavar="[NODE]", required=False)
@click.pass_obj
def move(client: AgentConnection, name: str | None) -> None:
    """Make NODE, or the best standby, the head. Head jobs are stopped in good order first."""
    answer = client.post(route("head", "move"), {"node": name})
    say(f"{answer['name']} is head (epoch {answer['epoch']}).")


@click.command()
@click.argument("words", metavar="[USER] GPUS|none", nargs=-1, required=True)
@click.pass_obj
def cap(client: AgentConnection, words: tuple[str, ...]) -> None:
    """Limit the GPUs that USER may hold at once. With no USER, set the limit for everyone else."""
    *user, limit = words
    if len(user) > 1:
        raise click.UsageError("Give at most one user.")
    if not (limit.isdecimal() or limit.lower() == "none"):
        raise Refusal(
            "bad_request",
            f"GPUS must be a number or none, as in `cap alice 8`, not {limit!r}; "
            "`nodeagentctl status` shows the caps.",
        )
    body = {"owner": user[0] if user else None, "gpus": None if limit.lower() == "none" else limit}
    gpus = client.post(route("caps"), body)["gpus"]
    if user and gpus is not None and not user[0].isdecimal():
        try:
            pwd.getpwnam(user[0])
        except KeyError:
            remark(f"Warning: this host has no user named {user[0]}.")
    who = user[0] if user else "Each owner without a cap of their own"
    lifted = f"{who} has no cap of their own." if user else "There is no general cap."
    say(lifted if gpus is None else f"{who} may hold {count(gpus, 'GPU')}.")

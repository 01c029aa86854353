"""The `ray` commands."""

import os
import shlex
import sys
from pathlib import Path

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.follow import OWN_FAILURE, attend
from nodeagent.ctl.screen import Json, json_option, remark, say, show_json
from nodeagent.ctl.submit import submit as submit_job
from nodeagent.errors import Refusal
from nodeagent.ray.cli.options import cluster_option


@click.group()
def ray() -> None:
    """Use a Ray cluster that `up` or `apply` has started."""


@ray.command(context_settings={"allow_interspersed_args": False})
@click.option("-d", "--detach", is_flag=True, help="Print the job's id, and do not follow it.")
@click.option("--name", metavar="NAME", help="A name to refer to the job by.")
@click.option("--node", metavar="NAME", help="Run on this node.")
@click.option(
    "-e",
    "--env",
    multiple=True,
    metavar="NAME[=VALUE]",
    help="Set a variable, or pass on your own.",
)
@click.option(
    "--upload",
    metavar="DIR",
    help="Send this folder along, less what .gitignore names, and run in it.",
)
@cluster_option
@json_option
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.pass_obj
def submit(
    client: AgentConnection,
    /,
    detach: bool,
    cluster: str | None,
    as_json: bool,
    command: tuple[str, ...],
    **keys: object,
) -> None:
    """Run a Ray driver where losing the head will not kill it, and exit with its code."""
    given = {key: value for key, value in keys.items() if value not in (None, ())}
    try:
        job = submit_job(
            client, "ray/drivers", *_resolve(given | {"command": list(command)}), name=cluster
        )
        attend(client, job, detach, as_json)
    except Refusal as refusal:
        if refusal.code in ("invalid_job", "bad_request"):
            raise
        remark(refusal.message)
        sys.exit(OWN_FAILURE)


def _resolve(document: dict[str, object]) -> tuple[dict[str, object], Path | None]:
    from nodeagent.jobfile.problems import InvalidJob
    from nodeagent.jobfile.reader import resolve

    try:
        return resolve(document, Path(os.path.realpath(".")), os.environ)
    except InvalidJob as error:
        lines = (str(each) if each.key == "command" else f"--{each}" for each in error.problems)
        raise Refusal(error.code, "\n".join(lines)) from None
    except FileNotFoundError:
        raise Refusal("no_folder", "The current folder no longer exists.") from None


@ray.command()
@cluster_option
@json_option
@click.pass_obj
def status(client: AgentConnection, cluster: str | None, as_json: bool) -> None:
    """Show Ray's head and workers, and why any part is missing."""
    from nodeagent.ray.cli.report import show_status

    answer = client.get(route("ray", name=cluster))
    show_json(answer) if as_json else show_status(answer)


@ray.command()
@cluster_option
@json_option
@click.pass_obj
def token(client: AgentConnection, cluster: str | None, as_json: bool) -> None:
    """Print Ray's token, which its dashboard asks for."""
    answer = client.get(route("ray", "token", name=cluster))
    show_json(answer) if as_json else say(answer["token"])


@ray.command()
@cluster_option
@json_option
@click.pass_obj
def env(client: AgentConnection, cluster: str | None, as_json: bool) -> None:
    """Print what Ray's own commands need on this host: eval "$(nodeagentctl ray env)"."""
    from nodeagent.ray.config import environment_with

    answer = client.get(route("ray", name=cluster))
    variables = {
        **environment_with(client.get(route("ray", "token", name=answer["name"]))["token"]),
        "RAY_ADDRESS": answer["address"],
        "RAY_API_SERVER_ADDRESS": answer["dashboard"],
    }
    if as_json:
        return show_json(variables)
    for name, value in variables.items():
        say(f"export {name}={shlex.quote(value)}")


@ray.command()
@cluster_option
@json_option
@click.pass_obj
def down(client: AgentConnection, cluster: str | None, as_json: bool) -> None:
    """Stop Ray on every host, and name any that does not confirm."""
    from nodeagent.ray.cli.report import end_take_down

    answer: Json = {"name": None, "confirmed": [], "unconfirmed": []}
    try:
        answer = client.call("DELETE", route("ray", name=cluster))
    except Refusal as refusal:
        if refusal.code != "no_ray_cluster":
            raise
    end_take_down(answer, as_json)

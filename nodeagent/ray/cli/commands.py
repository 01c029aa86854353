"""The `ray` commands."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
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
    with _own_failures():
        job = submit_job(
            client, "ray/drivers", *_resolve(given | {"command": list(command)}), name=cluster
        )
        attend(client, job, detach, as_json)


@ray.command()
@click.argument("file", required=False, type=click.Path(readable=False, path_type=Path))
@click.option("--node", metavar="NAME", help="Beside the worker on this node.")
@cluster_option
@click.pass_obj
def attach(
    client: AgentConnection, file: Path | None, node: str | None, cluster: str | None
) -> None:
    """Open a shell beside a Ray worker, with the environment that `ray start` had there.

    FILE is a cluster.yaml, and only names the cluster.
    """
    from nodeagent.ray.cli.attach import run_shell

    with _own_failures():
        if file is not None:
            from nodeagent.ray.file.reader import read_cluster_file

            named = read_cluster_file(file).plan.name
            if cluster not in (None, named):
                raise click.UsageError(f"{file} is for the cluster {named}, not {cluster}.")
            cluster = named
        sys.exit(run_shell(client, cluster, node))


@contextlib.contextmanager
def _own_failures() -> Iterator[None]:
    """For a command that passes on another's exit code."""
    try:
        yield
    except Refusal as refusal:
        if refusal.code in ("invalid_job", "invalid_file", "bad_request"):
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
    """Show Ray's head and workers, and why any part is missing.

    Of several clusters it shows your own, or else all.
    """
    from nodeagent.ray.cli.report import show_status

    try:
        answer = client.get(route("ray", name=cluster))
    except Refusal as refusal:
        if refusal.code != "ambiguous_ray_cluster":
            raise
    else:
        return show_json(answer) if as_json else show_status(answer)
    answers = list(_every_cluster(client))
    if as_json:
        return show_json({"ray_clusters": answers})
    for answer in answers:
        if answer is not answers[0]:
            click.echo()
        show_status(answer)


def _every_cluster(client: AgentConnection) -> Iterator[Json]:
    clusters = client.get(route("status"))["ray_clusters"]
    # With none left, or no quorum, the question that names none says which it is.
    for name in [each["name"] for each in clusters] or [None]:
        yield client.get(route("ray", name=name))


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
        # A name that fits nothing may be a slip, with the cluster that was meant still running.
        if refusal.code != "no_ray_cluster" or cluster is not None:
            raise
    end_take_down(answer, as_json)

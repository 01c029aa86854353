"""The `ray` commands."""

import contextlib
import io
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.records import JobInfo
from nodeagent.ctl import cancel as cancelling
from nodeagent.ctl import logs as reading
from nodeagent.ctl.follow import OWN_FAILURE, exit_with_outcome, show_until_end
from nodeagent.ctl.screen import Json, json_option, remark, say, show_json
from nodeagent.ctl.submit import submit as submit_job
from nodeagent.errors import Refusal
from nodeagent.ray.cli.options import (
    cluster_option,
    file_argument,
    options_of_ray,
    refused,
    start_option,
)
from nodeagent.ray.cli.reach import Reached, reach
from nodeagent.ray.cli.submit_forms import SubmitCommand

_DETACH = "use -d, and the command that it prints to follow the output"
_no_port_forward = refused(
    "-p",
    "--port-forward",
    instead="use `ray dashboard` and `ray env` for Ray's own ports, and `ssh -L` for others",
    takes_value=True,
)


@click.group()
def ray() -> None:
    """Use a Ray cluster that `up` or `apply` has started.

    FILE is its cluster.yaml. On one of the cluster's hosts it only names the cluster. Elsewhere,
    its hosts are reached over SSH with its `auth`, as `up` reaches them.
    """


@ray.command(cls=SubmitCommand, context_settings={"allow_interspersed_args": False})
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
@start_option
@cluster_option
@json_option
@options_of_ray
@_no_port_forward
@refused("--stop", instead="run `nodeagentctl down FILE` afterwards")
@refused("--tmux", instead=_DETACH)
@refused("--screen", instead=_DETACH)
@refused("--extra-screen-args", instead=_DETACH, takes_value=True)
@refused("--args", instead="write the script's arguments after `--`", takes_value=True)
@refused("--disable-usage-stats", instead="give it to `ray start` in the file")
@click.argument(
    "command", nargs=-1, required=True, metavar="FILE SCRIPT [ARGS...] | [FILE] -- COMMAND..."
)
def submit(
    file: Path | None,
    is_script: bool,
    start: bool,
    detach: bool,
    cluster: str | None,
    as_json: bool,
    **keys: Any,
) -> None:
    """Run a Ray driver where losing the head will not kill it, and exit with its code.

    SCRIPT is a file here. It is sent along, and runs with Ray's Python in the home folder, where it
    finds the file's file_mounts. With --upload it runs in that folder instead.
    """
    given = {key: value for key, value in keys.items() if value not in (None, ())}
    with _own_failures(), contextlib.ExitStack() as stack:
        reached = reach(file, cluster)
        if is_script and reached.file:
            from nodeagent.ray.cli.script import script_job

            in_docker = reached.file.plan.worker.container is not None
            given = stack.enter_context(script_job(given, in_docker))
        document, upload = _resolve(given)
        if reached.client.is_remote and not is_script:
            from nodeagent.ray.cli.local_files import guard_local_files

            if guard := guard_local_files(reached, given["command"], uploads=upload is not None):
                document, upload = _resolve(given | {"env": [*given.get("env", ()), guard]})
        if start:
            _start(reached)
        job = submit_job(reached.client, "ray/drivers", document, upload, name=reached.cluster)
        stack.close()
        _attend(reached, job, detach, as_json)


def _attend(reached: Reached, job: JobInfo, detach: bool, as_json: bool) -> None:
    follow, stop = (reached.command(*it, then=job.id) for it in (("logs", "-f"), ("cancel",)))
    what_next = f"`{follow}` follows it, and `{stop}` stops it."
    if detach:
        show_json(job.raw) if as_json else say(job.id)
        return remark(what_next) if reached.client.is_remote else None
    try:
        job = show_until_end(reached.client, job, ranks=() if as_json else None, first_attempt=1)
    except (KeyboardInterrupt, OSError):
        remark(f"\nDetached. Job {job.id} goes on; {what_next}")
        raise
    exit_with_outcome(reached.client, job, as_json)


def _start(reached: Reached) -> None:
    """Its progress and failures are shown, but not its closing words."""
    if reached.file is None or (path := reached.file.path) is None:
        raise click.UsageError("--start needs a FILE, which says what to start.")
    from nodeagent.ray.cli.consent import ADD_YES
    from nodeagent.ray.cli.rollout import apply_to_joined

    try:
        with contextlib.redirect_stdout(io.StringIO()):
            if reached.by_its_auth:
                _invoke("up", file=path)
            else:
                apply_to_joined(reached.client, path, as_json=False, yes=False)
    except SystemExit:
        sys.exit(OWN_FAILURE)
    except Refusal as refusal:
        command = shlex.join(["up" if reached.by_its_auth else "apply", "--yes", str(path)])
        message = refusal.message.replace(ADD_YES, f"first run `nodeagentctl {command}`")
        raise Refusal(refusal.code, message) from None


def _invoke(name: str, **parameters: object) -> None:
    """Another command of nodeagentctl."""
    context = click.get_current_context()
    root = context.find_root().command
    assert isinstance(root, click.Group)
    command = root.get_command(context, name)
    assert command is not None
    context.invoke(command, **parameters)


@ray.command()
@file_argument
@click.option("--node", metavar="NAME", help="Beside the worker on this node.")
@start_option
@cluster_option
@options_of_ray
@_no_port_forward
@refused("--tmux", instead="start tmux in the shell, and it goes on when you leave")
@refused("--screen", instead="start screen in the shell, and it goes on when you leave")
@refused("--node-ip", instead="use --node NAME", takes_value=True)
@refused("-N", "--new", instead="each `ray attach` opens a new shell")
def attach(file: Path | None, node: str | None, start: bool, cluster: str | None) -> None:
    """Open a shell beside a Ray worker, with the environment that `ray start` had there."""
    from nodeagent.ray.cli.attach import run_shell

    with _own_failures():
        reached = reach(file, cluster)
        if start:
            _start(reached)
        sys.exit(run_shell(reached.client, reached.cluster, node))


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


def _for_a_file(command: click.Command, summary: str) -> None:
    """Adds a job's command, for whoever has a cluster.yaml and has not run `connect`."""

    @click.pass_context
    def run(context: click.Context, /, file: Path, **own: object) -> None:
        context.obj = reach(file, None).client
        context.invoke(command, **own)

    file = click.Argument(["file"], type=click.Path(readable=False, path_type=Path))
    # nodeagentctl gives each command its own --socket and --ssh.
    own = [parameter for parameter in command.params if parameter.expose_value]
    ray.add_command(click.Command(command.name, callback=run, params=[file, *own], help=summary))


_for_a_file(reading.logs, "Print the output of a job of `ray submit FILE`, as `logs` does.")
_for_a_file(cancelling.cancel, "Stop jobs of `ray submit FILE`, as `cancel` does.")


@ray.command()
@file_argument
@cluster_option
@json_option
def status(file: Path | None, cluster: str | None, as_json: bool) -> None:
    """Show Ray's head and workers, and why any part is missing.

    Of several clusters it shows your own, or else all.
    """
    from nodeagent.ray.cli.report import show_status

    reached = reach(file, cluster)
    try:
        answer = reached.client.get(route("ray", name=reached.cluster))
    except Refusal as refusal:
        if refusal.code != "ambiguous_ray_cluster":
            raise
        answers = list(_every_cluster(reached.client))
        answer = {"ray_clusters": answers}
    else:
        answers = [answer]
    if as_json:
        return show_json(answer)
    for answer in answers:
        if answer is not answers[0]:
            click.echo()
        show_status(answer)
    if reached.client.is_remote:
        remark("Those addresses are the hosts' own. Here, use `ray dashboard` and `ray env`.")


def _every_cluster(client: AgentConnection) -> Iterator[Json]:
    clusters = client.get(route("status"))["ray_clusters"]
    # With none left, or no quorum, the question that names none says which it is.
    for name in [each["name"] for each in clusters] or [None]:
        yield client.get(route("ray", name=name))


@ray.command()
@file_argument
@cluster_option
@json_option
def token(file: Path | None, cluster: str | None, as_json: bool) -> None:
    """Print Ray's token, which its dashboard asks for."""
    reached = reach(file, cluster)
    answer = reached.client.get(route("ray", "token", name=reached.cluster))
    show_json(answer) if as_json else say(answer["token"])


def _with_token(reached: Reached) -> tuple[Json, str]:
    """It also says why there is no dashboard, if the head knows."""
    answer = reached.client.get(route("ray", name=reached.cluster))
    if why := answer.get("no_dashboard"):
        remark(f"{why} `ray job` needs the dashboard; `nodeagentctl ray submit` does not.")
    return answer, reached.client.get(route("ray", "token", name=answer["name"]))["token"]


@ray.command()
@file_argument
@cluster_option
@json_option
def env(file: Path | None, cluster: str | None, as_json: bool) -> None:
    """Print what Ray's own commands need on this machine: eval "$(nodeagentctl ray env)".

    Over SSH they lead through a tunnel, which runs until `ray down`, or 12 hours without use.
    """
    from nodeagent.ray.config import environment_with

    answer, token = _with_token(reached := reach(file, cluster))
    if reached.client.is_remote:
        from nodeagent.ray.cli.background_tunnel import tunnel_variables

        variables = tunnel_variables(reached.client, answer["name"], token, remark)
    else:
        variables = {
            **environment_with(token),
            "RAY_ADDRESS": answer["address"],
            "RAY_API_SERVER_ADDRESS": answer["dashboard"],
        }
    if as_json:
        return show_json(variables)
    for name, value in variables.items():
        say(f"export {name}={shlex.quote(value)}")


@ray.command()
@file_argument
@click.option(
    "-p",
    "--port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Where to listen on loopback. The default is 8265, or any if that is taken.",
)
@cluster_option
@json_option
@options_of_ray
@refused(
    "--remote-port", instead="the dashboard's port is known, so leave it out", takes_value=True
)
def dashboard(file: Path | None, port: int | None, cluster: str | None, as_json: bool) -> None:
    """Print the address of Ray's dashboard on this machine, and serve it until Ctrl-C.

    It follows a change of head, and carries on when the host in use is lost.
    """
    from nodeagent.ray.cli.dashboard import serve_dashboard

    answer, token = _with_token(reached := reach(file, cluster))
    serve_dashboard(reached.client, answer["name"], token, port, as_json)


@ray.command()
@file_argument
@click.option("-y", "--yes", is_flag=True, help="As for `down`, with a cloud's FILE.")
@cluster_option
@json_option
@options_of_ray
@refused("--workers-only", instead="lower max_workers in the file, and run `up`")
@refused("--keep-min-workers", instead="lower max_workers in the file, and run `up`")
def down(file: Path | None, yes: bool, cluster: str | None, as_json: bool) -> None:
    """Stop Ray on every host, and name any that does not confirm.

    With the FILE of a cluster that `up` has launched in a cloud, it is `down FILE`.
    """
    from nodeagent.ray.cli.report import end_take_down
    from nodeagent.ray.cli.tunnel_files import end_tunnels

    reached = reach(file, cluster)
    if reached.by_its_auth and reached.file and reached.file.plan.cloud:
        return _invoke("down", file=file, yes=yes, as_json=as_json)
    answer: Json = {"name": reached.cluster, "confirmed": [], "unconfirmed": []}
    try:
        answer = reached.client.call("DELETE", route("ray", name=reached.cluster))
    except Refusal as refusal:
        if refusal.code == "forbidden" and reached.by_its_auth and file:
            return _invoke("down", file=file, as_json=as_json)  # It uses sudo, as `up` did.
        # A name that fits nothing may be a slip, with the cluster that was meant still running.
        if refusal.code != "no_ray_cluster" or cluster is not None:
            raise
    if reached.client.is_remote and answer["name"]:
        end_tunnels(answer["name"])
    end_take_down(answer, as_json)

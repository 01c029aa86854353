"""The `nodeagent` command."""

import asyncio
import os
import sys
from pathlib import Path

import click

from nodeagent import __version__
from nodeagent.errors import Refusal

_config = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Settings file. The default is /etc/nodeagent/agent.toml.",
)
_state_dir = click.option(
    "--state-dir", metavar="DIR", help="Where to keep state. The socket is then DIR/agent.sock."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="nodeagent")
def cli() -> None:
    """The daemon that runs on every host of a nodeagent cluster."""
    if sys.platform != "linux":
        raise Refusal(
            "needs_linux",
            "The agent runs only on Linux. To use a cluster from this machine, run "
            "`nodeagentctl connect USER@HOST`.",
        )


@cli.command()
@_config
@_state_dir
@click.option("--name", metavar="NAME", help="This node's name. The default is the host name.")
@click.option("--bind", metavar="ADDR[:PORT]", help="Where to listen. The default is :7846.")
@click.option("--advertise", metavar="ADDR[:PORT]", help="Where other hosts reach this one.")
@click.option("--head-priority", metavar="N", help="Higher is preferred as head; 0 is never head.")
@click.option("--log-format", metavar="FORMAT", help="auto, console, json or journal.")
@click.option("--log-level", metavar="LEVEL", help="debug, info, warning or error.")
def run(config: Path | None, **flags: str | None) -> None:
    """Run the agent in the foreground. Stopping it stops no job."""
    from nodeagent.daemon import interpreter

    with interpreter.sparing_imports():
        from nodeagent import agent
        from nodeagent.daemon import journal
        from nodeagent.settings import load_settings

    settings = load_settings(flags, os.environ, config)
    journal.configure(settings.log_format, settings.log_level)
    sys.exit(asyncio.run(agent.run(settings)))


@cli.command()
@_config
@_state_dir
def reset(config: Path | None, state_dir: str | None) -> None:
    """Make a stopped agent forget its cluster, so that it can join as a new node.

    Its running jobs go on, and are found again.
    """
    from nodeagent import features  # noqa: F401 - the ledger that is kept has their records
    from nodeagent.daemon.folder import StateFolder
    from nodeagent.daemon.superseded import keep_before_reset
    from nodeagent.settings import load_settings

    path = load_settings({"state_dir": state_dir}, os.environ, config).state_dir
    try:
        if not StateFolder.exists_at(path):
            raise Refusal("bad_state_dir", f"{path} is not an agent's state folder.")
        folder = StateFolder(path)
        kept = keep_before_reset(folder)
        folder.clear()
    except OSError as error:
        raise Refusal("disk_fault", f"Cannot reset {path} ({error.strerror}).") from None
    except Refusal as refusal:
        running = Refusal(refusal.code, f"An agent is using {path}; stop it first.")
        raise (running if refusal.code == "state_in_use" else refusal) from None
    click.echo(f"{path} belongs to no cluster now. Start the agent, and join it.", err=True)
    if kept:
        remedy = f"`nodeagentctl recover --from {folder.superseded}` brings its jobs back"
        click.echo(f"If no other host has that cluster's ledger, {remedy}.", err=True)


@cli.command()
@click.option("--keep", is_flag=True, help="Leave the cluster up until Ctrl-C, to play with.")
def demo(keep: bool) -> None:
    """Start five agents on loopback, kill the head, and show that work goes on."""
    from nodeagent.demo.failover import run_demo

    run_demo(keep)


@cli.command("cloud-libraries", hidden=True)
@click.argument("kind", type=click.Choice(["aws", "azure"]))
def cloud_libraries(kind: str) -> None:
    """Install what the head needs to launch instances, and print the Python that has it."""
    from nodeagent.cloud import libraries

    if os.geteuid() != 0:
        raise Refusal("forbidden", "Only root may install the cloud's libraries; use sudo.")
    folder = libraries.HOST_FOLDER
    click.echo(libraries.python_for(kind, folder, lambda text: click.echo(text, err=True)))


def main() -> None:
    try:
        cli(prog_name="nodeagent")
    except Refusal as refusal:
        click.echo(f"nodeagent: {refusal.message}", err=True)
        sys.exit(2 if refusal.code == "bad_setting" else 1)

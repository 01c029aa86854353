"""The `nodeagentctl` command. It alone names the features, and hands their parts to ctl/."""

import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import click

from nodeagent import __version__
from nodeagent.client.choice import choose_connection, local_connection
from nodeagent.ctl.screen import Json, remark
from nodeagent.errors import Refusal

if TYPE_CHECKING:
    from pathlib import Path

    from nodeagent.client.listed_hosts import ListedHosts
    from nodeagent.ctl.files import FileKind

# A command imports only its own module, in which it is the function of the same name.
_COMMANDS_BY_MODULE = {
    "ctl.cancel": ("cancel",),
    "ctl.connect": ("connect", "disconnect"),
    "ctl.dashboard": ("dashboard",),
    "ctl.enrolment": ("init", "token", "join", "leave", "key"),
    "ctl.events": ("events",),
    "ctl.execute": ("exec",),
    "ctl.explain": ("explain",),
    "ctl.files": ("check", "apply"),
    "ctl.forward": ("forward",),
    "ctl.jobs": ("jobs",),
    "ctl.logs": ("logs", "wait"),
    "ctl.maintenance": ("node", "gpu", "head", "cap"),
    "ctl.policy": ("policy",),
    "ctl.queue": ("hold", "release", "priority"),
    "ctl.recovery": ("backup", "recover"),
    "ctl.rerun": ("rerun",),
    "ctl.results": ("results", "cp", "rm"),
    "ctl.run": ("run",),
    "ctl.ssh_proxy": ("ssh-config", "ssh-proxy"),
    "ctl.status": ("status",),
    "doctor.cli": ("doctor",),
    "notify.cli": ("notify",),
    "pools.cli": ("pool",),
    "ray.cli.commands": ("ray",),
    "ray.launcher.commands": ("up", "down", "relay"),
    "usage.cli": ("usage",),
}
_MODULES = {name: module for module, names in _COMMANDS_BY_MODULE.items() for name in names}
_PASS_ON_EXIT_CODES = ("run", "wait", "exec")
_WRONG_USAGE = ("invalid_job", "invalid_file", "bad_request")


def _status_rows(status: Json) -> Iterator[tuple[str, str]]:
    if status.get("ray"):
        from nodeagent.ray.cli.status import ray_line

        for ray in status.get("ray_clusters") or [status["ray"]]:
            yield "Ray", ray_line(ray)
    if status.get("pools"):
        from nodeagent.pools.cli import pool_rows

        yield from pool_rows(status["pools"])


def _file_kinds() -> list["FileKind"]:
    from nodeagent.pools.cli import pool_files
    from nodeagent.ray.cli.files import CLUSTER_FILES

    # A cluster.yaml may repeat a key, which the other kinds refuse.
    return [CLUSTER_FILES, pool_files()]


def _hosts_in_file(path: "Path") -> "ListedHosts":
    from nodeagent.ray.cli.cloud_hosts import hosts_in_file

    return hosts_in_file(path)


def _explainers() -> dict[str, Callable[[Json], None]]:
    from nodeagent.pools.cli import explain_pool

    return {"pools": explain_pool}


class _Commands(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For a name that is mistyped, click suggests the nearest of those that are loaded.
        self._load([cmd_name] if cmd_name in _MODULES else _MODULES)
        return self.commands.get(cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        self._load(_MODULES)
        return sorted(self.commands)

    def _load(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.commands:
                module = importlib.import_module(f"nodeagent.{_MODULES[name]}")
                command = getattr(module, name.replace("-", "_"))
                _keep_summaries_whole(command)
                self.add_command(_taking_agent(command))

    def invoke(self, ctx: click.Context) -> object:
        def own_failure() -> int:
            if ctx.invoked_subcommand not in _PASS_ON_EXIT_CODES:
                return 1
            from nodeagent.ctl.follow import OWN_FAILURE

            return OWN_FAILURE

        try:
            return super().invoke(ctx)
        except Refusal as refusal:
            remark(refusal.message)
            if refusal.message.endswith("with sudo.") and _is_over_ssh(ctx):
                remark("That means on a host. From here, log in as root, with --ssh root@HOST.")
            if refusal.code in _WRONG_USAGE:
                sys.exit(2)
            sys.exit(own_failure())
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            os._exit(128 + signal.SIGPIPE)
        except OSError as error:
            action = f"use {error.filename}" if error.filename else "write"
            remark(f"Cannot {action}: {error.strerror}.")
            # Python's own way out would try to flush the same output again.
            os._exit(own_failure())


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="nodeagentctl")
@click.option(
    "--socket",
    metavar="PATH",
    help="The agent's socket. The default is NODEAGENT_SOCKET, or /run/nodeagent/agent.sock.",
)
@click.option(
    "--ssh",
    metavar="[USER@]HOST[,HOST...]",
    help="Use the agent on the first of these that answers. The default is NODEAGENT_SSH, "
    "or the cluster of `connect`.",
)
@click.pass_context
def cli(ctx: click.Context, socket: str | None, ssh: str | None) -> None:
    """Run and watch work on a nodeagent cluster, from any node, or over SSH from anywhere."""
    # `up` logs in to a host to reach the agent there, whatever cluster its user is connected to.
    is_relay = ctx.invoked_subcommand == "relay"
    ctx.obj = local_connection(socket) if is_relay else choose_connection(socket, ssh, remark)
    # The commands take these with `pass_meta_key`. As functions, they import only what is used.
    ctx.meta.update(feature_rows=_status_rows, file_kinds=_file_kinds, explainers=_explainers)
    ctx.meta.update(hosts_in_file=_hosts_in_file)


def _is_over_ssh(ctx: click.Context) -> bool:
    if after_the_command := ctx.meta.get("agent_options"):
        return after_the_command["ssh"] is not None
    return bool(ctx.obj.is_remote)


def _use_agent(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value is not None:
        given = ctx.meta.setdefault("agent_options", dict(ctx.find_root().params))
        given[parameter.name] = value
        ctx.obj = choose_connection(given["socket"], given["ssh"], remark)


def _taking_agent(command: click.Command) -> click.Command:
    """`--socket` and `--ssh` are as welcome after a command's name as before it."""
    for leaf in command.commands.values() if isinstance(command, click.Group) else [command]:
        for flag in ("--socket", "--ssh"):
            click.option(flag, hidden=True, expose_value=False, callback=_use_agent)(leaf)
    return command


def _keep_summaries_whole(command: click.Command) -> None:
    """In a list of commands, click would cut each first sentence off at the end of its line."""
    for each in (command, *(command.commands.values() if isinstance(command, click.Group) else ())):
        each.short_help = each.get_short_help_str(limit=sys.maxsize)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="nodeagentctl")
    finally:
        gc.freeze()  # Spares the last collection, which takes a tenth of a short command's time.


if __name__ == "__main__":
    main()

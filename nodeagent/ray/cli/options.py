"""Options that several of Ray's commands share, and those of Ray's own that have no place here."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

cluster_option = click.option(
    "--cluster",
    metavar="NAME",
    help="Which Ray cluster. By default the only one, or else your own.",
)
file_argument = click.argument(
    "file", required=False, type=click.Path(readable=False, path_type=Path)
)
start_option = click.option("--start", is_flag=True, help="Do `up FILE` first.")


def refused(*names: str, instead: str, takes_value: bool = False) -> Callable[[F], F]:
    def refuse(ctx: click.Context, _parameter: click.Parameter, value: object) -> None:
        if value:
            raise click.UsageError(f"{names[-1]} is for Ray's own command only; {instead}.", ctx)

    kind: dict[str, Any] = {"multiple": True} if takes_value else {"is_flag": True}
    return click.option(*names, hidden=True, expose_value=False, callback=refuse, **kind)


def options_of_ray(command: F) -> F:
    """Those that all of Ray's commands with a FILE have. Nothing is cached, so that one is met."""
    instead = "set cluster_name in the file, or leave FILE out and use --cluster"
    command = refused("-n", "--cluster-name", instead=instead, takes_value=True)(command)
    return click.option("--no-config-cache", is_flag=True, hidden=True, expose_value=False)(command)

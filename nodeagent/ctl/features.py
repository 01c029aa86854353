"""What features add to the core's commands. nodeagentctl.py names the features."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import click

from nodeagent.ctl.screen import Json

if TYPE_CHECKING:
    from nodeagent.ctl.files import FileKind


class FeatureHooks(NamedTuple):
    """Each is a function, so that a command imports only what it uses."""

    status_rows: Callable[[Json], Iterable[tuple[str, str]]] = lambda status: ()
    """Headings and texts, for the summary in `status`."""
    file_kinds: Callable[[], Iterable["FileKind"]] = tuple
    """For `check` and `apply`, in the order in which they are asked. Any other file is a job's."""
    explainers: Callable[[], Mapping[str, Callable[[Json], None]]] = dict
    """For `explain`: what shows an answer from /v1/KEY/NAME."""


def use_hooks(context: click.Context, hooks: FeatureHooks) -> None:
    context.meta[__name__] = hooks


def hooks() -> FeatureHooks:
    found: FeatureHooks = click.get_current_context().meta.get(__name__, FeatureHooks())
    return found

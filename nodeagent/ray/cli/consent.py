"""Asking before something that costs money, or that cannot be undone."""

import sys

import click

from nodeagent.ctl.progress import ProgressDisplay
from nodeagent.ctl.screen import plain, remark
from nodeagent.errors import Refusal

ADD_YES = "add --yes"


def require_consent(
    display: ProgressDisplay,
    what: str,
    question: str,
    code: str = "not_confirmed",
    otherwise: str = "Nothing was changed.",
) -> None:
    """Raises a Refusal with `code`, unless a person at a terminal agrees to `what`."""
    lines = "\n".join(map(plain, what.split("\n")))
    if sys.stdin is None or not sys.stdin.isatty():
        raise Refusal(code, f"{lines}\n{otherwise} To go ahead, {ADD_YES}.")
    with display.paused():
        remark(lines)
        try:
            agreed = click.confirm(question, err=True)
        except click.Abort:
            agreed = False
            remark("")
    if not agreed:
        raise Refusal(code, otherwise)

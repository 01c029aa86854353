"""`doctor`."""

import json
import sys
import textwrap

import click

from nodeagent.client.connection import ANSWER_WITHIN, AgentConnection, route
from nodeagent.ctl.screen import Json, columns, json_option, plain, show_json

MAX_FINDINGS_OF_A_KIND = 5
SECONDS_PER_HOST = 7.0
_COLOURS = {"problem": "red", "warning": "yellow", "ok": "green"}
_MARGIN = 19


@click.command()
@click.option("--all-paths", is_flag=True, help="Try every pair of hosts, even in a large cluster.")
@json_option
@click.pass_obj
def doctor(client: AgentConnection, all_paths: bool, as_json: bool) -> None:
    """Test every host and the paths between them, and say how to mend what is wrong.

    It exits with 1 if it finds a problem, and with 0 if it has only warnings.
    """
    hosts = sum(node["state"] != "left" for node in client.get(route("status"))["nodes"])
    # More than the agent allows itself for its three rounds.
    timeout = 3 * ANSWER_WITHIN + SECONDS_PER_HOST * hosts
    target = route("doctor", all_paths=all_paths or None)
    with client.open("GET", target, timeout=timeout) as response:
        answer = json.load(response)
    show_json(answer) if as_json else _show(answer["findings"])
    sys.exit(0 if answer["ok"] else 1)


def _show(findings: list[Json]) -> None:
    kinds: dict[tuple[str, str], list[Json]] = {}
    for finding in findings:
        kinds.setdefault((finding["check"], finding["code"]), []).append(finding)
    for alike in kinds.values():
        for finding in alike[:MAX_FINDINGS_OF_A_KIND]:
            level = click.style(f"{finding['level']:<9}", fg=_COLOURS.get(finding["level"]))
            _paragraph(f"{level}{finding['check']:<10}", finding["message"])
            if finding["remedy"]:
                _paragraph(" " * _MARGIN, f"Remedy: {finding['remedy']}")
        if (more := len(alike) - MAX_FINDINGS_OF_A_KIND) > 0:
            _paragraph(" " * _MARGIN, f"{more} more like that; see --json.")


def _paragraph(margin: str, text: str) -> None:
    """In a pipe it is one line, for grep."""
    width = max(columns() - _MARGIN, 40)
    lines = textwrap.wrap(plain(text), width, break_long_words=False, break_on_hyphens=False)
    click.echo(margin + f"\n{' ' * _MARGIN}".join(lines))

"""`usage`."""

import json
import time
from datetime import datetime

import click

from nodeagent import values
from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.moments import as_duration_or_moment
from nodeagent.client.records import UsageInfo
from nodeagent.ctl.screen import json_option, paragraph, remark, show_json, span
from nodeagent.ctl.table import table


@click.command()
@click.option(
    "--since",
    metavar="TIME",
    help="How long ago, as 2h or 7d, or when, as 2026-03-01. The default is all that is counted.",
)
@json_option
@click.pass_obj
def usage(client: AgentConnection, since: str | None, as_json: bool) -> None:
    """Show each owner's GPU-hours, and how many of them were idle or lost to faults."""
    start = 0.0
    if since is not None:
        try:
            start = max(values.moment(since, time.time()), 0.0)
        except values.BadValue as error:
            raise click.BadParameter(f"{error.message}.", param_hint="--since") from None
        since = as_duration_or_moment(since)
    with client.open("GET", route("usage", since=since)) as response:
        found = json.load(response)
    if as_of := response.getheader("Nodeagent-As-Of"):
        remark(
            f"The cluster has no quorum, so these figures end at {_local(as_of)}, "
            f"{span(as_of)} ago."
        )
    if as_json:
        return show_json(found)
    owners = [UsageInfo.from_json(each) for each in found]
    if owners:
        table(("OWNER", "GPU-HOURS", "IDLE", "LOST TO FAULTS"), [_row(each) for each in owners])
    else:
        paragraph("No GPU was held in that time.")
    counted_since = response.getheader("Nodeagent-Counted-Since")
    if counted_since and datetime.fromisoformat(counted_since).timestamp() > start:
        paragraph(f"GPU time is counted from {_local(counted_since)}.")


def _row(use: UsageInfo) -> list[object]:
    def share(hours: float) -> str:
        return f"{_hours(hours)} ({hours / use.gpu_hours:.0%})" if hours else "0"

    idle = "unknown" if use.idle_gpu_hours is None else share(use.idle_gpu_hours)
    return [use.owner, _hours(use.gpu_hours), idle, share(use.lost_gpu_hours)]


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 1 else f"{hours:.2f}" if hours >= 0.01 else f"{hours:.4f}"


def _local(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M:%S}"

"""`policy`."""

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import Json, json_option, remark, say, show_json
from nodeagent.ctl.table import table
from nodeagent.values import format_duration

_MEANINGS = {
    "default_timeout": "The time limit of a job that names none",
    "max_timeout": "The longest time limit that a user may name",
    "report_idle_after": "GPUs that are held but idle for this long are reported",
    "reclaim_idle_after": "GPUs that are held but idle for this long are taken back",
}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", metavar="[KEY TIME|off]", nargs=-1)
@json_option
@click.pass_obj
def policy(client: AgentConnection, words: tuple[str, ...], as_json: bool) -> None:
    """Show the rules for everyone's jobs, or as an admin set one.

    KEY is default_timeout, max_timeout, report_idle_after or reclaim_idle_after. Each is off until
    it is set. A time limit holds for jobs that are submitted from then on, and not for services.
    """
    if not words:
        shown = client.get(route("policy"))
        return show_json(shown) if as_json else _show(shown)
    if len(words) != 2:
        raise click.UsageError("Give a key and its value, as in `policy max_timeout 2d`.")
    key = words[0].strip().replace("-", "_")
    answer = client.post(route("policy"), {key: words[1]})
    if as_json:
        return show_json(answer)
    kept = " Jobs that were submitted before keep their limits." if "timeout" in key else ""
    say(f"{key} is {_value(answer[key])}.{kept}")


def _value(seconds: float | None) -> str:
    return "off" if seconds is None else format_duration(seconds)


def _show(shown: Json) -> None:
    if not shown["quorum"]:
        remark("Warning: the cluster has no quorum, so this may lack the last changes.")
    meanings = dict(_MEANINGS)
    if shown["max_timeout"] and not shown["default_timeout"]:
        meanings["default_timeout"] = "A job that names no time limit gets max_timeout"
    rows = [[key, _value(shown[key]), meaning] for key, meaning in meanings.items()]
    caps = dict(shown["gpu_caps"])
    rows.append(["cap", str(caps.pop("*", "off")), "The GPUs that an owner may hold at once"])
    rows += [[f"cap {who}", str(caps[who]), "In place of that"] for who in sorted(caps)]
    table(("KEY", "VALUE", "MEANING"), rows)

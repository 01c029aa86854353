"""The Ray cluster in words: a host's step, why it failed, and how a launch or a take-down ended."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import click

from nodeagent.ctl.progress import StepState
from nodeagent.ctl.screen import Json, plain, remark, say, show_json, with_age
from nodeagent.ctl.table import table
from nodeagent.ray.config import WAITING_FOR_HEAD
from nodeagent.wording import count, listed

LAST_LINES = 15
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True, slots=True)
class Failure:
    host: str
    step: str
    code: str
    message: str
    output: tuple[str, ...] = ()


def state_of(item: Json) -> StepState:
    """Of a host, or of one of its parts."""
    if item["failed"]:
        return StepState.FAILED
    return StepState.READY if item["ready"] else StepState.WORKING


def step_of(host: Json) -> str:
    state = state_of(host)
    if state is StepState.READY:
        return ": ".join(filter(None, ["ready", ", ".join(p["part"] for p in host["parts"])]))
    parts_by_message: dict[str, list[str]] = {}
    parts = [part for part in host["parts"] if state_of(part) is state]
    for part in [part for part in parts if part["code"] != WAITING_FOR_HEAD] or parts:
        parts_by_message.setdefault(part["message"], []).append(part["part"])
    steps = [f"{', '.join(parts)}: {message}" for message, parts in parts_by_message.items()]
    return "; ".join(steps) or ("not ready" if host["joined"] else "has not joined")


def failures_in(host: Json, name: str) -> list[Failure]:
    failures = [
        Failure(name, part["part"], part["code"], part["message"], tuple(part.get("output") or ()))
        for part in host["parts"]
        if part["failed"]
    ]
    if host["failed"] and not failures:
        return [Failure(name, "joining", "not_joined", step_of(host))]
    return failures


def failure_lines(failures: Sequence[Failure]) -> list[str]:
    """A fault that a hundred hosts share is told once, with all their names."""
    alike: dict[tuple[str, tuple[str, ...]], list[Failure]] = {}
    for failure in failures:
        alike.setdefault((failure.message, failure.output), []).append(failure)
    lines = []
    for (message, output), group in alike.items():
        hosts = ", ".join(dict.fromkeys(failure.host for failure in group))
        steps = ", ".join(dict.fromkeys(failure.step for failure in group))
        lines += [plain(f"{hosts}: {steps}: {message}"), *_quoted(output)]
    return lines


def _quoted(output: Sequence[str]) -> list[str]:
    # Ray colours its errors, and progress bars write over themselves.
    lines = (_COLOUR.sub("", line).rstrip().rpartition("\r")[2] for line in output[-LAST_LINES:])
    return [f"    | {plain(line.expandtabs())}" for line in lines]


def workers_of(ray: Json) -> str:
    return f"Ray workers {ray['workers']['ready']} of {ray['workers']['wanted']}"


def end_launch(
    name: str,
    ray: Json | None,
    as_json: bool,
    earlier: Sequence[Failure] = (),
    names: Mapping[str, str] | None = None,
    advice: Sequence[str] = (),
    extra: Json = None,
) -> None:
    """Exits with 1 unless all is up or queued. `earlier` failed on the way to an agent.

    `extra` has more keys for the JSON.
    """
    off = [(names or {}).get(node, node) for node in ray.get("off", ())] if ray else []
    failures = [failure for failure in earlier if failure.host not in off]
    lost = {failure.host for failure in failures}
    for host in ray["hosts"] if ray else ():
        shown = (names or {}).get(host["host"], host["host"])
        if host["joined"] or shown not in lost:
            failures += failures_in(host, shown)
    # Those that only wait for a head that has failed have nothing to mend.
    failures = [failure for failure in failures if failure.code != WAITING_FOR_HEAD] or failures
    whole = ray is not None and ray["ready"] and not failures
    queued = [
        plain(f"{host['host']}: the worker waits in the queue: {part['message']}")
        for host in (ray["hosts"] if ray else ())
        for part in host["parts"]
        if part.get("queued")
    ]
    for line in (*failure_lines(failures), *queued):
        remark(line)
    for note in ray["notes"] if ray else ():
        remark(f"Note: {note}")
    if as_json:
        outcome = {"ready": whole, "failures": [asdict(failure) for failure in failures]}
        show_json((ray or {"name": name}) | outcome | (extra or {}))
    elif ray and ray["head"] and (whole or queued or ray["workers"]["ready"]):
        verdict = "up" if whole else "partly up"
        say(f"{name} is {verdict}: {workers_of(ray)}, with the head on {ray['head']}.")
        for line in advice:
            say(line)
    if failures or not (whole or queued):
        hosts = list(dict.fromkeys(failure.host for failure in failures))
        verdict = f"{count(len(hosts), 'host')} failed ({listed(hosts)})"
        remark(f"{verdict if hosts else f'{name} is not ready'}. Mend that, and run this again.")
        sys.exit(1)


def end_take_down(answer: Json, as_json: bool) -> None:
    """Exits with 1 unless every host has confirmed."""
    missing = answer["unconfirmed"]
    if as_json:
        show_json(answer)
    elif not missing and answer["confirmed"]:
        say(f"{answer['name']} is down; {count(len(answer['confirmed']), 'host')} confirmed.")
    elif not missing:
        say(f"{answer['name'] or 'Ray'} is not running.")
    for host in missing:
        remark(plain(f"{host['node']} did not confirm: {host['message']}"))
        for line in _quoted(host.get("output", ())):
            remark(line)
    if missing:
        remark(f"Ray may still run on {listed(host['node'] for host in missing)}.")
        sys.exit(1)


def show_status(ray: Json) -> None:
    whose = f" ({ray['owner']}'s)" if ray.get("owner") else ""
    say(f"{ray['name']}{whose}: {workers_of(ray)}", bold=True)
    standbys = f"; standing by: {', '.join(ray['standbys'])}" if ray["standbys"] else ""
    say(f"Head       {ray['head'] or 'none'}{standbys}")
    if ray.get("off"):
        say(f"Off        {listed(ray['off'], 8)}, until Ray needs more")
    if ray.get("idle"):
        say(f"Idle       {listed(ray['idle'], 8)}, whose GPUs are free until Ray needs more")
    say(f"Address    {ray['address']}")
    no_dashboard = ray.get("no_dashboard")
    say(f"Dashboard  {f'none. {no_dashboard}' if no_dashboard else ray['dashboard']}")
    if ray.get("client"):
        say(f"Client     {ray['client']}")
        say(f"Serve      {ray['serve']}")
    click.echo()
    rows = [
        [host["host"], state_of(host).value, ", ".join(part["part"] for part in host["parts"])]
        for host in ray["hosts"]
    ]
    table(("HOST", "STATE", "PARTS"), rows)
    missing = []
    for host in ray["hosts"]:
        for part in host["parts"]:
            if part["failed"] or not part["ready"]:
                output = tuple(part.get("output") or ())
                missing += [
                    Failure(host["host"], part["part"], part["code"], with_age(part), output)
                ]
        if not host["parts"]:
            missing += failures_in(host, host["host"])
    notes = [f"Note: {note}" for note in ray["notes"] if note != no_dashboard]
    if lines := failure_lines(missing) + notes:
        click.echo()
    for line in lines:
        say(line)

"""`forward`."""

import re

import click

from nodeagent.client.connection import AgentConnection
from nodeagent.ctl.job_names import pick_job
from nodeagent.ctl.screen import json_option

_PORTS = re.compile(r"(?:([0-9]{1,5}):)?([0-9]{1,5})")


def _read_ports(
    _context: click.Context, _parameter: click.Parameter, words: tuple[str, ...]
) -> list[tuple[int | None, int]]:
    pairs: list[tuple[int | None, int]] = []
    for word in words:
        found = _PORTS.fullmatch(word)
        if not found or not 0 < int(found[2]) < 2**16 or int(found[1] or 0) >= 2**16:
            raise click.BadParameter(
                f"{word!r} is not PORT or LOCAL:PORT, such as 8888 or 9000:8888. "
                "Ports go from 1 to 65535, and a LOCAL of 0 is any that is free."
            )
        pairs.append((int(found[1]) if found[1] else None, int(found[2])))
    here = [port if local is None else local for local, port in pairs if local != 0]
    if twice := [port for port in here if here.count(port) > 1]:
        raise click.BadParameter(f"Local port {twice[0]} is given twice.")
    return pairs


@click.command()
@click.option("--task", type=click.IntRange(0), metavar="N", help="This task, not the first.")
@json_option
@click.argument("job")
@click.argument("ports", nargs=-1, required=True, metavar="[LOCAL:]PORT...", callback=_read_ports)
@click.pass_obj
def forward(
    client: AgentConnection,
    task: int | None,
    as_json: bool,
    job: str,
    ports: list[tuple[int | None, int]],
) -> None:
    """Bring ports of a task to this machine's loopback, until Ctrl-C or the job's end.

    It waits for the job to start and to listen, and follows it to another host.
    """
    # These are slow to import, and `nodeagentctl --help` loads every command.
    import asyncio

    from nodeagent.ctl.forwarded_ports import ForwardedPorts

    asyncio.run(ForwardedPorts(client, pick_job(client, job), task, as_json).run(ports))

"""`dashboard`."""

import socket

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import remark, say

USUAL_PORT = 7848


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help=f"Where to listen on 127.0.0.1. The default is {USUAL_PORT}, or any if that is taken.",
)
@click.pass_obj
def dashboard(client: AgentConnection, port: int | None) -> None:
    """Print the address of a live page of the cluster, and serve it until Ctrl-C.

    The page shows what you may see with other commands, and changes nothing.
    """
    from nodeagent.ctl.dashboard_proxy import open_window

    with client.open("GET", route("dashboard")):
        pass
    with open_window(client, [USUAL_PORT, 0] if port is None else [port]) as window:
        port = window.server_address[1]
        say(f"http://127.0.0.1:{port}/?token={window.token}")
        tunnel = f"ssh -NL {port}:127.0.0.1:{port} {socket.gethostname()}"
        remark(f"Open that in a browser. From another machine, first run `{tunnel}`.")
        remark("Ctrl-C closes it.")
        window.serve_forever()

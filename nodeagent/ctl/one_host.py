"""For the commands that change the host that takes them, and not its cluster."""

from nodeagent.client.connection import AgentConnection
from nodeagent.errors import Refusal


def require_one_host(client: AgentConnection, command: str) -> None:
    """Over SSH any host of the cluster may answer, unless the user has named one."""
    if not client.names_one_host:
        raise Refusal(
            "bad_request",
            f"`{command}` changes the host that it runs on, so name exactly one, as in "
            f"`nodeagentctl --ssh root@HOST {command}`.",
        )

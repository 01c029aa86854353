"""The variables that the `docker` command sets from `proxies` in its user's config.json."""

import json
import os

from nodeagent.exec.accounts import Account, read_file

_VARIABLES = {
    "httpProxy": "HTTP_PROXY",
    "httpsProxy": "HTTPS_PROXY",
    "ftpProxy": "FTP_PROXY",
    "allProxy": "ALL_PROXY",
    "noProxy": "NO_PROXY",
}


def proxy_environment(owner: Account, socket: str) -> dict[str, str]:
    """Blocks. Only the owner's file counts, since a proxy's address may hold a password."""
    folder = f"{owner.home}/.docker" if owner.home else None
    if owner.uid == os.geteuid():
        folder = os.environ.get("DOCKER_CONFIG") or folder
    config = read_file(f"{folder}/config.json", owner) if folder else None
    try:
        proxies = json.loads(config or b"{}")["proxies"]
        chosen = proxies.get(f"unix://{socket}") or proxies["default"]
        found = {name: str(chosen[key]) for key, name in _VARIABLES.items() if chosen.get(key)}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}
    return found | {name.lower(): value for name, value in found.items()}

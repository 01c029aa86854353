"""Registry credentials, found as the `docker` command finds them. Everything here blocks."""

import base64
import json
import os
import subprocess
from typing import Any

import structlog

from nodeagent.exec.accounts import Account, own_home, read_file, rights_of
from nodeagent.exec.lookups import run_child

_HUB = "docker.io"
_HUB_ADDRESS = "https://index.docker.io/v1/"
_HELPER_SECONDS = 30

log = structlog.get_logger()


def registry_of(image: str) -> str:
    first, slash, _ = image.partition("/")
    is_host = slash and ("." in first or ":" in first or first == "localhost")
    return _host_of(first) if is_host else _HUB


def registry_auth(image: str, owner: Account) -> str | None:
    """The X-Registry-Auth header: from the owner's config.json, or else the agent's user's."""
    registry = registry_of(image)
    own = os.environ.get("DOCKER_CONFIG") or f"{own_home() or ''}/.docker"
    places: list[tuple[str, Account | None]] = [(own, None)]
    if owner.home and owner.uid != os.geteuid():
        places.insert(0, (f"{owner.home}/.docker", owner))
    for folder, account in places:
        # With its user's rights, or a link there would lend them someone else's login.
        if (config := read_file(f"{folder}/config.json", account)) is None:
            continue
        try:
            found = _look_up(json.loads(config), registry, account)
        except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
            # Its own words might quote a secret.
            log.warning("docker_config_unusable", folder=folder, error=type(error).__name__)
            continue
        if found:
            found["serveraddress"] = _address_of(registry)
            return base64.urlsafe_b64encode(json.dumps(found).encode()).decode()
    return None


def _host_of(address: str) -> str:
    host = address.rpartition("://")[2].partition("/")[0]
    return _HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def _address_of(registry: str) -> str:
    return _HUB_ADDRESS if registry == _HUB else registry


def _look_up(config: Any, registry: str, account: Account | None) -> dict[str, str] | None:
    def entry(section: str) -> Any:
        entries = (config.get(section) or {}).items()
        return next((value for name, value in entries if _host_of(name) == registry), None)

    helper = entry("credHelpers") or config.get("credsStore")
    if helper and (found := _ask_helper(helper, registry, account)):
        return found
    stored = entry("auths") or {}
    fields = ("username", "password", "identitytoken", "registrytoken")
    found = {name: str(stored[name]) for name in fields if stored.get(name)}
    if stored.get("auth"):
        user, _, password = base64.b64decode(stored["auth"]).decode().partition(":")
        found |= {"username": user, "password": password}
    return found or None


def _ask_helper(helper: str, registry: str, account: Account | None) -> dict[str, str] | None:
    if "/" in helper:
        raise ValueError("a helper is a name, not a path")
    # A user's file names the program, so the program runs as that user.
    options, program = rights_of(account), f"docker-credential-{helper}"
    if account:
        options["env"] = {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": account.home,
            "USER": account.name,
        }
    try:
        question = _address_of(registry).encode()
        code, answer = run_child(program, [program, "get"], options, question, _HELPER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("credential_helper_failed", helper=helper, error=type(error).__name__)
        return None
    if code:
        return None
    reply = json.loads(answer)
    user, secret = str(reply.get("Username") or ""), str(reply.get("Secret") or "")
    if not secret:
        return None
    if user == "<token>":
        return {"identitytoken": secret}
    return {"username": user, "password": secret}

"""Why a login failed. `ssh` exits with 255 whatever the cause, so its verbose log must tell."""

import os
import re
import shlex
from collections.abc import Collection

from nodeagent.ssh.config import SshConfig
from nodeagent.wording import count, listed

TOO_MANY_KEYS = "Too many authentication failures"


def _host_key(log: str) -> str | None:
    """The type and fingerprint of the key that the host showed."""
    return _last(r"Server host (?:key|certificate): (\S+ [^\s,]+)", log)


def added_host_key(log: str, config: SshConfig) -> str | None:
    """A sentence, if the login wrote to known_hosts or failed to."""
    if "Failed to add the host to the list of known hosts" in log:
        return f"Warning: cannot add {config.hostname} to {config.known_hosts}."
    name = _last(r"Permanently added '(.*)'", log)
    if name is None or config.known_hosts == os.devnull:
        return None
    return f"Added {name} ({_host_key(log)}) to {config.known_hosts}."


def diagnose(log: str, config: SshConfig, locked_keys: Collection[str]) -> tuple[str, str]:
    """A code and a message. `locked_keys` are those that no passphrase opened."""
    if re.search(r"Permission denied \(", log) or TOO_MANY_KEYS in log:
        return (
            "key_refused",
            f"The host refused to let {config.user} in: {_keys(log, locked_keys)}.",
        )
    if "Host key verification failed" in log:
        return _host_key_failure(log)
    if "Could not resolve hostname" in log:
        return "no_route", f"The name {config.hostname} does not resolve."
    if "percent_expand" in log or "percent_dollar_expand" in log:
        return "ssh_config", "`ssh` refuses a % or $ in a path, or in the proxy command."
    if "timed out" in log:
        cause = f"no answer within {config.connect_within} s"
    else:
        last_line = _last(r"^(?!debug1:|OpenSSH_)(.+)", log) or "`ssh` ended"
        cause = last_line.rpartition(": ")[2].rstrip(".")
        cause = cause.removesuffix(" by UNKNOWN port 65535")  # Its name for the end of a proxy.
    way = ""
    if config.has_proxy_command or config.jumps:
        way = " through the proxy command" if config.has_proxy_command else " through the jump host"
    code = "ssh_failed" if "Remote protocol version" in log else "no_route"
    return code, f"Cannot reach SSH on port {config.port}{way}: {cause}."


def _host_key_failure(log: str) -> tuple[str, str]:
    if re.search(r"REVOKED HOST KEY|revoked by file|Certificate invalid", log):
        return "host_key_refused", "Its host key is revoked, or its certificate is not valid."
    if name := _last(r"[Hh]ost key for (\S+) has changed and", log):
        file = _last(r"Offending \S+ key in (.*):\d+", log) or "known_hosts"
        return "host_key_changed", (
            f"Its host key has changed, to {_host_key(log)}, so it may be another machine. If it "
            f"was reinstalled, run `ssh-keygen -f {shlex.quote(file)} -R {shlex.quote(name)}`."
        )
    if "you have requested strict checking" not in log:
        return "host_key_unknown", "You did not accept its host key."
    return "host_key_unknown", (
        f"Its host key, {_host_key(log)}, is not known; check it by connecting once with `ssh`, "
        "or use --accept-new-host-keys."
    )


def _keys(log: str, locked_keys: Collection[str]) -> str:
    unusable = dict(re.findall(r'^Load key "(.*)": (.*)', log, re.MULTILINE))
    notes = {path: f"{path} is not a usable private key ({why})" for path, why in unusable.items()}
    notes |= {path: f"{path} is encrypted, so load it with `ssh-add`" for path in locked_keys}
    offers = re.findall(r"Offering public key: (.*) \S+ (?:SHA256|MD5):\S+(.*)", log)
    files = [name for name, source in offers if "explicit" in source]
    # A key with no public half beside it is not offered first.
    alone = filter(os.path.exists, re.findall(r"Trying private key: (.*)", log))
    tried = [path for path in dict.fromkeys([*files, *alone]) if path not in notes]
    if others := len(offers) - len(files):
        tried.append(f"{count(others, 'key')} of the SSH agent")
    summary = f"tried {listed(tried)}" if tried else "there is no key to try"
    return "; ".join([summary, *notes.values()])


def _last(pattern: str, log: str) -> str | None:
    found: list[str] = re.findall(pattern, log, re.MULTILINE)
    return found[-1] if found else None

"""Why a login failed. `ssh` exits with 255 whatever the cause, so its verbose log must tell."""

import os
import re

from nodeagent.ssh.errors import HostError
from nodeagent.wording import listed

TOO_MANY_KEYS = "Too many authentication failures"
# The first that the log matches counts. With none, SSH was never reached.
_CODES = {
    "key_refused": rf"Permission denied \(|{TOO_MANY_KEYS}",
    "host_key_refused": "REVOKED HOST KEY|revoked by file|Certificate invalid",
    "host_key_changed": "HOST IDENTIFICATION HAS CHANGED",
    "host_key_unknown": "Host key verification failed",
    "ssh_config": "percent_expand|percent_dollar_expand|too long",
    "ssh_failed": "Remote protocol version",
}


def diagnose(
    log: str, stderr: bytes, unanswered: list[str], accept_by: str = "--accept-new-host-keys"
) -> HostError:
    """The message is the last line of `ssh`, and what came before it is the output."""
    code = next((code for code, sign in _CODES.items() if re.search(sign, log)), "no_route")
    *earlier, message = re.findall(r"^(?!debug1:|OpenSSH_).+", log, re.M) or ["`ssh` ended."]
    if code == "key_refused":
        message += f" Tried {listed(_keys_tried(log)) or 'no key'}."
        for path in re.findall(r"passphrase for key '(.*)'", "\n".join(unanswered)):
            message += f" {path} is encrypted, so load it with `ssh-add`."
    elif code == "host_key_unknown":
        key = "".join(re.findall(r"Server host (?:key|certificate): (\S+ [^\s,]+)", log))
        message += f" Check {key} by connecting once with `ssh`, or use {accept_by}."
    return HostError(code, message, stderr + "\n".join(earlier).encode())


def added_host_keys(log: str) -> list[str]:
    """The lines that the user should see although the login worked."""
    return re.findall(r"Permanently added [^\r\n]*|Failed to add the host [^\r\n]*", log)


def _keys_tried(log: str) -> list[str]:
    """A key of the SSH agent goes by its comment."""
    offered = re.findall(r"Offering public key: (.*?) ?\S+ ((?:SHA256|MD5):\S+)", log)
    # A key with no public half beside it is not offered first.
    alone = filter(os.path.exists, re.findall(r"Trying private key: (.*)", log))
    return [*(name or fingerprint for name, fingerprint in offered), *alone]

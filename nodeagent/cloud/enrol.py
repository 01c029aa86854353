"""Making a host of an instance, over SSH. The laptop and the head take the same steps.

Each step can be repeated, since whoever began them may have been lost.
"""

import shlex
import time
import urllib.parse
from pathlib import Path

from nodeagent.cloud.libraries import HOST_FOLDER
from nodeagent.cloud.records import CloudSpec, Instance
from nodeagent.provision.installer import Installer
from nodeagent.provision.packages import Packages
from nodeagent.ssh.config import SshTarget
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.shell import RemoteShell

LOG_IN_EVERY = 2.0
KEY_ARRIVES_WITHIN = 120.0
"""sshd may be up before cloud-init has put the keys in place."""
BOOT_SCRIPTS_WITHIN = 1800.0
LIBRARIES_WITHIN = 1200.0

_WHILE_BOOTING = ("no_route", "key_refused", "ssh_failed", "ssh_lost")
_AUTHORIZE = (
    'umask 077; mkdir -p "$HOME/.ssh"; f="$HOME/.ssh/authorized_keys"; touch "$f" || exit; '
    "while read -r key; do "
    'grep -qxF -- "$key" "$f" || printf "\\n%s\\n" "$key" >>"$f" || exit; done'
)
# The file's UserData may add apt's sources or mount disks. How it ended is not ours to judge.
_AWAIT_BOOT = (
    "if command -v cloud-init; then "
    "while cloud-init status 2>&1 | grep -q '^status: running'; do sleep 2; done; fi"
)
# Variables beat agent.toml, which stays as the image has it.
_CONFIGURE = (
    'd=/etc/systemd/system/nodeagent.service.d; new=$(cat); umask 022; mkdir -p "$d" || exit; '
    'if [ "$new" != "$(cat "$d/cloud.conf" 2>/dev/null)" ]; then '
    'echo "$new" >"$d/cloud.conf" && sync "$d/cloud.conf" && systemctl daemon-reload && '
    "if systemctl -q is-active nodeagent; then systemctl restart nodeagent; fi || "
    '{ rm -f "$d/cloud.conf"; exit 1; }; fi'
)


def target_of(
    spec: CloudSpec,
    instance: Instance,
    address: str,
    key: Path | None,
    folder: Path,
    proxy_command: str | None = None,
) -> SshTarget:
    """A cloud gives the same address to one instance after another, so keys go by instance."""
    keys = folder / "host-keys"
    keys.mkdir(mode=0o700, parents=True, exist_ok=True)
    own_keys = keys / urllib.parse.quote(instance.id, safe="")
    return SshTarget(address, spec.ssh_user, None, key, proxy_command, own_known_hosts=own_keys)


def await_login(shell: RemoteShell, within: float) -> None:
    """Raises the last try's HostError."""
    keys = shell.target.own_known_hosts
    is_new = keys is not None and not keys.exists()
    give_up_at = time.monotonic() + within
    while True:
        try:
            shell.connect()
            return
        except HostError as error:
            if keys is not None and is_new:
                # Its first boot may yet replace the host key that its image had.
                keys.unlink(missing_ok=True)
            if error.code == "key_refused":
                give_up_at = min(give_up_at, time.monotonic() + KEY_ARRIVES_WITHIN)
            if error.code not in _WHILE_BOOTING or time.monotonic() + LOG_IN_EVERY > give_up_at:
                raise
        time.sleep(LOG_IN_EVERY)


def set_up(installer: Installer, spec: CloudSpec, host: str, packages: Packages) -> None:
    """Leaves it with an agent of that name, which has yet to join."""
    node_type = spec.type_of(host)
    leads = node_type is not None and node_type.leads
    keys = "".join(f"{key.strip()}\n" for key in (spec.owner_key, spec.launch_key) if key)
    installer.do("adding the SSH keys", _AUTHORIZE, keys.encode(), as_root=False)
    installer.do("waiting for cloud-init", _AWAIT_BOOT, within=BOOT_SCRIPTS_WITHIN)
    installer.inspect()
    settings = f"[Service]\nEnvironment=NODEAGENT_NAME={host} NODEAGENT_HEAD_PRIORITY={leads:d}\n"
    installer.do(f"naming it {host}", _CONFIGURE, settings.encode())
    if leads:
        installer.keep(packages)
    installer.install(packages)
    if leads:
        brought = shlex.quote(str(HOST_FOLDER / spec.kind / "bin/python"))
        installer.add_to_ordinary("python3-venv", unless=f"test -x {brought}")
        command = shlex.join(["nodeagent", "cloud-libraries", spec.kind])
        installer.do(f"installing the libraries for {spec.kind}", command, within=LIBRARIES_WITHIN)

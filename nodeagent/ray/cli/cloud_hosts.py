"""The way from this machine to a cloud file's leading hosts, and what is remembered of it.

As a program, it asks the cloud for their addresses, for `ListedHosts`.
"""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nodeagent.client.choice import remembered_path
from nodeagent.client.listed_hosts import ListedHosts, write_hosts
from nodeagent.cloud.records import CloudSpec, Instance
from nodeagent.ctl.screen import remark
from nodeagent.errors import Refusal
from nodeagent.ray.file.mounts import locate_file
from nodeagent.ray.file.reader import ClusterFile, read_cluster_file
from nodeagent.ssh.config import SshTarget
from nodeagent.ssh.login_folder import name_for

if TYPE_CHECKING:
    from nodeagent.cloud.account import CloudAccount

_MODULE = "nodeagent.ray.cli.cloud_hosts"
_PLACE = ("region", "location", "resource_group", "subscription_id")


class CloudFile:
    def __init__(self, file: ClusterFile) -> None:
        assert file.plan.cloud is not None and file.path is not None
        self.file, self.path, self.name = file, file.path, file.plan.name
        self.spec = _with_absolute_keys(file.plan.cloud, file)
        self._folder = Path(remembered_path()).with_name("clouds")
        provider = json.loads(self.spec.provider)
        place = [provider.get(key) for key in _PLACE]
        # Files for two accounts may have the same name and region.
        identity = name_for(os.path.realpath(file.path), self.spec.kind, self.name, place)
        self.hosts_path = self._folder / f"{identity}.json"

    def command(self, *words: str) -> str:
        return shlex.join(["nodeagentctl", *words, str(self.path)])

    def account(self, step: Callable[[str], None]) -> "CloudAccount":
        from nodeagent.cloud.account import CloudAccount
        from nodeagent.cloud.libraries import user_folder

        return CloudAccount(self.spec, user_folder(), step)

    def target(self, instance: Instance, key: Path | None) -> SshTarget:
        from nodeagent.cloud.enrol import target_of

        assert instance.address is not None
        proxy_command = self.file.plan.proxy_command
        return target_of(self.spec, instance, instance.address, key, self._folder, proxy_command)

    def remember(self, instances: Iterable[Instance], key: Path | None) -> bool:
        """Whether a leading host is among them that can be logged in to."""
        leads = [it for it in instances if it.leads and it.is_on and it.address]
        leads.sort(key=lambda it: it.host)
        write_hosts(self.hosts_path, {it.host: self.target(it, key) for it in leads})
        return bool(leads)

    def hosts(self) -> ListedHosts:
        look_up = (_MODULE, os.path.realpath(self.path), str(self.hosts_path))
        return ListedHosts(self.name, self.hosts_path, look_up)


def hosts_in_file(path: Path) -> ListedHosts:
    """For `connect FILE`."""
    file = read_cluster_file(path)
    if file.plan.cloud is None:
        file.for_launch()  # It says why, if the file is for a cloud.
        remedy = "give `connect` one of its hosts, as USER@HOST"
        raise Refusal("bad_request", f"{path} is not a file for aws or azure; {remedy}.")
    return CloudFile(file).hosts()


def _with_absolute_keys(spec: CloudSpec, file: ClusterFile) -> CloudSpec:
    auth = json.loads(spec.auth)
    for name in ("ssh_private_key", "ssh_public_key"):
        if auth.get(name):
            auth[name] = str(locate_file(file, str(auth[name])))
    return replace(spec, auth=json.dumps(auth))


def _look_up(path: Path, hosts_path: Path) -> None:
    file = read_cluster_file(path) if path.exists() else None
    cloud = CloudFile(file) if file and file.plan.cloud else None
    if cloud is None or cloud.hosts_path.name != hosts_path.name:
        raise Refusal(
            "no_hosts",
            f"{path} is gone, or is for another cluster now; run `nodeagentctl connect FILE` "
            "again, or `nodeagentctl disconnect`.",
        )
    cloud.hosts_path = hosts_path
    try:
        with cloud.account(lambda step: remark(f"nodeagent: {step}")) as account:
            instances = account.instances()
            key = account.login_key() if any(it.is_on for it in instances) else None
    except Refusal as refusal:
        message = f"No known host of {cloud.name} answers, and the cloud cannot be asked."
        raise Refusal(refusal.code, f"{message} {refusal.message}") from None
    if not cloud.remember(instances, key):
        raise Refusal(
            "no_hosts",
            f"The cloud lists no running head or standby of {cloud.name}; "
            f"`{cloud.command('up')}` starts them.",
        )


if __name__ == "__main__":
    try:
        _look_up(Path(sys.argv[1]), Path(sys.argv[2]))
    except Refusal as refusal:
        print(refusal.message)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(1)

"""Starting instances from this machine and logging in to them, on their hosts' own threads."""

import math
import secrets
import threading
import time
from collections.abc import Collection
from pathlib import Path

from nodeagent.cloud.account import CloudAccount
from nodeagent.cloud.enrol import await_login
from nodeagent.cloud.records import CloudError, Instance, InstanceState
from nodeagent.ray.cli.cloud_hosts import CloudFile
from nodeagent.ray.launcher.cloud.decisions import hosts_in, own_twins, serving
from nodeagent.ray.launcher.group import CONNECTING, POLL_EVERY, HostGroup
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.shell import RemoteShell

LIST_EVERY = 1.0
LISTED_WITHIN = 60.0
"""A cloud lists a change, or an instance's address, only after a while."""
BOOTS_WITHIN = 900.0
FIRST_LOGIN_WITHIN = 90.0
"""For a running instance that has never let this machine in, and so may be booting."""
STARTING = "starting its instance"


class CloudInstances:
    def __init__(self, cloud: CloudFile, account: CloudAccount) -> None:
        self._cloud, self._account = cloud, account
        self.key: Path | None = None
        self.listed: list[Instance] | None = None
        """As last seen."""
        self.started: dict[str, Instance] = {}
        self.starting: set[str] = set()
        """The hosts whose call the cloud has yet to answer."""
        self._launch = f"up-{secrets.token_hex(8)}"
        self._earlier: set[str] = set()
        self._listing, self._listed_at = threading.Lock(), -math.inf
        self._turn, self._has_ended = threading.Lock(), False

    def listing(self, max_age: float = 0.0) -> list[Instance]:
        with self._listing:
            if self.listed is None or time.monotonic() >= self._listed_at + max_age:
                self.listed, self._listed_at = self._account.instances(), time.monotonic()
                self._earlier |= {each.id for each in self.listed if each.launch != self._launch}
            return self.listed

    def is_new(self, host: str) -> bool:
        return host in self.started and self.started[host].id not in self._earlier

    def start(self, host: str) -> None:
        with self._turn:
            if self._has_ended:
                raise CloudError("cloud_closed", "It was not launched.")
            self.starting.add(host)
        try:
            self.started[host] = self._account.start(host, self._launch)
        finally:
            self.starting.discard(host)

    def start_no_more(self, within: float) -> None:
        """It waits for the calls under way, so that a listing has what they have launched."""
        with self._turn:
            self._has_ended = True
        give_up_at = time.monotonic() + within
        while self.starting and time.monotonic() < give_up_at:
            time.sleep(POLL_EVERY)

    def log_in_at_once(self, group: HostGroup, host: str) -> RemoteShell:
        """One try, at the address that was last listed."""
        instance = serving(host, self.listed or ())
        if instance is None or instance.address is None:
            raise HostError("no_address", "It has no address.")
        return self._log_in(group, instance, 0.0)

    def log_in(self, group: HostGroup, host: str, to_start: Collection[str] = ()) -> RemoteShell:
        """It waits for an instance that may be booting."""
        if host in to_start:
            group.step(host, STARTING)
            was_stopped = host in hosts_in(self.listed or (), InstanceState.STOPPED)
            self.start(host)
            if was_stopped and self.is_new(host):
                group.display.remark(
                    f"{host} gets a new instance, since its node_config or key has changed. "
                    "The old one stays stopped, with its ledger and results."
                )
        before = serving(host, self.listed or ())
        is_booting = host in to_start or before is None or before.state is InstanceState.PENDING
        while True:
            instance = self._await_address(group, host)
            keys = self._cloud.target(instance, self.key).own_known_hosts
            within = 0.0 if keys and keys.exists() else FIRST_LOGIN_WITHIN
            try:
                shell = self._log_in(group, instance, BOOTS_WITHIN if is_booting else within)
            except HostError:
                if not self._has_given_way(instance):
                    raise
            else:
                if not self._has_given_way(instance):
                    return shell

    def _log_in(self, group: HostGroup, instance: Instance, within: float) -> RemoteShell:
        group.step(instance.host, f"{CONNECTING} to {instance.id} at {instance.address}")
        shell = group.shell_for(instance.host, self._cloud.target(instance, self.key))
        give_up_at = time.monotonic() + within
        while True:
            # In parts, so that an instance that the cloud has taken back is not waited for.
            try:
                await_login(shell, min(give_up_at - time.monotonic(), FIRST_LOGIN_WITHIN * 2))
                return shell
            except HostError as error:
                is_over = error.code != "no_route" or time.monotonic() + 5 > give_up_at
                now = None if is_over else serving(instance.host, self.listing(LIST_EVERY))
                if now is None or now.id != instance.id:
                    raise

    def _has_given_way(self, instance: Instance) -> bool:
        """To a twin from another `up`. After a boot, the cloud has had time to list both."""
        if instance.host not in self.started:
            return False
        instances = self.listing()
        twins = own_twins(instances, self._launch, self._earlier)
        if twins := [each for each in twins if each.host == instance.host]:
            self._account.stop(twins, terminate=True)
        kept = serving(instance.host, instances)
        return kept is not None and kept.id != instance.id

    def _await_address(self, group: HostGroup, host: str) -> Instance:
        began = pending_at = time.monotonic()
        while True:
            instance, now = serving(host, self.listing(LIST_EVERY)), time.monotonic()
            if instance and instance.state is InstanceState.RUNNING and instance.address:
                return instance
            if instance and instance.state is InstanceState.PENDING and now < began + BOOTS_WITHIN:
                group.step(host, f"waiting for {instance.id} to run")
                pending_at = now
            elif now > pending_at + LISTED_WITHIN:
                raise _why_no_address(instance)
            time.sleep(LIST_EVERY)


def _why_no_address(instance: Instance | None) -> HostError:
    if instance is None:
        return HostError("instance_ended", "Its instance has ended; the cloud's console says why.")
    if instance.state is InstanceState.PENDING:
        return HostError("instance_pending", f"{instance.id} is still pending in the cloud.")
    remedy = "set `use_internal_ips: true` under `provider` to log in to its private one"
    return HostError("no_address", f"{instance.id} has no public address; {remedy}.")

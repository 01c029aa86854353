"""`up` in a cloud: it starts the leading hosts, gives them the file, and watches the head launch.

Nothing is made in the account before the user has agreed. Each run asks the cloud and the hosts
what there is, and does what is missing.
"""

import contextlib
import functools
import os
import time
from dataclasses import asdict, replace
from textwrap import shorten

from nodeagent.client.connection import AgentConnection, route
from nodeagent.cloud.account import CloudAccount
from nodeagent.cloud.enrol import set_up
from nodeagent.cloud.keys import make_launch_key
from nodeagent.cloud.records import CloudSpec, Instance, InstanceShape, InstanceState
from nodeagent.ctl.progress import StepState
from nodeagent.ctl.screen import Json, remark, say, show_json
from nodeagent.errors import Refusal
from nodeagent.provision.installer import Installer
from nodeagent.provision.packages import Packages
from nodeagent.ray.cli.advice import after_up
from nodeagent.ray.cli.cloud_hosts import CloudFile
from nodeagent.ray.cli.consent import require_consent
from nodeagent.ray.cli.report import Failure, end_launch
from nodeagent.ray.cli.rollout import (
    LOOK_EVERY,
    SETTLED_LOOKS,
    Mounts,
    Rollout,
    packed_mounts,
    persist,
)
from nodeagent.ray.cloud import CloudLaunch, pack
from nodeagent.ray.file.mounts import find_key
from nodeagent.ray.file.reader import ClusterFile
from nodeagent.ray.launcher.cloud import decisions, wording
from nodeagent.ray.launcher.cloud.instances import BOOTS_WITHIN, LIST_EVERY, CloudInstances
from nodeagent.ray.launcher.cloud.outcome import (
    IN_SERVICE,
    LAUNCHING,
    LaunchTally,
    as_judged,
    hosts_in_pools,
    is_refusal,
)
from nodeagent.ray.launcher.cloud.quorum import await_quorum
from nodeagent.ray.launcher.cloud.survey import ClusterSurvey, survey_hosts
from nodeagent.ray.launcher.gathering import Gathering
from nodeagent.ray.launcher.group import POLL_EVERY, HostGroup, Logins, open_logins
from nodeagent.ssh.config import SshTarget, read_config

ANSWERS_WITHIN = 20.0
"""For the launches that are under way when `up` ends."""
STALLED_AFTER = 300.0
"""For a pool that is short, and starts nothing."""
_ROW_CHARACTERS = 80
_NO_PACKAGE = (
    "No package file is at hand (--deb), so the image or its apt sources must have nodeagent."
)


class _HostsFailed(Exception):
    def __init__(self, failures: list[Failure], why: str = "") -> None:
        self.failures, self.why = failures, why


def launch_instances(
    file: ClusterFile, packages: Packages, accept_new: bool, yes: bool, as_json: bool
) -> None:
    cloud = CloudFile(file)
    if (key := find_key(file)) and not os.path.isfile(key):
        raise Refusal("invalid_file", f"{file.key_place}: there is no file {key} on this machine.")
    read_config(SshTarget("instance", cloud.spec.ssh_user, proxy_command=file.plan.proxy_command))
    with packed_mounts(file) as mounts, contextlib.ExitStack() as stack:
        logins = stack.enter_context(open_logins(accept_new))
        with cloud.account(lambda step: logins.display.remark(f"Note: {step}.")) as account:
            launch = _CloudLaunch(cloud, account, logins, packages, yes)
            try:
                with stack:
                    ray, failures = launch.run(mounts)
            except KeyboardInterrupt:
                remark("\nDetached. Run this again to finish.")
                remark("\n".join(launch.costs()))
                raise
            except _HostsFailed as failed:
                ray, failures = None, failed.failures
                if failed.why:
                    remark(failed.why)
            except Refusal as refusal:
                costs = launch.costs()
                if as_json:
                    failure = Failure("", launch.step, refusal.code, refusal.message)
                    outcome = {"name": cloud.name, "ready": False, "failures": [asdict(failure)]}
                    show_json(outcome | launch.json())
                raise Refusal(refusal.code, "\n".join([refusal.message, *costs])) from None
            except Exception:
                remark("\n".join(launch.costs()))
                raise
            costs = launch.costs()
    advice = after_up(cloud.path, None)
    try:
        end_launch(cloud.name, ray, as_json, failures, advice=advice, extra=launch.json())
    except SystemExit:
        remark("\n".join(costs))
        raise
    if not as_json:
        on = sum(each.is_on for each in launch.instances.listed or ())
        say(f"Its instances ({on} now) cost money until `{cloud.command('down')}`.")


class _CloudLaunch:
    def __init__(
        self, cloud: CloudFile, account: CloudAccount, logins: Logins, packages: Packages, yes: bool
    ) -> None:
        self._cloud, self._account, self._logins = cloud, account, logins
        self._display, self._packages, self._yes = logins.display, packages, yes
        self._leads = cloud.spec.node_types[0].hosts
        self.instances = CloudInstances(cloud, account)
        self.step = "asking the cloud"
        self._head_launches = False

    def run(self, mounts: Mounts | None) -> tuple[Json, list[Failure]]:
        shapes = self._account.shapes()
        listing, found, running = self._look()
        self.step = "asking"
        if self._agree(shapes, listing, running):
            ids = {each.id for each in listing if each.is_on}
            if ids != {each.id for each in self.instances.listing() if each.is_on}:
                listing, found, running = self._look()  # The question may have stood for hours.
        self.step = "preparing the account"
        public, secret = (running["launch_key"], "") if running else make_launch_key()
        spec, self.instances.key = self._account.prepare(public)
        self.step = "forming the cluster"
        cluster, spec = self._form(spec, listing, found)
        self.step = "applying the file"
        spec = replace(spec.for_hosts(), launch_secret=secret if spec.launch_key == public else "")
        launch = pack(CloudLaunch(spec, shapes))
        rollout = Rollout(cluster, self._cloud.file, mounts, self._display, self._yes, launch)
        before, self._head_launches = self._head_launches, True
        try:
            rollout.put({})
        except Refusal:
            self._head_launches = before
            raise
        return self._follow(cluster, rollout, spec)

    def costs(self) -> list[str]:
        """At any end. It also remembers the leading hosts, as the cloud lists them now."""
        down, instances = f"`{self._cloud.command('down')}`", self.instances
        if instances.listed is None:
            return []
        lines = []
        try:
            instances.start_no_more(ANSWERS_WITHIN)
            listing = instances.listing()
            if instances.key is not None and any(each.leads and each.is_on for each in listing):
                self._cloud.remember(listing, instances.key)
        except (Refusal, KeyboardInterrupt):
            known = {each.id: each for each in (*instances.listed, *instances.started.values())}
            listing = instances.listed = list(known.values())
            lines.append("The cloud's list could not be read again, so this may be out of date.")
        lines.append(wording.still_on(listing))
        if instances.starting:
            lines.append(f"The cloud may yet start {', '.join(sorted(instances.starting))}.")
        if self._head_launches:
            lines.append(f"The head goes on launching what is missing. {down} ends all that.")
        elif instances.starting or any(each.is_on for each in listing):
            lines.append(f"{down} ends them.")
        return lines

    def json(self) -> Json:
        listed = self.instances.listed
        return {"instances": None if listed is None else wording.instances_json(listed)}

    def _look(self) -> tuple[list[Instance], ClusterSurvey, Json | None]:
        """The instances, what those that are on say, and the cloud as their cluster has it."""
        listing = self._await_stops()
        on = decisions.hosts_on(listing)
        if on and self.instances.key is None:
            self.instances.key = self._account.login_key()
        # With no leading instance left, workers may still hold the cluster together.
        has_lead = any(each.leads for each in listing)
        asked = sorted({each.host for each in listing if each.is_on and each.leads == has_lead})
        found = survey_hosts(self._logins, asked, self.instances.log_in)
        if found.with_quorum is not None:
            running = self._running_cloud(found.connection())
            self._head_launches = bool(has_lead and running and running["launching"])
            return listing, found, running
        if found.unreached:
            why = "Nothing was launched, since a running instance cannot be reached."
            raise _HostsFailed(found.unreached, why)
        if found.members and not has_lead:
            raise Refusal(
                "no_quorum",
                "Nothing was launched: the instances that run are of a cluster that has lost its "
                "head, its standbys and its quorum. They may still have jobs.",
            )
        return listing, found, None

    def _await_stops(self) -> list[Instance]:
        """A leading instance that is stopping may keep its ledger, or be terminated."""
        give_up_at, waited_for = time.monotonic() + BOOTS_WITHIN, set[str]()
        while True:
            listing = self.instances.listing()
            leads = [each for each in listing if each.leads]
            stopping = decisions.hosts_in(leads, InstanceState.STOPPING)
            if not stopping or decisions.hosts_on(leads) or time.monotonic() > give_up_at:
                self._display.keep_only(set())
                return listing
            for host in stopping - waited_for:
                self._display.show(host, StepState.WORKING, "waiting for its instance to stop")
            waited_for |= stopping
            time.sleep(LIST_EVERY)

    def _running_cloud(self, cluster: AgentConnection) -> Json | None:
        try:
            return persist(lambda: cluster.get(route("cloud")), self._display)
        except Refusal as refusal:
            if refusal.code not in ("no_cloud", "not_found"):
                raise
        return None

    def _agree(
        self, shapes: dict[str, InstanceShape], listing: list[Instance], running: Json | None
    ) -> bool:
        """Whether a person was asked."""
        spec = self._cloud.spec
        wanted, raised = decisions.launches(spec, listing), decisions.raises(spec, shapes, running)
        if not (raised or any(each.missing for each in wanted)):
            return False
        is_first = not (running and running["launching"])
        lines = wording.proposal(spec, shapes, wanted, raised, is_first)
        is_new = not any(each.leads for each in listing)
        what = "\n".join([*lines, *([_NO_PACKAGE] if is_new and not self._packages.debs else [])])
        if self._yes:
            self._display.remark(what)
        else:
            require_consent(self._display, what, "Go ahead?", otherwise="Nothing was launched.")
        return not self._yes

    def _form(
        self, spec: CloudSpec, listing: list[Instance], found: ClusterSurvey
    ) -> tuple[AgentConnection, CloudSpec]:
        """Gives the cluster, with quorum, and the spec with the launch key that it has."""
        seed = found.with_quorum
        has_head = seed is not None and any(it.leads and it.host == seed.host for it in listing)
        members = [member.host for member in found.members]
        to_start = decisions.leads_to_start(self._leads, listing, members, has_head)
        hosts = [it for it in self._leads if it in to_start or it in decisions.hosts_on(listing)]
        hosts += [seed.host] if seed and seed.host not in hosts else []
        log_in = functools.partial(self.instances.log_in, to_start=to_start)
        group, installers = HostGroup(self._logins, hosts, log_in), dict[str, Installer]()

        def install(host: str, installer: Installer) -> None:
            if host in self._leads:
                installers[host] = installer
                set_up(installer, spec, host, self._packages)

        gathering = Gathering(self._cloud.name, group, install)
        # A host that has yet to answer may hold the ledger, so none is founded without it.
        while not all(host.node or host.failed for host in gathering.hosts()):
            if any(is_refusal(failure.code) for failure in group.failures().values()):
                raise _HostsFailed(list(group.failures().values()))
            time.sleep(POLL_EVERY)
        if not has_head:
            self._require_no_failure(group)
        if gathering.form() is None:
            self._require_no_failure(group)
            raise Refusal("other_cluster", "The leading hosts are in another cluster.")
        cluster = gathering.cluster
        await_quorum(cluster, self.instances, self._display, self._yes)
        while group.busy():
            time.sleep(POLL_EVERY)
        # A live head replaces a standby that is lost, but does not repeat a set-up that failed.
        self._require_no_failure(group, among=set(installers) if has_head else None)
        self._cloud.remember(self.instances.listing(LIST_EVERY), self.instances.key)
        if (running := self._running_cloud(cluster)) and running["launch_key"] != spec.launch_key:
            spec = replace(spec, launch_key=running["launch_key"])
            for host in filter(self.instances.is_new, installers):
                set_up(installers[host], spec, host, self._packages)
        return cluster, spec

    @staticmethod
    def _require_no_failure(group: HostGroup, among: set[str] | None = None) -> None:
        failures = [it for it in group.failures().values() if among is None or it.host in among]
        if failures:
            raise _HostsFailed(failures)

    def _follow(
        self, cluster: AgentConnection, rollout: Rollout, spec: CloudSpec
    ) -> tuple[Json, list[Failure]]:
        tally, settled_looks, busy_at = LaunchTally(spec), 0, time.monotonic()
        while True:
            status = persist(lambda: cluster.get(route("status")), self._display)
            pooled = hosts_in_pools(status)
            away = {name: it for name, it in pooled.items() if it["state"] not in IN_SERVICE}
            ray = rollout.look({}, away)
            for name, host in away.items():
                self._show(name, host)
            failures = tally.judge(status, ray)
            settled_looks = 0 if failures is None else settled_looks + 1
            is_refused = any(is_refusal(failure.code) for failure in failures or ())
            if failures is not None and (is_refused or settled_looks >= SETTLED_LOOKS):
                # Ray's own failures are in its report.
                launches = [failure for failure in failures if failure.step == LAUNCHING]
                return as_judged(ray, failures, status), launches
            reasons = [pool["reason"] for pool in status["pools"] if pool["reason"]]
            short = [reason["message"] for reason in reasons if reason["code"] == "short"]
            if not short or any(host["state"] == "starting" for host in away.values()):
                busy_at = time.monotonic()
            elif time.monotonic() > busy_at + STALLED_AFTER:
                raise Refusal("pool_short", f"The head launches no more: {'; '.join(short)}.")
            time.sleep(LOOK_EVERY)

    def _show(self, name: str, host: Json) -> None:
        if fault := host["fault"]:
            # A hundred hosts may share the cloud's long message, which the end quotes once.
            text = shorten(fault["message"], _ROW_CHARACTERS, placeholder=" ...")
            return self._display.show(name, StepState.FAILED, text)
        text = host.get("step") or host["note"] or "is about to start"
        self._display.show(name, StepState.WORKING, text)

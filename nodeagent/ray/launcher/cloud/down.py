"""`down` in a cloud: it ends whatever the cloud lists under the cluster's tags.

The hosts are asked what would be lost and are told to launch no more, but it needs none of them.
"""

import contextlib
import time
from dataclasses import asdict

from nodeagent.client.connection import AgentConnection, AgentGone, route
from nodeagent.cloud.account import CloudAccount
from nodeagent.cloud.records import CloudError, Instance, InstanceState
from nodeagent.ctl.progress import StepState
from nodeagent.ctl.screen import Json, remark, say, show_json
from nodeagent.errors import Refusal
from nodeagent.ray.cli.cloud_hosts import CloudFile
from nodeagent.ray.cli.consent import require_consent
from nodeagent.ray.cli.report import Failure, failure_lines
from nodeagent.ray.cli.rollout import persist, stop_ray
from nodeagent.ray.cli.tunnel_files import end_tunnels
from nodeagent.ray.file.reader import ClusterFile
from nodeagent.ray.launcher.cloud import losses, wording
from nodeagent.ray.launcher.cloud.decisions import hosts_on
from nodeagent.ray.launcher.cloud.instances import LIST_EVERY, CloudInstances
from nodeagent.ray.launcher.cloud.survey import ClusterSurvey, survey_hosts
from nodeagent.ray.launcher.group import Logins, open_logins
from nodeagent.wording import count, listed

QUIET_FOR = 2.0
QUIET_AFTER_LAUNCHES = 10.0
"""Where a launch may have been under way, which the cloud lists only after a while."""
ENDS_WITHIN = 600.0
LAUNCHES_SHOW_WITHIN = 120.0
"""For a launch of the head's that the cloud has neither answered nor listed."""
ORDER_AGAIN_AFTER = 20.0
"""A cloud may list an instance as running for a while after it has taken the order."""
MOST_REFUSALS = 3
MOST_JOBS = 200


def end_instances(
    file: ClusterFile, accept_new: bool, terminate: bool, yes: bool, as_json: bool
) -> None:
    cloud, failure = CloudFile(file), None
    with contextlib.ExitStack() as stack:
        logins = stack.enter_context(open_logins(accept_new))
        with cloud.account(lambda step: logins.display.remark(f"Note: {step}.")) as account:
            ending = _Ending(cloud, account, logins, terminate, yes)
            try:
                with stack:
                    ending.run()
            except KeyboardInterrupt:
                remark(f"\n{ending.still_on()} Run this again to finish.")
                raise
            except Refusal as refusal:
                failure = Failure("", "ending the instances", refusal.code, refusal.message)
    listing, ended = ending.instances.listed, list((ending.were_on | ending.ended).values())
    left = [it for it in listing or () if it.is_on or not ending.is_deleted(it)]
    if as_json:
        failures = [asdict(failure)] if failure else []
        answer = {"name": cloud.name, "down": failure is None, "failures": failures}
        still_on = {each.id for each in left if each.is_on}
        answer["ended"] = [each.id for each in ended if each.id not in still_on]
        show_json(answer | {"instances": None if listing is None else wording.instances_json(left)})
    if failure is not None:
        raise Refusal(failure.code, f"{failure.message}\n{ending.still_on()}")
    if cloud.hosts_path.exists():
        cloud.remember([], None)
    end_tunnels(cloud.name)
    if not as_json:
        gone = sum(map(ending.is_deleted, ended))
        numbers = (("stopped", len(ended) - gone), ("terminated", gone))
        done = listed(f"{count(number, 'instance')} {verb}" for verb, number in numbers if number)
        say(f"{cloud.name} is down: {done or 'no instance was running'}.")
        commands = cloud.command("down", "--terminate"), cloud.command("up")
        for line in wording.what_is_left(cloud.spec, left, *commands):
            say(line)


class _Ending:
    def __init__(
        self, cloud: CloudFile, account: CloudAccount, logins: Logins, terminate: bool, yes: bool
    ) -> None:
        self._cloud, self._account, self._logins = cloud, account, logins
        self._display, self._terminate, self._yes = logins.display, terminate, yes
        self.instances = CloudInstances(cloud, account)
        self.ended: dict[str, Instance] = {}
        """Those for which the cloud has taken the order."""
        self.were_on: dict[str, Instance] = {}
        """The head itself ends some, once Ray is down."""
        self._next_order_at: dict[str, float] = {}
        self._unseen: set[str] = set()
        """The hosts of the head's launches that the cloud has neither answered nor listed."""

    def run(self) -> None:
        listing = self.instances.listing()
        self.were_on = {each.id: each for each in listing if each.is_on}
        found = self._survey(listing)
        cluster = found.connection() if found.with_quorum else None
        if lines := self._losses(listing, found, cluster):
            if self._yes:
                self._display.remark("\n".join(lines))
            else:
                require_consent(self._display, "\n".join(lines), "Go ahead?")
        is_told = cluster is not None and self._wind_up(cluster)
        may_launch = not is_told and any(each.leads and each.is_on for each in listing)
        self._end_all(may_launch)
        if self._unseen:
            raise CloudError(
                "cloud_timeout",
                f"The cloud has not answered the head's launch of {listed(sorted(self._unseen))}, "
                "and may yet carry it out. Run this again in a few minutes.",
            )

    def is_deleted(self, instance: Instance) -> bool:
        return self._terminate or not instance.keeps_disk

    def still_on(self) -> str:
        if (listing := self.instances.listed) is None:
            return f"Instances of {self._cloud.name} may still be running."
        return wording.still_on(listing)

    def _survey(self, listing: list[Instance]) -> ClusterSurvey:
        running = [each for each in listing if each.state is InstanceState.RUNNING]
        if running:
            with contextlib.suppress(CloudError):
                self.instances.key = self._account.login_key()
        leads = sorted({each.host for each in running if each.leads})
        hosts = leads or sorted({each.host for each in running})
        return survey_hosts(self._logins, hosts, self.instances.log_in_at_once)

    def _losses(
        self, listing: list[Instance], found: ClusterSurvey, cluster: AgentConnection | None
    ) -> list[str]:
        deleted = [each for each in listing if self.is_deleted(each)]
        lines = losses.of_stopped(deleted)
        if cluster is None:
            if not (found.members or found.failures):
                # One that is pending was not asked, and may have been started again with its disk.
                is_unasked = any(it.leads and it.state is InstanceState.PENDING for it in deleted)
                return [losses.unknown(deletes_disks=True), *lines] if is_unasked else lines
            why = failure_lines(found.failures) or ["The cluster has no quorum."]
            return [*why, losses.unknown(any(each.is_on for each in deleted)), *lines]
        keeps_ledger = any(each.leads and each.is_on and each not in deleted for each in listing)
        doomed = {each.host for each in deleted if each.is_on}
        try:
            problems = self._move_results(cluster, doomed) if keeps_ledger else []
            # In this order, a job that ends meanwhile is seen by one question or the other.
            jobs = self._get(cluster, route("jobs", placed=MOST_JOBS, waiting=MOST_JOBS, tasks=0))
            held = self._held(cluster, doomed)
        except Refusal as refusal:
            return [refusal.message, losses.unknown(bool(doomed)), *lines]
        running = losses.of_jobs(jobs, keeps_ledger, bool(doomed))
        return [*running, *losses.of_results(held, doomed, problems), *lines]

    def _get(self, cluster: AgentConnection, target: str) -> Json:
        return persist(lambda: cluster.get(target), self._display)

    def _held(self, cluster: AgentConnection, doomed: set[str]) -> Json:
        if not doomed:
            return {"hosts": [], "silent": []}
        return self._get(cluster, route("results", "hosts"))

    def _move_results(self, cluster: AgentConnection, doomed: set[str]) -> list[str]:
        """Gives why any have stayed."""
        if not (hosts := doomed & {it["name"] for it in self._held(cluster, doomed)["hosts"]}):
            return []
        self._display.remark(f"Moving the results on {listed(sorted(hosts))} to a leading host.")
        while True:
            try:
                return list(cluster.post(route("results", "move"))["problems"])
            except AgentGone as gone:
                if gone.code != "agent_silent":
                    raise
                self._get(cluster, route("status"))  # It is only slow, if it answers that.

    def _wind_up(self, cluster: AgentConnection) -> bool:
        """Whether it is sure that the head launches no more."""
        try:
            is_told = self._stop_launches(cluster)
        except Refusal as refusal:
            if refusal.code != "no_cloud":
                self._display.remark(f"The head was not told to stop launching: {refusal.message}")
                return False
            is_told = True
        self._display.remark(f"Stopping Ray on the hosts of {self._cloud.name}.")
        try:
            stop_ray(cluster, self._cloud.name)
            # Since the user was asked, jobs may have ended, also on hosts that are new.
            listing = self.instances.listing()
            if any(each.leads and each.is_on and not self.is_deleted(each) for each in listing):
                doomed = {each.host for each in listing if each.is_on and self.is_deleted(each)}
                for problem in self._move_results(cluster, doomed):
                    self._display.remark(f"Going on all the same: {problem}")
        except Refusal as refusal:
            self._display.remark(f"Going on all the same: {refusal.message}")
        return is_told

    def _stop_launches(self, cluster: AgentConnection) -> bool:
        """Whether the cloud has answered them all. Once the head is off, no one hears of that."""
        give_up_at = time.monotonic() + LAUNCHES_SHOW_WITHIN
        while True:
            answer = persist(lambda: cluster.call("DELETE", route("cloud")), self._display)
            before, self._unseen = self._unseen, set(answer["unanswered"])
            if self._unseen:
                self._unseen -= hosts_on(self.instances.listing())
            if not self._unseen or time.monotonic() > give_up_at:
                return not answer["unanswered"]
            if not before:
                hosts = listed(sorted(self._unseen))
                self._display.remark(f"Waiting for the cloud to answer the launch of {hosts}.")
            time.sleep(LIST_EVERY)

    def _end_all(self, may_launch: bool) -> None:
        """With `may_launch`, the leading hosts go first, and are watched until they are off."""
        quiet_for = QUIET_AFTER_LAUNCHES if may_launch else QUIET_FOR
        busy_at, refusals, is_first = time.monotonic(), 0, True
        give_up_at = busy_at + ENDS_WITHIN
        while True:
            listing, now = self.instances.listing(), time.monotonic()
            self._show(listing)
            self._unseen -= hosts_on(listing)
            left = [it for it in listing if it.is_on or self._has_disk_to_delete(it)]
            due = [each for each in left if now >= self._next_order_at.get(each.id, now)]
            leads = [each for each in due if each.leads]
            is_stopping = any(it.leads and it.state is InstanceState.STOPPING for it in listing)
            if left or (may_launch and is_stopping and now < give_up_at):
                busy_at = now
            elif now >= busy_at + quiet_for and not is_first:
                return
            if left and now > give_up_at:
                message = f"The cloud has not ended them within {ENDS_WITHIN / 60:g} minutes."
                raise CloudError("cloud_timeout", message)
            # With none at all, it still clears away what failed launches have left.
            if due or is_first:
                try:
                    self._end(leads if may_launch and leads and not refusals else due)
                except CloudError:
                    if (refusals := refusals + 1) >= MOST_REFUSALS:
                        self.instances.listing()
                        raise
            is_first = False
            time.sleep(LIST_EVERY)

    def _has_disk_to_delete(self, instance: Instance) -> bool:
        return self.is_deleted(instance) and instance.id not in self.ended

    def _end(self, instances: list[Instance]) -> None:
        self._account.stop(instances, self._terminate)
        for each in instances:
            self.ended[each.id] = each
            self._next_order_at[each.id] = time.monotonic() + ORDER_AGAIN_AFTER

    def _show(self, listing: list[Instance]) -> None:
        on = {each.id for each in listing if each.is_on}
        for each in (*(self.were_on | self.ended).values(), *(it for it in listing if it.is_on)):
            verb = "terminating" if self.is_deleted(each) else "stopping"
            if each.id in on:
                self._display.show(each.host, StepState.WORKING, f"{verb} {each.id}")
            elif each.host not in {it.host for it in listing if it.is_on}:
                self._display.show(each.host, StepState.READY, f"{each.id} is no longer running")

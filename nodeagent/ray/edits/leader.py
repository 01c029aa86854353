"""The leader's side of an edit: it sends each part what to run and what to try, and then decides.

All that must outlive a leader is in the ledger or on the hosts. A new one asks them again.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace

from nodeagent import clock
from nodeagent.background import Background
from nodeagent.cluster.contacts import ANSWERS_WITHIN
from nodeagent.daemon.calls import Calls
from nodeagent.daemon.driver import Driver
from nodeagent.errors import Refusal
from nodeagent.model.hosts import Host
from nodeagent.model.launch import AttemptKey
from nodeagent.ray.commands import EndRayEdit
from nodeagent.ray.config import Part, config_of
from nodeagent.ray.edits.queries import (
    PREVIEW,
    UPDATE,
    EditPreview,
    HostUpdate,
    PreviewEdit,
    TaskUpdate,
)
from nodeagent.ray.edits.work import require_consent
from nodeagent.ray.reconcile import Reconciliation
from nodeagent.ray.record import RECORDS, EditFailure, PartService, RayRecord, services_by_cluster
from nodeagent.ray.report import EditReport, RayReport
from nodeagent.ray.updates import PartUpdate, UpdateProgress

LOOK_EVERY = 0.5
MOST_OUTPUTS_KEPT = 5


@dataclass(frozen=True, slots=True)
class _Target:
    host: Host
    service: str
    key: AttemptKey
    update: PartUpdate
    digest: str


class RayEditor:
    def __init__(
        self,
        driver: Driver,
        calls: Calls,
        background: Background,
        report_of: Callable[[Sequence[PartService]], RayReport],
    ) -> None:
        self._driver, self._calls, self._background = driver, calls, background
        self._report_of = report_of
        self._heard: dict[AttemptKey, UpdateProgress] = {}
        self._updates: dict[str, tuple[RayRecord, dict[str, tuple[PartUpdate, str]]]] = {}
        calls.serve(PREVIEW, self._preview)

    def _has_heard_hosts(self) -> bool:
        """To a new leader, every part looks as if it were not up."""
        leader = self._driver.node.leader
        return leader is not None and clock.now() - leader.began_at >= ANSWERS_WITHIN

    async def _preview(self, query: PreviewEdit) -> AsyncGenerator[EditPreview, None]:
        assert query.wanted is not None
        state, name = query.answerer(self._driver.node).replica.state, query.wanted.cluster.name
        while name in services_by_cluster(state) and not self._has_heard_hosts():
            await asyncio.sleep(LOOK_EVERY)
            state = query.answerer(self._driver.node).replica.state
        change, is_up, warnings = Reconciliation(state, query.wanted, restarted=()), False, []
        changed = [each for each in change.changes if each.is_for_tasks]
        if change.running:
            report = self._report_of(change.running)
            workers = report.of(Part.WORKER)
            is_up = report.head is not None or any(
                each.ready or each.reason.code == "host_silent" for each in workers
            )
            await require_consent(state, self._calls, change, report, query.consent)
            for_workers = any(each.config.part is Part.WORKER for each in changed)
            if is_up and for_workers and not any(each.ready for each in workers):
                warnings.append("No worker is up, so the workers' setup is not tried.")
            elif is_up:
                edited = {it.old.node_type for it in changed if it.old}
                untried = (it for it in report.node_types if it.terms in edited and not it.ready)
                warnings += [
                    f"No worker of the type {it.terms.name} is up, so its setup is not tried."
                    for it in untried
                ]
        if is_up and any(each.old and config_of(each.old.job.spec.launch) for each in changed):
            warnings.append("Parts from before the upgrade restart without a trial.")
        dropped = {service.job.spec.name or "": "cancelled" for service in change.dropped}
        yield EditPreview(
            {each.name: each.action for each in change.changes} | dropped,
            tuple(each.name for each in changed if each.restarts or not is_up),
            # One that is being tried may be applied at any moment, and this must then change that.
            needs_trial=(is_up and bool(changed)) or change.replaces_an_edit,
            warnings=tuple(warnings),
        )

    async def run(self) -> None:
        steps: dict[str, asyncio.Task[None]] = {}
        while True:
            await self._driver.pause_until_leading(LOOK_EVERY)
            state = self._driver.node.replica.state
            edited = [name for name, record in RECORDS.of(state).by_name.items() if record.edit]
            # One cluster's slow host must not hold up another's edit.
            steps = {name: task for name, task in steps.items() if not task.done()}
            for name in set(edited) - steps.keys():
                steps[name] = self._background.spawn(self._step(name))
            self._updates = {name: it for name, it in self._updates.items() if name in edited}
            self._heard = {key: it for key, it in self._heard.items() if key.job in state.services}

    def report(self, name: str) -> EditReport | None:
        record = RECORDS.of(self._driver.node.replica.state).by_name.get(name)
        if record is None or record.edit is None:
            return None
        steps = {
            it.host.name: f"{it.update.config.part}: {self._progress(it).step or 'updating'}"
            for it in self._targets(name)
            if not (self._progress(it).done or self._progress(it).failure)
        }
        edit = record.edit
        return EditReport(edit.id, edit.wanted is not None, steps, edit.failures)

    def _progress(self, target: _Target) -> UpdateProgress:
        heard = self._heard.get(target.key)
        is_current = heard is not None and heard.update == target.digest
        return heard if heard and is_current else UpdateProgress(target.digest, done=False)

    def _targets(self, name: str) -> list[_Target]:
        """The tasks that are to go on running, on hosts that answer."""
        state, targets = self._driver.node.replica.state, []
        for job_id, (update, digest) in self._updates_for(name).items():
            job = state.services.get(job_id)
            for attempt in job.live_attempts() if job and job.cancelled is None else ():
                host = state.hosts[attempt.node]
                # There the head tries the same setup.
                beside_head = update.config.part is Part.STANDBY and host.id == state.lease.node
                away = host.silent or host.facts.level < EndRayEdit.LEVEL
                if job and not (attempt.stop or attempt.abandoned or away or beside_head):
                    targets.append(_Target(host, job.spec.name or "", attempt.key, update, digest))
        return targets

    def _updates_for(self, name: str) -> dict[str, tuple[PartUpdate, str]]:
        """By the services' ids, each with its digest."""
        state = self._driver.node.replica.state
        if (record := RECORDS.of(state).by_name.get(name)) is None:
            return {}
        if name not in self._updates or self._updates[name][0] is not record:
            updates = {
                job: PartUpdate(role.config(record.cluster))
                for job, role in record.services.items()
                if role.part is not Part.REDIS
            }
            # One that has become impossible is refused when it ends.
            with contextlib.suppress(Refusal):
                wanted = record.edit.wanted if record.edit else None
                for each in Reconciliation(state, wanted, ()).changes if wanted else ():
                    job = each.old.job.id if each.old else ""
                    if job in updates and each.config.node_setup != updates[job].config.node_setup:
                        updates[job] = PartUpdate(updates[job].config, each.config, each.restarts)
            self._updates[name] = record, {job: (it, it.digest()) for job, it in updates.items()}
        return self._updates[name][1]

    async def _step(self, name: str) -> None:
        targets = self._targets(name)
        behind = {it.host.id for it in targets if not self._progress(it).done}
        await asyncio.gather(
            *(self._send([it for it in targets if it.host.id == node]) for node in behind)
        )
        record = RECORDS.of(self._driver.node.replica.state).by_name.get(name)
        if record is None or record.edit is None or record.edit.wanted is None:
            return
        # All end even if one has failed, since an installer that is killed leaves a mess.
        trials = [(it, self._progress(it)) for it in self._targets(name) if it.update.candidate]
        if self._has_heard_hosts() and all(progress.done for _, progress in trials):
            await self._driver.ask(await self._verdict(record, trials))

    async def _send(self, targets: Sequence[_Target]) -> None:
        question = HostUpdate(tuple(TaskUpdate(each.key, each.update) for each in targets))
        with contextlib.suppress(Refusal):
            replies = await self._calls.gather(targets[0].host.id, UPDATE, question)
            self._heard.update(zip((each.key for each in targets), replies, strict=True))

    async def _verdict(
        self, record: RayRecord, trials: Sequence[tuple[_Target, UpdateProgress]]
    ) -> EndRayEdit:
        edit, name, state = record.edit, record.cluster.name, self._driver.node.replica.state
        assert edit is not None and edit.wanted is not None
        failures = [
            EditFailure(it.failure, target.host.name, target.update.config.part, it.output)
            for target, it in trials
            if it.failure
        ]
        if failures:
            brief = (replace(each, output=()) for each in failures[MOST_OUTPUTS_KEPT:])
            return EndRayEdit(name, edit.id, (*failures[:MOST_OUTPUTS_KEPT], *brief))
        causes = {target.service: it.restart for target, it in trials if it.restart}
        try:
            if services := services_by_cluster(state).get(name):
                # Work may also have begun while the setup was tried.
                change, report = (
                    Reconciliation(state, edit.wanted, causes),
                    self._report_of(services),
                )
                why = "".join(f", since {cause}" for cause in sorted(causes.values())[:1])
                await require_consent(state, self._calls, change, report, edit.consent, why)
        except Refusal as refusal:
            return EndRayEdit(name, edit.id, (EditFailure(refusal.reason),))
        return EndRayEdit(name, edit.id, restarted=tuple(causes))

"""A leader's work for one term. It begins only once an entry of that term has been applied."""

import random
from collections.abc import Set
from dataclasses import replace
from operator import attrgetter

from nodeagent.cluster.admission import admit
from nodeagent.cluster.contacts import BEAT_EVERY, Contact
from nodeagent.cluster.dispatch import Dispatch
from nodeagent.cluster.idle_gpus import IdleGpus
from nodeagent.cluster.losses import Losses
from nodeagent.cluster.messages import (
    COMMAND,
    Answer,
    Beat,
    Claim,
    Pulse,
    Report,
    Request,
    Requestable,
    Summary,
    ToLeader,
)
from nodeagent.cluster.planner import CapacityPlanner
from nodeagent.cluster.reachability import STALLED_AFTER, Findings
from nodeagent.cluster.roles import Roles, pausing_attempts
from nodeagent.cluster.stalls import Stalls
from nodeagent.cluster.stuck import leave_stuck_attempts
from nodeagent.cluster.term import Term
from nodeagent.codec import Malformed
from nodeagent.election.lease import Grant, Renew, Tenure
from nodeagent.errors import Reason
from nodeagent.levels import LEVEL
from nodeagent.model.jobs import Job
from nodeagent.model.permissions import LEADER_ONLY
from nodeagent.model.reports import PortFault
from nodeagent.model.task import Attempt, Task
from nodeagent.schedule.forecast import StartForecast
from nodeagent.schedule.prospects import Prospects
from nodeagent.schedule.reasons import Explainer
from nodeagent.state.batch import SubmitMany
from nodeagent.state.cluster_commands import RaiseLevel, VotersChanged
from nodeagent.state.command import Command, Outcome
from nodeagent.state.fit import Need
from nodeagent.state.host_commands import Forget, Register
from nodeagent.state.job_commands import Place, Submit
from nodeagent.state.queue_commands import TellDependents
from nodeagent.state.quotas import size_of
from nodeagent.state.replica import REMEMBERED_REQUESTS, Record
from nodeagent.state.views import Viewer
from nodeagent.wording import listed

REVIEW_EVERY = 0.25
PAUSED_AFTER = 1.5
_DISKS_FULL = Reason(
    "disk_fault",
    "The voters' disks are full, so no job is taken until there is room; `nodeagentctl status` "
    "says what fills them, and `cancel` and `rm` still work.",
)
_URGENT = attrgetter("voters", "lease", "resign", "recovering", "exposing_changes")
"""What of the summary cannot wait for the next beat."""


class Leader:
    def __init__(
        self,
        term: Term,
        peers: Set[str],
        planner: type[CapacityPlanner],
        rng: random.Random,
        now: float,
    ) -> None:
        """`peers` is kept up to date with the nodes that gossip believes alive."""
        self.term, self._peers = term, peers
        self.roles, self.dispatch = Roles(term, now), Dispatch(term, rng, now)
        self.losses, self._stalls, self.idle = Losses(term), Stalls(term), IdleGpus(term)
        self.began_at, self.planner = now, planner(term, self.dispatch.scheduler)
        self._summary, self._forecast = Summary(), StartForecast(self.dispatch.scheduler)
        self._beat_at = self._review_at = self._awake_at = now
        self._askers: dict[str, str] = {}
        self._refused: dict[str, Reason] = {}
        self._answers_due: list[str] = []
        self._unapplied: dict[str, tuple[int, int]] = {}
        """The jobs and bytes of each batch that is proposed, which the quotas cannot see yet."""

    def viewer(self, now: float) -> Viewer:
        explainer = Explainer(self.dispatch.scheduler, now)

        def waiting(job: Job, task: Task) -> Reason:
            need = Need.of(job.spec_of(task.version), task)
            return self.planner.amend(need, explainer.waiting(job, task))

        return Viewer(
            self.term.state,
            waiting,
            self._why_starting,
            lambda node: self.losses.evidence.is_up(node, STALLED_AFTER, now),
            Prospects(self.dispatch.scheduler, self._forecast).of,
            self._port_faults,
        )

    def _port_faults(self, node: str) -> tuple[PortFault, ...]:
        contact = self.term.contacts.get(node)
        return contact.report.condition.port_faults if contact and contact.report else ()

    def _why_starting(self, attempt: Attempt) -> Reason | None:
        contact = self.term.contacts.get(attempt.node)
        report = contact.attempts.get(attempt.key) if contact else None
        return report.reason if report else None

    def _wake(self, now: float) -> None:
        if now - self._awake_at > PAUSED_AFTER:
            # We were not listening, so this silence says nothing about the hosts.
            for contact in self.term.contacts.values():
                contact.met_at = now
            if pausing_attempts(self.term.state):
                self.roles.grantor.count_afresh(now)
        self._awake_at = now

    def receive(self, sender: str, message: ToLeader, now: float) -> None:
        self._wake(now)
        if isinstance(message, Request):
            self._take_request(sender, message, now)
        elif isinstance(message, Renew):
            self.roles.grantor.renew(sender, message, now)
        elif message.term == self.term.number:
            contact = self.term.contact(sender, now)
            # Even a report that was overtaken is a sign of life, and puts off `lost_after`.
            contact.heard_at = now
            if isinstance(message, Claim):
                self.dispatch.claim(sender, message, now)
            elif isinstance(message, Findings):
                self.losses.evidence.take(sender, message, now)
            else:
                assert self.term.raft.replication is not None
                contact.take_ticket(message.ticket, self.term.raft.replication.round)
                self._hear(contact, message, now)

    def _hear(self, contact: Contact, message: Report | Pulse, now: float) -> None:
        refusal = contact.refusal
        if isinstance(message, Pulse) or (
            message.facts.id == contact.node and contact.take(message)
        ):
            # A pulse changes nothing unless something was left to do.
            if (
                isinstance(message, Report)
                or contact.attempts
                or contact.told_at
                or contact.declined
            ):
                self.dispatch.stale.add(contact.node)
            contact.hear(now)
            if contact.report is not None:
                admit(self.term, contact, contact.report, now)
        astray = isinstance(message, Report) and message.channel != contact.channel
        if astray or contact.refusal != refusal:
            self.beat(contact.node, now)

    def applied(self, index: int, record: Record | None, now: float) -> None:
        self.term.applied(index)
        if record is not None and record.request is not None:
            self._unapplied.pop(record.request, None)
        if record is None or isinstance(record.command, VotersChanged):
            self._review_at = now
        elif isinstance(record.command, Grant | Tenure):
            self.roles.grantor.applied(record.command, self.term.state.lease, now)
        elif isinstance(record.command, Place):
            self.dispatch.scheduler.close_offer(record.command, now)
            self.planner.placed(record.command)
        elif isinstance(record.command, Register):
            self._void_rivals(record.command.facts.name, now)
        elif record.request in self._askers:
            self._answers_due.append(record.request)
        # A late pulse would otherwise register a forgotten host again from its last report.
        if record and record.request is not None:
            for node in self.term.state.changed_hosts - self.term.state.hosts.keys():
                if node in self.term.contacts:
                    self.term.void_contact(node, now)

    def _void_rivals(self, name: str, now: float) -> None:
        """A late word from what a host was before a wipe must not take the name back."""
        for node in self.term.contacts.keys() - self.term.state.hosts.keys():
            report = self.term.contacts[node].report
            if report is None or report.facts.name == name:
                self.term.void_contact(node, now)

    def next_deadline(self, now: float) -> float:
        expiry = self.roles.grantor.next_deadline()
        return min(self._beat_at, self._review_at, expiry, self.dispatch.next_deadline(now))

    def work(self, stopping: bool, now: float) -> None:
        term, roles = self.term, self.roles
        self._wake(now)
        if (head := roles.serving_head(now)) != self.dispatch.serving_head:
            self.dispatch.stale |= {node for node in (head, self.dispatch.serving_head) if node}
            self.dispatch.serving_head = head
        if now >= self._review_at or term.state.changed_hosts or stopping:
            self._review_at = now + REVIEW_EVERY
            self._review_level()
            self.dispatch.watch(now)
            self.losses.review(now, roles.head_to_probe(now))
            leave_stuck_attempts(term)
            self._stalls.review(now)
            self.idle.review(now)
            roles.review(stopping, now)
        roles.grantor.advance(
            lambda: roles.candidates(now), now, lambda: roles.paused_head(self.losses.evidence, now)
        )
        assert term.raft.replication is not None
        for node, renewed in roles.grantor.confirmed(term.raft.replication.confirmed_round()):
            term.send(node, renewed)
        self._publish(now)
        self.dispatch.work(now)
        if term.state.dependents.notices:
            term.propose("dependents", TellDependents())
        for request in self._answers_due:
            self._answer(request, term.replica.outcomes[request], now)
        self._answers_due.clear()
        term.append_proposals()

    def _review_level(self) -> None:
        """It waits for hosts without a vote too, since they may be needed as voters."""
        term, hosts = self.term, self.term.state.hosts
        if term.level >= LEVEL or not term.raft.may_change_roster:
            return
        nodes = {*term.raft.log.roster.members}
        nodes |= {host.id for host in term.state.members() if not host.silent}
        if all(node in hosts and hosts[node].facts.level >= LEVEL for node in nodes):
            term.level = LEVEL
            term.propose("level", RaiseLevel(LEVEL))

    # Beats.

    def _publish(self, now: float) -> None:
        term, resign, urgent = self.term, self.roles.head_may_resign(), False
        own = term.contact(term.raft.me, now).report
        old, whole = self._summary, own is not None and not own.condition.lacks_history
        if (term.replica.applied, resign, whole) != (old.index, old.resign, old.whole_history):
            self._summary = new = Summary(
                index=term.replica.applied,
                voters=term.raft.log.roster_at(term.replica.applied).voters,
                lease=term.state.lease,
                resign=resign,
                hosts_version=term.state.hosts_version,
                recovering=term.state.recovery is not None,
                name=term.state.name,
                hosts=sum(1 for _ in term.state.members()),
                whole_history=whole,
                reclaims_idle=term.state.policy.reclaim_idle_after is not None,
                exposing_changes=term.state.exposing_changes if term.state.exposing else 0,
            )
            urgent = _URGENT(new) != _URGENT(old)
        audience = term.state.changed_hosts & term.state.hosts.keys()
        if urgent or now >= self._beat_at:
            self._beat_at = now + BEAT_EVERY
            audience |= {term.raft.me, *self._peers, *(host.id for host in term.state.members())}
            for node in term.contacts.keys() - audience - term.state.hosts.keys():
                term.void_contact(node, now)
        for node in sorted(audience):
            self.beat(node, now)

    def beat(self, node: str, now: float) -> None:
        contact, host = self.term.contact(node, now), self.term.state.hosts.get(node)
        seen = contact.report.serial if contact.report else 0
        admitted = host is not None and not host.left
        own = (contact.channel, seen, admitted, contact.refusal, bool(host and host.draining))
        beat = Beat(self.term.number, self._summary, *own)
        if (replication := self.term.raft.replication) is not None:
            contact.confirm_ticket(replication.confirmed_round())
        if admitted and contact.report is not None:
            beat = replace(beat, ticket=contact.ticket, doubtful=self.losses.doubtful(contact))
        if suspects := self.losses.evidence.suspects:
            beat = replace(beat, suspects=suspects, sent_at=now)
        self.term.send(node, beat)

    # Requests.

    def _take_request(self, sender: str, request: Request, now: float) -> None:
        term = self.term
        self._askers[request.id] = sender
        if request.id in term.replica.outcomes:
            self._answers_due.append(request.id)
            return
        if request.id in self._refused:
            self._refuse(request, self._refused[request.id])
            return
        if term.level < request.level <= LEVEL and not self._hosts_below(request.level):
            return  # The level is about to rise, and the request is sent again.
        try:
            if request.level > term.level:
                raise Malformed("its level is too high")
            command = COMMAND.decode(request.command)
        except Malformed:
            where = listed(self._hosts_below(request.level)) or "the voters"
            refusal = Reason("agent_too_old", f"This needs a newer nodeagent on {where}.")
            self._refuse(request, refusal)
            return
        # One that is already on its way may yet be applied, and must not be called refused.
        if not term.is_pending(request.id) and (objection := self._objection(command, now)):
            self._refuse(request, objection)
        else:
            term.propose(request.id, command, request.id)
            if isinstance(command, SubmitMany):
                self._unapplied[request.id] = (len(command.jobs), command.size())

    def _hosts_below(self, level: int) -> list[str]:
        return [host.name for host in self.term.state.members() if host.facts.level < level]

    def _objection(self, command: Requestable, now: float) -> Reason | None:
        """What only the leader can know, and so is no part of applying the command."""
        if isinstance(command, Command) and command.PERMISSION is LEADER_ONLY:
            return Reason("forbidden", "Only the leader may propose that.")
        if isinstance(command, Forget) and not command.force:
            return self.losses.why_not_forget(command.node, now)
        state = self.term.state
        if isinstance(command, SubmitMany) and command.jobs[0].id not in state.jobs:
            return self._no_room_for(command.owner.name, len(command.jobs), command.size())
        if isinstance(command, Submit) and command.job not in state.jobs:
            services = ((job.owner.name, job.spec.name) for job in state.services.values())
            if (command.owner.name, command.spec.name) not in services:
                return self._no_room_for(command.owner.name, 1, size_of(command.spec))
        return None

    def _no_room_for(self, owner: str, jobs: int, size: int) -> Reason | None:
        if not self.term.raft.has_room:
            return _DISKS_FULL
        for more_jobs, more_bytes in self._unapplied.values():
            jobs, size = jobs + more_jobs, size + more_bytes
        return self.term.state.usage.no_room_for(owner, jobs, size, self.term.level)

    def _refuse(self, request: Request, refusal: Reason) -> None:
        """It is remembered, or a late copy of the request could be taken after all."""
        self._refused[request.id] = refusal
        if len(self._refused) > REMEMBERED_REQUESTS:
            del self._refused[next(iter(self._refused))]
        self.term.send(self._askers.pop(request.id), Answer(request.id, Outcome(refusal=refusal)))

    def _answer(self, request: str, outcome: Outcome, now: float) -> None:
        if (asker := self._askers.pop(request, None)) is not None:
            job = self.term.state.jobs.get(outcome.job or "")
            view = self.viewer(now).job(job) if job else None
            self.term.send(asker, Answer(request, outcome, view))

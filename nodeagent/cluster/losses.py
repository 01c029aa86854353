"""What the leader does about the tasks of a silent host, once their `lost_after` is over.

- `on_lost: replace` is the owner's word that silence is enough.
- Any other task is left alone while its host is up, however long its agent is away.
- A service is replaced when its host is lost. A job with retries must be known to be paused too.
- A gang that cannot be replaced stops the tasks that wait for the lost one.
"""

from dataclasses import replace

from nodeagent.cluster.contacts import ANSWERS_WITHIN, Contact
from nodeagent.cluster.reachability import STALLED_AFTER, Evidence, Suspect
from nodeagent.cluster.term import Term
from nodeagent.errors import Reason
from nodeagent.model.hosts import Host
from nodeagent.model.jobs import Job
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import Phase
from nodeagent.model.spec import JOB_LOST_AFTER, OnLost
from nodeagent.model.task import Attempt
from nodeagent.state import lifecycle
from nodeagent.state.job_commands import Evict, GiveUp
from nodeagent.wording import listed

SHORTEST_PATIENCE = 1.0


class Losses:
    def __init__(self, term: Term) -> None:
        self._term, self._state = term, term.state
        self.evidence = Evidence()

    def review(self, now: float, head: Suspect | None = None) -> None:
        """The `head` is tried too, however briefly it has been silent."""
        suspects = [head] if head else []
        for host in self._state.members():
            contact = self._term.contact(host.id, now)
            if contact.answers(now) or not (at_stake := self._at_stake(host)):
                continue
            if contact.silent_for(now) >= ANSWERS_WITHIN:
                suspects.append(Suspect(host.id, host.facts.ip, host.facts.port))
            for job, attempt in at_stake:
                self._judge(job, attempt, contact.silent_for(now), now)
        self.evidence.suspect(dict.fromkeys(suspects))

    def doubtful(self, contact: Contact) -> tuple[AttemptKey, ...]:
        """The host's attempts that may have been replaced, and so must not leave a pause."""
        state, live = self._state, self._state.live_on(contact.node)
        keys = [
            key
            for key, attempt in live.items()
            if attempt.membership is not None
            and (
                attempt.abandoned
                or self._term.is_pending(("stop", key))
                or state.holds(state.jobs[key.job])
            )
        ]
        reported = contact.attempts.values()
        keys += [r.key for r in reported if r.phase is not Phase.ENDED and r.key not in live]
        return tuple(sorted(keys))

    def why_not_forget(self, node: str, now: float) -> Reason | None:
        host = self._state.hosts.get(node)
        if host is None or not self.evidence.is_up(node, STALLED_AFTER, now):
            return None
        if not (jobs := {job.id for job, attempt in self._at_stake(host) if _would_double(job)}):
            return None
        return Reason(
            "still_up",
            f"{host.name} is up, and only its agent is away, so job {listed(sorted(jobs))} would "
            "run twice; start its agent, or add --force if nothing runs there any more.",
        )

    def _at_stake(self, host: Host) -> list[tuple[Job, Attempt]]:
        """A head job is not among them, since it follows the lease."""
        live = sorted(self._state.live_on(host.id).items())
        pairs = ((self._state.jobs[key.job], attempt) for key, attempt in live)
        return [
            (job, attempt)
            for job, attempt in pairs
            if attempt.epoch is None and not attempt.abandoned
            if lifecycle.acts_on_silence(job, attempt) or _would_double(job)
        ]

    def _judge(self, job: Job, attempt: Attempt, silent_for: float, now: float) -> None:
        spec, key = job.spec_of(attempt.version), attempt.key
        if spec.pauses and attempt.membership is None and spec.lost_after is None:
            # It cannot start elsewhere, so a gang would gain nothing by stopping early.
            spec = replace(spec, lost_after=JOB_LOST_AFTER)
        due = silent_for >= max(spec.patience, SHORTEST_PATIENCE)
        if not (due and lifecycle.acts_on_silence(job, attempt)):
            return
        if spec.on_lost is not OnLost.REPLACE and not self.evidence.is_lost(
            attempt.node, self._term.raft.me, spec.patience, now
        ):
            return
        reason = Reason(lifecycle.HOST_LOST, f"{attempt.host} was silent for {spec.patience:g} s")
        if spec.may_overlap or self._is_paused(attempt, spec.pause_after, silent_for, now):
            self._term.propose(("stop", key), GiveUp(key, reason))
        elif spec.gang and attempt.stop is None and self._waits_in_vain(job, now):
            self._term.propose(("stop", key), Evict(key, reason))

    def _is_paused(self, attempt: Attempt, permit: float, silent_for: float, now: float) -> bool:
        if attempt.membership is None:
            return False
        peers = {host.id for host in self._state.members_as_of(attempt.membership)}
        return self.evidence.is_paused(attempt.node, peers, permit, silent_for, now)

    def _waits_in_vain(self, gang: Job, now: float) -> bool:
        """A gang that is all on the far side of a partition may well be at work there."""
        contacts = (self._term.contacts.get(attempt.node) for attempt in gang.live_attempts())
        return any(contact is not None and contact.answers(now) for contact in contacts)


def _would_double(job: Job) -> bool:
    """Whether a task that is counted as lost starts again, though it must never run twice."""
    return job.spec.retries > 0 and job.cancelled is None and not job.spec.may_overlap

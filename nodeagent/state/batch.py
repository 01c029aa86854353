"""Many jobs in one entry, which costs each a small part of what an entry of its own would."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from nodeagent.errors import Refusal
from nodeagent.model.dependency import Dependency, dependency_words
from nodeagent.model.launch import Inherited, Owner
from nodeagent.model.permissions import ANYONE
from nodeagent.model.spec import JobSpec, level_of
from nodeagent.state import dependencies, time_limits
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.command import Command, Outcome
from nodeagent.state.exclusions import require_known
from nodeagent.state.job_commands import Submit, require_room
from nodeagent.state.quotas import size_of, size_of_inherited


@dataclass(frozen=True, slots=True)
class BatchedJob:
    id: str
    spec: JobSpec
    inherited: int | None = None
    """Its place in the batch's list."""


@dataclass(frozen=True, slots=True)
class SubmitMany(Command):
    """All are taken or none. None is a service or for every node, which could be refused alone."""

    PERMISSION = ANYONE
    LEVEL = 2
    owner: Owner
    jobs: tuple[BatchedJob, ...]
    inherited: tuple[Inherited, ...] = ()
    inherited_env: dict[str, str] = field(default_factory=dict, repr=False)
    """Of each of those. It is most of a job's size, and is here only once."""
    looked_up: dict[str, Dependency] = field(default_factory=dict)
    """As in `Submit`. A job may also name an earlier one of the batch, by its id."""

    def __post_init__(self) -> None:
        places = {job.inherited for job in self.jobs}
        if not places or not places <= {None, *range(len(self.inherited))}:
            raise ValueError("a batch needs jobs, and all that they inherit")

    def level(self) -> int:
        return max(self.LEVEL, *(level_of(job.spec) for job in self.jobs))

    def size(self) -> int:
        env = size_of_inherited(Inherited(self.inherited_env))
        sizes = [env + size_of_inherited(each) for each in self.inherited]
        shared = sum(sizes[job.inherited] for job in self.jobs if job.inherited is not None)
        return shared + sum(size_of(job.spec) for job in self.jobs)

    def submits(self) -> Iterator[Submit]:
        whole = [replace(each, env=self.inherited_env) for each in self.inherited]
        for job in self.jobs:
            spec = job.spec
            if job.inherited is not None:
                spec = replace(spec, launch=replace(spec.launch, inherited=whole[job.inherited]))
            yield Submit(job.id, self.owner, spec, looked_up=self.looked_up)

    def apply(self, state: ClusterState, at: float) -> Outcome:
        first = self.jobs[0].id
        if first in state.jobs:
            return Outcome("unchanged", first)
        require_room(state, len(self.jobs))
        require_known(state, dict.fromkeys(word for it in self.jobs for word in it.spec.exclude))
        found = self._require_all_acceptable(state)
        for index, submit in enumerate(self.submits()):
            if submit.job not in state.jobs:
                submit = replace(submit, looked_up=found) if found else submit
                submit.apply(state, at + index * 1e-6)  # Lists of jobs go by this time.
            if submit.job in found:
                found |= dependencies.find(state, [submit.job], {})
        return Outcome("created", first)

    def _require_all_acceptable(self, state: ClusterState) -> dict[str, Dependency]:
        """Gives every job that is named, since one that is cancelled at once may push another out
        of the ledger."""
        found: dict[str, Dependency] = {}
        before: set[str] = set()
        for index, job in enumerate(self.jobs):
            words = [word for word in dependency_words(job.spec) if word not in found]
            found |= {word: Dependency(word) for word in words if word in before}
            try:
                time_limits.require_allowed(state.policy, self.owner, job.spec)
                others = (word for word in words if word not in before)
                found |= dependencies.find(state, others, self.looked_up)
                dependencies.require_able_to_succeed(state, (found[w].job for w in job.spec.after))
            except Refusal as refusal:
                raise Refusal(refusal.code, f"jobs[{index}]: {refusal.message}") from None
            before.add(job.id)
        return found

"""How much of the ledger the unfinished jobs take, and when one more would be too much.

The leader asks before it proposes a job, so these bounds may differ between releases. An owner's
bound is below the cluster's, so that one user's flood leaves room for the others.
"""

from collections import Counter

from nodeagent.errors import Reason
from nodeagent.model.jobs import Job
from nodeagent.model.launch import Inherited
from nodeagent.model.spec import MAX_TASKS, JobSpec

MAX_BYTES = 384 * 2**20
MAX_BYTES_OF_AN_OWNER = 320 * 2**20
MAX_JOBS_OF_AN_OWNER = 50_000
MAX_BYTES_AT_LEVEL_1 = 40 * 2**20
"""An agent of that level takes a snapshot only in one message, of at most 64 MiB."""
PACKED_TASK_BYTES = 256
"""Of a large array, by when it has ended. `kept_output.py` bounds what is kept of its logs."""
_JOB_BYTES, _TASK_BYTES, _WORD_BYTES = 512, 128, 4


def size_of(spec: JobSpec) -> int:
    launch = spec.launch
    words = [*launch.command, *launch.env, *launch.env.values(), *spec.hosts, *spec.labels]
    words += [*spec.labels.values(), *(launch.health.command if launch.health else ())]
    words += spec.exclude + 2 * (spec.after + spec.after_any)
    words += [mount.source + mount.target for mount in launch.mounts]
    words += [device.source + device.target for device in launch.devices]
    words += [launch.workdir or "", launch.entrypoint or "", launch.image or ""]
    text = _size_of_words(words) + (size_of_inherited(launch.inherited) if launch.inherited else 0)
    tasks = spec.task_count * (PACKED_TASK_BYTES if spec.array > MAX_TASKS else _TASK_BYTES)
    tasks += len(spec.indexes)
    return _JOB_BYTES + text + tasks + _TASK_BYTES * len(launch.ports)


def size_of_inherited(inherited: Inherited) -> int:
    words = [*inherited.env, *inherited.env.values(), *inherited.programs, inherited.folder or ""]
    return _size_of_words(words + [each.path + each.digest for each in inherited.named])


def _size_of_words(words: list[str]) -> int:
    return len("".join(words).encode(errors="replace")) + _WORD_BYTES * len(words)


class LedgerUsage:
    def __init__(self) -> None:
        self._jobs, self._bytes = Counter[str](), Counter[str]()

    def update(self, before: Job | None, after: Job) -> None:
        if before is not None and (before.spec is after.spec and before.ended == after.ended):
            return
        for job, sign in ((before, -1), (after, +1)):
            if job is not None and not job.ended:
                self._jobs[job.owner.name] += sign
                self._bytes[job.owner.name] += sign * size_of(job.spec)

    def jobs_by_owner(self) -> Counter[str]:
        return self._jobs.copy()

    def no_room_for(self, owner: str, jobs: int, size: int, level: int) -> Reason | None:
        most = MAX_BYTES if level > 1 else MAX_BYTES_AT_LEVEL_1
        if self._jobs[owner] + jobs > MAX_JOBS_OF_AN_OWNER:
            full = f"You already have {self._jobs[owner]} unfinished jobs"
        elif self._bytes[owner] + size > MAX_BYTES_OF_AN_OWNER:
            full = f"Your unfinished jobs already take {_mib(MAX_BYTES_OF_AN_OWNER)}"
        elif self._bytes.total() + size > most:
            full = f"The cluster's unfinished jobs already take {_mib(most)}"
            full += "" if level > 1 else ", which is all that its older agents can hold"
        else:
            return None
        return Reason("queue_full", f"{full}; wait or cancel some.")


def _mib(size: int) -> str:
    return f"{size >> 20} MiB with their commands and variables"

"""A job as those that come after it know it. That much outlasts its record in the ledger."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nodeagent.model.spec import JobSpec

MAX_DEPENDENCIES = 1000
"""Of one job, under each of `after` and `after_any`."""
DEPENDENCY_FAILED = "dependency_failed"
UNKNOWN_DEPENDENCY = "unknown_dependency"


class JobEnd(enum.StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LOST = "lost"
    """A recovered ledger has no record of it."""


@dataclass(frozen=True, slots=True)
class Dependency:
    job: str
    name: str | None = None
    end: JobEnd | None = None

    @property
    def title(self) -> str:
        return f"{self.job} ({self.name})" if self.name else self.job


@dataclass(frozen=True, slots=True)
class EndNotice:
    """A job's end, which some of the jobs that wait for it have yet to hear of."""

    ended: Dependency
    needs_success: bool
    """It is for those that name the job in `after`, or else in `after_any`."""
    origin: Dependency | None = None
    """If it was cancelled for its own dependency's sake, the job at which that began."""


def dependency_words(spec: JobSpec) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*spec.after, *spec.after_any)))


def with_ids(spec: JobSpec, ids: Mapping[str, str]) -> JobSpec:
    """The spec, with each name or prefix that `ids` has replaced by its job's id."""
    if not (spec.after or spec.after_any):
        return spec

    def read(words: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(ids.get(word, word) for word in words))

    return replace(spec, after=read(spec.after), after_any=read(spec.after_any))

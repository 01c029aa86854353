"""What is declared about a job option. The declarations are in `options.py`."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from nodeagent.model.launch import HealthCheck, Launch
from nodeagent.model.spec import JobSpec


def _plain(value: object) -> object:
    return [str(item) for item in value] if isinstance(value, tuple) else value


def _joined(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


@dataclass(frozen=True)
class Option:
    """Its default and its feature level are those of the field that stores it."""

    key: str
    """In a job file and the API."""
    record: type[JobSpec | Launch | HealthCheck] | None
    """What stores it, in the field that has the key's name, less `health_`."""
    read: Callable[[object], Any]
    """Takes a JSON value or a flag's text. Raises BadValue."""
    metavar: str | None = None
    """None for a flag that takes no value."""
    help: str | None = None
    """None if `run` has no flag for it."""
    _: KW_ONLY
    flag: str | None = None
    """The flag's name, if that is not the key. It then works as a key too."""
    short: str | None = None
    repeatable: bool = False
    store: Callable[[Any], dict[str, object]] | None = None
    """The record's fields for what was read, unless that simply goes in its own field."""
    show: Callable[[Any], object] | None = None
    """From the record, the value in `check --json`, unless that is simply its own field."""
    heading: str | None = None
    """Gives it a line of its own in `check`, when it is not at its default."""
    text: Callable[[Any], str] = _joined
    """The rest of that line, from the value in `check --json`."""
    conflict: Callable[[Mapping[str, Any], Set[str]], str | None] | None = None
    """Why it cannot go with the job, from the values that were read and the keys given."""
    admin: bool | Callable[[JobSpec], Iterable[str]] = False
    """Only an admin may set it. A function names the uses in a job that are so restricted."""

    @cached_property
    def field(self) -> str:
        return self.key.removeprefix("health_")

    @cached_property
    def default(self) -> object:
        return self.shown(JobSpec(Launch()))

    def shown(self, spec: JobSpec) -> object:
        """Its value in `check --json`, where sizes are bytes and times are seconds."""
        record: object = spec if self.record is JobSpec else spec.launch
        if self.record is HealthCheck:
            record = spec.launch.health or HealthCheck()
        return self.show(record) if self.show else _plain(getattr(record, self.field))

    def is_set(self, spec: JobSpec) -> bool:
        return self.record is not None and self.shown(spec) != self.default

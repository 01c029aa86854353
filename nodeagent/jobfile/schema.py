"""The one validator of keys, for jobs, pools, a cluster.yaml and the agent's settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nodeagent.jobfile.problems import MAX_PROBLEMS, KeyProblem, problems_in, spelled
from nodeagent.textfile import nearest
from nodeagent.values import BadValue

TYPO_LIKENESS = 0.5


@dataclass(slots=True)
class ValidatedKeys:
    values: dict[str, Any] = field(default_factory=dict, repr=False)
    typed_as: dict[str, str] = field(default_factory=dict)
    """The name or alias under which each key was given."""
    unreadable: set[str] = field(default_factory=set)
    """Keys with a bad value or a mistyped name. Nothing more should be said of these."""
    problems: list[KeyProblem] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Schema:
    parsers: Mapping[str, Callable[[object], object]]
    """Each raises BadValue."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    synonyms: Mapping[str, str] = field(default_factory=dict)
    """Other tools' names for a key. They are refused, with the key as the suggestion."""
    misplaced: Callable[[str], str | None] = lambda key: None
    """Where an unknown key belongs, if that is known."""
    noun: str = "key"

    def validate(self, document: Mapping[str, object]) -> ValidatedKeys:
        found = ValidatedKeys()
        for typed, value in document.items():
            if len(found.problems) >= MAX_PROBLEMS:
                break
            key = self.aliases.get(typed, typed)
            if key not in self.parsers:
                self._refuse_unknown(str(typed), found)
            elif is_unset(value):
                continue
            elif found.typed_as.setdefault(key, typed) != typed:
                cause = f"is another name for {found.typed_as[key]}; use only one"
                found.problems.append(KeyProblem(typed, cause))
            else:
                try:
                    found.values[key] = self.parsers[key](value)
                except BadValue as error:
                    found.unreadable.add(key)
                    found.problems += problems_in(typed, error)
        return found

    def _refuse_unknown(self, typed: str, found: ValidatedKeys) -> None:
        advice = self.misplaced(typed)
        if advice is None:
            meant = self.synonyms.get(typed) or nearest(typed, self.parsers, TYPO_LIKENESS)
            if meant:
                found.unreadable.add(meant)
            advice = f"the nearest valid one is {meant or nearest(typed, self.parsers)}"
        found.problems.append(KeyProblem(spelled(typed), f"unknown {self.noun}; {advice}"))


def is_unset(value: object) -> bool:
    """Null, or the empty list that a repeatable flag gives when it is not used."""
    return value is None or (isinstance(value, list | tuple | dict) and not value)

"""Which events go to a target next. The event log is the only queue.

- Notable events fall into topics: one kind of event, of one owner's jobs or of one host.
- A topic's first news is due at once. Each message then holds the topic back for longer, until it
  has been calm for a while. No topic holds back one of another kind or owner.
- News of one host after another holds back its whole kind in the same way. A host that only goes
  on flapping does not.
- A digest has all the topics of one kind that are due, and hardware comes before jobs.
- It also counts the events that the log has dropped since the topic's last message.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nodeagent.model.dependency import DEPENDENCY_FAILED
from nodeagent.model.idle_gpus import GPUS_IDLE
from nodeagent.model.stalls import STALLED
from nodeagent.state.events import JOB_FAILED, JOB_RESTARTED, Event

HOLDS_OF_HOSTS = (0.0, 0.0, 10.0, 60.0, 300.0, 900.0)
HOLDS_ACROSS_HOSTS = (0.0, 0.0, 0.0, *HOLDS_OF_HOSTS)
HOLDS_OF_JOBS = (10.0, 60.0, 600.0, 1800.0, 3600.0)
CALM_AFTER = 900.0


@dataclass(frozen=True, slots=True)
class NewsKind:
    codes: tuple[str, ...]
    """A trouble and its end are one kind, so that the end is never told first."""
    holds: tuple[float, ...]
    by_host: bool = False

    @property
    def name(self) -> str:
        return self.codes[0]


KINDS = (
    NewsKind(("node_lost", "node_back"), HOLDS_OF_HOSTS, by_host=True),
    NewsKind(("gpu_fault", "gpu_back"), HOLDS_OF_HOSTS, by_host=True),
    NewsKind(("network_fault", "network_back"), HOLDS_OF_HOSTS, by_host=True),
    NewsKind(("task_stuck",), HOLDS_OF_HOSTS, by_host=True),
    NewsKind(("no_head", "recovered"), HOLDS_OF_HOSTS),
    # One sweep can bring about rests on many hosts, so they share a topic.
    NewsKind(("resting",), HOLDS_OF_JOBS),
    NewsKind(("launch_failed",), HOLDS_OF_JOBS),
    NewsKind(("instance_stray",), HOLDS_OF_JOBS),
    NewsKind((STALLED, "stall_over"), HOLDS_OF_JOBS),
    NewsKind((GPUS_IDLE, "gpus_reclaimed"), HOLDS_OF_JOBS),
    NewsKind((JOB_FAILED,), HOLDS_OF_JOBS),
    NewsKind((DEPENDENCY_FAILED,), HOLDS_OF_JOBS),
    NewsKind((JOB_RESTARTED,), HOLDS_OF_JOBS),
)
_KIND_OF = {code: kind for kind in KINDS for code in kind.codes}
KIND_NAMES = frozenset(kind.name for kind in KINDS)
"""A kind that goes by host has a mark of its own, whose `last_id` counts its messages."""


@dataclass(frozen=True, slots=True)
class TopicMark:
    """How much of a topic a target has had."""

    last_id: int = 0
    total: int = 0
    """The topic's events until then, by their numbers."""
    sent_at: float = 0.0
    streak: int = 0
    """Messages since the topic was last calm."""

    def next_streak(self, holds: tuple[float, ...], now: float) -> int | None:
        """That of a message that is sent now. None while it is held back."""
        hold = holds[min(self.streak, len(holds)) - 1] if self.streak else 0.0
        # A clock that was set back a day must not hold the topic for a day.
        waited = abs(now - self.sent_at)
        if waited < hold:
            return None
        return 1 if waited >= hold + CALM_AFTER else self.streak + 1


@dataclass(frozen=True, slots=True)
class Topic:
    kind: NewsKind
    events: list[Event]

    @property
    def end(self) -> tuple[int, int]:
        """The `last_id` and the `total` for a target that has had it all."""
        numbers = {event.code: event.number for event in self.events}
        return self.events[-1].id, sum(numbers.values())

    def mark_before(self, at: float) -> TopicMark:
        """For a target that has had what came before that time."""
        last_id = max((event.id for event in self.events if event.at < at), default=0)
        later = sum(event.id > last_id for event in self.events if event.number)
        return TopicMark(last_id, self.end[1] - later)


@dataclass(frozen=True, slots=True)
class TopicNews:
    """Of one topic."""

    events: list[Event]
    count: int
    """With those that the log has dropped."""


@dataclass(frozen=True, slots=True)
class EventDigest:
    news: list[TopicNews]
    marks: dict[str, TopicMark]
    """Those of its topics, once it has been sent."""


def topics_of(events: Iterable[Event]) -> dict[str, Topic]:
    topics: dict[str, Topic] = {}
    for event in events:
        if kind := _KIND_OF.get(event.code):
            about = event.node if kind.by_host else event.owner
            topics.setdefault(f"{kind.name}/{about or ''}", Topic(kind, [])).events.append(event)
    return topics


def next_digest(
    topics: Mapping[str, Topic], marks: Mapping[str, TopicMark], now: float
) -> EventDigest | None:
    """`now` is the wall clock, since a mark outlives the leader that made it."""
    for kind in KINDS:
        digest, across = EventDigest([], {}), marks.get(kind.name, TopicMark())
        if (streak_across := across.next_streak(HOLDS_ACROSS_HOSTS, now)) is None:
            continue
        for name, topic in topics.items():
            mark = marks.get(name, TopicMark())
            if topic.kind is not kind or topic.events[-1].id <= mark.last_id:
                continue
            if (streak := mark.next_streak(kind.holds, now)) is None:
                continue
            unsent = [event for event in topic.events if event.id > mark.last_id]
            last_id, total = topic.end
            digest.news.append(TopicNews(unsent, max(total - mark.total, len(unsent))))
            digest.marks[name] = TopicMark(last_id, total, now, streak)
            if kind.by_host and streak <= 2:  # its trouble, and the end of that
                digest.marks[kind.name] = TopicMark(across.last_id + 1, 0, now, streak_across)
        if digest.news:
            return digest
    return None

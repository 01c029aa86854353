"""The JSON that a target gets. Its `text` is made for Slack, and the rest for programs."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from nodeagent.api import shapes
from nodeagent.model.dependency import DEPENDENCY_FAILED
from nodeagent.notify.digests import TopicNews
from nodeagent.state.events import JOB_FAILED, Event
from nodeagent.wording import count, listed

# Together these keep `text` within the 4,000 characters at which Slack splits a message.
MAX_LINES = 8
LINE_CHARACTERS = 420
MAX_EVENTS = 100
MESSAGE_CHARACTERS = 1000
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# Mattermost acts on a bare @channel and on Markdown's links, and it and Slack on bare addresses.
_WITHIN_MARKUP = re.compile(
    r"(?<=@)(?=\w)|(?<=\])(?=\()|(?<=:)(?=//)|(?<=www)(?=\.)", re.IGNORECASE
)
_ZERO_WIDTH_SPACE = "\u200b"
_SLACK_HOSTS = ("hooks.slack.com", "hooks.slack-gov.com")
_SLACK_FIELDS = ("text", "mrkdwn", "unfurl_links", "unfurl_media")


def payload_of(cluster: str, news: Sequence[TopicNews]) -> bytes:
    events = sorted((event for each in news for event in each.events), key=lambda event: event.id)
    text = "\n".join(_inert(f"{cluster}: {line}") for line in _lines(news, events))
    shown = [
        shapes.event(replace(event, message=event.message[:MESSAGE_CHARACTERS]))
        for event in events[-MAX_EVENTS:]
    ]
    fields = {"cluster": cluster, **shown[-1], "count": sum(each.count for each in news)}
    as_it_is = {"mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}
    return json.dumps({"text": text, **fields, "events": shown, **as_it_is}).encode() + b"\n"


def remark_payload(cluster: str, code: str, message: str, node: str, at: float) -> bytes:
    """For what one host has to say, and no event log has."""
    return payload_of(cluster, [TopicNews([Event(int(at * 1000), at, code, message, node)], 1)])


def payload_for(url: str, payload: bytes) -> bytes:
    """Slack does not promise to take fields that it does not know, and would show none."""
    if (urlsplit(url).hostname or "").rstrip(".") not in _SLACK_HOSTS:
        return payload
    fields = json.loads(payload)
    return json.dumps({name: fields[name] for name in _SLACK_FIELDS}).encode()


def _lines(news: Sequence[TopicNews], events: Sequence[Event]) -> Iterator[str]:
    if sum(each.count for each in news) == len(events) <= MAX_LINES:
        yield from (event.message for event in events)
        return
    for each in news[:MAX_LINES]:
        last = each.events[-1]
        if each.count == 1:
            yield last.message
        elif last.code == JOB_FAILED:
            yield f"{each.count} jobs of {last.owner} failed. The last: {last.message}"
        elif last.code == DEPENDENCY_FAILED:
            yield f"{each.count} jobs of {last.owner} were cancelled. The last: {last.message}"
        else:
            yield f"{each.count} events of one kind. The last: {last.message}"
    if rest := news[MAX_LINES:]:
        about = listed(each.events[-1].owner or each.events[-1].node or "" for each in rest)
        more = count(sum(each.count for each in rest), "more event")
        yield f"{more}, about {about}; see `nodeagentctl events`."


def _inert(line: str) -> str:
    """One short line, in which nothing that a user wrote can mention anyone or make a link."""
    line = _WITHIN_MARKUP.sub(_ZERO_WIDTH_SPACE, " ".join(line.split())).translate(_ENTITIES)
    if len(line) <= LINE_CHARACTERS:
        return line
    return re.sub(r"&\w*$", "", line[:LINE_CHARACTERS]) + "…"

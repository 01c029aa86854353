"""Asking for a list of jobs, page by page."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from nodeagent import frames
from nodeagent.client.connection import AgentConnection, route
from nodeagent.client.moments import Since, as_moment
from nodeagent.errors import Refusal

JOBS_IN_A_PAGE = 5000
PARTIAL = (
    "No voter that answers is known to have the whole history, so finished jobs may be missing."
)
_NOT_TO_BE_IGNORED = {"mine", "owner", "state", "name", "since", "search", "order"}


class JobPage(NamedTuple):
    jobs: list[Any]
    cursor: str | None
    """Of the next page, if there is one."""
    total: int
    counted_all: bool
    as_of: str | None
    placed: int
    waiting: int
    """These two are parts of `total`."""
    partial: bool
    """Finished jobs may be missing."""


def filters(
    mine: bool = False,
    owner: str | None = None,
    state: str | Iterable[str] = (),
    name: str | None = None,
    since: Since | None = None,
    search: str | None = None,
) -> dict[str, object]:
    """As parameters of the route. Those that filter nothing are left out."""
    if owner is not None and not owner.strip():
        raise Refusal("bad_request", "owner: is empty")
    texts = {"owner": owner, "name": name, "search": search}
    texts["state"] = state if isinstance(state, str) else ",".join(state)
    # A duration would mean another time for each page.
    texts["since"] = None if since is None else as_moment(since)
    texts["mine"] = "1" if mine else None
    return {key: text.encode(errors="replace") for key, text in texts.items() if text}


def get_page(connection: AgentConnection, parameters: Mapping[str, object]) -> JobPage:
    with connection.open("GET", route("jobs", **parameters)) as response:
        headers = response.headers
        if frames.FILTERS_HEADER not in headers and parameters.keys() & _NOT_TO_BE_IGNORED:
            raise Refusal(
                "agent_too_old",
                "The agent in use is of an earlier release, which cannot filter jobs; "
                "upgrade and restart it, or ask from another host.",
            )
        jobs = json.load(response)
    total = headers.get(frames.TOTAL_HEADER, str(len(jobs)))
    cursor, as_of = headers.get(frames.NEXT_HEADER), headers.get(frames.AS_OF_HEADER)
    kinds = Counter(map(kind_of, jobs))
    return JobPage(
        jobs,
        cursor,
        int(total.rstrip("+")),
        not total.endswith("+"),
        as_of,
        int(headers.get(frames.PLACED_HEADER, kinds["placed"])),
        int(headers.get(frames.WAITING_HEADER, kinds["waiting"])),
        frames.PARTIAL_HEADER in headers,
    )


def kind_of(job: Mapping[str, Any]) -> Literal["placed", "waiting", "finished"]:
    return "finished" if job["ended_at"] else "waiting" if job["state"] == "pending" else "placed"


def get_pages(
    connection: AgentConnection, parameters: Mapping[str, object], limit: int | None = None
) -> Iterator[JobPage]:
    """Oldest first, unless `parameters` has an order."""
    while True:
        most = JOBS_IN_A_PAGE if limit is None else limit
        page = get_page(connection, {**parameters, "limit": most})
        yield page
        if page.cursor is None or (limit is not None and not (limit := limit - len(page.jobs))):
            return
        parameters = {**parameters, "cursor": page.cursor, "total": None}


def get_jobs(
    connection: AgentConnection,
    parameters: Mapping[str, object],
    limit: int | None = None,
    queue: bool = False,
) -> JobPage:
    """The queue from its front, or else oldest first. A limit keeps the front, or the newest."""
    if queue or limit is not None:
        parameters = {**parameters, "order": "queue" if queue else "newest"}
    if queue and limit is None:
        return get_page(connection, parameters)
    pages = list(get_pages(connection, parameters, limit))
    jobs = list({job["id"]: job for page in pages for job in page.jobs}.values())
    if limit is not None and not queue:
        jobs.reverse()
    as_of = min((page.as_of for page in pages if page.as_of), default=None)
    partial = any(page.partial for page in pages)
    return pages[0]._replace(jobs=jobs, cursor=pages[-1].cursor, as_of=as_of, partial=partial)

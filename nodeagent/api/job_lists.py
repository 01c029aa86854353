"""`GET /v1/jobs`: its parameters, and its answer as one page or as the whole list."""

import asyncio
import json
import re
import time
from collections.abc import AsyncGenerator
from dataclasses import replace

from aiohttp import web

from nodeagent import frames, values
from nodeagent.api import requests, shapes
from nodeagent.api.streaming import streamed
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.job_lists import Matches, first_after_cursor, submission_of
from nodeagent.daemon.queries import JOBS, JobSelection, ListEnd, ListJobs, ListOrder, PageCursor
from nodeagent.errors import Refusal
from nodeagent.history.summaries import without_tasks
from nodeagent.state.job_filter import JobFilter, folded
from nodeagent.state.views import JobView, State

LONGEST_SEARCH = 256
TASKS_IN_A_STEP = 200
BYTES_IN_A_WRITE = 2**20
_to_json = json.JSONEncoder(check_circular=False).encode
_CURSOR = re.compile(r"([0-9]{1,11}\.[0-9]{1,20})-([0-9]{1,18})-(\w{1,64})-(\w{0,64})", re.ASCII)


async def list_jobs(cluster: Cluster, request: web.Request) -> web.StreamResponse:
    selection = _selection(request)
    views, end, as_of = await _part(cluster, selection)
    headers = {"Content-Type": "application/json; charset=utf-8", frames.FILTERS_HEADER: "1"}
    if selection.with_total:
        headers[frames.TOTAL_HEADER] = f"{end.total}{'' if end.counted_all else '+'}"
        headers |= {frames.PLACED_HEADER: str(end.placed), frames.WAITING_HEADER: str(end.waiting)}
    if end.partial:
        headers[frames.PARTIAL_HEADER] = "1"
    if moment := shapes.timestamp(as_of):
        headers[frames.AS_OF_HEADER] = moment
    resume = end.resume
    if selection.limit is not None and resume is not None:
        cursor = f"{resume.submitted_at!r}-{resume.order}-{resume.job}-{resume.next_job}"
        headers[frames.NEXT_HEADER], resume = cursor, None
    parts = _json_list(cluster, selection, views, resume, end.partial)
    return await streamed(request, parts, headers)


def _selection(request: web.Request) -> JobSelection:
    query = request.query
    orders = [order.value for order in ListOrder]
    return JobSelection(
        _filter(request),
        finished=requests.number(query, "finished"),
        placed=requests.number(query, "placed"),
        waiting=requests.number(query, "waiting"),
        unfinished=requests.number(query, "unfinished"),
        order=requests.field(query, "order", lambda it: ListOrder(values.choice(it, orders)))
        or ListOrder.OLDEST,
        cursor=requests.field(query, "cursor", _cursor),
        limit=requests.field(query, "limit", lambda it: values.integer(it, 1, 2**31)),
        with_tasks=requests.field(query, "tasks", values.switch) is not False,
        with_total=requests.switch(query, "total"),
        blocked=requests.switch(query, "blocked"),
    )


def _filter(request: web.Request) -> JobFilter:
    """As in a form, a parameter that is empty is not given."""
    query = {name: value for name, value in request.query.items() if value.strip()}
    owner = requests.field(query, "owner", values.line)
    if requests.switch(query, "mine"):
        caller = requests.caller(request).name
        if owner not in (None, caller):
            raise Refusal(
                "bad_request", f"You are {caller}, so `mine` cannot go with that `owner`."
            )
        owner = caller
    states = {"state": ",".join(request.query.getall("state", ()))}
    return JobFilter(
        owner,
        requests.field(states, "state", _states) or (),
        requests.field(query, "name", _sought) or "",
        tuple(dict.fromkeys((requests.field(query, "search", _sought) or "").split())),
        requests.field(query, "since", lambda it: values.moment(it, time.time())),
    )


def _states(value: object) -> tuple[State, ...]:
    names, known = values.text(value).replace(",", " ").split(), [state.value for state in State]
    return tuple(dict.fromkeys(State(values.choice(name, known)) for name in names))


def _sought(value: object) -> str:
    text = folded(values.text(value))
    if len(text) > LONGEST_SEARCH:
        raise values.BadValue(f"is longer than {LONGEST_SEARCH} characters")
    return text


def _cursor(value: object) -> PageCursor | None:
    if not (text := values.text(value)):
        return None
    if not (parts := _CURSOR.fullmatch(text)):
        raise values.BadValue(f"must be what a page's {frames.NEXT_HEADER} header has")
    return PageCursor(float(parts[1]), int(parts[2]), parts[3], parts[4])


async def _part(
    cluster: Cluster, selection: JobSelection
) -> tuple[list[JobView], ListEnd, float | None]:
    pages = await cluster.query(JOBS, ListJobs(selection=selection))
    views = [view for page in pages for view in page.jobs]
    as_of = pages[-1].as_of if pages else None
    if pages and pages[-1].end is not None:
        return views, pages[-1].end, as_of
    return *await _select(views, selection), as_of


async def _select(views: list[JobView], selection: JobSelection) -> tuple[list[JobView], ListEnd]:
    """What a leader of level 1 has left undone. It gives all its jobs, and keeps no history."""
    if selection.order is ListOrder.QUEUE:
        raise Refusal("agent_too_old", "The leader's agent is too old to tell the queue's order.")
    matches = Matches[JobView]()
    for number, it in enumerate([] if selection.blocked else views):
        if selection.filter.admits(it.id, it.owner, it.name, it.command, it.state, it.ended_at):
            unfinished = matches.waiting if it.state is State.PENDING else matches.placed
            (unfinished if it.ended_at is None else matches.finished).append(it)
        if number % TASKS_IN_A_STEP == 0:
            await asyncio.sleep(0)
    views = first_after_cursor(matches.within_bounds(selection), selection, len(views))
    page = views[: selection.limit]
    resume = PageCursor(*submission_of(page[-1])) if len(page) < len(views) else None
    return page, matches.counted(ListEnd(resume))


async def _json_list(
    cluster: Cluster,
    selection: JobSelection,
    views: list[JobView],
    resume: PageCursor | None,
    said_partial: bool,
) -> AsyncGenerator[bytes, None]:
    """In parts, since the history is far larger than the agent's memory."""
    texts, separator, size, tasks = ["["], "", 0, 0
    while True:
        views.reverse()
        while views:
            view = views.pop()
            texts.append(separator + _to_json(_shape(view, selection.with_tasks)))
            separator, size, tasks = ",", size + len(texts[-1]), tasks + (len(view.tasks) or 1)
            if size >= BYTES_IN_A_WRITE:
                yield "".join(texts).encode()
                texts, size = [], 0
            if tasks >= TASKS_IN_A_STEP:
                tasks = 0
                await asyncio.sleep(0)  # A long list must not hold up heartbeats.
        if resume is None:
            yield "".join([*texts, "]"]).encode()
            return
        views, end, _ = await _part(cluster, replace(selection, cursor=resume, with_total=False))
        if end.partial and not said_partial:
            raise Refusal("history_partial", "No voter has the whole history now; ask again soon.")
        resume = end.resume


def _shape(view: JobView, with_tasks: bool) -> shapes.JsonObject:
    if with_tasks:
        return shapes.job(view)
    brief = without_tasks(view)
    return shapes.job(view) | {"tasks": [], "nodes": brief.nodes, "node_count": brief.node_count}

"""Routes that show or change the cluster itself."""

from dataclasses import asdict, replace

from aiohttp import web

from nodeagent import clock, frames, values
from nodeagent.api import requests, shapes
from nodeagent.api.routes import Route
from nodeagent.background import Background
from nodeagent.cluster.overview import Problem
from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.queries import EVENTS, JOBS, ListEvents, ListJobs
from nodeagent.daemon.rotation import rotate, rotate_by_hand
from nodeagent.daemon.services import Services
from nodeagent.daemon.status import Status
from nodeagent.election.lease import DEFAULT_LEASE, Move
from nodeagent.errors import Reason, Refusal
from nodeagent.gossip.members import MemberState
from nodeagent.model.gpu_names import gpus_named, lasting_name, title
from nodeagent.model.hosts import Host
from nodeagent.model.permissions import ANYONE, admins
from nodeagent.net.token import JoinToken
from nodeagent.state.cluster_commands import Rotated, SetGpuCap
from nodeagent.state.cluster_state import EVERY_OWNER
from nodeagent.state.gpu_commands import DrainGpu, ResumeGpu
from nodeagent.state.host_commands import Drain, Forget, Leave, Resume
from nodeagent.textfile import nearest
from nodeagent.wording import listed

SHORTEST_LEASE = 2.0
MOVE_WITHIN = 30.0
MISSED_WITHIN = 10.0
LONGEST_REASON = 200
_GPU_PATH = requests.NODE_PATH + "/gpus/{gpu:[^/]+}"


class ClusterRoutes:
    def __init__(self, enrolment: Enrolment, background: Background) -> None:
        self._enrolment, self._background = enrolment, background
        self._name = enrolment.settings.name

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/v1/status", ANYONE, self._status),
            Route("GET", "/v1/token", admins("see the join token"), self._token),
            Route("POST", "/v1/init", admins("found a cluster"), self._init),
            Route("POST", "/v1/join", admins("join a cluster"), self._join),
            Route("POST", "/v1/leave", Leave.PERMISSION, self._leave),
            Route("GET", requests.NODE_PATH, ANYONE, self._node),
            Route("POST", requests.NODE_PATH + "/drain", Drain.PERMISSION, self._drain),
            Route("POST", requests.NODE_PATH + "/resume", Resume.PERMISSION, self._resume),
            Route("POST", requests.NODE_PATH + "/forget", Forget.PERMISSION, self._forget),
            Route("POST", _GPU_PATH + "/drain", DrainGpu.PERMISSION, self._drain_gpu),
            Route("POST", _GPU_PATH + "/resume", ResumeGpu.PERMISSION, self._resume_gpu),
            Route("POST", "/v1/head/move", admins("move the head"), self._move_head),
            Route("POST", "/v1/caps", SetGpuCap.PERMISSION, self._cap),
            Route("GET", "/v1/events", ANYONE, self._events),
            Route("POST", "/v1/key/rotate", Rotated.PERMISSION, self._rotate),
        ]

    async def _status(self, request: web.Request) -> web.Response:
        enrolment = self._enrolment
        fault = enrolment.token_file_fault
        token_file = [Problem("token_file", fault)] if fault else []
        if not enrolment.joined:
            problems = [Problem("no_cluster", enrolment.no_cluster()), *token_file]
            shape = shapes.unjoined(self._name, problems)
            for feature in enrolment.features:
                shape.update(feature.EMPTY_STATUS)
            return web.json_response(shape)
        status = await enrolment.services().status.read(for_admin=requests.caller(request).admin)
        if any(problem.code == "wrong_key" for problem in status.assessment.problems):
            problems = [*status.assessment.problems, *token_file]
            status = replace(status, assessment=replace(status.assessment, problems=problems))
        leaders_time = shapes.timestamp(status.overview.made_at if status.overview.leader else None)
        headers = {frames.TIME_HEADER: leaders_time} if leaders_time else None
        return web.json_response(shapes.status(self._name, status), headers=headers)

    async def _token(self, request: web.Request) -> web.Response:
        return web.json_response({"token": await self._enrolment.token()})

    def _membership(self, changed: bool, **more: str) -> web.Response:
        cluster = self._enrolment.services().cluster
        name = cluster.summary.name or cluster.peers.last_overview.name
        shape = {"cluster": name, "node": self._name, "changed": changed}
        return web.json_response(shape | more)

    async def _init(self, request: web.Request) -> web.Response:
        body = await requests.body(request, "name", "lease")
        name = requests.field(body, "name", lambda value: values.phrase(value, 64))
        lease = requests.field(body, "lease", lambda value: values.duration(value, SHORTEST_LEASE))
        founding = self._enrolment.found(name or "default", lease or DEFAULT_LEASE)
        changed = await self._background.see_through(founding)
        return self._membership(changed, token=await self._enrolment.token())

    async def _join(self, request: web.Request) -> web.Response:
        text = requests.field(await requests.body(request, "token"), "token", values.text)
        joining = self._enrolment.join(JoinToken.parse(text or ""))
        return self._membership(await self._background.see_through(joining))

    async def _leave(self, request: web.Request) -> web.Response:
        if joined := self._enrolment.joined:
            services = self._enrolment.services()
            cluster = services.cluster
            if cluster.admitted is not False:
                _require_spare_vote(await services.status.read(), cluster.node_id)
                await cluster.submit(Leave(cluster.node_id))
            await self._background.see_through(self._enrolment.leave())
        return web.json_response({"node": self._name, "changed": joined})

    async def _node(self, request: web.Request) -> web.Response:
        services = self._enrolment.services()
        status = await services.status.read(for_admin=requests.caller(request).admin)
        host = _host_named(status, request.match_info["node"])
        pages = await services.cluster.query(JOBS, ListJobs(node=host.id))
        jobs = [view for page in pages for view in page.jobs]
        return web.json_response(shapes.node_in_full(host, status, jobs))

    async def _drain(self, request: web.Request) -> web.Response:
        evict = requests.switch(await requests.body(request, "now", "force"), "now")
        host = await self._member(request)
        await self._enrolment.services().cluster.submit(Drain(host.id, evict))
        return web.json_response({"node": host.name})

    async def _resume(self, request: web.Request) -> web.Response:
        await requests.body(request, "now", "force")
        services, host = self._enrolment.services(), await self._member(request)
        await services.cluster.submit(Resume(host.id))
        faults = await services.faults.forget(host)
        return web.json_response({"node": host.name} | _what_stands(faults))

    async def _drain_gpu(self, request: web.Request) -> web.Response:
        body = await requests.body(request, "now", "reason")
        evict = requests.switch(body, "now")
        why = requests.field(body, "reason", lambda value: values.phrase(value, LONGEST_REASON))
        host = await self._member(request)
        gpu, by = lasting_name(host, request.match_info["gpu"]), requests.caller(request).name
        await self._enrolment.services().cluster.submit(
            DrainGpu(host.id, gpu, by, why or "", evict)
        )
        return web.json_response(_gpu_answer(host, gpu))

    async def _resume_gpu(self, request: web.Request) -> web.Response:
        services, host = self._enrolment.services(), await self._member(request)
        gpu, by = lasting_name(host, request.match_info["gpu"]), requests.caller(request).name
        try:
            await services.cluster.submit(ResumeGpu(host.id, gpu, by))
        except Refusal as refusal:
            # Such a ledger has no drains or rests, but the host may remember a fault.
            if refusal.reason.code != "agent_too_old":
                raise
        uuids = tuple(each.uuid for each in gpus_named(host, gpu))
        faults = await services.faults.forget(host, uuids) if uuids else ()
        return web.json_response(_gpu_answer(host, gpu) | _what_stands(faults))

    async def _member(self, request: web.Request) -> Host:
        status = await self._enrolment.services().status.read()
        host = _host_named(status, request.match_info["node"])
        if host.left:
            remedy = "run `nodeagentctl join TOKEN` on it to bring it back"
            raise Refusal("left", f"{host.name} has left the cluster; {remedy}.")
        return host

    async def _forget(self, request: web.Request) -> web.Response:
        force = requests.switch(await requests.body(request, "now", "force"), "force")
        services = self._enrolment.services()
        host = await _once_silent(services, request.match_info["node"])
        await services.cluster.submit(Forget(host.id, force))
        return web.json_response({"node": host.name})

    async def _move_head(self, request: web.Request) -> web.Response:
        name = requests.field(await requests.body(request, "node"), "node", values.line)
        services = self._enrolment.services()
        status = await services.status.read()
        successor = _host_named(status, name) if name else _best_standby(status)
        for share in status.features:
            if why := share.why_not_head(successor.name):
                raise Refusal("not_eligible", why)
        await services.cluster.submit(Move(successor.id))
        epoch = await _epoch_as_head(services.cluster, successor, status.overview.lease.epoch)
        return web.json_response({"name": successor.name, "epoch": epoch})

    async def _cap(self, request: web.Request) -> web.Response:
        body = await requests.body(request, "owner", "gpus")
        owner = requests.field(body, "owner", values.line) or EVERY_OWNER
        gpus = requests.number(body, "gpus", 1_000_000)
        await self._enrolment.services().cluster.submit(SetGpuCap(owner, gpus))
        return web.json_response({"owner": owner, "gpus": gpus})

    async def _events(self, request: web.Request) -> web.Response:
        query = ListEvents(
            after=requests.number(request.query, "after") or 0,
            last=requests.number(request.query, "last"),
            wait=requests.switch(request.query, "wait"),
        )
        events = await self._enrolment.services().cluster.query(EVENTS, query)
        return web.json_response([shapes.event(each) for page in events for each in page.events])

    async def _rotate(self, request: web.Request) -> web.Response:
        by_hand = requests.switch(await requests.body(request, "by_hand"), "by_hand")
        work = (rotate_by_hand if by_hand else rotate)(self._enrolment.services())
        return web.json_response(asdict(await self._background.see_through(work)))


def _gpu_answer(host: Host, name: str) -> shapes.JsonObject:
    uuids = [gpu.uuid for gpu in gpus_named(host, name)]
    return {"node": host.name, "gpu": name, "title": title(host, name), "uuids": uuids}


def _what_stands(faults: tuple[Reason, ...] | None) -> shapes.JsonObject:
    return {"answered": faults is not None, "faults": [asdict(fault) for fault in faults or ()]}


def _host_named(status: Status, name: str) -> Host:
    hosts = {view.host.name: view.host for view in status.overview.hosts}
    if name not in hosts:
        for share in status.features:
            if name in share.switchable:
                raise Refusal("no_such_node", share.switchable[name])
        meant = nearest(name, hosts, 0.6)
        hint = f"did you mean {meant}?" if meant else "`nodeagentctl status` lists them."
        raise Refusal("no_such_node", f"There is no node named {name!r}; {hint}")
    return hosts[name]


async def _once_silent(services: Services, name: str) -> Host:
    """The leader must miss it too. For a host that has only just gone, that takes a moment."""
    give_up_at = clock.now() + MISSED_WITHIN
    while True:
        status = await services.status.read()
        host = _host_named(status, name)
        if status.overview.leader is None or host.silent or host.left:
            return host
        if clock.now() > give_up_at or await services.cluster.answers(host.id):
            raise Refusal(
                "still_up",
                f"{host.name} still answers; forget is for a host that is off, so run "
                "`nodeagentctl leave` on it instead.",
            )
        await services.cluster.next_change(0.5)


def _require_spare_vote(status: Status, leaver: str) -> None:
    """Leaving cannot be taken back, and a vote moves only while the other voters have quorum."""
    overview = status.overview
    others = [host for node in overview.voters if node != leaver and (host := overview.host(node))]
    missing = [
        host.name
        for host in others
        if host.silent or status.states[host.id] is not MemberState.ALIVE
    ]
    needed = len(others) - len(missing) <= len(overview.voters) // 2
    if leaver in overview.voters and missing and needed:
        raise Refusal(
            "still_voting",
            f"Quorum needs this host's vote while there is no answer from {listed(missing)}; "
            "bring that back first, or give it up with `nodeagentctl node forget`.",
        )


def _best_standby(status: Status) -> Host:
    standbys = [_host_named(status, name) for name in status.assessment.standbys]
    able = [host for host in standbys if not host.draining]
    if not able:
        raise Refusal(
            "not_eligible", "No other host that is eligible as head is up and in service."
        )
    return max(able, key=lambda host: host.facts.head_priority)


async def _epoch_as_head(cluster: Cluster, successor: Host, epoch_before: int) -> int:
    give_up_at = clock.now() + MOVE_WITHIN
    while clock.now() < give_up_at:
        lease = cluster.summary.lease
        if lease.node is not None and lease.token and lease.move is None:
            if lease.node == successor.id:
                return lease.epoch
            if lease.epoch > epoch_before:
                head = f"{cluster.peers.name_of(lease.node)} is head (epoch {lease.epoch})"
                raise Refusal("not_eligible", f"{successor.name} did not take over, so {head}.")
        await cluster.next_change(0.1)
    raise Refusal(
        "move_pending",
        f"{successor.name} is not head yet, and the move goes on; it waits for the head's jobs to "
        "stop, which `nodeagentctl jobs` shows.",
    )

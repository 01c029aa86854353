"""Routes that show or change the cluster itself."""

from dataclasses import replace

from aiohttp import web

from nodeagent import clock, values
from nodeagent.api import requests, shapes
from nodeagent.api.rights import status_for
from nodeagent.api.wishes import ask, to_the_end
from nodeagent.background import Background
from nodeagent.cluster.overview import Problem
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.queries import JOBS, ListJobs
from nodeagent.daemon.seat import Seat
from nodeagent.daemon.status import Status, status_of
from nodeagent.election.lease import DEFAULT_LEASE, Move
from nodeagent.errors import Refusal
from nodeagent.gossip.members import MemberState
from nodeagent.model.hosts import Host
from nodeagent.net.token import JoinToken
from nodeagent.ray.orders import Part
from nodeagent.state import commands
from nodeagent.textfile import nearest
from nodeagent.wording import listed

SHORTEST_LEASE = 2.0
MOVE_WITHIN = 30.0
MISSED_WITHIN = 10.0


class ClusterRoutes:
    def __init__(self, enrolment: Enrolment, background: Background) -> None:
        self._enrolment, self._background = enrolment, background
        self._name = enrolment.settings.name

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/status", self._status),
            web.get("/v1/token", self._token),
            web.post("/v1/init", self._init),
            web.post("/v1/join", self._join),
            web.post("/v1/leave", self._leave),
            web.get(requests.NODE_PATH, self._node),
            web.post(requests.NODE_PATH + "/{deed:drain|resume|forget}", self._maintain),
            web.post("/v1/head/move", self._move_head),
            web.post("/v1/caps", self._cap),
        ]

    async def _status(self, request: web.Request) -> web.Response:
        enrolment = self._enrolment
        fault = enrolment.token_file_fault
        token_file = [Problem("token_file", fault)] if fault else []
        if enrolment.seat is None:
            problems = [Problem("no_cluster", enrolment.no_cluster()), *token_file]
            return web.json_response(shapes.unjoined(self._name, problems))
        status = await status_for(request, enrolment.seat)
        if any(problem.code == "wrong_key" for problem in status.assessment.problems):
            problems = [*status.assessment.problems, *token_file]
            status = replace(status, assessment=replace(status.assessment, problems=problems))
        return web.json_response(shapes.status(self._name, status))

    async def _token(self, request: web.Request) -> web.Response:
        requests.require_admin(request, "see the join token")
        return web.json_response({"token": await self._enrolment.token()})

    def _membership(self, changed: bool, **more: str) -> web.Response:
        seat = self._enrolment.require_seat()
        cluster = seat.node.follower.summary.name or seat.directory.overview.name
        shape = {"cluster": cluster, "node": self._name, "changed": changed}
        return web.json_response(shape | more)

    async def _init(self, request: web.Request) -> web.Response:
        requests.require_admin(request, "found a cluster")
        body = await requests.body(request, "name", "lease")
        name = requests.field(body, "name", lambda value: values.phrase(value, 64))
        lease = requests.field(body, "lease", lambda value: values.duration(value, SHORTEST_LEASE))
        founding = self._enrolment.found(name or "default", lease or DEFAULT_LEASE)
        changed = await to_the_end(self._background, founding)
        return self._membership(changed, token=await self._enrolment.token())

    async def _join(self, request: web.Request) -> web.Response:
        requests.require_admin(request, "join a cluster")
        text = requests.field(await requests.body(request, "token"), "token", values.text)
        joining = self._enrolment.join(JoinToken.parse(text or ""))
        return self._membership(await to_the_end(self._background, joining))

    async def _leave(self, request: web.Request) -> web.Response:
        requests.require_admin(request, "take a host out of the cluster")
        if (seat := self._enrolment.seat) is not None:
            beat = seat.node.follower.beat
            if beat is None or beat.admitted:
                _require_spare_vote(await status_of(seat), seat.id)
                await ask(seat, commands.Leave(seat.id))
            await to_the_end(self._background, self._enrolment.leave(seat))
        return web.json_response({"node": self._name, "changed": seat is not None})

    async def _node(self, request: web.Request) -> web.Response:
        seat = self._enrolment.require_seat()
        status = await status_for(request, seat)
        host = _host_named(status, request.match_info["node"])
        pages = await seat.reader.read(JOBS, ListJobs(node=host.id))
        jobs = [view for page in pages for view in page.jobs]
        return web.json_response(shapes.node_in_full(host, status, jobs))

    async def _maintain(self, request: web.Request) -> web.Response:
        deed, seat = request.match_info["deed"], self._enrolment.require_seat()
        requests.require_admin(request, f"{deed} a node")
        body = await requests.body(request, "now", "force")
        evict, force = requests.switch(body, "now"), requests.switch(body, "force")
        status = await status_of(seat)
        host = _host_named(status, request.match_info["node"])
        if deed == "forget":
            await _require_silence(seat, status, host)
            await ask(seat, commands.Forget(host.id, force))
        elif host.left:
            remedy = "run `nodeagentctl join TOKEN` on it to bring it back"
            raise Refusal("left", f"{host.name} has left the cluster; {remedy}.")
        else:
            drain = deed == "drain"
            await ask(seat, commands.Drain(host.id, evict) if drain else commands.Resume(host.id))
        return web.json_response({"node": host.name})

    async def _move_head(self, request: web.Request) -> web.Response:
        requests.require_admin(request, "move the head")
        name = requests.field(await requests.body(request, "node"), "node", values.line)
        seat = self._enrolment.require_seat()
        status = await status_of(seat)
        heir = _host_named(status, name) if name else _best_standby(status)
        _require_ray_standby(status, heir)
        await ask(seat, Move(heir.id))
        epoch = await _succession(seat, heir, status.overview.lease.epoch)
        return web.json_response({"name": heir.name, "epoch": epoch})

    async def _cap(self, request: web.Request) -> web.Response:
        requests.require_admin(request, "set a GPU cap")
        body = await requests.body(request, "owner", "gpus")
        owner = requests.field(body, "owner", values.line) or commands.EVERY_OWNER
        gpus = requests.number(body, "gpus", 1_000_000)
        await ask(self._enrolment.require_seat(), commands.SetGpuCap(owner, gpus))
        return web.json_response({"owner": owner, "gpus": gpus})


def _host_named(status: Status, name: str) -> Host:
    hosts = {view.host.name: view.host for view in status.overview.hosts}
    if name not in hosts:
        for pool in status.overview.pools:
            if any(machine.name == name for machine in pool.machines):
                remedy = "to keep it off, take it out of the pool's file"
                message = f"{name} is not in the cluster while the pool {pool.name} has it off"
                raise Refusal("no_such_node", f"{message}; {remedy}.")
        meant = nearest(name, hosts, 0.6)
        hint = f"did you mean {meant}?" if meant else "`nodeagentctl status` lists them."
        raise Refusal("no_such_node", f"There is no node named {name!r}; {hint}")
    return hosts[name]


async def _require_silence(seat: Seat, status: Status, host: Host) -> None:
    """The leader must miss it too. For a host that has only just gone, that takes a moment."""
    give_up_at = clock.now() + MISSED_WITHIN
    while status.overview.leader is not None and not (host.silent or host.left):
        if clock.now() > give_up_at or await seat.reader.poll([host.id]):
            raise Refusal(
                "still_up",
                f"{host.name} still answers; forget is for a host that is off, so run "
                "`nodeagentctl leave` on it instead.",
            )
        await seat.driver.changed.wait(0.5)
        status = await status_of(seat)
        host = _host_named(status, host.name)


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


def _require_ray_standby(status: Status, heir: Host) -> None:
    names = [each.host for each in status.ray.of(Part.STANDBY)] if status.ray else []
    if names and heir.name not in names:
        raise Refusal(
            "not_eligible",
            f"Ray's head runs only on {listed(names)}; name {heir.name} under "
            "`nodeagent: standbys:` in its file first.",
        )


def _best_standby(status: Status) -> Host:
    standbys = [_host_named(status, name) for name in status.assessment.standbys]
    able = [host for host in standbys if not host.draining]
    if not able:
        raise Refusal(
            "not_eligible", "No other host that is eligible as head is up and in service."
        )
    return max(able, key=lambda host: host.facts.head_priority)


async def _succession(seat: Seat, heir: Host, epoch_before: int) -> int:
    give_up_at = clock.now() + MOVE_WITHIN
    while clock.now() < give_up_at:
        lease = seat.node.follower.summary.lease
        if lease.node is not None and lease.token and lease.move is None:
            if lease.node == heir.id:
                return lease.epoch
            if lease.epoch > epoch_before:
                head = f"{seat.name_of(lease.node)} is head (epoch {lease.epoch})"
                raise Refusal("not_eligible", f"{heir.name} did not take over, so {head}.")
        await seat.driver.changed.wait(0.1)
    raise Refusal(
        "move_pending",
        f"{heir.name} is not head yet, and the move goes on; it waits for the head's jobs to "
        "stop, which `nodeagentctl jobs` shows.",
    )

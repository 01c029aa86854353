"""The cluster as routes and features use it: submit a command, query the ledger, watch for change.

It is the same on every node, and carries each call through an election.
"""

from collections.abc import Callable
from dataclasses import replace

from nodeagent import clock
from nodeagent.cluster.assessment import cannot_commit, missing_quorum
from nodeagent.cluster.messages import Answer, Requestable, Summary
from nodeagent.cluster.overview import HostView, Overview
from nodeagent.cluster.requests import NEVER_SENT, UNANSWERED
from nodeagent.daemon.calls import Calls, Reply, Service
from nodeagent.daemon.driver import Driver
from nodeagent.daemon.peers import Peers
from nodeagent.daemon.queries import OVERVIEW, GetOverview, LedgerReader, Query
from nodeagent.errors import Reason, Refusal
from nodeagent.model.hosts import Facts, Host
from nodeagent.state.job_commands import Submit
from nodeagent.wording import listed


class Cluster:
    def __init__(
        self, cluster_id: str, driver: Driver, reader: LedgerReader, calls: Calls, peers: Peers
    ) -> None:
        self.id, self.node_id = cluster_id, driver.node.id
        self.peers, self.calls = peers, calls
        self._driver, self._reader, self._follower = driver, reader, driver.node.follower

    # Submit.

    async def submit(self, command: Requestable) -> Answer:
        """Returns once it is committed. A Refusal says whether it may still take effect."""
        answer = await self._driver.ask(command)
        refusal = answer.outcome.refusal
        if refusal is None:
            return answer
        if refusal not in (NEVER_SENT, UNANSWERED):
            raise Refusal(refusal.code, refusal.message)
        cause = await (self.why_no_quorum() if self.leader is None else self._why_no_answer())
        if refusal == NEVER_SENT:
            outcome = (
                "the job was not taken" if isinstance(command, Submit) else "nothing was changed"
            )
            raise Refusal(refusal.code, f"{cause}; {outcome}.")
        if isinstance(command, Submit):
            outcome = f"the job may still have been taken, as {command.job}"
            message = f"{cause}; {outcome}, so look before you run it again."
            raise Refusal(refusal.code, message, job=command.job)
        raise Refusal(refusal.code, f"{cause}; the change may still take effect.")

    # Query.

    async def query(self, service: Service[Query, Reply], query: Query) -> list[Reply]:
        """From the leader, or without quorum from the freshest voter."""
        return await self._reader.read(service, query)

    async def query_leader(
        self, service: Service[Query, Reply], query: Query
    ) -> list[Reply] | None:
        """None without quorum."""
        return await self._reader.from_leader(service, query)

    async def overview(self, with_work: bool = True) -> Overview | None:
        """The leader's."""
        replies = await self.query_leader(OVERVIEW, GetOverview(with_work))
        return replies[0] if replies else None

    async def answers(self, node: str) -> bool:
        return bool(await self._reader.poll([node]))

    async def overview_without_leader(self) -> tuple[Overview, set[str], bool]:
        """The freshest overview, the voters that answer, and whether it comes from one of them."""
        copies = await self._reader.poll_voters()
        remembered = replace(self.peers.last_overview, voters=self.peers.voters, leader=None)
        remembered = self._reader.dated(remembered)
        # A former voter's copy is frozen at its removal, and may be older than what is remembered.
        current = [copy for node, copy in copies.items() if node in remembered.voters]
        overview = max(current or [*copies.values(), remembered], key=lambda copy: copy.freshness)
        from_voter = overview is not remembered
        if not overview.hosts:
            hosts = [
                Host(Facts(member.id, member.name, member.address.host, member.address.port), 0.0)
                for member in self.peers.members.values()
                if member.id != self.node_id
            ]
            hosts.append(Host(self.facts, 0.0))
            overview = replace(overview, hosts=tuple(map(HostView, hosts)))
        return replace(overview, leader=None), set(copies), from_voter

    async def why_no_quorum(self) -> str:
        """One sentence without its full stop."""
        overview, answering, _ = await self.overview_without_leader()
        return missing_quorum(overview, answering)

    async def _why_no_answer(self) -> str:
        overview = await self.overview() or Overview()
        if overview.leader and (sentence := cannot_commit(overview)):
            return sentence
        slow = [
            v.host.name for v in overview.hosts if any(n.code == "disk_slow" for n in v.notices)
        ]
        if slow:
            return f"The ledger is waiting for a slow disk on {listed(slow)}"
        return "The leader is not answering"

    # Watch. What follows is this node's own knowledge, as of the leader's last beat.

    async def watch(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Whether it came true in time."""
        return await self._driver.changed.until(condition, seconds)

    async def next_change(self, seconds: float) -> None:
        """Returns when the leader, the head, the voters or the hosts change, or after `seconds`."""
        await self._driver.changed.wait(seconds)

    @property
    def leader(self) -> str | None:
        return self._driver.leader

    @property
    def summary(self) -> Summary:
        return self._follower.summary

    @property
    def facts(self) -> Facts:
        return self._follower.facts

    @property
    def acting_epoch(self) -> int | None:
        """None unless this node is head at this instant."""
        return self._driver.node.holder.acting(clock.now())

    @property
    def admitted(self) -> bool | None:
        """None until a leader has been heard."""
        return self._follower.beat.admitted if self._follower.beat else None

    @property
    def refusal(self) -> Reason | None:
        """Why the leader does not admit this node."""
        return self._follower.beat.refusal if self._follower.beat else None

    @property
    def disk_fault(self) -> Reason | None:
        """Why this node cannot write its ledger."""
        return self._driver.disk_fault

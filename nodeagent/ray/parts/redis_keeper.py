"""Keeps this standby's copy of Ray's state: the primary on the head, and a replica elsewhere.

- A Redis that has just started feeds no replica.
- Before it becomes the primary, it takes the freshest copy among the standbys that answer.
- It then posts a claim, without which Ray's head does not start and no replica turns to it.
- The old primary takes no writes once its head is fenced, and becomes a replica of the new one.
"""

import asyncio
import contextlib
import secrets

from nodeagent import clock
from nodeagent.exec.racing import first_of
from nodeagent.ray.folder import Outlook
from nodeagent.ray.parts.post import Mishap, Post
from nodeagent.ray.parts.redis_link import MARK, Freshness, Link, NoAnswer, Word
from nodeagent.ray.parts.redis_server import REPLICAS_USER, running_redis
from nodeagent.ray.report import WAITING_FOR_HEAD

TICK = 1.0
PEER_ANSWERS_WITHIN = 0.3
HEAD_ANSWERS_WITHIN = 1.0
EMPTY_WAITS_FOR = 10.0
"""With no state of its own, how long it waits for a standby that is just starting."""
HUNG_AFTER = 30.0


async def serve(post: Post) -> None:
    async def run() -> None:
        ip = (await post.outlook()).ip
        post.step("starting_redis", "starting Redis")
        try:
            async with (
                running_redis(post.cluster, ip, post.home) as server,
                Link(post.cluster, ip, HUNG_AFTER) as link,
            ):
                await first_of(server.ended(), Keeper(post, link).keep())
        finally:
            post.tell_of_state((), None)

    await first_of(post.keep_trying(run), post.stopped())


class Keeper:
    def __init__(self, post: Post, link: Link) -> None:
        self._post, self._link = post, link
        self._claim: str | None = None
        self._claimed_epoch: int | None = None
        self._following: str | None = None

    async def keep(self) -> None:
        answered_at = clock.now()
        while (outlook := await self._post.outlook()).ip == self._link.ip:
            try:
                await self._turn(outlook)
                answered_at = clock.now()
            except NoAnswer as error:
                if str(error).startswith(("LOADING", "Redis is loading")):
                    answered_at = clock.now()
                elif clock.now() - answered_at >= HUNG_AFTER:
                    raise Mishap("redis_hung", f"Redis does not serve: {error}") from None
                await asyncio.sleep(0.05)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TICK):
                    await self._post.outlook(outlook.__ne__)

    async def _turn(self, outlook: Outlook) -> None:
        own = await self._link.freshness()
        if outlook.head_ip not in (None, self._link.ip):
            await self._follow(outlook)
        elif outlook.acting and outlook.standby_ips:
            await self._lead(outlook, own)
        elif self._claim is None:
            self._post.step(WAITING_FOR_HEAD, "waiting for a head to be elected")
        self._post.tell_of_state((own.epoch, own.tick), self._claim)

    async def _follow(self, outlook: Outlook) -> None:
        assert outlook.head_ip is not None
        self._claim = self._claimed_epoch = None
        # A former primary that is head again feeds replicas before it has looked for fresher state.
        if self._following != outlook.head_ip and await self._has_claimed(outlook):
            await self._link.call("ACL", "SETUSER", REPLICAS_USER, "off")
            await self._link.call("CLIENT", "KILL", "TYPE", "replica")
            await self._link.call("REPLICAOF", outlook.head_ip, self._post.cluster.redis_port)
            self._following = outlook.head_ip
        linked = (await self._link.replication()).get("master_link_status") == "up"
        if linked and self._following == outlook.head_ip:
            self._post.ready(f"a replica of {outlook.head}")
        else:
            self._post.step(WAITING_FOR_HEAD, f"waiting for the primary on {outlook.head}")

    async def _has_claimed(self, outlook: Outlook) -> bool:
        found = await self._ask(outlook.head_ip or "", HEAD_ANSWERS_WITHIN)
        return found is not None and found.is_author and found.epoch == outlook.epoch

    async def _lead(self, outlook: Outlook, own: Freshness) -> None:
        claiming = self._claimed_epoch != outlook.epoch
        if claiming:
            self._post.step("claiming", "looking for the freshest copy of Ray's state")
            await self._link.call("REPLICAOF", "NO", "ONE")
            self._following = None
            own = await self._take_freshest(outlook)
        await self._link.call("SET", MARK, f"{outlook.epoch} {own.tick + 1} {self._link.ip}")
        if claiming:
            await self._link.call("ACL", "SETUSER", REPLICAS_USER, "on")
            self._claimed_epoch = outlook.epoch
            self._claim = f"{outlook.epoch}/{secrets.token_hex(4)}"
        self._post.ready("the primary")

    async def _take_freshest(self, outlook: Outlook) -> Freshness:
        own, give_up_at = await self._link.freshness(), clock.now() + EMPTY_WAITS_FOR
        peers = [ip for ip in outlook.standby_ips if ip != self._link.ip]
        while True:
            answers = dict(zip(peers, await asyncio.gather(*map(self._ask, peers)), strict=True))
            copies = sorted((found, ip) for ip, found in answers.items() if found and found > own)
            if copies:
                await self._copy_from(copies[-1][1])
                return copies[-1][0]
            if own.epoch or None not in answers.values() or clock.now() > give_up_at:
                return own
            await asyncio.sleep(0.1)

    async def _ask(self, ip: str, within: float = PEER_ANSWERS_WITHIN) -> Freshness | None:
        async with Link(self._post.cluster, ip, within) as peer:
            with contextlib.suppress(NoAnswer):
                return await peer.freshness()
        return None

    async def _copy_from(self, ip: str) -> None:
        """Key by key, since a replica whose primary is gone refuses to be replicated."""
        print(f"nodeagent: taking the fresher copy of Ray's state from {ip}", flush=True)
        async with Link(self._post.cluster, ip, HUNG_AFTER) as peer:
            keys = await peer.call("KEYS", "*")
            dumps = await peer.call_all([("DUMP", key) for key in keys])
        restores: list[tuple[Word, ...]] = [
            ("RESTORE", key, 0, dump) for key, dump in zip(keys, dumps, strict=True) if dump
        ]
        # A trial first, so that a copy from a newer Redis fails before our own is gone.
        try:
            for _, _, _, dump in restores[:1]:
                await self._link.call("RESTORE", "nodeagent:trial", 1000, dump, "REPLACE")
        except NoAnswer as error:
            print(f"nodeagent: cannot use that copy, and keeping our own: {error}", flush=True)
            return
        await self._link.call_all([("MULTI",), ("FLUSHALL",), *restores, ("EXEC",)])

"""Keeps this standby's copy of Ray's state: the primary on the head, and a replica elsewhere.

- A Redis that has just started feeds no replica.
- Before it becomes the primary, it takes the freshest copy among the standbys that answer.
- It then posts a claim, without which Ray's head does not start and no replica turns to it.
- The old primary takes no writes once its head is fenced, and becomes a replica of the new one.
- A Redis that is too old to replicate the primary says so, and keeps no copy, which would go stale.
- On a host that is drained it stays until another has claimed, since it may have the last copy.
"""

import asyncio
import contextlib
import secrets

from nodeagent import clock
from nodeagent.exec.progress import HeadNotice
from nodeagent.exec.racing import first_of
from nodeagent.ray.config import WAITING_FOR_HEAD, RayCluster
from nodeagent.ray.parts.context import LOOK_EVERY, PartContext, PartFailure, TransientFailure
from nodeagent.ray.parts.redis_client import MARK, Freshness, NoAnswer, RedisClient
from nodeagent.ray.parts.redis_copy import reads_dumps_of, replace_contents
from nodeagent.ray.parts.redis_server import REPLICAS_USER, running_redis

TICK = 1.0
PEER_ANSWERS_WITHIN = 0.3
HEAD_ANSWERS_WITHIN = 1.0
EMPTY_WAITS_FOR = 10.0
"""With no state of its own, how long it waits for a standby that is just starting."""
DOUBT_WAITS_FOR = 3.0
"""How long it asks again when its own copy may be stale, and a fresher one may only be slow."""
HANDS_OVER_WITHIN = 15.0
HUNG_AFTER = 30.0


async def serve(context: PartContext) -> None:
    await first_of(_run_redis(context), _may_stop(context))


async def _may_stop(context: PartContext) -> None:
    async def handed_over() -> bool:
        notice = await context.head_notice()
        elsewhere = notice.head_ip not in (None, notice.ip)
        return elsewhere and await _has_claimed(context.cluster, notice)

    await context.stop.wait()
    give_up_at = clock.now() + HANDS_OVER_WITHIN
    if not await handed_over() and await context.is_draining():
        while clock.now() < give_up_at and not await handed_over():
            await asyncio.sleep(LOOK_EVERY)


async def _has_claimed(cluster: RayCluster, notice: HeadNotice) -> bool:
    found = await _ask(cluster, notice.head_ip or "", HEAD_ANSWERS_WITHIN)
    return found is not None and found.is_author and found.epoch == notice.epoch


async def _ask(cluster: RayCluster, ip: str, within: float) -> Freshness | None:
    async with RedisClient(cluster, ip, within) as peer:
        with contextlib.suppress(NoAnswer):
            return await peer.freshness()
    return None


async def _run_redis(context: PartContext) -> None:
    ip = (await context.head_notice()).ip
    context.step("starting_redis", "starting Redis")
    async with (
        running_redis(context.cluster, ip, context.folder.path) as server,
        RedisClient(context.cluster, ip, HUNG_AFTER) as redis,
    ):
        await first_of(server.ended(), RedisReplication(context, redis).run())


class RedisReplication:
    def __init__(self, context: PartContext, redis: RedisClient) -> None:
        self._context, self._redis = context, redis
        self._claim: str | None = None
        self._claimed_epoch: int | None = None
        self._following: str | None = None
        self._primary_version: tuple[int, ...] = ()
        self._too_old: PartFailure | None = None

    async def run(self) -> None:
        """Returns when this host's address has changed, or a newer Redis may be installed."""
        answered_at = clock.now()
        while (notice := await self._context.head_notice()).ip == self._redis.ip:
            if self._too_old and self._context.take_retry_request():
                return
            try:
                await self._turn(notice)
                answered_at = clock.now()
            except NoAnswer as error:
                if str(error).startswith(("LOADING", "Redis is loading")):
                    answered_at = clock.now()
                elif clock.now() - answered_at >= HUNG_AFTER:
                    raise TransientFailure("redis_hung", f"Redis does not serve: {error}") from None
                await asyncio.sleep(0.05)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TICK):
                    await self._context.head_notice(notice.__ne__)

    async def _turn(self, notice: HeadNotice) -> None:
        own = await self._redis.freshness()
        if notice.head_ip not in (None, self._redis.ip):
            await self._follow(notice)
        elif notice.acting and self._context.folder.facts().standby_ips:
            await self._lead(notice, own)
        elif self._claim is None:
            self._context.step(WAITING_FOR_HEAD, "waiting for a head to be elected")
        self._context.update(freshness=(own.epoch, own.tick), claim=self._claim)

    async def _follow(self, notice: HeadNotice) -> None:
        assert notice.head_ip is not None
        self._claim = self._claimed_epoch = None
        # A former primary that is head again feeds replicas before it has looked for fresher state.
        if self._following != notice.head_ip and await _has_claimed(self._context.cluster, notice):
            await self._redis.call("ACL", "SETUSER", REPLICAS_USER, "off")
            await self._redis.call("CLIENT", "KILL", "TYPE", "replica")
            if await self._can_follow(notice):
                port = self._context.cluster.redis_port
                await self._redis.call("REPLICAOF", notice.head_ip, port)
                self._following = notice.head_ip
        linked = (await self._redis.replication()).get("master_link_status") == "up"
        if linked and self._following == notice.head_ip:
            self._context.ready(f"a replica of {notice.head}")
        elif self._too_old:
            self._context.pass_on(self._too_old)
        else:
            self._context.step(WAITING_FOR_HEAD, f"waiting for the primary on {notice.head}")
            if self._following == notice.head_ip and await self._primary_is_upgraded(notice):
                self._following = None

    async def _can_follow(self, notice: HeadNotice) -> bool:
        """Only for a primary that has claimed, and so has all that this copy is worth."""
        async with RedisClient(self._context.cluster, notice.head_ip or "") as primary:
            try:
                self._primary_version = theirs = await primary.version()
            except NoAnswer:
                return False
            if (own := await self._redis.version()) < theirs:
                await self._redis.call("REPLICAOF", "NO", "ONE")
                self._following = None
                if not await reads_dumps_of(self._redis, primary):
                    await self._redis.call("FLUSHALL")
                    self._too_old = _too_old(own, theirs, notice)
                    return False
        self._too_old = None
        return True

    async def _primary_is_upgraded(self, notice: HeadNotice) -> bool:
        cluster, ip = self._context.cluster, notice.head_ip or ""
        async with RedisClient(cluster, ip, PEER_ANSWERS_WITHIN) as primary:
            with contextlib.suppress(NoAnswer):
                return await primary.version() > self._primary_version
        return False

    async def _lead(self, notice: HeadNotice, own: Freshness) -> None:
        claiming = self._claimed_epoch != notice.epoch
        if claiming:
            self._context.step("claiming", "looking for the freshest copy of Ray's state")
            await self._redis.call("REPLICAOF", "NO", "ONE")
            self._following = self._too_old = None
            own = await self._take_freshest()
        await self._redis.call("SET", MARK, f"{notice.epoch} {own.tick + 1} {self._redis.ip}")
        if claiming:
            await self._redis.call("ACL", "SETUSER", REPLICAS_USER, "on")
            self._claimed_epoch = notice.epoch
            self._claim = f"{notice.epoch}/{secrets.token_hex(4)}"
        self._context.ready("the primary")

    async def _take_freshest(self) -> Freshness:
        own, cluster = await self._redis.freshness(), self._context.cluster
        give_up_at = clock.now() + (DOUBT_WAITS_FOR if own.epoch else EMPTY_WAITS_FOR)
        facts = self._context.folder.facts()
        peers = [ip for ip in facts.standby_ips if ip != self._redis.ip]
        # The head that it followed is most likely lost, and a takeover must not wait for that.
        may_be_silent = {own.author, *facts.absent_ips} if own.epoch else set()
        within = PEER_ANSWERS_WITHIN
        while True:
            asked = await asyncio.gather(*(_ask(cluster, ip, within) for ip in peers))
            answers = dict(zip(peers, asked, strict=True))
            if copies := sorted((it, ip) for ip, it in answers.items() if it and it > own):
                await self._copy_from(copies[-1][1])
                return copies[-1][0]
            silent = {ip for ip, found in answers.items() if found is None}
            if silent <= may_be_silent or clock.now() > give_up_at:
                return own
            within = HEAD_ANSWERS_WITHIN
            await asyncio.sleep(0.1)

    async def _copy_from(self, ip: str) -> None:
        print(f"nodeagent: taking the fresher copy of Ray's state from {ip}", flush=True)
        async with RedisClient(self._context.cluster, ip, HUNG_AFTER) as peer:
            await replace_contents(self._redis, peer)


def _too_old(own: tuple[int, ...], theirs: tuple[int, ...], notice: HeadNotice) -> PartFailure:
    old, new = (".".join(map(str, version)) for version in (own, theirs))
    return PartFailure(
        "redis_too_old",
        f"its Redis {old} cannot replicate the Redis {new} on {notice.head}, so it does not stand "
        f"by; install Redis {new} there and apply the file again, or make a host with Redis {old} "
        "the head",
    )

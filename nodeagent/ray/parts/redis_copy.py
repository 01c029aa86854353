"""Copies of Ray's state between Redis servers, which need not be of one version.

A Redis reads the dumps of an older one, but not those of one whose format is newer. Replication
begins with such a dump, so it only works that way round. Plain commands work both ways.
"""

from nodeagent.ray.parts.redis_client import MARK, NoAnswer, RedisClient, Word

_TRIAL = "nodeagent:trial"
_UNREADABLE = "payload version"
_WORDS_AT_ONCE = 2000
"""Redis 6.0 takes a million in one command."""


async def reads_dumps_of(own: RedisClient, peer: RedisClient) -> bool:
    """It makes the test by a write, so `own` must not be a replica."""
    try:
        await own.call("RESTORE", _TRIAL, 1000, await peer.call("DUMP", MARK) or b"", "REPLACE")
    except NoAnswer as error:
        if _UNREADABLE in str(error):
            return False
        raise
    return True


async def replace_contents(own: RedisClient, peer: RedisClient) -> None:
    """Key by key, since a replica whose primary is gone refuses to be replicated."""
    keys = await peer.call("KEYS", "*")
    if await reads_dumps_of(own, peer):
        dumps = zip(keys, await peer.call_all([("DUMP", key) for key in keys]), strict=True)
        writes: list[tuple[Word, ...]] = [("RESTORE", key, 0, dump) for key, dump in dumps if dump]
    else:
        writes = await _plain_writes(peer, keys)
    await own.call_all([("MULTI",), ("FLUSHALL",), *writes, ("EXEC",)])


async def _plain_writes(peer: RedisClient, keys: list[bytes]) -> list[tuple[Word, ...]]:
    """Ray keeps only strings and hashes."""
    kinds = dict(zip(keys, await peer.call_all([("TYPE", key) for key in keys]), strict=True))
    reads = {b"string": "GET", b"hash": "HGETALL"}
    keys = [key for key in keys if kinds[key] in reads]
    values = await peer.call_all([(reads[kinds[key]], key) for key in keys])
    writes: list[tuple[Word, ...]] = []
    for key, value in zip(keys, values, strict=True):
        if isinstance(value, bytes):
            writes.append(("SET", key, value))
        elif value:
            # The library's newer releases speak a protocol in which a hash comes as a dict.
            words = [it for pair in value.items() for it in pair] if type(value) is dict else value
            starts = range(0, len(words), _WORDS_AT_ONCE)
            writes += [("HSET", key, *words[at : at + _WORDS_AT_ONCE]) for at in starts]
    return writes

"""The node names of a cloud file's instances, and how many each node type gets.

A name is a stem and a number. The stem depends on its own type's name alone, since an instance is
tagged with its name and would be retired if an edit of another type changed that.
"""

import hashlib
import re
from collections.abc import Sequence

LEADING = "head"
OF_THE_HEADS_TYPE = "head-worker"
DEFAULT_WORKER = "worker"
_USUAL = {"ray.worker.default": DEFAULT_WORKER, "worker": "workers"}
_RESERVED = (LEADING, OF_THE_HEADS_TYPE, *_USUAL.values())
_LONGEST = 24
_PLAIN = re.compile(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*(?<!-[0-9a-f]{4})")


def stem_of(node_type: str) -> str:
    """A plain name is its own stem, and `ray.worker.gpu` has `worker-gpu`.

    Any other ends in a digest, as none of those does.
    """
    if node_type in _USUAL:
        return _USUAL[node_type]
    stem = re.sub(r"^ray\.worker\.", "worker-", node_type)
    is_taken = stem in _RESERVED or node_type.startswith("worker-")
    if _PLAIN.fullmatch(stem) and len(stem) <= _LONGEST and not is_taken:
        return stem
    words = re.findall("[a-z0-9]+", node_type.lower().removeprefix("ray."))
    readable = "-".join(words)[:_LONGEST].strip("-") or "type"
    return f"{readable}-{hashlib.sha256(node_type.encode(errors='replace')).hexdigest()[:4]}"


def numbered(stem: str, number: int) -> tuple[str, ...]:
    return tuple(f"{stem}-{n}" for n in range(1, number + 1))


def shared_out(limits: Sequence[tuple[int, int]], room: int) -> list[int]:
    """For each least and most, a number between them. What the leasts leave is shared evenly."""
    shares = [least for least, _ in limits]
    left = room - sum(shares)
    modest_first = sorted(range(len(limits)), key=lambda n: limits[n][1] - limits[n][0])
    for served, n in enumerate(modest_first):
        more = max(min(limits[n][1] - shares[n], left // (len(limits) - served)), 0)
        shares[n] += more
        left -= more
    return shares

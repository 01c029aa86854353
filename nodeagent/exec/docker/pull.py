"""One try at pulling an image, its progress, and what its failure means."""

import asyncio
import enum
import json
import re
from collections.abc import Callable
from typing import Any

from nodeagent import clock
from nodeagent.exec.docker.engine import Engine, EngineError, read_some
from nodeagent.exec.docker.references import as_listed, split_reference

PROGRESS_SECONDS = 2.0
"""Each report of progress travels to the leader."""
STALLED_SECONDS = 900.0


class Cause(enum.Enum):
    BAD_NAME = enum.auto()
    NO_ROOM = enum.auto()
    TRANSIENT = enum.auto()
    """A rate limit, a server's error or a broken connection."""
    DENIED = enum.auto()
    MISSING = enum.auto()
    OTHER = enum.auto()


# The engine gives only words. The first match counts: a token server's 503 is "failed to
# authorize", and a refusal is "repository does not exist or may require authorization".
_SIGNS = {
    Cause.BAD_NAME: r"invalid reference",
    Cause.NO_ROOM: r"no space left on device|disk quota exceeded",
    Cause.TRANSIENT: (
        r"too ?many ?requests|rate limit|rate exceeded|(http|:| to ) (408|429|5\d\d)($|\s)"
        r"|internal server error|bad gateway|unavailable|time-?out|timed out|deadline exceeded"
        r"|connection reset|broken pipe|\beof\b|stream error|goaway|server misbehaving"
        r"|temporary failure|nothing came"
    ),
    Cause.DENIED: (
        r"unauthorized|(?<!permission )denied|authentication required|no basic auth|forbidden"
        r"|authorization failed|http 40[13]\b"
    ),
    Cause.MISSING: r"not found|(manifest|name) unknown|no matching manifest|http 404\b",
}


def cause_of(message: str, image: str) -> Cause:
    # An image may be called `timeout`.
    repository, tag = map(re.escape, split_reference(as_listed(image)))
    words = re.sub(rf"\S*://\S*|(?<![\w-]){repository}([:@]{tag})?(?![\w-])", "", message).lower()
    return next((cause for cause, signs in _SIGNS.items() if re.search(signs, words)), Cause.OTHER)


class PullProgress:
    def __init__(self) -> None:
        self._layers: dict[str, tuple[int, int]] = {}
        """Bytes fetched, and in all."""
        self._unpacked: set[str] = set()

    @property
    def total_bytes(self) -> int:
        """Compressed, of the layers whose download has begun."""
        return sum(max(sizes) for sizes in self._layers.values())

    def update(self, event: Any) -> None:
        layer, status = event.get("id", ""), event.get("status", "")
        detail = event.get("progressDetail") or {}
        total = self._layers.get(layer, (0, 0))[1]
        if status == "Downloading":
            self._layers[layer] = (detail.get("current", 0), detail.get("total", 0))
        elif status in ("Pulling fs layer", "Download complete", "Pull complete", "Already exists"):
            self._layers[layer] = (total, total)
        if status in ("Pull complete", "Already exists"):
            self._unpacked.add(layer)

    def __str__(self) -> str:
        if not self._layers:
            return ""
        fetched = sum(current for current, _ in self._layers.values())
        layers = f"{len(self._unpacked)} of {len(self._layers)} layers done"
        return f": {fetched / 1e6:.0f} of {self.total_bytes / 1e6:.0f} MB, {layers}"


async def pull(
    engine: Engine,
    name: str,
    auth: str | None,
    progress: PullProgress,
    report: Callable[[PullProgress], None],
) -> None:
    """Cancelling this closes the connection, upon which the engine gives up the pull."""
    repository, tag = split_reference(name)
    query = {"fromImage": repository, "tag": tag}
    headers = {"X-Registry-Auth": auth} if auth else {}
    rest, due = b"", clock.now() + PROGRESS_SECONDS / 4
    try:
        async with (
            asyncio.timeout(STALLED_SECONDS) as timeout,
            engine.stream("POST", "/images/create", query, headers) as body,
        ):
            while chunk := await read_some(body):
                timeout.reschedule(asyncio.get_running_loop().time() + STALLED_SECONDS)
                *lines, rest = (rest + chunk).split(b"\n")
                for event in map(json.loads, filter(bytes.strip, lines)):
                    failure = event.get("error") or (event.get("errorDetail") or {}).get("message")
                    if failure:
                        raise EngineError(500, failure)
                    progress.update(event)
                if clock.now() >= due:
                    report(progress)
                    due = clock.now() + PROGRESS_SECONDS
    except TimeoutError:
        raise EngineError(500, f"nothing came for {STALLED_SECONDS / 60:g} minutes") from None
    except ValueError:
        raise EngineError(500, "Docker's answer could not be read") from None

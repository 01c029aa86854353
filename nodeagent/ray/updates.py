"""What a running part is sent when its cluster is edited, and what it answers."""

import hashlib
from dataclasses import dataclass

from nodeagent.codec import Codec
from nodeagent.errors import Reason
from nodeagent.ray.config import PartConfig


@dataclass(frozen=True, slots=True)
class PartUpdate:
    config: PartConfig
    """What it is to run with."""
    candidate: PartConfig | None = None
    """What it is to try."""
    restarts: bool = False
    """It is already known that the candidate would restart it."""

    def digest(self) -> str:
        return hashlib.sha256(PART_UPDATE.encode(self)).hexdigest()


@dataclass(frozen=True, slots=True)
class UpdateProgress:
    update: str
    """Its digest."""
    done: bool = True
    step: str = ""
    failure: Reason | None = None
    output: tuple[str, ...] = ()
    restart: str | None = None
    """Why the trial has shown that the candidate needs one."""


PART_UPDATE: Codec[PartUpdate] = Codec(PartUpdate)
UPDATE_PROGRESS: Codec[UpdateProgress] = Codec(UpdateProgress)

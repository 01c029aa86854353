"""The file in which an agent tells the Ray heads on its host which hosts are lost."""

from dataclasses import dataclass

from nodeagent.codec import Codec
from nodeagent.exec.progress import read_json, write_json
from nodeagent.ray.folder import RayFolder

TRUE_FOR = 3.0
"""The agent writes it again each second."""
_NAME = "lost-hosts.json"


@dataclass(frozen=True, slots=True)
class LossNotice:
    ips: tuple[str, ...]
    at: float


_LOSS_NOTICE: Codec[LossNotice] = Codec(LossNotice)


def post_losses(folder: RayFolder, ips: tuple[str, ...], now: float) -> None:
    write_json(folder.path / _NAME, LossNotice(ips, now))


def posted_losses(folder: RayFolder, now: float) -> set[str]:
    notice = read_json(folder.path / _NAME, _LOSS_NOTICE)
    return set(notice.ips) if notice and 0 <= now - notice.at <= TRUE_FOR else set()

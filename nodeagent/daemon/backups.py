"""A packed ledger: a line that names its format, a SHA-256 of the rest, and one record."""

import hashlib
import re
from dataclasses import dataclass

from nodeagent.cluster.recovery import LedgerCopy
from nodeagent.codec import Codec, Malformed
from nodeagent.errors import Refusal
from nodeagent.levels import LEVEL

FORMAT = 1
MAX_BYTES = 2**30
DAMAGED = "The backup is cut short or damaged; use another one."
_TITLE = re.compile(rb"nodeagent backup ([0-9]{1,4})\n")
_DIGEST_BYTES = 32


@dataclass(frozen=True, slots=True)
class Backup:
    cluster_id: str
    made_at: float
    level: int
    copy: LedgerCopy


_BACKUP: Codec[Backup] = Codec(Backup, large=True)


def pack(cluster_id: str, copy: LedgerCopy, at: float) -> bytes:
    body = _BACKUP.encode(Backup(cluster_id, at, copy.snapshot.state.level, copy))
    return b"nodeagent backup %d\n%b%b" % (FORMAT, hashlib.sha256(body).digest(), body)


def unpack(data: bytes) -> Backup:
    newer = Refusal("newer_format", "The backup comes from a newer nodeagent; upgrade this host.")
    if (title := _TITLE.match(data)) is None:
        raise Refusal("invalid_file", "That file was not made by `nodeagentctl backup`.")
    if int(title[1]) > FORMAT:
        raise newer
    start = title.end() + _DIGEST_BYTES
    if hashlib.sha256(body := data[start:]).digest() != data[title.end() : start]:
        raise Refusal("invalid_file", DAMAGED)
    try:
        backup = _BACKUP.decode(body)
    except Malformed:
        raise newer from None
    if backup.level > LEVEL:
        raise newer
    return backup

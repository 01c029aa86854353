"""Keeping a ledger that a recovery or a reset does away with, so that either can be undone."""

import contextlib
import secrets
from pathlib import Path

import structlog

from nodeagent.cluster.recovery import copy_of
from nodeagent.daemon import backups
from nodeagent.daemon.folder import StateFolder
from nodeagent.errors import Refusal
from nodeagent.files import write_durably
from nodeagent.ledger.records import Stored
from nodeagent.ledger.store import Store

log = structlog.get_logger()


def keep_after_recovery(path: Path, cluster_id: str, stored: Stored) -> None:
    try:
        _write(path, cluster_id, stored)
        log.warning("the cluster was recovered; the old ledger is kept", path=str(path))
    except OSError as error:
        log.error("the cluster was recovered; cannot keep the old ledger", error=str(error))


def keep_before_reset(folder: StateFolder) -> bool:
    """Whether there was a ledger to keep. It may be the only copy of the waiting jobs."""
    if not folder.ledger.exists():
        return False
    try:
        with contextlib.closing(Store(folder.ledger)) as store:
            stored = store.load()
    except Refusal:
        Store.set_aside(folder.ledger)
        return False
    if not (stored.snapshot.index or stored.entries):
        return False
    _write(folder.superseded, _cluster_id(folder), stored)
    return True


def _cluster_id(folder: StateFolder) -> str:
    with contextlib.suppress(Refusal):
        if identity := folder.read_identity():
            return identity.cluster_id
    # With the identity damaged, the newest history still names the cluster.
    histories = sorted(folder.path.glob("history/*.db"), key=lambda path: path.stat().st_mtime)
    return histories[-1].stem if histories else secrets.token_hex(8)


def _write(path: Path, cluster_id: str, stored: Stored) -> None:
    copy = copy_of(stored)
    write_durably(path, backups.pack(cluster_id, copy, copy.snapshot.changed_at))

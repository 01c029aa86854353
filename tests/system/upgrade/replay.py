"""Reads ledgers with the code of whichever release runs this file.

As a program, it takes a function's name and a list of its arguments, and gives the results.
"""

import dataclasses
import importlib.util
import pickle
import sys
from pathlib import Path

import msgpack

from nodeagent.ledger.records import Entry, Snapshot
from nodeagent.ledger.store import Store

if importlib.util.find_spec("nodeagent.features"):
    from nodeagent import features  # noqa: F401
    from nodeagent.state.replica import RECORD, SNAPSHOT, Replica

    freeze = Replica.freeze
else:
    from nodeagent.cluster.replica import IMAGE as SNAPSHOT
    from nodeagent.cluster.replica import RECORD, Replica

    freeze = Replica.image


def load(path):
    store = Store(Path(path))
    try:
        stored = store.load()
    finally:
        store.close()
    rosters = [stored.snapshot.roster, *(entry.roster for entry in stored.entries)]
    return {
        "start": stored.snapshot.index,
        "snapshot": stored.snapshot.state,
        "commands": [entry.command for entry in stored.entries],
        "commit": max(stored.commit, stored.snapshot.index),
        "rosters": [dataclasses.asdict(roster) for roster in rosters if roster],
    }


def state_at(ledger, index):
    """Fails on any command or field that this release cannot read, or would overlook."""
    assert ledger["start"] <= index <= ledger["commit"]
    _assert_understood(SNAPSHOT, ledger["snapshot"])
    replica = Replica(Snapshot(ledger["start"], state=ledger["snapshot"]))
    for position, command in enumerate(ledger["commands"], ledger["start"] + 1):
        _assert_understood(RECORD, command)
        if position <= index:
            replica.apply(Entry(position, 0, command))
    return _plain(SNAPSHOT.encode(freeze(replica)))


def _assert_understood(codec, data):
    if data:
        assert _plain(codec.encode(codec.decode(data))) == _plain(data), _plain(data)


def _plain(data):
    return msgpack.unpackb(data, strict_map_key=False)


if __name__ == "__main__":
    name, calls = pickle.load(sys.stdin.buffer)
    pickle.dump([globals()[name](*arguments) for arguments in calls], sys.stdout.buffer)

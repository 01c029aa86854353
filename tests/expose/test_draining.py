"""How long a stop waits for a copy whose requests never end."""

import asyncio
import sys
from dataclasses import replace

from nodeagent.exec import service_copy
from nodeagent.model.launch import ExposedPort
from tests.agents.rig import free_port
from tests.exec.rig import Rig, job


def test_a_caller_cannot_make_preemption_wait_for_a_second_stop_grace(monkeypatch):
    monkeypatch.setattr(service_copy, "DRAIN_SECONDS", 0.05)
    port, drained = free_port("127.0.0.1"), []
    script = (
        f"import signal, socket; s = socket.create_server(('127.0.0.1', {port})); signal.pause()"
    )
    keys = {"service": True, "stop_grace": 300, "expose": (ExposedPort(1, port),)}
    copy = replace(job(f'exec {sys.executable} -IS -c "{script}"', **keys), preemptible=True)

    async def drain(key):
        drained.append(key)
        await asyncio.Event().wait()

    with Rig() as rig:
        rig.open()
        rig.call(rig.executor.route_copies, None, drain)
        rig.start(copy)
        rig.until(copy.key, lambda report: report.ready)
        rig.stop(copy.key)
        rig.ended(copy.key)
    assert drained == [copy.key]

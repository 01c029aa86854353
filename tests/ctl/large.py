"""The status of more hosts than a test can run, made by the agent's own code."""

import time

import click

from nodeagent.api import shapes
from nodeagent.cluster.assessment import assess
from nodeagent.cluster.overview import HostView, Overview
from nodeagent.daemon.status import Status
from nodeagent.election.lease import Lease
from nodeagent.errors import Reason
from nodeagent.gossip.members import MemberState
from nodeagent.model.hosts import Facts, Host
from nodeagent.model.reports import Gpu, GpuUse, Resources


def large_status(hosts=100, failed=(41, 77), draining=(58,), faulty=(90,)):
    def view(number):
        name, since = f"gpu-{number:03}", time.time() - 300
        fault = Reason("gpu_lost", "a GPU does not answer") if number in faulty else None
        gpus = [
            Gpu(f"GPU-{number}-{n}", "NVIDIA H100", 81920, None if n else fault) for n in range(8)
        ]
        resources = Resources(64, 2**39, tuple(gpus))
        facts = Facts(name, name, f"198.18.0.{number}", 7846, resources=resources)
        host = Host(
            facts, since, since if number in failed else None, since if number in draining else None
        )
        held = [gpu.uuid for gpu in gpus[1 if fault else 0 : number * 5 % 13]]
        use = tuple(GpuUse(uuid, number * 37 % 101, 40000) for uuid in held)
        return HostView(host, len(held), dict.fromkeys(held, "0" * 12), use=use)

    views = tuple(map(view, range(1, hosts + 1)))
    voters = tuple(each.host.id for each in views[:5])
    lease, jobs = Lease(node=voters[0], epoch=1), {"running": sum(each.tasks for each in views)}
    overview = Overview("large", 1, voters[0], voters, lease, time.time(), True, views, jobs)
    states = {
        each.host.id: MemberState.FAILED if each.host.silent else MemberState.ALIVE
        for each in views
    }
    up = {each.host.id for each in views if not each.host.silent}
    return shapes.status(voters[1], Status(overview, states, assess(overview, up)))


def context_with(agent):
    """What `nodeagentctl` hands to a command, with no features."""
    context = click.Context(click.Group(), obj=agent)
    context.meta["feature_rows"] = lambda status: ()
    return context

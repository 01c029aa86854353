"""Getting quorum back after `down`, when some voters are still stopped or were terminated."""

import time

from nodeagent.client.connection import AgentConnection, route
from nodeagent.cloud.records import InstanceState
from nodeagent.ctl.progress import ProgressDisplay
from nodeagent.ctl.recovery import describe_recovery
from nodeagent.ctl.screen import Json
from nodeagent.errors import Refusal
from nodeagent.ray.cli.consent import require_consent
from nodeagent.ray.cli.rollout import LOOK_EVERY, persist
from nodeagent.ray.launcher.cloud.decisions import voters_to_start
from nodeagent.ray.launcher.cloud.instances import BOOTS_WITHIN, CloudInstances
from nodeagent.wording import listed

ELECTS_WITHIN = 10.0
RETURNS_WITHIN = 120.0


def await_quorum(
    cluster: AgentConnection, instances: CloudInstances, display: ProgressDisplay, yes: bool
) -> None:
    mend_at, give_up_at = time.monotonic() + ELECTS_WITHIN, time.monotonic() + RETURNS_WITHIN
    while not (status := persist(lambda: cluster.get(route("status")), display))["quorum"]:
        if time.monotonic() > give_up_at:
            why = (it["message"] for it in status["problems"] if it["code"] == "no_quorum")
            raise Refusal("no_quorum", next(why, "The cluster has no quorum."))
        if time.monotonic() > mend_at:
            if _mend(cluster, status, instances, display, yes):
                give_up_at = time.monotonic() + BOOTS_WITHIN
            mend_at = time.monotonic() + ELECTS_WITHIN
        time.sleep(LOOK_EVERY)


def _mend(
    cluster: AgentConnection,
    status: Json,
    instances: CloudInstances,
    display: ProgressDisplay,
    yes: bool,
) -> bool:
    """Whether it has done something."""
    voters = [node for node in status["nodes"] if node["voter"]]
    # A new instance has the name of a voter, but not its ledger.
    listing = [
        each
        for each in instances.listing()
        if not instances.is_new(each.host) or each.state is InstanceState.STOPPED
    ]
    stopped = voters_to_start([node["name"] for node in voters], listing) if voters else []
    if stopped is None:
        _recover(cluster, instances, display, yes)
        return True
    if stopped := [host for host in stopped if host not in instances.started]:
        display.remark(f"Starting {listed(stopped)} too, whose votes the cluster needs.")
    for host in stopped:
        instances.start(host)
    return bool(stopped)


def _recover(
    cluster: AgentConnection, instances: CloudInstances, display: ProgressDisplay, yes: bool
) -> None:
    plan, listing = cluster.post(route("recover")), instances.listing()
    missing = {host["name"] for host in plan["missing"]}
    what = "\n".join(
        ["The instances of most of the cluster's voters are gone.", *describe_recovery(plan)]
    )
    if yes:
        display.remark(what)
    else:
        require_consent(display, what, "Recover?", otherwise="The cluster still has no quorum.")
    cluster.post(route("recover", confirm=plan["plan"]))
    for host in sorted(missing - {each.host for each in listing}):
        forget = route("nodes", host, "forget")
        persist(lambda: cluster.post(forget), display)  # noqa: B023 - it is called at once

"""What the cluster's own view shows: quorum, the head, silent hosts, failover and versions."""

from collections.abc import Iterator, Mapping

from nodeagent.cluster.assessment import Assessment, assess
from nodeagent.daemon.status import Status
from nodeagent.doctor.findings import Finding, or_else, problem, warning
from nodeagent.model.hosts import GPU_DRAINED, RESTING
from nodeagent.model.reports import PROXY_UNREACHABLE
from nodeagent.wording import count, listed

_REMEDIES = {
    "no_quorum": "Start the missing voters, or mend their disks or the network to them.",
    "voter_stuck": "Read `journalctl -u nodeagent` on that host, and upgrade it if it is older.",
    "disk_stalled": "Look in `dmesg` there for a failing disk or a frozen file system.",
    "no_head": "Start a host that is eligible, or give one a head_priority above 0.",
    "head_silent": "Wait a few seconds, then read `journalctl -u nodeagent` on that host.",
    "name_taken": "Set another `name` in this host's agent.toml, and restart its agent.",
    "name_in_doubt": "Wait until its namesake has answered or fallen silent.",
    "left": "Run `nodeagentctl join TOKEN` here.",
    RESTING: "Find out there why those tasks fail; `nodeagentctl explain JOB` has their last "
    "lines. It is tried again by itself, or at once after `nodeagentctl node resume NODE`.",
}


def check_cluster(status: Status, down: Mapping[str, str]) -> Iterator[Finding]:
    """`down` has each host that nobody reaches, with what became of the attempt."""
    overview = status.overview
    hosts = [view.host for view in overview.hosts if not view.host.left]
    head = overview.host(overview.lease.node)
    ending = f"; {head.name} is head." if head else "."
    healthy = f"{count(len(hosts), 'host')} up, with quorum{ending}"
    yield from or_else("cluster", _problems(status, down), healthy)

    # Gossip may not have missed a host yet.
    up = {host.id for host in hosts if host.name not in down}
    assessment = assess(overview, up, status.retiring)
    standbys = [name for name in assessment.standbys if name in status.assessment.standbys]
    bearable = (
        f"It can bear the loss of {assessment.bearable_failures} of its "
        f"{count(len(overview.voters), 'voter')}, and {listed(standbys, 3) or 'no host'} can take "
        "over as head."
    )
    yield from or_else("failover", _failover(assessment), bearable if overview.leader else None)

    versions: dict[str, list[str]] = {}
    for host in hosts:
        if host.facts.version:
            versions.setdefault(host.facts.version, []).append(host.name)
    same = f"Every host runs nodeagent {listed(versions)}." if versions else None
    yield from or_else("versions", _versions(versions), same)


def _problems(status: Status, down: Mapping[str, str]) -> Iterator[Finding]:
    for each in status.assessment.problems:
        if each.code in _REMEDIES:
            nodes = [each.node] if each.node else []
            yield problem("cluster", each.code, each.message, _REMEDIES[each.code], nodes)
        elif each.code == GPU_DRAINED:
            remedy = "Once it is mended, run `nodeagentctl gpu resume HOST:GPU`."
            yield warning("cluster", each.code, each.message, remedy, filter(None, [each.node]))
    for each in status.assessment.warnings:
        if each.code == PROXY_UNREACHABLE:
            remedy = "Open that port between all hosts."
            yield problem("cluster", each.code, each.message, remedy, filter(None, [each.node]))
    if down:
        yield problem(
            "cluster",
            "node_silent",
            f"There is no answer from {listed(down)}. {next(iter(down.values()))}",
            "Check the power, `systemctl status nodeagent` and the firewall there. For a host "
            "that is gone for good, run `nodeagentctl node forget NODE`.",
            down,
        )


def _failover(assessment: Assessment) -> Iterator[Finding]:
    for each in assessment.warnings:
        if each.code == "no_failover":
            if assessment.bearable_failures:
                remedy = "Set head_priority in a second host's agent.toml, and restart its agent."
            else:
                remedy = (
                    "Join more hosts, bring back the missing, or mend the voters that `status` "
                    "names: three bear one loss, seven two."
                )
            yield warning("failover", each.code, each.message, remedy)


def _versions(versions: Mapping[str, list[str]]) -> Iterator[Finding]:
    if len(versions) > 1:
        rarest_first = sorted(versions.items(), key=lambda item: len(item[1]))
        each = "; ".join(f"{version} on {listed(names, 3)}" for version, names in rarest_first)
        yield warning(
            "versions",
            "versions_differ",
            f"The agents differ: {each}. A new feature waits until every voter has it.",
            "Upgrade the older ones, one at a time. That stops no job.",
            [name for _, names in rarest_first[:-1] for name in names],
        )

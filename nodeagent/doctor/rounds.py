"""One run of `doctor`: every host measures itself and its paths, and this one judges."""

import asyncio
from dataclasses import asdict

from nodeagent.api.shapes import JsonObject
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.services import Services
from nodeagent.doctor.cluster_checks import check_cluster
from nodeagent.doctor.findings import Finding, Level, warning
from nodeagent.doctor.host import examine_host
from nodeagent.doctor.host_checks import check_hosts
from nodeagent.doctor.network_checks import Trip, check_network
from nodeagent.doctor.records import Checkup
from nodeagent.doctor.survey import choose_paths, known_up, survey
from nodeagent.exec.executor import Executor
from nodeagent.gossip.members import MemberState
from nodeagent.net.address import Address
from nodeagent.net.handshake import NOT_OFFERED
from nodeagent.wording import listed


async def diagnose(enrolment: Enrolment, executor: Executor, all_paths: bool) -> JsonObject:
    """Problems first. A host that is in no cluster is examined alone."""
    if enrolment.joined:
        findings = await _diagnose_cluster(enrolment.services(), all_paths)
    else:
        checkup = await examine_host(enrolment.settings, executor)
        message = f"{checkup.name} is in no cluster, so only it was examined."
        remedy = enrolment.token_file_fault or "Run `nodeagentctl init` or `nodeagentctl join`."
        findings = [warning("cluster", "no_cluster", message, remedy, [checkup.name])]
        findings += check_hosts([checkup])
    findings.sort(key=lambda finding: list(Level).index(finding.level))
    ok = all(finding.level is not Level.PROBLEM for finding in findings)
    return {"ok": ok, "findings": [asdict(finding) for finding in findings]}


async def _diagnose_cluster(services: Services, all_paths: bool) -> list[Finding]:
    cluster, status = services.cluster, await services.status.read()
    hosts = {view.host.id: view.host.facts for view in status.overview.hosts if not view.host.left}
    hosts.setdefault(cluster.node_id, cluster.facts)
    addresses = {
        node: cluster.peers.address_of(node) or Address(facts.ip, facts.port)
        for node, facts in hosts.items()
    }
    # Only this host tries those that gossip has given up.
    peers = {n: a for n, a in addresses.items() if status.states.get(n) is not MemberState.FAILED}
    peers[cluster.node_id] = addresses[cluster.node_id]
    chosen = choose_paths(cluster.node_id, hosts, peers, all_paths)

    answers = await survey(cluster.calls, chosen)
    checkups = {n: a for n, a in answers.items() if isinstance(a, Checkup)}
    missing = {n: a for n, a in answers.items() if isinstance(a, str)}

    def judge() -> list[Finding]:
        paths = [(node, path) for node, checkup in checkups.items() for path in checkup.paths]
        up = known_up(answers)
        # A release from before `doctor` echoes nothing, but is there.
        older = {node for node, why in missing.items() if NOT_OFFERED in why}
        down = {hosts[n].name: why for n, why in missing.items() if n not in up | older}
        trips = [
            Trip(hosts[node].name, hosts[path.peer].name, path)
            for node, path in paths
            if path.peer in up
        ]
        findings = list(check_cluster(status, down))
        if skipped := {
            hosts[n].name: why for n, why in missing.items() if hosts[n].name not in down
        }:
            message = f"{listed(skipped)} could not be examined. {next(iter(skipped.values()))}"
            remedy = "Run `nodeagentctl doctor` there."
            findings.append(warning("cluster", "not_examined", message, remedy, skipped))
        if any(each != peers for each in chosen.values()):
            message = (
                f"Each host tried {cluster.facts.name} and four others; `nodeagentctl doctor "
                "--all-paths` tries every pair."
            )
            findings.append(Finding("cluster", Level.OK, "some_paths", message))
        findings += check_network(trips, {hosts[n].name: a for n, a in addresses.items()})
        return [*findings, *check_hosts(list(checkups.values()))] if checkups else findings

    # All the paths of 100 hosts make 9,900 trips.
    return await asyncio.to_thread(judge)

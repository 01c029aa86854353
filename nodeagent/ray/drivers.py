"""The job that runs a Ray driver, on a host whose fate is not the head's."""

from dataclasses import replace

from nodeagent.errors import Refusal
from nodeagent.model.spec import JobSpec
from nodeagent.ray.attachment import ATTACH
from nodeagent.ray.config import COMMAND, VARIABLE, Part, PartConfig, RayCluster
from nodeagent.ray.report import RayReport
from nodeagent.wording import listed


def driver_spec(
    command: JobSpec, cluster: RayCluster, report: RayReport
) -> tuple[JobSpec, list[str]]:
    """Also returns warnings."""
    what = "shell" if command.launch.command == ATTACH else "driver"
    heads = {each.host for each in report.of(Part.HEAD)}
    standbys = {each.host for each in report.of(Part.STANDBY)}
    workers = [each for each in report.of(Part.WORKER) if each.ready or not each.failed]
    ready = {each.host for each in workers if each.ready}
    without_gpus = {each.host for each in workers if each.queued} | set(report.idle)
    # One that is only starting is worth the wait, to be away from the head. The wait for GPUs may
    # have no end.
    spot = {host for each in report.node_types if each.terms.spot for host in each.hosts}
    merits = {
        host: (
            host in without_gpus,
            host in heads,
            host in spot,
            host not in ready,
            host in standbys,
        )
        for host in (*(each.host for each in workers), *report.idle)
        if command.node in (None, host)
    }
    if not merits:
        raise _no_worker(what, command.node, report)
    best = min(merits.values())
    hosts = tuple(host for host, merit in merits.items() if merit == best)
    warnings = []
    if heads.intersection(hosts):
        warning = f"the {what} runs on the head's host, {listed(hosts)}, and is lost with it"
        if other := min(set(merits) - heads, default=None):
            warning += f"; with --node {other} it would wait for the worker there to get GPUs"
        warnings.append(warning)
    if without_gpus.intersection(hosts):
        warnings.append(f"the {what} waits until Ray's worker on its host has got GPUs")
    # The owner may read the job's environment, and has no need of Redis.
    config = PartConfig(Part.DRIVER, replace(cluster, redis_password=""))
    passed = {f"{VARIABLE}_ENV_{name}": value for name, value in command.launch.env.items()}
    launch = replace(
        command.launch,
        command=(*COMMAND, Part.DRIVER, *command.launch.command),
        env={VARIABLE: config.packed(), **passed},
        stop_gently=True,
    )
    return replace(command, launch=launch, node=None, hosts=hosts), warnings


def _no_worker(what: str, node: str | None, report: RayReport) -> Refusal:
    hosts = [each.host for each in report.of(Part.WORKER)] + [*report.idle, *report.switched_off]
    if node is not None and node not in hosts:
        others = f", only on {listed(hosts)}" if hosts else ""
        return Refusal("no_ray_worker", f"{report.name} has no Ray worker on {node}{others}.")
    where = f" on {node}" if node else ""
    remedy = f"`nodeagentctl ray status --cluster {report.name}` says why"
    return Refusal("no_ray_worker", f"No Ray worker is up{where} to run a {what}; {remedy}.")

"""The job that runs a Ray driver, on a host whose fate is not the head's."""

from dataclasses import replace

from nodeagent.errors import Refusal
from nodeagent.model.spec import JobSpec
from nodeagent.ray.config import COMMAND, VARIABLE, Part, PartConfig, RayCluster
from nodeagent.ray.report import RayReport
from nodeagent.wording import listed


def driver_spec(
    command: JobSpec, cluster: RayCluster, report: RayReport
) -> tuple[JobSpec, list[str]]:
    """Also returns warnings."""
    heads = {each.host for each in report.of(Part.HEAD)}
    standbys = {each.host for each in report.of(Part.STANDBY)}
    workers = [each for each in report.of(Part.WORKER) if each.ready or not each.failed]
    if command.node is not None:
        workers = [each for each in workers if each.host == command.node]
    if not workers:
        where = f" on {command.node}" if command.node else ""
        remedy = "`nodeagentctl ray status` says why"
        raise Refusal("no_ray_worker", f"No Ray worker is up{where} to run a driver; {remedy}.")
    merits = {w.host: (w.host in heads, not w.ready, w.host in standbys) for w in workers}
    hosts = tuple(host for host, merit in merits.items() if merit == min(merits.values()))
    warnings = []
    if heads.intersection(hosts):
        warnings.append(f"the driver runs on the head's host, {listed(hosts)}, and is lost with it")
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

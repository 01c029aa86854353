"""What `down` would end or delete that a user may want, in words. No line means nothing to lose."""

from collections.abc import Collection, Sequence

from nodeagent.cloud.records import Instance, InstanceState
from nodeagent.ctl.screen import Json
from nodeagent.ray.config import COMMAND, Part
from nodeagent.ray.launcher.cloud.wording import named
from nodeagent.sizes import rounded
from nodeagent.wording import count, listed

_MOST_NAMED = 10


def of_jobs(jobs: Sequence[Json], keeps_ledger: bool, deletes_disks: bool) -> list[str]:
    """Ray's own parts are what `down` is for. A driver is a user's job."""
    own = [job for job in jobs if job["ended_at"] is None and not _is_part_of_ray(job)]
    running = [job for job in own if job["state"] != "pending"]
    waiting = [job for job in own if job["state"] == "pending"]
    lines = []
    if running:
        fate = ", with any output on a disk that is deleted" if deletes_disks else ""
        lines += [f"This ends {count(len(running), 'running job')}{fate}:", *_rows(running)]
    if waiting and not keeps_ledger:
        lines += [f"This drops {count(len(waiting), 'waiting job')}:", *_rows(waiting)]
    return lines


def of_results(held: Json, doomed: Collection[str], problems: Sequence[str]) -> list[str]:
    """`held` is of GET /v1/results/hosts, and `doomed` are the hosts whose disks are deleted."""
    lines = []
    if hosts := [host for host in held["hosts"] if host["name"] in doomed]:
        lines += [*problems, "This deletes jobs' results and logs:"]
    for host in hosts:
        what = [f"{rounded(it['size'])} of {it['owner']}'s" for it in host["owners"]]
        what += [count(len(host["containers"]), "kept container")] if host["containers"] else []
        what += [f"files of job {it['job']} that could not be saved" for it in host["unsaved"]]
        jobs = f", from {listed(host['jobs'], _MOST_NAMED)}" if host["jobs"] else ""
        lines.append(f"  {host['name']}: {listed(what)}{jobs}")
    if hosts:
        lines.append("`nodeagentctl cp JOB: FOLDER` copies a job's results to this machine.")
    if silent := [host for host in held["silent"] if host in doomed]:
        lines.append(f"This deletes whatever results are on {listed(silent)}, out of reach now.")
    return lines


def of_stopped(deleted: Sequence[Instance]) -> list[str]:
    """One that is stopping may be on its way to being terminated already."""
    stopped = [it for it in deleted if not (it.is_on or (it.spot and _is_stopping(it)))]
    if not stopped:
        return []
    return [f"This deletes the disks of stopped instances, with any results: {named(stopped)}."]


def unknown(deletes_disks: bool) -> str:
    lost = ", and results deleted" if deletes_disks else ""
    return f"The cluster cannot be asked what it runs, so jobs may be ended{lost}."


def _is_stopping(instance: Instance) -> bool:
    return instance.state is InstanceState.STOPPING


def _is_part_of_ray(job: Json) -> bool:
    return job["service"] and tuple(job["command"][: len(COMMAND)]) == COMMAND


def _title(job: Json) -> str:
    command = " ".join(job["command"]).removeprefix(" ".join([*COMMAND, Part.DRIVER, ""]))
    return str(job["name"] or command[:60])


def _rows(jobs: Sequence[Json]) -> list[str]:
    rows = [f"  {job['id']}  {job['owner']}  {_title(job)}" for job in jobs[:_MOST_NAMED]]
    return rows + ([f"  and {len(jobs) - len(rows)} more"] if len(jobs) > len(rows) else [])

"""`check` and `apply`."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nodeagent.client.connection import AgentConnection, route
from nodeagent.ctl.screen import json_option, remark, say, show_json
from nodeagent.ctl.submit import submit
from nodeagent.errors import Refusal

if TYPE_CHECKING:
    from nodeagent.document.tree import Document

_file = click.argument("file", type=click.Path(readable=False, path_type=Path))


@dataclass(frozen=True, slots=True)
class _Report:
    lines: list[str]
    warnings: list[str]
    fields: dict[str, object]


@click.command()
@_file
@json_option
def check(file: Path, as_json: bool) -> None:
    """Validate a job file, a pool file or a Ray cluster.yaml, and show what it would do."""
    from nodeagent.document.reader import read_document, read_source
    from nodeagent.pools.file import is_pool
    from nodeagent.ray.file.kind import is_cluster_text

    blanks: dict[str, object] = {}
    try:
        text = read_source(file)
        if is_cluster_text(text):
            blanks = {"head": None, "workers": [], "image": None}
            report = _check_cluster(file, text)
        else:
            parsed = read_document(file, text)
            report = _check_pool(file, parsed) if is_pool(parsed) else _check_job(file, parsed)
    except Refusal as refusal:
        if as_json:
            errors = refusal.message.split("\n")
            show_json({"ok": False, "errors": errors, "warnings": []} | blanks)
        else:
            remark(refusal.message)
        sys.exit(2)
    if as_json:
        return show_json({"ok": True, "errors": [], "warnings": report.warnings} | report.fields)
    for warning in report.warnings:
        remark(f"Warning: {warning}")
    for line in report.lines:
        say(line)


def _check_pool(file: Path, parsed: "Document") -> _Report:
    from nodeagent.pools.file import describe, pool_file_from, public_keys

    pool = pool_file_from(parsed, file)
    return _Report(describe(pool.spec), pool.warnings, {"pool": public_keys(pool.spec)})


def _check_job(file: Path, parsed: "Document") -> _Report:
    from nodeagent.jobfile.archive import pack
    from nodeagent.jobfile.describe import describe, public_keys
    from nodeagent.jobfile.reader import job_file_from

    job = job_file_from(parsed, file)
    lines, warnings = describe(job.spec), list(job.warnings)
    if job.upload is not None:
        with open(os.devnull, "wb") as nowhere:
            packed = pack(job.upload, nowhere)
        lines.append(f"Upload: {job.upload}, {packed}")
        warnings += packed.warnings
    return _Report(lines, warnings, {"job": public_keys(job.spec)})


def _check_cluster(file: Path, text: str) -> _Report:
    from nodeagent.ray.file.describe import describe, summary
    from nodeagent.ray.file.mounts import rehearse
    from nodeagent.ray.file.reader import read_cluster_file

    cluster = read_cluster_file(file, text)
    packed, warnings = rehearse(cluster)
    lines = describe(cluster.plan)
    if cluster.plan.mounts:
        lines += ["", f"Upload: {packed}"]
    return _Report(lines, cluster.warnings + warnings, summary(cluster.plan))


@click.command()
@_file
@json_option
@click.pass_obj
def apply(client: AgentConnection, file: Path, as_json: bool) -> None:
    """Create or update a job, a service, a pool or a Ray cluster from its file."""
    from nodeagent.document.reader import read_document
    from nodeagent.jobfile.reader import job_file_from
    from nodeagent.pools.file import is_pool
    from nodeagent.ray.file.kind import is_cluster_file

    if is_cluster_file(file):
        from nodeagent.ray.cli.commands import apply_cluster_file

        return apply_cluster_file(client, file, as_json)
    if is_pool(document := read_document(file)):
        return _apply_pool(client, file, document, as_json)
    parsed = job_file_from(document, file)
    for warning in parsed.warnings:
        remark(f"Warning: {warning}")
    job = submit(client, "apply" if parsed.spec.name else "jobs", parsed.document, parsed.upload)
    if as_json:
        return show_json(job)
    title = " ".join(filter(None, ["Service" if job["service"] else "Job", job["name"]]))
    say(f"{title} ({job['id']}) {job['action']}.")


def _apply_pool(client: AgentConnection, file: Path, parsed: "Document", as_json: bool) -> None:
    from nodeagent.pools.file import pool_file_from

    pool = pool_file_from(parsed, file)
    for warning in pool.warnings:
        remark(f"Warning: {warning}")
    answer = client.post(route("pools"), pool.document)
    show_json(answer) if as_json else say(f"Pool {answer['name']} {answer['action']}.")


COMMANDS = (check, apply)

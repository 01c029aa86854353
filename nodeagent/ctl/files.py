"""`check` and `apply`."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import click
from click.decorators import pass_meta_key

from nodeagent.client.connection import AgentConnection
from nodeagent.client.remote_account import remote_account
from nodeagent.ctl.exposed import exposed_ports, port_faults
from nodeagent.ctl.screen import json_option, remark, say, show_json
from nodeagent.ctl.submit import submit
from nodeagent.document.reader import read_document, read_source
from nodeagent.document.tree import Document
from nodeagent.errors import Refusal
from nodeagent.jobfile.archive import pack
from nodeagent.jobfile.describe import describe, public_keys
from nodeagent.jobfile.reader import JobFile, job_file_from

_file = click.argument("file", type=click.Path(readable=False, path_type=Path))


class GivenFile:
    """It is read once, since it may be a pipe."""

    def __init__(self, path: Path) -> None:
        self.path, self.text = path, read_source(path)

    @functools.cached_property
    def document(self) -> Document:
        return read_document(self.path, self.text)


@dataclass(frozen=True, slots=True)
class CheckReport:
    lines: list[str]
    warnings: list[str]
    fields: dict[str, object]
    """What `--json` shows in place of the lines."""


@dataclass(frozen=True, slots=True)
class FileKind:
    matches: Callable[[GivenFile], bool]
    check: Callable[[GivenFile], CheckReport]
    apply: Callable[[AgentConnection, GivenFile, bool, bool], None]
    """Its last arguments are `--json` and `--yes`."""
    blank_fields: Mapping[str, object] = field(default_factory=dict)
    """What `check --json` still shows of a file that it refuses."""


@pass_meta_key("file_kinds")
def _kind_of(feature_kinds: Callable[[], list[FileKind]], file: GivenFile) -> FileKind:
    return next(kind for kind in (*feature_kinds(), _JOB_FILES) if kind.matches(file))


@click.command()
@_file
@json_option
def check(file: Path, as_json: bool) -> None:
    """Validate a job file, a pool file or a Ray cluster.yaml, and show what it would do."""
    kind = _JOB_FILES
    try:
        kind = _kind_of(given := GivenFile(file))
        report = kind.check(given)
    except Refusal as refusal:
        if as_json:
            errors = refusal.message.split("\n")
            show_json({"ok": False, "errors": errors, "warnings": [], **kind.blank_fields})
        else:
            remark(refusal.message)
        sys.exit(2)
    if as_json:
        return show_json({"ok": True, "errors": [], "warnings": report.warnings} | report.fields)
    for warning in report.warnings:
        remark(f"Warning: {warning}")
    for line in report.lines:
        say(line)


@click.command()
@_file
@click.option("-y", "--yes", is_flag=True, help="Do not ask before a change ends running work.")
@json_option
@click.pass_obj
def apply(client: AgentConnection, file: Path, yes: bool, as_json: bool) -> None:
    """Create or update a job, a service, a pool or a Ray cluster from its file."""
    given = GivenFile(file)
    _kind_of(given).apply(client, given, as_json, yes)


def _job_in(client: AgentConnection, file: GivenFile) -> JobFile:
    return job_file_from(file.document, file.path, account=remote_account(client, remark))


@click.pass_obj
def _check_job(client: AgentConnection, file: GivenFile) -> CheckReport:
    job = _job_in(client, file)
    lines, warnings = describe(job.spec), list(job.warnings)
    if job.upload is not None:
        with open(os.devnull, "wb") as nowhere:
            packed = pack(job.upload, nowhere)
        lines.append(f"Upload: {job.upload}, {packed}")
        warnings += packed.warnings
    return CheckReport(lines, warnings, {"job": public_keys(job.spec)})


def _apply_job(client: AgentConnection, file: GivenFile, as_json: bool, yes: bool) -> None:
    parsed = _job_in(client, file)
    for warning in parsed.warnings:
        remark(f"Warning: {warning}")
    job = submit(client, "apply" if parsed.spec.name else "jobs", parsed.document, parsed.upload)
    if as_json:
        return show_json(job.raw)
    title = " ".join(filter(None, ["Service" if job.service else "Job", job.name]))
    say(f"{title} ({job.id}) {job.raw['action']}.")
    for line in exposed_ports(job) + port_faults(job):
        say(line)


_JOB_FILES = FileKind(lambda file: True, _check_job, _apply_job)

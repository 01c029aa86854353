"""From the keys of a job file, the flags of `run` or the body of POST /v1/jobs to a job spec."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from nodeagent.codec import Codec
from nodeagent.jobfile import inherit, session
from nodeagent.jobfile.conflicts import conflicts
from nodeagent.jobfile.options import OPTIONS
from nodeagent.jobfile.problems import InvalidJob, KeyProblem
from nodeagent.jobfile.schema import Schema
from nodeagent.model.launch import HealthCheck, Launch
from nodeagent.model.spec import JobSpec, Placement
from nodeagent.values import BadValue

MAX_SPEC_BYTES = 256 * 1024

_SPEC = Codec[JobSpec](JobSpec)

KEYS = {key: option.read for key, option in OPTIONS.items()}
ALIASES = {option.flag: key for key, option in OPTIONS.items() if option.flag}

# What other tools call the same thing, where likeness of spelling would point elsewhere.
_SYNONYMS = {
    **dict.fromkeys(("args", "cmd", "run", "script"), "command"),
    **dict.fromkeys(("environment", "envs"), "env"),
    **dict.fromkeys(("cwd", "working_dir"), "workdir"),
    **dict.fromkeys(("mem", "ram"), "memory"),
    **dict.fromkeys(("host", "hostname"), "node"),
    **dict.fromkeys(("dependency", "dependencies", "depends_on", "needs"), "after"),
    "accelerators": "gpus",
    "healthcheck": "health_cmd",
    "mounts": "volumes",
    "restart": "service",
}


def _misplaced(typed: str) -> str | None:
    is_variable = re.fullmatch("[A-Z][A-Z0-9_]*", typed) and typed.lower() not in KEYS
    return "if it is a variable, indent it under env" if is_variable else None


_SCHEMA = Schema(KEYS, ALIASES, _SYNONYMS, _misplaced)


def submitted_spec(body: Mapping[str, object]) -> JobSpec:
    """`to_spec` for the API, where a process may come with what it inherits, and a session."""
    if isinstance(body, Mapping) and session.KEY in body:
        return _with_session(body)
    if not isinstance(body, Mapping) or inherit.KEY not in body:
        return to_spec(body)
    spec = to_spec({key: value for key, value in body.items() if key != inherit.KEY})
    try:
        if spec.launch.image:
            raise BadValue("applies only to a process")
        launch = dataclasses.replace(spec.launch, inherited=inherit.read(body[inherit.KEY]))
    except BadValue as error:
        raise InvalidJob([KeyProblem(inherit.KEY, error.message)]) from None
    return _within_limit(dataclasses.replace(spec, launch=launch))


def _with_session(body: Mapping[str, object]) -> JobSpec:
    if problems := list(session.clashes(body)):
        raise InvalidJob(problems)
    spec = submitted_spec({key: value for key, value in body.items() if key != session.KEY})
    try:
        launch = dataclasses.replace(spec.launch, session=session.read(body[session.KEY]))
    except BadValue as error:
        raise InvalidJob([KeyProblem(session.KEY, error.message)]) from None
    return dataclasses.replace(spec, launch=launch)


def to_spec(document: Mapping[str, object]) -> JobSpec:
    """Raises InvalidJob, with every problem that the document has."""
    if not isinstance(document, Mapping):
        raise InvalidJob([KeyProblem("", 'a job is a map of keys, such as {"command": ["true"]}')])
    found = _SCHEMA.validate(document)
    job, unreadable, problems = found.values, found.unreadable, found.problems
    problems += _settle_kind(job, unreadable)
    if document.get("array") in ([], ()):
        problems.append(KeyProblem("array", "lists no index, so there is nothing to run"))
    problems += [
        KeyProblem(found.typed_as.get(key, key), cause)
        for key, cause in conflicts(job, unreadable)
        if key not in unreadable
    ]
    if problems:
        raise InvalidJob(problems)
    return _within_limit(_assemble(job))


def _settle_kind(job: dict[str, Any], unreadable: set[str]) -> list[KeyProblem]:
    if "kind" in unreadable:
        unreadable.add("service")
    if job.pop("kind", None) == "service":
        if job.get("service") is False:
            return [KeyProblem("service", "is false, but kind is service")]
        job["service"] = True
    return []


def _assemble(job: dict[str, Any]) -> JobSpec:
    records: dict[type | None, dict[str, Any]] = {JobSpec: {}, Launch: {}, HealthCheck: {}}
    for key, value in job.items():
        option = OPTIONS[key]
        records[option.record] |= option.store(value) if option.store else {option.field: value}
    fields, launch, health = records.values()
    if fields.get("nodes", 1) == 1:
        fields.pop("same", None)
        # A gang of one gets torchrun's variables too, unless the job has another shape.
        several = job.get("array", 1) != 1 or fields.get("replicas", 1) > 1
        if several or fields.get("placement", Placement.ANY) is not Placement.ANY:
            fields.pop("nodes", None)
    return JobSpec(Launch(**launch, health=HealthCheck(**health) if health else None), **fields)


def _within_limit(spec: JobSpec) -> JobSpec:
    size = len(_SPEC.encode(spec))
    if size > MAX_SPEC_BYTES:
        excess = f"the job takes {-(-size // 1024)} KiB, and the limit is {MAX_SPEC_BYTES // 1024}"
        advice = "put large data in an upload or a volume"
        if spec.launch.inherited:
            advice += ", or leave your shell's variables out with --no-inherit"
        raise InvalidJob([KeyProblem("", f"{excess} KiB; {advice}")])
    return spec

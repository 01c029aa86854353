"""The keys of a pool file, which are also the body of POST /v1/pools."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from nodeagent import values
from nodeagent.document.tree import Document
from nodeagent.jobfile import pairs
from nodeagent.jobfile.command import command
from nodeagent.jobfile.hosts import host_list
from nodeagent.jobfile.keys import KEYS as JOB_KEYS
from nodeagent.jobfile.problems import InvalidJob, KeyProblem, located
from nodeagent.jobfile.schema import Schema
from nodeagent.pools.records import MAX_HOSTS, PoolSpec, Shape
from nodeagent.textfile import InvalidFile, shown
from nodeagent.values import BadValue, format_duration, format_size
from nodeagent.wording import count, listed

MAX_COMMAND_BYTES = 32 * 1024
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"
_SHELLS = ("sh", "bash", "dash", "zsh")
_Keys = Mapping[str, Callable[[object], object]]


def _hosts(value: object) -> tuple[str, ...]:
    if re.search(r"\[\d|\{\d|\*|\.\.", str(value).replace("['", "")):
        raise BadValue("has a range or a pattern, which is not expanded; list each name")
    entries = values.as_list(value)
    typed = Counter(word for each in entries for word in re.findall(r"[^\s,]+", values.text(each)))
    if not typed:
        raise BadValue(f"is empty; {_NEEDED['hosts']}")
    names = host_list(value)
    for name in names:
        if name.startswith("-"):
            raise BadValue(f"{shown(name)} is not a node's name")
        if typed[name] > 1:
            raise BadValue(f"has {name} twice")
        if ":" in name or re.fullmatch(r"\d+(\.\d+){3}", name):
            raise BadValue(f"{name} is an address; give each host's node name, as status shows it")
    if len(names) > MAX_HOSTS:
        raise BadValue(f"has more than {MAX_HOSTS} names")
    return names


def _command(value: object) -> tuple[str, ...]:
    words = command(value)
    if len("".join(words).encode()) > MAX_COMMAND_BYTES:
        raise BadValue(f"is over {MAX_COMMAND_BYTES >> 10} KiB; put it in a script")
    return words


_SHAPE: _Keys = {key: JOB_KEYS[key] for key in ("cpus", "memory", "gpu_model", "gpu_memory")} | {
    "gpus": partial(values.integer, least=0, most=1024),
    "labels": pairs.labels,
}
_KEYS: _Keys = {
    "kind": values.matching("(?i)pool", "pool"),
    "name": values.matching(_NAME, "up to 64 letters, digits and . _ -"),
    "hosts": _hosts,
    "shape": lambda value: value,
    **dict.fromkeys(("min", "max"), partial(values.integer, least=0, most=MAX_HOSTS)),
    **dict.fromkeys(("start", "stop"), _command),
    "idle_timeout": values.duration,
    "keeps_disk": values.switch,
    **dict.fromkeys(
        ("start_timeout", "stop_timeout", "lost_after"), partial(values.duration, least=1.0)
    ),
}
_NEEDED = {
    "name": "it tells this pool from others",
    "hosts": "list the node name of each host",
    "start": "give the command that switches $NODEAGENT_HOST on",
    "stop": "give the command that switches $NODEAGENT_HOST off",
}
_POOL_SCHEMA = Schema(
    _KEYS,
    synonyms={"min_workers": "min", "max_workers": "max", "nodes": "hosts"},
    misplaced=dict.fromkeys(_SHAPE, "indent it under shape").get,
)
_SHAPE_SCHEMA = Schema(_SHAPE, misplaced=dict.fromkeys(_KEYS, "it belongs outside shape").get)


def _shape(value: object, problems: list[KeyProblem]) -> Shape:
    if not isinstance(value, Mapping):
        problems.append(KeyProblem("shape", "must be a map, such as {cpus: 64, gpus: 8}"))
        return Shape()
    found = _SHAPE_SCHEMA.validate(value)
    problems += [KeyProblem("shape", str(each), each.key) for each in found.problems]
    shape = Shape(**found.values)
    if (shape.gpu_model or shape.gpu_memory) and not shape.gpus and "gpus" not in found.unreadable:
        problems.append(KeyProblem("shape", "describes GPUs, so it needs their number in gpus"))
    return shape


def to_pool(document: Mapping[str, object]) -> PoolSpec:
    """Raises InvalidJob, with every problem that the document has."""
    found = _POOL_SCHEMA.validate(document)
    pool, problems = found.values, found.problems
    for key, why in _NEEDED.items():
        if key not in pool and key not in found.unreadable:
            problems.append(KeyProblem(key, f"is missing; {why}"))
    shape = _shape(pool.pop("shape", {}), problems)
    names, least, most = len(pool.get("hosts", ())), pool.pop("min", 0), pool.pop("max", None)
    for key, number in (("min", least), ("max", most)):
        if names and (number or 0) > names:
            problems.append(KeyProblem(key, f"is {number}, but hosts has {count(names, 'name')}"))
    if most is not None and most < least <= names:
        problems.append(KeyProblem("min", f"is {least}, which is above max ({most})"))
    if problems:
        raise InvalidJob(problems, "invalid_file")
    pool.pop("kind", None)
    return PoolSpec(**pool, least=least, most=names if most is None else most, shape=shape)


@dataclass(frozen=True, slots=True)
class PoolFile:
    document: dict[str, object] = field(repr=False)
    spec: PoolSpec
    warnings: list[str]


def is_pool(parsed: Document) -> bool:
    """Also where `kind` was forgotten, since as a job it would get a complaint for each key."""
    keys = parsed.value if isinstance(parsed.value, dict) else {}
    kind = str(keys.get("kind")).strip().lower()
    return kind not in ("job", "service") and (
        kind == "pool" or ({"start", "stop"} <= keys.keys() and "command" not in keys)
    )


def pool_file_from(parsed: Document, path: Path) -> PoolFile:
    """Raises InvalidFile."""
    assert isinstance(parsed.value, dict)
    try:
        spec = to_pool(parsed.value)
    except InvalidJob as error:
        raise InvalidFile(located(error.problems, parsed, path)) from None
    return PoolFile(dict(parsed.value), spec, located(_cautions(parsed.value, spec), parsed, path))


def _cautions(document: Mapping[str, object], spec: PoolSpec) -> Iterator[KeyProblem]:
    if spec.shape == Shape():
        yield KeyProblem("shape", "is missing, so no host is started for GPU work until it is seen")
    if dotted := [name for name in spec.hosts if re.search(r"\.[A-Za-z]", name)]:
        short = dotted[0].partition(".")[0]
        yield KeyProblem("hosts", f"{dotted[0]} joins as {short}, unless its agent.toml sets name")
    for key, words in (("start", spec.start), ("stop", spec.stop)):
        text = " ".join(words)
        used = set(re.findall(r"\$\{?(NODEAGENT_\w+)", text))
        if "NODEAGENT_HOST" in used and not any(Path(word).name in _SHELLS for word in words):
            yield KeyProblem(key, "does not expand $NODEAGENT_HOST in a list or in single quotes")
        for name in sorted(used - {"NODEAGENT_HOST", "NODEAGENT_POOL"}):
            if f"{name}=" not in text:
                yield KeyProblem(key, f"has ${name}, which is not set; the host is $NODEAGENT_HOST")
        if "/" in words[0] and not words[0].startswith("/"):
            yield KeyProblem(key, "runs in / on the head, so give the program's full path")
    for key in ("idle_timeout", "start_timeout", "stop_timeout"):
        if re.fullmatch(r"[1-9][0-9]?", str(document.get(key))):
            yield KeyProblem(key, "has no unit, so it is in seconds")


def describe(spec: PoolSpec) -> list[str]:
    """It leaves out the commands, which may hold a password."""
    shape = spec.shape
    gpus = count(shape.gpus, f"{shape.gpu_model} GPU" if shape.gpu_model else "GPU")
    has = [count(shape.cpus, "CPU")] if shape.cpus else []
    if shape.memory:
        has.append(f"{format_size(shape.memory)} of memory")
    has.append(f"{gpus} of {format_size(shape.gpu_memory)}" if shape.gpu_memory else gpus)
    has += (f"{key}={value}" for key, value in shape.labels.items())
    start, stop = format_duration(spec.start_timeout), format_duration(spec.stop_timeout)
    return [
        f"Pool: {spec.name}",
        f"Hosts: {listed(spec.hosts, 20)}",
        f"Each has: {listed(has, 20)}",
        f"On at once: {spec.least} to {spec.most}",
        f"An idle host stops after: {format_duration(spec.idle_timeout)}",
        f"A host has {start} to join, and {stop} to stop",
        f"A silent host with no work is stopped after: {format_duration(spec.lost_after)}",
        *(
            []
            if spec.keeps_disk
            else ["A host's disk goes with it, so its results are moved first"]
        ),
    ]


def public_keys(spec: PoolSpec) -> dict[str, object]:
    shape = {key: getattr(spec.shape, key) for key in _SHAPE}
    times = ("idle_timeout", "start_timeout", "stop_timeout", "lost_after")
    keys = {"name": spec.name, "hosts": spec.hosts, "min": spec.least, "max": spec.most}
    keys |= {} if spec.keeps_disk else {"keeps_disk": False}
    return keys | {"shape": shape} | {key: getattr(spec, key) for key in times}

"""A script for another scheduler, whose header asks for what the job would not get."""

import argparse
import math
import re
import shlex
from collections.abc import Collection

_HEADER = re.compile(r"\n#(SBATCH|PBS|BSUB|\$)[ \t]+(-.*)")
"""A literal start is found ten times as fast as the start of a line."""
_GPUS_ELSEWHERE = re.compile(r"\b(?:ngpus|gpus?|num)=(\d{1,4})\b")
_ARRAY_ELSEWHERE = re.compile(r"(?:^-[Jt] |\[)(\d[\d,:]*[-,][\d,:-]*\d)\]?(%\d+)?")
_ARRAY = re.compile(r"([\d,:-]+)(%\d+)?", re.ASCII)
_CONDITIONS = {"afterok": "after", "afterany": "after_any"}
_HOST_RANGE = re.compile(r"([\w.-]+)(?:\[([\d,-]+)\]([\w.-]*))?", re.ASCII)
_MOST_HOSTS = 100
_VARIABLES = {
    **dict.fromkeys(
        ("SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "LSB_JOBINDEX", "SGE_TASK_ID"),
        "NODEAGENT_TASK",
    ),
    "SLURM_ARRAY_TASK_COUNT": "NODEAGENT_TASKS",
    **dict.fromkeys(("SLURM_PROCID", "SLURM_NODEID"), "NODE_RANK"),
    **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), "PET_NNODES"),
    **dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), "PET_NPROC_PER_NODE"),
    **dict.fromkeys(("SLURM_SUBMIT_DIR", "PBS_O_WORKDIR"), "PWD"),
}
"""Those that would send a script astray by being empty, each with the one to read in its place."""


def unmet_directives(
    script: str, given: Collection[str], env: Collection[str], as_flags: bool
) -> str | None:
    """The cause of a refusal, unless the job has each key that decides what the script does."""
    lines = _HEADER.findall("\n" + script.replace("\r", ""))
    if not lines:
        return None
    keys = _sbatch_keys([words for tool, words in lines if tool == "SBATCH"])
    for tool, words in lines:
        if tool != "SBATCH" and "gpu" in words and (found := _GPUS_ELSEWHERE.search(words)):
            keys["gpus"] = found[1]
        if tool != "SBATCH" and (found := _ARRAY_ELSEWHERE.search(words)):
            keys["array"] = found[1] + (found[2] or "")
    missing = {key: value for key, value in keys.items() if key not in given}
    faults = []
    if missing.keys() & {"gpus", "nodes", "array"}:
        flags = (f"--{key.replace('_', '-')} {value}" for key, value in missing.items())
        wanted = " ".join(flags) if as_flags else ", ".join(map(": ".join, missing.items()))
        faults.append(f"has #{lines[0][0]} lines, which nodeagent does not obey; add `{wanted}`")
    read = dict.fromkeys(re.findall(r"\$(?:\{(?=\w+\}))?(\w+)", script))
    unset = [it for it in read if it in _VARIABLES and it not in env and f"{it}=" not in script]
    if unset:
        settings = " ".join(f"{name}=${_VARIABLES[name]}" for name in unset)
        faults.append(f"reads what is not set here; begin it with `export {settings}`")
    return ". It also ".join(faults) or None


def _sbatch_keys(lines: list[str]) -> dict[str, str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for names in (
        "--gres", "--gpus -G", "--gpus-per-node", "--gpus-per-task", "--nodes -N", "--array -a",
        "--ntasks -n", "--ntasks-per-node", "--cpus-per-task -c", "--mem", "--time -t",
        "--exclude -x", "--dependency -d",
    ):  # fmt: skip
        parser.add_argument(*names.split())
    parser.add_argument("--requeue", action="store_true")
    asked = argparse.Namespace()
    parser.parse_known_args([], asked)
    for line in lines:
        try:
            parser.parse_known_args(shlex.split(line, comments=True), asked)
        except (argparse.ArgumentError, ValueError):
            continue  # sbatch itself would refuse the line.
    nodes = _count((asked.nodes or "").partition("-")[0]) or 1
    tasks = _count(asked.ntasks_per_node) or math.ceil(_count(asked.ntasks) / nodes) or 1
    gpus = (
        sum(_count(each) or 1 for each in (asked.gres or "").split(",") if each.startswith("gpu"))
        or _count(asked.gpus_per_node)
        or math.ceil(_count(asked.gpus) / nodes)
        or _count(asked.gpus_per_task) * tasks
    )
    memory = re.fullmatch(r"([1-9]\d*)([KMGT]?)B?", (asked.mem or "").upper())
    keys = {
        "gpus": gpus,
        "nodes": nodes if nodes > 1 else None,
        "array": _array(asked.array or ""),
        "cpus": _count(asked.cpus_per_task) * tasks,
        "memory": memory[1] + (memory[2] or "M") if memory else None,
        "timeout": _duration(asked.time or ""),
        "exclude": _host_names(asked.exclude or ""),
        # Any retry also brings a task back after the loss of its host.
        "retries": 1 if asked.requeue else None,
        # Slurm's numbers for jobs mean nothing here.
        **{key: "JOB" for kind, key in _CONDITIONS.items() if kind in (asked.dependency or "")},
    }
    return {key: str(value) for key, value in keys.items() if value}


def _count(text: str | None) -> int:
    """The number that ends `4`, `a100:4` or `gpu:a100:4`, or else 0."""
    found = re.search(r"(?:^|[:=])([0-9]{1,6})$", text or "")
    return int(found[1]) if found else 0


def _array(text: str) -> str:
    """To Slurm a bare number is one index, and here it is a count."""
    if not (found := _ARRAY.match(text)):
        return ""
    indexes, limit = found.groups("")
    return (f"{indexes}-{indexes}" if indexes.isdigit() else indexes) + limit


def _host_names(text: str) -> str:
    """Writes out Slurm's `gpu[01-03,07],big`. Nothing for a file's name, or a very long list."""
    names: list[str] = []
    for entry in re.split(r",(?![^\[]*\])", text) if len(text) < 1000 else ():
        if not (found := _HOST_RANGE.fullmatch(entry)):
            return ""
        before, spans, after = found.groups()
        names += [entry] if spans is None else []
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", spans or ""):
            numbers = range(int(first), int(last or first) + 1)[: _MOST_HOSTS + 1]
            names += [f"{before}{number:0{len(first)}}{after}" for number in numbers]
    return ",".join(names) if len(names) <= _MOST_HOSTS else ""


def _duration(text: str) -> str:
    """Slurm's first number is minutes, unless there are three or days come before it."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return ""
    days, parts = found[1] or "0", found[2].split(":")
    units = "hms" if found[1] or len(parts) == 3 else "ms"
    pairs = [(days, "d"), *zip(parts, units, strict=False)]
    return "".join(amount.lstrip("0") + unit for amount, unit in pairs if amount.strip("0"))

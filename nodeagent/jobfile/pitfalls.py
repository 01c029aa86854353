"""Commands that work by hand, and as this job would do something else without failing."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from nodeagent.jobfile.directives import unmet_directives
from nodeagent.jobfile.problems import KeyProblem
from nodeagent.jobfile.shell import possible_paths
from nodeagent.model.spec import JobSpec

_INTERPRETER = re.compile(r"(ba|da|z|k)?sh|i?python[\d.]*|Rscript|julia|perl")
_NO_PROGRAM = {"-", "-s", "-u", "-e", "-x", "-i", "-l"}
_GPU_PROGRAM = re.compile(
    r"\b(torchrun|deepspeed|accelerate launch|nvidia-smi|vllm|CUDA_VISIBLE_DEVICES(?==\d))\b"
)
_PICKED = "CUDA_VISIBLE_DEVICES"
_READERS = ("cat", "cp", "diff", "grep", "head", "ls", "sbatch", "stat", "tail", "wc")
_SCRIPT_BYTES = 64 * 1024


def script_at(name: str, folder: Path | None) -> str:
    """Its start, or nothing if there is no such file."""
    path = os.path.join(folder or "/", name)
    if not (os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path)):
        return ""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(_SCRIPT_BYTES)


def pitfalls(
    document: Mapping[str, object],
    spec: JobSpec,
    folder: Path | None,
    as_flags: bool,
    read: Callable[[str, Path | None], str] = script_at,
) -> Iterator[KeyProblem]:
    """`folder` has the files that the task will find in its own, if that is known."""
    command = spec.launch.command
    if not command:
        return
    program = os.path.basename(command[0])
    is_whole = not spec.launch.image  # Else the words may be an entry point's arguments.
    reads_input = _INTERPRETER.fullmatch(program) and set(command[1:]) <= _NO_PROGRAM
    if is_whole and reads_input and not spec.launch.session:
        cause = f"{program} would read its program from standard input, and a job has none"
        yield KeyProblem("command", f"{cause}; name a file, or use -c")
    if is_whole and (assigned := re.match(r"([A-Za-z_]\w*)=", command[0])):
        yield KeyProblem("command", f"starts with a variable; set {assigned[1]} with --env")
    if (spec.nodes or 1) > 1:
        for cause in _trains_alone(" ".join(command)):
            yield KeyProblem("command", cause)
    for name, script in scripts_of(spec, folder, read):
        if unmet := unmet_directives(script, document, spec.launch.env, as_flags):
            yield KeyProblem("command", f"{name} {unmet}")


def _trains_alone(line: str) -> Iterator[str]:
    told_of_others = re.search(r"--(num[-_]machines|config[-_]file)\b", line)
    if re.search(r"\baccelerate[ -]launch\b", line) and not told_of_others:
        yield (
            "accelerate launch would train on each host alone; start the same script with "
            "torchrun, or give it --num_machines or --config_file"
        )
    if re.search(r"\btorchrun\b.* --(standalone|nnodes[ =]1)(\s|$)", line):
        yield "torchrun would train on each host alone; leave out --standalone and --nnodes"


def lacks_gpus(document: Mapping[str, object], spec: JobSpec, environ: Mapping[str, str]) -> bool:
    """Whether it asks for none, though its program is made for them or its user has picked some."""
    picked = spec.launch.env.get(_PICKED, environ.get(_PICKED))
    meant = picked or _GPU_PROGRAM.search(" ".join(spec.launch.command))
    return "gpus" not in document and bool(meant)


def scripts_of(
    spec: JobSpec, folder: Path | None, read: Callable[[str, Path | None], str]
) -> Iterator[tuple[str, str]]:
    """The text of the command, and of each file that it names, since wrappers are countless."""
    command = spec.launch.command
    yield "the script", "\n".join(command)
    if os.path.basename(command[0]) in _READERS:
        return
    for name in dict.fromkeys(possible_paths(command)):
        known = not spec.launch.image if name.startswith("/") else folder is not None
        if known and (script := read(name, folder)):
            yield name, script

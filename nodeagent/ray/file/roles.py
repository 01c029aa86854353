"""The head's and the workers' commands, containers and node types."""

from dataclasses import dataclass

from nodeagent import values
from nodeagent.jobfile import container as notation
from nodeagent.ray.file.cautions import command_cautions, installs_newest_ray, is_moving_ray_image
from nodeagent.ray.file.options import read_options
from nodeagent.ray.file.rayflags import RAY_VERSION
from nodeagent.ray.file.raystart import (
    RayStart,
    find_ray_start,
    note_changes,
    without_removed_flags,
)
from nodeagent.ray.file.section import Section, amount, filled, headcount
from nodeagent.ray.plan import DEFAULT_START, ContainerPlan, NodeRole, ShellCommand
from nodeagent.textfile import nearest, shown
from nodeagent.values import BadValue

MAX_COMMAND_BYTES = 100_000
"""Linux passes no single argument over 128 KiB."""
# One exact release, since a worker that is launched next month must match the head. It is in no
# venv, so that a later `pip install` reaches it. Even root cannot replace apt's own libraries.
_INSTALL_RAY = f"""\
set -e
if command -v ray; then exit 0; fi
if ! python3 -m pip --version; then
  apt="apt-get -qy -o DPkg::Lock::Timeout=300"
  apt="env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 $apt"
  [ "$(id -u)" = 0 ] || apt="sudo -n $apt"
  $apt update || true
  $apt install --no-install-recommends python3-pip
fi
[ "$(python3 -c 'import sys; print(sys.prefix)')" != /usr ] || export PIP_USER=1
PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install 'ray[default]=={RAY_VERSION}.0'"""
DEFAULT_SETUP = (ShellCommand("the default setup_commands", _INSTALL_RAY),)


@dataclass(frozen=True, slots=True)
class NodeTypes:
    head: Section
    worker: Section
    """Either holds nothing where the file has no such type."""
    workers: list[Section]


@dataclass(frozen=True, slots=True)
class ReadRole:
    role: NodeRole
    start: RayStart
    cpus: int | None
    gpus: int | None


def head_type_name(top: Section) -> str:
    types = top["available_node_types"].members()
    name = top["head_node_type"].read(values.line) or "ray.head.default"
    if types and name not in types:
        cause = f"{shown(name)} is not a node type" if top["head_node_type"].given else "is missing"
        top["head_node_type"].refuse(f"{cause}; did you mean {shown(nearest(name, types) or '')}?")
    return name


def read_node_types(top: Section) -> NodeTypes:
    section = top["available_node_types"]
    types = section.members()
    nothing = Section(top.remarks, section.path, None)
    head = types.get(head_type_name(top), nothing)
    # The head's type gives workers too, but only where it asks for them.
    workers = [
        each
        for each in types.values()
        if each["max_workers"].read_or(headcount, 0 if each is head else 1)
    ]
    worker = next(
        (each for each in workers if each["min_workers"].read(amount)),
        workers[0] if workers else head,
    )
    for each in workers:
        if each is not worker:
            each.warn(f"only its numbers of workers count: every host is set up as {worker.key}")
    return NodeTypes(head, worker, workers)


def _command(value: object) -> str:
    if isinstance(value, dict):
        raise BadValue("is read as a map, because of a ': ' or a '{'; put the command in quotes")
    text = values.text(value).strip()
    if len(text.encode()) > MAX_COMMAND_BYTES:
        raise BadValue(f"is longer than {MAX_COMMAND_BYTES} bytes; put it in a mounted script")
    return text


def _commands(*lists: Section) -> list[tuple[Section, str]]:
    items = (item for entry in lists for item in entry.read_items(_command))
    return [(entry, without_removed_flags(entry, text)) for entry, text in items]


def _planned(commands: list[tuple[Section, str]]) -> tuple[ShellCommand, ...]:
    return tuple(ShellCommand(entry.key, text) for entry, text in commands)


def read_initialization(top: Section, types: NodeTypes) -> tuple[ShellCommand, ...]:
    own = types.worker["initialization_commands"]
    if own.items():
        own.warn("run on every host, after the file's own, since any host may be head and worker")
    return _planned(_commands(top["initialization_commands"], own))


def read_own_initialization(top: Section, node_type: Section | None) -> tuple[ShellCommand, ...]:
    """For a host that is of one type for good. None is the head's."""
    shared = top["initialization_commands"]
    if node_type is None or not (own := node_type["initialization_commands"]).given:
        return _planned(_commands(shared))
    if shared.items():
        own.warn("replace the file's initialization_commands on this type's hosts, as in Ray")
    return _planned(_commands(own))


def read_role(top: Section, which: str, node_type: Section, installs: bool = False) -> ReadRole:
    """`which` is "head" or "worker", as in the file's keys.

    `installs` is for hosts that are launched, which may be weeks apart. A file that has no
    `setup_commands` then gets a Ray where there is none.
    """
    setup = _commands(top["setup_commands"], top[f"{which}_setup_commands"])
    default_setup = DEFAULT_SETUP if installs and not top["setup_commands"].given else ()
    if which == "worker" and (own := node_type["worker_setup_commands"]).given:
        if setup:
            own.warn("replace setup_commands and worker_setup_commands on workers, as in Ray")
        setup = _commands(own)
    start_entry = top[f"{which}_start_ray_commands"]
    start = _commands(start_entry)
    for entry, text in setup + start:
        for caution in command_cautions(text):
            entry.warn(caution)
    found = find_ray_start(setup + start)
    ray_start = found or RayStart(start_entry, flags={})
    note_changes(ray_start, which == "head")
    planned = _planned(start)
    if not start and not (start_entry.given and setup):
        if start_entry.given:
            start_entry.warn("is empty and nothing else starts Ray, so Ray's default is used")
        defaults = enumerate(DEFAULT_START[which], 1)
        planned = tuple(ShellCommand(f"{start_entry.key}[{n}]", text) for n, text in defaults)
    elif not start and found is None:
        start_entry.warn("is empty, so a setup command must start Ray")

    resources = {
        name: number
        for name, entry in node_type["resources"].members().items()
        if (number := entry.read(lambda value: values.number(value, 0, 1e18))) is not None
        and _is_text(entry, name)
    }
    labels = {
        name: entry.read(values.line) or ""
        for name, entry in node_type["labels"].members().items()
        if _is_text(entry, name)
    }
    container, gpus_in_options = _container(top["docker"], which, node_type["docker"])
    if installs:
        _warn_of_newest_ray(setup, container, top["docker"])
    cpus, gpus = ray_start.read("--num-cpus", amount), ray_start.read("--num-gpus", amount)
    if "CPU" in resources:
        cpus = node_type["resources"]["CPU"].read(amount)
    if "GPU" in resources:
        gpus = node_type["resources"]["GPU"].read(amount)
    role = NodeRole(planned, default_setup + _planned(setup), container, resources, labels)
    return ReadRole(role, ray_start, cpus, gpus_in_options if gpus is None else gpus)


def _warn_of_newest_ray(
    setup: list[tuple[Section, str]], container: ContainerPlan | None, docker: Section
) -> None:
    effect = "so after Ray's next release a new host will not match the head"
    for entry, text in setup:
        if installs_newest_ray(text):
            entry.warn(f"installs the newest Ray, {effect}; pin it, as in ray=={RAY_VERSION}.0")
    if container and is_moving_ray_image(container.image):
        advice = f"use a release's tag, such as {RAY_VERSION}.0"
        docker.warn(f"{shown(container.image)} has the newest Ray, {effect}; {advice}")


def _is_text(entry: Section, name: str) -> bool:
    if not name.strip() or not name.isprintable():
        entry.refuse("has a name that is empty or holds a control character")
        return False
    return True


def _image(value: object) -> str:
    return notation.image(filled(value))


def _container_name(value: object) -> str:
    rule = "2 to 128 letters, digits, _, . and -, starting with a letter or digit"
    return values.matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{1,127}", rule)(filled(value))


def _container(
    docker: Section, which: str, of_type: Section
) -> tuple[ContainerPlan | None, int | None]:
    def entry(key: str) -> Section:
        return of_type[key] if which == "worker" and of_type[key].given else docker[key]

    image = entry(f"{which}_image") if entry(f"{which}_image").given else docker["image"]
    if not image.given:
        if docker["head_image"].given or docker["worker_image"].given:
            docker.refuse(f"has no image for the {which}; give image or {which}_image")
        elif docker["container_name"].given or docker["run_options"].items():
            docker.warn("has no image, so it is ignored and commands run on the hosts")
        return None, None
    options, gpus = read_options(docker["run_options"], entry(f"{which}_run_options"))
    name = docker["container_name"].read_or(_container_name, "ray_container")
    pull = entry("pull_before_run").read_or(values.switch, True)
    return ContainerPlan(image.read(_image) or "", name, pull, options), gpus

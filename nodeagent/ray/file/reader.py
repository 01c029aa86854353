"""Reads a cluster.yaml into a plan, with a warning for all that is ignored or changed."""

import contextlib
import itertools
import unicodedata
from dataclasses import dataclass, field, replace
from pathlib import Path

from nodeagent import values
from nodeagent.cloud.records import KINDS, SECRET_KEYS
from nodeagent.document.reader import parse_document, read_source
from nodeagent.document.tree import Document
from nodeagent.ray.file.cloud_types import read_cloud_types
from nodeagent.ray.file.hosts import read_hosts, read_standbys, read_users, user
from nodeagent.ray.file.keys import check_keys
from nodeagent.ray.file.raystart import head_ports
from nodeagent.ray.file.roles import (
    ReadRole,
    read_initialization,
    read_node_types,
    read_own_initialization,
    read_role,
)
from nodeagent.ray.file.section import Remarks, Section, amount, filled
from nodeagent.ray.file.shell import simple_commands
from nodeagent.ray.holding import DEFAULT_IDLE_TIMEOUT
from nodeagent.ray.plan import FileMount, RayPlan, WorkerType
from nodeagent.ray.ports import OWN_PORTS
from nodeagent.textfile import MAX_FILE_BYTES, BadText, InvalidFile, decode, nearest, shown
from nodeagent.values import BadValue
from nodeagent.wording import count

MAX_NAME_LENGTH = 100
_NAMES_THE_INSTANCES = ("cluster_name:", "provider.")


@dataclass(frozen=True, slots=True)
class ClusterFile:
    plan: RayPlan = field(repr=False)
    warnings: list[str]
    text: str = field(repr=False)
    mount_entries: tuple[Section, ...]
    """Where the file has each of the plan's mounts."""
    key_place: str
    path: Path | None = None
    launched: "ClusterFile | None" = field(default=None, repr=False)
    """An AWS or Azure file as it is read for the hosts that `up` launches, if that can be done."""
    launch_errors: tuple[str, ...] = ()
    """Why not. They do not concern hosts that have joined by themselves."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """The values of `provider.aws_credentials`, which are for this machine alone."""

    def for_launch(self) -> "ClusterFile":
        """Any other provider's file is as it was. Raises InvalidFile."""
        if self.launch_errors:
            raise InvalidFile(list(self.launch_errors))
        return replace(self.launched, path=self.path) if self.launched else self


def read_cluster_file(path: Path, text: str | None = None) -> ClusterFile:
    """`text` is for a caller that has read the file, which may be a pipe. Raises InvalidFile."""
    text = read_source(path) if text is None else text
    return replace(parse_cluster_file(text, str(path)), path=path)


def parse_cluster_file(text: str, name: str = "cluster.yaml") -> ClusterFile:
    """Uses no file and no network. Raises InvalidFile."""
    try:
        if len(text) > MAX_FILE_BYTES:
            raise BadText(None, f"is larger than the limit of {MAX_FILE_BYTES // 1024} KiB")
        text = decode(text.encode(errors="surrogatepass"))
        document = parse_document(text, last_wins=True)
        if not isinstance(document.value, dict):
            found = "is empty" if document.value is None else "is not a map of keys"
            advice = "a cluster.yaml has keys such as cluster_name and provider"
            raise BadText(document.line(), f"{found}; {advice}")
    except BadText as error:
        raise InvalidFile([error.at(Path(name))]) from None
    top = _top(name, document)
    mounts = _mounts(top)
    plan = _joined_plan(top, tuple(mounts.values()))
    remarks, key_place = top.remarks, top["auth"]["ssh_private_key"].place
    if remarks.errors:
        raise InvalidFile(remarks.lines(remarks.errors))
    file = ClusterFile(plan, remarks.lines(remarks.warnings), text, tuple(mounts), key_place)
    file = replace(file, secrets=_secrets(top["provider"].members().get("aws_credentials")))
    kind = (top["provider"]["type"].read(filled) or "").lower()
    if kind in KINDS:
        return _with_launch(file, _top(name, document), kind)
    if meant := nearest(unicodedata.normalize("NFKC", kind), KINDS, 0.7):
        slip = f"{top['provider']['type'].place}: {shown(kind)} is no cloud; did you mean {meant}?"
        return replace(file, launch_errors=(slip,))
    return file


def _secrets(credentials: Section | None) -> tuple[str, ...]:
    given = credentials.value if credentials else None
    found = (given.get(key) for key in SECRET_KEYS) if isinstance(given, dict) else ()
    return tuple(each.strip() for each in found if isinstance(each, str) and each.strip())


def _top(name: str, document: Document) -> Section:
    remarks = Remarks(name, document)
    for repeat in document.repeats:
        remarks.warnings.append((repeat.line or 1, f"{repeat.cause}; as in Ray, the last counts"))
    return Section(remarks, (), document.value)


def _with_launch(file: ClusterFile, top: Section, kind: str) -> ClusterFile:
    typed_file = parse_document(file.text, last_wins=True, typed=True).value
    plan, remarks = _launch_plan(top, file.plan.mounts, kind, typed_file), top.remarks
    # For `down`, which a slip elsewhere in the file must not hold up.
    if not any(text.startswith(_NAMES_THE_INSTANCES) for _, text in remarks.errors):
        file = replace(file, plan=replace(file.plan, cloud=plan.cloud))
    if remarks.errors:
        return replace(file, launch_errors=tuple(remarks.lines(remarks.errors)))
    launched = replace(file, plan=plan, warnings=remarks.lines(remarks.warnings))
    return replace(file, launched=launched)


def _joined_plan(top: Section, mounts: tuple[FileMount, ...]) -> RayPlan:
    check_keys(top)
    types = read_node_types(top)
    hosts = read_hosts(top, types.workers)
    head = read_role(top, "head", types.head)
    worker = read_role(top, "worker", types.worker)
    plan = replace(
        _common_plan(top, mounts, head, [worker]),
        head_host=hosts.head,
        worker_hosts=hosts.workers,
        min_workers=hosts.least,
        max_workers=hosts.most,
        gives_back=hosts.least_given,
        idle_timeout=_idle_timeout(top, types.worker),
        initialization=read_initialization(top, types),
        standbys=read_standbys(top["nodeagent"]["standbys"], hosts),
    )
    _warn_of_takeover(top, plan)
    _warn_of_bare_worker(top, plan)
    return plan


def _launch_plan(
    top: Section, mounts: tuple[FileMount, ...], kind: str, typed_file: object
) -> RayPlan:
    check_keys(top, launches=True)
    own, name = top["nodeagent"], top["cluster_name"].read_or(_tag, "default")
    cloud = read_cloud_types(top, kind, typed_file, name, _has_takeover(top))
    spec, entries = cloud.spec, [each.entry for each in cloud.entries]
    head = read_role(top, "head", entries[0], installs=True)
    workers = [read_role(top, "worker", entry, installs=True) for entry in entries]
    types = []
    for node_type, entry, worker in zip(spec.node_types, entries, workers, strict=True):
        initialization = read_own_initialization(top, None if node_type.leads else entry)
        sized, idle = head if node_type.leads else worker, _idle_timeout(top, entry)
        idle = DEFAULT_IDLE_TIMEOUT if idle is None else idle
        types.append(
            WorkerType(node_type, worker.role, initialization, sized.cpus, sized.gpus, idle)
        )
    if len(types) == 1:
        # Ray's launcher would run every task of such a file in what the head has set up.
        types = [replace(types[0], role=replace(head.role, start=workers[0].role.start))]
    if own["standbys"].given:
        own["standbys"].warn("is ignored: `up` launches the standbys")
    plan = replace(
        _common_plan(top, mounts, head, workers),
        min_workers=sum(each.least for each in spec.node_types[1:]),
        max_workers=spec.max_workers,
        gives_back=True,
        idle_timeout=_idle_timeout(top, None),
        user=spec.ssh_user,
        initialization=types[0].initialization,
        cloud=spec,
        worker_types=tuple(types),
    )
    if spec.max_workers and not any(each["worker_setup_commands"].given for each in entries):
        _warn_of_bare_worker(top, plan)
    return plan


def _common_plan(
    top: Section, mounts: tuple[FileMount, ...], head: ReadRole, workers: list[ReadRole]
) -> RayPlan:
    ports, worker = head_ports(head.start), workers[-1]
    taken = {ports.gcs, ports.dashboard, ports.client}
    taken = taken.union(*(each.start.ports() for each in (head, *workers)))
    auth, own = top["auth"], top["nodeagent"]
    plan = RayPlan(
        name=_cluster_name(top["cluster_name"]),
        head=head.role,
        worker=worker.role,
        user=auth["ssh_user"].read(user),
        users=read_users(own["users"]),
        private_key=auth["ssh_private_key"].read(_key_path),
        proxy_command=auth["ssh_proxy_command"].read(lambda value: values.text(value).strip()),
        mounts=mounts,
        excludes=tuple(text for _, text in top["rsync_exclude"].read_items(values.line)),
        ignore_files=tuple(text for _, text in top["rsync_filter"].read_items(values.line)),
        ports=ports,
        head_cpus=head.cpus,
        head_gpus=head.gpus,
        worker_cpus=worker.cpus,
        worker_gpus=worker.gpus,
        takeover=_has_takeover(top),
    )
    return replace(
        plan,
        drain_timeout=own["drain_timeout"].read_or(values.duration, plan.drain_timeout),
        own_ports_from=_own_ports(own["ports_from"], taken, plan.own_ports_from),
    )


def _has_takeover(top: Section) -> bool:
    return top["nodeagent"]["takeover"].read_or(values.switch, True)


def _idle_timeout(top: Section, node_type: Section | None) -> float | None:
    minutes = top["idle_timeout_minutes"].read(_span)
    seconds = None if minutes is None else 60 * minutes
    return node_type["idle_timeout_s"].read_or(_span, seconds) if node_type else seconds


def _tag(value: object) -> str:
    """The cloud finds instances by it, and would take * or ? to mean any cluster's."""
    rule = "letters, digits and . _ - for `up`, which tags instances with it"
    return values.matching(r"[A-Za-z0-9_.-]+", rule, MAX_NAME_LENGTH)(filled(value))


def _span(value: object) -> float:
    return values.number(value, 0, 1e12)


def _cluster_name(entry: Section) -> str:
    """Ray takes any text. Here it goes into services' names, which are one short line."""
    typed = (entry.read(values.text) or "default").strip()
    with contextlib.suppress(BadValue):
        return values.phrase(typed, MAX_NAME_LENGTH)
    name = "".join(char if char.isprintable() else "_" for char in typed[:MAX_NAME_LENGTH]).strip()
    rule = f"a service's name holds up to {MAX_NAME_LENGTH} printable characters of it"
    entry.warn(f"becomes {shown(name)}: {rule}")
    return name


def _key_path(value: object) -> str:
    if "PRIVATE KEY" in values.text(value):
        raise BadValue("holds a key itself; give the path of the key's file")
    return filled(value)


def _target(value: object) -> str:
    path = filled(value)
    parts = path.split("/")
    if ".." in parts or (path[0] == "/" and not set(parts) - {"", "."}):
        raise BadValue(f"{shown(path)} is / or holds '..'; name the place on the hosts in full")
    if parts[0].startswith("~") and parts[0] != "~":
        raise BadValue(f"{shown(path)} is in a named user's home; write ~/ or a full path")
    return path


def _mounts(top: Section) -> dict[Section, FileMount]:
    mounts = {}
    for typed, entry in top["file_mounts"].members().items():
        target = replace(entry, value=typed).read(_target)
        if not entry.given or not typed.strip():
            entry.refuse("needs two paths, as 'PATH_ON_HOSTS: PATH_HERE'; a lone ~ needs quotes")
        elif (source := entry.read(filled)) and target:
            mounts[entry] = FileMount(target, source)
    for entry, path in top["cluster_synced_files"].read_items(_target):
        mounts[entry] = FileMount(path, path)
    return mounts


def _own_ports(entry: Section, taken: set[int], usual: int) -> int:
    def clashes(first: int) -> set[int]:
        return taken.intersection(range(first, first + OWN_PORTS))

    last = 65536 - OWN_PORTS
    first = entry.read(lambda value: values.integer(value, 1024, last))
    if first is None:
        candidates = itertools.chain(range(usual, last + 1), range(1024, usual))
        first = next((port for port in candidates if not clashes(port)), usual)
    if clash := clashes(first):
        span = f"nodeagent needs ports {first} to {first + OWN_PORTS - 1}"
        entry.refuse(f"{span}, but Ray uses {min(clash)}; choose others")
    return first


def _warn_of_takeover(top: Section, plan: RayPlan) -> None:
    standbys = top["nodeagent"]["standbys"]
    if not plan.takeover:
        if plan.standbys:
            standbys.warn("is ignored: takeover is off")
    elif plan.head_host and plan.max_workers < 2:
        cause = f"takeover needs three hosts, and this file uses {plan.max_workers + 1}"
        advice = "list two hosts here"
        if top["max_workers"].read_or(amount, 2) < 2:
            advice += ", and raise max_workers to 2"
        top["provider"]["worker_ips"].warn(
            f"{cause}, so Ray is down while the head's host is; {advice}"
        )
    elif plan.max_workers < 2 and plan.standbys is None:
        cause = f"allows {count(plan.max_workers, 'worker')}, and the standbys are two of them"
        top["max_workers"].warn(f"{cause}; raise it to 2, or name standbys under nodeagent:")
    elif plan.standbys == ():
        standbys.warn("names no host but the head's, so none can take over")


def _warn_of_bare_worker(top: Section, plan: RayPlan) -> None:
    """A file for one host often prepares only the head, which here runs no tasks."""
    if top["worker_start_ray_commands"].given or top["worker_setup_commands"].items():
        return
    setup = top["head_setup_commands"]
    prepares = setup.items() or any(
        words[0] not in ("ray", "ulimit", "true", "sleep")
        for command in plan.head.start
        for words in simple_commands(command.text)
    )
    if prepares and (plan.max_workers or plan.head_cpus != 0):
        (setup if setup.items() else top["head_start_ray_commands"]).warn(
            "do not run for workers, not even the one on the head's host, and tasks run only on"
            " workers; put what they need in worker_setup_commands or worker_start_ray_commands"
        )

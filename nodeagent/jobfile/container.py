"""Docker's notations for images, volumes, devices, ports, limits and namespaces."""

import ipaddress
import posixpath
import re
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from nodeagent import values
from nodeagent.model.launch import Device, ExposedPort, Mount, PublishedPort, Ulimit
from nodeagent.textfile import nearest, shown
from nodeagent.values import BadEntries, BadValue

T = TypeVar("T")

MAX_ENTRIES = 1024
MAX_EXPOSED_PORTS = 16
ULIMIT_NAMES = (
    *("core", "cpu", "data", "fsize", "locks", "memlock", "msgqueue", "nice"),
    *("nofile", "nproc", "rss", "rtprio", "rttime", "sigpending", "stack"),
)

_HOST_PART = r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_REGISTRY = rf"(?:{_HOST_PART}(?:\.{_HOST_PART})*|\[[0-9A-Fa-f:]+\])(?::[0-9]+)?"
_PATH_PART = r"[a-z0-9]++(?:(?:[._]|__|-+)[a-z0-9]++)*"
_IMAGE = (
    rf"(?:{_REGISTRY}/)?{_PATH_PART}(?:/{_PATH_PART})*(?::[A-Za-z0-9_][A-Za-z0-9_.-]{{0,127}})?"
    r"(?:@(?:sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}))?"
)
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_PORT = r"(?:(\[[^\]]*\]|[^:]*):)?([0-9-]+):([0-9-]+)"
# The last three are hints for Docker Desktop, and mean nothing on Linux.
_MOUNT_OPTIONS = {"ro", "rw", "cached", "consistent", "delegated"}

image = values.matching(_IMAGE, "an image, as [REGISTRY/]NAME[:TAG] with NAME in lower case", 512)
user = values.matching(r"\w[\w.@$-]*(:\w[\w.@$-]*)?", "USER[:GROUP], by name or number")
network = values.matching(rf"(container:)?{_NAME}", "host, bridge, none or a network's name")
ipc = values.matching(
    rf"host|private|shareable|none|container:{_NAME}",
    "host, private, shareable, none or container:NAME",
)


def absolute_path(value: object) -> str:
    path = values.line(value)
    if not path.startswith("/"):
        raise BadValue(f"{shown(path)} must be an absolute path")
    # normpath keeps a leading //, which would hide / from the check for admin-only mounts.
    return posixpath.normpath("/" + path.lstrip("/"))


def mounts(value: object) -> tuple[Mount, ...]:
    return _each(value, _mount, lambda mount: mount.target)


def devices(value: object) -> tuple[Device, ...]:
    return _each(value, _device, lambda device: device.target)


def ports(value: object) -> tuple[PublishedPort, ...]:
    def claim(port: PublishedPort) -> str:
        return f"{port.host_address} port {port.host_port}/{port.protocol}".strip()

    return _each(value, _ports, claim)


def exposed_ports(value: object) -> tuple[ExposedPort, ...]:
    found = _each(value, _exposed_port, lambda exposed: f"port {exposed.port}")
    if len(found) > MAX_EXPOSED_PORTS:
        raise BadValue(f"has more than {MAX_EXPOSED_PORTS} ports")
    return found


def ulimits(value: object) -> tuple[Ulimit, ...]:
    if isinstance(value, dict):
        value = [f"{name}={_limit_text(limit)}" for name, limit in value.items()]
    return _each(value, _ulimit, lambda limit: limit.name)


def _each(
    value: object, read: Callable[[str], Iterable[T]], claim: Callable[[T], Hashable]
) -> tuple[T, ...]:
    """One entry or a list of them. Two different entries may not make the same claim."""
    result: dict[Hashable, T] = {}
    faults = []
    count = 0
    for index, item in enumerate(values.as_list(value)):
        try:
            if isinstance(item, dict):
                raise BadValue("each entry is one string, with no space after a colon")
            for record in read(values.line(item)):
                count += 1
                if result.setdefault(claim(record), record) != record:
                    raise BadValue(f"{claim(record)} is given twice")
        except BadValue as error:
            faults.append(BadValue(error.message, index))
        if count + len(faults) > MAX_ENTRIES:
            raise BadValue(f"has more than {MAX_ENTRIES} entries")
    if faults:
        raise BadEntries(faults)
    return tuple(result.values())


def _mount(text: str) -> list[Mount]:
    parts = [part.strip() for part in text.split(":")]
    if len(parts) not in (2, 3) or not all(parts):
        raise BadValue(f"{shown(text)} must be SOURCE:TARGET[:ro], such as /data:/data")
    source, target = parts[0], absolute_path(parts[1])
    options = set(parts[2].split(",")) if parts[2:] else set()
    if not options <= _MOUNT_OPTIONS or {"ro", "rw"} <= options:
        raise BadValue(f"the option after the target must be ro or rw, not {shown(parts[2])}")
    if target == "/":
        raise BadValue("the target cannot be /")
    if source.startswith("/"):
        source = absolute_path(source)
    elif not re.fullmatch(_NAME, source):
        advice = "; variables are not expanded, so use ./ or ~/" if "$" in source else ""
        raise BadValue(f"{shown(source)} must be an absolute path or a volume's name{advice}")
    return [Mount(source, target, "ro" in options)]


def _device(text: str) -> list[Device]:
    paths = text.split(":")
    permissions = "rwm"
    if len(paths) > 1 and re.fullmatch("[rwm]{1,3}", paths[-1]):
        given = paths.pop()
        permissions = "".join(letter for letter in "rwm" if letter in given)
    if len(paths) > 2:
        raise BadValue(f"{shown(text)} must be SOURCE[:TARGET][:rwm]")
    return [Device(absolute_path(paths[0]), absolute_path(paths[-1]), permissions)]


def _ports(text: str) -> list[PublishedPort]:
    numbers, slash, suffix = text.partition("/")
    protocol = values.choice(suffix, ("tcp", "udp", "sctp")) if slash else "tcp"
    # Docker would pick a random host port for a lone number, and nobody could find it.
    match = re.fullmatch(_PORT, numbers if ":" in numbers else f"{numbers}:{numbers}")
    if not match:
        raise BadValue(f"{shown(text)} must be [ADDRESS:]HOST_PORT:CONTAINER_PORT[/udp]")
    address = (match[1] or "").strip("[]")
    try:
        address = str(ipaddress.ip_address(address)) if address else ""
    except ValueError:
        raise BadValue(f"{shown(address)} is not an IP address") from None
    outer, inner = _port_range(match[2]), _port_range(match[3])
    if not outer or len(outer) != len(inner) or len(outer) > MAX_ENTRIES:
        raise BadValue(f"{shown(text)} needs rising ranges of one length, at most {MAX_ENTRIES}")
    return [PublishedPort(*pair, protocol, address) for pair in zip(outer, inner, strict=True)]


def _exposed_port(text: str) -> list[ExposedPort]:
    if not (match := re.fullmatch("([0-9]+):([0-9]+)(?:/tcp)?", text)):
        raise BadValue(
            f"{shown(text)} must be PORT:TASK_PORT, such as 8080:8000: the TCP port that callers "
            "use on any host, and the one that the task listens on"
        )
    return [ExposedPort(values.integer(match[1], 1, 65535), values.integer(match[2], 1, 65535))]


def _port_range(text: str) -> range:
    first, dash, last = text.partition("-")
    start = values.integer(first, 1, 65535)
    return range(start, (values.integer(last, 1, 65535) if dash else start) + 1)


def _limit_text(limit: object) -> str:
    if isinstance(limit, dict) and limit.keys() == {"soft", "hard"}:
        return f"{values.text(limit['soft'])}:{values.text(limit['hard'])}"
    return values.text(limit)


def _ulimit(text: str) -> list[Ulimit]:
    name, _, amounts = (part.strip() for part in text.partition("="))
    if not amounts or amounts.count(":") > 1:
        raise BadValue(f"{shown(text)} must be NAME=SOFT[:HARD], such as memlock=-1")
    if name not in ULIMIT_NAMES:
        raise BadValue(f"{shown(name)} is not a limit; did you mean {nearest(name, ULIMIT_NAMES)}?")
    limits = [
        -1 if amount.strip().lower() == "unlimited" else values.integer(amount, -1, 2**63 - 1)
        for amount in amounts.split(":")
    ]
    soft, hard = limits[0], limits[-1]
    if hard != -1 and (soft == -1 or soft > hard):
        raise BadValue(f"the soft limit of {name} is above its hard limit")
    return [Ulimit(name, soft, hard)]

"""Which hosts the file names, and which of them get a worker or stand by."""

import contextlib
import ipaddress
import re
import unicodedata
from dataclasses import dataclass

from nodeagent import values
from nodeagent.cloud.records import KINDS
from nodeagent.ray.file import keys
from nodeagent.ray.file.section import Section, amount, filled, headcount, placeholder
from nodeagent.textfile import nearest, shown
from nodeagent.values import BadValue
from nodeagent.wording import count, listed

CLOUD_MAX_WORKERS = 2
"""Ray's default."""

_NAME = re.compile(r"\w[\w-]{0,62}(\.\w[\w-]{0,62})*\.?", re.ASCII)
_PLACEHOLDER = re.compile(
    r"[A-Z0-9_]*(_IP|_HOSTNAME|_ADDRESS)(_?[0-9]+)?|(?i:your[_-].*|([0-9x]+\.){3}x+)"
)


@dataclass(frozen=True, slots=True)
class Hosts:
    head: str | None
    workers: tuple[str, ...]
    least: int
    most: int
    least_given: bool = False


def host(value: object) -> str:
    text = filled(value)
    if _PLACEHOLDER.fullmatch(text):
        raise placeholder(text)
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(text))
    if re.fullmatch(r"[0-9.]+", text):
        cause = "is not an IP address: that has four numbers up to 255, with no leading zeros"
    elif _NAME.fullmatch(text) and len(text) <= 253:
        return text
    elif "@" in text:
        cause = "has a user; write the host alone, and the user as auth.ssh_user"
    elif re.fullmatch(r"([^:]+|\[.*\]):[0-9]+", text):
        cause = "has a port; Ray's goes in `ray start --port`, and SSH's in ~/.ssh/config"
    elif "$" in text:
        cause = "has a variable, which is not expanded here; write the host itself"
    else:
        cause = "is not one host name or IP address"
    raise BadValue(f"{shown(text)} {cause}")


def user(value: object) -> str:
    text = filled(value)
    if not re.fullmatch(r"\w[\w.@\\-]{0,255}\$?", text):
        raise BadValue(f"{shown(text)} is not a user's name")
    return text


def read_users(entry: Section) -> tuple[str, ...]:
    """Commas also separate names, wherever YAML took several for one."""

    def names(value: object) -> list[str]:
        return [user(name) for name in filled(value).split(",") if name.strip()]

    return tuple(sorted({name for _, some in entry.read_items(names) for name in some}))


def _canonical(name: str) -> str:
    return name.lower().removesuffix(".")


def _host_list(entry: Section) -> list[tuple[Section, str]]:
    """Commas and spaces also separate hosts, wherever YAML took several for one."""
    found: dict[str, tuple[Section, str]] = {}
    for item in entry.items():
        text = item.read(lambda value: filled(" ".join(values.text(value).split()))) or ""
        for word in text.replace(",", " ").split():
            name = Section(item.remarks, item.path, word).read(host)
            if name and _canonical(name) in found:
                item.warn(f"{name} is listed twice, and counts once")
            elif name:
                found[_canonical(name)] = item, name
    return list(found.values())


def read_hosts(top: Section, worker_types: list[Section]) -> Hosts:
    provider = top["provider"]
    if not provider.members():
        if isinstance(provider.value, dict) or not provider.given:
            keys.refuse_missing(
                top, "provider", "it needs type, head_ip and worker_ips, indented below it"
            )
        return Hosts(None, (), 0, 0)
    kind = provider["type"].read(filled)
    if not provider["type"].given and not provider["head_ip"].given:
        keys.refuse_missing(provider, "type", "write 'type: local', with head_ip and worker_ips")
    if kind and kind.lower() != "local":
        if nearest(unicodedata.normalize("NFKC", kind), ["local"], 0.7):
            provider["type"].refuse(f"{shown(kind)} is not a provider; did you mean local?")
        unused = listed(provider[key].key for key in provider.members() if key != "type")
        who = "`apply`, unlike `up`," if kind.lower() in KINDS else "nodeagent"
        provider["type"].warn(
            f"{who} will not launch {kind} instances; the file runs on hosts that have"
            " already joined" + (f", and {unused} will not be used" if unused else "")
        )
        return _joined_hosts(top, worker_types)
    provider.check_keys(keys.PROVIDER, keys.TOO_DEEP | keys.PROVIDER_IGNORED)
    if not provider["head_ip"].given:
        if provider["coordinator_address"].given:
            return _joined_hosts(top, worker_types)
        keys.refuse_missing(provider, "head_ip", "give the first head's address or name")
    return _listed_hosts(top)


def _listed_hosts(top: Section) -> Hosts:
    head = top["provider"]["head_ip"].read(host)
    workers = []
    for item, name in _host_list(top["provider"]["worker_ips"]):
        if head and _canonical(name) == _canonical(head):
            item.warn(f"{name} is also head_ip, and counts once: as the head's host")
        else:
            workers.append(name)
    most = top["max_workers"].read_or(amount, len(workers))
    if most < len(workers):
        top["max_workers"].warn(f"is {most}, so nothing runs on {listed(workers[most:])}")
    elif most > len(workers):
        reason = f"the file lists {count(len(workers), 'worker host')}"
        top["max_workers"].warn(f"is lowered from {most} to {len(workers)}: {reason}")
    most = min(most, len(workers))
    least = top["min_workers"].read_or(amount, most)
    if least > most:
        top["min_workers"].warn(f"is lowered from {least} to {most}, the most that can run")
    return Hosts(head, tuple(workers[:most]), min(least, most), most, top["min_workers"].given)


def _joined_hosts(top: Section, worker_types: list[Section]) -> Hosts:
    most = top["max_workers"].read(headcount)
    least = top["min_workers"].read_or(amount, 0)
    if worker_types:
        fallback = CLOUD_MAX_WORKERS if most is None else most
        total = sum(each["max_workers"].read_or(headcount, fallback) for each in worker_types)
        most = total if most is None else min(most, total)
        least = sum(each["min_workers"].read_or(amount, 0) for each in worker_types)
        if top["min_workers"].given:
            top["min_workers"].warn("is ignored: each node type has its own")
    elif top["available_node_types"].members():
        most = 0
    elif most is None:
        most = max(least, CLOUD_MAX_WORKERS)
    if least > most:
        top["max_workers"].warn(f"allows {most}, so min_workers is lowered from {least} to that")
    given = any(each["min_workers"].given for each in worker_types or [top])
    return Hosts(None, (), min(least, most), most, given)


def read_standbys(entry: Section, hosts: Hosts) -> tuple[str, ...] | None:
    if not entry.given:
        return None
    workers = {_canonical(name): name for name in hosts.workers}
    standbys = []
    for item, name in _host_list(entry):
        if hosts.head is None:
            standbys.append(name)
        elif _canonical(name) in workers:
            standbys.append(workers[_canonical(name)])
        elif _canonical(name) != _canonical(hosts.head):
            choices = f"those are {listed(hosts.workers)}" if workers else "there are none"
            item.refuse(f"{name} is not one of the hosts that get a worker; {choices}")
    return tuple(standbys)

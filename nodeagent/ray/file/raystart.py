"""The options of `ray start` that a role's commands spell out."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from nodeagent import values
from nodeagent.jobfile.problems import MAX_PROBLEMS
from nodeagent.ray.file import rayflags
from nodeagent.ray.file.section import Section
from nodeagent.ray.file.shell import is_literal, simple_commands, without
from nodeagent.ray.plan import Ports
from nodeagent.textfile import nearest, shown_key
from nodeagent.values import BadValue

T = TypeVar("T")

_LOOPBACK = re.compile(r"127(\.[0-9]+){3}|localhost|::1")
_PORT_FLAG = re.compile(r"--([a-z-]+-)?port")


@dataclass(frozen=True, slots=True)
class RayStart:
    entry: Section
    flags: dict[str, str] = field(repr=False)

    def read(self, flag: str, reader: Callable[[object], T]) -> T | None:
        if flag not in self.flags:
            return None
        if not is_literal(self.flags[flag]):
            cause = "is known only when the command runs, so nodeagent plans as if it were left out"
            self.entry.warn(f"{flag} {cause}; write the value itself")
            return None
        try:
            return reader(self.flags[flag])
        except BadValue as error:
            self.entry.refuse(f"{flag} {error.message}")
            return None

    def ports(self) -> set[int]:
        """Every port that it names."""
        named = {
            int(port)
            for flag, value in self.flags.items()
            if _PORT_FLAG.fullmatch(flag) or flag == "--worker-port-list"
            for port in re.findall(r"\b[0-9]{1,5}\b", value)
        }
        low = self.flags.get("--min-worker-port", "10002")
        high = self.flags.get("--max-worker-port", "19999")
        if re.fullmatch("[0-9]{1,5} [0-9]{1,5}", f"{low} {high}") and int(low):
            named.update(range(int(low), int(high) + 1))
        return named


def ray_start_at(words: list[str]) -> int | None:
    for index, word in enumerate(words):
        if word.rpartition("/")[2] in ("ray", "ray.scripts.scripts"):
            after = words[index + 1 : index + 4]
            if after[:1] == ["start"] or ("start" in after and after[0].startswith("--logging")):
                return index
    return None


def find_ray_start(commands: Iterable[tuple[Section, str]]) -> RayStart | None:
    """The last one, since `ray stop` usually ends any before it."""
    found = None
    for entry, text in commands:
        for words in simple_commands(text):
            if (index := ray_start_at(words)) is not None:
                found = RayStart(entry, _flags(words[words.index("start", index) :]))
    return found


def without_removed_flags(entry: Section, text: str) -> str:
    """The command as today's Ray takes it."""
    before = _removed_in(text)
    mended = without(text, _removed_words) if before else text
    for flag in before:
        if flag in _removed_in(mended):
            entry.refuse(f"Ray no longer has {flag}, and would exit on it; remove it")
        else:
            entry.warn(f"{flag} is dropped: Ray no longer has it, and {rayflags.REMOVED[flag]}")
    return mended


def _removed_in(text: str) -> set[str]:
    found = (words[index] for words in simple_commands(text) for index in _removed_words(words))
    return {word.partition("=")[0] for word in found} & rayflags.REMOVED.keys()


def _removed_words(words: list[str]) -> set[int]:
    start, found = ray_start_at(words), set[int]()
    for index in range(start, len(words)) if start is not None else ():
        flag, equals, _ = words[index].partition("=")
        if flag in rayflags.REMOVED:
            following = words[index + 1 : index + 2]
            has_value = not equals and following and not following[0].startswith("--")
            found |= {index, index + 1} if has_value else {index}
    return found


def _flags(words: list[str]) -> dict[str, str]:
    flags = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            if not equals and not following.startswith("--"):
                value = following
            flags[flag] = value
    return flags


def head_ports(start: RayStart) -> Ports:
    usual = Ports()

    def port(flag: str, default: int) -> int:
        number = start.read(flag, _port)
        if number == 0:
            start.entry.warn(f"{flag}=0 becomes {default}, which stays the same after a takeover")
        return number or default

    ports = Ports(
        port("--port", usual.gcs),
        port("--dashboard-port", usual.dashboard),
        start.read("--dashboard-host", values.line) or usual.dashboard_host,
        port("--ray-client-server-port", usual.client),
    )
    if len({ports.gcs, ports.dashboard, ports.client}) < 3:
        cause = "--port, --dashboard-port and --ray-client-server-port must differ"
        start.entry.refuse(f"{cause}, and are {ports.gcs}, {ports.dashboard} and {ports.client}")
    return ports


def note_changes(start: RayStart, is_head: bool) -> None:
    """Warns of what nodeagent rewrites when the command runs."""
    entry, flags = start.entry, start.flags
    changes = rayflags.CHANGED_FOR_HEAD if is_head else rayflags.CHANGED_FOR_WORKER
    known = (*rayflags.SWITCHES, *rayflags.WITH_VALUES)
    for flag, value in list(flags.items())[:MAX_PROBLEMS]:
        if flag == "--node-ip-address" and _LOOPBACK.fullmatch(value):
            entry.refuse(
                "--node-ip-address keeps Ray off the network, but nodeagent runs Ray on each "
                "host's own address; remove the flag if Ray may listen there"
            )
        elif flag in changes and (is_head or flag != "--address" or "RAY_HEAD_IP" not in value):
            entry.warn(f"{flag} {changes[flag]}")
        elif flag not in known and is_literal(flag):
            near = nearest(flag, [each.lstrip("-").replace("-", "_") for each in known], 0.8)
            advice = f"; did you mean --{near.replace('_', '-')}?" if near else ""
            cause = f"Ray {rayflags.RAY_VERSION} has no flag {shown_key(flag)}, and exits on it"
            entry.warn(cause + advice)
    # Ray reads even those that are then replaced.
    for flag in (*rayflags.SHARED_PORTS, *(() if is_head else ("--port",))):
        if is_literal(flags.get(flag, "")):
            start.read(flag, _port_list if flag == "--worker-port-list" else _port)


def _port(value: object) -> int:
    return values.integer(value, 0, 65535)


def _port_list(value: object) -> list[int]:
    return [values.integer(port, 1024, 65535) for port in values.text(value).split(",")]

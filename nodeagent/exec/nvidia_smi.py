"""Reads what `nvidia-smi -q -x` and `nvidia-smi -L` print.

With a broken GPU in the host, nvidia-smi prints error lines amid its output, or stops half way. So
each `<gpu>` element is parsed by itself, and whatever is readable is kept.
"""

import re
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from nodeagent.errors import Reason
from nodeagent.exec.gpu_faults import ECC_ERRORS, how_to_reset, lost

_GPU_ELEMENT = re.compile(r"<gpu\s[^<>]*>(?:(?!<gpu\s).)*?</gpu>", re.DOTALL)
_BUS_ID = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})\.([0-7])", re.IGNORECASE)
_UNREACHABLE = re.compile(r"Unable to determine the device handle for [^\n<]*")
_ATTACHED = re.compile(r"<attached_gpus>([0-9]{1,4})<")
_LISTED_GPU = re.compile(r"GPU \d+: .* \(UUID: (GPU-[^)\s]+)\)")
_LISTED_INSTANCE = re.compile(r"\s+MIG (\S+)\s+Device\s+(\d{1,9}): \(UUID: (MIG-[^)\s]+)\)")
# The tags differ by driver version, and an average is not to be had of every GPU.
_POWER_DRAW = (
    "gpu_power_readings/average_power_draw",
    "gpu_power_readings/instant_power_draw",
    "gpu_power_readings/power_draw",
    "power_readings/power_draw",
)
_POWER_LIMIT = (
    "gpu_power_readings/current_power_limit",
    "power_readings/enforced_power_limit",
    "power_readings/power_limit",
)
_UNREADABLE_PROCESS = "<p><process_info><pid>?</pid><type>C</type></process_info></p>"
_UNCORRECTABLE = (
    "dram_uncorrectable",
    "sram_uncorrectable",
    "sram_uncorrectable_parity",
    "sram_uncorrectable_secded",
    "double_bit/total",
)


@dataclass(frozen=True, slots=True)
class MigInstance:
    """A MIG instance. Its UUID is only in the listing, under the same `index`."""

    index: int
    gpu_instance: int | None
    compute_instance: int | None
    memory_mib: int | None
    used_mib: int | None
    computing: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Card:
    """A physical GPU. A figure that nvidia-smi does not know is None."""

    uuid: str
    bus_id: str
    model: str
    minor: int | None
    memory_mib: int | None
    used_mib: int | None
    percent: int | None
    watts: int | None
    limit_watts: int | None
    computing: tuple[str, ...]
    mig_enabled: bool
    instances: tuple[MigInstance, ...]
    fault: Reason | None
    signs: tuple[str, ...]
    """The flags and counts that it shows, and that only a reset takes away."""
    absent_signs: tuple[str, ...]
    """Those of which it says for certain that it does not."""

    @property
    def needs_no_recovery(self) -> bool:
        """The driver says so itself, which older ones never do."""
        return "action" in self.absent_signs


@dataclass(frozen=True, slots=True)
class ListedInstance:
    uuid: str
    index: int
    profile: str


MigListing = dict[str, tuple[ListedInstance, ...]]
"""Each physical GPU's UUID, with its MIG instances."""


def parse_query(text: str) -> list[Card]:
    """The GPUs that `-q -x` describes in full."""
    cards = []
    for found in _GPU_ELEMENT.finditer(text):
        try:
            card = _card(found[0])
        except ElementTree.ParseError:
            continue
        if card is not None:
            cards.append(card)
    return cards


def is_garbled(text: str) -> bool:
    """A process's name reads as the start or the end of a GPU, so none can be told from it."""
    attached = _ATTACHED.search(text)
    return attached is not None and max(map(text.count, ("<gpu ", "</gpu>"))) > int(attached[1])


def parse_single(text: str) -> list[Card]:
    """The answer about one GPU, in which it is certain where the processes begin and end."""
    before, processes, after = _around_processes(text)
    return parse_query(before + re.sub("<(?=/?gpu[\\s>])", "?", processes) + after)


def parse_listing(text: str) -> MigListing:
    listing: MigListing = {}
    parent = None
    for line in text.splitlines():
        if gpu := _LISTED_GPU.match(line):
            parent = gpu[1]
            listing[parent] = ()
        elif (instance := _LISTED_INSTANCE.match(line)) and parent is not None:
            listing[parent] += (ListedInstance(instance[3], int(instance[2]), instance[1]),)
        elif line.startswith("GPU "):
            parent = None
    return listing


def unreachable_bus_ids(text: str) -> set[str]:
    """Where the driver knows of a GPU that it cannot talk to."""
    lines = _UNREACHABLE.findall(text)
    lines += [
        element.partition(">")[0]
        for element in _GPU_ELEMENT.findall(text)
        if "<uuid>GPU-" not in element
    ]
    return {bus_id for line in lines if (bus_id := bus_id_in(line))}


def _around_processes(text: str) -> tuple[str, str, str]:
    start, end = text.find("<processes>"), text.rfind("</processes>")
    if not 0 <= start < end:
        return text, "", ""
    end += len("</processes>")
    return text[:start], text[start:end], text[end:]


def _processes(section: str) -> list[Element]:
    try:
        listed = ElementTree.fromstring(_printable(section or "<processes/>"))
    except ElementTree.ParseError:
        listed = ElementTree.fromstring(_UNREADABLE_PROCESS)
    return [each for each in listed.iterfind("process_info") if _computes(each)]


def _card(element: str) -> Card | None:
    # Users write the names of processes, so those are kept apart from the GPU's own figures.
    before, section, after = _around_processes(element)
    gpu = ElementTree.fromstring(_printable(before + after))
    uuid = _text(gpu, "uuid")
    bus_id = bus_id_in(gpu.get("id", "")) or bus_id_in(_text(gpu, "pci/pci_bus_id"))
    if not uuid.startswith("GPU-") or bus_id is None:
        return None
    processes = _processes(section)
    signs = _signs(gpu)
    return Card(
        uuid=uuid,
        bus_id=bus_id,
        model=_text(gpu, "product_name") or "unknown",
        minor=_number(gpu, "minor_number"),
        memory_mib=_number(gpu, "fb_memory_usage/total"),
        used_mib=_number(gpu, "fb_memory_usage/used"),
        percent=_number(gpu, "utilization/gpu_util"),
        watts=_first_number(gpu, _POWER_DRAW),
        limit_watts=_first_number(gpu, _POWER_LIMIT),
        computing=tuple(map(_describe, processes)),
        mig_enabled=_text(gpu, "mig_mode/current_mig") == "Enabled",
        instances=tuple(
            _instance(device, index, processes)
            for device in gpu.iterfind("mig_devices/mig_device")
            if (index := _number(device, "index")) is not None
        ),
        fault=_fault(gpu, bus_id),
        signs=tuple(name for name, raised in signs.items() if raised),
        absent_signs=tuple(name for name, raised in signs.items() if raised is False),
    )


def _instance(device: Element, index: int, processes: list[Element]) -> MigInstance:
    def ids(element: Element) -> tuple[int | None, int | None]:
        return _number(element, "gpu_instance_id"), _number(element, "compute_instance_id")

    return MigInstance(
        index,
        *ids(device),
        memory_mib=_number(device, "fb_memory_usage/total"),
        used_mib=_number(device, "fb_memory_usage/used"),
        computing=tuple(_describe(each) for each in processes if ids(each) == ids(device)),
    )


def _fault(gpu: Element, bus_id: str) -> Reason | None:
    """The gravest comes first."""
    # A sick GPU's error stands in place of whichever figures could not be read.
    values = {(each.text or "").strip("[] ") for each in gpu.iter() if each.tag != "process_name"}
    it, reset = f"the GPU at {bus_id}", how_to_reset(bus_id)
    if "GPU is lost" in values:
        return lost(bus_id)
    if _flag(gpu, "remapped_rows/remapped_row_failure"):
        message = f"{it} could not remap a failed row of memory; have it replaced"
        return Reason("gpu_memory_failed", message)
    action = _text(gpu, "gpu_recovery_action")
    if "Reboot" in action:
        return Reason("gpu_reset_required", f"{it} needs its host rebooted")
    if (
        ("Reset" in action and "Drain" not in action)
        or "GPU requires reset" in values
        or _flag(gpu, "gpu_reset_status/reset_required")
    ):
        return Reason("gpu_reset_required", f"{it} needs a reset; {reset}")
    if _flag(gpu, "ecc_errors/aggregate/sram_threshold_exceeded"):
        message = f"{it} has had more uncorrectable SRAM errors than NVIDIA allows"
        return Reason("gpu_sram_worn", f"{message}; have it replaced")
    if "Drain" in action or _flag(gpu, "gpu_reset_status/drain_and_reset_recommended"):
        return Reason("gpu_reset_recommended", f"{it} takes no new work until a reset; {reset}")
    # Unlike a row that awaits remapping, such a page is still handed out.
    if _pages_pending(gpu) and _number(gpu, "retired_pages/double_bit_retirement/retired_count"):
        message = f"{it} has a failed page of memory that only a reset retires"
        return Reason("gpu_reset_recommended", f"{message}; {reset}")
    if _text(gpu, "compute_mode") == "Prohibited":
        message = f"{it} is in the compute mode Prohibited; run `nvidia-smi -c DEFAULT -i {bus_id}`"
        return Reason("gpu_prohibited", message)
    if fault := _fabric_fault(gpu, it):
        return fault
    if _uncorrectable_errors(gpu):
        message = f"{it} has had uncorrectable ECC errors since its last reset; {reset}"
        return Reason(ECC_ERRORS, message)
    return None


def _fabric_fault(gpu: Element, it: str) -> Reason | None:
    state, status = _text(gpu, "fabric/state"), _text(gpu, "fabric/status")
    remedy = "look at `systemctl status nvidia-fabricmanager`"
    if state in ("Not Started", "In Progress"):
        message = f"{it} has not joined the NVLink fabric ({state}), so CUDA cannot start"
        return Reason("fabric_not_ready", f"{message}; {remedy}")
    if state != "Completed":
        return None
    if "success" not in status.lower() and status.strip("[]") not in ("", "N/A", "Not Supported"):
        message = f"{it} failed to join the NVLink fabric ({status[:60]})"
        return Reason("fabric_unhealthy", f"{message}; {remedy}")
    # Older drivers give no summary. Less bandwidth, or a route under repair, breaks no job.
    summary = _text(gpu, "fabric/health/summary")
    if summary == "Unhealthy" or _text(gpu, "fabric/health/route_unhealthy") == "True":
        message = f"{it} has an unhealthy NVLink fabric"
        return Reason("fabric_unhealthy", f"{message}; {remedy} and `nvidia-smi -q`")
    return None


def _signs(gpu: Element) -> dict[str, bool | None]:
    """What stays raised until a reset. None where nvidia-smi does not say."""
    action, errors = _text(gpu, "gpu_recovery_action"), _uncorrectable_errors(gpu)
    asks = any(word in action for word in ("Reset", "Reboot", "Drain"))
    return {
        "action": asks if asks or action == "None" else None,
        "reset": _flag(gpu, "gpu_reset_status/reset_required"),
        "drain": _flag(gpu, "gpu_reset_status/drain_and_reset_recommended"),
        "rows": _flag(gpu, "remapped_rows/remapped_row_pending"),
        "pages": _pages_pending(gpu),
        "errors": None if errors is None else errors > 0,
    }


def _pages_pending(gpu: Element) -> bool | None:
    pending = _flag(gpu, "retired_pages/pending_retirement")
    return _flag(gpu, "retired_pages/pending_blacklist") if pending is None else pending


def _uncorrectable_errors(gpu: Element) -> int | None:
    """Since the last reset. The aggregate counts are for life, and include what was mended."""
    counts = [_number(gpu, f"ecc_errors/volatile/{name}") for name in _UNCORRECTABLE]
    return max((count for count in counts if count is not None), default=None)


def _computes(process: Element) -> bool:
    # C is compute, M is MPS and G is graphics. Browsers and desktops show as C+G, and would keep a
    # workstation's GPU busy for ever.
    kinds = set(_text(process, "type").split("+"))
    return bool(kinds & {"C", "M"}) and "G" not in kinds


def _describe(process: Element) -> str:
    return f"{_text(process, 'process_name') or 'unknown'} (pid {_text(process, 'pid')})"


def pid_in(described: str) -> int:
    """Of one of `computing`. 0 if the driver did not tell."""
    found = re.search(r"\(pid (\d+)\)$", described)
    return int(found[1]) if found else 0


def bus_id_in(text: str) -> str | None:
    """In one spelling, which sorts in bus order."""
    found = _BUS_ID.search(text)
    if found is None:
        return None
    return f"{int(found[1], 16):08X}:{found[2]}:{found[3]}.{found[4]}".upper()


def _printable(element: str) -> str:
    """A process chooses its own name, which must not be able to make its GPU unreadable."""

    def clean(found: re.Match[str]) -> str:
        name = re.sub(r"[<\x00-\x1f\ufffe\uffff]|]]>|&(?!(amp|lt|gt|quot|apos);)", "?", found[1])
        return f"<process_name>{name}</process_name>"

    # Past the last closing tag, each opening one would be scanned to the end in vain.
    named, closer, rest = element.rpartition("</process_name>")
    return re.sub(r"(?s)<process_name>(.*?)</process_name>", clean, named + closer) + rest


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _flag(element: Element, path: str) -> bool | None:
    return {"Yes": True, "No": False}.get(_text(element, path))


def _first_number(element: Element, paths: tuple[str, ...]) -> int | None:
    return next((it for path in paths if (it := _number(element, path)) is not None), None)


def _number(element: Element, path: str) -> int | None:
    found = re.match(r"[0-9]{1,12}(?![0-9])", _text(element, path))
    return int(found[0]) if found else None

"""What the round trips between hosts show: TCP, UDP, MTU and clocks."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from nodeagent.doctor.findings import Finding, or_else, problem, warning
from nodeagent.doctor.records import PeerPath
from nodeagent.net.address import Address
from nodeagent.net.datagrams import MAX_DATAGRAM
from nodeagent.wording import count, listed

# The ledger's heartbeat.
SLOW_ROUND_TRIP = 0.1
MAX_CLOCK_ERROR = 1.0


@dataclass(frozen=True, slots=True)
class Trip:
    source: str
    target: str
    path: PeerPath


def check_network(trips: list[Trip], addresses: Mapping[str, Address]) -> Iterator[Finding]:
    """Hosts are named, not numbered."""
    if not trips:
        return
    tcp, udp = [trip.path.tcp for trip in trips], [trip.path.udp for trip in trips]
    yield from or_else("tcp", _tcp(trips, addresses), _round_trips(tcp))
    yield from or_else("udp", _udp(trips, addresses), _round_trips(udp))
    mtus = sorted({trip.path.mtu for trip in trips if trip.path.mtu})
    passed = any(trip.path.large_tcp for trip in trips)
    fine = f"Large packets pass; the MTU is {listed(map(str, mtus)) or 'unknown'}."
    yield from or_else("mtu", _mtu(trips), fine if passed else None)
    errors = _clock_errors(trips)
    spread = max(errors.values(), default=0) - min(errors.values(), default=0)
    agreed = f"The clocks agree to within {_duration(spread)}."
    yield from or_else("clock", _clocks(errors), agreed if errors else None)


def _duration(seconds: float) -> str:
    for unit, name in ((86400, "days"), (3600, "h"), (60, "min"), (1, "s")):
        if seconds >= unit:
            return f"{seconds / unit:.1f} {name}"
    return f"{seconds * 1000:.1f} ms"


def _round_trips(times: list[float | None]) -> str:
    slowest = _duration(max(filter(None, times), default=0))
    return f"{count(len(times), 'round trip')} between hosts; the slowest took {slowest}."


def _ends(trips: list[Trip]) -> Counter[str]:
    return Counter([trip.target for trip in trips] + [trip.source for trip in trips])


def _by_culprit(
    trips: list[Trip], faulty: Iterable[Trip]
) -> Iterator[tuple[str, list[str], list[Trip]]]:
    """The host with the largest share of faulty trips, its partners and those trips; and so on.

    A share and not a count, since the asker may be on far more trips than any other host.
    """
    made, left = _ends(trips), list(faulty)
    while left:
        shares = {host: number / made[host] for host, number in _ends(left).items()}
        host = max(shares, key=shares.__getitem__)
        own = [trip for trip in left if host in (trip.source, trip.target)]
        left = [trip for trip in left if host not in (trip.source, trip.target)]
        yield host, sorted({end for t in own for end in (t.source, t.target)} - {host}), own


def _ports(trips: list[Trip], addresses: Mapping[str, Address]) -> str:
    return listed(sorted({str(addresses[trip.target].port) for trip in trips}))


def _tcp(trips: list[Trip], addresses: Mapping[str, Address]) -> Iterator[Finding]:
    for host, others, own in _by_culprit(trips, (trip for trip in trips if trip.path.tcp is None)):
        inward = sorted(trip.source for trip in own if trip.target == host)
        outward = sorted(trip.target for trip in own if trip.source == host)
        ways = [f"from {listed(inward)} to {host}"] if inward else []
        ways += [f"from {host} to {listed(outward)}"] if outward else []
        yield problem(
            "tcp",
            "tcp_blocked",
            f"TCP fails {', and '.join(ways)}. {own[0].path.tcp_fault}",
            f"Open TCP port {_ports(own, addresses)} in the firewalls on the way. If "
            f"{addresses[host].host} is the wrong address for {host}, set `advertise` there.",
            [host, *others],
        )
    slow = [trip for trip in trips if min(trip.path.tcp or 0, trip.path.udp or 0) > SLOW_ROUND_TRIP]
    # The two ends measure at different moments, and one busy moment is no slow path.
    slow_ways = {(trip.source, trip.target) for trip in slow}
    mutual = (trip for trip in slow if (trip.target, trip.source) in slow_ways)
    for host, others, own in _by_culprit(trips, mutual):
        worst = _duration(max(trip.path.tcp or 0 for trip in own))
        yield warning(
            "tcp",
            "slow_path",
            f"A round trip between {host} and {listed(others)} takes up to {worst}, which can "
            "cause needless elections.",
            f"Look for a full link or a starved CPU on {host}. A cluster belongs on one site.",
            [host, *others],
        )


def _udp(trips: list[Trip], addresses: Mapping[str, Address]) -> Iterator[Finding]:
    for host, others, own in _by_culprit(trips, (trip for trip in trips if trip.path.udp is None)):
        yield problem(
            "udp",
            "udp_blocked",
            f"UDP does not pass between {host} and {listed(others)}, so failures are noticed late.",
            f"Open UDP port {_ports(own, addresses)} in both directions.",
            [host, *others],
        )


def _loses_large_packets(path: PeerPath) -> bool:
    return (path.tcp is not None and not path.large_tcp) or (
        path.udp is not None and not path.large_udp
    )


def _mtu(trips: list[Trip]) -> Iterator[Finding]:
    for host, others, own in _by_culprit(trips, (t for t in trips if _loses_large_packets(t.path))):
        datagrams = any(trip.path.udp is not None and not trip.path.large_udp for trip in own)
        lost = f"datagrams of {MAX_DATAGRAM} bytes" if datagrams else "full-sized ones"
        mtus = listed(sorted({str(trip.path.mtu or "unknown") for trip in own}))
        yield problem(
            "mtu",
            "mtu_black_hole",
            f"Small packets pass between {host} and {listed(others)}, but {lost} are lost. "
            f"The hosts take the MTU to be {mtus}.",
            "Raise the MTU of the switch or tunnel between them, or lower the hosts' with "
            "`ip link set DEVICE mtu N`. `ping -M do -s SIZE` finds what passes.",
            [host, *others],
        )
    mtu = {(trip.source, trip.target): trip.path.mtu for trip in trips if trip.path.mtu}
    uneven = [
        t for t in trips if t.path.mtu and mtu.get((t.target, t.source), t.path.mtu) != t.path.mtu
    ]
    for host, others, own in _by_culprit(trips, uneven):
        mine = listed(sorted({str(trip.path.mtu) for trip in own if trip.source == host}))
        theirs = listed(sorted({str(trip.path.mtu) for trip in own if trip.target == host}))
        yield warning(
            "mtu",
            "mtu_differs",
            f"The MTU is {mine} on {host} but {theirs} on {listed(others)}, which can stall "
            "jobs' own traffic.",
            "Give every host on a network the same MTU, with `ip link set DEVICE mtu N`.",
            [host, *others],
        )


def _clock_errors(trips: list[Trip]) -> dict[str, float]:
    """How far each clock is ahead of most others, less what the measurement cannot tell."""
    # For each host: a partner, and how far the host is ahead of it.
    readings: dict[str, list[tuple[str, float]]] = defaultdict(list)
    for trip in trips:
        if (ahead := trip.path.clock_ahead) is not None:
            if (doubt := (trip.path.tcp or 0) / 2) > SLOW_ROUND_TRIP:
                ahead = max(ahead - doubt, 0) + min(ahead + doubt, 0)
            readings[trip.target].append((trip.source, ahead))
            readings[trip.source].append((trip.target, -ahead))
    # A few partners may all be wrong. So every clock is set against one, outwards from the host
    # with the most readings, and then all of them vote.
    offsets = {max(readings, key=lambda host: len(readings[host])): 0.0} if readings else {}
    while nearest := {
        host: statistics.median(known)
        for host, each in readings.items()
        if host not in offsets
        and (known := [offsets[other] + ahead for other, ahead in each if other in offsets])
    }:
        offsets |= nearest
    middle = statistics.median(offsets.values() or [0])
    return {host: offset - middle for host, offset in offsets.items()}


def _clocks(errors: Mapping[str, float]) -> Iterator[Finding]:
    # With two hosts nothing says which is right, so each is shown against the other.
    scale = 2 if len(errors) == 2 else 1
    wrong = {h: e * scale for h, e in sorted(errors.items()) if abs(e) * scale > MAX_CLOCK_ERROR}
    if wrong:
        each = (
            f"{_duration(abs(error))} {'ahead' if error > 0 else 'behind'} on {host}"
            for host, error in wrong.items()
        )
        yield warning(
            "clock",
            "clock_skew",
            f"The clock is {listed(each)}. Leases do not depend on it, but the times shown do.",
            "Run `timedatectl set-ntp true` there, or install chrony.",
            wrong,
        )

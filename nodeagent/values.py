"""Single values as people type them: text, numbers, switches, sizes, durations and times.

Each reader takes a typed JSON value or the string that a flag gives, and raises BadValue.
"""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from fractions import Fraction

from nodeagent.textfile import ODD_SPACES, shown

MAX_SIZE = 1 << 50
MAX_DURATION = 3650 * 86400
MIN_BARE_SIZE = 1 << 20
"""Someone who writes a smaller number with no unit means megabytes or gigabytes."""

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SIZE = re.compile(rf"({_NUMBER}) ?(?:([kmgtp])i?b?|(b|bytes?))?")
_DURATION_PART = re.compile(rf"({_NUMBER}) ?([a-z]+) ?")
_CLOCK = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,5}):([0-5][0-9]):([0-5][0-9])")
_DATE = re.compile(
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
    r"(?:[t ][0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?(?:z|[+-][0-9]{2}(?::?[0-9]{2})?)?)?"
)
_SECONDS_IN = {
    name: Fraction(seconds)
    for names, seconds in (
        ("ms msec millisecond milliseconds", "0.001"),
        ("s sec secs second seconds", "1"),
        ("m min mins minute minutes", "60"),
        ("h hr hrs hour hours", "3600"),
        ("d day days", "86400"),
        ("w week weeks", "604800"),
    )
    for name in names.split()
}
_SWITCH = {"true": True, "yes": True, "on": True, "1": True}
_SWITCH |= {"false": False, "no": False, "off": False, "0": False}


class BadValue(ValueError):
    """`entry` is the index or key at fault, when the value is a list or a map."""

    def __init__(self, message: str, entry: int | str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.entry = entry


class BadEntries(BadValue):
    """Every fault of one list or map."""

    def __init__(self, faults: list[BadValue]) -> None:
        super().__init__(faults[0].message, faults[0].entry)
        self.faults = faults


def as_list(value: object) -> Sequence[object]:
    """A single value is a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def text(value: object) -> str:
    """Exactly what was given. No error quotes it, so this is safe for secrets."""
    if isinstance(value, str):
        if "\0" in value:
            raise BadValue("has a NUL character")
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise BadValue("is not valid Unicode text")
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        if abs(value) > 1e300 or not math.isfinite(value):
            raise BadValue("is not a finite number of a usable size")
        return str(value)
    if value is None:
        raise BadValue("is empty or null; put it in quotes if it is meant as text")
    found = "a list" if isinstance(value, list | tuple) else "a map"
    raise BadValue(f"must be a single value, not {found}; put it in quotes if it is text")


def line(value: object, longest: int = 4096) -> str:
    """Printable text on one line, without the white space around it."""
    result = text(value).strip()
    if not result:
        raise BadValue("is empty")
    if len(result) > longest:
        raise BadValue(f"is longer than {longest} characters")
    # Joiners are part of ordinary spelling in Persian, in Indic scripts and in emoji.
    if (
        not result.isprintable()
        and not re.sub("(?<=[^ -~])[\u200c\u200d]", "", result).isprintable()
    ):
        raise BadValue(f"{shown(result)} has a control or invisible character")
    return result


def phrase(value: object, longest: int) -> str:
    """A line for people to read and retype, where a space is a space however it was pasted."""
    return line(re.sub(f"[{ODD_SPACES}]", " ", text(value)), longest)


def matching(pattern: str, wanted: str, longest: int = 256) -> Callable[[object], str]:
    """A reader of one line that matches `pattern`, which `wanted` puts in words."""

    def read(value: object) -> str:
        result = line(value, longest)
        if not re.fullmatch(pattern, result):
            raise BadValue(f"must be {wanted}, not {shown(result)}")
        return result

    return read


def _folded(value: object) -> str:
    return " ".join(text(value).lower().split())


def choice(value: object, choices: Sequence[str]) -> str:
    result = _folded(value).replace("_", "-")
    if result not in choices:
        listed = f"{', '.join(choices[:-1])} or {choices[-1]}"
        raise BadValue(f"must be {listed}, not {shown(text(value))}")
    return result


def switch(value: object) -> bool:
    result = _SWITCH.get(_folded(value))
    if result is None:
        raise BadValue(f"must be true or false, not {shown(text(value))}")
    return result


def integer(value: object, least: int, most: int) -> int:
    """Always decimal: a leading zero does not make it octal, as it would in YAML 1.1."""
    # "1.000" is left out because it is a thousand in much of the world.
    match = re.fullmatch(r"([+-]?[0-9]{1,20})(\.00?)?", _folded(value))
    if not match or not least <= int(match[1]) <= most:
        raise BadValue(f"must be a whole number from {least} to {most}, not {shown(text(value))}")
    return int(match[1])


def number(value: object, least: float, most: float) -> float:
    typed = _folded(value)
    if (
        not re.fullmatch(rf"[+-]?{_NUMBER}(e[+-]?[0-9]+)?", typed)
        or not least <= float(typed) <= most
    ):
        advice = "; write decimals with a point" if "," in typed else ""
        raise BadValue(f"must be a number from {least:g} to {most:g}, not {shown(typed)}{advice}")
    return float(typed)


def size(value: object, least: int = 1) -> int:
    """Bytes. Units are binary however they are spelled, as in Docker."""
    match = _SIZE.fullmatch(_folded(value))
    if not match:
        raise BadValue(f"{shown(text(value))} is not a size; write one such as 512M, 8G or 1.5GiB")
    digits, prefix, in_bytes = match.groups()
    result = int(Fraction(digits) * (1024 ** ("kmgtp".index(prefix) + 1) if prefix else 1))
    if not prefix and not in_bytes and 0 < Fraction(digits) < MIN_BARE_SIZE:
        raise BadValue(f"{digits} would mean {digits} bytes; add a unit, as {digits}M or {digits}G")
    if not least <= result <= MAX_SIZE:
        limits = f"{format_size(least)} to {format_size(MAX_SIZE)}"
        raise BadValue(f"must be from {limits}, not {shown(text(value))}")
    return result


def duration(value: object, least: float = 0.0) -> float:
    """Seconds."""
    seconds = _seconds(_folded(value))
    if seconds is None:
        advice = "write one such as 90s, 15m, 1h30m or 2d"
        raise BadValue(f"{shown(text(value))} is not a duration; {advice}")
    if not least <= float(seconds) <= MAX_DURATION:
        limits = f"{format_duration(least)} to {format_duration(MAX_DURATION)}"
        raise BadValue(f"must be from {limits}, not {shown(text(value))}")
    return float(seconds)


def moment(value: object, now: float) -> float:
    """Seconds since the epoch, from a duration before `now`, a date, or a date and a time.

    One with no offset is in this process's time zone.
    """
    typed = _folded(value)
    if _DATE.fullmatch(typed):
        try:
            seconds = datetime.fromisoformat(typed.upper()).timestamp()
            # An offset can take it beyond the years that a date can have.
            return datetime.fromtimestamp(seconds, UTC).timestamp()
        except (ValueError, OverflowError) as error:
            raise BadValue(f"{shown(text(value))} is not a time: {error}") from None
    # With no unit, 2026 may be a year and 10:30:00 a time of day.
    if not typed[-1:].isalpha() or _seconds(typed) is None:
        advice = "write how long ago, as 2h or 7d, or when, as 2026-03-01 or 2026-03-01T14:30:00Z"
        raise BadValue(f"{shown(text(value))} is not a time; {advice}")
    return now - duration(value)


def _seconds(typed: str) -> Fraction | None:
    if re.fullmatch(_NUMBER, typed):
        return Fraction(typed)
    if clock := _CLOCK.fullmatch(typed):
        days, hours, minutes, seconds = map(int, clock.groups("0"))
        return Fraction(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    counts: dict[Fraction, Fraction] = {}
    offset = 0
    while part := _DURATION_PART.match(typed, offset):
        unit = _SECONDS_IN.get(part[2])
        if unit is None or unit in counts:
            return None
        counts[unit] = Fraction(part[1])
        offset = part.end()
    if not counts or offset < len(typed):
        return None
    return sum((unit * count for unit, count in counts.items()), Fraction(0))


def format_size(count: int) -> str:
    """Exact, so that `size` reads it back unchanged."""
    for power in range(5, 0, -1):
        amount = Fraction(count, 1024**power)
        if amount >= 1 and amount.denominator <= 4:
            digits = str(float(amount)).removesuffix(".0")
            return f"{digits}{'KMGTP'[power - 1]}iB"
    return f"{count}B"


def format_duration(seconds: float) -> str:
    """To the millisecond, in a form that `duration` reads."""
    left = round(seconds * 1000)
    parts = []
    for name in ("d", "h", "m", "s", "ms"):
        count, left = divmod(left, int(_SECONDS_IN[name] * 1000))
        if count:
            parts.append(f"{count}{name}")
    return "".join(parts) or "0s"

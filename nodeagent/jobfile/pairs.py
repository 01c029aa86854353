"""Environment variables and labels, given as a map or as a list of NAME=VALUE.

No message here quotes a variable's value, nor anything that may be one typed in the wrong place.
"""

import re
from collections.abc import Iterator, Mapping

from nodeagent import values
from nodeagent.values import BadEntries, BadValue

MAX_VARIABLE_BYTES = 128 * 1024 - 1
"""Linux refuses to start a program with a longer NAME=VALUE."""

label_name = values.matching(
    r"[A-Za-z0-9_][A-Za-z0-9_./-]{0,127}", "a label's name, of letters, digits and . _ - /"
)


def environment(value: object, inherited: Mapping[str, str] | None = None) -> dict[str, str]:
    """A bare NAME in a list takes its value from `inherited`. The last of a name wins."""
    result, faults = {}, []
    for position, (entry, name, given) in enumerate(_entries(value), 1):
        try:
            if given is None and isinstance(entry, int):
                given = _inherit(name, position, inherited)
            if given is not None:
                result[name] = variable(name, given)
        except BadValue as error:
            faults.append(BadValue(error.message, entry))
    if faults:
        raise BadEntries(faults)
    return result


def variable(name: str, value: object) -> str:
    if not name:
        raise BadValue("a variable has no name")
    if "=" in name or " " in name or not name.isprintable():
        fault = "has =" if "=" in name else "has a space or an invisible character"
        raise BadValue(f"the name that starts {_start(name)!r} {fault}")
    try:
        text = values.text(value)
        if len(f"{name}={text}".encode()) > MAX_VARIABLE_BYTES:
            raise BadValue("is over 128 KiB, which is the most Linux passes")
    except BadValue as error:
        raise BadValue(f"the value of {_start(name)} {error.message}") from None
    return text


def _start(name: str) -> str:
    """As much of a name as cannot be a value."""
    return re.split(r"[^\w.-]", name[:60])[0]


def _inherit(name: str, position: int, inherited: Mapping[str, str] | None) -> str:
    if inherited is not None and name in inherited:
        return inherited[name]
    what = name if re.fullmatch(r"[A-Z_][A-Z0-9_]{0,60}", name) else f"entry {position}"
    unset = "" if inherited is None else " and is not set in your environment"
    raise BadValue(f"{what} has no value{unset}; write NAME=VALUE")


def labels(value: object) -> dict[str, str]:
    if isinstance(value, str):
        value = [part for part in value.split(",") if part.strip()]
    result: dict[str, str] = {}
    faults = []
    for entry, name, given in _entries(value):
        try:
            name = label_name(name)
            text = _label_value(name, given)
            if result.setdefault(name, text) != text:
                raise BadValue(f"{name} is given two values, and a host has only one")
        except BadValue as error:
            faults.append(BadValue(error.message, entry))
    if faults:
        raise BadEntries(faults)
    return result


def _label_value(name: str, given: object) -> str:
    if given is None:
        raise BadValue(f"{name} has no value; write {name}=VALUE")
    try:
        text = values.phrase(given, 256)
    except BadValue as error:
        raise BadValue(f"the value of {name} {error.message}") from None
    if "=" in text:
        raise BadValue(f"the value of {name} has =; give each label an entry of its own")
    return text


def _entries(value: object) -> Iterator[tuple[int | str, str, object]]:
    if isinstance(value, Mapping):
        for name, given in value.items():
            yield str(name), str(name), given
        return
    # YAML folds lines that lack their dashes into one string, which would make one variable.
    if isinstance(value, str) and re.search(r"[\s,]\w+=", value):
        raise BadValue("has several NAME=VALUE in one string; make it a list or a map")
    for index, item in enumerate(values.as_list(value)):
        if not isinstance(item, str):
            advice = "write a map with no dashes, or a list of NAME=VALUE"
            raise BadValue(f"entry {index + 1} is not NAME=VALUE; {advice}", index)
        name, equals, text = item.partition("=")
        yield index, name, text if equals else None

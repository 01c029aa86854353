"""A job's list of hosts: node names and IP addresses."""

import contextlib
import ipaddress
import re

from nodeagent import values
from nodeagent.textfile import shown
from nodeagent.values import BadEntries, BadValue


def host_list(value: object) -> tuple[str, ...]:
    """A list, or one string with commas or spaces between the hosts."""
    hosts: list[str] = []
    faults = []
    for index, entry in enumerate(values.as_list(value)):
        try:
            hosts += map(_host, values.text(entry).replace(",", " ").split())
        except BadValue as error:
            faults.append(BadValue(error.message, index))
    if faults:
        raise BadEntries(faults)
    # An unset shell variable must not open every host to the job.
    if not hosts:
        raise BadValue("names no host; leave it out to allow every host")
    return tuple(dict.fromkeys(hosts))


def _host(word: str) -> str:
    with contextlib.suppress(ValueError):
        # An address is matched as text, and IPv6 has many spellings.
        if "%" not in word:
            return str(ipaddress.ip_address(word))
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", word):
        raise BadValue(f"{shown(word)} is neither a node's name nor an IP address with no port")
    return word

"""Lists this host's interfaces, in a process of its own: pyroute2 would cost the agent 9 MiB."""

import json
import subprocess
import sys

from nodeagent.own_python import own_python

ANSWER_SECONDS = 30.0
_IFF_UP = 1


def interface_hosts() -> list[tuple[str, str]]:
    """The name and address of each interface that is up, IPv4 first. Blocks, or raises OSError."""
    try:
        done = subprocess.run(
            [*own_python(), __file__],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=ANSWER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"no answer in {ANSWER_SECONDS:g} s") from None
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(last_line or f"exit code {done.returncode}")
    found = [(name, host) for name, host in json.loads(done.stdout)]
    return sorted(found, key=lambda entry: ":" in entry[1])


def _ask_kernel() -> list[tuple[str, str]]:
    from pyroute2 import IPRoute

    with IPRoute() as netlink:
        names = {
            link["index"]: link.get_attr("IFLA_IFNAME")
            for link in netlink.get_links()
            if link["flags"] & _IFF_UP
        }
        return [
            (names[entry["index"]], host)
            for entry in netlink.get_addr()
            if (host := entry.get_attr("IFA_LOCAL") or entry.get_attr("IFA_ADDRESS"))
            if entry["index"] in names
        ]


if __name__ == "__main__":
    json.dump(_ask_kernel(), sys.stdout)

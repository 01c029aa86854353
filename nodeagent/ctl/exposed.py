"""Where a service's exposed ports are, in words."""

from nodeagent.client.records import JobInfo
from nodeagent.wording import listed

ADDRESSES_SHOWN = 5


def exposed_ports(job: JobInfo) -> list[str]:
    return [
        f"Port {it.port} leads to a ready copy's {it.task_port}, "
        f"at {listed(it.addresses, ADDRESSES_SHOWN)}."
        for it in job.expose
        if it.addresses
    ]


def port_faults(job: JobInfo) -> list[str]:
    return list(dict.fromkeys(fault.message for it in job.expose for fault in it.faults))

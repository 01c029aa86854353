"""What an agent offers its API once it is in a cluster."""

from dataclasses import dataclass

from nodeagent.daemon.cluster import Cluster
from nodeagent.daemon.host_faults import HostFaults
from nodeagent.daemon.key_store import KeyStore
from nodeagent.daemon.logs import Logs
from nodeagent.daemon.ports import PortStreams
from nodeagent.daemon.results import Results
from nodeagent.daemon.sessions import Sessions
from nodeagent.daemon.sshd import SshdPreparer
from nodeagent.daemon.status import StatusReader
from nodeagent.daemon.uploads import Uploads


@dataclass(frozen=True, slots=True)
class Services:
    cluster: Cluster
    status: StatusReader
    keys: KeyStore
    logs: Logs
    results: Results
    sessions: Sessions
    ports: PortStreams
    sshd: SshdPreparer
    uploads: Uploads
    faults: HostFaults

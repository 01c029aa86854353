"""Whether other hosts can be reached, with no agent at either end.

A connection that its kernel refuses shows a host as well as one that is accepted. One that a
firewall on the way rejects gives the same error, but by ICMP, and shows nothing.
"""

import _socket
import errno
import marshal
import select

from nodeagent import clock
from nodeagent.exec.keeper import records
from nodeagent.exec.keeper.permit import is_enough

PROBE_SECONDS = 1.0
_RECEIVE_ERRORS = {
    _socket.AF_INET: (_socket.IPPROTO_IP, 11),  # IP_RECVERR
    _socket.AF_INET6: (_socket.IPPROTO_IPV6, 25),  # IPV6_RECVERR
}

PeerAddress = tuple[int, str, int]
"""Its `joined` number, address and port."""


def write_peers(path: str, as_of: tuple[int, int], own_ip: str, peers: list[PeerAddress]) -> None:
    """`as_of` is the ledger's generation and index."""
    records.replace_file(path, marshal.dumps((as_of, own_ip, peers), 4))


class PeerProbe:
    """The hosts that were in the cluster when the attempt was placed, and still are."""

    def __init__(self, plan: records.KeeperPlan) -> None:
        self._plan, self._as_of = plan, plan.peers_as_of
        self._addresses = list(plan.peers)
        self._source = _if_local(plan.own_ip)

    def probe(self) -> tuple[int, int]:
        """How many there are, and how many answered before that was known to be enough."""
        self._refresh()
        poll, waiting, answers = select.poll(), {}, 0
        try:
            for ip, port in self._addresses:
                if link := self._dial(ip, port):
                    waiting[link.fileno()] = link
                    poll.register(link.fileno(), select.POLLOUT)
            give_up_at = clock.now() + PROBE_SECONDS
            while (left := give_up_at - clock.now()) > 0:
                if is_enough(len(self._addresses), answers):
                    break
                for descriptor, _ in poll.poll(left * 1000):
                    poll.unregister(descriptor)
                    if _was_answered(waiting[descriptor]):
                        answers += 1
        finally:
            for link in waiting.values():
                link.close()
        return len(self._addresses), answers

    def _refresh(self) -> None:
        try:
            with open(self._plan.peers_path, "rb", buffering=0) as file:
                as_of, own_ip, members = marshal.loads(file.read())
        except (OSError, ValueError, EOFError):
            return
        if as_of > self._as_of:
            self._as_of, self._source = as_of, _if_local(own_ip)
            membership = self._plan.membership
            self._addresses = [(ip, port) for joined, ip, port in members if joined <= membership]

    def _dial(self, ip: str, port: int) -> "_socket.socket | None":
        try:
            link = _socket.socket(_family(ip), _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
        except OSError:
            return None
        try:
            link.setsockopt(*_RECEIVE_ERRORS[link.family], 1)
            # The peer knows this host by that address, and must see that it has called.
            if self._source and _family(self._source) == link.family:
                link.bind((self._source, 0))
            link.connect((ip, port))
        except BlockingIOError:
            return link
        except OSError:
            link.close()
            return None
        return link


def _was_answered(link: _socket.socket) -> bool:
    error = link.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)
    if error != errno.ECONNREFUSED:
        return not error
    try:
        link.recvmsg(0, 0, _socket.MSG_ERRQUEUE)
    except OSError as failure:
        return isinstance(failure, BlockingIOError)
    return False


def _family(ip: str) -> int:
    return _socket.AF_INET6 if ":" in ip else _socket.AF_INET


def _if_local(ip: str) -> str:
    """Empty behind NAT, where the address is given to packets after they have left."""
    try:
        probe = _socket.socket(_family(ip), _socket.SOCK_DGRAM)
        try:
            probe.bind((ip, 0))
        finally:
            probe.close()
    except OSError:
        return ""
    return ip

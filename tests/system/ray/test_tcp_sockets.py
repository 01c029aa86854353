"""Listing and aborting sockets, on a host of the test bed."""

import errno
import os
import socket

import pytest

from nodeagent.exec.tcp_sockets import (
    CONNECTED_OR_CONNECTING,
    LISTENING,
    inodes_held_by,
    tcp_sockets,
)


def listed(host, states):
    return host.call(lambda: list(tcp_sockets(states)))


def test_listeners_are_listed_with_their_addresses_and_owner(network):
    host = network.add_host()
    with (
        host.call(socket.create_server, ("0.0.0.0", 8000)),
        host.call(lambda: socket.create_server(("::1", 8001), family=socket.AF_INET6)),
    ):
        found = listed(host, LISTENING)
        assert [(str(each.ip), each.port) for each in found] == [("0.0.0.0", 8000), ("::1", 8001)]
        assert {each.inode for each in found} <= inodes_held_by([os.getpid()])
        assert not {each.inode for each in found} & inodes_held_by([os.getppid()])


@pytest.mark.parametrize("family, prefix", [(socket.AF_INET, ""), (socket.AF_INET6, "::ffff:")])
def test_a_connection_to_a_silent_host_can_be_aborted(network, family, prefix):
    host, silent = network.add_hosts(2)
    silent.refuse_new_connections()
    with host.call(socket.socket, family) as caller:
        caller.setblocking(False)
        assert caller.connect_ex((prefix + silent.address, 80)) == errno.EINPROGRESS
        (found,) = listed(host, CONNECTED_OR_CONNECTING)
        assert str(found.peer_ip) == silent.address
        host.call(found.abort)
        assert caller.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNABORTED

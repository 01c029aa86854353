"""Who gets through a local port, on a Linux that plays macOS or WSL 2."""

import sys

import pytest

from tests.system.testbed.interior import ROOT
from tests.test_portability import NOT_LINUX

SERVER = """
import asyncio, os, sys
from nodeagent.client.local_port import LocalPort

if sys.argv[1]:
    os.uname = lambda: os.uname_result(("Linux", "laptop", sys.argv[1], "", ""))

async def greet(connection):
    connection.send(b"welcome")

with LocalPort(0) as here:
    print(here.port, flush=True)
    asyncio.run(here.serve(greet, lambda text: print(text, flush=True)))
"""
CALLER = """
import socket, sys

def answer(caller):
    try:
        return caller.recv(7).decode()
    except ConnectionResetError:
        return "reset"

def call(ip):
    caller = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, sys.argv[2].encode())
    caller.connect_ex((ip, int(sys.argv[1])))
    return caller

print(*{answer(it) for it in [call(ip) for ip in sys.argv[3:] * 10]})
"""
WSL_2 = "6.6.87.2-microsoft-standard-WSL2"
MIRRORED = """
table ip mirrored {
    chain inward { type nat hook prerouting priority -100; tcp dport %d dnat to 127.0.0.1; }
}
"""


def serve(person, path, release="", **env):
    server = person.spawn(sys.executable, "-c", SERVER, release, env={"PYTHONPATH": path} | env)
    return server, int(server.stdout.readline() or pytest.fail(server.stderr.read()))


def call(person, port, device=""):
    words = (sys.executable, "-ISc", CALLER, port, device, "127.0.0.1", "::1")
    return person.run(*words).stdout.strip()


def test_off_linux_lsof_tells_the_user_from_others(lab):
    server, port = serve(lab.alice, NOT_LINUX)
    assert (call(lab.alice, port), call(lab.bob, port)) == ("welcome", "reset")
    assert f"Refused a connection to port {port}: it is not yours" in server.stdout.readline()


def test_without_lsof_nobody_gets_through(lab):
    server, port = serve(lab.alice, NOT_LINUX, PATH="/nowhere")
    assert call(lab.alice, port) == "reset"
    assert "`lsof` cannot tell whose it is" in server.stdout.readline()


def test_under_wsl_2_windows_gets_through_and_other_users_do_not(lab):
    laptop, (_, port) = lab.laptop.host, serve(lab.alice, ROOT, WSL_2)
    assert call(lab.alice, port) == "welcome"
    assert (call(lab.bob, port), call(lab.bob, port, "lo")) == ("reset", "reset")
    # By default, root relays what Windows sends.
    with laptop.socket() as relay:
        relay.connect(("127.0.0.1", port))
        assert relay.recv(7) == b"welcome"
    # With mirrored networking, it comes to the loopback address from outside.
    to_loopback = "/proc/sys/net/ipv4/conf/all/route_localnet"
    laptop.run("sh", "-ec", f"echo 1 > {to_loopback}; nft -f -", input=MIRRORED % port)
    try:
        with lab.gpu1.host.socket() as windows:
            windows.connect((laptop.address, port))
            assert windows.recv(7) == b"welcome"
    finally:
        laptop.run("sh", "-ec", f"echo 0 > {to_loopback}; nft delete table ip mirrored")

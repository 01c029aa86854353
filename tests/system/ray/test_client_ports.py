"""Several clusters' Ray Client servers on one host choose ports for their sessions."""

from pathlib import Path

from nodeagent.ray.parts import inside
from tests.system.ray.rig import PATIENCE, VENV

TWO_SERVERS = """
from concurrent.futures import ThreadPoolExecutor
import grpc
from ray.util.client.server.proxier import ProxyManager

managers = [ProxyManager("127.0.0.1:6379", "http://127.0.0.1:1") for _ in range(2)]
ports = [manager.create_specific_server("client").port for manager in managers]
assert ports[0] != ports[1], ports
for port in ports:
    assert grpc.server(ThreadPoolExecutor()).add_insecure_port(f"127.0.0.1:{port}") == port
"""


def test_sessions_that_have_yet_to_start_get_different_ports_and_can_listen_on_them(host):
    folder = Path(inside.__file__).parent
    env = {"PYTHONPATH": str(folder), "NODEAGENT_RAY_HEAD_START": "1"}
    # On a host, the folder with our amendments comes after the one with `sitecustomize.py`.
    program = f"import sys; sys.path.append({str(folder)!r})\n{TWO_SERVERS}"
    words = (VENV / "bin/python", "-B", "-c", program)
    done = host.run(*words, env=env, check=False, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr

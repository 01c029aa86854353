"""What a command costs from a machine with no agent, once it has a login."""

import time

from bench.figures import Figure, Target
from tests.agents.rig import Cluster
from tests.system.laptop.rig import Lab
from tests.system.testbed import Host, Network
from tests.system.testbed.interior import ROOT

ON_A_HOST = "on a host"


def laptop(rounds: int) -> list[Figure]:
    """The same user runs the same program on both machines, in turns, so that drift cancels."""
    with Network() as network:
        cluster = Cluster(network.folder)
        try:
            return _measure(Lab(network, cluster), rounds)
        finally:
            cluster.close()


def _measure(lab: Lab, rounds: int) -> list[Figure]:
    def milliseconds(host: Host, *words: str) -> float:
        command = lab.alice.command("nodeagentctl", *words)
        began = time.perf_counter()
        host.run(*command)
        return 1000 * (time.perf_counter() - began)

    # Users who may not write beside the source would otherwise compile it for each command.
    lab.laptop.host.run(*lab.python, "-m", "compileall", "-q", ROOT / "nodeagent")
    laptop, host = lab.laptop.host, lab.servers[0].host
    first = []
    for _ in range(min(rounds, 5)):
        milliseconds(laptop, "disconnect")
        first.append(milliseconds(laptop, "--ssh", host.name, "status"))
    milliseconds(laptop, "connect", host.name)
    pairs = [(milliseconds(laptop, "status"), milliseconds(host, "status")) for _ in range(rounds)]
    remote, local = map(list, zip(*pairs, strict=True))
    return [
        Figure("`status` from a laptop, with its login", "ms", first, {ON_A_HOST: local}),
        Figure("A second `status` from a laptop", "ms", remote, {ON_A_HOST: local}, Target(1, 100)),
    ]

"""Where a forwarder opens the dashboard, on a host with several networks."""

from nodeagent.ray.config import RayCluster
from nodeagent.ray.parts.listeners import listeners
from nodeagent.ray.plan import Ports


def test_a_dashboard_host_stands_for_the_hosts_address_on_that_subnet_and_no_other(host):
    host.run("ip", "address", "add", "192.0.2.7/24", "dev", host.interface)

    def opened(named):
        cluster = RayCluster("lab", "1", "", "", Ports(dashboard_host=named))
        found = host.call(listeners, cluster, host.address)
        return {each.host for each in found if each.port == 8265}

    assert opened("0.0.0.0") == {"0.0.0.0"}
    assert opened("192.0.2.7") == opened("192.0.2.1") == {"127.0.0.1", "192.0.2.7"}
    for named in ("127.0.0.1", "localhost", "::1", "203.0.113.1"):
        assert opened(named) == {"127.0.0.1"}

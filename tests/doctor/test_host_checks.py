import pytest

from nodeagent.doctor.host_checks import GIB, check_hosts
from nodeagent.doctor.records import Checkup, DiskReading


@pytest.mark.parametrize(("free", "code"), [(9, "disk_full"), (11, "disk_low")])
def test_a_disk_on_which_the_host_takes_no_work_is_called_full(free, code):
    space = DiskReading("/var/lib/nodeagent", free * GIB, 900 * GIB, 100_000)
    found = list(check_hosts([Checkup("gpu-01", "1", 0, (), spaces=(space,))]))[-1]
    assert found.code == code and f"{free}" in found.message

"""Redis 6.0, as Debian 11 and Ubuntu 22.04 have it, alone and beside this machine's newer one."""

import re
import shutil
import signal

import pytest

from nodeagent.ray.config import Part
from nodeagent.ray.parts.redis_client import NoAnswer
from tests.system.ray.redis_copies import elect, replicating
from tests.system.ray.rig import Witness, pids_named
from tests.system.testbed import kernel
from tests.waiting import wait_for

pytestmark = [pytest.mark.xdist_group("packaged"), pytest.mark.timeout(1200)]

_LAUNCHER = """#!/bin/bash
here=$(dirname "$(realpath "$0")")
LD_LIBRARY_PATH=$here exec -a redis-server "$here/old-redis" "$@"
"""


@pytest.fixture(scope="module")
def old_redis(scratch, trees, old_suite):
    """Puts the old tree's on a host's PATH, with its libraries but for glibc's."""
    tree, folder = trees[old_suite].result(), scratch / "old-redis"
    folder.mkdir()
    shutil.copy(tree / "usr/bin/redis-check-rdb", folder / "old-redis")
    listing = kernel.run("chroot", tree, "ldd", "/usr/bin/redis-check-rdb").stdout
    for name, path in re.findall(r"(\S+) => (/\S+)", listing):
        if not re.match(r"lib(c|m|dl|rt|pthread)\.", name):
            shutil.copy(tree / path.lstrip("/"), folder)
    script = folder / "redis-server"
    script.write_text(_LAUNCHER)
    script.chmod(0o755)
    return lambda host: shutil.copytree(folder, host.bin_dir, dirs_exist_ok=True)


def start(hosts, old_redis, old):
    for host in old:
        old_redis(host)
    copies = replicating(hosts)
    for copy in copies:
        assert (b"redis_version:6.0." in copy.call("INFO")) == (copy.host in old)
    return copies


def await_problem(copy):
    def problem():
        said = copy.folder.progress(Part.REDIS)
        return said.code == "redis_too_old" and said

    return wait_for(problem, f"{copy.host} to say that its Redis is too old", 60)


def test_an_old_redis_says_that_it_cannot_follow_a_new_one_and_still_takes_over(hosts, old_redis):
    copies = first, new, old = start(hosts, old_redis, hosts[::2])
    first.host.cut()
    elect(2, new, [new, old])
    said = await_problem(old)
    assert said.failed and not said.ready
    assert re.match(r"its Redis 6\.0 cannot replicate the Redis \d\.\d on host2", said.message)
    assert old.call("EXISTS", "early") == 0

    fields = [word for number in range(2500) for word in (number, b"\xff\r\n%d" % number)]
    new.call("HSET", "table", *fields)
    new.call("INCRBY", "counter", 7)
    first.host.reconnect()
    elect(3, old, copies)
    for copy in copies:
        copy.await_step("the primary" if copy is old else "a replica of host3")
        assert copy.call("HMGET", "table", 0, 2499) == [b"\xff\r\n0", b"\xff\r\n2499"]
        assert (copy.call("HLEN", "table"), copy.call("GET", "counter")) == (2500, b"7")
        assert copy.call("HGET", "early", "field") == b"value"


@pytest.mark.variant
def test_redis_is_upgraded_under_the_primary_and_then_under_its_replica(hosts, old_redis):
    first, second = start(hosts[:2], old_redis, hosts[:2])
    with pytest.raises(NoAnswer, match="invalid username-password pair"):
        first.call("AUTH", "default", "")
    (first.host.bin_dir / "redis-server").unlink()
    first.signal_redis(signal.SIGTERM)
    await_problem(second)

    (second.host.bin_dir / "redis-server").unlink()
    second.folder.retry_request(Part.REDIS).touch()
    second.await_step("a replica of host1")
    assert second.call("HGET", "early", "field") == b"value"


@pytest.mark.variant
def test_rays_work_lives_through_a_takeover_from_an_old_redis_to_another(lab, old_redis):
    first, second = lab.add_servers(2)
    (last,) = lab.add_servers(1, head_priority=0)
    for server in (first, second):
        old_redis(server.host)
        server.host.run("ln", "-s", server.host.bin_dir / "redis-server", "/usr/local/bin")
    lab.join()
    lab.apply()
    assert lab.await_ready()["standbys"] == [second.name]
    assert pids_named(first.host, "old-redis") and pids_named(second.host, "old-redis")
    witness, workers = Witness(lab, last), lab.workers(second, last)

    first.host.power_cut()
    witness.assert_unharmed()
    lab.await_ray(lambda ray: ray["head"] == second.name, "the standby to be head")
    assert lab.workers(second, last) == workers

    # It comes back with a newer Redis, which follows the old one but cannot be followed by it.
    (first.host.bin_dir / "redis-server").unlink()
    first.start()
    assert lab.await_ready()["standbys"] == [first.name]
    last.agent.ctl("head", "move", first.name)
    witness.assert_unharmed()
    said = f"on {second.name} is not up: its Redis 6.0 cannot replicate"
    wait_for(lambda: said in " ".join(last.agent.try_ctl("status").stdout.split()), said, 120)

    last.agent.ctl("head", "move", second.name)
    lab.await_ray(lambda ray: ray["head"] == second.name and ray["ready"], "the old one to lead")
    witness.assert_unharmed()

"""`exec` in a cluster that has the last release in it."""

import os
import re
import subprocess

import pytest

from tests.agents.broken_sessions import MIB, holders, piped
from tests.agents.rig import assert_refused, is_running
from tests.agents.terminal import in_terminal
from tests.waiting import wait_for


@pytest.mark.variant
def test_exec_works_between_the_last_release_and_this_one(cluster):
    old, new = cluster.form(2)
    on_old, on_new = (old.start_sleeper(node=agent.name)[0] for agent in (old, new))
    cluster.upgrade(new)
    cluster.await_health()
    data = os.urandom(3 * MIB)
    # Today's client through each mix of agents. Both tasks have the release's keeper.
    for agent, job in ((new, on_old), (old, on_new), (new, on_new)):
        with piped(agent, "-i", job, "cat", stdin=subprocess.PIPE) as cat:
            assert (*cat.communicate(data), cat.returncode) == (data, b"", 0)
    assert cluster.ctl(old, "exec", on_new, "--", "sh", "-c", "echo old; exit 3", code=3) == "old"

    # With no holder, the end of a client is heard of behind all its unread input.
    script = "sleep .5; echo $$; exec sleep 600"
    for agent, job in ((new, on_old), (old, on_new)):
        with (
            open("/dev/zero") as zero,
            piped(agent, "-i", job, "sh", "-c", script, stdin=zero) as user,
        ):
            pid = int(user.stdout.readline())
        wait_for(lambda pid=pid: not is_running(pid), "the command to end with its client")

    with in_terminal(new, "exec", "-it", on_new, "sh") as (terminal, shell):
        terminal.type("word=kept; echo $((6 * 7))\r")
        terminal.expect("42")
        cluster.upgrade(new)
        terminal.type("echo $word too; exit 5\r")
        terminal.expect("kept too")
        assert shell.wait(60) == 5
    wait_for(lambda: not holders(new), "the holders to end")


@pytest.mark.variant
def test_forward_and_run_it_say_which_agent_is_too_old(cluster):
    old, new = cluster.form(2)
    on_old, _ = old.start_sleeper(node=old.name)
    cluster.upgrade(new)
    cluster.await_health()
    for agent in (old, new):
        assert_refused(agent.try_ctl("forward", on_old, "0:8888"), "too old")
        refused = agent.try_ctl("run", "-i", "--no-inherit", "cat", input="")
        assert refused.returncode == 125 and re.search("too old|newer nodeagent", refused.stderr)

"""`ray attach`, and the `ray` commands with none, one and several clusters."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from nodeagent.client.connection import route
from tests.agents.rig import assert_refused
from tests.agents.terminal import in_terminal
from tests.system.ray.rig import ACTIVATE, PATIENCE, pids_named, start_commands
from tests.system.testbed.sshd import USER
from tests.waiting import wait_for

INIT = 'python -c \'import ray; ray.init(); print("CPUs", ray.cluster_resources()["CPU"])\''


def shells(agent):
    return [job for job in agent.jobs() if job["command"][-1:] == ["--attach"]]


def await_no_shell(agent):
    wait_for(lambda: all(job["ended_at"] for job in shells(agent)), "the shells' jobs to end")


def use_a_shell(server, outsider, file, user):
    with in_terminal(outsider.agent, "ray", "attach", file) as (terminal, attach):
        terminal.type(
            'echo "$(id -un) on $(uname -n)"; stty size; test -O "$(tty)" && echo own$?\r'
        )
        for text in (f"{user} on {server.name}", "30 100", "own0"):
            terminal.expect(text)
        terminal.resize(40, 120)
        terminal.type("until stty size | grep ^40; do sleep 0.1; done; tail -f /dev/null\r")
        terminal.expect("40 120")
        wait_for(lambda: pids_named(server.host, "tail"), "the command to start")
        terminal.type("\x03")
        wait_for(lambda: not pids_named(server.host, "tail"), "Ctrl-C to end it")
        terminal.type("exit 7\r")
        assert attach.wait(PATIENCE) == 7

    done = outsider.agent.try_ctl("ray", "attach", input=f"{INIT}; exit 3\n", timeout=PATIENCE)
    assert (done.returncode, done.stdout) == (3, "CPUs 2.0\n"), done

    with outsider.agent.spawn_ctl("ray", "attach", stdin=subprocess.PIPE) as attach:
        print("trap '' HUP; tail -f /dev/null & tail -f /dev/null", file=attach.stdin, flush=True)
        wait_for(lambda: len(pids_named(server.host, "tail")) == 2, "both commands to start")
        attach.kill()
    wait_for(lambda: not pids_named(server.host, "tail"), "the shell's commands to end")
    await_no_shell(outsider.agent)
    assert [job["state"] for job in shells(outsider.agent)] == ["succeeded"] * 3


def apply_one_that_never_starts(server, name):
    document = {
        "cluster_name": name,
        "provider": {"type": "local", "head_ip": server.address},
        "auth": {"ssh_user": USER},
        "initialization_commands": ["sleep 600"],
    }
    server.agent.client.put(route("ray"), {"text": yaml.safe_dump(document)})


def only_on(server):
    return {"provider": {"type": "local", "head_ip": server.address}}


@pytest.mark.variant
def test_a_shell_in_the_container_from_a_host_with_no_worker_and_beside_another_cluster(lab):
    server = lab.add_servers(1, docker=True)[0]
    outsider = lab.add_servers(1)[-1]
    lab.join()
    agent = outsider.agent
    assert_refused(agent.try_ctl("ray", "attach"), "no Ray cluster here", code=125)
    assert agent.ctl("ray", "down") == "Ray is not running."
    lab.apply(**only_on(server))
    use_a_shell(server, outsider, lab.network.folder / "cluster.yaml", "root")

    apply_one_that_never_starts(server, "slow")
    assert [it["name"] for it in agent.status()["ray_clusters"]] == ["lab", "slow"]
    both = json.loads(agent.ctl("ray", "status", "--json"))["ray_clusters"]
    assert [it["name"] for it in both] == ["lab", "slow"]
    assert_refused(agent.try_ctl("ray", "down"), "several", "--cluster")
    assert_refused(agent.try_ctl("ray", "down", "--cluster", "typo"), "no Ray cluster typo")
    driver = agent.ctl("ray", "submit", "-d", "--cluster", "slow", "--", "echo", "ran")

    def gives_the_workers_reason():
        (host,) = agent.client.get(route("ray", name="slow"))["hosts"]
        (worker,) = (part for part in host["parts"] if part["part"] == "worker")
        return agent.output(driver).endswith(f"worker on gpu1: {worker['message']}\n")

    wait_for(gives_the_workers_reason, "the reason for the wait")
    agent.ctl("ray", "down", "--cluster", "slow")
    assert agent.await_state(driver, "failed")["exit_code"] == 125
    assert agent.output(driver).endswith("The Ray cluster slow was taken down.\n")
    assert agent.ctl("ray", "status").startswith("lab: Ray workers 1 of 1")


@pytest.mark.variant
def test_a_shell_without_docker_has_rays_own_commands(lab):
    server, outsider = lab.add_servers(2)
    lab.join()
    lab.apply(**only_on(server), **start_commands(head=""))
    use_a_shell(server, outsider, lab.network.folder / "cluster.yaml", USER)
    script = "set -e; ray status; ray job submit -- echo it ran; seq 400000"
    lines = outsider.agent.ctl("ray", "attach", input=script, timeout=PATIENCE).splitlines()
    assert "it ran" in lines and lines[-400000:] == [str(n) for n in range(1, 400001)]

    with outsider.agent.spawn_ctl("ray", "attach", stdin=subprocess.PIPE) as unread:
        print("seq 50000; exit 5", file=unread.stdin, flush=True)
        wait_for(lambda: len(shells(outsider.agent)) == 5, "the shell's job")
        await_no_shell(outsider.agent)
        assert (len(unread.stdout.readlines()), unread.wait()) == (50000, 5)

    apply_one_that_never_starts(server, "slow")
    words = ("ray", "attach", "--cluster", "slow")
    with in_terminal(outsider.agent, *words) as (terminal, attach):
        terminal.expect("waiting for Ray's worker on gpu1")
        terminal.type("\x03")
        assert attach.wait(PATIENCE) == 130
    await_no_shell(outsider.agent)


@pytest.mark.variant
def test_a_users_shell_waits_for_a_queued_worker_and_is_for_that_user_alone(lab):
    (server,) = lab.add_servers(1, gpus=1, group="users")
    agent = server.agent
    for name in ("ann", "bob"):
        server.host.run("useradd", "--create-home", "--groups", "users", name)
    server.host.write("/home/ann/.bashrc", f"{ACTIVATE}\n")
    lab.join()
    blocker = agent.submit("sleep 600", gpus=1)
    agent.await_state(blocker, "running")
    document = {"cluster_name": "anns", **only_on(server), **start_commands()}
    server.host.write("/home/ann/cluster.yaml", yaml.safe_dump(document))

    def shell(user, script):
        return server.shell(script, user, check=False, timeout=PATIENCE)

    applied = shell("ann", "nodeagentctl apply /home/ann/cluster.yaml")
    assert agent.status()["ray"], applied
    assert_refused(shell("bob", "nodeagentctl ray attach </dev/null"), "users: [bob]", code=125)
    with ThreadPoolExecutor() as threads:
        script = "echo id -un | nodeagentctl ray attach 2>/tmp/said"
        attached, said = threads.submit(shell, "ann", script), server.host.path("/tmp/said")
        wait_for(lambda: said.exists() and "worker on gpu1: " in said.read_text(), "the reason")
        assert "GPU" in said.read_text().rpartition("worker on gpu1: ")[2]
        agent.ctl("cancel", blocker)
        done = attached.result()
    assert (done.returncode, done.stdout) == (0, "ann\n"), said.read_text()

    apply_one_that_never_starts(server, "slow")
    token = agent.ctl("ray", "token", "--cluster", "anns")
    assert token != agent.ctl("ray", "token")
    assert token in shell("ann", "nodeagentctl ray env").stdout
    assert "slow" not in shell("ann", "nodeagentctl ray status").stdout
    listed = shell("bob", "nodeagentctl ray status").stdout
    assert "anns" in listed and "slow" in listed

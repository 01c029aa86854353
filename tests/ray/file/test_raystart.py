import json

import pytest

from nodeagent.ray.plan import Ports
from tests.ray.file.files import read, refusal


def starts(head="ray start --head", worker="ray start"):
    lists = {"head": head, "worker": worker}
    return "".join(f"{k}_start_ray_commands: [{json.dumps(v)}]\n" for k, v in lists.items())


@pytest.mark.parametrize(
    "command",
    [
        "ray start --head --port=7000",
        "ulimit -n 9; /opt/bin/ray start --port 7000 --head > log 2>&1",
        "uv run ray start --head \\\n --port='7000' # --port=1",
        "bash -lc 'conda activate x && ray start --head --port=7000'",
        "ray start --head --port=1; ray stop; ray start --head --port=7000",
    ],
)
def test_the_port_is_found_however_ray_is_started(command):
    assert read(starts(command)).plan.ports == Ports(gcs=7000)


@pytest.mark.parametrize(
    ("typed", "run"),
    [
        ("ray start --head --redis-port=6379", "ray start --head"),
        ("ray start --redis-port 6379 --head > log", "ray start --head > log"),
        ("app --redis-port=1 && ray start --redis-port=$P", "app --redis-port=1 && ray start"),
        ("bash -lc 'ray start --redis-port=1 --head'", "bash -lc 'ray start --head'"),
        ("ray start \\\n --redis-port=1 \\\n --head", "ray start \\\n  \\\n --head"),
    ],
)
def test_a_flag_that_ray_no_longer_has_is_cut_from_the_command(typed, run):
    file = read(starts(typed))
    assert [command.text for command in file.plan.head.start] == [run]
    [warning] = file.warnings
    assert "--redis-port is dropped" in warning


def test_own_ports_step_aside_for_the_files():
    assert read(starts("ray start --head --port=6381")).plan.own_ports_from == 6382


def test_cpus_and_gpus_come_from_the_flags():
    plan = read(starts("ray start --head --num-cpus 0", "ray start --num-gpus=2")).plan
    assert (plan.head_cpus, plan.head_gpus, plan.worker_gpus) == (0, None, 2)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--port=http", "--port "),
        ("--object-manager-port=any", "--object-manager-port must be"),
        ("--worker-port-list=10000-10100", "--worker-port-list must be"),
        ("; sh -c ray\\ start\\ --redis-port=1", "no longer has --redis-port"),
        ("--dashboard-port=6379", "must differ"),
        ("--node-ip-address=127.0.0.1", "keeps Ray off the network"),
    ],
)
def test_a_bad_port_is_refused(flags, said):
    assert said in refusal(starts(f"ray start --head {flags}"))


@pytest.mark.parametrize(
    ("role", "command", "said"),
    [
        ("head", "ray start --autoscaling-config=~/a.yaml", "--autoscaling-config is dropped"),
        ("head", "ray start --port=$PORT", "write the value itself"),
        ("head", "ray start --port=0", "becomes 6379"),
        ("head", "ray start --object-manager-port=8076", "shares its host"),
        ("head", "ray start --node-ip-address=192.0.2.1", "whichever host is head"),
        ("head", "ray start --address=db:6379", "names a Redis"),
        ("head", "ray start --num_cpus=1", "exits on it; did you mean --num-cpus?"),
        ("worker", "ray start --node-ip-address=192.0.2.1", "each host's own address"),
        ("worker", "ray start --port=6379", "only for the head"),
        ("head", "RAY_REDIS_ADDRESS=db ray start", "remove that"),
        ("head", "ray start \u2013head", "retype"),
        ("worker", "ray start --address=192.0.2.1:6379", "own forwarder"),
        ("worker", "export RAY_HEAD_IP=192.0.2.1; ray start", "remove that"),
        ("worker", "export PYTHONPATH=/app; ray start", "PYTHONPATH=FOLDER:$PYTHONPATH"),
        ("worker", "echo 'export RAY_AUTH_MODE=disabled' >> ~/.bashrc", "remove that"),
        ("worker", "unset RAY_START_HOOK; ray start", "remove that"),
        ("worker", "sudo ray start", "start Ray without it"),
        ("worker", "env -i ray start", "start Ray without it"),
    ],
)
def test_what_is_rewritten_or_defeats_takeover_is_a_warning(role, command, said):
    [warning] = read(starts(**{role: command})).warnings
    assert f"{role}_start_ray_commands[1]: " in warning and said in warning


@pytest.mark.parametrize(
    "command",
    [
        "export PYTHONPATH=/app:$PYTHONPATH; ray start",
        "ray --logging-level=debug start $MORE --$FLAG --log-style=record",
        "app --redis-port=1; echo ray start --redis-port=1; ray start",
        "sudo apt-get install -y git && ray start",
        'echo "export RAY_HEAD_IP=$RAY_HEAD_IP" >> ~/.bashrc',
        "ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076",
    ],
)
def test_a_harmless_command_gets_no_warning(command):
    assert read(starts(worker=command)).warnings == []

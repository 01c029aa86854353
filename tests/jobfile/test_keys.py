import json
import random
from pathlib import Path

import pytest

from nodeagent.codec import Codec
from nodeagent.jobfile.describe import describe, public_keys
from nodeagent.jobfile.keys import KEYS, to_spec
from nodeagent.jobfile.privilege import admin_only
from nodeagent.jobfile.problems import InvalidJob
from nodeagent.model.launch import Device, HealthCheck, Launch, Mount, PublishedPort, Pull, Ulimit
from nodeagent.model.spec import JobSpec, OnLost

SECRET = "hunter2"
SERVICE = {
    "kind": "service",
    "name": "llm",
    "image": "registry.local:5000/team/vllm:v0.6",
    "command": "serve --port 8000",
    "gpus": "2",
    "gpu_model": "H100",
    "gpu_memory": "80G",
    "cpus": "1.5",
    "memory": "8G",
    "label": ("rack=a",),
    "replicas": 3,
    "env": [f"TOKEN={SECRET}=x"],
    "volume": ["/data/:/data:ro", "cache:/cache"],
    "device": "/dev/fuse:rw",
    "publish": ["8000", "[::1]:53-54:63-64/udp"],
    "ulimit": ["memlock=-1", "nofile=10:20"],
    "shm_size": "1g",
    "entrypoint": "",
    "pull": "Always",
    "stop_grace": "1m",
    "upload": "AB" * 32,
    "priority": -5,
    "on_lost": "wait",
    "health_port": 8000,
    "health_path": "/health",
    "health_timeout": "2s",
}
WHOLE_HOSTS = {"service": True, "placement": "every-node", "gpus": "All"}


def job(**keys):
    return to_spec({"command": ["true"], **keys})


def problems(**keys):
    with pytest.raises(InvalidJob) as caught:
        job(**keys)
    assert caught.value.code == "invalid_job"
    return caught.value.problems


def test_keys_land_in_their_fields():
    launch = Launch(
        command=("serve", "--port", "8000"),
        image="registry.local:5000/team/vllm:v0.6",
        env={"TOKEN": f"{SECRET}=x"},
        upload="ab" * 32,
        cpus=1.5,
        memory=8 << 30,
        stop_grace=60,
        ulimits=(Ulimit("memlock", -1, -1), Ulimit("nofile", 10, 20)),
        health=HealthCheck(port=8000, path="/health", timeout=2),
        entrypoint="",
        mounts=(Mount("/data", "/data", True), Mount("cache", "/cache")),
        devices=(Device("/dev/fuse", "/dev/fuse", "rw"),),
        ports=(
            PublishedPort(8000, 8000),
            PublishedPort(53, 63, "udp", "::1"),
            PublishedPort(54, 64, "udp", "::1"),
        ),
        shm_size=1 << 30,
        pull=Pull.ALWAYS,
    )
    wanted = {"gpus": 2, "gpu_model": "H100", "gpu_memory": 80 << 30, "labels": {"rack": "a"}}
    assert to_spec(SERVICE) == JobSpec(
        launch, "llm", **wanted, replicas=3, service=True, priority=-5, on_lost=OnLost.WAIT
    )


def test_pasted_names_and_exported_numbers_are_understood():
    scientist = "\U0001f469\u200d\U0001f52c"
    spec = job(name=f"run\xa0{scientist}", cpus="1.5e+00")
    assert (spec.name, spec.launch.cpus) == (f"run {scientist}", 1.5)


def test_unused_flags_change_nothing():
    unused = dict.fromkeys(KEYS) | {"volume": (), "privileged": False, "service": False}
    assert to_spec(unused | {"command": ("true",)}) == JobSpec(Launch(("true",)))


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("python  train.py --lr=0.1\n", ["python", "train.py", "--lr=0.1"]),
        ("""echo 'a | $b' "c d" e\\ f x#y""", ["echo", "a | $b", "c d", "e f", "x#y"]),
        (True, ["true"]),
    ],
)
def test_a_plain_string_is_the_same_job_as_its_words(typed, words):
    assert job(command=typed) == job(command=words)


@pytest.mark.parametrize(
    "script",
    ["a && b", "a >x", 'a "$B"', "A=1 b", "exit 3", "ls *.py", "ls ~", "a\nb", "a # it's"],
)
def test_shell_syntax_runs_through_the_shell(script):
    assert job(command=script).launch.command == ("/bin/sh", "-c", script)


@pytest.mark.parametrize(
    ("keys", "key", "cause"),
    [
        ({"gpu": 1}, "gpu", "nearest valid one is gpus"),
        ({"command": None, "cmd": "x"}, "cmd", "nearest valid one is command"),
        ({"command": []}, "command", "needs a command"),
        ({"command": "echo 'a"}, "command", "unclosed"),
        ({"command": "echo \u201ca b\u201d"}, "command", "curly"),
        ({"command": "echo\xa0a"}, "command", "non-breaking"),
        ({"command": ["a\0"]}, "command", "NUL"),
        ({"command": ["\ud800"]}, "command", "Unicode"),
        ({"command": ["x" * 100_000] * 3}, "", "limit is 256 KiB"),
        ({"name": "a\x1b[0m"}, "name", "control"),
        ({"name": "n" * 129}, "name", "128"),
        ({"cpus": float("nan")}, "cpus", "finite"),
        ({"gpus": True}, "gpus", "whole number"),
        ({"array": 100_001}, "array", "1 to 100000"),
        ({"env_file": ".env"}, "env_file", "send the variables in env"),
        ({"image": "a", "workdir": "src"}, "workdir", "absolute"),
        ({"upload": "0" * 64, "workdir": "a/../.."}, "workdir", "inside the upload"),
        ({"upload": "0" * 64, "workdir": "/src"}, "workdir", "inside the upload"),
        ({"upload": "."}, "upload", "SHA-256"),
        ({"image": "Ubuntu", "shm_size": "1g"}, "image", "lower case"),
        ({"image": "a", "volume": "./x:/x"}, "volume", "absolute"),
        ({"image": "a", "volumes": ["/a:/x", "/b:/x/"]}, "volumes", "twice"),
        ({"image": "a", "volumes": "/a:/a", "volume": "/b:/b"}, "volume", "another name"),
        ({"image": "a", "ports": "1-2:3"}, "ports", "ranges"),
        ({"image": "a", "ports": 80, "network": "host"}, "ports", "network host"),
        ({"ulimits": {"nofile": "9:1"}}, "ulimits", "above"),
        ({"volume": "/a:/a"}, "volume", "add image"),
        ({"nodes": 2, "array": 2}, "array", "cannot go with nodes"),
        ({"replicas": 2}, "replicas", "add service"),
        ({"health_port": 80}, "health_port", "add service"),
        ({"service": True, "health_path": "/"}, "health_path", "needs health_port"),
        ({"service": True, "health_cmd": "x", "health_port": 1}, "health_port", "one check"),
        ({"service": True, "array": 2}, "array", "replicas"),
        ({"service": False, "kind": "service"}, "service", "kind"),
        ({"same": "fabric"}, "same", "needs nodes"),
        ({"placement": "every_node", "nodes": 2}, "nodes", "every-node"),
        ({"placement": "head", "node": "a"}, "node", "follows the head"),
        ({"gpu_model": "A100", "gpus": 0}, "gpu_model", "needs gpus"),
        ({"hosts": " , "}, "hosts", "names no host"),
        ({"hosts": ["a", "10.0.0.1:7846"]}, "hosts", "no port"),
        ({"hosts": [["a"]]}, "hosts", "single value"),
        ({"exclude": " , "}, "exclude", "names no host"),
        ({"exclude": "a,b", "node": "a"}, "exclude", "has a, which node asks for"),
        ({"exclude": "a,b,c", "hosts": "b,a"}, "exclude", "could run nowhere"),
        ({"exclude": "a", "hosts": "a,b", "nodes": 2}, "exclude", "leaves 1 of those in hosts"),
        ({"hosts": "a,b", "node": "a"}, "hosts", "cannot go with node"),
        ({"hosts": "a,b,a", "nodes": 3}, "hosts", "lists 2 hosts, but the gang needs 3"),
        ({"gpus": "all", "service": True}, "gpus", "every-node"),
        ({"gpus": "all", "placement": "every-node"}, "gpus", "only for a service"),
        (WHOLE_HOSTS | {"placement": "every"}, "placement", "every-node"),
        (WHOLE_HOSTS | {"gpu_model": "A100"}, "gpu_model", "every kind"),
        ({"update": "at-once"}, "update", "add service"),
        ({"service": True, "update": "now"}, "update", "stop-first or at-once"),
        ({"service": True, "nodes": 2, "update": "start-first"}, "update", "as a whole"),
        ({"service": True, "placement": "head", "update": "start-first"}, "update", "one copy"),
        ({"service": True, "nodes": 2, "update": "rolling"}, "update", "as a whole"),
        ({"nodes": 2, "node": "a"}, "node", "several"),
        ({"nodes": 2, "image": "a", "publish": 80}, "publish", "gang"),
        ({"nodes": 2, "image": "a", "network": "bridge"}, "network", "gang"),
    ],
)
def test_one_slip_makes_one_complaint_with_its_cause(keys, key, cause):
    (problem,) = problems(**keys)
    assert problem.key == key
    assert cause in problem.message


def test_a_stall_timeout_is_a_time_or_off():
    given = ("10m", "5", "off", " OFF", False)
    assert [job(stall_timeout=it).stall_timeout for it in given] == [600, 5, 0, 0, 0]
    for slip in (0, "4s", "-1", "never", True):
        (problem,) = problems(stall_timeout=slip)
        assert "or write off" in problem.message


def test_all_problems_come_at_once():
    found = problems(memory=8, timeout="soon", replicas=2, env={"A": [], "B": "\0"})
    assert [problem.key for problem in found] == ["memory", "timeout", "env", "env", "replicas"]


@pytest.mark.parametrize(
    "keys",
    [
        {"env": {f"A={SECRET}": "x"}},
        {"env": {"A": f"{SECRET}\0"}},
        {"env": {"A": [SECRET]}},
        {"env": [f"A: {SECRET}"]},
        {"env": [SECRET]},
        {"env": [{"A": SECRET}]},
        {"env": f"A={SECRET} B=2"},
        {f"A={SECRET}": None},
    ],
)
def test_no_complaint_shows_a_variables_value(keys):
    assert SECRET not in repr(problems(**keys))


def test_any_document_gives_a_storable_spec_or_invalid_job():
    atoms = [*SERVICE.values(), None, True, 0, 2, -1, 10**5000, 1e308, float("inf"), "", " ", "="]
    atoms += ["\0", "\ud800", "/", ":", "'", "\\", "a=", "host", "head", "1-", "9" * 5000, "²"]
    codec, rng, accepted = Codec(JobSpec), random.Random(1), 0

    def value(depth):
        shape = rng.randrange(8) if depth else 7
        if shape == 0:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        if shape == 1:
            return {rng.choice(["A", "", "core", "\ud800"]): value(depth - 1)}
        if shape == 2:
            return "".join(rng.choices([atom for atom in atoms if isinstance(atom, str)], k=3))
        return rng.choice(atoms)

    for _ in range(4000):
        keys = {key: value(2) for key in rng.sample([*KEYS, "\ud800"], rng.randint(1, 2))}
        try:
            spec = to_spec({"image": "a"} | keys)
        except InvalidJob as error:
            assert error.message.encode()
            continue
        accepted += 1
        assert codec.decode(codec.encode(spec)) == spec
        json.dumps([public_keys(spec), describe(spec)], allow_nan=False)
    assert accepted > 100


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"volumes": ["/data:/d", "run:/r"], "network": "host", "ipc": "private"}, []),
        ({"privileged": True, "user": 0, "device": "/dev/x"}, ["devices", "user", "privileged"]),
        ({"ipc": "host", "network": "container:a"}, ["ipc host", "network container:a"]),
        ({"ipc": "container:a"}, ["ipc container:a"]),
        ({"volumes": ["//data/..:/a", "/var/run/:/b"]}, ["volume /", "volume /var/run"]),
        ({"volumes": "/run/./docker.sock:/s:ro"}, ["volume /run/docker.sock"]),
    ],
)
def test_options_that_reach_past_the_owner_are_for_admins(keys, options):
    assert admin_only(job(image="a", **keys)) == options


def test_public_keys_give_the_job_back_but_for_its_secrets():
    spec = to_spec(SERVICE)
    keys = json.loads(json.dumps(public_keys(spec)))
    assert keys["env"] == ["TOKEN"]
    assert to_spec(keys | {"env": SERVICE["env"]}) == spec
    assert public_keys(job()) == {"command": ["true"]}


def test_a_description_names_variables_without_their_values():
    lines = describe(to_spec(SERVICE))
    assert lines[0] == "Service llm: 3 replicas"
    assert "Each task needs: 2 H100 GPUs of at least 80GiB, 1.5 CPUs, 8GiB of memory" in lines
    assert "Environment: TOKEN" in lines
    assert SECRET not in "".join(lines)


@pytest.mark.parametrize(
    "typed", [["a", 7, "fd00::1"], "a,7,fd00::1", " a, 7\xa0FD00:0::1,", ("a,7", "fd00::1", "a")]
)
def test_hosts_are_a_list_however_they_are_typed(typed):
    assert job(hosts=typed).hosts == ("a", "7", "fd00::1")


def test_excluded_hosts_narrow_a_list_and_are_described():
    assert "Hosts: a, b, not b, not c" in describe(job(hosts="a,b", exclude=["b", "c"]))


def test_a_service_on_whole_hosts_is_read_described_and_given_back():
    spec = job(**WHOLE_HOSTS, hosts="a,10.0.0.2", update="at_once")
    assert (spec.gpus, spec.all_gpus, spec.update_at_once) == (0, True, True)
    assert to_spec(public_keys(spec)) == spec
    assert set(describe(spec)) >= {
        "Service: one task on each listed host",
        "Each task needs: every healthy GPU of its host",
        "Hosts: a, 10.0.0.2",
        "On an update: all tasks are replaced at once",
    }
    assert job(service=True, update="rolling") == job(service=True)


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs/job-files.md").read_text()
    assert [key for key in KEYS if f"| `{key}` |" not in manual] == []

import json
import shlex

import pytest

from nodeagent.ray.file.options import kept
from tests.ray.file.files import read, refusal


def docker(*options):
    return "docker:\n  image: x\n  run_options:\n" + "".join(
        f"    - {json.dumps(option)}\n" for option in options
    )


@pytest.mark.parametrize(
    ("given", "passed_on"),
    [
        ("--rm -d --name x --restart=always --ipc=host", "--ipc=host"),
        ("-p 80:80 -p81:81 -P --network bridge --pid=host --privileged", "--privileged"),
        ("--gpus all --shm-size 8g --gpus=2", "--shm-size 8g"),
        ("-itv /a:/b", "-v /a:/b"),
        ("-e 'A=b c' --env=B=--rm -eC", "-e 'A=b c' --env=B=--rm -eC"),
        ("--entrypoint '' --oom-score-adj -500 -t", "--entrypoint '' --oom-score-adj -500"),
        ("--no-healthcheck --rm --pids-limit 9", "--no-healthcheck --pids-limit 9"),
    ],
)
def test_docker_gets_all_but_the_dropped_flags_and_their_values(given, passed_on):
    assert kept(shlex.split(given)) == shlex.split(passed_on)


def test_items_are_joined_and_left_for_the_hosts_shell():
    file = read(docker("-v", "$(pwd):/app", '-v "/a b":"/c"', "--net=host", "$MORE"))
    assert file.plan.head.container.options == '-v $(pwd):/app -v "/a b":"/c" --net=host $MORE'
    assert file.warnings == []


def test_each_role_adds_its_own_options():
    plan = read(docker("--init") + "  worker_run_options: [--gpus 2]").plan
    assert plan.head.container.options == "--init"
    assert (plan.worker.container.options, plan.worker_gpus) == ("--init --gpus 2", 2)


@pytest.mark.parametrize(
    ("value", "gpus"), [("all", None), ("3", 3), ("'\"device=0,2\"'", 2), ("$N", None)]
)
def test_gpus_become_a_count(value, gpus):
    assert read(docker(f"--gpus {value}")).plan.worker_gpus == gpus


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("-p 80:80", "-p is dropped"),
        ("--network=bridge", "host's network"),
        ("-e PYTHONPATH=/app", "before `ray start` instead"),
        ("--env RAY_REDIS_ADDRESS=db", "own Redis"),
    ],
)
def test_a_warning_names_the_item(option, said):
    [warning] = read(docker("--init", option)).warnings
    assert warning.startswith("c.yaml:9: docker.run_options[2]: ") and said in warning


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ('-v "/a:/b', "never closed"),
        ("-v <data>:/data", "placeholder"),
        ("-v /my data:/data", "take it as the image"),
        ("-v", "has no value"),
    ],
)
def test_options_that_docker_would_misread_are_refused(option, said):
    message = refusal(docker("--init", option))
    assert message.startswith("c.yaml:9: docker.run_options[2]: ") and said in message

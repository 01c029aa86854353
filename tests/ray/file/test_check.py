import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from nodeagent.nodeagentctl import cli
from tests.ray.file.files import SAMPLE, THREE_HOSTS

PUBLIC = Path(__file__).parents[4] / "shared/data/cluster-yaml"


def check(*words):
    return CliRunner().invoke(cli, ["check", *map(str, words)], catch_exceptions=False)


def test_check_shows_what_runs_where_in_rays_order():
    result = check(SAMPLE)
    assert result.exit_code == 0
    rest = result.output
    for part in [
        "Head: 192.0.2.10",
        "Workers: 192.0.2.11 and 192.0.2.12",
        "Worker on the head's host: one, with 4 CPUs",
        "Takeover: by 192.0.2.12",
        "Ray 7000",
        "Head, as ada:",
        "Initialize, on the host",
        "trainer-head from example/trainer:1.10",
        "-e API_TOKEN=...",
        "Set up, in the container",
        "$ ray start --head --port=7000",
        "Each worker, as ada:",
        "$ ray start --address=$RAY_HEAD_IP:7000",
    ]:
        assert part in rest
        rest = rest.partition(part)[2]
    assert "hunter2" not in result.output


def test_check_reads_a_pipe():
    command = [sys.executable, "-m", "nodeagent.nodeagentctl", "check", "--json", "/dev/stdin"]
    answer = json.loads(subprocess.check_output(command, input=SAMPLE.read_bytes()))
    assert (answer["ok"], answer["errors"], answer["warnings"]) == (True, [], [])
    assert (answer["head"], answer["image"]) == ("192.0.2.10", "example/trainer:1.10")
    assert answer["workers"] == ["192.0.2.11", "192.0.2.12"]


def test_a_refused_file_exits_with_2_and_has_every_error_in_order(tmp_path):
    (path := tmp_path / "c.yaml").write_text(THREE_HOSTS.replace("192.0.2.", "YOUR_IP_"))
    result = check("--json", path)
    answer = json.loads(result.output)
    assert (result.exit_code, answer["ok"], answer["head"]) == (2, False, None)
    keys = [error.split(": ")[1].removeprefix("provider.") for error in answer["errors"]]
    assert keys == ["head_ip", "worker_ips[1]", "worker_ips[2]"]


def test_apply_reads_a_cluster_file_as_one(tmp_path):
    (path := tmp_path / "c.yaml").write_text(THREE_HOSTS + "auth: {ssh_user: YOUR_USERNAME}")
    words = ["--socket", str(tmp_path / "none"), "apply", str(path)]
    result = CliRunner().invoke(cli, words, catch_exceptions=False)
    assert result.exit_code == 2
    assert "c.yaml:5: auth.ssh_user: 'YOUR_USERNAME' is a placeholder" in result.output


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="no public files beside the repository")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("aws-node-types", (None, 8)),
        ("aws-old-form-empty-image", (None, 2)),
        ("aws-twelve-workers", (None, 12)),
        ("flags-split-over-items", ("localhost", 0)),
        ("gpu-docker-three-hosts", ("192.0.2.3", 2)),
        ("half-quoted-volume", ("192.0.2.1", 0)),
        ("hard-coded-head-address", ("192.0.2.1", 1)),
        ("host-names-and-old-keys", ("gpu09.example.org", 1)),
        ("more-workers-than-hosts", ("192.0.2.1", 1)),
        ("no-worker-ips", ("192.0.2.1", 0)),
        ("head-among-workers", ":13: auth.ssh_user: "),
        ("placeholders", ":4: provider.head_ip: "),
        ("ray-started-from-setup-script", ":20: auth.ssh_private_key: "),
    ],
)
def test_a_public_file_gives_its_plan_or_names_its_placeholder(
    name, expected, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    answer = json.loads(check("--json", PUBLIC / f"{name}.yaml").output)
    if isinstance(expected, str):
        assert expected in answer["errors"][0] and "placeholder" in answer["errors"][0]
    else:
        assert (answer["head"], answer["max_workers"]) == expected

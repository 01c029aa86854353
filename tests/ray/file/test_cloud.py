"""What `up` launches from an AWS or Azure file."""

import json
import subprocess

import pytest

from nodeagent.pools.records import MAX_HOSTS
from nodeagent.ray.file.node_names import stem_of
from nodeagent.ray.file.roles import DEFAULT_SETUP
from nodeagent.ray.parts.login import shell
from nodeagent.textfile import InvalidFile
from tests.ray.file.files import read
from tests.ray.file.test_check import PUBLIC, check

AWS = "provider:\n  type: aws\n  region: us-west-2\n"
AZURE = "provider: {type: azure, location: westus2, resource_group: lab}\n"
HEAD = """\
head_node_type: boss
available_node_types:
  boss: {node_config: {InstanceType: m5.large}}
"""
SMALL = "node_config: {InstanceType: m5.large}"


def launched(more="", base=AWS):
    return read(more, base).for_launch()


def limits(file):
    return {it.hosts[0]: (it.least, len(it.hosts)) for it in file.plan.cloud.node_types}


def configs(file):
    return [json.loads(each.node_config) for each in file.plan.cloud.node_types]


def test_a_bare_file_gets_rays_defaults_but_only_for_up():
    file = launched()
    assert limits(file) == {"head-1": (3, 3), "worker-1": (0, 2)}
    assert configs(file)[1]["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert (file.plan.user, file.plan.worker_types[1].idle_timeout) == ("ubuntu", 300)
    [install] = file.plan.head.setup
    assert "ray[default]==2." in install.text
    assert not any("will not launch" in warning for warning in file.warnings)
    assert launched("setup_commands: []").plan.head.setup == ()
    joined = read("", AWS).plan
    assert (joined.user, joined.head.setup, joined.worker_types) == (None, (), ())
    assert joined.cloud == file.plan.cloud


def test_a_type_with_a_setup_of_its_own_gets_the_default_ray_too():
    plan = launched(f"{HEAD}  gpu: {{{SMALL}, worker_setup_commands: [torch]}}").plan
    assert [it.text for it in plan.worker_types[1].role.setup] == [DEFAULT_SETUP[0].text, "torch"]


def test_the_default_setup_gets_pip_and_then_a_ray_that_the_next_shell_finds(tmp_path):
    programs = {
        "id": "echo 1000",
        "sudo": 'shift; exec "$@"',
        "apt-get": 'case "$*" in *install*python3-pip) : > ~/has-pip;; esac',
        "python3": """\
[ "$1" != -c ] || exec /bin/echo /usr
[ -e ~/has-pip ] || exit 1
[ "$3" = install ] || exit 0
[ "$PIP_USER$PIP_BREAK_SYSTEM_PACKAGES" = 11 ] && /bin/mkdir ~/.local ~/.local/bin || exit 1
/bin/ln -s /bin/true ~/.local/bin/ray""",
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "env").symlink_to("/usr/bin/env")
    env = {"HOME": str(tmp_path), "PATH": str(tmp_path)}
    said = [
        subprocess.check_output(["/bin/bash", "-c", shell(DEFAULT_SETUP[0].text)[-1]], env=env)
        for _ in range(2)
    ]
    assert said == [b"", f"{tmp_path}/.local/bin/ray\n".encode()]


@pytest.mark.parametrize(
    ("text", "moves"),
    [
        ("setup_commands: ['pip install -U gym ray[all]']", True),
        ("setup_commands: ['pip install ray[all]==2.50.1 xarray']", False),
        ("docker: {image: rayproject/ray-ml:latest-gpu}", True),
        ("docker: {image: rayproject/ray:2.50.1-gpu}", False),
    ],
)
def test_a_ray_that_later_hosts_may_not_match_is_warned_of_once(text, moves):
    assert sum("will not match the head" in it for it in launched(text).warnings) == moves
    assert not any("will not match" in it for it in read(text).warnings)


def test_a_size_in_quotes_and_a_price_without_give_the_same_launch():
    text = "head_node: {{InstanceType: a, B: [{{Ebs: {{VolumeSize: {}}}}}], S: {{MaxPrice: {}}}}}"
    slipped, right = (launched(text.format(*it)) for it in (("'300'", 1.5), (300, "'1.5'")))
    assert slipped.plan.cloud == right.plan.cloud
    assert configs(right)[0]["S"] == {"MaxPrice": "1.5"}


def test_the_old_form_becomes_two_types():
    file = launched(
        "min_workers: 1\nmax_workers: 4\nnodeagent: {takeover: false}\n"
        "head_node: {InstanceType: a}\nworker_nodes: {InstanceType: b, resources: {disk: 2}}"
    )
    assert limits(file) == {"head-1": (1, 1), "worker-1": (1, 4)}
    assert configs(file) == [{"InstanceType": "a"}, {"InstanceType": "b"}]
    assert (file.plan.worker_types[1].role.resources, file.warnings) == ({"disk": 2}, [])


def test_an_azure_type_with_no_image_gets_rays():
    head, _ = configs(launched("head_node: {azure_arm_parameters: {vmSize: a}}", AZURE))
    assert head["azure_arm_parameters"]["imageOffer"] == "ubuntu-2204"


def test_values_keep_their_types_and_ids_their_digits():
    typed = """\
shared: &disk {Size: 300, Encrypted: yes}
head_node:
  InstanceType: m5.large
  Disk: {<<: *disk, Iops: 3_000}
  Values: ["1", 0.5, -1, False, 'true', null, 012345670123, 2012-10-17, 12:30, 1e3, !!str 7]
"""
    assert configs(launched(typed))[0] == {
        "InstanceType": "m5.large",
        "Disk": {"Size": 300, "Encrypted": True, "Iops": 3000},
        "Values": [
            *("1", 0.5, -1, False, "true", None),
            *("012345670123", "2012-10-17", "12:30", "1e3", "7"),
        ],
    }
    provider = launched("  cache_stopped_nodes: 'false'").plan.cloud.provider
    assert json.loads(provider)["cache_stopped_nodes"] is False


@pytest.mark.parametrize(
    ("base", "spot", "regular"),
    [
        (AWS, "InstanceType: a, InstanceMarketOptions: {MarketType: spot}", {"InstanceType": "a"}),
        (
            AZURE,
            "azure_arm_parameters: {vmSize: a, imageId: b, priority: Spot, billingProfile: {}}",
            {"azure_arm_parameters": {"vmSize": "a", "imageId": "b"}},
        ),
    ],
)
def test_the_heads_type_is_spot_only_for_its_own_workers(base, spot, regular):
    head = f"{{min_workers: 1, max_workers: 2, node_config: {{{spot}}}}}"
    file = launched(f"available_node_types: {{ray.head.default: {head}}}", base)
    assert limits(file) == {"head-1": (3, 3), "head-worker-1": (1, 2)}
    assert configs(file)[0] == regular and "spot" in str(configs(file)[1]).lower()
    assert len({each.name for each in file.plan.cloud.node_types}) == 2
    assert "never spot" in file.warnings[0]


def test_each_type_has_its_own_setup_and_limits():
    file = launched(
        f"""\
max_workers: 5
initialization_commands: [shared]
setup_commands: [common]
docker: {{image: cpu}}
{HEAD}\
  cpu: {{{SMALL}, min_workers: 1}}
  none: {{max_workers: 0}}
  gpu:
    {SMALL}
    max_workers: 2
    idle_timeout_s: 7
    resources: {{GPU: 1}}
    docker: {{worker_image: cuda}}
    initialization_commands: [driver]
    worker_setup_commands: [torch]
"""
    )
    assert limits(file) == {"head-1": (3, 3), "cpu-1": (1, 5), "gpu-1": (0, 2)}
    assert [
        (it.initialization[0].text, it.role.setup[0].text, it.role.container.image, it.gpus)
        for it in file.plan.worker_types
    ] == [*[("shared", "common", "cpu", None)] * 2, ("driver", "torch", "cuda", 1)]
    assert [each.idle_timeout for each in file.plan.worker_types] == [300, 300, 7]


def test_a_huge_max_workers_is_shared_out_within_the_pools_limit():
    types = (
        f"  a: {{{SMALL}, min_workers: 600}}\n  b: {{{SMALL}}}\n  c: {{{SMALL}, max_workers: 2}}"
    )
    file = launched(f"max_workers: 999999999\n{HEAD}{types}")
    assert limits(file) == {"head-1": (3, 3), "a-1": (600, 797), "b-1": (0, 198), "c-1": (0, 2)}
    assert file.plan.cloud.max_workers == MAX_HOSTS - 3
    assert "max_workers: is lowered from 999999999 to 797 for 'a'" in file.warnings[0]


def test_names_are_valid_and_distinct_whatever_the_types_are_called():
    odd = ["ray.worker.default", "worker", "workers", "head", "head-worker", "gpu", "GPU", "gpu-1"]
    odd += ["ray.gpu", stem_of("ray.gpu"), "\u043e\u0434\u0438\u043d", "-", "x" * 99, "x" * 100]
    odd += ["ray.worker.gpu", "worker-gpu", "ray.worker.worker"]
    types = "".join(f"  {json.dumps(name)}: {{{SMALL}}}\n" for name in odd)
    spec = launched(HEAD + types).plan.cloud
    names = [name for each in spec.node_types for name in each.hosts]
    assert len(set(names)) == 3 + 2 * len(odd) and names[3] == "worker-1"
    assert all(len(name) < 40 and name.replace("-", "").isalnum() for name in names)
    assert all(name.isascii() and name[0] != "-" for name in names)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("provider:\n  type: aws", ":1: provider.region: is missing"),
        ("provider:\n  type: aws\n  regoin: x", ":3: provider.regoin: unknown key"),
        ("provider:\n  type: azur", ":2: provider.type: 'azur' is no cloud; did you mean azure?"),
        ("provider: {type: azure, location: x}", ":1: provider.resource_group: is missing"),
        (AZURE + HEAD, ":4: available_node_types.boss.node_config.azure_arm_parameters.vmSize"),
        (AWS + HEAD + "  w: {node_config: {}}", ":7: available_node_types.w.node_config.Instance"),
        (AWS + "head_node:\n  InstanceType: a\n  SubnetIds: [subnet-xxxx]", ":6: head_node.Sub"),
        (AWS + "head_node: {InstanceType: a, KeyName: <key>}", "'<key>' is a placeholder"),
        (AWS + f"{HEAD}  w: {{{SMALL}, min_workers: 12}}", "Ray's default of 2, but min_workers"),
        (AWS + "max_workers: 5000\nmin_workers: 5000", ":5: min_workers: asks for 5000"),
        (AWS + "cluster_name: lab*", ":4: cluster_name: must be letters"),
        (AWS + f"head_node: {{InstanceType: a, UserData: {'x' * 140_000}}}", "more than 128 KiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_only_up_needs_is_named_with_its_line_and_stops_no_apply(text, said):
    file = read(text, "")
    with pytest.raises(InvalidFile) as caught:
        file.for_launch()
    assert said in caught.value.message


def test_a_file_names_its_instances_for_down_unless_its_name_or_provider_is_bad():
    assert read("min_workers: 9", AWS).plan.cloud.cluster == "default"
    assert read("cluster_name: lab*", AWS).plan.cloud is None
    assert read("provider: {type: gcp}", "").plan.cloud is None


def test_check_shows_what_up_would_launch_or_why_it_would_not(tmp_path):
    (path := tmp_path / "c.yaml").write_text(AWS + "min_workers: 1")
    assert "`up` launches 4 instances on aws, in us-west-2" in (shown := check(path).output)
    assert "worker-1 to worker-2 (m5.large, spot): 1 of type ray.worker.default" in shown
    path.write_text("provider: {type: aws}")
    answer = json.loads(check("--json", path).output)
    assert answer["launch"] is None and ":1: provider.region: is missing" in answer["warnings"][0]


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="no public files beside the repository")
@pytest.mark.parametrize(
    ("name", "workers"),
    [
        ("aws-twelve-workers", ("m5.xlarge", 12, 12)),
        ("aws-node-types", ("g4dn.xlarge, spot", 2, 8)),
        ("aws-old-form-empty-image", ("m5.large, spot", 0, 2)),
    ],
)
def test_a_public_file_gives_its_workers(name, workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, worker = json.loads(check("--json", PUBLIC / f"{name}.yaml").output)["launch"]
    assert (worker["machine"], worker["min"], worker["max"]) == workers

import json
import random

import pytest
import yaml

from nodeagent.ray.file.describe import describe
from nodeagent.ray.file.kind import is_cluster_text
from nodeagent.ray.file.reader import parse_cluster_file, read_cluster_file
from nodeagent.ray.plan import ContainerPlan, ShellCommand
from nodeagent.textfile import InvalidFile
from tests.ray.file.files import SAMPLE, THREE_HOSTS, read, refusal

TEXT = SAMPLE.read_text()
CLOUD = "provider:\n  type: aws\n  region: us-west-2\n"


def texts(commands):
    return [command.text for command in commands]


def test_the_sample_gives_its_plan_and_no_warning():
    file = read_cluster_file(SAMPLE)
    plan = file.plan
    assert file.warnings == []
    assert (plan.name, plan.user, plan.head_host) == ("lab", "ada", "192.0.2.10")
    assert plan.worker_hosts == ("192.0.2.11", "192.0.2.12")
    assert (plan.standbys, plan.drain_timeout) == (("192.0.2.12",), 300)
    assert (plan.ports.gcs, plan.head_cpus, plan.worker_gpus) == (7000, 4, None)
    assert plan.initialization == (ShellCommand("initialization_commands[1]", "mkdir -p /data"),)
    options = "--gpus all -v /data:/data -e API_TOKEN=hunter2"
    assert plan.worker.container == ContainerPlan("example/trainer:1.10", "trainer", False, options)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("  ", "\u00a0\u00a0").encode(),
        f"---\n{TEXT}...\n".encode(),
        json.dumps(yaml.safe_load(TEXT), indent="\t").encode(),
        TEXT.replace("[192.0.2.11, 192.0.2.12]", "192.0.2.11, 192.0.2.12").encode(),
        TEXT.replace("[192.0.2.11, 192.0.2.12]", "[192.0.2.11 192.0.2.12]").encode(),
    ],
    ids=["windows", "utf-16", "pasted", "markers", "json", "no-brackets", "no-comma"],
)
def test_a_file_as_people_save_it_gives_the_same_plan(tmp_path, saved):
    (tmp_path / "c.yaml").write_bytes(saved)
    assert read_cluster_file(tmp_path / "c.yaml").plan == read_cluster_file(SAMPLE).plan


def test_missing_keys_take_rays_defaults():
    plan = read().plan
    assert (plan.name, plan.min_workers, plan.max_workers) == ("default", 2, 2)
    assert plan.takeover and plan.standbys is None and plan.head.container is None
    assert texts(plan.worker.start) == ["ray stop", "ray start --address=$RAY_HEAD_IP:6379"]
    assert "ray start --head --port=6379" in plan.head.start[1].text


def test_common_setup_comes_before_each_roles_own():
    plan = read("head_setup_commands: [h]\nworker_setup_commands: [w]\nsetup_commands: [a]").plan
    assert (texts(plan.head.setup), texts(plan.worker.setup)) == (["a", "h"], ["a", "w"])


def test_a_blank_image_means_no_docker():
    assert read('docker: {image: "", container_name: ""}').plan.worker.container is None


def test_the_head_and_repeats_among_the_workers_count_once():
    file = read(base=THREE_HOSTS.replace("[", "[192.0.2.1, 192.0.2.3, "))
    assert file.plan.worker_hosts == ("192.0.2.3", "192.0.2.2")
    assert len(file.warnings) == 2


def test_max_workers_picks_the_first_hosts_and_names_the_rest():
    file = read("max_workers: 1")
    assert file.plan.worker_hosts == ("192.0.2.2",)
    assert file.warnings[0].endswith("list two hosts here, and raise max_workers to 2")
    assert file.warnings[1] == "c.yaml:5: max_workers: is 1, so nothing runs on 192.0.2.3"


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("initial_workers: 2", "belongs to an older Ray"),
        ("setup_comands: [a]", "is ignored: unknown key; the nearest valid one is setup_commands"),
        ("image: ubuntu", "belongs under docker:"),
        ("  setup_commands: [a]", "remove its indent"),
        ("max_workers: 9", "lowered from 9 to 2"),
        ("min_workers: 9", "lowered from 9 to 2"),
        ("auth_mode: disabled", "makes a token"),
        ("file_mounts_sync_continuously: true", "run either again"),
        ("head_setup_commands: [pip install x]", "do not run for workers"),
        ("nodeagent: {standbys: [192.0.2.1]}", "none can take over"),
        ("nodeagent: {takeover: no, standbys: [192.0.2.2]}", "takeover is off"),
    ],
)
def test_what_is_ignored_or_changed_is_a_warning_with_its_line(more, said):
    [warning] = read(more).warnings
    assert warning.startswith("c.yaml:5: ") and said in warning


def test_the_last_of_a_repeated_key_counts():
    file = read("cluster_name: a\ncluster_name: b")
    assert file.plan.name == "b"
    assert file.warnings[0].startswith("c.yaml:6: ") and "line 5" in file.warnings[0]


@pytest.mark.parametrize(
    "name", ["a100.lab", "my cluster", "-x", "team/a:b@c", "集群", "👨\u200d🔧", "<name>"]
)
def test_a_cluster_may_have_any_name_as_in_ray(name):
    file = read(f"cluster_name: '{name}'")
    assert (file.plan.name, file.warnings) == (name, [])


@pytest.mark.parametrize(("typed", "name"), [("a" * 300, "a" * 100), (r"a\nb\e", "a_b_")])
def test_a_name_that_no_service_could_have_is_changed_with_a_warning(typed, name):
    file = read(f'cluster_name: "{typed}"')
    assert file.plan.name == name and "becomes" in file.warnings[0]


@pytest.mark.parametrize("users", ["[bob, ann, bob]", "'ann, bob'"])
def test_users_are_a_list_or_have_commas_between_them(users):
    assert read(f"nodeagent: {{users: {users}}}").plan.users == ("ann", "bob")


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("auth: {ssh_user: YOUR_USERNAME}", "is a placeholder"),
        ("auth: {ssh_private_key: <path to key>}", "is a placeholder"),
        ("cluster_name: [a, b]", "must be a single value"),
        ("max_workers: many", "max_workers"),
        ("setup_commands: [{echo a: b}]", "put the command in quotes"),
        ("docker: {head_image: a}", "no image for the worker"),
        ("file_mounts: {../x: y}", "'..'"),
        ("nodeagent: {standby: [192.0.2.2]}", "the nearest valid one is standbys"),
        ("nodeagent: {standbys: [192.0.2.9]}", "those are 192.0.2.2 and 192.0.2.3"),
        ("nodeagent: {ports_from: 6377}", "Ray uses 6379"),
        ("nodeagent: {users: [ann, '*']}", "is not a user's name"),
    ],
)
def test_an_error_names_its_line_and_cause(more, said):
    message = refusal(more)
    assert message.startswith("c.yaml:5: ") and said in message


@pytest.mark.parametrize(
    ("host", "said"),
    [
        ("HEAD_NODE_IP", "placeholder"),
        ("192.0.2.300", "not an IP address"),
        ("192.0.2.1:6379", "has a port"),
        ("ada@gpu1", "has a user"),
        ("$HEAD", "has a variable"),
        ("-oProxyCommand=x", "not one host name"),
    ],
)
def test_a_bad_host_is_refused(host, said):
    message = refusal(base=THREE_HOSTS.replace("192.0.2.1", host))
    assert message.startswith("c.yaml:3: provider.head_ip: ") and said in message


@pytest.mark.parametrize("kind", ["locl", "local.", "\uff4c\uff4f\uff43\uff41\uff4c"])
def test_a_mistyped_local_is_not_taken_for_a_cloud(kind):
    assert "did you mean local?" in refusal(base=THREE_HOSTS.replace("local", kind))


def test_a_pasted_key_is_not_repeated():
    message = refusal("auth: {ssh_private_key: '-----BEGIN PRIVATE KEY----- abc123'}")
    assert "holds a key itself" in message and "abc123" not in message


def test_a_cloud_file_runs_on_joined_hosts():
    file = read(
        """\
max_workers: 5
head_node_type: boss
available_node_types:
  boss: {resources: {CPU: 0}}
  gpu: {min_workers: 1, max_workers: 8, resources: {GPU: 2}, labels: {zone: a}}
""",
        CLOUD,
    )
    plan = file.plan
    assert (plan.head_host, plan.min_workers, plan.max_workers) == (None, 1, 5)
    assert (plan.head_cpus, plan.worker_gpus, plan.worker.labels) == (0, 2, {"zone": "a"})
    [warning] = file.warnings
    assert "will not launch aws instances" in warning and "provider.region" in warning


def test_a_cloud_file_with_no_workers_is_told_that_none_can_take_over():
    file = read("max_workers: 0", CLOUD)
    assert "raise it to 2" in file.warnings[-1]
    assert "Takeover: none, with no standby" in describe(file.plan)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (THREE_HOSTS, True),
        ("cluster_name: a\nprovider: [", True),
        ("command: echo cluster_name", False),
        ("command: train\nprovider: aws", False),
    ],
)
def test_a_cluster_file_is_told_from_a_job_file(text, expected):
    assert is_cluster_text(text) is expected


def test_a_damaged_file_gives_a_plan_or_a_placed_error():
    chance = random.Random(0)
    for _ in range(100):
        at = chance.randrange(len(TEXT))
        text = TEXT[:at] + chance.choice("[]{}:-'\"\n #$\\") + TEXT[at + chance.randrange(9) :]
        try:
            assert describe(parse_cluster_file(text, "c.yaml").plan)
        except InvalidFile as error:
            assert error.message.startswith("c.yaml:")

"""A launched cluster's later life: new leading hosts, edits by node type, and `ray down`."""

import pytest
import yaml

from tests.system.cloud.rig import PROJECT
from tests.system.cloud.test_aws import HEADS, file_with, node_type, words

ASK = """
import pathlib, ray
ray.init(namespace="test")
@ray.remote(num_cpus=1)
class Witness:
    def sees(self):
        files = [(pathlib.Path.home() / name).read_text().split() for name in ("setup", "data")]
        return [*files, __import__("os").getpid()]
def of_type(name):
    kept = {"name": name, "lifetime": "detached", "get_if_exists": True}
    return Witness.options(label_selector={"ray.io/node-group": name}, **kept).remote()
answer(ray.get([of_type(name).sees.remote() for name in "ab"], timeout=280))
"""


def two_types(least):
    types = {name: node_type(name, "m5.large", 1, least, 1) for name in "ab"}
    file = file_with(**types)
    file["available_node_types"]["head"]["resources"]["CPU"] = 1 - least
    return file


@pytest.mark.variant
def test_ray_and_its_files_outlast_every_first_host(aws):
    aws.cloud.make_rays_role()
    aws.laptop.host.write(f"{PROJECT}/data", "mounted")
    aws.write(two_types(least=0) | {"file_mounts": {"~/data": "data"}})
    aws.up()

    for name in reversed(HEADS):
        [lost] = aws.lose(name)

        def has_another(name=name, lost=lost):
            parts = (aws.ask("/v1/ray") or {"hosts": []})["hosts"]
            return aws.running()[name] and any(
                it["host"] == name and not it["ready"] for it in parts
            )

        aws.until(has_another, f"another {name} is on its way")
        assert aws.await_workers(3)["notes"] == []
        assert aws.instance(name).id != lost.id
    a, b = aws.python(ASK)
    assert (a[:2], b[:2]) == ([["a"], ["mounted"]], [["b"], ["mounted"]])


@pytest.mark.variant
def test_apply_keeps_the_types_and_ray_down_ends_min_workers(aws):
    aws.cloud.make_rays_role()
    file = two_types(least=1) | {"initialization_commands": ["touch ~/data"]}
    aws.write(file)
    aws.up()
    head, edited = aws.machine("head-1"), file["available_node_types"]["b"]

    def apply():
        head.write("/root/cluster.yaml", yaml.safe_dump(file))
        done = head.ctl("apply", "/root/cluster.yaml", check=False)
        aws.note(said := words(done.stdout + done.stderr))
        return done.returncode, said

    a, b = aws.python(ASK)
    edited["worker_setup_commands"].append("exit 7")
    code, said = apply()
    assert code == 1 and "b-1" in said and "exited with 7" in said
    edited["worker_setup_commands"][-1] = "echo more >> ~/setup"
    code, said = apply()
    assert code == 0 and "will not launch" not in said
    assert aws.python(ASK) == [a, [["b", "more"], *b[1:]]]
    edited["min_workers"] = 0
    assert "changes the min_workers of b" in apply()[1]

    head.ctl("ray", "down")
    aws.until(lambda: sorted(aws.running()) == HEADS, "only the leading hosts are left")

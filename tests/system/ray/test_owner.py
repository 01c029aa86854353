"""An ordinary user's cluster has the rights of that user's jobs."""

import json
import os

import pytest
import yaml

from nodeagent.client.connection import SYSTEM_SOCKET
from tests.system.ray.rig import (
    ACTIVATE,
    IMAGE,
    PATIENCE,
    borrowed_folders,
    import_image,
    start_commands,
)

SEEN = """
import json, os, pathlib, ray
ray.init()
@ray.remote
def look():
    status = dict(row.split(":", 1) for row in open("/proc/self/status"))
    return {
        **{name: status[name].split() for name in ("Uid", "Groups", "CapBnd", "NoNewPrivs")},
        "env": dict(os.environ),
        "set up": pathlib.Path("~/set-up").expanduser().read_text(),
    }
print(json.dumps(ray.get(look.remote())))
"""


def close_the_way_to_the_state_folder(lab, server):
    """Only root can pass its parent. The agent's socket gets a second name outside."""
    socket = lab.network.folder / f"{server.name}.sock"
    os.link(server.agent.socket, socket)
    server.host.run("ln", "-sfn", socket, SYSTEM_SOCKET)
    server.agent.state.parent.chmod(0o700)


def test_a_users_cluster_in_docker_runs_as_that_user_and_gets_no_more(lab):
    (server,) = lab.add_servers(1, docker=True, gpus=2, group="users")
    host = server.host
    host.run("useradd", "--create-home", "--shell", "/bin/bash", "--groups", "users", "ann")
    uid, groups = (host.run("id", flag, "ann").stdout.split() for flag in ("-u", "-G"))
    # As in Debian's images. Docker's init needs a place in /usr/sbin, so that is not borrowed.
    import_image(host.engine, files={"etc/profile": "PATH=/usr/bin\n", "usr/sbin/empty": ""})
    borrowed = {*map(str, borrowed_folders()), "/usr/bin", "/usr/lib", "/usr/lib64"} - {"/usr"}
    lab.join()
    close_the_way_to_the_state_folder(lab, server)
    host.write("/home/closed/secret", "SECRET=root's\n", 0o600)
    host.path("/home/closed").chmod(0o700)

    def ann(script, check=True):
        return server.shell(script, "ann", check=check, timeout=PATIENCE)

    ann("mkdir code data; echo model > code/model; echo WORD=two words > .env; ln -s /run up")
    options = [f"-v {it}:{it}:ro" for it in sorted(borrowed) if os.path.exists(it)]
    options += ["-v ~/data:/data", "--env-file .env", "-e NVIDIA_VISIBLE_DEVICES=all", "--gpus 1"]
    options += ['-e "EXPANDED_AS=$(id -G)"', "$(cat more)"]
    document = {
        "cluster_name": "anns",
        "provider": {"type": "local", "head_ip": server.address, "worker_ips": []},
        "docker": {"image": IMAGE, "pull_before_run": False, "run_options": options},
        "file_mounts": {"~/code": "~/code"},
        "setup_commands": [
            "mkdir -p ~/.local/bin && cp /usr/bin/whoami ~/.local/bin/installed",
            "installed | cat - ~/code/model > ~/set-up && touch /data/made ~/code/made",
        ],
        **start_commands(),
    }
    literal = document["docker"] | {"run_options": ["--cap-add SYS_ADMIN"]}
    host.write("/home/ann/cluster.yaml", yaml.safe_dump(document | {"docker": literal}))
    assert "'--cap-add'" in ann("nodeagentctl apply cluster.yaml", check=False).stderr
    assert "no Ray cluster" in ann("nodeagentctl ray status", check=False).stderr
    host.write("/home/ann/cluster.yaml", yaml.safe_dump(document))

    def apply_with(more):
        done = ann(f"echo {more} > more; nodeagentctl apply cluster.yaml", check=False)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    for more, said in (
        ("--privileged", "Only an admin's Ray cluster may have '--privileged'"),
        ("-v /home/closed/secret:/secret", "cannot mount /home/closed/secret"),
        ("-v /home/ann/up:/up", "it leads to /run, which is for admins"),
        ("--env-file /home/closed/secret", "ann cannot read the --env-file /home/closed/secret"),
    ):
        code, report = apply_with(more)
        assert code == 1 and said in report, f"{report}\n{lab.logs()}"
        assert host.engine.containers(stopped_too=True) == []

    code, report = apply_with("")
    assert code == 0, f"{report}\n{lab.logs()}"
    seen = json.loads(lab.python(server, SEEN))
    assert (seen["Uid"], set(seen["Groups"])) == (uid * 4, set(groups))
    assert (seen["CapBnd"], seen["NoNewPrivs"]) == (["0" * 16], ["1"])
    assert seen["set up"] == "ann\nmodel\n"
    assert seen["env"]["WORD"] == "two words"
    assert set(seen["env"]["EXPANDED_AS"].split()) == set(groups)
    assert seen["env"]["NVIDIA_VISIBLE_DEVICES"] in host.gpu_uuids
    assert "NODEAGENT_RAY" not in seen["env"]
    (redis,) = lab.vital(server, "redis")
    assert [str(os.stat(f"/proc/{redis}").st_uid)] == uid
    (copy,) = server.agent.state.glob("ray/files/*/*/content")
    assert (copy / "made").exists() and copy.parent.stat().st_uid == 0

    # Docker would follow it at the container's next start.
    ann("mv data old-data; ln -s /home/closed data")
    lab.kill(lab.vital(server, "gcs_server"))
    lab.await_ray(lambda ray: "it became a link" in json.dumps(ray), "the link to be refused")
    assert not lab.vital(server, "gcs_server")

    ann("nodeagentctl ray down")
    assert host.engine.containers(stopped_too=True) == []


@pytest.mark.variant
def test_a_users_cluster_without_docker_runs_as_that_user_and_keeps_its_files_private(lab):
    (server,) = lab.add_servers(1, group="users")
    for name in ("ann", "bob"):
        server.host.run("useradd", "--create-home", "--shell=/bin/bash", "--groups=users", name)
    server.host.write("/home/ann/.bashrc", f"{ACTIVATE}\n")
    lab.join()
    close_the_way_to_the_state_folder(lab, server)
    document = {
        "cluster_name": "anns",
        "provider": {"type": "local", "head_ip": server.address, "worker_ips": []},
        "auth": {"ssh_user": "root"},
        "file_mounts": {"~/copy": "~/code"},
        "initialization_commands": ["id -un > ~/set-up"],
        "setup_commands": ["cat ~/copy/model >> ~/set-up"],
        **start_commands(),
    }
    server.host.write("/home/ann/cluster.yaml", yaml.safe_dump(document))
    script = "mkdir code; echo model > code/model; nodeagentctl apply cluster.yaml"
    done = server.shell(script, "ann", check=False, timeout=PATIENCE)
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}\n{lab.logs()}"

    seen = json.loads(lab.python(server, SEEN))
    uid, groups = (server.host.run("id", flag, "ann").stdout.split() for flag in ("-u", "-G"))
    assert (seen["Uid"], set(seen["Groups"])) == (uid * 4, set(groups))
    assert seen["set up"] == "ann\nmodel\n"
    find = "find /tmp -name raylet.out -readable 2>/dev/null | wc -l"
    assert [server.shell(find, user).stdout for user in ("ann", "bob")] == ["2\n", "0\n"]

"""What `apt remove` and `apt purge` do to jobs and state, and what they say."""

import contextlib
import shutil

from tests.system.packaged.site import AGENT, until
from tests.system.testbed import BUSYBOX

PROXY = "nodeagent-job-proxy.service"


def answers(machine):
    with machine.host.socket() as caller, contextlib.suppress(ConnectionError):
        caller.connect(("127.0.0.1", 80))
        caller.sendall(b"GET /passwd HTTP/1.0\r\n\r\n")
        return b"200 OK" in caller.recv(100)
    return False


def test_remove_keeps_jobs_and_state_for_the_next_install(site):
    [machine] = site.install(1)
    site.form()
    token = machine.ctl("token").stdout
    job_id, pid = machine.start_job()

    said = machine.apt("remove", "nodeagent")
    assert "keep running" in said and f"still running: {machine.unit_of(pid)}" in said
    assert machine.agent_pid == 0
    assert not machine.has("/usr/lib/python3/dist-packages/nodeagent")

    machine.apt("install", "nodeagent")
    assert machine.ctl("token").stdout == token
    assert machine.ctl("exec", job_id, "--", "ps", "-o", "comm=", "-p", pid).stdout == "sleep\n"


def test_systemd_restarts_the_proxy_with_no_agent_and_remove_closes_its_ports(site):
    [machine] = site.install(1)
    site.form()
    serve = "exec python3 -m http.server --bind 127.0.0.1 --directory /etc 8000"
    machine.start_job("--service", "--expose=80:8000", script=serve)

    until(lambda: answers(machine), "the exposed port to answer")
    machine.run("systemctl", "stop", AGENT)
    first = machine.show(PROXY, "MainPID")
    machine.run("kill", "-KILL", first)
    until(lambda: machine.show(PROXY, "MainPID") != first and answers(machine), "another proxy")

    assert "exposed ports are closed" in machine.apt("remove", "nodeagent")
    assert not answers(machine)


def test_purge_stops_jobs_deletes_state_and_says_what_is_left_to_do(site, docker):
    [machine] = site.install(1)
    [engine] = docker([machine.host])
    # Debian's client, which matches its engine.
    shutil.copy("/usr/bin/docker", machine.root / "usr/bin")
    machine.configure(f'docker_socket = "{engine.socket}"\n')
    machine.write("/etc/nodeagent/token", "")
    site.form()
    _, pid = machine.start_job()
    unit = machine.unit_of(pid)
    in_container, _ = machine.start_job(f"--image={BUSYBOX}")
    unrelated = engine.run("sleep", "3600")

    said = machine.apt("purge", "nodeagent")
    assert f"stopping {unit}" in said and not machine.is_running(pid)
    assert f"stopped and removed the container nodeagent-{in_container}" in said
    assert [container["Id"] for container in engine.containers(stopped_too=True)] == [unrelated]
    assert "deleted /var/lib/nodeagent" in said and not machine.has("/var/lib/nodeagent")
    assert "nodeagentctl node forget" in said and "/etc/nodeagent/token is yours" in said
    assert machine.show(AGENT, "LoadState") == "not-found"

    machine.write("/usr/bin/dockerd", "", 0o755)
    said = machine.apt("install", "nodeagent")
    assert "nodeagentctl init" in said and '"live-restore": true' in said
    assert machine.status()["cluster"] is None


def test_purge_spares_what_is_not_ours_and_names_a_container_that_it_cannot_remove(site, docker):
    [machine] = site.install(1)
    [engine] = docker([machine.host])
    machine.configure(f'docker_socket = "{engine.socket}"\n')
    site.form()
    job_id, _ = machine.start_job(f"--image={BUSYBOX}")

    machine.write("/var/lib/nodeagent/datasets/mine", "")
    machine.write("/srv/data/mine", "")
    mount_point = "/var/lib/nodeagent/work/job/data"
    machine.run("mount", "--mkdir", "--bind", "/srv/data", mount_point)
    machine.run("mount", "--mkdir", "--bind", "/srv/data", "/var/lib/nodeagent/work/.drafts/data")
    machine.write("/srv/code/train.sh", "echo weights > model.pt")
    trained = machine.ctl("run", "-d", "--upload=/srv/code", "--", "sh", "train.sh").stdout.strip()
    machine.ctl("wait", trained)

    said = machine.apt("purge", "nodeagent")
    assert machine.has(f"/var/lib/nodeagent/work/{trained}-0-1/model.pt")
    assert "results are kept in /var/lib/nodeagent/work" in said
    assert machine.has("/var/lib/nodeagent/datasets/mine") and machine.has("/srv/data/mine")
    assert not machine.has("/var/lib/nodeagent/identity") and "kept the rest" in said
    assert f"could not remove the container nodeagent-{job_id}" in said
    assert len(engine.containers()) == 1

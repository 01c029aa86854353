"""The self-contained package, on a host with an old Python and in place of the ordinary one."""

import json
import re
import shutil

import pytest

from tests import release as last_release
from tests.system.packaged.site import AGENT, CONFIG, STANDALONE, on_each, until
from tests.system.packaged.test_removal import answers
from tests.system.packaged.test_up import FILE, REACHED, let_in
from tests.system.testbed import kernel
from tests.system.testbed.interior import ROOT

HOME = "/usr/lib/nodeagent"
PYTHON = f"{HOME}/bin/python3"


def installed(machine):
    words = ("--show", "--showformat=${db:Status-Abbrev}${Package}\n", "nodeagent*")
    lines = machine.output("dpkg-query", *words, check=False).splitlines()
    return [line.split()[1] for line in lines if line.startswith("ii")]


def test_up_picks_a_package_for_each_host_and_the_old_one_runs_jobs(site, release, old_suite):
    [old] = site.boot(1, old_suite)
    [new] = site.boot(1, both=True)
    assert STANDALONE in old.apt("install", "nodeagent", check=False) and not installed(old)

    new.apt("install", "nodeagent")
    new.run("ssh-keygen", "-t", "ed25519", "-N", "", "-f", "/root/.ssh/id_ed25519")
    new.write("/root/note", f"{REACHED}\n")
    new.write("/root/cluster.yaml", FILE.format(new.host.address, old.host.address))
    on_each([old, new], lambda each: let_in(each, new.output("cat", "/root/.ssh/id_ed25519.pub")))
    words = ("up", "/root/cluster.yaml", "--accept-new-host-keys", "--json", "--deb", release.both)
    done = new.ctl(*words, check=False, timeout=300)
    failures = json.loads(done.stdout)["failures"]
    assert any(it["host"] == old.host.address and REACHED in it["output"] for it in failures), done
    assert (installed(old), installed(new)) == ([STANDALONE], ["nodeagent"])
    assert [node["state"] for node in old.status()["nodes"]] == ["alive", "alive"]

    script = "ps -ww -o unit= -p $$; python3 -V; env; cat /proc/$$/maps"
    said = new.ctl("run", "--node", old.name, "--", "sh", "-c", script, user="trainer").stdout
    assert re.match(r"nodeagent-job-.*\.service\nPython 3\.(9|10)\.", said)
    assert HOME not in said and not re.search("PYTHON(HOME|PATH)|LD_LIBRARY_PATH", said)
    assert old.events("new head") and "Head is" in old.show(AGENT, "StatusText")

    for folder in ("lent", ".local/lib/python3.12/site-packages"):
        for module in ("click", "usercustomize"):
            old.write(f"/home/trainer/{folder}/{module}.py", "raise SystemExit(9)")
    env = {"PYTHONPATH": "/home/trainer/lent", "PYTHONHOME": "/usr"}
    assert new.name in old.ctl("status", user="trainer", env=env).stdout

    count = "import ssl; print(len(ssl.create_default_context().get_ca_certs()))"
    trusted = old.output("grep", "-c", "BEGIN CERT", "/etc/ssl/certs/ca-certificates.crt")
    assert old.output(PYTHON, "-I", "-c", count) == trusted
    assert old.output("dpkg", "--verify", STANDALONE).count(HOME) == 0


def test_it_needs_no_newer_glibc_than_debian_11_and_has_every_licence(release, tmp_path):
    [deb] = release.both.glob(f"{STANDALONE}_*.deb")
    assert kernel.run("ar", "t", deb).stdout.split()[1:] == ["control.tar.xz", "data.tar.xz"]
    kernel.run("dpkg-deb", "--extract", deb, tmp_path)
    programs = [tmp_path / PYTHON.lstrip("/"), *tmp_path.rglob("*.so"), *tmp_path.rglob("*.so.*")]
    needs = kernel.run("objdump", "--private-headers", *programs).stdout
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs))) <= 31

    licences = tmp_path / f"usr/share/doc/{STANDALONE}/licences"
    names = {line.split()[0] for line in (licences / "LIST").read_text().splitlines()}
    assert {"python", "openssl", "aiohttp", "pip"} < names
    assert {name for name in names if not any(licences.glob(f"{name}/*"))} == {"libsqlite"}


@pytest.mark.variant
def test_its_python_makes_a_venv_with_pip_and_the_shells_complete(site, old_suite):
    [machine] = site.install(1, old_suite)
    machine.run(PYTHON, "-I", "-m", "venv", "/srv/venv")
    assert machine.output("/srv/venv/bin/pip", "list", "--format=freeze").split("=")[::2] == [
        "pip",
        machine.output("/srv/venv/bin/pip", "--version").split()[1],
    ]
    script = """. /usr/share/bash-completion/completions/nodeagentctl
        COMP_WORDS=(nodeagentctl node dr) COMP_CWORD=2
        $(complete -p nodeagentctl | grep -o '_\\w*') nodeagentctl; echo "${COMPREPLY[@]}" """
    assert machine.output("bash", "-c", script) == "drain"
    machine.apt("purge", STANDALONE)
    assert not machine.has(HOME) and not machine.has("/var/lib/nodeagent")


@pytest.mark.variant
@pytest.mark.parametrize(
    ("first", "second"), [(STANDALONE, "nodeagent"), ("nodeagent", STANDALONE)]
)
def test_one_package_replaces_the_other_whose_purge_then_takes_nothing(site, first, second):
    [machine] = site.boot(1, both=True)
    machine.apt("install", first)
    machine.configure('labels = { rack = "a" }\n')
    site.form()
    token = machine.ctl("token").stdout
    job_id, pid = machine.start_job(script="until [ -e /go ]; do sleep 0.1; done; echo on; exit 7")

    assert "nodeagentctl init" not in machine.apt("install", second)
    assert installed(machine) == [second] and machine.agent_pid
    assert machine.has(HOME) == (second == STANDALONE)
    # With no agent, the lock on the state does not protect it.
    machine.run("systemctl", "stop", AGENT)
    assert f"belong to the package {second}" in machine.apt("purge", first)
    machine.run("systemctl", "start", AGENT)

    assert machine.output("systemctl", "is-enabled", AGENT) == "enabled"
    assert "rack" in machine.output("cat", CONFIG) and machine.ctl("token").stdout == token
    until(lambda: machine.job(job_id)["tasks"][0]["state"] == "running", "the job to be found")
    assert machine.ctl("exec", job_id, "--", "ps", "-o", "comm=", "-p", pid).stdout == "sh\n"
    machine.write("/go", "")
    assert machine.ctl("wait", job_id, check=False).returncode == 7
    assert machine.ctl("logs", job_id).stdout.split() == [str(pid), "on"]

    assert "deleted /var/lib/nodeagent" in machine.apt("purge", second)


@pytest.mark.variant
def test_a_swap_opens_exposed_ports_again(site):
    [machine] = site.boot(1, both=True)
    machine.apt("install", "nodeagent")
    site.form()
    serve = "exec python3 -m http.server --bind 127.0.0.1 --directory /etc 8000"
    machine.start_job("--service", "--expose=80:8000", script=serve)
    until(lambda: answers(machine), "the exposed port to answer")

    assert "exposed ports are closed" in machine.apt("install", STANDALONE)
    until(lambda: answers(machine), "the exposed port to answer again")


@pytest.mark.variant
def test_a_swap_disarms_the_last_releases_purge_in_the_same_run(site):
    [machine] = site.boot(1, both=True)
    machine.apt("install", "nodeagent")
    site.form()
    job_id, pid = machine.start_job()
    script = last_release.read("packaging/deb/debian/nodeagent.postrm")
    machine.write("/var/lib/dpkg/info/nodeagent.postrm", script, 0o755)
    machine.apt("install", "--purge", STANDALONE)
    assert installed(machine) == [STANDALONE]
    assert machine.is_running(pid) and machine.job_in_state(job_id, "running")


@pytest.mark.variant
def test_a_swap_that_purges_in_the_same_run_keeps_state_and_jobs(site):
    [machine] = site.boot(1, both=True)
    machine.apt("install", STANDALONE)
    machine.configure('labels = { rack = "a" }\n')
    site.form()
    job_id, pid = machine.start_job()
    assert "belong to the package nodeagent" in machine.apt("install", "--purge", "nodeagent")
    assert machine.is_running(pid) and machine.job_in_state(job_id, "running")
    assert "rack" in machine.output("cat", CONFIG)


@pytest.mark.variant
def test_an_upgrade_that_replaces_its_python_keeps_jobs(site, old_suite):
    [machine] = site.install(1, old_suite)
    site.form()
    job_id, pid = machine.start_job(script="until [ -e /go ]; do sleep 0.1; done; echo on; exit 7")
    agent, inode = machine.agent_pid, machine.output("stat", "-Lc", "%i", PYTHON)

    machine.apt("reinstall", STANDALONE)
    assert machine.agent_pid not in (0, agent)
    assert machine.output("stat", "-Lc", "%i", PYTHON) != inode
    machine.write("/go", "")
    assert machine.ctl("wait", job_id, check=False).returncode == 7
    assert machine.ctl("logs", job_id).stdout.split() == [str(pid), "on"]


@pytest.mark.variant
def test_with_no_micromamba_make_deb_gives_the_ordinary_package_and_says_so(tmp_path):
    path = "/usr/sbin:/usr/bin:/sbin:/bin"
    if shutil.which("micromamba", path=path):
        pytest.skip("micromamba is among the system's own programs")
    done = kernel.run(
        "env", f"PATH={path}", "make", "deb", f"DIST={tmp_path}", cwd=ROOT, timeout=600
    )
    assert re.search("Left out nodeagent-standalone.* needs micromamba", done.stderr)
    assert [deb.name.split("_")[0] for deb in tmp_path.glob("*.deb")] == ["nodeagent"]

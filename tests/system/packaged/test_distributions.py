"""The package that suits it, on each distribution in SUITES."""

from tests.system.packaged.site import AGENT, SOURCES, until


def test_it_installs_runs_a_job_and_keeps_it_through_a_library_upgrade(site, suite):
    [machine] = site.install(1, suite=suite)
    assert f"VERSION_CODENAME={suite}" in machine.output("cat", "/etc/os-release")
    machine.add_user("alice", "nodeagent")
    site.form()
    assert machine.ctl("run", "--", "id", "-un", user="alice").stdout == "alice\n"
    job_id, pid = machine.start_job(user="alice")
    agent = machine.agent_pid

    # As dpkg replaces a library, which the agent, the keeper and the job all have loaded.
    replace = 'file=$(realpath /lib/*/libc.so.6); cp -p "$file" /new; mv /new "$file"'
    machine.run("sh", "-ec", replace)
    said = machine.run("needrestart", "-l", "-r", "a")
    until(lambda: machine.agent_pid not in (0, agent), "needrestart to restart the agent")
    assert machine.unit_of(pid) in said.stdout + said.stderr
    assert machine.is_running(pid) and machine.job_in_state(job_id, "running")
    assert machine.journal(f"--unit={AGENT}", "--priority=warning", "--quiet") == ""

    machine.reboot()
    assert machine.job_in_state(job_id, "failed")["reason"]["code"] == "host_shutdown"


def test_apt_refuses_a_repository_that_was_changed_after_signing(site, release):
    [machine] = site.boot(1)
    machine.run("cp", "-R", release.later / "apt", "/srv/changed")
    machine.run("sed", "-i", "s/^Origin: .*/Origin: changed/", "/srv/changed/InRelease")
    machine.run("sed", "-i", "s|^URIs: .*|URIs: file:/srv/changed|", SOURCES)
    assert "BADSIG" in machine.apt("update", check=False)

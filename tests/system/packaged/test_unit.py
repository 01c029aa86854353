"""One host: the agent's unit, its jobs' units, and what the hardening must leave working."""

import pytest

from tests.system.packaged.site import AGENT, CONFIG, until
from tests.system.testbed import BUSYBOX

# Prints what a process has inherited.
INHERITED = """nice; cat /proc/self/oom_score_adj; grep -E '^(Seccomp|CapBnd):' /proc/self/status
readlink /proc/self/ns/mnt /proc/self/ns/uts"""


@pytest.fixture(scope="module")
def machine(shared_site):
    [machine] = shared_site.install(1)
    machine.add_user("alice", "nodeagent")
    shared_site.form()
    return machine


@pytest.fixture
def settings(machine):
    """Puts agent.toml back afterwards."""
    original = machine.output("cat", CONFIG)
    yield
    machine.configure(original)


def test_systemd_finds_no_fault_in_the_unit(machine):
    verified = machine.run("systemd-analyze", "verify", "--man=no", AGENT)
    assert verified.stdout + verified.stderr == ""


def test_jobs_exec_and_health_checks_inherit_nothing_from_the_agent(machine):
    plain = machine.output("systemd-run", "--quiet", "--pipe", "sh", "-c", INHERITED)
    assert machine.ctl("run", "--", "sh", "-c", INHERITED, user="alice").stdout.strip() == plain

    check = f"--health-cmd=({INHERITED}) > checked".replace("\n", "; ")
    job_id, pid = machine.start_job(
        "--service", "--health-interval=1s", "--workdir=/home/alice", check, user="alice"
    )
    until(lambda: machine.job(job_id)["tasks"][0]["ready"], "the health check to pass")
    until(lambda: machine.output("cat", "/home/alice/checked") == plain, "the check's findings")

    script = f"id -un; ps -ww -o unit= -p $$; {INHERITED}"
    beside = machine.ctl("exec", job_id, "--", "sh", "-c", script, user="alice").stdout
    assert beside == f"alice\n{machine.unit_of(pid)}\n{plain}\n"
    assert machine.unit_of(pid) == f"nodeagent-job-{job_id}-0-1.service"
    on_terminal = machine.ctl(
        "exec", "-t", job_id, "--", "sh", "-c", "echo hi >$(tty)", user="alice"
    )
    assert on_terminal.stdout.strip() == "hi"
    machine.ctl("cancel", job_id)


@pytest.mark.variant
def test_run_it_and_forward_work_under_the_units_hardening(machine):
    script = "echo $(id -un) $(ps -ww -o unit= -p $$) >$(tty); exit 3"
    shown = machine.ctl("run", "-t", "--", "sh", "-c", script, user="alice", check=False)
    assert shown.returncode == 3 and shown.stdout.startswith("alice nodeagent-job-")

    serve = "exec python3 -m http.server --bind 127.0.0.1 8000"
    job_id, _ = machine.start_job(script=serve, user="alice")
    try:
        forward = f"timeout 60 nodeagentctl forward {job_id} 9000:8000"
        get = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:9000').status)"
        then = f'read -r line; python3 -c "{get}"; nodeagentctl cancel {job_id} >/dev/null'
        done = machine.run("sh", "-c", f"{forward} | ({then})")
        assert done.stdout == "200\n", done.stderr
    finally:
        machine.ctl("cancel", job_id, check=False)


def test_a_user_works_in_their_upload_inside_the_state_folder(machine):
    machine.write("/srv/project/input", "sent\n")
    command = ("--", "sh", "-c", "cp input copy; cat $PWD/copy")
    assert machine.ctl("run", "--upload=/srv/project", *command, user="alice").stdout == "sent\n"


def test_cancelling_a_job_ends_its_whole_tree_and_its_unit(machine):
    daemon = "(setsid env -i sh -c 'trap \"\" TERM; exec sleep 7777' &)"
    job_id, pid = machine.start_job("--stop-grace=1s", script=f"{daemon}; exec sleep 7777")
    unit = machine.unit_of(pid)

    def sleepers():
        return machine.output("pgrep", "-cfx", "sleep 7777", check=False)

    until(lambda: sleepers() == "2", "the job to start its daemon")
    machine.ctl("cancel", job_id)
    machine.job_in_state(job_id, "cancelled")
    assert sleepers() == "0"
    until(lambda: machine.show(unit, "LoadState") == "not-found", "the unit to go")


def test_tasks_that_are_starting_during_restarts_each_run_once(machine):
    command = ("--", "sh", "-c", "echo $NODEAGENT_TASK >>/srv/ran")
    job_id = machine.ctl("run", "-d", "--array=30", *command).stdout.strip()
    for _ in range(2):
        machine.run("systemctl", "restart", AGENT)
    machine.job_in_state(job_id, "succeeded")
    assert sorted(map(int, machine.output("cat", "/srv/ran").split())) == list(range(30))


def test_tasks_that_are_starting_while_systemd_is_upgraded_all_run(machine):
    job_id = machine.ctl("run", "-d", "--array=30", "--", "true").stdout.strip()
    for _ in range(2):
        machine.run("systemctl", "daemon-reexec")
    machine.job_in_state(job_id, "succeeded")


def test_a_unit_that_fails_before_its_keeper_runs_fails_its_task(machine):
    override = "/run/systemd/system/nodeagent-job-.service.d"
    settings = "[Service]\nWorkingDirectory=/missing\n"
    machine.run("install", "-D", "/dev/stdin", f"{override}/broken.conf", input=settings)
    try:
        machine.run("systemctl", "daemon-reload")
        # Sooner than the agent gives up on a keeper that is merely slow.
        ran = machine.ctl("run", "--", "true", check=False, timeout=50)
    finally:
        machine.run("rm", "-r", override)
        machine.run("systemctl", "daemon-reload")
    assert ran.returncode and "see the journal" in ran.stderr


def test_there_is_no_start_limit(machine, settings):
    machine.write(CONFIG, 'bind = "198.19.255.9"\n')
    assert machine.run("systemctl", "restart", AGENT, check=False).returncode != 0
    until(lambda: int(machine.show(AGENT, "NRestarts")) > 6, "more tries than systemd's default")
    machine.run("ip", "address", "add", "198.19.255.9/32", "dev", "eth0")
    until(lambda: machine.show(AGENT, "SubState") == "running", "the agent to bind")


def test_a_mistyped_setting_is_refused_once_with_its_line(machine, settings):
    machine.write(CONFIG, '# Ours.\nname = "a"\nhead_priorty = 2\n')
    assert machine.run("systemctl", "restart", AGENT, check=False).returncode != 0
    assert machine.show(AGENT, "SubState") == "failed"
    fault = f"{CONFIG}:3: head_priorty: unknown setting; the nearest valid one is head_priority"
    until(lambda: fault in machine.journal(f"--unit={AGENT}"), "the fault in the journal")


def test_the_journal_has_structured_fields(machine):
    machine.ctl("run", "--", "sh", "-c", "exit 3", check=False)
    entry = machine.events("ended")[-1]
    assert (entry["NODEAGENT_EXIT_CODE"], entry["PRIORITY"]) == ("3", "6")
    assert entry["_SYSTEMD_UNIT"] == AGENT and "exit_code=3" in entry["MESSAGE"]

    # Longer than a datagram, and with a line break.
    code = (
        "import structlog; from nodeagent.daemon import journal;"
        "journal.configure('journal', 'info');"
        "structlog.get_logger().info('long', a='x\\n' * 10**5)"
    )
    python = machine.output("sed", "-n", "1s/#!//p", "/usr/bin/nodeagent").split()
    machine.run(*python, "-c", code)
    [entry] = until(lambda: machine.events("long"), "the entry")
    assert entry["NODEAGENT_A"] == "x\n" * 10**5


def test_docker_and_credential_helpers_work_under_the_hardening(machine, docker, settings):
    [engine] = docker([machine.host])
    machine.configure(f'docker_socket = "{engine.socket}"\n')
    ran = machine.ctl("run", f"--image={BUSYBOX}", "--", "id", "-u", user="alice")
    assert ran.stdout.strip() == machine.output("id", "-u", "alice")

    machine.write(
        "/usr/local/bin/docker-credential-note", '#!/bin/sh\nid -un >"$HOME/asked"', 0o755
    )
    for user, home in (("root", "/root"), ("alice", "/home/alice")):
        machine.write(f"{home}/.docker/config.json", '{"credsStore": "note"}')
        # The helper is asked before the pull, for which no registry listens.
        machine.ctl("run", "--image=127.0.0.1:9/private", "--", "true", user=user, check=False)
        assert machine.output("cat", f"{home}/asked") == user


def test_exec_sessions_outlive_the_agents_unit(machine, docker, settings):
    [engine] = [machine.host.engine] if machine.host.engine else docker([machine.host])
    machine.configure(f'docker_socket = "{engine.socket}"\n')
    jobs = [machine.start_job(*more, user="alice")[0] for more in ((), (f"--image={BUSYBOX}",))]
    script = "echo $(id -u); read word; echo $word; exit 3"
    for job_id in jobs:
        machine.run(
            *("systemd-run", f"--unit=user-{job_id}", "--uid=alice", "sh", "-c"),
            f"""(until [ -e /run/back ]; do sleep 0.1; done; echo again) |
                nodeagentctl exec -i {job_id} sh -c '{script.replace("$", "$$")}' > /tmp/{job_id}
                echo $$? >> /tmp/{job_id}""",
        )

    def said(job_id):
        return machine.output("cat", f"/tmp/{job_id}", check=False).split()

    until(lambda: all(map(said, jobs)), "the commands to start")
    holders = machine.output("pgrep", "-f", "holder/__main__").split()
    units = sorted(machine.unit_of(pid).partition("-exec-")[0] for pid in holders)
    assert units == sorted(f"nodeagent-job-{job_id}-0-1" for job_id in jobs)
    machine.run("systemctl", "kill", "--signal=KILL", AGENT)
    machine.run("touch", "/run/back")
    whole = [machine.output("id", "-u", "alice"), "again", "3"]
    until(lambda: [said(job_id) for job_id in jobs] == [whole, whole], "their ends")
    until(lambda: not any(map(machine.is_running, holders)), "the holders to end")
    for job_id in jobs:
        machine.ctl("cancel", job_id)
        machine.job_in_state(job_id, "cancelled")


def test_a_task_waits_with_a_reason_until_users_can_be_looked_up(machine):
    machine.run(
        *("systemd-run", "--no-block", "--unit=directory", "--property=Type=oneshot"),
        *(f"--property={order}=nss-user-lookup.target" for order in ("Before", "Wants")),
        *("sh", "-c", "until [ -e /run/directory-is-up ]; do sleep 0.1; done"),
    )
    machine.run("systemctl", "restart", AGENT)
    job_id = machine.ctl("run", "-d", "--", "true").stdout.strip()
    until(lambda: "nss-user-lookup" in str(machine.job(job_id)["reason"]), "the reason")
    machine.run("touch", "/run/directory-is-up")
    machine.job_in_state(job_id, "succeeded")


def test_logging_out_leaves_a_jobs_shared_memory_alone(machine):
    settings = machine.output("systemd-analyze", "cat-config", "systemd/logind.conf")
    assert "RemoveIPC=no" in settings.splitlines()

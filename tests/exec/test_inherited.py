"""A process on a host that may lack the submitter's folder, programs or account."""

import dataclasses
import os
import pwd
import resource
import socket
from dataclasses import asdict, replace

import pytest

from nodeagent.api.callers import Callers, SocketPeer
from nodeagent.exec import accounts, distributed
from nodeagent.jobfile import inherit, shell
from nodeagent.model.launch import Inherited, Launch, Owner, Ulimit
from nodeagent.model.reports import Ending
from nodeagent.model.spec import at_level_1
from tests.exec.rig import HOST, job
from tests.exec.test_processes import as_root
from tests.waiting import wait_for


@pytest.fixture
def submit(rig, monkeypatch):
    """A job as `run` makes it in the folder `project`, which has train.sh."""
    (folder := rig.folder / "project").mkdir()
    (folder / "train.sh").write_text("echo first")

    def submit(*command):
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            captured = shell.capture(Launch(command), False, os.environ)
            captured = dataclasses.replace(captured, env=shell.passed_on(os.environ))
        return job(command, inherited=inherit.read(asdict(captured)))

    submit.folder = folder
    return submit


def as_on_another_host(folder, script=None):
    """The same path is another folder."""
    folder.rename(folder.with_name("elsewhere"))
    if script is not None:
        folder.mkdir()
        (folder / "train.sh").write_text(script)


def test_on_shared_storage_the_newest_code_runs(rig, submit):
    assignment = submit("sh", "train.sh")
    script, (named,) = submit.folder / "train.sh", assignment.launch.inherited.named
    # File times are coarser than this test is quick.
    wait_for(
        lambda: script.write_text("echo edited") and script.stat().st_ctime_ns > named.changed_at,
        "a later time",
    )
    assert rig.run(assignment).tail == b"edited\n"


def test_a_hosts_own_copy_serves_if_it_has_the_same_code(rig, submit):
    assignment = submit("sh", "train.sh")
    as_on_another_host(submit.folder, "echo first")
    assert rig.run(assignment).tail == b"first\n"


@pytest.mark.parametrize("script", [None, "echo stale"])
def test_a_host_without_the_code_does_not_start_and_says_what_to_do(rig, submit, script):
    assignment = submit("sh", "-c", "cd . && sh train.sh")
    as_on_another_host(submit.folder, script)
    report = rig.run(assignment)
    assert (report.ending, report.reason.code) == (Ending.NOT_STARTED, "no_workdir")
    assert all(it in report.reason.message for it in (HOST, str(submit.folder), "--upload ."))


def test_an_absolute_path_is_compared_too(rig, submit):
    assignment = submit("sh", f"{submit.folder}/train.sh")
    as_on_another_host(submit.folder, "echo stale")
    assert "not the file that you submitted" in rig.run(assignment).reason.message


def test_a_cloned_hosts_older_file_is_not_taken_for_shared_storage(rig, submit):
    inherited = submit("sh", "train.sh").launch.inherited
    (stale,) = inherited.named
    named = (replace(stale, digest="0" * 64, changed_at=stale.changed_at + 1),)
    assignment = job("sh train.sh", inherited=replace(inherited, named=named))
    assert rig.run(assignment).reason.code == "no_workdir"


def test_during_an_upgrade_it_is_still_that_folder_and_no_other_python(rig, submit, monkeypatch):
    (program := rig.folder / "env/bin/python").parent.mkdir(parents=True)
    program.symlink_to("/bin/sh")
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    first, second = (submit("python", "train.sh") for _ in range(2))
    assert rig.run(replace(first, launch=at_level_1(first.launch))).tail == b"first\n"
    program.unlink()
    assert rig.run(replace(second, launch=at_level_1(second.launch))).exit_code == 127


def test_a_command_that_names_no_file_gets_an_empty_folder_and_not_the_home(rig, submit):
    assignment = submit("sh", "-c", "ls -A; pwd; echo $HOME")
    as_on_another_host(submit.folder)
    folder, home = rig.run(assignment).tail.decode().split()
    assert folder.startswith(f"{rig.state_dir}/work/") and home == os.path.expanduser("~")


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_an_environment_whose_python_is_a_dead_link_counts_as_missing(
    rig, submit, monkeypatch, variable
):
    (folder := rig.folder / "env/bin").mkdir(parents=True)
    (base := rig.folder / "base-python").touch()
    (folder / "python").symlink_to(base)
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.setenv(variable, str(folder.parent))
    assignment = submit("sh", "train.sh")
    base.unlink()
    assert rig.run(assignment).reason.code == "no_environment"


def test_the_submitters_path_comes_before_the_hosts_unless_the_job_sets_one(rig):
    rig.restart(env={"PATH": "/host:/bin", "A": "host"})
    inherited = Inherited({"PATH": "/mine:/bin", "A": "shell", "B": "shell"})
    assert rig.run(job("echo $PATH $A $B", inherited=inherited)).tail.split() == [
        b"/mine:/bin:/host", b"host", b"shell"
    ]  # fmt: skip
    assert rig.run(job("echo $PATH", inherited=inherited, env={"PATH": "/bin"})).tail == b"/bin\n"


def test_every_process_has_open_files_and_locked_memory_unless_it_says_otherwise(rig):
    files, locked = map(resource.getrlimit, (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK))
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, files[1]))
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, locked[1]))
    try:
        plain = rig.run(job("ulimit -Sn; ulimit -Sl")).tail.decode().split()
        own = rig.run(job("ulimit -Sn", ulimits=(Ulimit("nofile", 99, 99),))).tail
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, files)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, locked)
    assert int(plain[0]) == min(65536, files[1]) > 1024 and own == b"99\n"
    assert plain[1] in ("unlimited", str(locked[1] // 1024))


def test_an_interface_in_the_users_nccl_conf_wins(rig, gpus, monkeypatch):
    (rig.folder / ".nccl.conf").write_text("# ours\nNCCL_SOCKET_IFNAME==ib0\n")
    entry = pwd.getpwuid(os.geteuid())
    at_home = pwd.struct_passwd((*entry[:5], str(rig.folder), entry[6]))
    monkeypatch.setattr(pwd, "getpwnam", lambda _: at_home)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: at_home)
    assignment = job("echo $GLOO_SOCKET_IFNAME ${NCCL_SOCKET_IFNAME-unset}", gpus=gpus[:1])
    defaults = distributed.default_variables(assignment, "127.0.0.1", ())
    assert rig.run(replace(assignment, defaults=defaults)).tail == b"lo unset\n"


def test_a_port_is_not_free_while_any_program_or_task_has_it(monkeypatch):
    with socket.create_server(("127.0.0.9", 0)) as listener:
        port = listener.getsockname()[1]
        assert not distributed.port_is_free(port)
        spare = [it for it in distributed.OWN_PORTS[:20] if distributed.port_is_free(it)][:2]
        monkeypatch.setattr(distributed, "OWN_PORTS", [port, *spare])
        for _ in range(10):
            env = distributed.default_variables(job("true"), "127.0.0.1", {str(spare[0])})
            assert env["MASTER_PORT"] == str(spare[1])


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """A host that asks LDAP, which does not answer for `ann` until she is put in this map."""
    (tmp_path / "nsswitch.conf").write_text("# users\npasswd:  files ldap\n")
    monkeypatch.setattr(accounts, "ETC", tmp_path)
    users = {}
    monkeypatch.setattr(pwd, "getpwnam", users.__getitem__)
    return users


@as_root
def test_a_task_waits_out_an_outage_of_the_directory_and_then_has_its_account(rig, directory):
    key = rig.start(job("id -g", owner=Owner("ann", 54321, 54321)))
    assert "directory of users" in rig.waiting(key, "path_hung").reason.message
    directory["ann"] = pwd.struct_passwd(("ann", "x", 54321, 777, "", "/", "/bin/sh"))
    assert rig.ended(key).tail == b"777\n"


@as_root
def test_it_never_runs_under_a_bare_uid_there(rig, directory, monkeypatch):
    monkeypatch.setattr(accounts, "OUTAGE_SECONDS", 0)
    report = rig.run(job("id", owner=Owner("ann", 54321, 54321)))
    assert (report.ending, report.reason.code) == (Ending.NOT_STARTED, "unknown_user")
    callers = Callers()
    assert "try again" in rig.wait(callers.identify(SocketPeer(54321, 54321))).message
    callers.close()


@pytest.mark.parametrize("is_set_up", [False, True])
def test_sss_counts_as_a_directory_only_where_it_is_set_up(tmp_path, monkeypatch, is_set_up):
    (tmp_path / "nsswitch.conf").write_text("passwd: files systemd sss # ldap\nnetgroup: nis\n")
    monkeypatch.setattr(accounts, "ETC", tmp_path)
    if is_set_up:
        (tmp_path / "sssd").mkdir()
        (tmp_path / "sssd/sssd.conf").touch()
    assert accounts.uses_directory() == is_set_up

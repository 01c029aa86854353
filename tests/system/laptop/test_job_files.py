"""Whose files a job means, where the laptop and the hosts have the same paths and other files."""

import pytest

ON_GPU1 = ("run", "--node", "gpu1")


@pytest.fixture
def alice(lab):
    lab.alice.write("twin/train.py", "print('new')")
    lab.gpu1.shell("mkdir -p twin && echo \"print('stale')\" | tee twin/train.py train.py", "alice")
    yield lab.alice
    lab.gpu1.shell("rm -r twin train.py", "alice")


def test_a_hosts_copy_runs_only_when_it_is_asked_for(alice):
    for script in ("train.py", "/home/alice/twin/train.py"):
        refused = alice.ctl(*ON_GPU1, "--", "python3", script, cwd="twin")
        assert (refused.returncode, refused.stdout) == (2, "")
        assert "--upload ." in refused.stderr
    command = ("--", "python3", "train.py")
    assert alice.out(*ON_GPU1, "--upload", ".", *command, cwd="twin") == "new"
    assert alice.out(*ON_GPU1, "--workdir", "~/twin", *command, cwd="twin") == "stale"


def test_the_laptops_data_does_not_become_an_empty_volume(alice):
    alice.write("only-here/data", "1")
    alice.write("twin/job.yaml", "image: busybox\nvolumes: [~/only-here:/data, ~/twin:/code]\n")
    refused = alice.ctl("apply", "twin/job.yaml")
    assert refused.returncode == 2
    assert "gpu1 has no /home/alice/only-here" in refused.stderr and "~/twin" not in refused.stderr


def test_a_variable_that_only_the_hosts_code_reads_is_not_dropped_in_silence(alice):
    first, second = (alice.ctl(*ON_GPU1, "--", "env", env={"SHAPE": "round"}) for _ in range(2))
    assert "SHAPE" not in first.stdout and "seen to read them: SHAPE." in first.stderr
    assert second.returncode == 0 and "SHAPE" not in second.stderr


def test_only_a_login_node_passes_on_its_folder(alice):
    words = (*ON_GPU1, "--", "sh", "-c", "echo ${COLOUR:-none} $PWD")
    done = alice.ctl(*words, cwd="twin", env={"COLOUR": "red"})
    assert done.stdout == "red /home/alice\n" and "Passing on COLOUR" in done.stderr

    shared = {"cwd": "twin", "env": {"COLOUR": "red", "NODEAGENT_SHARED_STORAGE": "1"}}
    assert alice.out(*words, **shared) == "red /home/alice/twin"
    mistaken = alice.ctl(*ON_GPU1, "--", "python3", "train.py", **shared)
    assert mistaken.stdout == "" and "is not the file that you submitted" in mistaken.stderr

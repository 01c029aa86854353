"""Commands that are refused because they would quietly do something else than by hand."""

import pytest

from nodeagent.document.reader import read_document
from nodeagent.jobfile.keys import to_spec
from nodeagent.jobfile.pitfalls import lacks_gpus, pitfalls
from nodeagent.jobfile.reader import job_file_from
from nodeagent.textfile import InvalidFile


def causes(folder, command, **keys):
    document = {"command": command, **keys}
    return " ".join(it.message for it in pitfalls(document, to_spec(document), folder, True))


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        ("#SBATCH --gres=gpu:4", "--gpus 4"),
        ("#SBATCH --gres gpu:a100:2,tmp:100 # two", "--gpus 2"),
        ("#SBATCH -G 1 -x big,g[08-10,7]b", "--gpus 1 --exclude big,g08b,g09b,g10b,g7b"),
        ("#SBATCH -G 1 --exclude=./bad-hosts", "--gpus 1"),
        ("#SBATCH -G 1 --exclude=g[1-99999999999999999999999]", "--gpus 1"),
        ("#SBATCH --gres=gpu", "--gpus 1"),
        ("#SBATCH -N2 -G 16", "--gpus 8 --nodes 2"),
        ("#SBATCH --nodes=2-4\n#SBATCH --gpus-per-node=h100:8", "--gpus 8 --nodes 2"),
        ("#SBATCH --ntasks-per-node=4 --gpus-per-task=1 -c 6", "--gpus 4 --cpus 24"),
        ("#SBATCH -a 0-9,20-30:5%2 --mem=4000", "--array 0-9,20-30:5%2 --memory 4000M"),
        ("#SBATCH --array=7 --requeue", "--array 7-7 --retries 1"),
        ("#BSUB -J sweep[1-10:3,20]%2", "--array 1-10:3,20%2"),
        ("#SBATCH -G1 --time=1-12 -p gpu --mem=32gb", "--gpus 1 --memory 32G --timeout 1d12h"),
        ("#SBATCH -G1 -t 04:30:00\n#SBATCH -J 'unclosed", "--gpus 1 --timeout 4h30m"),
        ("#SBATCH -G1 -t 90", "--gpus 1 --timeout 90m"),
        ("#PBS -l select=1:ngpus=4", "--gpus 4"),
        ("#PBS -J 1-10", "--array 1-10"),
        ('#BSUB -gpu "num=2"', "--gpus 2"),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_batch_header_is_refused_with_flags_that_are_then_taken(
    tmp_path, header, flags, line_end
):
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\n{header}\npython a.py\n", newline=line_end)
    assert f"add `{flags}`" in causes(tmp_path, ["bash", "job.sh"])
    words = flags.replace("--", "").split()
    assert not causes(
        tmp_path, ["bash", "job.sh"], **dict(zip(words[::2], words[1::2], strict=True))
    )


@pytest.mark.parametrize(
    ("command", "refused"),
    [
        ("./job.sh", True),
        ("bash -x job.sh", True),
        ("source env/bin/activate && bash job.sh", True),
        ("#SBATCH --gpus=1\npython a.py", True),
        ("cat job.sh", False),
        ("bash job.sh -c conf.yaml", True),
        ("timeout 1h bash -eo pipefail job.sh", True),
        ("""bash -c 'A=1 source "job.sh"'""", True),
        ("##SBATCH --gpus=1\npython a.py", False),
        ("#SBATCH --time=10\npython a.py", False),
    ],
)
def test_only_a_header_that_is_run_and_changes_the_result_counts(tmp_path, command, refused):
    (tmp_path / "job.sh").write_text("#SBATCH --gpus=1\n")
    assert bool(causes(tmp_path, command)) == refused


def test_slurms_variables_would_be_empty(tmp_path):
    script = "#SBATCH --array=0-3\npython a.py --fold $SLURM_ARRAY_TASK_ID"
    assert "export SLURM_ARRAY_TASK_ID=$NODEAGENT_TASK" in causes(tmp_path, script, array=4)
    assert "SLURM_SUBMIT_DIR=$PWD" in causes(tmp_path, "#SBATCH -t 9\ncd ${SLURM_SUBMIT_DIR}")
    assert not causes(tmp_path, "#SBATCH -t 9\ncd ${SLURM_SUBMIT_DIR:-.}")
    assert not causes(tmp_path, f"SLURM_ARRAY_TASK_ID=$NODEAGENT_TASK\n{script}", array=4)


def test_a_dependency_is_named_beside_what_is_refused(tmp_path):
    script = "#SBATCH -G1 -d afterok:12:13,afterany:14\npython a.py"
    assert "`--gpus 1 --after JOB --after-any JOB`" in causes(tmp_path, script)
    assert not causes(tmp_path, script, gpus=1)


def test_a_job_file_is_told_its_keys(tmp_path):
    (tmp_path / "job.sh").write_text("#SBATCH --gpus-per-node=4 -N 2\n")
    (path := tmp_path / "job.yaml").write_text("upload: .\ncommand: bash job.sh\n")
    with pytest.raises(InvalidFile, match=r"job.yaml:2: command: .* add `gpus: 4, nodes: 2`"):
        job_file_from(read_document(path), path)


def test_a_program_from_standard_input_and_a_leading_variable():
    assert "standard input" in causes(None, ["python3"]) and causes(None, ["bash", "-s"])
    assert not causes(None, ["python3", "-V"]) and not causes(None, ["bash"], image="x")
    assert "set LR with --env" in causes(None, ["LR=0.1", "python", "a.py"])


def test_a_launcher_in_a_gang_must_know_of_the_other_hosts():
    assert "each host alone" in causes(None, "accelerate launch a.py", nodes=2)
    assert "each host alone" in causes(None, "torchrun --standalone a.py", nodes=2)
    assert not causes(None, "torchrun --nnodes 16 a.py", nodes=16)
    assert not causes(None, "accelerate launch a.py", nodes=1)
    assert not causes(None, "accelerate launch --num_machines 2 a.py", nodes=2)


def test_a_launcher_with_no_word_of_gpus_is_pointed_out():
    for keys, lacks in (({}, True), ({"gpus": 0}, False), ({"command": "ls"}, False)):
        document = {"command": "torchrun a.py"} | keys
        assert lacks_gpus(document, to_spec(document), {}) == lacks
    plain, picking = {"command": "python a.py"}, {"command": "CUDA_VISIBLE_DEVICES=1 python a.py"}
    assert lacks_gpus(plain, to_spec(plain), {"CUDA_VISIBLE_DEVICES": "0,1"})
    assert lacks_gpus(picking, to_spec(picking), {})

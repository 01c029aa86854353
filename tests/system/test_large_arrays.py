"""An array of 100,000 tasks, with a real agent."""

import subprocess

from tests.agents.rig import AGENT, environment, lines_of


def test_no_task_of_a_large_array_that_ended_after_a_backup_runs_again(cluster, tmp_path):
    (agent,) = cluster.form(1)
    gate, runs, backup = tmp_path / "gate", tmp_path / "runs", tmp_path / "backup"
    script = f"until [ -e {gate} ]; do sleep 0.05; done; echo $NODEAGENT_TASK >> {runs}"
    job = agent.submit(f"{script}; seq 500; [ $NODEAGENT_TASK != 5050 ]", array="5000-104999%4")
    agent.await_job(job, lambda it: it["counts"]["running"] == 4)
    agent.ctl("cancel", "--task", "5075-104999", job)
    agent.ctl("backup", backup)
    gate.touch()
    agent.await_state(job, "failed")
    agent.stop()
    reset = [*AGENT, "reset", "--state-dir", agent.state, "--config", agent.folder / "agent.toml"]
    subprocess.run(reset, env=environment(), check=True, capture_output=True)
    agent.start()
    agent.ctl("recover", "--from", backup, "--yes")
    counts = agent.await_state(job, "failed")["counts"]
    assert (counts["succeeded"], counts["failed"], counts["cancelled"]) == (74, 1, 99_925)
    assert sorted(map(int, lines_of(runs))) == list(range(5000, 5075))
    # The record has only the last few bytes of it.
    assert agent.output(job, task=5070).split() == [str(line) for line in range(1, 501)]

"""Results when their hosts go away: folders that move, and copies that are cut."""

import os
import subprocess

from nodeagent.client.connection import route
from tests.agents.rig import AGENT, assert_refused, environment
from tests.agents.test_results import finished, upload_to
from tests.exec.rig import files_in
from tests.waiting import wait_for


def folders(agent, job):
    found = agent.client.get(route("jobs", job, "results"))["results"]
    return [(each["node"], each["attempt"]) for each in found]


def move(agent, job, away_from, attempt):
    """Drains the job's host, and waits for the next attempt's first line."""
    agent.client.post(route("nodes", away_from, "drain"), {"now": True})
    task = agent.await_job(
        job, lambda it: (it["tasks"][0]["attempt"], it["state"]) == (attempt, "running")
    )["tasks"][0]
    return task["node"], wait_for(lambda: agent.output(job), "its output")


def test_the_folder_follows_a_task_and_an_unreachable_one_is_kept(cluster, tmp_path):
    leader = cluster.form(3, eligible=1)[0]
    script = "printf $NODEAGENT_NODE, >> trail; echo $(cat trail train.py); exec sleep 600"
    keys = {"upload": upload_to(leader), "hosts": ["n2", "n3"], "service": True, "name": "s"}
    job = leader.submit(script, **keys)
    first = leader.await_state(job, "running")["tasks"][0]["node"]
    wait_for(lambda: leader.output(job), "its output")

    second, said = move(leader, job, first, attempt=2)
    assert said == f"{first},{second},code\n" and folders(leader, job) == [(second, 2)]
    assert not list((cluster[first].state / "work").glob(f"{job}*"))

    # Its next start finds the host with the folder away.
    leader.client.post(route("nodes", second, "drain"), {"now": True})
    leader.await_job(job, lambda it: it["state"] == "pending")
    cluster[second].kill()
    leader.client.post(route("nodes", first, "resume"))
    leader.await_job(job, lambda it: (it["tasks"][0]["attempt"], it["state"]) == (3, "running"))
    assert wait_for(lambda: leader.output(job), "its output") == f"{first},code\n"

    # Back on that host, the newer folder is continued and the older is not touched.
    cluster[second].start()
    leader.client.post(route("nodes", second, "resume"))
    assert move(leader, job, first, attempt=4)[1] == f"{first},{second},code\n"
    assert f"attempt 2 left on {second}: {second} is not answering" in leader.output(job, attempt=3)
    assert folders(leader, job) == [(second, 2), (second, 4)]
    leader.ctl("cp", "--attempt=2", f"{job}:trail", tmp_path / "old")
    assert (tmp_path / "old").read_text() == f"{first},{second},"


def test_a_move_is_finished_by_the_next_agent_when_one_dies_in_the_middle(cluster):
    leader = cluster.form(3, eligible=1)[0]
    script = "cat ckpt || { printf 5 > ckpt; truncate -s 500G huge; }; echo; exec sleep 600"
    job = leader.submit(script, upload=upload_to(leader), hosts=["n2", "n3"])
    old = cluster[leader.await_state(job, "running")["tasks"][0]["node"]]
    (new,) = set(cluster[1:]) - {old}
    huge, drafts = old.state / f"work/{job}-0-1/huge", new.state / "work/.drafts"
    wait_for(huge.exists, "the task's files")
    leader.client.post(route("nodes", old.name, "drain"), {"now": True})
    wait_for(lambda: list(drafts.glob("*/huge")), "the move to begin")
    new.kill()
    os.truncate(huge, 0)
    new.start()
    leader.await_job(job, lambda it: (it["tasks"][0]["attempt"], it["state"]) == (2, "running"))
    assert wait_for(lambda: leader.output(job), "its output").startswith("5")
    assert folders(leader, job) == [(new.name, 2)]
    wait_for(lambda: not os.listdir(drafts), "the half-made copy to go")


def test_a_cut_copy_leaves_nothing_and_results_outlive_the_cluster(cluster, tmp_path):
    asker, holder = cluster.form(2, eligible=1)
    job = finished(asker, "printf weights > model.pt; truncate -s 500G huge", node=holder.name)
    (destination := tmp_path / "destination").mkdir()
    with asker.spawn_ctl("cp", f"{job}:", destination) as copying:
        wait_for(lambda: copying.poll() or list(destination.glob("*/*/huge")), "the copy to begin")
        assert copying.poll() is None, copying.stderr.read()
        holder.kill()
        assert "n2" in copying.stderr.readline()
        copying.terminate()
    assert (copying.returncode, os.listdir(destination)) == (143, [])
    missed = asker.try_ctl("rm", job)
    assert missed.returncode == 1 and "n2 did not answer" in missed.stderr

    reset = [*AGENT, "reset", f"--state-dir={holder.state}"]
    subprocess.run(reset, env=environment(), check=True, capture_output=True)
    holder.settings["head_priority"] = 1
    holder.start()
    holder.client.post(route("init"), {"name": "another"})
    holder.await_head()
    holder.ctl("cp", f"{job}:model.pt", destination)
    assert files_in(destination) == {"model.pt": "weights"}
    holder.ctl("rm", job)
    assert_refused(holder.try_ctl("rm", job), "no host has results")
    assert os.listdir(holder.state / "work") == [".drafts"]


def test_an_abandoned_attempts_folder_is_not_passed_off_for_the_result(cluster, tmp_path):
    leader = cluster.form(3, eligible=1)[0]
    script = "echo $NODEAGENT_ATTEMPT | tee model; [ $NODEAGENT_ATTEMPT = 2 ] || exec sleep 600"
    keys = {"hosts": ["n2", "n3"], "on_lost": "replace", "lost_after": "1s"}
    job = leader.submit(script, upload=upload_to(leader), **keys)
    lost = cluster[leader.await_state(job, "running")["tasks"][0]["node"]]
    wait_for(lambda: leader.output(job), "its model")
    lost.kill()
    finisher = leader.await_job(job, lambda it: it["state"] == "succeeded")["tasks"][0]["node"]
    lost.start()
    cluster.await_health()
    cluster[finisher].ctl("leave")
    assert_refused(leader.try_ctl("cp", f"{job}:", tmp_path / "out"), "choose with --attempt")

"""What people do with a Ray cluster that is up, on its hosts and from a laptop."""

from tests.system.ray.from_laptop import FromLaptop
from tests.system.ray.plain_jobs import PlainJobs, Talker, as_user
from tests.system.ray.rig import PATIENCE, VENV, start_commands
from tests.system.testbed.sshd import USER
from tests.waiting import wait_for

SLOW_TASK = """
import os, ray, sys, time
ray.init()
@ray.remote(resources={sys.argv[1]: 1}, max_retries=0)
def slow():
    open("/tmp/began", "w").close()
    while not os.path.exists("/tmp/finish"):
        time.sleep(0.1)
    return "finished"
print(f"<result>{ray.get(slow.remote())}</result>")
"""


def test_rays_own_tools_keep_their_address_and_a_drain_waits_for_work(lab):
    first, second, third = lab.add_servers(3)
    laptop = FromLaptop(lab)
    laptop.write("train.sh", "echo trained as $USER in $PWD\n")
    setup = ["sh work/train.sh >> log"]
    laptop.up({"work/": "train.sh"}, setup_commands=setup, **start_commands(head=""))
    log = first.host.path(f"/home/{USER}/log").read_text()
    assert log == f"trained as {USER} in /home/{USER}\n"

    words = ("ray", "submit", "-e", "WORD=a 'b' $c", "--", "sh", "-c", 'echo "$WORD $USER"; exit 7')
    done = third.agent.try_ctl(*words)
    assert (done.returncode, done.stdout) == (7, f"a 'b' $c {USER}\n")
    laptop.assert_a_script_runs_as_with_ray(f"/home/{USER}")
    laptop.assert_old_code_is_not_run()
    # A host has no key to log in with, and needs none.
    third.host.write("/root/lab.yaml", laptop.host.path("/root/cluster.yaml").read_text())
    assert "3 of 3" in third.shell("nodeagentctl ray status lab.yaml", "root").stdout
    laptop.assert_attach_gives_a_shell()
    dashboard, counter = laptop.serve_dashboard(), laptop.submit_with_rays_own_command()
    jobs, by_hand = PlainJobs(lab, head=first, client=third), Talker.by_hand(third)
    fetch = "import urllib.request as r; r.urlopen('http://127.0.0.1:8265/api/jobs/')"
    assert "401" in third.host.run(VENV / "bin/python", "-c", fetch, check=False).stderr

    # It is the head's host, and the one that the laptop uses.
    counter.assert_goes_on()
    first.host.power_cut()
    # It waits for the next head.
    assert "\ntwo ran\n" in as_user(third, "ray job submit -- echo two ran")
    jobs.assert_they_outlived_the_head()
    by_hand.assert_goes_on()
    assert by_hand.end(0) == 0
    dashboard.assert_answers()
    counter.assert_goes_on()
    counter.assert_it_ends_with_no_line_lost_or_doubled()
    first.start()
    head = lab[lab.await_ready()["head"]]
    other = third if head is second else second
    jobs.assert_the_attached_one_ends(with_code=3)

    slow = ("python", "-c", SLOW_TASK, head.name)
    job = third.agent.ctl("ray", "submit", "-d", "--node", other.name, "--", *slow)
    wait_for(head.host.path("/tmp/began").exists, "the task to begin", PATIENCE)
    raylets = lab.raylets(head)
    with third.agent.spawn_ctl("node", "drain", head.name) as drain:
        lab.await_ray(lambda ray: ray["head"] not in (None, head.name), "another head")
        wait_for(lambda: "Ray is draining" in lab.logs(), "Ray to accept the drain", PATIENCE)
        assert lab.raylets(head) == raylets
        head.host.write("/tmp/finish", "")
        third.agent.await_state(job, "succeeded", PATIENCE)
        assert "<result>finished</result>" in third.agent.output(job)
        wait_for(lambda: not lab.raylets(head), "the drained worker to end", PATIENCE)
        assert drain.wait(PATIENCE) == 0

    third.agent.ctl("node", "resume", head.name)
    assert lab.await_ready()["workers"] == {"ready": 3, "wanted": 3}
    laptop.assert_down_ends_the_tunnel()

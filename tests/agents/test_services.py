"""Services: restarts, health checks, rolling updates and placement."""

import os
import signal
import sys

from nodeagent.client.connection import route
from tests.agents.chores import cancel
from tests.agents.rig import assert_refused, free_port, is_running, lines_of
from tests.waiting import wait_for


def all_ready(job):
    return not job["updating"] and all(task["ready"] for task in job["tasks"])


def attempts(job):
    return [task["attempt"] for task in job["tasks"]]


def test_a_service_starts_again_whenever_it_ends(trio):
    agent = trio[0]
    job, pid = agent.start_sleeper(service=True, name="again")
    assert_refused(agent.try_ctl("run", "--service", "--name", "again", "true"), "apply", code=125)
    os.kill(pid, signal.SIGKILL)
    agent.await_job(job, lambda it: it["state"] == "running" and attempts(it) == [2])
    assert int(agent.output(job, attempt=1)) == pid
    cancel(agent, job)


def test_a_service_that_keeps_failing_backs_off_and_is_a_problem(trio):
    agent = trio[1]
    job = agent.submit("exit 3", service=True, name="crasher")
    assert "code 3" in wait_for(lambda: agent.problems().get("service_failing"), "the problem")
    agent.await_job(job, lambda it: (it["reason"] or {}).get("code") == "backing_off")
    cancel(agent, job)
    assert agent.problems() == {}


def test_a_health_check_makes_a_service_ready_and_restarts_it(trio, tmp_path):
    agent, port = trio[2], free_port("127.0.0.1")
    job = agent.ctl(
        *("run", "-d", "--service", "--health-port", port, "--health-path", "/well"),
        *("--health-interval", "100ms", "--health-failures", 2, "--workdir", tmp_path),
        *("--", sys.executable, "-m", "http.server", "--bind", "127.0.0.1", port),
    )
    assert agent.await_state(job, "running")["reason"]["code"] == "not_ready"
    agent.await_job(job, lambda it: "gave status 404" in it["reason"]["message"], "the cause")
    (tmp_path / "well").touch()
    assert agent.await_job(job, all_ready)["reason"] is None
    (tmp_path / "well").unlink()
    agent.await_job(job, lambda it: attempts(it) == [2])
    (tmp_path / "well").touch()
    agent.await_job(job, all_ready)
    cancel(agent, job)


def test_what_a_failing_check_said_is_shown_without_the_values_of_variables(trio):
    agent, env = trio[0], {"TOKEN": "hunter2-" * 100, "USER_NAME": "alice"}
    check = "echo $TOKEN refused for $USER_NAME; exit 22"
    job = agent.submit("exec sleep 600", service=True, health_cmd=check, env=env)
    agent.await_state(job, "running")
    shown = agent.await_job(job, lambda it: "said" in it["reason"]["message"])["reason"]["message"]
    assert shown.endswith("it exited with 22 and said: *** refused for ***")
    cancel(agent, job)


def test_an_update_rolls_one_copy_at_a_time_halts_on_failure_and_can_be_undone(trio, tmp_path):
    agent, events = trio[0], tmp_path / "events"

    def apply(version):
        script = f"""
            [ $VERSION = broken ] && exit 9
            trap 'echo down $VERSION >> {events}; exit' TERM
            sleep .2; echo up $VERSION >> {events}; touch up-$NODEAGENT_TASK-$NODEAGENT_ATTEMPT
            sleep 600 & wait"""
        keys = {"name": "web", "service": True, "replicas": 3, "env": {"VERSION": version}}
        keys |= {"command": ["sh", "-c", script], "workdir": str(tmp_path)}
        keys["health_cmd"] = "test -e up-$NODEAGENT_TASK-$NODEAGENT_ATTEMPT"
        return agent.client.post(route("apply"), keys)["action"]

    assert apply("1") == "created"
    first = agent.await_job("web", all_ready)
    assert sorted(task["node"] for task in first["tasks"]) == ["n1", "n2", "n3"]
    assert (apply("1"), apply("2")) == ("unchanged", "updated")
    assert attempts(agent.await_job("web", all_ready)) == [2, 2, 2]
    rolled = ["up 1"] * 3 + ["down 1", "up 2"] * 3
    assert lines_of(events) == rolled

    apply("broken")
    assert "code 9" in wait_for(lambda: agent.problems().get("update_halted"), "the halt")
    assert "the new version failed" in agent.ctl("explain", "web")
    assert [task["ready"] for task in agent.job("web")["tasks"]].count(True) == 2
    apply("2")
    agent.await_job("web", all_ready)
    assert lines_of(events) == [*rolled, "down 2", "up 2"]
    assert agent.problems() == {}
    cancel(agent, "web")


def test_a_new_copy_starts_first_and_logs_exec_and_explain_follow_it(trio, tmp_path):
    agent, events = trio[0], tmp_path / "events"

    def apply(version):
        script = f"""
            say() {{ echo $1 $VERSION | tee -a {events}; }}
            [ $VERSION = broken ] && echo no model && exit 9
            trap 'say down; exit' TERM; say up; touch up-$VERSION; sleep 600 & wait"""
        keys = {"name": "first", "service": True, "update": "start-first"}
        keys |= {"command": script, "env": {"VERSION": version}, "workdir": str(tmp_path)}
        agent.client.post(route("apply"), keys | {"health_cmd": "test -e up-$VERSION"})

    def update(version):
        apply(version)
        agent.await_job("first", lambda it: all_ready(it) and len(it["tasks"]) == 1)

    update("1")
    with agent.spawn_ctl("logs", "-f", "first") as follower:
        assert follower.stdout.readline() == "up 1\n"
        update("2")
        assert agent.ctl("exec", "first", "--", "printenv", "VERSION") == "2"
        assert agent.output("first", task=0) == "up 1\ndown 1\n"
        update("3")
        assert agent.ctl("logs", "--task", 1, "first") == "up 2\ndown 2"
        apply("broken")
        agent.await_job("first", lambda it: (it["reason"] or {}).get("code") == "update_halted")
        assert "no model" in agent.ctl("explain", "first")
        cancel(agent, "first")
        followed = [line.rpartition("] ")[2] for line in follower.stdout.read().splitlines()]
    assert lines_of(events) == ["up 1", "up 2", "down 1", "up 3", "down 2", "down 3"]
    assert sorted(followed) == sorted([*lines_of(events)[1:], "no model"])


def test_head_move_stops_a_head_job_in_good_order_and_starts_it_on_the_new_head(trio, tmp_path):
    agent, events, old = trio[2], tmp_path / "events", trio[2].await_head()
    new = next(each.name for each in trio if each.name != old["name"])
    script = f"""
        say() {{ echo $1 $NODEAGENT_NODE $NODEAGENT_EPOCH >> {events}; }}
        trap 'sleep .5; say down; exit' TERM; say up; sleep 600 & wait"""
    job = agent.ctl("run", "-d", "--service", "--placement", "head", "--", "sh", "-c", script)
    bystander, pid = agent.start_sleeper(node=old["name"])
    wait_for(lambda: lines_of(events), "the head job")

    assert_refused(agent.try_ctl("head", "move", "n22"), "did you mean n2?")
    epoch = old["epoch"] + 1
    for _ in range(2):
        assert agent.ctl("head", "move", new) == f"{new} is head (epoch {epoch})."
    wait_for(lambda: len(lines_of(events)) == 3, "its successor")
    was = f"{old['name']} {old['epoch']}"
    assert lines_of(events) == [f"up {was}", f"down {was}", f"up {new} {epoch}"]
    assert is_running(pid)
    cancel(agent, job, bystander)
    trio.await_health()

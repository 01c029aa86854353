"""Pipelines, holds, priorities and the policy, from the commands and the client to a real agent."""

import shlex

from nodeagent.client.connection import route
from nodeagent.state.cluster_state import HISTORY_ATTEMPTS
from tests.agents.rig import CTL, assert_refused
from tests.agents.test_permissions import as_root, call_as_nobody
from tests.client.test_jobs import refusal_of

WAITING = {"command": ["true"], "node": "nowhere"}


def test_a_step_waits_for_the_one_before_and_fetches_its_files(agent, client, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/prep.sh").write_text("echo ready > data")
    gate = client.submit(**WAITING)
    prep = client.submit(command="sh prep.sh", upload="code", name="prep", after_any=gate)
    fetch = shlex.join([*map(str, CTL), "--socket", str(agent.socket), "cp", f"{prep.id}:", "in"])
    flags = ("-d", "--after", "prep", "--after-any", gate.id[:8])
    train = client.job(agent.ctl("run", *flags, "--", "sh", "-c", f"{fetch} && cat in/data"))
    info = train.info()
    assert (info.reason.code, info.after, info.after_any) == ("dependency", (prep.id,), (gate.id,))
    gate.cancel()
    assert train.wait() == 0 and train.logs().endswith("ready\n")


def test_a_failure_cancels_all_that_follow_even_once_only_the_history_has_it(agent, client):
    gate = client.submit(**WAITING)
    first = client.submit(command="exit 3", name="broken", after_any=gate)
    # They take several entries, and push the first out of the ledger.
    wide = client.submit_many([WAITING | {"after": first, "array": HISTORY_ATTEMPTS // 20}] * 25)
    last = client.submit(**WAITING, after=wide[-1])
    gate.cancel()
    waited = agent.try_ctl("wait", last.id)
    assert waited.returncode == 125 and f"because job {first.id} (broken) failed" in waited.stderr
    late = client.submit(**WAITING, after=first).info()
    assert (late.state, late.reason.code) == ("cancelled", "dependency_failed")
    answer = agent.client.post(route("jobs"), {"command": ["true"], "after_any": "broken"})
    assert answer["notes"] == [f"broken is job {first.id}, which has already ended"]
    assert client.job(answer["id"]).wait() == 0
    assert f"rerun {first.id}`" in refusal_of(wide[0].rerun).message
    mended = client.submit(**WAITING, name="broken")
    assert (again := wide[0].rerun()).info().after == (mended.id,)
    mended.cancel()
    assert again.wait() == 125


def test_a_job_that_is_unknown_or_left_empty_is_refused(client):
    before = len(client.jobs())
    for word in ("nothing", "0123456789ab"):
        refusal = refusal_of(client.submit, **WAITING, after=word)
        assert refusal.code == "no_such_job" and word in refusal.message
    assert "after: is empty" in refusal_of(client.submit, **WAITING, after="").message
    twins = [WAITING | {"name": "a"}] * 2
    for jobs, problem in (([], "later in the list"), (twins, "several jobs")):
        jobs = [*jobs, WAITING | {"after": "a"}, WAITING | {"name": "a"}]
        assert problem in refusal_of(client.submit_many, jobs).message
    assert len(client.jobs()) == before


def test_a_repeat_is_the_same_job_though_it_now_shares_the_name_that_it_waits_for(agent, client):
    first = client.submit(**WAITING, name="step")
    body = WAITING | {"name": "step", "after": "step"}
    answers = [agent.client.post(route(it), body, "key") for it in ("jobs", "jobs")]
    answers.append(agent.client.post(route("apply"), body))
    assert [answer["action"] for answer in answers] == ["created", "unchanged", "unchanged"]
    assert {(it["id"], *it["after"]) for it in answers} == {(answers[0]["id"], first.id)}
    assert refusal_of(client.submit, **body).code == "ambiguous_job"


def test_jobs_of_one_list_name_each_other_however_it_is_sent(client, monkeypatch):
    monkeypatch.setattr("nodeagent.client.batch.MAX_JOBS_IN_A_BATCH", 2)
    client.submit(**WAITING, name="one")
    keys = [{"name": "one"}, {"name": "two", "after": "one"}, {"after": ["one", "two"]}]
    one, two, three = client.submit_many([WAITING | each for each in keys])
    assert (two.info().after, three.info().after) == ((one.id,), (one.id, two.id))


def test_a_held_job_runs_only_once_it_is_released(agent, client):
    gate = client.submit(**WAITING)
    job = client.submit(command=["true"], after_any=gate)
    held = agent.try_ctl("hold", "nothing", job.id)
    assert (held.returncode, held.stdout) == (1, f"Job {job.id} is held.\n")
    gate.cancel()
    assert agent.ctl("priority", job.id, "-5").endswith("priority -5 among everyone's jobs.")
    assert job.set_priority(0).priority == 0
    assert (job.hold().state, job.info().reason.code) == ("pending", "held")
    assert agent.ctl("release", job.id) == f"Job {job.id} is released."
    assert job.wait() == 0 and not job.release().held
    assert refusal_of(job.hold).code == "already_ended"


@as_root
def test_an_ordinary_user_orders_their_own_jobs_and_cannot_undo_an_admins_word(agent, client):
    def post(path, body=None):
        return call_as_nobody(agent, "POST", path, body)

    _, job = post("/v1/jobs", WAITING | {"priority": 5})
    assert job["notes"] == ["your priority orders only your own jobs"]
    own, other = (f"/v1/jobs/{each}" for each in (job["id"], client.submit(**WAITING).id))
    assert post(f"{own}/priority", {"priority": 7})[1]["among"] == "owner"
    assert post(f"{own}/hold")[1]["held"] and not post(f"{own}/release")[1]["held"]
    client.job(job["id"]).hold(), client.job(job["id"]).set_priority(1)
    for path in (own, other):
        assert post(f"{path}/release")[0] == post(f"{path}/priority", {"priority": 9})[0] == 403
    assert post(f"{other}/hold")[0] == 403

    agent.client.post(route("policy"), {"max_timeout": "1h"})
    try:
        assert call_as_nobody(agent, "GET", "/v1/policy")[1]["max_timeout"] == 3600
        status, answer = post("/v1/jobs", WAITING | {"timeout": "2h"})
        assert (status, answer["error"]["code"]) == (403, "timeout_too_long")
        assert client.submit(**WAITING, timeout="2h").info().timeout == 7200
    finally:
        agent.client.post(route("policy"), {"max_timeout": None})


def test_the_default_time_limit_is_told_and_enforced(agent, client, caplog):
    assert_refused(agent.try_ctl("policy", "max_time", "1h"), "max_timeout", code=2)
    assert agent.ctl("policy", "default-timeout", "1s").startswith("default_timeout is 1s.")
    try:
        assert "default_timeout     1s" in agent.ctl("policy")
        ran = agent.try_ctl("run", "--", "sleep", "600")
        client.submit_many([WAITING | {"timeout": 5}, WAITING])
    finally:
        agent.client.post(route("policy"), {"default_timeout": "off"})
    assert ran.returncode and "is stopped after the cluster's 1s" in ran.stderr
    assert "so it had the cluster's 1s" in ran.stderr and "the cluster's 1s" in caplog.text
    assert agent.client.get(route("policy"))["default_timeout"] is None
    for value in (0, "5s", "soon"):
        refusal = refusal_of(agent.client.post, route("policy"), {"reclaim_idle_after": value})
        assert refusal.code == "bad_request" and "or write off" in refusal.message

"""`submit_many` and its route, with real agents."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.client import Client, PartlySubmitted
from nodeagent.client.connection import route
from tests.agents.rig import lines_of
from tests.client.test_jobs import refusal_of
from tests.waiting import wait_for

WAITING = {"command": ["true"], "node": "nowhere"}


def ids(client):
    return [job.id for job in client.jobs()]


def test_each_job_of_a_batch_runs_as_if_submitted_alone(client, tmp_path, monkeypatch):
    monkeypatch.setenv("COLOUR", "green")
    (tmp_path / "code").mkdir()
    for name in ("a.sh", "b.sh", "code/c.sh"):
        (tmp_path / name).write_text(f'echo {name} "$1" "$COLOUR" "$(pwd)"')
    jobs = client.submit_many(
        [
            {"command": ["sh", "a.sh", "one"]},
            {"command": ["sh", "a.sh", "two"], "env": {"COLOUR": "red"}, "gpus": 1},
            {"command": ["sh", "b.sh", "three"], "name": "third"},
            {"command": ["sh", "c.sh", "four"], "upload": "code"},
            {"command": 'echo "[$COLOUR]"; exit 5', "inherit": False},
        ]
    )
    assert [job.wait() for job in jobs] == [0, 0, 0, 0, 5]
    assert [job.logs() for job in jobs[:3]] == [
        f"a.sh one green {tmp_path}\n",
        f"a.sh two red {tmp_path}\n",
        f"b.sh three green {tmp_path}\n",
    ]
    assert jobs[3].logs().startswith("code/c.sh four green /") and jobs[4].logs() == "[]\n"
    assert str(tmp_path) not in jobs[3].logs() and client.job("third") == jobs[2]
    assert client.submit_many([]) == []


def test_one_mistake_takes_no_job_and_is_named(client):
    before = ids(client)
    refusal = refusal_of(client.submit_many, [WAITING] * 600 + [WAITING | {"gpu": 1}])
    assert refusal.code == "invalid_job" and refusal.message.startswith("jobs[600]: gpu: unknown")
    assert "jobs[1]: must be a map" in refusal_of(client.submit_many, [WAITING, "true"]).message
    assert ids(client) == before


def test_a_generator_may_make_each_jobs_folder_but_not_change_a_shared_one(
    client, tmp_path, monkeypatch
):
    def sweep(folder_of):
        for rate in "12":
            (folder := tmp_path / folder_of(rate)).mkdir(exist_ok=True)
            (folder / "rate").write_text(rate)
            yield {"command": ["cat", "rate"], "upload": folder}

    def seeded():
        for seed in "12":
            monkeypatch.setenv("SEED", seed)
            yield WAITING

    before = ids(client)
    assert "same changed while" in refusal_of(client.submit_many, sweep(lambda _: "same")).message
    assert "variables" in refusal_of(client.submit_many, seeded()).message
    assert ids(client) == before
    jobs = client.submit_many(sweep(str))
    assert [(job.wait(), job.logs()) for job in jobs] == [(0, "1"), (0, "2")]


def test_what_fits_in_no_batch_keeps_its_place_and_a_failure_says_what_was_taken(client):
    service = WAITING | {"service": True, "name": "web"}
    large = WAITING | {"env": {"BALLAST": "x" * 100_000}}
    wanted = [WAITING, service, large, large, large, WAITING]
    jobs = client.submit_many(wanted)
    assert ids(client)[-6:] == [job.id for job in jobs]
    assert [job.info().service for job in jobs] == [each is service for each in wanted]

    before = ids(client)
    with pytest.raises(PartlySubmitted, match=r"service named web.* first 2 jobs") as caught:
        client.submit_many([WAITING, WAITING, service, WAITING])
    assert caught.value.code == "name_in_use"
    assert {job.id for job in caught.value.submitted} == set(ids(client)) - set(before)
    copy = pickle.loads(pickle.dumps(caught.value))  # As from a pool of processes.
    assert (copy.message, copy.submitted) == (caught.value.message, caught.value.submitted)


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ({}, "bad_request", "at least one job"),
        ({"jobs": WAITING}, "bad_request", "jobs: must be a list"),
        ({"jobs": [WAITING] * 501}, "too_large", "at most 500 jobs"),
        ({"jobs": [WAITING | {"array": 1000}] * 9}, "too_large", "too many tasks"),
        ({"jobs": [WAITING, {"command": []}]}, "invalid_job", "jobs[1]: command"),
        ({"jobs": [WAITING | {"inherited": 0}]}, "invalid_job", "jobs[0]: inherited"),
        ({"jobs": [WAITING | {"inherited": 1}], "inherited": [{}]}, "invalid_job", "jobs[0]"),
        ({"jobs": [WAITING], "inherited": [{"env": {"A": "b"}}]}, "bad_request", "inherited_env"),
        ({"jobs": [WAITING], "inherited": [{}] * 2}, "bad_request", "longer than the list"),
        ({"jobs": [WAITING | {"upload": f"{n:064}"} for n in range(17)]}, "too_large", "uploads"),
        (
            {
                "jobs": [WAITING | {"inherited": 0}] * 100,
                "inherited": [{}],
                "inherited_env": {"BALLAST": "x" * 100_000},
            },
            "too_large",
            "inherit too much",
        ),
    ],
)
def test_a_bad_batch_is_refused_whole(agent, body, code, words):
    before = len(agent.jobs())
    refusal = refusal_of(agent.client.post, route("batches"), body)
    assert refusal.code == code and words in refusal.message and len(agent.jobs()) == before


def test_a_batch_that_is_sent_again_makes_no_job(agent):
    body = {"jobs": [{"command": ["true"]}, WAITING]}
    first = agent.client.post(route("batches"), body, "key")
    agent.await_state(first["jobs"][0], "succeeded")
    again = agent.client.post(route("batches"), body, "key")
    assert (first["action"], again["action"]) == ("created", "unchanged")
    assert again["jobs"] == first["jobs"] and agent.job(again["jobs"][0])["state"] == "succeeded"


def test_the_leader_dies_during_a_sweep_and_every_job_is_taken_once(cluster, tmp_path):
    leader = cluster[cluster.form(3)[0].status()["leader"]]
    other = next(each for each in cluster if each is not leader)
    last = {"command": f"echo $$ >> {tmp_path}/runs", "node": other.name}
    jobs = [WAITING | {"name": f"n{number}"} for number in range(700)]
    with ThreadPoolExecutor() as pool, Client(other.socket) as own:
        leader.freeze()
        submitting = pool.submit(own.submit_many, [*jobs, last])
        wait_for(lambda: other.status()["leader"] != leader.name, "the leader to be missed")
        leader.kill()
        handles = submitting.result()
        assert handles[-1].wait() == 0 and len(lines_of(tmp_path / "runs")) == 1
        names = {job.id: job.name for job in own.jobs()}
        assert [names.pop(each.id) for each in handles[:-1]] == [job["name"] for job in jobs]
        assert list(names) == [handles[-1].id] and ids(own) == [each.id for each in handles]

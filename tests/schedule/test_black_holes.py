"""Places that fail whatever they are given, and jobs that fail wherever they go."""

import random

import pytest

from nodeagent.errors import Reason
from nodeagent.model.reports import Ending
from nodeagent.state.host_commands import Drain, Resume
from tests.schedule.harness import Cluster
from tests.schedule.workload import CRASH, FOR_EVER, Fate, Workload, refused

BAD = "GPU-gpu-01-0"


def crashes_on(*places, otherwise=Fate(), crash=CRASH):  # noqa: B008
    def fate(attempt):
        return crash if {attempt.host, *attempt.report.gpus} & set(places) else otherwise

    return fate


def named(cluster):
    return [(each.node, each.message) for each in cluster.assessment().problems]


def sweep(cluster, tasks, as_array, **keys):
    if as_array:
        return [cluster.submit(array=tasks, **keys)]
    lines = (("python", "train.py", f"--seed={n}", f"--name=x{'y' * n}") for n in range(tasks))
    return [cluster.submit(command=line, **keys) for line in lines]


# Starts.


@pytest.mark.parametrize("as_array", [True, False])
@pytest.mark.parametrize(
    "code", ["start_failed", "no_workdir", "command_not_found", "pull_failed", "never_seen_before"]
)
def test_a_host_that_cannot_start_a_sweep_loses_it_no_task_and_is_named(code, as_array):
    cluster = Workload(3, 4, crashes_on("gpu-01", crash=refused(code)))
    assert cluster.finish(*sweep(cluster, 60, as_array, gpus=1)) == {"succeeded": 60}
    assert cluster.tries_on("gpu-01") <= 8
    ((node, message),) = named(cluster)
    assert node == "gpu-01"
    assert "alice" in message
    assert f"gpu-01 says {code}" in message


def test_a_host_that_cannot_start_is_tried_ever_more_seldom_and_used_once_it_is_mended():
    cluster = Workload(2, 1, crashes_on("gpu-01", crash=refused("no_workdir"), otherwise=Fate(20)))
    job = cluster.submit(array=200, gpus=1)
    tries = []
    for seconds in (50, 80, 130, 250):
        cluster.run(seconds)
        tries.append(cluster.tries_on("gpu-01"))
    assert tries == [1, 2, 3, 4]
    cluster.fate = lambda attempt: Fate(20)
    cluster.run(600)
    assert sorted(cluster.where(job)) == ["gpu-01", "gpu-02"]
    assert (cluster.state.hosts["gpu-01"].rests, len(cluster.events("rest_over"))) == ((), 1)


def test_a_job_that_waits_for_other_hosts_says_why_and_tries_the_first_again():
    cluster = Workload(2, 1, lambda attempt: FOR_EVER)
    cluster.submit("bob", gpus=1, node="gpu-02")
    cluster.run(1)
    cluster.fate = lambda attempt: refused("start_failed") if attempt.key.number == 1 else Fate()
    job = cluster.submit(gpus=1)
    cluster.run(5)
    assert "gpu-01 says start_failed" in cluster.why(job)[1]
    assert cluster.finish(job, within=80) == {"succeeded": 1}


def test_a_gpu_on_which_no_container_starts_loses_no_task_even_on_the_only_host():
    cluster = Workload(1, 4, crashes_on("GPU-gpu-01-3", crash=refused("start_failed")))
    assert cluster.finish(cluster.submit(array=60, gpus=1)) == {"succeeded": 60}
    assert "GPU 3 of gpu-01" in cluster.events("resting")[0]


@pytest.mark.parametrize(
    ("code", "hosts"), [("bad_image", 1), ("command_not_found", 3), ("no_workdir", 10)]
)
def test_a_job_that_starts_nowhere_fails_with_the_cause_and_blames_no_host(code, hosts):
    cluster = Workload(10, 1, lambda attempt: refused(code))
    job = cluster.submit(gpus=1)
    assert cluster.finish(job, within=10) == {"failed": 1}
    assert (cluster.why(job)[0], len(cluster.history)) == (code, hosts)
    job = cluster.submit(array=60, gpus=1)
    assert cluster.finish(job, within=60) == {"failed": 60}
    assert len(cluster.history) < 2 * 60
    assert cluster.events("resting") == []


def test_hosts_are_not_named_for_lacking_files_that_only_one_has():
    cluster = Workload(5, 1, crashes_on("gpu-03", crash=Fate(), otherwise=refused("no_workdir")))
    assert cluster.finish(cluster.submit(array=30, gpus=1)) == {"succeeded": 30}
    assert cluster.events("resting") == []


@pytest.mark.parametrize("mishap", [0, 5])
@pytest.mark.parametrize("gpus", [1, 4])
def test_one_mishap_on_the_good_host_does_not_give_a_sweep_to_the_bad_one(gpus, mishap):
    def fate(attempt):
        if attempt.host == "gpu-02":
            return refused("start_failed")
        return refused("pull_failed") if cluster.tries_on("gpu-01") == mishap else Fate()

    cluster = Workload(2, gpus, fate)
    assert cluster.finish(cluster.submit(array=60, gpus=1)) == {"succeeded": 60}


@pytest.mark.parametrize(("code", "within"), [("command_not_found", 5), ("no_workdir", 1000)])
def test_a_job_that_starts_nowhere_does_not_wait_for_ever_for_a_drained_host(code, within):
    cluster = Workload(3, 1, lambda attempt: refused(code))
    cluster.do(Drain("gpu-03"))
    assert cluster.finish(cluster.submit(gpus=1), within=within) == {"failed": 1}


def test_a_typing_error_does_not_wait_for_ever_for_a_busy_host():
    cluster = Workload(2, 1, lambda attempt: FOR_EVER)
    cluster.submit("bob", gpus=1)
    cluster.run(1)
    cluster.fate = lambda attempt: refused("command_not_found")
    assert cluster.finish(cluster.submit(gpus=1), within=200) == {"failed": 1}


def test_a_gang_without_retries_is_not_moved_once_one_of_its_tasks_is_done():
    cluster = Workload(3, 1, None)
    job = cluster.submit(nodes=2, gpus=1)
    cluster.end(job, 0)
    cluster.end(job, 1, None, Ending.NOT_STARTED, reason=Reason("pull_failed", "No."))
    assert cluster.view(job).state == "failed"


# Crashes.


@pytest.mark.parametrize("as_array", [True, False])
@pytest.mark.parametrize(("hosts", "gpus"), [(1, 2), (1, 8), (3, 2), (3, 8)])
@pytest.mark.parametrize(("crash", "task"), [(0.25, 2), (0.25, 30), (10, 50)])
def test_a_sweep_loses_at_most_three_tasks_to_a_gpu(as_array, hosts, gpus, crash, task):
    cluster = Workload(hosts, gpus, crashes_on(BAD, crash=Fate(crash, 1), otherwise=Fate(task)))
    ends = cluster.finish(*sweep(cluster, 60, as_array, gpus=1), within=7000)
    assert ends["failed"] in (2, 3)
    (event,) = cluster.events("resting")
    assert event.startswith("Resting GPU 0 of gpu-01 ")


def test_it_loses_no_more_when_the_bad_gpu_is_the_only_free_one():
    cluster = Workload(2, 2, lambda attempt: FOR_EVER)
    others = [cluster.submit("bob", gpus=1) for _ in range(4)]
    cluster.run(1)
    cluster.fate = crashes_on(BAD)
    cluster.cancel(others[0])
    job = cluster.submit(array=60, gpus=1)
    cluster.run(900)
    assert cluster.tries_on(BAD) == 1 + 3
    assert "it is not yet known why" in cluster.why(job)[1]
    assert named(cluster) == []
    cluster.cancel(others[3])
    assert cluster.finish(job) == {"failed": 3, "succeeded": 57}
    assert len(cluster.events("resting")) == 1


@pytest.mark.parametrize("others_are_busy", [False, True])
def test_it_loses_no_more_when_a_shell_loop_submits_any_program_slowly(others_are_busy):
    cluster = Workload(1, 4, lambda attempt: FOR_EVER)
    others = [cluster.submit("bob", gpus=1) for _ in range(4)]
    cluster.run(1)
    cluster.fate, jobs = crashes_on(BAD), []
    for job in others[: 1 if others_are_busy else 4]:
        cluster.cancel(job)
    for number in range(60):
        jobs.append(cluster.submit(command=("lm_eval", "--tasks", "x" * number), gpus=1))
        cluster.run(1.5)
    cluster.cancel(others[1])
    assert cluster.finish(*jobs)["failed"] <= 3


def test_a_sweep_that_crashes_on_the_only_host_with_its_files_still_ends():
    cluster = Workload(2, 4, crashes_on("gpu-01", otherwise=refused("no_workdir")))
    assert cluster.finish(cluster.submit(array=60, gpus=1), within=400) == {"failed": 60}


def test_a_like_job_that_fits_only_the_rested_gpu_gets_it():
    cluster = Workload(2, 1, crashes_on(BAD, otherwise=Fate(50)))
    cluster.submit(array=100, gpus=1)
    narrow = cluster.submit(gpus=1, exclude=("gpu-02",), priority=1, retries=9)
    cluster.run(300)
    cluster.fate = lambda attempt: Fate(50)
    assert cluster.finish(narrow, within=1000) == {"succeeded": 1}


def test_a_host_on_which_all_crash_is_named_once_and_costs_little_more_than_it_held():
    cluster = Workload(3, 8, crashes_on("gpu-01"))
    assert cluster.finish(cluster.submit(array=60, gpus=1))["failed"] <= 12
    ((_, message),) = named(cluster)
    assert "GPUs 0, 1, 2, 3, 4, 5, 6 and 7 of gpu-01" in message


def test_a_host_is_rested_for_tasks_without_gpus():
    cluster = Workload(3, 0, crashes_on("gpu-01"))
    assert cluster.finish(cluster.submit(array=60, cpus=64))["failed"] <= 3
    assert cluster.events("resting")[0].startswith("Resting gpu-01 ")


def test_with_retries_a_gpu_is_tried_ever_more_seldom_and_used_once_it_is_mended():
    cluster = Workload(1, 2, crashes_on(BAD, otherwise=Fate(10)))
    job = cluster.submit(array=300, gpus=1, retries=5)
    tries = []
    for seconds in (50, 80, 130, 250):
        cluster.run(seconds)
        tries.append(cluster.tries_on(BAD))
    assert tries == [2, 3, 4, 5]
    cluster.fate = lambda attempt: Fate(10)
    assert cluster.finish(job) == {"succeeded": 300}
    assert cluster.tries_on(BAD) > 50
    assert cluster.state.hosts["gpu-01"].rests == ()


@pytest.mark.parametrize(("hosts", "gpus"), [(1, 0), (3, 0), (1, 1), (1, 8), (2, 1), (5, 8)])
@pytest.mark.parametrize("retries", [0, 2])
def test_a_sweep_that_fails_everywhere_ends_without_a_rest(hosts, gpus, retries):
    rng = random.Random(1)
    cluster = Workload(hosts, gpus, lambda attempt: Fate(rng.uniform(0, 0.5), 1))
    job = cluster.submit(array=20, gpus=min(gpus, 1), retries=retries)
    assert cluster.finish(job, within=55) == {"failed": 20}
    assert cluster.events("resting") == []


def test_a_mended_job_does_not_get_the_places_of_its_failures_blamed():
    cluster = Workload(3, 4, lambda attempt: CRASH)
    cluster.finish(cluster.submit(array=4, gpus=1))
    cluster.run(10)
    cluster.fate = lambda attempt: Fate()
    cluster.finish(cluster.submit(array=2, gpus=1))
    cluster.run(5)
    assert cluster.events("resting") == []


def test_someone_who_mends_a_script_beside_an_older_run_is_never_held_up():
    cluster = Workload(1, 2, lambda attempt: FOR_EVER)
    cluster.submit(gpus=1)
    cluster.fate = lambda attempt: CRASH if attempt.key.job != "j1" else FOR_EVER
    for _ in range(6):
        cluster.run(30)
        assert cluster.finish(cluster.submit(gpus=1), within=2) == {"failed": 1}
    assert cluster.events("resting") == []


def test_a_sweep_whose_later_tasks_all_fail_still_ends():
    cluster = Workload(2, 2, lambda attempt: Fate(30) if attempt.key.rank < 10 else CRASH)
    ends = cluster.finish(cluster.submit(array=60, gpus=1), within=200)
    assert ends == {"succeeded": 10, "failed": 50}
    assert named(cluster) == []


def test_tasks_that_often_fail_by_themselves_seldom_get_a_gpu_blamed():
    """A sweep's first failures may fall on one GPU by chance, and look like its fault."""
    rests = 0
    for seed in range(10):
        rng = random.Random(seed)
        fates = [CRASH if rng.random() < 0.3 else Fate(rng.uniform(3, 8)) for _ in range(60)]
        cluster = Workload(2, 4, lambda attempt, fates=fates: fates[attempt.key.rank])
        cluster.finish(cluster.submit(array=60, gpus=1))
        rests += len(cluster.events("resting"))
    assert rests <= 5


@pytest.mark.parametrize(("seconds", "most_rests"), [(2, 0), (100, 1)])
def test_a_run_of_bad_settings_leaves_no_gpu_blamed(seconds, most_rests):
    rng = random.Random(1)
    fates = [CRASH if 20 <= n < 30 else Fate(seconds * rng.uniform(1, 2)) for n in range(60)]
    cluster = Workload(2, 4, lambda attempt: fates[attempt.key.rank])
    assert cluster.finish(cluster.submit(array=60, gpus=1))["failed"] == 10
    assert len(cluster.events("resting")) <= most_rests
    assert named(cluster) == []


def test_a_bad_gpu_is_found_among_tasks_that_sometimes_fail_by_themselves():
    def fate(attempt):
        return CRASH if BAD in attempt.report.gpus or attempt.key.rank % 10 == 5 else Fate(20)

    cluster = Workload(2, 4, fate)
    cluster.finish(cluster.submit(array=200, gpus=1))
    assert cluster.tries_on(BAD) <= 4
    (event,) = cluster.events("resting")
    assert "GPU 0 of gpu-01" in event


def test_a_gpu_that_goes_bad_in_the_middle_of_a_sweep_is_found():
    cluster = Workload(2, 4, lambda attempt: Fate(50 + attempt.key.rank % 8 * 5))
    job = cluster.submit(array=60, gpus=1)
    cluster.run(100)
    cluster.fate = crashes_on(BAD, otherwise=Fate(50))
    assert cluster.finish(job)["failed"] == 3
    assert len(cluster.events("resting")) == 1


def test_no_one_takes_a_host_from_others_or_from_their_other_work_by_failing_on_it():
    cluster = Workload(2, 2, crashes_on("gpu-01", otherwise=Fate(30)))
    cluster.submit("mallory", array=100, gpus=1)
    cluster.run(40)
    assert [node for node, _ in named(cluster)] == ["gpu-01"]
    cluster.fate = lambda attempt: FOR_EVER
    jobs = [cluster.submit("bob", gpus=1), cluster.submit("mallory", gpus=1, command=("other",))]
    assert [cluster.where(job) for job in jobs] == [["gpu-01"], ["gpu-01"]]


def test_others_take_a_rested_gpu_last():
    cluster = Workload(1, 3, crashes_on(BAD))
    cluster.finish(cluster.submit(array=10, gpus=1))
    jobs = [cluster.submit("bob", gpus=1) for _ in range(3)]
    assert [cluster.attempts(job)[0].report.gpus[0][-1] for job in jobs] == ["1", "2", "0"]


def test_a_rest_outlasts_its_leader_and_ends_at_a_resume():
    cluster = Workload(1, 2, crashes_on(BAD))
    cluster.submit(array=200, gpus=1)
    cluster.run(100)
    before = named(cluster)
    cluster.elect()
    cluster.run(400)
    assert (cluster.tries_on(BAD), named(cluster)) == (3, before)
    cluster.fate = lambda attempt: Fate()
    cluster.do(Resume("gpu-01"))
    cluster.run(1)
    assert (cluster.tries_on(BAD), named(cluster)) == (4, [])


def test_a_rest_does_not_hold_a_sweep_for_ever_that_has_no_other_place():
    cluster = Workload(2, 1, crashes_on(BAD))
    job = cluster.submit(array=30, gpus=1)
    cluster.run(100)
    cluster.do(Drain("gpu-02"))
    cluster.fate = lambda attempt: Fate()
    assert cluster.finish(job, within=400)["failed"] == 3


# Retries.


def test_a_retry_prefers_another_host_and_then_another_gpu():
    cluster = Workload(2, 2, lambda attempt: CRASH)
    cluster.finish(cluster.submit(gpus=1, retries=3))
    gpus = [attempt.report.gpus[0][-4:] for attempt in cluster.history]
    assert gpus == ["01-0", "02-0", "01-1", "02-1"]


def test_a_retry_takes_the_same_place_if_there_is_no_other():
    cluster = Workload(1, 1, lambda attempt: CRASH if attempt.key.number < 4 else Fate())
    assert cluster.finish(cluster.submit(gpus=1, retries=3), within=20) == {"succeeded": 1}


def test_a_gang_leaves_its_culprits_host_and_the_other_ranks_keep_theirs():
    cluster = Workload(4, 1, crashes_on("gpu-01"))
    job = cluster.submit(nodes=3, gpus=1, retries=1)
    assert cluster.finish(job) == {"succeeded": 3}
    assert [task.node for task in cluster.view(job).tasks] == ["gpu-04", "gpu-02", "gpu-03"]


def test_a_host_is_named_even_if_the_sweep_is_over_before_the_next_review():
    cluster = Cluster(2, level=2, gpus=1)
    job = cluster.submit(gpus=1, array=2)
    bad = cluster.attempts(job)[0]
    why = Reason("start_failed", "driver not loaded")
    cluster.end_attempt(bad, None, Ending.NOT_STARTED, reason=why)
    for _ in range(2):
        cluster.end(job)
    assert cluster.view(job).state == "succeeded"
    cluster.wait(5)
    (rest,) = cluster.state.hosts[bad.node].rests
    assert "driver not loaded" in rest.reason.message

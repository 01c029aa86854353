"""Updates and drains in which a service's new copy starts before the old one stops."""

from dataclasses import replace

import pytest

from nodeagent.errors import Reason
from nodeagent.model.launch import ExposedPort, HealthCheck, PublishedPort
from nodeagent.model.reports import Ending
from nodeagent.model.spec import OnLost, Placement
from nodeagent.schedule.fallback import AWAIT_A_HOST_FOR
from nodeagent.state import story
from nodeagent.state.cluster_commands import SetGpuCap
from nodeagent.state.cluster_state import ClusterState
from nodeagent.state.host_commands import Drain, Forget
from nodeagent.state.job_commands import GiveUp
from nodeagent.state.queue_commands import HoldJob, ReleaseJob
from tests.schedule.harness import GIB, ROOT, Cluster

EXPOSED = {"expose": (ExposedPort(80, 8000),)}


class Service:
    def __init__(self, hosts=2, host_gpus=8, cluster=None, **keys):
        self.cluster = cluster or Cluster(hosts, level=2, gpus=host_gpus)
        self.keys = EXPOSED | keys
        self.id = self.apply("v1").job
        self.cluster.start(self.id)

    def apply(self, image, **keys):
        self.keys |= keys
        outcome = self.cluster.apply_service(image=image, **self.keys)
        assert outcome.refusal is None
        return outcome

    @property
    def job(self):
        return self.cluster.state.jobs[self.id]

    @property
    def view(self):
        return self.cluster.view(self.id)

    @property
    def copies(self):
        """By rank, what each copy runs: with `!` if it is told to stop, and `?` until ready."""

        def told(attempt):
            mark = "!" if attempt.stop else "" if attempt.report.ready else "?"
            return self.job.spec_of(attempt.version).launch.image + mark

        return {it.key.rank: told(it) for it in self.cluster.attempts(self.id)}

    def finish(self):
        """Returns the fewest copies that were ready meanwhile, and the most that ran."""
        ready, running = [], []
        for step in [self.cluster.obey_stops, lambda: self.cluster.start(self.id)] * 6:
            ready.append(sum(task.ready for task in self.job.tasks))
            running.append(len(self.copies))
            step()
        assert not (self.view.updating or self.job.earlier)
        return min(ready), max(running)


def test_the_old_copy_is_stopped_only_once_the_new_one_is_ready():
    service = Service(gpus=8)
    cluster = service.cluster
    service.apply("v2")
    cluster.start(service.id, 1, ready=False)
    assert (service.copies, service.view.updating) == ({0: "v1", 1: "v2?"}, True)
    assert service.view.update_note == "Task 1 starts first, and task 0 serves until that is ready."
    assert ([task.replaces for task in service.view.tasks], service.job.first_rank) == (
        [None, 0],
        0,
    )
    assert service.view.gpus == cluster.state.gpus_held["alice"] == 16
    cluster.start(service.id, 1)
    assert service.copies == {0: "v1!", 1: "v2"}
    cluster.obey_stops()
    assert ([task.rank for task in service.view.tasks], service.job.first_rank) == ([1], 1)
    assert service.view.update_note == "Task 1 was ready before task 0 was told to stop."


def test_a_rank_that_is_used_again_is_a_new_copy_and_no_restart():
    service = Service()
    for image in ("v2", "v3"):
        service.apply(image)
        assert service.finish() == (1, 2)
    (task,) = service.view.tasks
    assert (task.rank, task.attempt, task.first_attempt, task.restarted) == (0, 2, 2, None)
    (told,) = story.tell(service.job, None, True, service.cluster.now).tasks
    assert (told.rank, [attempt.number for attempt in told.attempts]) == (0, [2])


@pytest.mark.parametrize(("hosts", "keys"), [(4, {}), (3, {"network": "bridge", "gpus": 1})])
def test_three_replicas_need_room_for_only_one_more_and_stay_spread(hosts, keys):
    service = Service(hosts, replicas=3, **keys)
    service.apply("v2")
    assert service.finish() == (3, 4)
    assert list(service.copies.values()) == ["v2"] * 3
    assert len(set(service.cluster.where(service.id))) == 3
    assert len(service.job.tasks) == 4


@pytest.mark.parametrize(
    "keys",
    [
        {"expose": ()},
        {"start_first": False},
        {"update_at_once": True},
        {"on_lost": OnLost.WAIT},
        {"placement": Placement.EVERY_NODE, "network": "bridge"},
        {"nodes": 1},
    ],
)
def test_other_services_never_have_an_old_and_a_new_copy_of_one_task(keys):
    service = Service(**keys)
    copies = len(service.copies)
    service.apply("v2")
    assert service.copies[0] == "v1!"
    assert service.finish()[1] == copies
    assert service.view.update_note is None


def test_an_update_that_adds_expose_stops_first_unless_told_otherwise():
    service = Service(expose=())
    service.apply("v2", **EXPOSED)
    assert service.copies == {0: "v1!"}


def test_a_service_without_expose_may_ask_to_start_first_which_alone_restarts_nothing():
    service = Service(1, expose=())
    service.apply("v1", start_first=True)
    assert service.copies == {0: "v1"}
    service.apply("v2")
    assert service.finish() == (1, 2)


@pytest.mark.parametrize("check", [HealthCheck(("curl", "localhost")), HealthCheck(port=8000)])
def test_a_new_copy_is_kept_from_a_host_where_the_old_one_could_answer_its_check(check):
    service = Service(1, expose=(), start_first=True)
    service.apply("v2", health=check)
    assert service.copies == {0: "v1!"}
    assert "gpu-01 runs a copy that could answer its health check" in service.view.update_note


@pytest.mark.parametrize(
    ("keys", "lack"),
    [
        ({}, "needs port 8000 on one host: gpu-01 has that port taken"),
        ({"gpus": 8, "network": "bridge"}, "needs 8 GPUs on one host: gpu-01 has too few free"),
        ({"cpus": 40}, "gpu-01 has too few free CPUs"),
        ({"memory": 300 * GIB}, "gpu-01 has too little free memory"),
    ],
)
def test_with_no_room_the_old_copy_stops_first_at_once_and_keeps_its_room(keys, lack):
    service = Service(1, **keys)
    cluster = service.cluster
    rival = cluster.submit("bob", image="rival", **EXPOSED, **keys)
    service.apply("v2")
    assert service.copies == {0: "v1!"}
    assert service.finish() == (0, 1)
    assert (service.copies, cluster.where(rival)) == ({0: "v2"}, [])
    assert service.view.update_note.startswith("Task 0 stopped first: there was no room for one")
    assert service.view.update_note.endswith(f"{lack}.")


def test_the_extra_copy_does_not_pass_its_owners_cap():
    service = Service(gpus=2)
    service.cluster.do(SetGpuCap("alice", 3))
    service.apply("v2")
    assert service.finish() == (0, 1)
    assert "alice holds 2 GPUs and may hold at most 3" in service.view.update_note


@pytest.mark.parametrize("owner", ["alice", "bob"])
def test_it_takes_no_reserved_room_though_its_service_is_older_than_the_holder(owner):
    service = Service(gpus=4)
    cluster = service.cluster
    cluster.running("carol", gpus=4, node="gpu-02")
    holder = cluster.submit(owner, gpus=8)
    service.apply("v2")
    assert service.copies == {0: "v1!"}
    assert f"gpu-02 is reserved for job {holder}" in service.view.update_note
    assert cluster.scheduler.reservation.ticket.job == holder


def test_preemptible_work_gives_way_to_it_while_the_old_copy_serves():
    service = Service(gpus=8)
    service.cluster.running("bob", gpus=8, preemptible=True)
    service.apply("v2")
    assert (service.copies, service.view.reason.code) == ({0: "v1"}, "preempting")
    assert service.finish() == (1, 2)


def halted():
    service = Service(4, replicas=3, gpus=1)
    service.cluster.wait(10)
    service.apply("bad")
    service.cluster.end(service.id, 3, code=1)
    service.cluster.wait(120)
    return service


def test_a_new_copy_that_fails_halts_the_update_and_holds_nothing():
    service = halted()
    assert service.copies == {0: "v1", 1: "v1", 2: "v1"}
    message = "the new version failed: exited with code 1 on gpu-04"
    assert service.cluster.why(service.id) == ("update_halted", message)
    assert service.view.tasks[3].attempt == 1, "its log is still to be had"
    (told,) = story.tell(service.job, None, True, service.cluster.now).tasks
    assert (told.rank, told.totals.lost) == (3, 0)
    assert service.view.since == service.cluster.now - 120


@pytest.mark.parametrize("image", ["bad", "v1", "v3"])
def test_a_halted_update_is_resumed_undone_or_mended_with_no_gap(image):
    service = halted()
    service.apply(image)
    assert service.finish()[0] == 3
    assert list(service.copies.values()) == [image] * 3


def test_an_old_copy_that_crashes_during_a_halt_comes_back_as_it_was():
    service = halted()
    service.cluster.end(service.id, 0, code=1)
    service.cluster.wait(1)
    assert service.copies == {0: "v1?", 1: "v1", 2: "v1"}


def test_a_version_that_the_spare_host_cannot_start_does_not_stop_the_old_copy():
    service = Service()
    service.apply("typo")
    missing = Reason("image_missing", "there is no image typo")
    service.cluster.end(service.id, 1, None, Ending.NOT_STARTED, reason=missing)
    assert service.copies == {0: "v1"}
    message = "the new version failed: there is no image typo"
    assert service.cluster.why(service.id) == ("update_halted", message)


def test_a_new_copy_that_was_ready_only_until_its_first_report_halts_the_update():
    service = Service()
    service.apply("v2")
    service.cluster.end(service.id, 1, code=1, ready=True)
    assert (service.copies, service.view.reason.code) == ({0: "v1"}, "update_halted")


@pytest.mark.parametrize(
    ("image", "keys", "least_ready"),
    [
        ("v1", {}, 2),
        ("v2", {}, 2),
        ("v3", {}, 2),
        ("v2", {"replicas": 1}, 1),
        ("v2", {"replicas": 3}, 2),
        ("v2", {"start_first": False}, 1),
        ("v2", {"update_at_once": True}, 0),
    ],
)
def test_the_file_may_be_applied_again_while_the_extra_copy_starts(image, keys, least_ready):
    service = Service(4, replicas=2)
    service.apply("v2")
    service.apply(image, **keys)
    assert service.finish()[0] == least_ready
    assert list(service.copies.values()) == [image] * keys.get("replicas", 2)


def test_cancelling_stops_both_copies():
    service = Service()
    service.apply("v2")
    service.cluster.cancel(service.id)
    service.cluster.obey_stops()
    assert (service.view.state, service.cluster.live()) == ("cancelled", [])


def test_a_held_service_keeps_both_copies_until_it_is_released():
    service = Service()
    service.apply("v2")
    service.cluster.do(HoldJob(service.id, ROOT))
    service.cluster.start(service.id, 1)
    assert service.copies == {0: "v1", 1: "v2"}
    service.cluster.do(ReleaseJob(service.id, ROOT))
    assert service.copies == {0: "v1!", 1: "v2"}


@pytest.mark.parametrize(("lost", "left"), [(0, {1: "v2?"}), (1, {0: "v1", 1: "v2?"})])
def test_the_update_goes_on_when_the_host_of_either_copy_is_lost(lost, left):
    service = Service(3)
    cluster = service.cluster
    service.apply("v2")
    (attempt,) = cluster.attempts(service.id, lost)
    cluster.silence(attempt.node)
    cluster.do(GiveUp(attempt.key, Reason("host_lost", "it was silent")))
    assert service.copies == left
    cluster.do(Forget(attempt.node))
    service.finish()
    assert service.copies == {1: "v2"}


def new_leader_that_has_not_heard_from_the_spare_host():
    service = Service()
    cluster = service.cluster
    cluster.claims = False
    service.apply("v2")
    cluster.state, cluster.claims = ClusterState(cluster.state.freeze()), True
    cluster.presence["gpu-02"] = replace(cluster.presence["gpu-02"], answers=False)
    cluster.elect()
    cluster.settle()
    assert service.copies == {0: "v1"}
    return service


def test_a_new_leader_waits_to_hear_from_the_host_that_has_the_room():
    service = new_leader_that_has_not_heard_from_the_spare_host()
    service.cluster.set_presence("gpu-02", answers=True)
    assert service.finish() == (1, 2)


def test_but_not_for_ever():
    service = new_leader_that_has_not_heard_from_the_spare_host()
    service.cluster.wait(AWAIT_A_HOST_FOR)
    service.cluster.settle()
    assert service.copies == {0: "v1!"}
    assert "gpu-02 is not answering" in service.view.update_note


def test_a_drain_moves_a_copy_with_no_gap():
    service = Service()
    service.cluster.do(Drain("gpu-01"))
    assert (service.copies, service.view.updating) == ({0: "v1", 1: "v1?"}, False)
    assert service.finish() == (1, 2)
    assert service.cluster.where(service.id) == ["gpu-02"]


@pytest.mark.parametrize("how", ["now", "no room", "failure", "halt"])
def test_a_drain_stops_the_copy_if_it_cannot_wait_for_a_successor(how):
    service = Service(1 if how == "no room" else 2)
    if how == "halt":
        service.apply("bad")
    service.cluster.do(Drain("gpu-01", evict=how == "now"))
    if how in ("failure", "halt"):
        assert service.copies[0] == "v1"
        service.cluster.end(service.id, 1, code=1)
    assert service.copies == {0: "v1!"}
    assert service.view.tasks[0].reason.code == "drained"


def test_an_update_waits_for_a_move_and_then_has_no_gap_either():
    service = Service(3)
    service.cluster.do(Drain("gpu-01"))
    service.apply("v2")
    assert service.finish() == (1, 2)
    assert list(service.copies.values()) == ["v2"]


def test_copies_on_the_hosts_network_never_share_a_task_port():
    service = Service(replicas=3)
    cluster = service.cluster
    assert cluster.where(service.id) == ["gpu-01", "gpu-02"]
    taken = "task 2: needs port 8000 on one host: gpu-01 and gpu-02 have that port taken"
    assert cluster.why(service.id) == ("no_room", taken)
    ports = (PublishedPort(8000, 80), PublishedPort(9000, 90))
    other = cluster.submit("bob", image="web", ports=ports)
    assert cluster.why(other)[1].endswith("gpu-01 and gpu-02 have port 8000 taken")


def test_a_copy_that_has_no_room_anyway_does_not_hold_an_update_up():
    service = Service(replicas=3)
    service.apply("v2")
    assert service.finish() == (1, 2)
    assert list(service.copies.values()) == ["v2"] * 2
    assert service.view.reason.code == "no_room"


def test_nor_does_the_copy_of_a_lost_host_but_a_failure_still_halts_it():
    service = Service(3, replicas=3)
    cluster = service.cluster
    cluster.do(Forget("gpu-01"))
    cluster.wait(5)
    service.apply("bad")
    cluster.obey_stops()
    cluster.end(service.id, 1, code=1)
    cluster.wait(120)
    assert (service.view.reason.code, service.copies[2]) == ("update_halted", "v1")


@pytest.mark.parametrize("hosts", [2, 3])
def test_a_replica_that_an_update_adds_is_ready_before_an_old_copy_stops(hosts):
    service = Service(hosts)
    service.cluster.claims = False
    service.apply("v2", replicas=2)
    service.cluster.claims = True
    service.cluster.settle()
    assert service.copies[0] == "v1"
    assert service.finish()[0] == 1
    assert list(service.copies.values()) == ["v2"] * 2


@pytest.mark.parametrize("code", ["port_in_use", "unknown_user", "no_workdir", "image_missing"])
def test_a_spare_host_that_is_itself_at_fault_is_no_room_and_halts_nothing(code):
    service = Service()
    service.apply("v1", env={"MODEL": "larger"})
    fault = Reason(code, "gpu-02 is at fault")
    service.cluster.end(service.id, 1, None, Ending.NOT_STARTED, reason=fault)
    assert (service.copies, service.job.halted) == ({0: "v1!"}, None)
    assert "gpu-02 is at fault" in service.view.update_note
    service.finish()


@pytest.mark.parametrize(
    ("keys", "copies"), [({}, {0: "v1!"}), ({"start_first": True}, {0: "v1", 1: "v1?"})]
)
def test_a_drain_takes_a_working_folder_along_unless_its_owner_chose_otherwise(keys, copies):
    service = Service(upload="0" * 64, **keys)
    service.cluster.do(Drain("gpu-01"))
    assert service.copies == copies


def test_the_copy_that_is_meant_when_none_is_named_is_one_that_serves():
    service = Service()
    service.apply("v2")
    service.finish()
    service.apply("v2", replicas=2)
    assert service.copies == {0: "v2?", 1: "v2"}
    assert service.job.first_rank == service.view.first_rank == 1


def test_a_new_copy_that_never_started_shows_nothing_of_the_one_that_had_its_number():
    service = Service()
    service.apply("v2")
    service.finish()
    service.cluster.claims = False
    service.apply("v3")
    assert (service.view.tasks[0].state, service.view.tasks[0].attempt) == ("pending", 0)
    service.cluster.cancel(service.id)
    assert (service.view.tasks[0].node, service.view.tasks[0].exit_code) == (None, None)

"""A keeper restarts a host service that asks for it, within the same attempt."""

from dataclasses import replace

import pytest

from nodeagent.errors import Refusal
from nodeagent.exec.keeper.records import RESTART_AFTER_BACK_OFF, RESTART_NOW
from nodeagent.model.reports import Ending
from tests.exec.rig import ME, is_alive, job
from tests.waiting import wait_for


def service(script, **keys):
    return replace(job(script, **keys), serves_host=True)


def test_only_a_host_service_is_restarted_and_only_when_it_asks(rig):
    assert rig.run(job(f"exit {RESTART_NOW}")).exit_code == RESTART_NOW
    assert rig.run(service("exit 1")).exit_code == 1


def test_restarts_need_no_agent_and_keep_the_log_and_the_daemons(rig):
    runs, go = rig.folder / "runs", rig.folder / "go"
    script = f"""
        echo run | tee -a {runs}
        case $(wc -l < {runs}) in
            1) setsid sleep 600 & echo $!; until [ -e {go} ]; do sleep 0.05; done
               exit {RESTART_NOW};;
            2) exit {RESTART_AFTER_BACK_OFF};;
        esac
        trap 'exit {RESTART_NOW}' TERM; echo up | tee -a {runs}; sleep 600 & wait
    """
    key = rig.start(service(script, stop_gently=True))
    daemon, started_at = int(rig.said(key, lines=2)[1]), rig.running(key).started_at
    rig.close()
    go.touch()
    wait_for(lambda: "up" in runs.read_text(), "the third run")
    assert rig.open()[key].started_at == started_at
    assert rig.said(key, lines=5) == ["run", str(daemon), "run", "run", "up"]
    assert is_alive(daemon)
    rig.stop(key)
    assert rig.ended(key).reason.code == "stopped"
    assert not is_alive(daemon)


def test_a_back_off_can_be_ended_and_a_stop_ends_the_attempt_during_one(rig):
    key = rig.start(service(f"echo; exit {RESTART_AFTER_BACK_OFF}"))
    rig.running(key)

    def ran_often():
        rig.wait(rig.executor.end_back_off(key))
        return len(rig.log(key)) >= 20

    # By itself it would take a quarter of an hour.
    wait_for(ran_often, "twenty runs")
    rig.stop(key)
    assert (rig.ended(key).ending, rig.ended(key).reason.code) == (Ending.EXITED, "stopped")


def test_a_head_job_that_is_waiting_for_its_restart_ends_with_the_lease(rig):
    rig.lease(3, 600)
    key = rig.start(service(f"echo; exit {RESTART_AFTER_BACK_OFF}", epoch=3))
    rig.said(key, lines=2)
    rig.lease(4, 600)
    assert rig.ended(key).reason.code == "lease_ended"


@pytest.mark.parametrize("admin", [True, False])
def test_a_host_service_takes_commands_only_if_it_is_an_admins(rig, admin):
    task = rig.start(service("sleep 600", owner=replace(ME, admin=admin)))
    rig.running(task)
    assert bool(list(rig.folder.glob("**/control"))) == admin
    if not admin:
        with pytest.raises(Refusal, match="more rights than its owner"):
            rig.executor.running(task)

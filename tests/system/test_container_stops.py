"""Whom a stop reaches in a container: the same as in a process job."""

import signal
import subprocess

import pytest

from nodeagent.exec.keeper import processes
from nodeagent.model.reports import Ending
from tests.exec.stops import WRAPPERS, words_after_a_stop
from tests.system import test_containers
from tests.system.test_container_rights import import_image
from tests.system.test_containers import container
from tests.system.test_logs import taps_of
from tests.waiting import wait_for

rig, steady_engine = test_containers.rig, test_containers.steady_engine

# The trainer of tests/exec/stops.py, for an image with no Python. It saves once there is no /hold.
TRAINER = r"""
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile sig_atomic_t got;
static void count(int number) { got++; }
static void say(const char *line) { write(1, line, strlen(line)); }

int main(int words, char **word) {
    pid_t worker = fork();
    while (!worker) pause();
    signal(words > 1 && !strcmp(word[1], "SIGUSR1") ? SIGUSR1 : SIGTERM, count);
    say("up\n");
    while (!got) usleep(10000);
    if (!access("/shared/hold", F_OK)) say("saving\n");
    do usleep(300000); while (!access("/shared/hold", F_OK));
    say(got == 1 && !waitpid(worker, NULL, WNOHANG) ? "saved\n" : "broken\n");
}
"""


@pytest.fixture(scope="module")
def image(steady_engine, tmp_path_factory):
    program = tmp_path_factory.mktemp("trainer") / "train"
    subprocess.run(
        ["gcc", "-static", "-xc", "-o", program, "-"], input=TRAINER.encode(), check=True
    )
    files = {"bin/train": (program.read_bytes(), {"mode": 0o755})}
    made = steady_engine.run("true", image=import_image(steady_engine, "trainer", files))
    path = f"/commit?container={made}&repo=trainer&tag=usr1&pause=0"
    steady_engine.request("POST", path, {"StopSignal": "SIGUSR1"})
    return "trainer"


@pytest.mark.parametrize("wrapper", ["a loop", "tee", "a launcher that dies", "a daemon"])
def test_a_trainer_saves_whatever_wraps_it(rig, image, wrapper):
    script, words = WRAPPERS[wrapper]
    assignment = container(script.replace("TRAIN", "/bin/train"), image, stop_grace=600)
    assert words_after_a_stop(rig, assignment) == words


@pytest.mark.parametrize("epoch", [None, 1], ids=["job", "head job"])
def test_the_signal_is_the_jobs_or_else_the_images(rig, image, epoch):
    rig.lease(1, 600)
    script, options = "train SIGUSR1; echo next", {"stop_grace": 600, "epoch": epoch}
    assert words_after_a_stop(rig, container(script, "trainer:usr1", **options)) == ["saved"]
    chosen = container(script, image, stop_signal="SIGUSR1", **options)
    assert words_after_a_stop(rig, chosen) == ["saved"]


def test_a_new_agent_finishes_a_stop_and_does_not_signal_the_trainer_again(rig, image):
    (rig.folder / "hold").touch()
    key = rig.start(container("train; echo next", image, stop_grace=600))
    rig.said(key)
    rig.stop(key)
    rig.said(key, 2)
    rig.restart()
    rig.running(key)
    (rig.folder / "hold").unlink()
    assert rig.ended(key).reason.code == "stopped"
    assert rig.log(key).split() == [b"up", b"saving", b"saved"]


def test_a_shutdown_lets_it_save_with_no_agent_and_it_does_not_count_as_finished(rig, image):
    key = rig.start(container("trap 'exit 0' TERM; train; echo next", image, stop_grace=600))
    rig.said(key)
    rig.close()
    (tap,) = taps_of(rig)
    wait_for(lambda: processes.find(tap.pid).handles(signal.SIGTERM), "the tap's handler")
    processes.signal_each([tap], signal.SIGTERM)
    wait_for(lambda: not rig.engine.containers(), "the container's end")
    rig.open()
    report = rig.ended(key)
    assert (report.ending, report.reason.code) == (Ending.LOST, "host_shutdown")
    assert rig.log(key).split() == [b"up", b"saved"]

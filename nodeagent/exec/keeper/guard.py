"""`python -I -S guard.py FOLDER [--fork]` pauses a container as a keeper pauses a process.

It holds a lock on the attempt's `guard` file, so there is one however many are started. The
`paused` file tells the agent not to send the stop signal, for which Docker may wake the container.
"""

import fcntl
import os
import sys


def guard(folder: str, *fork: str) -> None:
    from nodeagent.exec.keeper import records, spawn
    from nodeagent.exec.keeper.container import Container, members
    from nodeagent.exec.keeper.pause import Pauser

    plan = records.KeeperPlan()
    with open(f"{folder}/guard-plan", "rb") as file:
        plan.load(file.read())
    lock = os.open(f"{folder}/guard", os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    if plan.own_cgroup:
        spawn.set_oom_score(-1000)
    if fork and os.fork():
        return  # The agent waits for this process, and is not the guard's parent.
    container = Container(plan)

    def pause() -> None:
        container.pause()
        _mark(f"{folder}/paused", True)

    def resume() -> None:
        container.resume()
        _mark(f"{folder}/paused", False)

    pauser = Pauser(plan, pause, resume)
    # An earlier guard may have been killed while the container was paused.
    pauser.paused = os.path.exists(f"{folder}/paused")
    # The agent removes the file when the container has ended. A wiped folder loses it too early.
    while os.fstat(lock).st_nlink or members(plan.container):
        pauser.turn()


def _mark(path: str, present: bool) -> None:
    try:
        if present:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        else:
            os.unlink(path)
    except OSError:
        return


if __name__ == "__main__":
    sys.path.append(__file__.rsplit("/", 4)[0])
    os.chdir("/")
    guard(*sys.argv[1:])
    os._exit(0)

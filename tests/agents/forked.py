"""An agent's process, forked from one that has imported the agent and done nothing else.

Importing is two thirds of the CPU that a test's agent ever uses.
"""

import contextlib
import fcntl
import multiprocessing
import os
import runpy
import subprocess
import sys
import termios

from nodeagent.main import main

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.agents.preload"])


def _run(arguments, env, log):
    os.setsid()
    with open(log, "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    main()


def run_ctl(arguments, env, stdio):
    os.setsid()
    for number, stream in enumerate(stdio):
        os.dup2(stream.fileno(), number)
        stream.close()
    sys.stdout, sys.stderr = (os.fdopen(number, "w", closefd=False) for number in (1, 2))
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    runpy.run_module("nodeagent.nodeagentctl", run_name="__main__")


class ForkedAgent:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, env, output, target=_run):
        self._process = _FORKS.Process(target=target, args=(arguments, env, output), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("nodeagent", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # The server has just reaped it.
                os.kill(self.pid, number)

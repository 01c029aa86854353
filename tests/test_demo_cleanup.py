"""The demo and the tests leave no job behind."""

import signal
import subprocess
import sys

from nodeagent.demo.cluster import end_jobs_under

STARTS_ANOTHER_AS_IT_ENDS = """
import signal, subprocess, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print(flush=True)
signal.sigwait([signal.SIGTERM])
signal.pthread_sigmask(signal.SIG_SETMASK, [])
sys.exit(-subprocess.call([sys.executable, "-I", "-c", "import time; time.sleep(60)", sys.argv[1]]))
"""


def test_a_keeper_that_appears_after_the_first_look_is_ended_too(tmp_path):
    command = [sys.executable, "-I", "-c", STARTS_ANOTHER_AS_IT_ENDS, tmp_path / "attempt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        end_jobs_under(tmp_path)
        assert first.wait() == signal.SIGTERM

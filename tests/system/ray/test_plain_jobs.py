"""Plain jobs in the states that a takeover seldom meets."""

import json
import signal

import pytest

from nodeagent.exec.keeper import processes
from tests.system.ray.plain_jobs import Attached, JobsApi, as_user
from tests.system.ray.rig import PATIENCE, start_commands
from tests.waiting import wait_for

LONG_LOG = "".join(f"{number}\n" for number in range(1001, 400_001))


@pytest.mark.variant
def test_jobs_end_and_start_while_the_head_hangs_and_their_logs_outlast_the_worker(lab):
    head, other = lab.add_servers(2)
    lab.join()
    lab.apply(nodeagent={"takeover": False}, **start_commands(head="--dashboard-host=0.0.0.0"))
    jobs, whole_host = JobsApi(head), {"entrypoint_resources": {other.name: 10}}
    jobs.submit("blocker", "sleep 1d", **whole_host)
    jobs.await_status("blocker", "RUNNING")
    head.host.write("/tmp/code/words", "at last\n")
    flags = f"--working-dir /tmp/code --entrypoint-resources '{json.dumps({other.name: 10})}'"
    pending = Attached(head, "pending", f"ray job submit {flags} -- cat words")
    pending.await_output("Tailing logs")
    jobs.submit("unwanted", "touch /tmp/unwanted", **whole_host)
    as_user(head, "ray job stop --no-wait unwanted")
    script = "seq 1000; until [ -e /tmp/go ]; do sleep 0.1; done; seq 1001 400000"
    attached = Attached(head, "long", f"ray job submit --submission-id long -- sh -c '{script}'")
    attached.await_output("\n1000\n")

    # It is restarted in place, after longer than Ray's supervisor waits to report a job's end.
    processes.signal_each(list(map(processes.find, lab.vital(head, "gcs_server"))), signal.SIGSTOP)
    other.host.write("/tmp/go", "")
    assert attached.exit_code() == 0
    numbers = [int(line) for line in attached.output().splitlines() if line.isdigit()]
    assert numbers == list(range(1, 400_001))
    assert "Job 'long' succeeded" in attached.output()
    as_user(head, "ray job stop blocker")
    assert (pending.exit_code(), pending.output().count("at last")) == (0, 1), pending.output()
    jobs.await_status("unwanted", "STOPPED")
    assert not other.host.path("/tmp/unwanted").exists()

    former = lab.raylets(other)
    lab.kill(former)
    wait_for(lambda: lab.raylets(other) - former, "a new raylet", PATIENCE)
    wait_for(lambda: jobs.ask("long/logs")["logs"].endswith(LONG_LOG), "the whole log", PATIENCE)

    other.host.power_cut()
    note, _, kept = jobs.ask("long/logs")["logs"].partition("\n")
    assert note.startswith("[nodeagent: the log up to byte ") and other.address in note
    assert LONG_LOG.endswith(kept) and 10**6 < len(kept) <= 2**20
    # Ray has yet to give up on that host, and the only worker left is the head's host's.
    jobs.submit("last", "true")
    jobs.await_status("last", "SUCCEEDED")

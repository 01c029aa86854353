"""Reaching a cluster over SSH: who gets in, and by which way."""

import json


def test_commands_run_as_the_user_who_logs_in(lab):
    assert json.loads(lab.alice.out("status", "--json"))["node"] == "gpu1"
    assert json.loads(lab.alice.out("--ssh", "gpu2", "status", "--json"))["node"] == "gpu2"
    assert lab.alice.out("run", "--no-inherit", "--", "id", "-un") == "alice"
    refused = lab.carol.ctl("connect", "gpu1")
    assert refused.returncode == 1
    assert "carol is not in the group nodeagent" in refused.stderr

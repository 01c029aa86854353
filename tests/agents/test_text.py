"""What people and jobs write stays text. Metrics and the page have their own tests of that."""

import contextlib
import os
import pty

from nodeagent.client.connection import route

NAME = "$(touch ran) `touch ran`; '\"%s%n {0} [bold] ../é"
COMMANDS = "\x1b]0;title\x07\x1b[6n"


def on_a_terminal(agent, *words):
    ours, theirs = pty.openpty()
    with agent.spawn_ctl(*words, stdout=theirs, stderr=theirs, env={"COLUMNS": "400"}):
        os.close(theirs)
        seen = b""
        with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while data := screen.read(4096):
                seen += data
    return seen.decode()


def test_names_labels_commands_and_output_are_never_acted_on(cluster, tmp_path):
    (agent,) = cluster.form(1, labels={"note": NAME})
    command = ["sh", "-c", 'printf %s "$0"; ls', COMMANDS]
    job = {"command": command, "name": NAME, "workdir": str(tmp_path / "empty")}
    (tmp_path / "empty").mkdir()
    agent.await_state(agent.client.post(route("jobs"), job)["id"], "succeeded")

    escaped = r"\x1b]0;title\x07\x1b[6n"
    assert on_a_terminal(agent, "logs", NAME).splitlines()[1:] == [escaped]
    assert agent.ctl("logs", NAME) == COMMANDS
    assert NAME in agent.ctl("explain", NAME)
    listing = on_a_terminal(agent, "jobs")
    assert NAME in listing and escaped in listing
    assert f"note={NAME}" in on_a_terminal(agent, "status")
    assert not list(tmp_path.rglob("ran"))

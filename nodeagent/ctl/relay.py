"""The agent's API on standard input and output, so that `up` can use it through one SSH session.

The relay begins with GREETING on a line of its own, since a login script may have printed first.
A request is a line of JSON and then `length` bytes of body. An answer is a line with its length
and then that much JSON.
"""

import json
from typing import IO

from nodeagent.client.connection import AgentConnection, AgentGone
from nodeagent.ctl.screen import Json
from nodeagent.errors import Refusal

GREETING = b"nodeagent-relay-1\n"


def relay(client: AgentConnection, requests: IO[bytes], answers: IO[bytes]) -> None:
    answers.write(b"\n" + GREETING)
    answers.flush()
    while line := requests.readline():
        try:
            request = json.loads(line)
            method, target, headers = request["method"], request["target"], request["headers"]
            body = requests.read(request["length"])
        except (ValueError, KeyError, TypeError):
            raise Refusal("bad_request", "The relay is for `nodeagentctl up` alone.") from None
        if len(body) < request["length"]:
            return
        outcome: Json
        try:
            outcome = {"answer": client.call(method, target, body or None, headers)}
        except Refusal as refusal:
            gone = isinstance(refusal, AgentGone)
            outcome = {"code": refusal.code, "message": refusal.message, "gone": gone}
        data = json.dumps(outcome).encode()
        answers.write(b"%d\n%b" % (len(data), data))
        answers.flush()

"""How much of a job's log a client has had, while each new head sends it from the start."""

import re

# `inside/nodeagent_job_logs.py` sends each as a message of its own, which is no part of the log.
_NOTE = re.compile(
    rb"\n?\[nodeagent: (?:the log up to byte (\d+)|any later output|this job's log) "
    rb"is only on .*\]\n"
)


class LogPosition:
    def __init__(self) -> None:
        self._delivered = self._received = 0

    def rewind(self) -> None:
        self._received = 0

    def news_in(self, message: bytes) -> bytes:
        if note := _NOTE.fullmatch(message):
            if note[1] is None:
                return message
            self._received = int(note[1])
            news = message if self._received > self._delivered else b""
        else:
            news = message[max(0, self._delivered - self._received) :]
            self._received += len(message)
        self._delivered = max(self._delivered, self._received)
        # A client hangs up on half a character.
        return news.decode(errors="ignore").encode()

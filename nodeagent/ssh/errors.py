"""A failure on another host, with what was printed there."""

from nodeagent.errors import Refusal


class HostError(Refusal):
    def __init__(self, code: str, message: str, output: bytes = b"") -> None:
        super().__init__(code, message)
        self.output = output

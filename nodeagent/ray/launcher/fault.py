"""What went wrong on one host."""

from nodeagent.errors import Refusal
from nodeagent.ray.cli.report import LAST_LINES, Failure


class HostFault(Refusal):
    def __init__(self, code: str, message: str, output: bytes = b"") -> None:
        super().__init__(code, message)
        lines = output.decode(errors="replace").split("\n")
        self.output = tuple(line.rstrip() for line in lines if line.strip())[-LAST_LINES:]


def failure_of(host: str, step: str, refusal: Refusal) -> Failure:
    output = refusal.output if isinstance(refusal, HostFault) else ()
    return Failure(host, step, refusal.code, refusal.message, output)

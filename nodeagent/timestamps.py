"""Putting a time before each line of a log, in the form that `docker logs` uses."""

import time

NOT_RECORDED = b"[no time recorded]".ljust(len("2030-01-01T00:00:00.000000000Z"))


def rfc3339(nanoseconds: int) -> bytes:
    seconds, fraction = divmod(nanoseconds, 10**9)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{fraction:09}Z".encode()


class Stamper:
    """Takes one log in pieces, which may end anywhere."""

    def __init__(self) -> None:
        self.mid_line = False

    def stamp(self, data: bytes, timestamp: bytes) -> bytes:
        """`timestamp` is empty if it is not known."""
        if not data:
            return data
        label = (timestamp or NOT_RECORDED) + b" "
        first = b"" if self.mid_line else label
        self.mid_line = not data.endswith(b"\n")
        return first + data[:-1].replace(b"\n", b"\n" + label) + data[-1:]

"""The frames of `exec`, of `forward` and of framed logs. A frame's first byte is its kind."""

import struct

STDIN = b"0"
"""Empty at the end of input."""
STDOUT = b"1"
STDERR = b"2"
RESIZE = b"s"
EXIT = b"x"
"""The exit code, in decimal."""
ERROR = b"e"
"""A sentence. Nothing follows it."""
REMARK = b"r"
TIME = b"t"
"""When the output in the next frame was written, in RFC 3339. Empty if that is not known."""
END = b"z"
KEPT = b"k"
"""In a copy that goes on: the receiver has the file's next bytes. The offset is their number."""

# Only in an `exec` session that can be resumed. See `nodeagent/exec/session_channel.py`.
SESSION = b"S"
"""The token with which to resume it."""
NEXT = b"N"
"""The number, in decimal, of the next numbered frame."""
ACK = b"A"
"""How many numbered frames have been used, in decimal."""
STARTING = b"."
LOST = b"L"
"""A sentence: why this connection ends, though the command, or a copy, may go on."""
HANG_UP = b"H"
"""The client has gone for good."""

# Only in a connection to a port, with STARTING, END and ERROR. See `nodeagent/exec/port_frames.py`.
OPEN = b"o"
DATA = b"d"

SIZE = struct.Struct("!HH")
"""The body of RESIZE: rows and columns."""
LOG_HEADER = struct.Struct("!cQI")
"""Before each frame of a log: its kind, the offset in the log, and the length of the body."""
LOG_OPTIONS_HEADER = "Nodeagent-Log-Options"
"""In a log's answer, if the agent knows `lines` and `timestamps`. Earlier releases ignore them."""
TIME_HEADER = "Nodeagent-Time"
"""In a status that the leader has made: the time by its clock."""
FILTERS_HEADER = "Nodeagent-Filters"
"""In a list of jobs, if the agent knows filters and pages. Earlier releases ignore them."""
NEXT_HEADER, TOTAL_HEADER, AS_OF_HEADER = "Nodeagent-Next", "Nodeagent-Total", "Nodeagent-As-Of"
PLACED_HEADER, WAITING_HEADER = "Nodeagent-Placed", "Nodeagent-Waiting"
PARTIAL_HEADER = "Nodeagent-Partial"
KEEP_ALIVE_HEADER = "Nodeagent-Keep-Alive"
"""In an upload's request: asks for interim answers for as long as it makes progress."""


def refusal(code: str, sentence: str) -> bytes:
    """In place of OPEN."""
    return ERROR + f"{code} {sentence}".encode(errors="replace")


def gap_line(sentence: str) -> bytes:
    """Stands in a log's own bytes where output is missing. The gap may cut a line on each side."""
    return f"\n[nodeagent: {sentence}]\n".encode()

"""Where the agent's own log goes: readable on a terminal, JSON on request, or journal fields."""

import contextlib
import errno
import logging
import os
import re
import socket
import struct
import sys
import tempfile
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

JOURNAL_SOCKET = "/run/systemd/journal/socket"
_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}


def configure(log_format: str, level: str) -> None:
    if log_format == "auto":
        log_format = "journal" if _stderr_is_journal() else "console"
    processors: list[Processor] = [structlog.processors.add_log_level]
    if log_format == "journal":
        processors += [structlog.processors.format_exc_info, _to_journal]
    elif log_format == "json":
        processors += [
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ]
    else:
        # Rich's tracebacks would show local variables, and with them keys and env values.
        renderer = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty() and "NO_COLOR" not in os.environ,
            exception_formatter=structlog.dev.plain_traceback,
        )
        processors += [
            structlog.processors.TimeStamper("%Y-%m-%d %H:%M:%S.%f", utc=False),
            renderer,
        ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Libraries()], force=True)


class _Stderr:
    def info(self, line: str) -> None:
        try:
            print(line, file=sys.stderr, flush=True)
        except OSError:
            return  # A closed terminal or a full disk is no reason to stop.

    debug = warning = error = critical = exception = info


class _Libraries(logging.Handler):
    """Brings what asyncio and aiohttp have to say into the same format."""

    def emit(self, record: logging.LogRecord) -> None:
        trace = {"exc_info": record.exc_info} if record.exc_info else {}
        structlog.get_logger().warning(record.getMessage(), library=record.name, **trace)


def _stderr_is_journal() -> bool:
    status = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def _to_journal(_logger: Any, _method: str, event: EventDict) -> EventDict:
    priority, title = _PRIORITIES.get(event.pop("level"), 3), event.pop("event")
    details = {key: str(value) for key, value in event.items() if value is not None}
    fields = {
        f"NODEAGENT_{re.sub(r'[^A-Z0-9]', '_', key.upper())}": v for key, v in details.items()
    }
    message = " ".join([title, *(f"{key}={value}" for key, value in details.items())])
    fields |= {
        "MESSAGE": message,
        "PRIORITY": str(priority),
        "SYSLOG_IDENTIFIER": "nodeagent",
        "NODEAGENT_EVENT": title,
    }
    # A journal in trouble is no reason to stop.
    with contextlib.suppress(OSError):
        _send(b"".join(_field(name, value) for name, value in fields.items()))
    raise structlog.DropEvent


def _field(name: str, value: str) -> bytes:
    """In the journal's native protocol, and in the form that allows line breaks."""
    data = value.encode(errors="backslashreplace")
    return b"%s\n%s%s\n" % (name.encode(), struct.pack("<Q", len(data)), data)


def _send(entry: bytes) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.connect(JOURNAL_SOCKET)
        try:
            sender.send(entry)
        except OSError as error:
            if error.errno not in (errno.EMSGSIZE, errno.ENOBUFS):
                raise
            # An entry that is too long for a datagram goes as a file that has no name.
            with tempfile.TemporaryFile(dir="/dev/shm") as file:
                file.write(entry)
                file.flush()
                socket.send_fds(sender, [], [file.fileno()])

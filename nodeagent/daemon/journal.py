"""Where the agent's own log goes: readable on a terminal, JSON on request, or journal fields."""

import contextlib
import logging
import os
import re
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from nodeagent.daemon import libsystemd
from nodeagent.errors import Refusal

_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}


def configure(log_format: str, level: str) -> None:
    if log_format == "auto":
        log_format = "journal" if _stderr_is_journal() and libsystemd.is_installed() else "console"
    if log_format == "journal" and not libsystemd.is_installed():
        raise Refusal("no_libsystemd", 'log_format = "journal" needs libsystemd.')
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
        libsystemd.send_to_journal(fields)
    raise structlog.DropEvent

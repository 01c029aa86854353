"""The host's libsystemd. Its Python binding has no wheels, so neither pip nor the self-contained
package could bring that."""

import ctypes
import functools
import os
from collections.abc import Mapping


class _IoVector(ctypes.Structure):
    _fields_ = (("base", ctypes.c_char_p), ("length", ctypes.c_size_t))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libsystemd.so.0")


def is_installed() -> bool:
    try:
        _library()
    except OSError:
        return False
    return True


def notify(message: str) -> None:
    _check(_library().sd_notify(0, _encoded(message)))


def send_to_journal(fields: Mapping[str, str]) -> None:
    lines = [_encoded(f"{name}={value}") for name, value in fields.items()]
    vectors = (_IoVector * len(lines))(*(_IoVector(line, len(line)) for line in lines))
    _check(_library().sd_journal_sendv(vectors, len(lines)))


def _encoded(text: str) -> bytes:
    """It can quote a path, which need not be UTF-8."""
    return text.encode(errors="backslashreplace")


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, os.strerror(-result))

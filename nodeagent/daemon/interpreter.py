"""Fits Python to a daemon that must answer within milliseconds, and stay small for a year."""

import asyncio
import contextlib
import ctypes
import gc
import importlib.util
import os
import resource
import sqlite3
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

TRIM_EVERY = 20.0
LONG_COLLECTION = 0.05
SQLITE_BYTES = 512 * 1024
_M_ARENA_MAX = -8
_LIBC = ctypes.CDLL(None)

# structlog takes rich and colorama for its output, and cryptography takes bcrypt for SSH keys.
_NEVER_USED = ("rich", "colorama", "bcrypt")
# None is nodeagent's own, since after an upgrade a late import would get the next release's file.
_SELDOM_USED = (
    "attr.validators",
    "bz2",
    "calendar",
    "charset_normalizer",
    "difflib",
    "idna",
    "lzma",
    "mimetypes",
    "structlog.stdlib",
    "uuid",
)
# aiohttp imports these by name, for its own command, its error pages and proxies.
_SELDOM_CALLED = {
    "argparse": ("ArgumentParser",),
    "html": ("escape",),
    "urllib.request": ("getproxies", "proxy_bypass"),
}


class _DeferredModule(types.ModuleType):
    """Imports the real one at its first use. `importlib`'s LazyLoader does so at any `import`."""

    @classmethod
    def with_functions(cls, name: str, functions: Iterable[str]) -> "_DeferredModule":
        """To import one of these from it is no use yet, but to call one is."""
        module, spec = cls(name), importlib.util.find_spec(name)
        assert spec is not None
        module.__path__ = spec.submodule_search_locations or []  # `from` asks for it.
        for function in functions:
            setattr(module, function, module._calling(function))
        return module

    def _calling(self, name: str) -> Callable[..., object]:
        return lambda *arguments, **keywords: self.__getattr__(name)(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextlib.contextmanager
def sparing_imports() -> Iterator[None]:
    """Keeps libraries from loading what an idle agent does not use, and would hold for ever."""
    for name in _NEVER_USED:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    deferred = [_DeferredModule(name) for name in _SELDOM_USED]
    deferred += [_DeferredModule.with_functions(*each) for each in _SELDOM_CALLED.items()]
    for module in deferred:
        sys.modules.setdefault(module.__name__, module)
    before = dict(os.environ)
    # aiohttp reads the system's certificates, and loads C++'s library for a list that it freezes.
    os.environ.update(
        SSL_CERT_FILE=os.devnull, SSL_CERT_DIR=os.devnull, FROZENLIST_NO_EXTENSIONS="1"
    )
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
        for module in deferred:
            module.withdraw()


class _ShortCollections:
    """Keeps a long queue from making each full collection longer, until one costs the lease.

    What outlives a long one is left out of later ones. It is still freed with its last reference,
    as a job's records are. Only cycles that were in use at that moment are never freed.
    """

    def __init__(self) -> None:
        self._began_at = 0.0

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] < 2:
            return
        if phase == "start":
            self._began_at = time.thread_time()
        elif time.thread_time() - self._began_at > LONG_COLLECTION:
            gc.freeze()


def tune() -> None:
    # While a thread encodes a snapshot, the event loop waits this long for each of its turns.
    sys.setswitchinterval(0.001)
    # A full collection stops the loop too, and need not walk every module each time.
    gc.collect()
    gc.freeze()
    gc.callbacks.append(_ShortCollections())
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    # Threads seldom run at once, so a heap for each would only keep more that has been freed.
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
    # It holds for the whole process. Each database would keep 2 MB of pages that the kernel has.
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"PRAGMA soft_heap_limit = {SQLITE_BYTES}")


async def keep_trim() -> None:
    """glibc keeps what a burst of connections has freed, unless it is asked to give it back."""
    trim = getattr(_LIBC, "malloc_trim", None)
    while trim is not None:
        await asyncio.sleep(TRIM_EVERY)
        trim(0)

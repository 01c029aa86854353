"""The child process in which the cloud's libraries run, as its parent sees it.

A request is (number, method, spec, arguments), and its answer (number, result, failure). Both are
pickled over a socket pair, so the spec is on no command line. Answers come in any order.
"""

import contextlib
import itertools
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from nodeagent.cloud.records import CloudError, CloudSpec
from nodeagent.excerpt import short_lines
from nodeagent.own_python import own_python

_SCRIPT = Path(__file__).with_name("providers") / "__main__.py"


class ProviderProcess:
    def __init__(self, python: Path, on_host: bool) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        # Our own interpreter may have the libraries from the user's site or from PYTHONPATH.
        command = own_python() if python == Path(sys.executable) else (str(python), "-I")
        place = "host" if on_host else "laptop"
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [*command, _SCRIPT, str(theirs.fileno()), place],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                )
        except OSError as error:
            self._connection.close()
            raise CloudError(
                "cloud_libraries", f"Cannot run {python} ({error.strerror})."
            ) from None
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._ending: tuple[str, str] | None = None
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._reader = threading.Thread(target=self._read, name="cloud answers", daemon=True)
        self._reader.start()

    @property
    def has_ended(self) -> bool:
        return self._ending is not None or self._process.poll() is not None

    def call(self, method: str, spec: CloudSpec, arguments: tuple[Any, ...], within: float) -> Any:
        """A call that is late ends the child, since nothing else can take it back."""
        answer: Future[Any] = Future()
        with self._lock:
            if self._ending:
                raise CloudError(*self._ending)
            self._waiting[number := next(self._numbers)] = answer
        late = f"The cloud ({spec.kind}) did not answer within {within:g} s."
        timer = threading.Timer(within, self.end, ("cloud_timeout", late))
        timer.daemon = True
        timer.start()
        try:
            with self._sending, contextlib.suppress(OSError):  # The reader says why it has ended.
                self._connection.send((number, method, spec, arguments))
            return answer.result()
        finally:
            timer.cancel()

    def end(self, code: str, message: str) -> None:
        self._fail_all(code, message)
        self._process.kill()
        self._process.wait()

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, result, failure = self._connection.recv()
                with self._lock:
                    answer = self._waiting.pop(number, None)
                if answer and failure:
                    answer.set_exception(CloudError(*failure))
                elif answer:
                    answer.set_result(result)
        _, output = self._process.communicate()
        said = "".join(f": {line}" for line in short_lines(output)[-1:]) or "."
        status = self._process.returncode
        self._fail_all(
            "cloud_error", f"The process for the cloud's libraries ended with status {status}{said}"
        )
        with self._sending:
            self._connection.close()

    def _fail_all(self, code: str, message: str) -> None:
        with self._lock:
            self._ending = self._ending or (code, message)
            while self._waiting:
                self._waiting.popitem()[1].set_exception(CloudError(*self._ending))

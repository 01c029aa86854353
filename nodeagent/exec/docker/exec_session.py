"""A command beside a container's task, as `docker exec` runs it.

A session's holder runs this too, so it speaks to the engine with the standard library alone. It
uses bare sockets, since asyncio's streams throw away unread output when a write fails, as one does
when a command ends before its input.
"""

import asyncio
import contextlib
import json
import signal
import socket
from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol

from nodeagent import clock
from nodeagent.errors import Refusal
from nodeagent.exec.keeper import processes
from nodeagent.exec.session import HANG_UP_SECONDS, STDERR, STDOUT, known_terminal

_READ_BYTES = 64 * 1024
_LATE_BYTES = 4 * 1024 * 1024
"""More than the engine's buffers hold when a command exits."""
_CHUNK_COST = 64
_LOOK_EVERY_SECONDS = 0.2
_ANSWER_SECONDS = 60.0
_CLOSE_SECONDS = 5.0
_KILLED = 128 + signal.SIGKILL
_NOT_STARTED = b"OCI runtime exec failed"
_NOT_FOUND = (b"executable file not found", b"no such file or directory")


class EngineAddress(Protocol):
    socket: str
    version: str


class ExecApi:
    """Raises Refusal: `docker_down`, or `exec_failed` for an error that the engine answers with."""

    def __init__(self, engine: EngineAddress, host: str) -> None:
        self._socket, self._version, self._host = engine.socket, engine.version, host

    async def call(self, method: str, path: str, body: object = None) -> Any:
        with self.reaching(), socket.socket(socket.AF_UNIX) as link:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answer = await self._ask(link, method, path, body)
                while data := await asyncio.get_running_loop().sock_recv(link, _READ_BYTES):
                    answer += data
            return json.loads(answer) if answer else None

    async def upgrade(self, path: str, body: object) -> tuple[socket.socket, bytes]:
        """The connection that carries a command's input and output, and the first of the output."""
        with self.reaching(), contextlib.ExitStack() as undo:
            link = undo.enter_context(socket.socket(socket.AF_UNIX))
            async with asyncio.timeout(_ANSWER_SECONDS):
                headers = "Connection: Upgrade\r\nUpgrade: tcp\r\n"
                early = await self._ask(link, "POST", path, body, headers)
            undo.pop_all()
        return link, early

    async def _ask(
        self, link: socket.socket, method: str, path: str, body: object, headers: str = ""
    ) -> bytes:
        """Returns what came with the answer's head. HTTP/1.0 keeps a body from being chunked."""
        loop = asyncio.get_running_loop()
        payload = b"" if body is None else json.dumps(body).encode()
        head = (
            f"{method} /v{self._version}{path} HTTP/1.0\r\n{headers}"
            f"Content-Type: application/json\r\nContent-Length: {len(payload)}\r\n\r\n"
        )
        link.setblocking(False)
        await loop.sock_connect(link, self._socket)
        await loop.sock_sendall(link, head.encode() + payload)
        answer = b""
        while b"\r\n\r\n" not in answer or int(answer[9:12]) >= 300:
            if not (data := await loop.sock_recv(link, _READ_BYTES)):
                cause = json.loads(answer.partition(b"\r\n\r\n")[2])["message"].strip()
                raise Refusal("exec_failed", f"Docker on {self._host} ran no command: {cause}.")
            answer += data
        return answer.partition(b"\r\n\r\n")[2]

    @contextlib.contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError) as error:
            cause = getattr(error, "strerror", None) or "it does not answer"
            raise Refusal("docker_down", f"Docker on {self._host} is down: {cause}.") from error


async def open_container_session(
    engine: EngineAddress,
    container: str,
    command: tuple[str, ...],
    terminal: tuple[int, int] | None,
    stdin: bool,
    env: dict[str, str],
    host: str,
) -> "ContainerSession":
    if "TERM" in env:
        env = env | {"TERM": known_terminal(env["TERM"])}
    request: dict[str, Any] = {
        "Cmd": list(command),
        "Env": [f"{name}={value}" for name, value in env.items()],
        "AttachStdin": stdin,
        "AttachStdout": True,
        "AttachStderr": True,
        "Tty": terminal is not None,
    }
    if terminal is not None:
        request["ConsoleSize"] = list(terminal)
    api = ExecApi(engine, host)
    name = (await api.call("POST", f"/containers/{container}/exec", request))["Id"]
    link, early = await api.upgrade(f"/exec/{name}/start", {"Tty": request["Tty"]})
    session = ContainerSession(api, f"/exec/{name}", link, early, terminal is not None)
    if terminal is not None:
        # Engines before 23 ignore ConsoleSize.
        await session.resize(*terminal)
    return session


class ContainerSession:
    def __init__(
        self, api: ExecApi, path: str, link: socket.socket, early: bytes, terminal: bool
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._api = api
        self._path = path
        self._link = link
        self._received = early
        self._terminal = terminal
        self._input_open = True
        self._writing = asyncio.Lock()
        self._unread: deque[tuple[int, bytes]] = deque()
        self._unread_bytes = 0
        self._arrived, self._taken = asyncio.Event(), asyncio.Event()
        self._process: processes.Process | None = None
        self._looked_at, self._seems_over = 0.0, False
        self._code: int | None = None
        self._following = self._loop.create_task(self._follow())
        self._following.add_done_callback(lambda _: self._arrived.set())

    async def read(self) -> tuple[int, bytes] | None:
        while not self._unread:
            if self._following.done():
                return None
            self._arrived.clear()
            await self._arrived.wait()
        chunk = self._unread.popleft()
        self._unread_bytes -= len(chunk[1]) + _CHUNK_COST
        self._taken.set()
        return chunk

    async def write(self, data: bytes) -> None:
        async with self._writing:
            if self._input_open:
                with contextlib.suppress(OSError):
                    await self._loop.sock_sendall(self._link, data)

    async def close_input(self) -> None:
        if self._terminal:
            # The engine would end a terminal's output along with its input.
            await self.write(b"\x04")
        elif self._input_open:
            with contextlib.suppress(OSError):
                self._link.shutdown(socket.SHUT_WR)
        self._input_open = False

    async def resize(self, rows: int, columns: int) -> None:
        if self._terminal:
            with contextlib.suppress(Refusal, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self._api.call("POST", f"{self._path}/resize?h={rows}&w={columns}")

    async def wait(self) -> int:
        await asyncio.wait([self._following])
        if not self._following.cancelled():
            self._following.result()
        return _KILLED if self._code is None else self._code

    async def close(self) -> None:
        self._following.cancel()
        is_cut_off, self._input_open = self._input_open and not self._terminal, False
        ending = self._loop.create_task(self._end_if_running()) if is_cut_off else None
        if ending is not None:
            # Before its input ends, or the command would take a part for the whole.
            await asyncio.wait([ending], timeout=HANG_UP_SECONDS)
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)
        # The socket is closed only when the loop no longer watches it.
        await asyncio.gather(self._following, return_exceptions=True)
        async with self._writing:
            self._link.close()
        await (ending or self._end_if_running())

    async def _end_if_running(self) -> None:
        if self._code is None:
            self._code = _KILLED
            with contextlib.suppress(Refusal, OSError):
                await self._end_command()

    async def _follow(self) -> None:
        """Asks for the exit code at once, since it is forgotten with the container."""
        missing, first = False, True
        while chunk := await self._next_chunk():
            if first and chunk[1].startswith(_NOT_STARTED) and not (await self._inspect())["Pid"]:
                # The engine gives its error as the command's output, and may exit with 126.
                missing = any(words in chunk[1] for words in _NOT_FOUND)
                chunk = (STDOUT if self._terminal else STDERR, chunk[1])
            first = False
            self._unread.append(chunk)
            self._unread_bytes += len(chunk[1]) + _CHUNK_COST
            self._arrived.set()
            await self._await_room()
        self._code = 127 if missing else await self._exit_code()

    async def _next_chunk(self) -> tuple[int, bytes] | None:
        stream, size = STDOUT, 0
        while not self._terminal and not size:
            if len(header := await self._receive(8)) < 8:
                return None
            stream = STDOUT if header[0] == STDOUT else STDERR
            size = int.from_bytes(header[4:])
        data = await self._receive(size)
        return (stream, data) if data else None

    async def _receive(self, size: int) -> bytes:
        """That many bytes, or fewer at the end. With 0, whatever has come."""
        with contextlib.suppress(OSError):
            while len(self._received) < max(size, 1):
                # A command that never pauses must not keep the event loop to itself.
                await asyncio.sleep(0)
                if not (data := await self._loop.sock_recv(self._link, _READ_BYTES)):
                    break
                self._received += data
        size = size or len(self._received)
        data, self._received = self._received[:size], self._received[size:]
        return data

    async def _await_room(self) -> None:
        """The engine drops the output that it has not passed on 2 s after the command's exit."""
        while self._unread_bytes > 2 * _READ_BYTES:
            if self._unread_bytes < _LATE_BYTES and await self._seems_to_have_exited():
                return
            if self._unread_bytes > 2 * _READ_BYTES:
                self._taken.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_EVERY_SECONDS):
                        await self._taken.wait()

    async def _seems_to_have_exited(self) -> bool:
        if clock.now() >= self._looked_at + _LOOK_EVERY_SECONDS:
            if self._process is not None:
                self._seems_over = not _is_alive(self._process)
            else:
                try:
                    # The engine may hold the answer back for those 2 s.
                    async with asyncio.timeout(2 * _LOOK_EVERY_SECONDS):
                        self._seems_over = not (await self._inspect())["Running"]
                except (Refusal, TimeoutError):
                    self._seems_over = True
            self._looked_at = clock.now()
        return self._seems_over

    async def _describe(self) -> Any:
        return await self._api.call("GET", f"{self._path}/json")

    async def _inspect(self) -> Any:
        state = await self._describe()
        if self._process is None and state["Running"] and state["Pid"]:
            process, container = processes.find(state["Pid"]), state["ContainerID"].encode()
            # The engine may count pids in another namespace.
            if container in processes.read_proc(state["Pid"], "cgroup"):
                self._process = process
        return state

    async def _exit_code(self) -> int:
        # The engine has no call that waits for an exec.
        pause = 0.01
        while True:
            try:
                state = await self._inspect()
            except Refusal as refusal:
                if refusal.code == "docker_down":
                    raise
                return _KILLED  # Its container has gone.
            if not state["Running"] and state["ExitCode"] is not None:
                return int(state["ExitCode"])
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1.0)

    async def _end_command(self) -> None:
        """The engine has no call for this either."""
        async with asyncio.timeout(_CLOSE_SECONDS):
            # The engine learns the pid only after the command has begun.
            while self._process is None:
                state = await self._inspect()
                if state["Pid"] or state["ExitCode"] is not None:
                    break
                await asyncio.sleep(0.02)
        if (process := self._process) is None:
            return
        if self._terminal:
            processes.signal_each([process], signal.SIGHUP, signal.SIGCONT)
            give_up_at = clock.now() + HANG_UP_SECONDS
            while _is_alive(process) and clock.now() < give_up_at:
                await asyncio.sleep(0.02)
        await asyncio.to_thread(_kill, process)


def _is_alive(process: processes.Process) -> bool:
    now = processes.find(process.pid)
    return now is not None and now.ticks == process.ticks and not now.dead


def _kill(process: processes.Process) -> None:
    if _is_alive(process):
        tree = processes.descendants({process.pid}, processes.living())
        processes.signal_each([process, *tree], signal.SIGKILL)

"""`nodeagentctl` forked as an agent is, since importing aiohttp is most of what a session costs."""

import contextlib
import os
import termios
from multiprocessing.connection import Connection

from tests.agents.forked import ForkedAgent, run_ctl
from tests.agents.rig import environment
from tests.agents.terminal import Terminal


@contextlib.contextmanager
def _forked(agent, words, stdio, env=None):
    arguments = ["--socket", str(agent.socket), *map(str, words)]
    with contextlib.ExitStack() as copies:
        # A Connection is how multiprocessing hands a descriptor over.
        streams = [copies.enter_context(Connection(os.dup(each))) for each in stdio]
        user = ForkedAgent(arguments, environment(**env or {}), streams, target=run_ctl)
    try:
        yield user
    finally:
        user.kill()
        user.wait()


@contextlib.contextmanager
def with_pipes(agent, *words, text=True, stdin=None):
    """It has `stdout` and `stderr`. Its input is the file `stdin`, or else never ends."""
    with contextlib.ExitStack() as stack:
        pipes = [os.pipe() for _ in range(3)]
        mode = "r" if text else "rb"
        given, out, err = (stack.enter_context(open(read, mode)) for read, _ in pipes)
        _, *theirs = (stack.enter_context(open(write, "wb")) for _, write in pipes)
        stdio = [each.fileno() for each in (stdin or given, *theirs)]
        user = stack.enter_context(_forked(agent, words, stdio))
        for each in theirs:
            each.close()
        user.stdout, user.stderr = out, err
        yield user


@contextlib.contextmanager
def in_terminal(agent, *words, env=None):
    """As `terminal.in_terminal`."""
    with contextlib.closing(Terminal()) as terminal:
        terminal.resize(30, 100)
        before = termios.tcgetattr(terminal.device)
        with _forked(agent, words, [terminal.device] * 3, env) as user:
            yield terminal, user
            user.wait(60)
        assert termios.tcgetattr(terminal.device) == before

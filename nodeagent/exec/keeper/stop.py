"""Bringing a stop signal to a task's programs, and to nothing that they need in order to save.

- A program gets the signal once. Its children are its own to stop, and get it if they outlive it.
- A wrapper is held still while its programs end, so that it neither starts the next, nor passes the
  signal to their workers, nor takes them down by dying. Then it gets the signal.
- A launcher of ranks, such as torchrun, is passed over but runs on, since the ranks need its store.
- A filter such as `tee` is left to read to the end of its input.
- Daemons that had left the command's tree come last.

Nothing here kills: the caller does that when the grace is over.
"""

import os
import select
import time

from nodeagent import clock
from nodeagent.exec.keeper import processes
from nodeagent.exec.keeper.processes import Process, signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_SHELLS = (b"sh", b"bash", b"dash", b"ash", b"zsh", b"ksh", b"mksh", b"csh", b"tcsh", b"fish")
_FORWARDERS = (b"timeout", b"make", b"gmake", b"uv", b"uvx", b"pixi")
_ENVIRONMENT_RUNNERS = (b"conda", b"mamba", b"micromamba", b"pdm", b"hatch")
"""Some are Python scripts, whose name is then the second word."""
_RANK_MARKS = (b"\0TORCHELASTIC_RUN_ID=", b"\0OMPI_COMM_WORLD_RANK=", b"\0CROSS_RANK=")
"""Of torchrun, Open MPI and DeepSpeed. Not LOCAL_RANK, which Lightning's rank 0 also gives."""
_DRAIN_SECONDS = 1.0
"""For a filter whose input has ended."""
_LOOK_EVERY_SECONDS = 0.5


class GracefulStop:
    """It reads other processes' memory, which can hang, so it needs a thread of its own."""

    def __init__(
        self,
        reaper: int,
        command: int | None,
        number: int,
        grace: float,
        is_paused: "Callable[[], bool]" = lambda: False,
    ) -> None:
        """`reaper` is the parent of the command and of every orphan, and outlives them."""
        self._reaper, self._command, self._number = reaper, command, number
        self._is_paused = is_paused
        self._halfway = clock.now() + grace / 2
        self._children: dict[int, list[Process]] = {}
        self._commands_tree: set[Process] | None = None
        self._signalled: set[Process] = set()
        self._awaited: list[Process] = []
        self._wrappers: set[Process] = set()
        self._ranks: dict[Process, list[Process]] = {}
        """By their launcher."""
        self._filters: dict[Process, float] = {}
        """When each last had a writer."""
        self._look_again = True
        self.command_is_program = False
        """Set if the command stops all else in its own way, whatever that is."""
        self.resumed = False
        """Set if another began this stop, so that the programs have had their signal."""

    def await_leftovers(self) -> None:
        """For a command that has ended. A filter that it has just forked has no input yet."""
        give_up_at = clock.now() + _DRAIN_SECONDS
        while clock.now() < give_up_at:
            if not any(it.busy for it in processes.descendants({self._reaper}, processes.living())):
                return
            time.sleep(0.02)

    def run(self) -> None:
        while self.turn():
            pass

    def turn(self) -> bool:
        """Whether any process is left. Returns within a moment."""
        if not self._look_again:
            self._await_an_end()
        self._look_again, self._awaited = False, []
        tree = processes.descendants({self._reaper}, processes.living())
        self._children = {}
        for process in tree:
            self._children.setdefault(process.parent, []).append(process)
        roots = self._children.get(self._reaper, [])
        if self._commands_tree is None:
            own = [root for root in roots if root.pid == self._command]
            self._commands_tree = {each for root in own for each in self._with_descendants(root)}
        if not self._visit_all([root for root in roots if root in self._commands_tree]):
            self._visit_all(roots)
        self._end_idle_filters(tree)
        self.resumed = self.resumed and self._look_again
        self._awaited += [each for each in tree if each in self._signalled or each in self._filters]
        return bool(tree)

    def _visit_all(self, among: list[Process]) -> bool:
        """Whether any is still to be waited for."""
        awaited = [process for process in among if self._visit(process)]
        return bool(awaited)

    def _visit(self, process: Process) -> bool:
        children = self._children.get(process.pid, [])
        if process in self._signalled:
            return not process.ignores(self._number)
        if process in self._filters or self._is_filter(process):
            self._filters.setdefault(process, clock.now())
            return False
        may_wrap = not (self.command_is_program and process.pid == self._command)
        if may_wrap and self._passed_over(process, children):
            return True
        if may_wrap and (process in self._wrappers or self._is_wrapper(process)):
            if process not in self._wrappers:
                # It may start one more child before it stands still, so look again.
                self._wrappers.add(process)
                _hold(process)
                self._look_again = True
                return True
            if self._visit_all(children) and not self._trap_is_due(process):
                return True
        self._signal(process)
        return not process.ignores(self._number)

    def _is_wrapper(self, process: Process) -> bool:
        if _name(process) in (*_SHELLS, *_FORWARDERS):
            return True
        if any(os.path.basename(word) in _ENVIRONMENT_RUNNERS for word in _words(process)[:2]):
            return True
        below = self._with_descendants(process)[1:]
        if not _is_rank(process) and any(map(_is_rank, below)):
            return True
        # Such as the parent of `torch.multiprocessing.spawn`, whose death interrupts the ranks.
        return not process.handles(self._number) and any(it.handles(self._number) for it in below)

    def _trap_is_due(self, process: Process) -> bool:
        """A program that has not ended by now may be waiting for word from the shell's trap."""
        # With a trap on EXIT, bash catches every fatal signal, and would tidy up under the program.
        traps = process.handles(self._number) and not process.handles(signal.SIGSYS)
        return traps and clock.now() >= self._halfway and _name(process) in _SHELLS

    def _passed_over(self, process: Process, children: list[Process]) -> bool:
        """Signals a launcher's ranks. It ends by itself after them, unless it starts new ones."""
        ranks = [] if _is_rank(process) else [child for child in children if _is_rank(child)]
        first = self._ranks.setdefault(process, [] if _name(process) in _SHELLS else ranks)
        if not first or not set(ranks) <= set(first):
            return False
        if not self._visit_all(ranks):
            self._wake(process)
            self._awaited.append(process)
        return True

    def _is_filter(self, process: Process) -> bool:
        # Every Python program handles SIGINT.
        number = signal.SIGTERM if self._number == signal.SIGINT else self._number
        return _descriptor(process, 0).startswith("pipe:") and not any(
            each.handles(number) for each in self._with_descendants(process)
        )

    def _end_idle_filters(self, tree: list[Process]) -> None:
        waiting = [each for each in tree if each in self._filters and each not in self._signalled]
        outputs = {_descriptor(each, number) for each in tree for number in (1, 2) if waiting}
        for process in waiting:
            if _descriptor(process, 0) in outputs:
                self._filters[process] = clock.now()
            elif clock.now() - self._filters[process] >= _DRAIN_SECONDS:
                self._signal(process)

    def _await_an_end(self) -> None:
        pidfds = {each: processes.open_pidfd(each.pid, each.ticks) for each in self._awaited}
        opened = [pidfd for pidfd in pidfds.values() if pidfd is not None]
        poll = select.poll()
        for pidfd in opened:
            poll.register(pidfd, select.POLLIN)
        seconds = _LOOK_EVERY_SECONDS if len(opened) == len(pidfds) else 0
        ready = {None, *(pidfd for pidfd, _ in poll.poll(seconds * 1000))}
        for launcher, ranks in self._ranks.items():
            # Within a tenth of a second it would end the other ranks, which may still be saving.
            if any(pidfds.get(rank, -1) in ready for rank in ranks):
                _hold(launcher)
        for pidfd in opened:
            os.close(pidfd)

    def _with_descendants(self, root: Process) -> list[Process]:
        found = [root]
        for process in found:
            found += self._children.get(process.pid, [])
        return found

    def _signal(self, process: Process) -> None:
        if process in self._wrappers:
            processes.signal_each([process], _signal_for_wrapper(process, self._number))
        elif not self.resumed:
            processes.signal_each([process], self._number)
        self._signalled.add(process)
        self._wake(process)

    def _wake(self, process: Process) -> None:
        # A paused task may have been replaced, so only a permit wakes it.
        if not self._is_paused():
            processes.signal_each([process], signal.SIGCONT)


def _hold(process: Process) -> None:
    processes.signal_each([process], signal.SIGSTOP)


def _signal_for_wrapper(process: Process, number: int) -> int:
    """A shell goes on after SIGINT if its program caught that, and after SIGTERM if interactive."""
    option = _words(process)[1]
    is_short_options = option.startswith(b"-") and not option.startswith(b"--")
    has_no_script = all(word.startswith(b"-") or not word for word in _words(process)[1:])
    is_at_a_terminal = has_no_script and _descriptor(process, 0).startswith("/dev/pts/")
    if _name(process) in _SHELLS and (is_at_a_terminal or (is_short_options and b"i" in option)):
        return signal.SIGHUP
    return signal.SIGTERM if number == signal.SIGINT else number


def _words(process: Process) -> list[bytes]:
    return (processes.read_proc(process.pid, "cmdline") + b"\0").split(b"\0")


def _name(process: Process) -> bytes:
    # A script's process is named for the script, but its first word is still the shell.
    first, second = (os.path.basename(word).lstrip(b"-") for word in _words(process)[:2])
    return second if first == b"busybox" else first


def _is_rank(process: Process) -> bool:
    variables = b"\0" + processes.read_proc(process.pid, "environ")
    return any(mark in variables for mark in _RANK_MARKS)


def _descriptor(process: Process, number: int) -> str:
    try:
        return os.readlink(f"/proc/{process.pid}/fd/{number}")
    except OSError:
        return ""

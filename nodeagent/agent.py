"""Builds the agent's parts, connects them, and takes them down again. It holds no rules."""

import asyncio
import contextlib
import signal

import structlog

from nodeagent import __version__, features
from nodeagent.api.server import serve
from nodeagent.background import Background
from nodeagent.daemon import interpreter, machine
from nodeagent.daemon.enrolment import Enrolment
from nodeagent.daemon.folder import Identity, StateFolder
from nodeagent.daemon.systemd import Supervisor
from nodeagent.daemon.worker import Worker
from nodeagent.election.lease import Mode
from nodeagent.errors import Refusal
from nodeagent.model.reports import Phase
from nodeagent.net.transport import Port
from nodeagent.settings import Settings
from nodeagent.wording import count

REPORT_ENDINGS_WITHIN = 3.0

log = structlog.get_logger()


async def run(settings: Settings) -> int:
    """Returns the exit code. Raises Refusal if the agent cannot start."""
    loop = asyncio.get_running_loop()
    ending: asyncio.Future[BaseException | None] = loop.create_future()

    def end(cause: BaseException | None = None) -> None:
        if not ending.done():
            ending.set_result(cause)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, end)
    interpreter.tune()
    supervisor, background = Supervisor(), Background(end)
    folder = StateFolder(settings.state_dir)
    identity = _own_identity(folder, settings)
    async with contextlib.AsyncExitStack() as parts:
        port = parts.enter_context(contextlib.closing(Port.open(settings.bind)))
        enabled = features.features(settings)
        worker = Worker(settings, enabled, background)
        parts.push_async_callback(worker.executor.close)
        parts.push_async_callback(background.close)
        await worker.recover()
        enrolment = Enrolment(settings, folder, port, worker, enabled, background)
        parts.push_async_callback(enrolment.close)
        if settings.metrics_bind is not None:
            from nodeagent.api.monitoring import serve_monitoring

            await parts.enter_async_context(
                serve_monitoring(settings.metrics_bind, enrolment, worker)
            )
        if identity is not None:
            await enrolment.rejoin(identity)
        if settings.token_file is not None:
            background.spawn(enrolment.follow_token_file(settings.token_file))
        routes = features.routes(enrolment, worker.executor)
        await parts.enter_async_context(serve(enrolment, routes, background))
        log.info(
            "started",
            node=settings.name,
            version=__version__,
            bind=str(port.address),
            socket=str(settings.socket),
        )
        if identity is None and settings.token_file is None:
            log.info("waiting for `nodeagentctl init` or `nodeagentctl join`")
        supervisor.tell("READY=1")
        background.spawn(interpreter.keep_trim())
        background.spawn(supervisor.keep_informed(lambda: _status_line(enrolment, worker)))

        if (failure := await ending) is not None:
            # Debian 12's structlog would take a bare exception for a mere flag.
            trace = (type(failure), failure, failure.__traceback__)
            log.critical("stopping on an internal error; jobs go on", exc_info=trace)
            return 1
        supervisor.tell("STOPPING=1")
        runtime, for_good = enrolment.runtime, await supervisor.host_is_stopping()
        if runtime is not None:
            await runtime.hand_over(Mode.RESIGNED if for_good else Mode.EXTENDED)
        if runtime is not None and for_good:
            await supervisor.outlast_jobs()
            # Unreported, the tasks that were stopped stay `unknown` until the host is back.
            await runtime.cluster.watch(
                lambda: not worker.reconciler.attempts, REPORT_ENDINGS_WITHIN
            )
        log.info("stopped with the host" if for_good else "stopped; jobs go on")
        return 0


def _own_identity(folder: StateFolder, settings: Settings) -> Identity | None:
    identity = folder.read_identity()
    if identity and not machine.is_same_machine(
        identity.fingerprint, machine.fingerprints(settings)
    ):
        raise Refusal(
            "cloned_state",
            f"{folder.path} was made on other hardware, so this disk is a clone or was moved; "
            "run `nodeagent reset` here, and join this host as a new node.",
        )
    return identity


def _status_line(enrolment: Enrolment, worker: Worker) -> str:
    if not enrolment.joined:
        return enrolment.token_file_fault or "Waiting for nodeagentctl init or join"
    cluster = enrolment.services().cluster
    tasks = sum(report.phase is not Phase.ENDED for report in worker.reconciler.attempts.values())
    head = cluster.summary.lease.node
    if cluster.leader is None:
        role = "No quorum"
    elif epoch := cluster.acting_epoch:
        role = f"Head (epoch {epoch})"
    else:
        role = f"Head is {cluster.peers.name_of(head)}" if head else "No head"
    return f"{role}; {count(len(cluster.peers.up()) + 1, 'node')} up; {count(tasks, 'task')} here"

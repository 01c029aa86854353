"""Ray clusters in the pools' harness, with loads that a test makes up."""

from dataclasses import replace

from nodeagent.errors import Reason
from nodeagent.model.reports import Progress
from nodeagent.ray.config import Part
from nodeagent.ray.demand import demand_of
from nodeagent.ray.holding import IDLE
from nodeagent.ray.load import Load, Raylet
from nodeagent.ray.plan import NodeRole, RayPlan
from nodeagent.ray.record import services_by_cluster
from nodeagent.ray.report import Reporter
from nodeagent.ray.services import command_for
from nodeagent.schedule.reasons import Explainer
from nodeagent.state.suspension import Suspend, Wake
from nodeagent.state.views import Viewer
from tests.pools.harness import Elastic
from tests.schedule.harness import ROOT


class RayClusters(Elastic):
    """A part is ready once it is placed, but for the workers on the hosts in `failing`."""

    def __init__(self):
        super().__init__()
        self.state.level = 2
        self.loads, self.failing, self._demands = {}, set(), {}

    def apply(self, layout, by=ROOT, name="lab", gives_back=False, **keys):
        file = RayPlan(
            name, **{"head": NodeRole(()), "worker": NodeRole(()), "head_cpus": 0} | keys
        )
        command = command_for(file, layout, None, by)
        outcome = self.do(replace(command, terms=replace(command.terms, gives_back=gives_back)))
        assert outcome.refusal is None
        self.obey_stops()
        return outcome

    def workers(self, name="lab"):
        """Each host's service and task."""
        services = (
            s for s in services_by_cluster(self.state)[name] if s.config.part is Part.WORKER
        )
        return {t.pinned: (s.job, t) for s in services for t in s.job.tasks if not t.retired}

    def running(self, name="lab"):
        tasks = (task for _, task in self.workers(name).values())
        return sorted(task.pinned for task in tasks if task.current and not task.current.stop)

    def rest(self, host, name="lab"):
        job, task = self.workers(name)[host]
        self.do(Suspend(job.id, task.rank, task.next_number, IDLE))
        self.obey_stops()

    def wake(self, host, name="lab"):
        job, task = self.workers(name)[host]
        self.do(Wake(job.id, task.rank))

    def reports(self, *wants, busy=(), total=None, idle_for=1e6, name="lab"):
        """Without `total`, each worker has a resource with its host's name."""

        def raylet(host):
            has = total or {"CPU": 64.0, "GPU": 8.0, host: 1.0}
            state = ({}, {}, None) if host in busy else (has, {}, idle_for)
            return Raylet(host, self.state.hosts[host].facts.ip, has, *state)

        up = (host for host in self.running(name) if host not in self.failing)
        self.loads[name] = Load(tuple(map(raylet, up)), wants)

    def machine_views(self):
        return ()

    def demands(self):
        def progress_of(attempt):
            failed = attempt.host in self.failing
            return Progress(attempt.key, Reason("", ""), 0.0, ready=not failed, failed=failed)

        viewer = Viewer(self.state, Explainer(self.scheduler, self.now).waiting, lambda _: None)
        reporter = Reporter(viewer, progress_of, self.head, self.now, self.machine_views())
        earlier, self._demands = self._demands, {}
        for name, services in services_by_cluster(self.state).items():
            report, load = reporter.report(services), self.loads.get(name, Load())
            before = earlier.get(name)
            self._demands[name] = demand_of(self.state, services, report, load, before, self.now)
        return list(self._demands.values())

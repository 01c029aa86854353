"""The scheduler's harness with pools: inventory, plan and state, as a leader runs them."""

from dataclasses import replace
from types import SimpleNamespace

from nodeagent.election.lease import Lease
from nodeagent.pools.commands import FLEET, Ran, SetPool
from nodeagent.pools.forecast import Forecast
from nodeagent.pools.inventory import Inventory
from nodeagent.pools.plan import plan
from nodeagent.pools.records import PoolSpec, Power, Run, Shape
from nodeagent.state.fit import Need
from nodeagent.state.job_commands import Place
from tests.schedule.harness import GIB, Cluster


class Elastic(Cluster):
    """Its head, `base`, has no GPUs and one CPU. Hosts come and go only when a test says so."""

    def __init__(self):
        self.voters, self.told = ["base"], []
        super().__init__()
        self.head = "base"
        self.add_host("base", gpus=0, cpus=1, memory=GIB)

    def elect(self):
        super().elect()
        raft = SimpleNamespace(log=SimpleNamespace(roster=self))
        term = SimpleNamespace(state=self.state, raft=raft)
        self.inventory = Inventory(term, self.scheduler)

    fleet = property(lambda self: FLEET.of(self.state))
    head = property(
        lambda self: self.state.lease.node,
        lambda self, node: setattr(self.state, "lease", Lease(node=node)),
    )

    def commit(self, command):
        outcome = super().commit(command)
        if isinstance(command, Place):
            self.inventory.placed(command)
        return outcome

    def add_pool(self, hosts, name="p", least=0, most=None, shape=None, **times):
        names = tuple(f"{name}{number}" for number in range(1, hosts + 1))
        shape = Shape(**{"cpus": 64, "memory": 512 * GIB, "gpus": 8, **(shape or {})})
        most = hosts if most is None else most
        return self.do(
            SetPool(PoolSpec(name, names, ("on",), ("off",), least, most, shape, **times))
        )

    def think(self, **inputs):
        self.settle()
        return plan(replace(self.inventory.inputs(self.now), **inputs))

    def step(self, seconds=0, **inputs):
        """Plans after that long, and gives the switches."""
        self.inventory.inputs(self.now)
        self.now += seconds
        switches = self.think(**inputs).switches
        for switch in switches:
            assert self.do(switch).refusal is None, switch
            self.told.append((switch.to, switch.host))
        return {switch.host: switch.to.value for switch in switches}

    def having(self, power):
        return [each.name for _, each in self.fleet.machines() if each.power is Power(power)]

    def finish(self, name, failure=None, output=()):
        machine = self.fleet.pool_of(name).machines[name]
        assert self.do(Ran(name, machine.turn, Run(failure, output))).refusal is None

    def boot(self, *names, **differently):
        for name in names or self.having("starting"):
            shape = self.fleet.pool_of(name).spec.shape
            has = {"gpus": shape.gpus, "cpus": shape.cpus, "memory": shape.memory}
            self.add_host(name, labels=shape.labels, **has | differently)

    def halt(self, *names):
        for name in names or self.having("stopping"):
            self.finish(name)
            if name in self.state.hosts:
                self.silence(name)

    def converge(self):
        """Every command works at once. No idle time passes."""
        for _ in range(50):
            if not self.step():
                return
            self.boot(), self.obey_stops(), self.halt()
        raise AssertionError("the pools never come to rest")

    def views(self):
        return Forecast(self.fleet, self.state, self.think()).views

    def pool(self):
        return self.views()[0]

    def why_waiting(self, job):
        need = Need.of(self.state.jobs[job].spec)
        reason = Forecast(self.fleet, self.state, self.think()).amend(need, self.view(job).reason)
        return reason.code, reason.message

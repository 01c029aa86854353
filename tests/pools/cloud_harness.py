"""The pools' harness with a cloud: the real plan and audit, and calls that take simulated time."""

import itertools
import random
from collections import Counter
from dataclasses import replace

from nodeagent.cloud.records import (
    CloudError,
    CloudNodeType,
    CloudSpec,
    Instance,
    InstanceShape,
    InstanceState,
)
from nodeagent.ledger.records import FIRST_GENERATION
from nodeagent.pools.audit import CloudAudit
from nodeagent.pools.cloud_commands import SetCloud, SetInstance
from nodeagent.pools.commands import Ran
from nodeagent.pools.records import Power, Run
from nodeagent.state.moves import Emptied
from tests.pools.harness import Elastic
from tests.schedule.harness import GIB

SHAPES = {
    "head": InstanceShape("m5.large", cpus=1, memory=GIB, keeps_disk=True),
    "small": InstanceShape("g5.xlarge", spot=True, cpus=4, memory=16 * GIB, gpus=1),
    "large": InstanceShape("g5.12xlarge", cpus=48, memory=192 * GIB, gpus=4, keeps_disk=True),
}
DENIED = CloudError("cloud_denied", "UnauthorizedOperation: You may not run instances.")


def cloud_spec(max_workers=100, config="{}", cluster="lab", **names):
    types = tuple(
        CloudNodeType(
            name, config, tuple(f"{name}-{n + 1}" for n in range(number)), leads=name == "head"
        )
        for name, number in ({"head": 1} | names).items()
    )
    provider = '{"region": "a-secret-region"}'
    return CloudSpec(
        cluster, "aws", provider, "{}", "ubuntu", types, max_workers, "", "public", "private-half"
    )


class FakeCloud:
    """It has no idempotency token, and `start` goes by what it lists, which may be late."""

    def __init__(self):
        self.instances, self.refusals, self.starts, self.stops = {}, {}, [], []
        self._numbers = itertools.count(1)

    def add(self, host, launch="by-hand", state=InstanceState.RUNNING):
        number = next(self._numbers)
        made = Instance(f"i-{number}", host, host.rpartition("-")[0], state, launch)
        self.instances[made.id] = made = replace(made, private_ip=f"127.0.9.{number}")
        return made

    def listing(self):
        self._refuse("list")
        return list(self.instances.values())

    def start(self, host, launch, listed=None):
        self.starts.append(host)
        self._refuse(host.rpartition("-")[0])
        known = [it for it in (self.listing() if listed is None else listed) if it.host == host]
        if on := next((each for each in known if each.is_on), None):
            return on
        if stopped := next((each for each in known if each.id in self.instances), None):
            self.instances[stopped.id] = replace(
                stopped, state=InstanceState.RUNNING, launch=launch
            )
            return self.instances[stopped.id]
        return self.add(host, launch)

    def stop(self, instance, terminate=False):
        self.stops.append(instance.id)
        self._refuse("stop")
        self.end(
            instance.id, terminate or not SHAPES.get(instance.node_type, SHAPES["small"]).keeps_disk
        )

    def end(self, instance, terminate=True):
        if terminate:
            self.instances.pop(instance, None)
        elif instance in self.instances:
            self.instances[instance] = replace(
                self.instances[instance], state=InstanceState.STOPPED
            )

    def running(self):
        return sorted(each.host for each in self.instances.values() if each.is_on)

    def _refuse(self, what):
        if what in self.refusals:
            raise self.refusals[what]


class Clouded(Elastic):
    """Its head, `base`, is no instance. Time passes only in `run`, `pace` seconds at a step."""

    def __init__(self, seed=0, idle_timeout=60.0, **spec):
        self.cloud, self.rng, self.generation = FakeCloud(), random.Random(seed), FIRST_GENERATION
        self.agents, self.install_failure, self.inputs = {}, None, {}
        """The id of the node on each instance that has joined."""
        self.pace, self.faults = 1, {}
        self.lag = self.call_time = self.list_time = lambda: 0
        self.loses_answer = lambda: False
        self._due, self._past, self._order = [], [], itertools.count()
        super().__init__()
        self.state.level = self._level = 2
        self.idle_timeout = idle_timeout
        assert self.set_cloud(**spec).refusal is None
        self.run(until=lambda: not self.having("starting") and self.having("on"))
        self.cloud.starts.clear()

    def set_cloud(self, **spec):
        return self.do(SetCloud(cloud_spec(**spec), SHAPES, self.idle_timeout))

    def elect(self):
        """What the last head has sent still takes effect, and no answer reaches anyone."""
        super().elect()
        self.audit = CloudAudit(self.state, self.generation)
        self._busy, self._joining, self._listing = Counter(), set(), False

    def machine(self, name):
        return self.fleet.pool_of(name).machines[name]

    def view_of(self, name):
        return next(view for view in self.views() if view.name == name)

    def events(self, code):
        return [each.message for each in self.state.event_log.after(0) if each.code == code]

    def workers(self):
        return [name for name in self.cloud.running() if not name.startswith("head")]

    def take_back(self, name, terminate=True):
        self.cloud.end(self.machine(name).instance, terminate)

    def run(self, seconds=600, until=None):
        """Gives the time that it took."""
        for passed in range(0, seconds, self.pace):
            if until and until():
                return passed
            self._tick()
        assert until is None, "that did not come about"
        return seconds

    def _tick(self):
        self.now += self.pace
        self._past = [*self._past[-30:], list(self.cloud.instances.values())]
        while due := [each for each in self._due if each[0] <= self.now]:
            self._due.remove(first := min(due))
            first[2]()
        for instance, node in list(self.agents.items()):
            if not (instance in self.cloud.instances and self.cloud.instances[instance].is_on):
                del self.agents[instance]
                if node in self.state.hosts:
                    self.silence(node)
        self.obey_stops()
        for node, unmoved in self.state.moves.unmoved.items():
            if node in self.agents.values() and not self.state.live_on(node):
                self.do(Emptied(node, unmoved.mark))
        made = self.think(**self.inputs)
        for command in (*made.switches, *made.cleared):
            assert self.do(command).refusal is None, command
        for switch in made.switches:
            if switch.to is Power.STARTING and not self.state.host_named(switch.host):
                self._launch(self.machine(switch.host))
        if not self._listing and self.audit.is_due(self.now):
            self._list()

    def _after(self, seconds, work):
        self._due.append((self.now + seconds, next(self._order), work))

    def _listed(self):
        lag = min(self.lag(), len(self._past) - 1)
        return self._past[-1 - lag] if lag else list(self.cloud.instances.values())

    def _call(self, name, work, answered):
        audit, busy = self.audit, self._busy
        busy[name] += 1

        def perform():
            try:
                result = work()
            except CloudError as error:
                result = error
            if self.loses_answer():
                result = CloudError("cloud_timeout", "The cloud did not answer.")
            busy[name] -= 1
            if audit is self.audit:
                answered(result)

        self._after(self.call_time(), perform)

    def _launch(self, machine):
        name, turn, launch = machine.name, machine.turn, self.audit.launch_id(machine)

        def answered(result):
            if isinstance(result, CloudError):
                self.do(Ran(name, turn, Run(result.message, code=result.code)))
            else:
                self.do(SetInstance(name, turn, result.id))

        self._call(name, lambda: self.cloud.start(name, launch, self._listed()), answered)

    def _list(self):
        audit, listed = self.audit, None if "list" in self.cloud.refusals else self._listed()
        audit.begin({*+self._busy}, self.now)
        self._listing = True

        def answered():
            if audit is self.audit:
                self._listing = False
                if listed is not None:
                    self._act(audit.judge(listed, {*+self._busy}))

        self._after(self.list_time(), answered)

    def _act(self, findings):
        self.spared = findings.spared
        for machine in findings.launch:
            self._launch(machine)
        for machine, instance in findings.join:
            if (machine.name, machine.turn) not in self._joining:
                self._joining.add((machine.name, machine.turn))
                self._after(12, lambda a=(self.audit, machine, instance): self._join(*a))
        for ending in findings.end:
            if ending.stray is None or self.do(ending.stray).refusal is None:
                self._end(ending)
        for command in findings.commands:
            self.do(command)

    def _end(self, ending):
        instance = ending.instance

        def stop():
            host = self.state.hosts.get(self.agents.get(instance.id))
            assert host is None or self.fleet.power_of(host.name) is Power.STOPPING, instance
            self.cloud.stop(instance, ending.terminate)

        def answered(error):
            if error and ending.turn is not None:
                self.do(Ran(instance.host, ending.turn, Run(error.message, code=error.code)))

        self._call(instance.host, stop, answered)

    def _join(self, audit, machine, instance):
        pool = self.fleet.pool_of(machine.name)
        if audit is not self.audit or not pool or self.machine(machine.name).turn != machine.turn:
            return
        there = self.cloud.instances.get(instance.id)
        failure = self.install_failure if there and there.is_on else "logging in: No route."
        if failure is None:
            self.join(instance)
        self.do(Ran(machine.name, machine.turn, Run(failure, (), failure and "install_failed")))

    def join(self, instance):
        shape = SHAPES[instance.node_type]
        self.agents[instance.id] = instance.id
        has = {"gpus": shape.gpus, "cpus": shape.cpus, "memory": shape.memory - GIB // 2}
        self.add_host(instance.host, id=instance.id, ip=instance.private_ip, **has | self.faults)

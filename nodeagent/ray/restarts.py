"""Which changes a running part can take, as far as the two files alone can tell."""

import re

from nodeagent.model.spec import JobSpec
from nodeagent.ray.config import NodeSetup, Part, PartConfig, config_of
from nodeagent.ray.record import PartService

_RAY_VERSION = re.compile(
    r"(?<![\w/.-])ray(?:\[[\w, -]*\])?['\"]? *([=<>~!]=? *[\w.*]+)|\bray-([0-9][\w.]*)-"
)
"""As pip and conda take it, or in the name of a wheel."""


def needs_restart(old: PartService, spec: JobSpec, config: PartConfig) -> bool:
    had = old.job.spec
    if (had.gpus, had.all_gpus) != (spec.gpus, spec.all_gpus):
        return True
    # The last release's services have their config in their spec, and take no update.
    if config_of(had.launch):
        return old.config != config
    return _fixed_at_start(old.config) != _fixed_at_start(config)


def _fixed_at_start(config: PartConfig) -> object:
    cluster, setup = config.cluster, config.node_setup
    if config.part is Part.FORWARDER:
        return ()
    if setup is None:
        return cluster.own_ports_from
    if config.part is Part.STANDBY:
        return setup
    way_in = cluster.private_dashboard if config.part is Part.HEAD else cluster.ports.gcs
    return cluster.own_ports_from, way_in, _how_ray_starts(setup)


def _how_ray_starts(setup: NodeSetup) -> object:
    role, box = setup.role, setup.role.container
    container = box and (box.image, box.name, box.options, [it.target for it in setup.mounts])
    # Without Docker, even a trial of another Ray would replace the files of the one that runs.
    versions = {found for command in role.setup for found in _RAY_VERSION.findall(command.text)}
    start = [command.text for command in role.start]
    return setup.user, container, versions, start, role.resources, role.labels

"""Slurm with munge. Every host runs slurmd, and the first also slurmctld."""

import secrets
import shlex

from bench.systems.base import PEERS, Missing, System
from bench.training.job import RANKS, SCRIPT, Job, Trainer
from tests.system.testbed import Host

TREE = PEERS.parent / "slurm"
# The plugins are those of Debian's example. Every time-out is Slurm's default.
_CONFIG = """\
ClusterName=bench
SlurmctldHost={controller}
SlurmUser=root
StateSaveLocation=/tmp/slurmctld
SlurmdSpoolDir=/tmp/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
ReturnToService=2
{settings}
NodeName={nodes} {of_nodes}
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP {of_partition}
"""
# Slurm requeues a job by itself only when a node fails.
_BATCH = f"""\
#!/bin/sh
#SBATCH --nodes={RANKS} --ntasks-per-node=1 --requeue --open-mode=append --output=slurm.log
srun --kill-on-bad-exit torchrun --nnodes={RANKS} --rdzv-backend=c10d --rdzv-id=$SLURM_JOB_ID \\
    --rdzv-endpoint=$(hostname) {shlex.join(SCRIPT)} || scontrol requeue $SLURM_JOB_ID
"""


class SlurmHosts(System):
    """Its hosts must be secluded, and know each other's names."""

    def __init__(
        self, size: int, settings: str = "", of_nodes: str = "", of_partition: str = ""
    ) -> None:
        if not (TREE / "usr/sbin/slurmdbd").exists():
            raise Missing("Slurm is not installed; run `bench/install-peers slurm`.")
        super().__init__(size)
        self._key = secrets.token_hex(64)
        self._more = {"settings": settings, "of_nodes": of_nodes, "of_partition": of_partition}

    def launch(self, host: Host) -> None:
        # Its programs look for each other at fixed paths. Only this host sees these mounts.
        for folder in ("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/share"):
            layers = f"lowerdir={TREE}{folder}:{folder}"
            host.run("mount", "-t", "overlay", "-o", layers, "overlay", folder)
        for folder in ("/etc/slurm", "/etc/munge", "/run/munge", "/tmp/slurmctld", "/tmp/slurmd"):
            host.path(folder).mkdir(exist_ok=True)
        nodes = ",".join(each.name for each in self.hosts)
        config = _CONFIG.format(controller=self.hosts[0].name, nodes=nodes, **self._more)
        host.write("/etc/slurm/slurm.conf", config)
        host.write("/etc/munge/munge.key", self._key, 0o600)
        host.spawn("/usr/sbin/munged", "--foreground", "--seed-file=/run/munge/seed")
        self.patiently(host.path("/run/munge/munge.socket.2").exists, f"munged on {host.name}")
        if host is self.hosts[0]:
            self.launch_controller(host)
        self._spawn(host, "/usr/sbin/slurmd", "-D")

    def launch_controller(self, host: Host) -> None:
        host.spawn("/usr/sbin/slurmctld", "-D")

    def settle(self) -> None:
        def idle() -> bool:
            shown = self.hosts[0].run("sinfo", "--noheader", "--format=%D %T", check=False)
            return bool(shown.stdout.strip() == f"{self.size} idle")

        self.patiently(idle, "every node to be idle")


class Slurm(SlurmHosts, Trainer):
    def __init__(self) -> None:
        super().__init__(RANKS + 1)

    def form(self) -> None:
        self.job = Job(self.hosts)
        super().form()

    def train(self) -> None:
        self.hosts[0].run(*self.job.in_folder("sbatch"), input=_BATCH)
        self.await_first_step()

    def has_given_up(self) -> bool:
        return not self.hosts[0].run("squeue", "--noheader").stdout

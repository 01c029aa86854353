"""Slurm with backfill, and with fair share from slurmdbd and MariaDB on the first host."""

import os
import re
import shlex
import stat

from bench.sharing.lab import Lab
from bench.sharing.measures import Exit, Run, Unsound
from bench.sharing.trace import GPUS_OF_HOST, HOSTS, OWNERS, Submission
from bench.systems.slurm import SlurmHosts
from tests.system.testbed import Host

# So that CPUs never run out first, and Slurm's best fit by CPUs is also one by GPUs.
_CPUS_OF_GPU = 8
# Without `limits`, Slurm does not charge a task as soon as it ends.
_SETTINGS = """\
SchedulerType=sched/backfill
SelectTypeParameters=CR_Core
GresTypes=gpu
SlurmdParameters=config_overrides
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=host1
AccountingStorageEnforce=associations,limits
AccountingStorageTRES=gres/gpu
PriorityType=priority/multifactor
PriorityWeightFairshare=100000
PriorityWeightAge=1000
"""
# Each interval is the shortest that Slurm takes.
_TUNED = """\
SchedulerParameters=bf_interval=1,bf_resolution=1,bf_continue,sched_interval=1,\
sched_min_interval=0,batch_sched_delay=0
PriorityCalcPeriod=1
"""
_DATABASE = ("--no-defaults", "--user=root", "--datadir=/tmp/mariadb")
_SLURMDBD = """\
DbdHost=localhost
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=localhost
StorageUser=root
"""


class SharingSlurm(SlurmHosts, Lab):
    def __init__(self, tuned: bool) -> None:
        super().__init__(
            HOSTS,
            _SETTINGS + (_TUNED if tuned else ""),
            f"CPUs={_CPUS_OF_GPU * GPUS_OF_HOST} Gres=gpu:{GPUS_OF_HOST}",
            f'DefCpuPerGPU={_CPUS_OF_GPU} TRESBillingWeights="CPU=0,GRES/gpu=1"',
        )
        self._priority_period = 60 if tuned else 300

    def form(self) -> None:
        self.furnish()
        for host in self.hosts:
            # Slurm wants a device file for each GPU. These are all /dev/null.
            for number in range(GPUS_OF_HOST):
                os.mknod(host.path(f"/tmp/gpu{number}"), stat.S_IFCHR | 0o666, os.makedev(1, 3))
            host.write("/etc/slurm/gres.conf", f"Name=gpu File=/tmp/gpu[0-{GPUS_OF_HOST - 1}]\n")
        super().form()

    def launch_controller(self, host: Host) -> None:
        def succeeds(*command: str) -> bool:
            return bool(host.run(*command, check=False).returncode == 0)

        host.path("/run/mysqld").mkdir()
        host.run("mariadb-install-db", *_DATABASE, "--skip-test-db", "--skip-name-resolve")
        host.spawn("/usr/sbin/mariadbd", *_DATABASE, "--skip-networking")
        self.patiently(lambda: succeeds("mariadb", "--no-defaults", "-e", "DO 1"), "MariaDB")
        host.write("/etc/slurm/slurmdbd.conf", _SLURMDBD, 0o600)
        host.spawn("/usr/sbin/slurmdbd", "-D")
        self.patiently(lambda: succeeds("sacctmgr", "list", "cluster"), "slurmdbd")
        host.run("sacctmgr", "--immediate", "add", "cluster", "bench")
        host.run("sacctmgr", "--immediate", "add", "account", "lab")
        host.run("sacctmgr", "--immediate", "add", "user", ",".join(OWNERS), "account=lab")
        super().launch_controller(host)

    def enqueue(self, job: Submission) -> None:
        command = self.command_of(job)
        flags = [f"--job-name={job.name}", f"--gres=gpu:{job.gpus}", f"--nodes={job.hosts}"]
        if job.kind == "gang":
            flags.append("--ntasks-per-node=1")
            command.insert(0, "srun")
        if job.kind == "sweep":
            flags.append(f"--array=0-{len(job.seconds) - 1}")
        script = f"--wrap=exec {shlex.join(command)}"
        self.run_as(job.owner, "sbatch", *flags, f"--time={job.limit_minutes}", script)

    def evidence(self, runs: list[Run]) -> dict[str, str]:
        # sprio shows only waiting jobs, and these want every GPU.
        whole = (f"--nodes={HOSTS}", f"--gres=gpu:{GPUS_OF_HOST}", "--time=1", "--wrap=sleep 50")
        for owner in OWNERS:
            self.run_as(owner, "sbatch", *whole)
        commands = {
            "sshare": ("--all", "--parsable2", "--format=User,RawUsage,FairShare"),
            "sprio": ("--format=%u|%Y|%F",),
            "sdiag": (),
            "scontrol": ("show", "config"),
        }
        shown = {name: self.hosts[0].run(name, *words).stdout for name, words in commands.items()}
        check_policy(shown, runs, self._priority_period)
        return shown


def check_policy(shown: dict[str, str], runs: list[Run], priority_period: float) -> None:
    """Backfill has run, GPU time was charged to its users, and that sets their priorities."""
    cycles = re.search(r"Backfilling stats.*?Total cycles: (\d+)", shown["sdiag"], re.S)
    if cycles is None or int(cycles[1]) == 0:
        raise Unsound(f"Slurm's backfill never ran:\n{shown['sdiag']}")
    charged, priorities = _column(shown["sshare"], 1), _column(shown["sprio"], 2)
    for owner in OWNERS:
        own = [(run, len(run.gpus) * (run.end - run.start)) for run in runs if run.user == owner]
        # It charges a task when that ends, and once in each period before, in whole seconds.
        least = sum(used for run, used in own if run.exit is Exit.DONE)
        most = sum(used + 15 * len(run.gpus) for run, used in own)
        if not 0.8 * least <= charged.get(owner, -1) <= most:
            raise Unsound(f"Slurm did not charge {owner} {least:.0f} GPU-s:\n{shown['sshare']}")
    played_for = max(run.end for run in runs)
    if played_for > 2 * priority_period and len(set(priorities.values())) < 2:
        raise Unsound(f"Use made no difference to Slurm's priorities:\n{shown['sprio']}")


def _column(table: str, number: int) -> dict[str, float]:
    rows = (line.strip().split("|") for line in table.splitlines())
    return {row[0]: float(row[number]) for row in rows if row[0] in OWNERS}

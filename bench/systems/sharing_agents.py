"""nodeagent with its defaults, for owners who are no admins."""

from bench.sharing.lab import GROUP, Lab
from bench.sharing.trace import GPUS, GPUS_OF_HOST, HOSTS, Submission
from bench.systems.agents import PACKAGED, Nodeagent
from tests.standins import install_nvidia_smi


class SharingAgents(Nodeagent, Lab):
    def __init__(self) -> None:
        super().__init__(HOSTS)

    def form(self) -> None:
        self.furnish()
        for host in self.hosts:
            host.nvidia_smi = install_nvidia_smi(host.bin_dir, GPUS_OF_HOST)
            host.environment |= {"NODEAGENT_GROUP": GROUP, "NODEAGENT_KERNEL_LOG": "off"}
        super().form()
        self.patiently(
            lambda: sum(len(it["gpus"]) for it in self.status()["nodes"]) == GPUS, "GPUs"
        )
        # The owners may not write Python's compiled files, which a package comes with.
        self.hosts[-1].run(*self._ctl("run", "--", "true"))

    def enqueue(self, job: Submission) -> None:
        flags = [f"--name={job.name}", f"--gpus={job.gpus}", f"--timeout={job.limit_minutes}m"]
        if job.kind == "gang":
            flags.append(f"--nodes={job.hosts}")
        if job.kind == "sweep":
            flags.append(f"--array={len(job.seconds)}")
        if job.preemptible:
            flags.append("--preemptible")
        self.run_as(job.owner, *self._ctl("run", "-d", *flags, "--", *self.command_of(job)))

    def _ctl(self, *words: str) -> list[str]:
        return [
            PACKAGED,
            "-m",
            "nodeagent.nodeagentctl",
            "--socket",
            self.cluster[-1].socket,
            *words,
        ]

"""`check` and `apply` for a cluster.yaml. It imports little until a file proves to be one."""

from nodeagent.client.connection import AgentConnection
from nodeagent.ctl.files import CheckReport, FileKind, GivenFile
from nodeagent.errors import Refusal
from nodeagent.ray.file.kind import is_cluster_text


def _check(file: GivenFile) -> CheckReport:
    from nodeagent.ray.file.describe import describe, launch_summary, summary
    from nodeagent.ray.file.mounts import dry_run
    from nodeagent.ray.file.reader import read_cluster_file

    cluster = read_cluster_file(file.path, file.text)
    packed, warnings = dry_run(cluster)
    shown = cluster.launched or cluster
    lines = describe(shown.plan)
    if cluster.launch_errors:
        lines.insert(1, "`up` refuses this file, as the warnings say. This is what `apply` does.")
    refusals = [f"{error} (`up` refuses this)" for error in cluster.launch_errors]
    launch = {"launch": launch_summary(shown.plan) or None}
    if cluster.plan.mounts:
        lines += ["", f"Upload: {packed}"]
    return CheckReport(lines, refusals + shown.warnings + warnings, summary(cluster.plan) | launch)


def _apply(client: AgentConnection, file: GivenFile, as_json: bool, yes: bool) -> None:
    from nodeagent.ray.cli.rollout import apply_to_joined

    if not file.path.is_file():
        raise Refusal("invalid_file", f"{file.path}: a cluster.yaml must be a file, not a pipe")
    apply_to_joined(client, file.path, as_json, yes)


CLUSTER_FILES = FileKind(
    lambda file: is_cluster_text(file.text),
    _check,
    _apply,
    blank_fields={"head": None, "workers": [], "image": None},
)

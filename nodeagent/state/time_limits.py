"""The cluster's default and longest `timeout`. They bind a job only as it is submitted."""

from dataclasses import replace

from nodeagent.errors import Reason, Refusal
from nodeagent.model.jobs import Job
from nodeagent.model.launch import Owner
from nodeagent.model.policy import Policy
from nodeagent.model.reports import AttemptReport
from nodeagent.model.spec import JobSpec
from nodeagent.values import format_duration

GRACE_BEYOND_LONGEST = 300.0
"""A job that ignores its signal runs on through its grace, so that counts too."""


def require_allowed(policy: Policy, owner: Owner, spec: JobSpec) -> None:
    asked, longest = spec.launch.timeout, policy.max_timeout
    if asked and longest and asked > longest and not (owner.admin or spec.service):
        raise Refusal(
            "timeout_too_long",
            f"This cluster allows a timeout of at most {format_duration(longest)}, not "
            f"{format_duration(asked)}; ask for less, and go on from a checkpoint with retries.",
        )
    if longest and not (owner.admin or spec.service):
        most = longest - (asked or default_for(policy, spec) or longest) + GRACE_BEYOND_LONGEST
        if spec.launch.stop_grace > most:
            raise Refusal(
                "timeout_too_long",
                f"This cluster allows a timeout of at most {format_duration(longest)}, which "
                f"leaves this job a stop_grace of at most {format_duration(most)}.",
            )


def default_for(policy: Policy, spec: JobSpec) -> float | None:
    if spec.service or spec.launch.timeout is not None:
        return None
    return policy.default_timeout or policy.max_timeout


def explained(job: Job, report: AttemptReport) -> AttemptReport:
    """Its host does not know that the limit is not the job's own."""
    if job.default_timeout is None or report.reason is None or report.reason.code != "timeout":
        return report
    default = f"The job named none, so it had the cluster's {format_duration(job.default_timeout)}"
    message = f"{report.reason.message} {default}; set its own with --timeout."
    return replace(report, reason=Reason("timeout", message))

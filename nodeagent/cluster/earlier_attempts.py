"""Where an attempt ran that the ledger keeps only in brief. That host still has its log."""

from nodeagent.model.jobs import Job
from nodeagent.model.launch import AttemptKey
from nodeagent.model.reports import AttemptReport, Ending, Phase


def host_and_report(job: Job, rank: int, number: int | None) -> tuple[str, AttemptReport] | None:
    """Of a gang's tasks, only the one that ended the attempt has a known host.

    The report is like a lost attempt's: it has nothing of the log, and does not call that empty.
    """
    past = job.tasks[0 if job.spec.gang else rank].past
    summary = next((each for each in past.summaries if each.number == number), None)
    if summary is None or job.erased or (len(summary.hosts) > 1 and summary.culprit != rank):
        return None
    key = AttemptKey(job.id, rank, summary.number)
    return summary.hosts[0], AttemptReport(key, Phase.ENDED, ending=Ending.LOST)

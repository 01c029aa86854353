"""`rerun`."""

import click

from nodeagent.client.connection import AgentConnection
from nodeagent.ctl.job_names import pick_job
from nodeagent.ctl.screen import json_option, say, show_json
from nodeagent.ctl.submit import submit


@click.command()
@click.argument("job")
@click.option("--failed", is_flag=True, help="Only its failed tasks, under their old indexes.")
@click.option("--cancelled", is_flag=True, help="Only its cancelled tasks. With --failed, both.")
@json_option
@click.pass_obj
def rerun(client: AgentConnection, job: str, failed: bool, cancelled: bool, as_json: bool) -> None:
    """Submit a job again, with its variables, folder, upload and options. Prints the new id."""
    target = f"jobs/{pick_job(client, job).id}/rerun"
    made = submit(client, target, {"failed": failed, "cancelled": cancelled}, None)
    show_json(made.raw) if as_json else say(made.id)

"""Options that several of Ray's commands share."""

import click

cluster_option = click.option(
    "--cluster",
    metavar="NAME",
    help="Which Ray cluster. By default the only one, or else your own.",
)
yes_option = click.option(
    "-y", "--yes", is_flag=True, help="End Ray's running work without asking, if the change must."
)

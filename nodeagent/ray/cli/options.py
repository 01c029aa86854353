"""Options that several of Ray's commands share."""

import click

cluster_option = click.option(
    "--cluster",
    metavar="NAME",
    help="Which Ray cluster. By default the only one, or else your own.",
)

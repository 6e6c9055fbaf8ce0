"""This module defines `%ray_stop` and `ray-notebook stop`."""

import click

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import clusters, lifecycle
from ray_notebook.commands.base import Front, name_option


@click.command("stop")
@name_option
@click.option("--force", is_flag=True, help="Stop it even while other notebooks or jobs use it.")
@click.pass_obj
def command(front: Front, /, name: str | None, force: bool) -> None:
    """Stop the cluster and all that it started.

    Checkpoints are kept. In a kernel this also ends the saving, and undoes the changes to Ray. A cluster that was
    attached with --address is left running.
    """
    with front.waiting("Stopping the cluster"):
        done = lifecycle.stop_cluster(clusters.find(name), force)
    front.say(done)

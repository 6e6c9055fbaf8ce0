"""This module defines `%ray_restart` and `ray-notebook restart`."""

from typing import Any

import click

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import clusters, lifecycle
from ray_notebook.commands.base import Front, start_options
from ray_notebook.commands.start import show_started


@click.command("restart")
@start_options
@click.option("--workers", is_flag=True, help="Only replace the idle workers, so that they load edited code.")
@click.option("--force", is_flag=True, help="Restart even while other notebooks or jobs have work on it.")
@click.pass_obj
def command(front: Front, /, workers: bool, force: bool, **given: Any) -> None:
    """Start the same cluster afresh, with new options, packages or code.

    Options that are not given stay as they were. Tasks and actors end; variables and saved refs stay.
    """
    if not workers:
        show_started(front, lifecycle.restart_with(given, force, front, attach=front.in_kernel), given)
        return
    if any(value is not None for name, value in given.items() if name not in ("name", "quiet")):
        raise click.UsageError("--workers leaves the cluster as it is, so it takes no other options.")
    from ray_notebook.api.tasks import refresh_workers

    front.say(refresh_workers(clusters.find(given["name"])))

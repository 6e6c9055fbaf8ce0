"""Defines `%ray_start` and `ray-notebook start`."""

from typing import Any

import click

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import lifecycle
from ray_notebook.cluster import options
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.commands.base import Front, start_options


@click.command("start")
@start_options
@click.pass_obj
def command(front: Front, /, **given: Any) -> None:
    """Start a Ray cluster outside the kernel, or attach to the running one.

    It is safe to run again. In a kernel it also saves the variables after each cell, brings them back after a
    crash, and shows the live card. Defaults for the options go under [start] in the file that
    RAY_NOTEBOOK_CONFIG names, or in ~/.config/ray-notebook/config.toml.
    """
    show_started(front, lifecycle.start_cluster(given, front, attach=front.in_kernel), given)


def show_started(front: Front, record: ClusterRecord, given: dict[str, Any]) -> None:
    """In a kernel, start following the cluster, and show its card unless the user asked for quiet."""
    if front.in_kernel:
        front.attached(record)
        if not (given["quiet"] or options.defaults().get("quiet")):
            front.show(record)

"""This module defines `%ray_status` and `ray-notebook status`."""

import contextlib
import json
import sys
import time

import click

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import clusters
from ray_notebook.cluster import environment
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.commands.base import Front, name_option
from ray_notebook.errors import RayNotebookError
from ray_notebook.views.text import render


@click.command("status")
@name_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--watch", is_flag=True, help="Keep showing it until interrupted. With --json, a line a second.")
@click.option("--env", is_flag=True, help="Print the shell commands after which `ray status` and scripts find it.")
@click.pass_obj
def command(front: Front, /, name: str | None, as_json: bool, watch: bool, env: bool) -> None:
    """Show the cluster's state, load and findings.

    On the command line the exit status is 0 when the cluster is running, and 1 otherwise.
    """
    record = clusters.find(name)
    if env:
        if as_json or watch:
            raise RayNotebookError("--env prints commands for a shell, so leave out --json and --watch.")
        if (state := clusters.snapshot_of(record, viewer=False).state) != "running":
            raise RayNotebookError(f"The cluster {record.name!r} is {state}. Start it with `ray-notebook start`.")
        print(environment.for_shell(record))
    elif front.in_kernel and not as_json:
        front.show(record)
    elif watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(record, as_json)
    else:
        snapshot = clusters.snapshot_of(record)
        print(json.dumps(snapshot.to_dict(), indent=2) if as_json else render(snapshot))
        if snapshot.state != "running" and not front.in_kernel:
            click.get_current_context().exit(1)


def _watch(record: ClusterRecord, as_json: bool) -> None:
    while True:
        snapshot = clusters.snapshot_of(record)
        if as_json:
            print(json.dumps(snapshot.to_dict()), flush=True)
        else:
            print("\x1b[H\x1b[2J" if sys.stdout.isatty() else "", render(snapshot), "\n", sep="", flush=True)
        time.sleep(1)

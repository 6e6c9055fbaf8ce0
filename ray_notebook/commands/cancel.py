"""This module defines `%ray_cancel` and `ray-notebook cancel`."""

import click

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import clusters, tasks
from ray_notebook.commands.base import Front
from ray_notebook.errors import RayNotebookError


@click.command("cancel")
@click.option("--actors", is_flag=True, help="Also end actors, placement groups and Train runs, unless detached.")
@click.option("--name", metavar="NAME", help="In a shell, the cluster. Default: `default`.")
@click.pass_obj
def command(front: Front, /, actors: bool, name: str | None) -> None:
    """Cancel the tasks that this notebook has left running or waiting, also before a crash.

    Interrupting a cell stops only its wait; this frees the CPUs. Without --actors, actors keep their state, and
    finish the call that they are in. Other notebooks and jobs are not touched.

    In a shell, this acts on the work that is kept for all crashed kernels and jobs of the cluster.
    """
    if not front.in_kernel:
        front.say(tasks.cancel_kept(clusters.find(name), actors).text() or f"No crashed kernel has {_work(actors)}.")
    elif name is not None:
        raise RayNotebookError("%ray_cancel acts on this kernel's cluster. Leave out --name.")
    else:
        print(tasks.cancel_own(actors).text() or f"This notebook has no {_work(actors)}.")


def _work(actors: bool) -> str:
    return "unfinished tasks, actors or placement groups" if actors else "unfinished tasks"

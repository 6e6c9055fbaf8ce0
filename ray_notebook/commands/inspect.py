"""This module defines `%ray_inspect` and `ray-notebook inspect`."""

import json
from pathlib import Path
from typing import Any

import click

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import clusters
from ray_notebook.api.inspect_views import VIEWS
from ray_notebook.commands.base import Front, name_option
from ray_notebook.errors import RayNotebookError


@click.command("inspect")
@click.argument("view", type=click.Choice(list(VIEWS)), default="tasks", metavar="[VIEW]")
@click.argument("what", required=False, metavar="[WHAT]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--native", is_flag=True, default=None, help="Let stack show native frames too. This needs py-spy.")
@click.option("--seconds", type=float, metavar="N", help="For how long profile samples. Default: 3.")
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write a timeline for Perfetto, or a picture if FILE ends in .html.",
)
@name_option
@click.pass_obj
def command(front: Front, /, view: str, as_json: bool, output: Path | None, name: str | None, **given: Any) -> None:
    """Look inside the work that runs on the cluster.

    \b
    tasks         how far each cell is, and what is running (the default)
    errors        what has failed, with tracebacks
    objects       what fills the object store, and what holds it
    timeline      the tasks by worker over time
    stack WHAT    where it is now
    profile WHAT  where it spends the next few seconds

    WHAT is the name, id or pid of a task or an actor, the name of a job or a notebook, or `kernel`.
    """
    chosen, options = VIEWS[view], {option: value for option, value in given.items() if value is not None}
    for option in options.keys() - chosen.options:
        takers = " or ".join(other for other in VIEWS if option in VIEWS[other].options)
        raise RayNotebookError(f"{'WHAT' if option == 'what' else f'--{option}'} goes with {takers}, not with {view}.")
    if "what" in chosen.options and "what" not in options:
        raise RayNotebookError(f"Say what to look at, as in `{view} train`. %ray_inspect tasks lists what is running.")
    if output and not chosen.html:
        raise RayNotebookError(f"--output goes with timeline, stack or profile. For {view}, use --json.")
    result = chosen.read(clusters.find(name), **options)
    written = chosen.write(result, output) if output else None
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    elif front.in_kernel and chosen.html and not written:
        from IPython.display import display

        display(chosen.bundle(result), raw=True)
    else:
        print(written or chosen.text(result))

"""Defines `%ray_state` and `ray-notebook state`."""

import functools
from pathlib import Path

import click

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import rebuilding, state
from ray_notebook.errors import RayNotebookError

_ACTIONS = (
    "list",
    "history",
    "save",
    "restore",
    "resume",
    "rebuild",
    "undo",
    "exclude",
    "include",
    "forget",
    "export",
    "import",
)
_TAKEN_BY = {
    "--all": ("list", "history", "forget"),
    "--run": ("list", "history", "restore", "forget", "export"),
    "--cell": ("restore",),
    "--snapshot": ("restore", "forget"),
    "--as": ("save",),
    "--overwrite": ("save", "restore", "resume", "rebuild", "import"),
    "--results": ("forget",),
    "--state-dir": ("list", "history", "restore", "forget", "export"),
}


@click.command("state")
@click.argument("action", type=click.Choice(_ACTIONS), default="list", metavar="[ACTION]")
@click.argument("words", nargs=-1, metavar="[NAME]...")
@click.option("--all", "every", is_flag=True, help="Every notebook, for list and forget; every cell, for history.")
@click.option("--run", metavar="RUN", help="A run's id or a notebook's path, instead of this notebook.")
@click.option("--cell", type=int, metavar="N", help="Let restore go back to what this cell left.")
@click.option("--snapshot", metavar="NAME", help="The snapshot to restore or to forget.")
@click.option("--as", "name", metavar="NAME", help="Let save keep a snapshot of this name.")
@click.option("--overwrite", is_flag=True, help="Replace variables or a snapshot that would otherwise be left alone.")
@click.option("--results", is_flag=True, help="Let forget discard the work from before a crash, not the variables.")
@click.option("--state-dir", type=click.Path(path_type=Path), help="Look in this state folder only.")
def command(
    action: str,
    words: tuple[str, ...],
    every: bool,
    run: str | None,
    cell: int | None,
    snapshot: str | None,
    name: str | None,
    overwrite: bool,
    results: bool,
    state_dir: Path | None,
) -> None:
    """Show what is saved, what is not, and why; or save, restore or forget it.

    \b
    list [RUN]         each variable, its size, whether it is saved, and any caveat (the default)
    history [NAME]     the cells that can be gone back to, what each changed, and the snapshots
    save               check every variable and save it now; with --as, keep that as a snapshot
    restore [NAME]...  bring back the last kernel's variables, or go back to a --cell or a --snapshot
    resume             continue the crashed cell from its last saved statement or loop turn
    rebuild [NAME]...  show and run the statements that made what could not be restored
    undo               go back to before the last cell that changed a variable
    exclude NAME...    stop saving these variables, and erase the copies already saved
    include NAME...    save them again, even if they look like credentials
    forget [RUN]       delete this notebook's saved variables from the disk, or one --snapshot
    forget --results   discard the task results from before a crash, and end the Train runs that it left
    export FILE        write the variables to one file, for another machine
    import FILE        load such a file; this runs code from it

    RUN is a run's id or a notebook's path. Outside a notebook, only list, history, forget and export apply.
    """
    __tracebackhide__ = True
    given = {"--all": every, "--run": run, "--overwrite": overwrite, "--results": results, "--state-dir": state_dir}
    for option, value in {**given, "--cell": cell, "--snapshot": snapshot, "--as": name}.items():
        if value is not None and value is not False and action not in _TAKEN_BY[option]:
            takers = " or ".join(", ".join(_TAKEN_BY[option]).rsplit(", ", 1))
            raise RayNotebookError(f"{option} goes with {takers}, not with {action}.")
    names = [part for word in words for part in word.split(",") if part]
    if action in ("list", "forget"):
        if len(words) + (run is not None) > 1:
            raise RayNotebookError(f"{action} takes one run or notebook. To stop saving variables, use exclude.")
        forget = functools.partial(state.forget, results=results, snapshot=snapshot)
        act = state.list_saved if action == "list" else forget
        print(act(words[0] if words else run, all=every, state_dir=state_dir))
    elif action == "history":
        if len(names) > 1 or not all(map(str.isidentifier, names)):
            raise RayNotebookError("history takes one variable's name. To choose a run or a notebook, use --run.")
        print(state.list_history(*names, run=run, all=every, state_dir=state_dir))
    elif action in ("export", "import") and len(words) != 1:
        raise RayNotebookError(f"{action} takes one file's path. Put it in quotes if it has spaces.")
    elif action == "export":
        print(state.export_file(words[0], run=run, state_dir=state_dir))
    elif action == "import":
        print(state.import_file(words[0], overwrite=overwrite))
    elif action == "restore":
        print(state.restore(*names, run=run, cell=cell, snapshot=snapshot, overwrite=overwrite, state_dir=state_dir))
    elif action == "rebuild":
        rebuilding.rebuild(*names, overwrite=overwrite)
    elif action in ("exclude", "include"):
        excluded = state.exclude(*names) if action == "exclude" else state.include(*names)
        if names and action == "exclude":
            print(f"Erased from this run and from this notebook's finished runs: {', '.join(names)}.")
            print("That includes their history, and the snapshots.")
        elif names:
            print(f"Saved from now on, even if it looks like a credential: {', '.join(names)}.")
        print(f"Excluded from saving: {', '.join(excluded)}." if excluded else "No variable is excluded.")
    elif words:
        raise RayNotebookError(f"{action} acts on all variables, and takes no names.")
    elif action == "resume":
        state.resume(overwrite=overwrite)
    else:
        print(state.save(name=name, overwrite=overwrite) if action == "save" else state.undo())

"""The functions behind `%ray_state`, which list, save, restore, undo, exclude and forget variables."""

import logging
import os
from pathlib import Path
from typing import Any

from ray_notebook import checkpoints
from ray_notebook.api import rebuilding, session
from ray_notebook.api import state_lookup as lookup
from ray_notebook.api.state_lookup import Folder
from ray_notebook.checkpoints.storage import cell_history
from ray_notebook.checkpoints.storage.store import RUNNING
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.argument_types import explains_wrong_types
from ray_notebook.host.shell import current_shell
from ray_notebook.host.suppressed import log_error
from ray_notebook.host.text import name_list
from ray_notebook.journal import offers
from ray_notebook.recovery import (
    earlier_states,
    history,
    history_listing,
    listing,
    named_snapshots,
    restoring,
    runs,
    transfer,
)
from ray_notebook.recovery.autosave import Autosave
from ray_notebook.recovery.drive import client as drive
from ray_notebook.recovery.drive import status as drive_status
from ray_notebook.recovery.drive.service import DriveCopies
from ray_notebook.recovery.faults import tell
from ray_notebook.recovery.history_listing import History
from ray_notebook.recovery.listing import Forgotten, Listing
from ray_notebook.recovery.loops.service import LoopService
from ray_notebook.recovery.progress import progress_line
from ray_notebook.recovery.report import Recovery
from ray_notebook.recovery.runs import Run
from ray_notebook.recovery.train.following import forget_all_but_runs, forget_runs

__all__ = [
    "exclude",
    "export_file",
    "forget",
    "import_file",
    "include",
    "list_history",
    "list_saved",
    "restore",
    "resume",
    "save",
    "undo",
]

_log = logging.getLogger(__name__)

_NOT_STARTED = "This kernel's variables are not being saved. Run %ray_start to save them."


@explains_wrong_types
def list_saved(run: str | None = None, *, all: bool = False, state_dir: Folder = None) -> Listing:
    """List each variable with its size, whether it is saved, and its caveat or the reason why it is not.

    `run` is a run's id or a notebook's path; the default is this kernel. With `all`, or outside IPython,
    every notebook's runs are listed instead.
    """
    drive.look_in(state_dir)
    if run is not None:
        chosen = lookup.newest_with_variables(lookup.named_runs(run, state_dir))
        return listing.of_run(chosen, history.summary_of(chosen), notices=drive_status.describe(chosen.folder))
    if all or current_shell() is None:
        return listing.of_runs(lookup.all_runs(state_dir), notices=runs.newer_release_notices(lookup.roots(state_dir)))
    notices = runs.newer_release_notices(lookup.roots(state_dir), lookup.this_notebook())
    autosave = lookup.own_autosave()
    if autosave is None:
        return listing.of_runs(lookup.related_runs(state_dir), _NOT_STARTED, notices)
    autosave.retry()
    if autosave.run is None or autosave.why_not_saving:
        off = f"This kernel's variables are not being saved, because {autosave.why_not_saving}"
        return listing.of_runs(lookup.related_runs(state_dir), off, notices)
    others = [other for other in lookup.related_runs(state_dir) if other.folder != lookup.own_folder()]
    summary = autosave.require_saving().status()
    return listing.of_run(autosave.run, summary, others, [*notices, *drive_status.describe(autosave.run.folder)])


@explains_wrong_types
def list_history(
    variable: str | None = None, *, run: str | None = None, all: bool = False, state_dir: Folder = None
) -> History:
    """List the cells that can be gone back to and what each changed, and the named snapshots.

    `variable` leaves only the cells that changed it. `run` is a run's id or a notebook's path; the default is this
    notebook, or outside IPython every notebook. With `all`, every cell is printed, and every notebook's snapshots.
    """
    lookup.check_names(() if variable is None else (variable,))
    drive.look_in(state_dir)
    autosave, roots = lookup.own_autosave(), lookup.roots(state_dir)
    if autosave and autosave.checkpointer:
        autosave.require_saving().flush()
    snapshots = lookup.snapshots(run, state_dir, every=all and run is None)
    if run is not None:
        chosen = lookup.matching_runs(run, lookup.all_runs(state_dir))
        if not (chosen or snapshots):
            chosen = lookup.named_runs(run, state_dir)  # This raises, and says why nothing was found.
    else:
        chosen = lookup.related_runs(state_dir) if current_shell() else lookup.all_runs(state_dir)
    notices = [*runs.newer_release_notices(roots), *named_snapshots.newer_release_notices(roots)]
    return history_listing.of(chosen, snapshots, variable, every_row=all, notices=notices)


@explains_wrong_types
def save(*, name: str | None = None, overwrite: bool = False) -> Listing:
    """Check every variable and save it now. This also catches what threads and widgets changed.

    Called in the middle of a cell, also inside a function, it saves the work so far. After a crash those values are
    the ones that come back, so running the whole cell again would repeat its changes. The report says so.

    With `name`, the save is also kept as a snapshot until `forget(snapshot=name)`. One that has this name already is
    replaced only with `overwrite`.
    """
    autosave, notices = _need_autosave("save"), []
    if name is not None:
        named_snapshots.check_name(name)
    replaced = [one for one in lookup.snapshots(None, None) if one.name == name] if name else []
    if replaced and not overwrite:
        raise RayNotebookError(
            f"This notebook has a snapshot named {name} already. Choose another name, or add --overwrite to replace it."
        )
    saving = autosave.require_saving()
    summary = saving.save()
    if name is not None:
        saving.make_snapshot(name)
        for one in replaced:
            one.delete()
        notices = [f"Kept as the snapshot {name}. To go back to it, run %ray_state restore --snapshot {name}"]
    _need_loops("save").save_soon()
    if copies := session.of_this_process().service(DriveCopies):
        copies.copy_now()
    drive.forget(one.folder for one in replaced)
    return listing.of_run(saving.run, summary, notices=[*notices, *drive_status.describe(saving.run.folder)])


@explains_wrong_types
def restore(
    *names: str,
    run: str | None = None,
    cell: int | None = None,
    snapshot: str | None = None,
    overwrite: bool = False,
    state_dir: Folder = None,
) -> Recovery:
    """Bring back the variables of this notebook's last kernel: all of them, or those named.

    `run` is another run's id or another notebook's path. A name that this kernel already has is left alone,
    unless `overwrite` is set.

    With `cell` or `snapshot`, go back instead: the variables become what they were then, and without `names` those
    made since are removed. `undo` takes that back. A value that it could not bring back needs `overwrite`.
    """
    shell = _need_shell("restore")
    lookup.check_names(names)
    drive.look_in(state_dir)
    if cell is not None or snapshot is not None:
        finder = lookup.earlier_state_finder(cell, snapshot, run, state_dir)

        def find(last_count: int) -> earlier_states.EarlierState:
            state = finder(last_count)
            drive.fetch_data(state.run.folder)
            return state

        return Recovery(report=_need_autosave("restore").go_back(find, names or None, overwrite))
    if isinstance(run, str) and run.endswith(f"/{RUNNING}"):
        return _reported(_need_loops("restore").restore(run.removesuffix(f"/{RUNNING}"), names, overwrite=overwrite))
    if run is None:
        source = lookup.last_kernels_run(state_dir)
    else:
        source = lookup.newest_with_variables(lookup.named_runs(run, state_dir))
    summary = history.summary_of(source)
    unknown = set(names) - {variable.name for variable in summary.variables} if summary else set()
    if unknown:
        raise RayNotebookError(
            f"Run {source.id} has no variable named {', '.join(sorted(unknown))}. "
            + (lookup.other_run_with(unknown, state_dir) or f"%ray_state list {source.id} shows what it has.")
        )
    drive.fetch_data(source.folder)
    autosave = lookup.own_autosave()
    if autosave is not None:
        report = autosave.restore(source, names or None, overwrite)
    else:
        report = restoring.restore_unsaved(source, shell.user_ns, names or None, overwrite)
    return _reported(report)


@explains_wrong_types
def resume(*, overwrite: bool = False) -> None:
    """Continue the cell that a crash cut short, from its last saved statement or loop turn.

    It refuses to set back a variable that other cells have changed since, unless `overwrite` is set.
    """
    __tracebackhide__ = True
    _need_loops("resume").resume(overwrite=overwrite)


def undo() -> Recovery:
    """Put the variables back as they were before the last cell that changed any."""
    return Recovery(report=_need_autosave("undo").require_saving().undo())


@explains_wrong_types
def export_file(path: str | os.PathLike[str], *, run: str | None = None, state_dir: Folder = None) -> transfer.Exported:
    """Write this kernel's variables, or those of `run`, to one file that `import_file` loads on another machine.

    The file holds only those environment variables that decide how values load. Its data may still hold secrets.
    """
    if run is not None:
        drive.look_in(state_dir)
        source = lookup.newest_with_variables(lookup.named_runs(run, state_dir))
        drive.fetch_data(source.folder)
        return transfer.export_run(source, path)
    if current_shell() is None:
        raise RayNotebookError("Say what to export with --run: a notebook's path or a run's id.")
    saving = _need_autosave("export").require_saving()
    saving.save()
    return transfer.export_run(saving.run, path)


@explains_wrong_types
def import_file(path: str | os.PathLike[str], *, overwrite: bool = False) -> Recovery:
    """Load the variables of a file that `export_file` wrote. This runs code from the file, so trust its source.

    A name that this kernel already has is left alone, unless `overwrite` is set.
    """
    shell, autosave = _need_shell("import"), lookup.own_autosave()

    def load(source: Run) -> checkpoints.RestoreReport:
        if autosave is None:
            return restoring.restore_unsaved(source, shell.user_ns, None, overwrite)
        return autosave.restore(source, None, overwrite)

    return _reported(transfer.import_session(path, autosave.settings.root if autosave else runs.root_of(None), load))


@explains_wrong_types
def exclude(*names: str) -> list[str]:
    """Stop saving these variables, which need not exist yet, and return every excluded name.

    The copies that are already saved are erased, in this notebook's earlier runs, history and snapshots too.
    """
    autosave = _need_autosave("exclude")
    lookup.check_names(names)
    autosave.exclude(names)
    if names:
        _look_on_drive(None)
    others = [run for run in lookup.related_runs(None) if run.folder != lookup.own_folder()] if names else []
    left = [run.id for run in others if not _erase(run, names)]
    snapshots = lookup.snapshots(None, None) if names else []
    folders = [*(run.folder for run in others), *(snapshot.folder for snapshot in snapshots)]
    rebuilding.withhold(names, folders)
    for snapshot in snapshots:
        try:
            checkpoints.erase_variables(snapshot.folder, names)
        except (OSError, RayNotebookError) as error:
            log_error(_log, "erasing variables from a snapshot", error)
            tell(f"A copy may remain in a snapshot. To delete it, run %ray_state forget --snapshot {snapshot.name}")
    drive.update_after_erasing(filter(None, [lookup.own_folder(), *folders]))
    if left:
        tell(
            f"A copy may remain in {name_list(left, 5)}, because another kernel is using that run or it cannot be "
            "rewritten. Run the same exclude in that kernel, or close it and run %ray_state forget RUN."
        )
    return sorted(autosave.excluded)


@explains_wrong_types
def include(*names: str) -> list[str]:
    """Save these variables even if they were excluded or look like credentials. Return the names still excluded."""
    autosave = _need_autosave("include")
    lookup.check_names(names)
    autosave.include(names)
    return sorted(autosave.excluded)


@explains_wrong_types
def forget(
    run: str | None = None,
    *,
    all: bool = False,
    results: bool = False,
    snapshot: str | None = None,
    state_dir: Folder = None,
) -> Forgotten:
    """Delete saved variables from the disk: this notebook's, those of `run`, or with `all` every notebook's.

    The variables in the kernel are not touched, and the runs of other live kernels are left. So is a Train run that
    a crash left. With `results`, the variables stay instead: the results of tasks that wait to be reused are deleted,
    and such a Train run is ended and forgotten, so that everything runs again. A snapshot is deleted only by giving
    its name as `snapshot`, and then nothing else is.
    """
    if run is not None and all:
        raise RayNotebookError("Name a run or a notebook, or give --all, but not both.")
    _look_on_drive(state_dir)
    if snapshot is not None:
        if results:
            raise RayNotebookError("Give --snapshot or --results, but not both.")
        return _forget_snapshot(snapshot, run, all, state_dir)
    if run is not None:
        chosen = lookup.named_runs(run, state_dir)
    elif all:
        chosen = lookup.all_runs(state_dir)
    elif current_shell() is not None:
        chosen = lookup.related_runs(state_dir)
    else:
        raise RayNotebookError("Say what to forget: a notebook's path, a run's id, or --all.")
    autosave = lookup.own_autosave()
    roots = set(lookup.roots(state_dir))
    size_before = sum(map(checkpoints.store_size, roots))
    in_use, resumes = [], False
    discarded = sum(offers.forget(one.folder, is_live=one.is_live()) for one in chosen if results or lookup.is_own(one))
    if results:
        ended = tuple(forget_runs(one.folder for one in chosen if not one.is_live()))
        freed = max(0, size_before - sum(map(checkpoints.store_size, roots)))
        return Forgotten(freed, _results=discarded, _train_runs=ended)
    with_train_runs: dict[Path, list[str]] = {}
    for one in chosen:
        if autosave is not None and one.folder == lookup.own_folder():
            autosave.forget()
            rebuilding.forget()
            resumes = autosave.why_not_saving is None
            continue
        if not one.is_live():
            with progress_line() as progress:
                checkpoints.wait_for_writer(one.folder, progress)
            if not checkpoints.in_use(one.folder) and (lines := forget_all_but_runs(one)):
                with_train_runs[one.folder] = lines
                continue
            checkpoints.forget(one.folder)
        if one.folder.exists():
            in_use.append(one.id)
    if all:
        # What is left may hold no readable record, and so was not listed.
        for folder in {folder for root in roots for folder in checkpoints.runs(root)} - with_train_runs.keys():
            checkpoints.forget(folder)
    freed = max(0, size_before - sum(map(checkpoints.store_size, roots)))
    drive.forget(one.folder for one in chosen if one.id not in in_use)
    kept = tuple(line for lines in with_train_runs.values() for line in lines)
    snapshots = tuple(one.name for one in lookup.snapshots(run, state_dir, every=all))
    return Forgotten(freed, tuple(in_use), resumes, _train_runs=kept, _snapshots_left=snapshots)


def _forget_snapshot(name: str, run: str | None, every: bool, state_dir: Folder) -> Forgotten:
    named_snapshots.check_name(name)
    found = earlier_states.snapshots_named(name, lookup.snapshots(run, state_dir, every=every))
    if not every and (run is not None or current_shell() is None):
        lookup.check_one_notebook(found)
    freed = sum(one.delete() for one in found)
    drive.forget(one.folder for one in found)
    return Forgotten(freed, _snapshot=name)


def _look_on_drive(state_dir: Folder) -> None:
    """List what is on Drive before something is deleted, so that no copy is missed."""
    if state_dir is None and (copies := session.of_this_process().service(DriveCopies)):
        copies.look_again()
    drive.look_in(state_dir)


def _reported(report: checkpoints.RestoreReport) -> Recovery:
    return Recovery(report=report, notes=("To replace those too, add --overwrite.",) if report.kept else ())


def _need_loops(verb: str) -> LoopService:
    _need_autosave(verb)
    loops = session.of_this_process().service(LoopService)
    assert loops is not None
    return loops


def _erase(run: Run, names: tuple[str, ...]) -> bool:
    """Erase these variables from another run, and return whether it now holds no copy of them."""
    try:
        if not run.is_live():
            with progress_line() as progress:
                checkpoints.wait_for_writer(run.folder, progress)
        if run.is_live() or checkpoints.in_use(run.folder):
            summary = checkpoints.read_summary(run.folder)
            is_in_newest = summary and any(one.saved and one.name in names for one in summary.variables)
            return not (is_in_newest or cell_history.holds_any(run.folder, names))
        checkpoints.erase_variables(run.folder, names)
    except (OSError, RayNotebookError) as error:
        log_error(_log, "erasing variables from an earlier run", error)
        return False
    return True


def _need_shell(verb: str) -> Any:
    shell = current_shell()
    if shell is None:
        raise RayNotebookError(f"This works on a notebook's variables. Run %ray_state {verb} in the notebook.")
    return shell


def _need_autosave(verb: str) -> Autosave:
    _need_shell(verb)
    autosave = lookup.own_autosave()
    if autosave is None:
        raise RayNotebookError(_NOT_STARTED)
    return autosave

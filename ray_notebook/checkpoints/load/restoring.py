"""Bringing a checkpoint's variables into a namespace, and reporting on each."""

import contextlib
import functools
import logging
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints import environment, random_states, running_work, set_since, settings
from ray_notebook.checkpoints.caveats import missing_refs
from ray_notebook.checkpoints.crash_markers import suspects
from ray_notebook.checkpoints.isolation.watchdog import HANG_S
from ray_notebook.checkpoints.load import trial
from ray_notebook.checkpoints.load.held_work import HeldWork
from ray_notebook.checkpoints.load.loader import Loader
from ray_notebook.checkpoints.notices import listed
from ray_notebook.checkpoints.reports import Progress, RestoreReport, Variable
from ray_notebook.checkpoints.storage import listing, manifest, store
from ray_notebook.checkpoints.storage.chunks import Chunks
from ray_notebook.checkpoints.storage.manifest import REF_PREFIX, Checkpoint
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.units import plural

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Restored:
    """What a restore has done, and what the run that takes over needs of it."""

    report: RestoreReport
    checkpoint: Checkpoint
    files: set[str]  # The chunks that were read and found whole.
    handles: dict[str, Any]


def restore(
    folder: Path,
    namespace: dict[str, Any],
    *,
    names: Collection[str] | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> RestoreReport:
    """Load the newest whole checkpoint in `folder`, or only `names` from it.

    Unless `overwrite` is set, a name that the namespace has keeps its value.
    """
    return restore_newest(folder, namespace, names, overwrite, progress, HANG_S).report


def restore_newest(
    folder: Path,
    namespace: dict[str, Any],
    names: Collection[str] | None,
    overwrite: bool,
    progress: Progress | None,
    hang_s: float,
) -> Restored:
    """Do what `restore` does, and return more of what it found."""
    checkpoint = newest(folder, progress)
    if unknown := sorted(set(names or ()) - set(checkpoint.names())):
        raise RayNotebookError(f"The checkpoint has no variable {unknown[0]!r}. %ray_state lists what it has.")
    own = set_since.protected()
    wanted = [name for name in checkpoint.names() if name not in own.deleted] if names is None else list(names)
    kept = set() if overwrite else namespace.keys() & wanted
    notes = environment.enter(checkpoint.environment, change_folder=names is None, keep_folder=own.folder)
    sys.path[:] = sorted(sys.path, key=lambda entry: entry not in own.first_on_path)
    with settings_restored(checkpoint, wanted=names is None) as told:
        restored = load(folder, checkpoint, namespace, set(wanted) - kept, progress, hang_s, retry=names is not None)
        if names is None and (left := random_states.reseed(checkpoint.environment, Chunks(folder), own.generators)):
            notes.append(f"Random states left as this kernel has set or used them: {', '.join(left)}.")
    report = restored.report
    report.kept = sorted(kept)
    report.later_cells = store.cells_after(folder, checkpoint.number)
    report.notes += notes + told + environment.version_notes(checkpoint.environment)
    if any(item.number > checkpoint.number for item in manifest.listing(folder)):
        report.notes.append("The newest checkpoint is damaged, so this is the one before it.")
    return restored


def settings_restored(checkpoint: Checkpoint, *, wanted: bool) -> contextlib.AbstractContextManager[list[str]]:
    """Return a block for loading in which the saved settings are set, if `wanted`. It yields notes for the user."""
    if not wanted:
        return contextlib.nullcontext([])
    return settings.restoring(checkpoint.environment, keep_named=set_since.protected().named_settings)


def newest(folder: Path, progress: Progress | None) -> Checkpoint:
    """Return the newest intact checkpoint, once a writer that has outlived its kernel has finished."""
    store.wait_for_writer(folder, progress)
    checkpoint = manifest.newest(folder)
    if checkpoint is None:
        what = "Every checkpoint is damaged" if manifest.listing(folder) else "There is no checkpoint"
        raise RayNotebookError(f"{what} in {folder}. Run the notebook's cells again.")
    return checkpoint


def load(
    folder: Path,
    checkpoint: Checkpoint,
    namespace: dict[str, Any],
    names: Collection[str],
    progress: Progress | None = None,
    hang_s: float = HANG_S,
    *,
    retry: bool = False,
    changed_classes: Collection[str] | None = None,
    reconnecting: bool = False,
    submit_again: bool = True,
) -> Restored:
    """Bind `names`. One that is lost keeps the value it has, and an interrupt leaves them all as they were.

    A class that the kernel has already is changed only if it is the value of one of `changed_classes`, which are by
    default all the names. With `retry`, even a value whose loading once killed the kernel is loaded.
    `reconnecting` says that the kernel has lived on, and that its connection to Ray is a new one. Without
    `submit_again`, no unfinished task is submitted, even after a crash.
    """
    variables = {name: checkpoint.variable(name) for name in sorted(names)}
    work = running_work.current()
    resubmit = work is not None and (work.resubmits_on_reconnecting if reconnecting else work.may_resubmit(folder))
    loader = Loader(folder, checkpoint, namespace, progress, resubmit=resubmit and submit_again)
    loader.changed_classes = variables.keys() if changed_classes is None else changed_classes
    for name in set() if retry else suspects(folder, "loading"):
        loader.failures[name] = "the kernel died while loading it last time; restore it by name to try again"
    # After a class's cell has been run again, its stored instances should belong to the class that is in use.
    for name, entry in checkpoint.entries.items():
        current = namespace.get(name)
        if name not in variables and issubclass(type(current), type) and entry.type == type(current).__name__:
            loader.live_classes[name] = namespace[name]
    previous = {name: namespace[name] for name in variables if name in namespace}
    try:
        saved = [name for name, variable in variables.items() if variable.saved]
        loader.load(saved, hang_s, functools.partial(trial.rule_out, folder, checkpoint, hang_s=hang_s))
    finally:
        for name in variables:
            namespace.pop(name, None)
        namespace.update(previous)
    held = HeldWork.find(folder, checkpoint, loader)
    loaded = {name: held.describe(_as_loaded(variable, checkpoint, loader)) for name, variable in variables.items()}
    report = RestoreReport(checkpoint.cell, checkpoint.saved_at)
    if work:
        work.claim(loader.handles, held.live_groups)
        work.actor_log.inherit(held.use.lent)
    if loader.task_count:
        report.notes.append(
            f"Submitted {plural(loader.task_count, 'task')} again for {listed(loader.resubmitted & variables.keys())}, "
            "whose values had not been saved. One whose result was not kept runs again, with its side effects."
        )
    for variable in listing.with_inherited_caveats(checkpoint, loaded).values():
        (report.restored if variable.saved else report.lost).append(variable)
    namespace.update({variable.name: loader.exports[variable.name][0] for variable in report.restored})
    report.read_earlier = [variable.name for variable in report.restored if checkpoint.entries[variable.name].unchecked]
    _log.debug(
        "Loaded checkpoint %d: %d variables; not loaded: %s",
        *(checkpoint.number, len(report.restored), [variable.name for variable in report.lost]),
    )
    whole = {name: checkpoint.entries[name] for name in loader.exports if name not in loader.ref_faults}
    return Restored(report, checkpoint, Checkpoint(0, checkpoint.cell, 0, whole).files(), loader.handles)


def _as_loaded(variable: Variable, checkpoint: Checkpoint, loader: Loader) -> Variable:
    """Return the description of a variable, with what loading it has shown."""
    name = variable.name
    keys = [REF_PREFIX + ref for ref in checkpoint.entries[name].refs if not variable.caveat]
    faults = [loader.failures[key] for key in keys if key in loader.failures]
    faults += loader.ref_faults.get(name, {}).values()
    failure = loader.failures.get(name) or (faults[0] if faults and variable.type == "ObjectRef" else "")
    if not variable.saved:
        return variable
    if failure:
        return Variable(name, variable.type, variable.size, False, failure)
    unread = [missing_refs(faults)] if faults else []
    return manifest.with_caveats(variable, [*unread, *loader.caveats(name)])

"""Putting a live kernel's variables back as an earlier checkpoint has them. Only those that differ are loaded."""

import types
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints import random_states
from ray_notebook.checkpoints.devices import health
from ray_notebook.checkpoints.load import restoring
from ray_notebook.checkpoints.load.restoring import Restored
from ray_notebook.checkpoints.notices import listed
from ray_notebook.checkpoints.reports import Progress, RestoreReport, Variable
from ray_notebook.checkpoints.storage import verdicts
from ray_notebook.checkpoints.storage.chunks import Chunks
from ray_notebook.checkpoints.storage.links import Links, differing, with_sharers
from ray_notebook.checkpoints.storage.manifest import Checkpoint, Entry
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.units import plural


@dataclass(frozen=True)
class Plan:
    """What going back does with each variable."""

    load: set[str]
    remove: set[str]
    kept: set[str]  # They differ, but an undo could not bring their present values back.
    same: set[str]
    separated: set[str]  # They were not named, and share objects with variables that were.


def plan(
    now: Checkpoint, then: Checkpoint, names: Collection[str] | None, unloadable: Collection[str], *, overwrite: bool
) -> Plan:
    """Return how to get from the kernel's newest checkpoint to `then`, for all variables or for `names`.

    `unloadable` names the variables whose present values a trial could not load.
    """
    sides, present, past = (now.entries, then.entries), set(now.names()), set(then.names())
    if names is None:
        unknown = {name for side in sides for name, entry in side.items() if _is_unsaved(entry)}
        affected = with_sharers(sides, differing(*sides) | unknown)
        load, remove, same, separated = affected & past, present - past, past - affected, set()
    else:
        load, remove, same = set(names), set(), set()
        separated = (with_sharers(sides, names) & present) - load
    replaced = remove | {name for name in load & present if not then.entries[name].reason}
    lost = {name for name in replaced if _would_be_lost(now.entries[name], then.entries.get(name))}
    kept = set() if overwrite else lost | (replaced & Links(now.entries).with_holders(unloadable))
    return Plan(load - kept, remove - kept, kept, same, separated)


def go_back(
    folder: Path,
    now: Checkpoint,
    described: Mapping[str, Variable],
    then: Checkpoint,
    namespace: dict[str, Any],
    names: Collection[str] | None,
    overwrite: bool,
    progress: Progress | None,
    hang_s: float,
) -> Restored:
    """Carry out the plan. `folder` is the store of `then`, and `now` holds the variables as they are.

    `described` has the caveats of those.
    """
    caveats = {name: each.caveat for name, each in described.items() if each.caveat and not each.quiet}
    unloadable = [name for name, caveat in caveats.items() if verdicts.FAILED in caveat]
    todo = plan(now, then, names, unloadable, overwrite=overwrite)
    restored = restoring.load(
        folder, then, namespace, todo.load, progress, hang_s, retry=names is not None, submit_again=False
    )
    report = restored.report
    report.removed = sorted(name for name in todo.remove & namespace.keys() if not _is_our_module(namespace[name]))
    for name in report.removed:
        del namespace[name]
    report.kept = sorted(todo.kept)
    report.read_earlier = sorted({*report.read_earlier, *(name for name in todo.same if then.entries[name].unchecked)})
    back = {variable.name for variable in report.restored}
    if todo.kept:
        report.notes.append(
            f"An undo could not bring back the present value of {listed(report.kept)}, which is not saved, does not "
            "load, or holds running work. It keeps the objects that it had. To replace or remove it all the same, add "
            "--overwrite."
        )
    if inexact := sorted(back.union(report.removed) & caveats.keys()):
        report.notes.append(
            f"An undo will not bring back {listed(inexact)} exactly. `{inexact[0]}`: {caveats[inexact[0]]}"
        )
    if todo.same:
        report.notes.append(f"{plural(len(todo.same), 'variable')} had not changed since, and did not need loading.")
    if unread := {name for name in todo.same if now.entries[name].unchecked}.difference(report.read_earlier):
        report.notes.append(
            f"A recent change to {listed(unread)} that no cell's code named, such as one by a thread, would "
            "not have been seen. To load a variable in any case, restore it by name."
        )
    if todo.separated and back:
        report.notes.append(
            f"No longer sharing objects with what was restored: {listed(todo.separated)}. "
            "To keep variables linked, such as a model and its optimizer, restore them together."
        )
    if with_actors := sorted(name for name in back | todo.same if then.entries[name].actors):
        report.notes.append(f"Actors do not go back, so those in {listed(with_actors)} are as they are now.")
    if names is None:
        if moved := random_states.changed_since(then.environment, Chunks(folder)):
            report.notes.append(
                f"The random state of {listed(moved)} went back too, so the same numbers are drawn again. "
                "An undo does not change that."
            )
        random_states.reseed(then.environment, Chunks(folder))
    return restored


def undo(
    folder: Path, now: Checkpoint, then: Checkpoint, namespace: dict[str, Any], progress: Progress | None, hang_s: float
) -> RestoreReport:
    """Take back the one change from `then` to `now`. Nothing is spared, since the change may be an unsavable value."""
    changed = differing(now.entries, then.entries).intersection((*now.names(), *then.names()))
    names = then.sharing_with(now.sharing_with(changed)).intersection(then.names())
    if any(now.entries[name].failure == health.BROKEN for name in names & now.entries.keys()):
        raise RayNotebookError(
            "What changed on the GPU since its error was not saved, so an undo would lose more than one "
            "change. Restart the kernel and run %ray_start, which brings back the values from before the error."
        )
    classes = changed | {name for name in names if not changed.isdisjoint(then.entries[name].parts_of)}
    report = restoring.load(folder, then, namespace, names, progress, hang_s, changed_classes=classes).report
    report.removed = sorted((changed - then.entries.keys()) & namespace.keys())
    for name in report.removed:
        del namespace[name]
    return report


def _is_unsaved(entry: Entry) -> bool:
    """Say whether the entry lacks the value that the variable had. A ref without a value is still known by its id."""
    return bool(entry.failure or (entry.reason and not entry.ref_table))


def _would_be_lost(present: Entry, past: Entry | None) -> bool:
    """Ray ends an actor when its last handle goes, and an undo submits no task again."""
    loses_actors = not set(past.actors if past else ()).issuperset(present.actors)
    return bool(present.failure or (present.reason and not present.quiet) or present.pending or loses_actors)


def _is_our_module(value: object) -> bool:
    """`state.undo()` must still work after going back to before `state` was imported."""
    return type(value) is types.ModuleType and str(vars(value).get("__name__")).partition(".")[0] == "ray_notebook"

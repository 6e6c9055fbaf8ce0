"""Decides which variables a resume sets back, and loads them. It serves both kernels and jobs."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ray_notebook.checkpoints import cell_names, environment, random_states, settings
from ray_notebook.checkpoints.load import restoring
from ray_notebook.checkpoints.reports import Progress
from ray_notebook.checkpoints.storage import links, store
from ray_notebook.checkpoints.storage.chunks import Chunks
from ray_notebook.checkpoints.storage.manifest import Entry
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.text import name_list
from ray_notebook.journal import offers as journal_offers
from ray_notebook.recovery.loops import iterators
from ray_notebook.recovery.loops.save_points import Place
from ray_notebook.recovery.loops.saved_cell import LOOP_STATE, SavedCell

_NAMES_SHOWN = 20


@dataclass(frozen=True)
class ResumePlan:
    """What a resume does with each variable."""

    load: frozenset[str]
    remove: frozenset[str]
    """The cell had deleted these."""
    conflicts: frozenset[str]
    """These must be loaded, and other cells have changed them since the crash."""
    kept: frozenset[str]
    """Other cells have changed these too, and the cell can go on with their new values."""
    missing: Mapping[str, str]
    """Why each variable that is needed, and has not been made again, is not saved."""
    left_out: Mapping[str, str]
    """Why each variable that the cell has made, and no longer needs, is not saved."""


@dataclass
class Resumption:
    """A cell whose variables are back, and which is ready to go on."""

    saved: SavedCell
    loaded: list[str]
    notes: list[str]
    state: iterators.LoopState

    @property
    def place(self) -> Place:
        """Where the cell goes on."""
        return Place(self.saved.position.statement, self.saved.position.turns)

    def start(self, namespace: dict[str, Any]) -> Iterator[Any] | None:
        """Return the loop's iterator, and set the random generators. Call it once, just before the cell goes on."""
        state, self.state = self.state, iterators.LoopState()
        iterator: Iterator[Any] | None = iterators.rebuild(state, namespace)
        random_states.reseed(self.saved.checkpoint.environment, Chunks(self.saved.folder))
        return iterator


def changed_by_the_cell(saved: SavedCell, before: Mapping[str, Entry]) -> set[str]:
    """Return the variables that are new in the save, or that differ from their entries `before` the cell."""
    entries = saved.checkpoint.entries
    changed = links.differing(before, entries)
    return {name for name in saved.variables() if name in changed or entries[name].ref_table != before[name].ref_table}


def plan_resume(
    saved: SavedCell,
    before: Mapping[str, Entry],
    present: Collection[str],
    later: Collection[str],
    *,
    overwrite: bool = False,
) -> ResumePlan:
    """Plan the resume in a namespace that has the `present` names. All but the `later` ones are as in `before`.

    With `overwrite`, all that the cell had changed goes back, even a result that the rest of the cell does not read.
    """
    checkpoint, needed, later = saved.checkpoint, saved.needed(), set(later)
    faults = saved.unsaved()
    skipped = {*faults, *saved.position.with_recipes}
    changed = changed_by_the_cell(saved, before)
    uses_all = cell_names.EVERYTHING in {
        *saved.position.needed,
        *(n for k in needed for n in checkpoint.entries[k].reads),
    }
    absent = (set(saved.variables()) if uses_all else needed).difference(present)
    wanted = (changed if overwrite else changed - (later - needed)) | absent | {LOOP_STATE}
    load = checkpoint.sharing_with(wanted - skipped).intersection(checkpoint.names()) - skipped
    remade = {name for name in present if name in later or (name in before and before[name].reason)}
    remade |= set(present) - before.keys()
    quiet = {name for name in faults if checkpoint.entries[name].quiet}
    return ResumePlan(
        load=frozenset(load),
        remove=frozenset((before.keys() & set(present)) - checkpoint.entries.keys() - later),
        conflicts=frozenset(load & later),
        kept=frozenset((later & (needed | changed)) - load - set(saved.position.with_recipes)),
        missing={name: reason for name, reason in saved.missing().items() if name not in remade},
        left_out={name: faults[name] for name in sorted((changed & faults.keys()) - needed - quiet)},
    )


def load(saved: SavedCell, plan: ResumePlan, namespace: dict[str, Any], progress: Progress | None = None) -> Resumption:
    """Carry out the plan. If something that the cell needs does not load, this binds nothing and raises."""
    stored = saved.checkpoint.environment
    notes = environment.enter(stored, change_folder=True)
    previous = {name: namespace[name] for name in plan.load if name in namespace}
    with settings.restoring(stored) as told:
        report = restoring.load(saved.folder, saved.checkpoint, namespace, plan.load, progress).report
    settings.note_cell(saved.position.source)
    notes += told
    state, needed = namespace.pop(LOOP_STATE, None), saved.needed()
    lost = {variable.name: variable.reason for variable in report.lost}
    if fatal := [f"{_label(name)} did not load: {reason}" for name, reason in lost.items() if name in needed]:
        for variable in report.restored:
            namespace.pop(variable.name, None)
        namespace.update(previous)
        raise RayNotebookError("; ".join(fatal[:5]))
    # The tasks of the turns before the save are done, and a later turn may make the very same random call.
    owner = next(folder.parent for folder in (saved.folder, saved.folder.parent) if folder.name == store.RUNNING)
    journal_offers.drop_before(owner, saved.checkpoint.cell.finished_at)
    for name in plan.remove:
        del namespace[name]
    loaded = sorted(({variable.name for variable in report.restored} | state.variables.keys()) - {LOOP_STATE})
    notes += [f"Changed since the crash, and used as they are now: {listed(plan.kept)}."] if plan.kept else []
    notes += [f"Not back: `{name}`, since {reason}." for name, reason in {**plan.left_out, **lost}.items()]
    # A quiet caveat matters if the cell reads that value, as it does a loss that is summed over turns.
    differing = (each for each in report.restored if each.caveat and (not each.quiet or each.name in needed))
    notes += [f"{_label(each.name)}: {each.caveat}" for each in differing]
    if history := sorted(filter(cell_names.HISTORY.fullmatch, saved.position.needed)):
        notes.append(f"The cell reads {listed(history)}, which is not saved, because IPython keeps its history there.")
    return Resumption(saved, loaded, [*notes, *saved.position.notes, *environment.version_notes(stored)], state)


def listed(names: Collection[str]) -> str:
    """Return the first few of some variables' names, for a message."""
    return name_list([f"`{name}`" for name in sorted(names)], _NAMES_SHOWN)


def _label(name: str) -> str:
    return "What the loop iterates over" if name == LOOP_STATE else f"`{name}`"

"""Saves a job's cell while it runs, and continues it from the last save when the job is resumed."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ray_notebook.checkpoints.isolation.watchdog import HANG_S
from ray_notebook.checkpoints.save.save_queue import SaveQueue
from ray_notebook.checkpoints.storage import manifest, store
from ray_notebook.checkpoints.storage.manifest import Entry
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import trust
from ray_notebook.recovery import runs
from ray_notebook.recovery.faults import tell
from ray_notebook.recovery.loops import offers, resuming, saved_cell
from ray_notebook.recovery.loops.cell_code import CellCode
from ray_notebook.recovery.loops.resuming import Resumption
from ray_notebook.recovery.loops.save_points import Place
from ray_notebook.recovery.loops.saved_cell import SavedCell
from ray_notebook.recovery.loops.saver import CellSaver, CellVariables, SaveTarget
from ray_notebook.runner import cell, records
from ray_notebook.runner.records import JobRecord
from ray_notebook.runner.results import ResultNames


def saver_for(job: JobRecord, python: str, namespace: dict[str, Any], hidden: dict[str, Any]) -> CellSaver:
    """Return the saver of this attempt's cell."""

    def open_queue(variables: CellVariables) -> SaveQueue:
        folder, root = job.folder / store.RUNNING, runs.root_of(None)  # A save must fit what the budget has left.
        queue = SaveQueue(folder, variables, root=root, budget=None, fork=True, hang_s=HANG_S)
        queue.read_everything_next()  # An earlier attempt's entries say nothing about this process.
        return queue

    code = CellCode(python, cell.keeping_last_value(python).body, is_stored=True)
    return CellSaver(code, SaveTarget(namespace, lambda: hidden, open_queue, tell))


def code_to_run(saver: CellSaver, resumption: Resumption | None, namespace: dict[str, Any]) -> ast.Module:
    """Return the whole cell or the rest of it, with save points."""
    start = Place(0) if resumption is None else resumption.place
    iterator: Iterator[Any] | None = None if resumption is None else resumption.start(namespace)
    return ast.Module(saver.statements_to_run(start, iterator, between_statements=True), [])


def where_to_resume(job: JobRecord, withheld: list[str]) -> tuple[SavedCell | None, str]:
    """Return the save from which the job can go on, if any, and the words for where it starts.

    `withheld` names the credentials that a resume is given anew.
    """
    saves = _saves(job)
    usable = next((each for each in saves if not each.obstacle and each.missing().keys() <= set(withheld)), None)
    start = "from the first line of its cell" if usable is None else usable.position.place
    if saves and usable is not saves[0]:
        start += f". It cannot go on {saves[0].position.place}, because {saves[0].why_not()}"
    return usable, start


def load_last_save(job: JobRecord, withheld: list[str], namespace: dict[str, Any]) -> Resumption | None:
    """Set the job's inputs to what they were at its last save. Return None if it has to start from its first line."""
    saved, _ = where_to_resume(job, withheld)
    if saved is None:
        return None
    try:
        resumption = resuming.load(saved, resuming.plan_resume(saved, _inputs(job), namespace.keys(), ()), namespace)
    except RayNotebookError as error:
        tell(f"The job starts from the first line of its cell after all. {error}.")
        return None
    notes = [*resumption.notes, *(section.text() for section in offers.skipped_settings(saved))]
    tell("\n".join([f"The job goes on {saved.position.place}.", *notes]))
    return resumption


def last_save(job: JobRecord) -> tuple[SavedCell, ResultNames] | None:
    """Return the job's newest save, and what its cell had done to the variables until then."""
    saves = _saves(job)
    if not saves:
        return None
    inputs, entries = _inputs(job), saves[0].checkpoint.entries
    # Code pickles differently in each process, so an input that is a function or a class only seems changed.
    changed = resuming.changed_by_the_cell(saves[0], inputs)
    names = {name for name in changed if not (name in inputs and entries[name].code)}
    left_out = {*saves[0].position.with_recipes, *(n for n in names if entries[n].quiet and entries[n].reason)}
    names -= left_out
    # Through a class, all of its instances would seem to share.
    data = replace(
        saves[0].checkpoint,
        entries={
            name: replace(
                entry, needs=[other for other in entry.needs if other in entry.parts_of or not entries[other].is_class]
            )
            for name, entry in entries.items()
        },
    )
    linked = data.sharing_with(names).intersection(inputs, saves[0].variables()) - names - left_out
    return saves[0], ResultNames(
        after=dict.fromkeys(names),
        in_place=sorted(names & inputs.keys()),
        linked=sorted(linked),
        deleted=sorted(
            name for name in inputs.keys() - entries.keys() if inputs[name].stream and not inputs[name].caveats
        ),
    )


def _saves(job: JobRecord) -> list[SavedCell]:
    trust.require(job.folder / store.RUNNING, "nothing is loaded from there")
    return saved_cell.read_all(job.folder)


def _inputs(job: JobRecord) -> dict[str, Entry]:
    checkpoint = manifest.newest(job.folder / records.INPUTS)
    return checkpoint.entries if checkpoint else {}

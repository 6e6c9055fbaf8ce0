"""A job's results are the variables that it gives back. This module finds and saves them in the job's driver."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray_notebook import checkpoints
from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.checkpoints.save.walk import WHOLE, Walker
from ray_notebook.engine import objects
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import trust
from ray_notebook.host.json_data import JsonData
from ray_notebook.host.records import read_record, write_record
from ray_notebook.host.units import plural
from ray_notebook.runner import cell, changes, records
from ray_notebook.runner.disk import sync_tree
from ray_notebook.runner.records import JobRecord
from ray_notebook.runner.sharing import Sharing

_EARLY_SAVE_S = 5


@dataclass(frozen=True)
class ResultNames(JsonData):
    """The record of what a job did to each variable. The first release wrote only `after` and `before`."""

    after: dict[str, str | None] = field(default_factory=dict)
    """The digest of each variable that the cell assigned or changed."""
    before: dict[str, str] = field(default_factory=dict)
    """The digest of each input, as the job had loaded it."""
    in_place: list[str] = field(default_factory=list)
    """Those in `after` that are still the object which the job was given."""
    linked: list[str] = field(default_factory=list)
    """The inputs that are unchanged, and that come back because they share objects with those in `after`."""
    deleted: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    """The entries of the classes that come back although no variable names them."""


class ResultCollector:
    """The object in a job's driver that saves the variables which the cell assigned or changed in place.

    It must be created before the cell runs, because it compares the variables with what they were then.
    """

    def __init__(self, job: JobRecord, namespace: dict[str, Any], hidden: dict[str, Any], python: str) -> None:
        self._job, self._namespace = job, namespace
        self._assigned = cell.assigned_in(cell.compile_cell(python))
        self._variables = Variables(namespace, lambda: hidden)
        variables = self._variables.all()
        self._ids = {name: id(value) for name, value in variables.items()}
        self._before = changes.digests(namespace, variables)
        self._sharing = Sharing(variables)
        kinds = {id(kind): kind for held in self._sharing.classes.values() for kind in held}
        kinds |= {id(value): value for value in variables.values() if issubclass(type(value), type)}
        self._classes = [(kind, changes.digest(kind, namespace)) for kind in kinds.values()]

    def note_loaded(self, names: Collection[str]) -> None:
        """Note that a resume has loaded these variables anew, which by itself is no change."""
        self._ids |= {name: id(self._namespace[name]) for name in self._ids.keys() & names}

    def save(self, *, wait_for_tasks: bool) -> None:
        """Save the changed variables. With `wait_for_tasks`, first wait for the tasks whose refs they hold."""
        variables = self._variables.all()
        names, unnamed = self._compare(variables)
        # With the classes in the results, instances become instances of those that the notebook has by then.
        classes = {name for name, value in variables.items() if issubclass(type(value), type)}
        values = {name: variables[name] for name in (*names.after, *names.linked, *classes)} | unnamed
        refs = {ref for name in names.after for ref in Walker().walk(variables[name], WHOLE).refs}
        if pending := _pending(list(refs) if wait_for_tasks else [], _EARLY_SAVE_S):
            self._write(names, values)  # In case they never finish.
            print(
                f"The cell has ended. Waiting for {plural(len(pending), 'task')} whose refs it kept.", file=sys.stderr
            )
            _pending(pending, None)
        if names.after or names.linked or names.deleted or names.classes:
            self._write(names, values)

    def _compare(self, variables: dict[str, Any]) -> tuple[ResultNames, dict[str, type]]:
        """Return what the cell did, and the classes that come back although no variable names them."""
        now, sharing = changes.digests(self._namespace, variables), Sharing(variables)
        same = {name for name, value in variables.items() if self._ids.get(name) == id(value)}
        in_place = {name for name in same if now[name] != self._before[name]}
        changed = in_place | (variables.keys() - same) | (variables.keys() & self._assigned)
        # Putting a variable in the place of an equal copy changes no value, but only what is shared.
        relinked = {name for name in same if sharing.neighbours(name) & same != self._sharing.neighbours(name) & same}
        named = set(map(id, variables.values()))
        unnamed = [(kind, then) for kind, then in self._classes if id(kind) not in named]
        altered = {id(kind) for kind, then in unnamed if changes.digest(kind, self._namespace) != then}
        relinked |= {name for name, kinds in sharing.classes.items() if not altered.isdisjoint(map(id, kinds))}
        saveable = {name for name in variables if now[name]}
        returning = sharing.linked_to((changed | relinked) & saveable, saveable)
        held = altered.union(*(map(id, sharing.classes[name]) for name in returning))
        classes = {f"__class_{place}": kind for place, (kind, _) in enumerate(unnamed) if id(kind) in held}
        names = ResultNames(
            after={name: now[name] for name in changed},
            before=self._before,
            in_place=sorted(in_place),
            linked=sorted(returning - changed),
            deleted=sorted(self._ids.keys() - self._namespace.keys()),
            classes=list(classes),
        )
        return names, classes

    def _write(self, names: ResultNames, values: dict[str, Any]) -> None:
        folder = self._job.folder / records.RESULTS
        self._namespace.update({name: values[name] for name in names.classes})
        checkpoints.save_values(folder, self._namespace, values)
        sync_tree(folder)
        write_record(folder / records.NAMES, records.FORMAT, names.to_dict(), durable=True)


def read_names(job: JobRecord, folder: Path) -> ResultNames:
    """Read the record in a job's folder of results. Raises if it is damaged, or if another user could have made it."""
    trust.require(folder, "the results are not loaded")
    data = read_record(folder / records.NAMES, records.FORMAT)
    if data is None:
        raise RayNotebookError(f"The results of the job {job.name} are damaged. Run its cell again.")
    data.setdefault("in_place", sorted(data["after"].keys() & data["before"].keys()))
    return ResultNames.from_dict(data)


def _pending(refs: list[Any], timeout_s: float | None) -> list[Any]:
    ray = objects.connected_ray() if refs else None
    if ray is None:
        return []
    try:
        return list(ray.wait(refs, num_returns=len(refs), timeout=timeout_s, fetch_local=False)[1])
    except ValueError:  # The cell has connected anew since it made some of them.
        return []

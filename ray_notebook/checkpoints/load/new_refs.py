"""Making the ObjectRefs that stand for stored ones, from their values or by making their calls again."""

import functools
import logging
from typing import Any

from ray_notebook.checkpoints.error_text import describe
from ray_notebook.checkpoints.storage import ref_values
from ray_notebook.checkpoints.storage.chunks import Chunks, Damaged
from ray_notebook.checkpoints.storage.manifest import NOT_READY
from ray_notebook.engine import actors, calls, objects
from ray_notebook.host.suppressed import log_error

NO_CRASH = NOT_READY + "a task is submitted again only after a crash of the kernel or of Ray, and only with replay on"
OTHER_PYTHON = NOT_READY + "its task's code was compiled by another version of Python"

_GROUP_GONE = NOT_READY + "the placement group of its task no longer exists"

_log = logging.getLogger(__name__)


class NewRefs:
    """Makes one new ref for each stored one that a restore meets.

    `no_tasks` says why no task may be submitted again. If it is empty, they are.
    """

    def __init__(self, chunks: Chunks, no_tasks: str) -> None:
        self.faults: dict[str, str] = {}  # By stored ref: why it could not be made, though the table had it.
        self.tasks: dict[str, list[Any]] = {}  # By the old id of each task that was submitted again: its new refs.
        self._no_tasks = no_tasks
        self._reader = ref_values.RefValueReader(chunks)
        self._refs: dict[str, Any] = {}
        self._functions: dict[tuple[bytes, int], Any] = {}
        self._counts = functools.cache(calls.reference_counts)
        self._live_groups = functools.cache(lambda group: actors.live_groups([group]))

    def get(self, table: ref_values.RefTable, ref: str) -> Any:
        """Return the new ref for `ref`, which raises when it is read if there is no way to its value."""
        if ref not in self._refs:
            is_call = isinstance(table[ref], dict) and not self._no_tasks
            for each in ref_values.inputs_first(table, [ref], self._refs) if is_call else [ref]:
                made = self._make(table[each], each)
                if isinstance(made, str):
                    self.faults |= {} if made is table[each] else {each: made}
                    made = objects.put_loss(made)
                self._refs[each] = made
        return self._refs[ref]

    def was_submitted(self, ref: str) -> bool:
        """Say whether the task of a stored ref has been submitted again."""
        return calls.task_of(ref) in self.tasks

    def _make(self, place: Any, ref: str) -> Any:
        """Return a new ref, or why there is none."""
        try:
            if isinstance(place, list):
                return objects.put_raw(objects.RawValue(*self._reader.read(place)))
            key, _, cluster = ref.partition("@")
            # An undo takes a variable back to refs that the kernel may still have.
            if cluster == objects.cluster_mark() and self._counts().get(key, {}).get("local"):
                return calls.live_refs([key], self._counts())[key]
            if isinstance(place, str):
                return place
            return self._no_tasks or self._submit(place, key)
        except Damaged as error:
            return str(error)

    def _submit(self, place: dict[str, Any], key: str) -> Any:
        if fault := next((self.faults[each] for each in place["inputs"] if each in self.faults), ""):
            return fault
        if "group" in place and not self._live_groups(place["group"]):
            return _GROUP_GONE
        task = calls.task_of(key)
        if task not in self.tasks:
            pickled, data = (bytes(self._reader.read(place[part])[1]) for part in ("function", "call"))
            inputs = {each.partition("@")[0]: self._refs[each] for each in place["inputs"]}
            try:
                call = calls.load_call(pickled, data)
                if (pickled, call.max_calls) not in self._functions:
                    self._functions[pickled, call.max_calls] = calls.load_function(pickled, call.max_calls, inputs)
                self.tasks[task] = calls.submit(self._functions[pickled, call.max_calls], call, inputs)
            except Exception as error:  # Loading runs the user's code, and may need a module that is gone.
                log_error(_log, "submitting a task again", error)
                return f"{NOT_READY}submitting its task again raised {describe(error)}"
        return self.tasks[task][calls.position_of(key)]

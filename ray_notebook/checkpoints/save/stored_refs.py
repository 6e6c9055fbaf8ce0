"""Storing the values of a variable's ObjectRefs, each once, and the calls of those that have no value yet."""

import contextlib
import logging
from collections.abc import Collection
from typing import Any

from ray_notebook.checkpoints.caveats import missing_refs
from ray_notebook.checkpoints.save.prefetch import WAITING, Prefetched
from ray_notebook.checkpoints.serializers import pickle_search
from ray_notebook.checkpoints.serializers.refusals import Unprepared
from ray_notebook.checkpoints.storage import ref_values
from ray_notebook.checkpoints.storage.chunks import Chunks, Damaged, on_disk
from ray_notebook.checkpoints.storage.manifest import NOT_READY, UNFINISHED, Checkpoint, Entry
from ray_notebook.engine import calls, objects
from ray_notebook.engine.calls import Call
from ray_notebook.host.suppressed import log_error, logged

_CREDENTIAL = "its task was given something that looks like a credential"
_UNSTORABLE = "its call could not be stored"
_LOST_INPUT = "its task needs the value of another ref, which can neither be saved nor computed again"
_SEARCHED_BYTES = 1 << 20

_log = logging.getLogger(__name__)


class StoredRefs:
    """Finds each ref's value among those that `base` has stored, or else among those that the kernel has fetched.

    With `verify`, a fetched value is stored again in any case, which mends a damaged file.
    """

    def __init__(
        self, base: Checkpoint, prefetched: Prefetched, chunks: Chunks, files: Collection[str], *, verify: bool
    ) -> None:
        self._prefetched = prefetched
        self._chunks = chunks
        self._files = files
        self._verify = verify
        self._unread = [entry for entry in base.entries.values() if entry.ref_table]
        # The smallest tables are read first, so that one ref does not make a save read a table of 100,000.
        self._unread.sort(key=Entry.size, reverse=True)
        self._known: ref_values.RefTable = {}
        self._secrets: Collection[str] | None = None
        self._functions: dict[bytes, list[Any] | None] = {}  # Where each is stored, or None if it holds a credential.

    def store(
        self,
        entry: Entry,
        refs: Collection[str],
        old: Entry | None,
        secrets: Collection[str] | None,
        *,
        is_the_value: bool,
    ) -> None:
        """Give `entry` its table of refs, and say in it which cannot come back. `is_the_value` means a bare ref.

        `old` is the variable's last entry. With None for `secrets`, calls are not searched for credentials.
        """
        self._secrets, self._functions = secrets, {}
        if old and self._prefetched.calls and any(old is unread for unread in self._unread):
            self._unread = [unread for unread in self._unread if unread is not old]
            self._read(old)
        writer = ref_values.RefTableWriter(self._chunks)
        table, queue = writer.table, list(refs)
        for ref in queue:
            if ref not in table:
                table[ref] = self._place(ref, writer, is_input=ref not in refs)
                queue += ref_values.inputs_of(table[ref])
        entry.pending = any(_is_to_come(table[ref]) for ref in refs)
        for ref in ref_values.inputs_first(table, refs):
            if lost := next(filter(None, (_fault(table[each]) for each in ref_values.inputs_of(table[ref]))), ""):
                table[ref] = lost if lost.startswith(NOT_READY) else NOT_READY + _LOST_INPUT
        stored_calls = [place for place in table.values() if isinstance(place, dict)]
        entry.submitted_at = min((place["at"] for place in stored_calls), default=0.0)
        groups = {place["group"] for place in stored_calls if "group" in place}
        entry.placement_groups = sorted(groups.union(entry.placement_groups))
        writer.finish(entry)
        faults = [table[ref] for ref in refs if _fault(table[ref])]
        if faults and is_the_value:
            entry.reason = faults[0]
        elif faults:
            entry.caveats.append(missing_refs(faults, len(refs)))
        entry.quiet &= not faults
        self._learn(table)

    def _place(self, ref: str, writer: ref_values.RefTableWriter, *, is_input: bool) -> Any:
        """Return what the table is to say of one ref, and store its value or its call if that has not been done."""
        key = ref.partition("@")[0]
        fetched, call = self._prefetched.refs.get(key), self._prefetched.calls.get(key)
        is_fetched = isinstance(fetched, objects.RawValue)
        stored = self._stored(ref, search=not is_fetched and fetched != UNFINISHED)
        if isinstance(stored, list) and not (self._verify and is_fetched):
            return stored
        if isinstance(fetched, objects.RawValue):
            if fetched.holds_refs():
                return objects.HOLDS_REFS
            data = memoryview(fetched.data).cast("B")
            if is_input and self._is_secret_input(fetched.metadata, data):
                return NOT_READY + _CREDENTIAL
            return writer.put(fetched.metadata, data)
        if isinstance(stored, dict) and not (self._verify and call) and call != calls.NO_REPLAY:
            return stored
        if call and fetched == UNFINISHED:
            return NOT_READY + call if isinstance(call, str) else self._put_call(call, writer)
        if fetched or stored:
            return fetched or stored
        raise Unprepared("the values of its ObjectRefs had not been fetched")

    def _put_call(self, call: Call, writer: ref_values.RefTableWriter) -> dict[str, Any] | str:
        try:
            data = calls.dump_call(call)
            is_secret = self._is_secret_call(call)
        except Exception as error:  # An option cannot be pickled, or a pickle cannot be searched.
            log_error(_log, "storing a call", error)
            return NOT_READY + _UNSTORABLE
        if is_secret:
            return NOT_READY + _CREDENTIAL
        if call.function not in self._functions:
            self._functions[call.function] = writer.put(b"", memoryview(call.function))
        place = {
            "function": self._functions[call.function],
            "call": writer.put(b"", memoryview(data)),
            "inputs": [f"{ref}@{self._prefetched.cluster}" for ref in call.inputs],
            "at": call.submitted_at,
        }
        group = calls.placement_group_of(call)
        return place | {"group": group.id.hex()} if group else place

    def _is_secret_call(self, call: Call) -> bool:
        secrets = self._secrets
        if secrets is None:
            return False
        if call.function not in self._functions and pickle_search.in_pickle(call.function, secrets):
            self._functions[call.function] = None
        names = call.code.co_varnames[: call.code.co_argcount] if call.code else ()
        named = [*zip((*names, *[""] * len(call.args)), call.args, strict=False), *call.kwargs.items()]
        return (
            self._functions.get(call.function, ()) is None
            or pickle_search.in_plain_data([dict(named), call.args, call.options], secrets)
            or any(
                pickle_search.in_ray_value(name, value[0], value[1], secrets)
                for name, value in named
                if type(value) is tuple and len(value) == 2
            )
        )

    def _is_secret_input(self, metadata: bytes, data: memoryview) -> bool:
        if self._secrets is None or len(data) > _SEARCHED_BYTES:
            return False
        with logged(_log, "searching the input of a task"):
            return pickle_search.in_ray_value("", metadata, data, self._secrets)
        return True

    def _stored(self, ref: str, *, search: bool) -> Any:
        while search and not isinstance(self._known.get(ref), list) and self._unread:
            self._read(self._unread.pop())
        place = self._known.get(ref)
        return place if all(each in self._files for each in on_disk(ref_values.chunks_of(place))) else None

    def _read(self, entry: Entry) -> None:
        with contextlib.suppress(Damaged):
            self._learn(ref_values.read_table(entry, self._chunks))

    def _learn(self, table: ref_values.RefTable) -> None:
        """Note the places in a table. One that is known already gives way only to a value."""
        self._known |= {key: place for key, place in table.items() if isinstance(place, list) or key not in self._known}


def _fault(place: Any) -> str:
    return place if isinstance(place, str) else ""


def _is_to_come(place: Any) -> bool:
    return isinstance(place, dict) or _fault(place).startswith((UNFINISHED, WAITING, NOT_READY))

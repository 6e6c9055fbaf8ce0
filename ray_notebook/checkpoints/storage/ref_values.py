"""The stored values of the ObjectRefs in one variable.

They are listed in a table of their own, and not in the checkpoint's file, so that a cell which leaves 100,000 refs
alone does not pay for them. The table maps each ref to `[metadata, chunks, start, size]`, or to the reason why it
has no value. Small values share a chunk. A ref whose task is unfinished maps to a dict, with the places of its
`function` and its `call`, the refs that are its `inputs`, the time `at` which it was submitted, and any placement
`group`. The inputs are in the table too.
"""

import functools
import json
from collections.abc import Container, Iterable
from typing import Any

from ray_notebook.checkpoints.storage.chunks import Chunks, on_disk
from ray_notebook.checkpoints.storage.links import needs_first
from ray_notebook.checkpoints.storage.manifest import Entry

RefTable = dict[str, Any]

_SMALL_BYTES = 64 << 10
_PACK_BYTES = 1 << 20


def read_table(entry: Entry, chunks: Chunks) -> RefTable:
    """Return the table of an entry, which is empty if it holds no refs."""
    return dict(json.loads(chunks.get_blob(entry.ref_table))) if entry.ref_table else {}


def inputs_of(place: Any) -> list[str]:
    """Return the refs that must exist before the ref of this place in a table can be made."""
    return list(place["inputs"]) if isinstance(place, dict) else []


def chunks_of(place: Any) -> list[str]:
    """Return the chunks that a place in a table uses."""
    if isinstance(place, dict):
        return [*place["function"][1], *place["call"][1]]
    return list(place[1]) if isinstance(place, list) else []


def inputs_first(table: RefTable, refs: Iterable[str], done: Container[str] = ()) -> list[str]:
    """Return these refs and all that they need, each after its inputs, without those that are `done`."""
    return needs_first([*refs][::-1], lambda ref: inputs_of(table[ref])[::-1], done)


class RefTableWriter:
    """Collects the values of one entry's refs, and writes their table."""

    def __init__(self, chunks: Chunks) -> None:
        self.table: RefTable = {}
        self._chunks = chunks
        self._pack = bytearray()
        self._pack_blob: list[str] = []  # All values in the pack share this list, which is filled when it is stored.

    def put(self, metadata: bytes, data: memoryview) -> list[Any]:
        """Store the bytes of one value, and return their place."""
        if len(data) >= _SMALL_BYTES:
            return [metadata.decode(), self._chunks.put_buffer(data), 0, len(data)]
        place = [metadata.decode(), self._pack_blob, len(self._pack), len(data)]
        self._pack += data
        if len(self._pack) >= _PACK_BYTES:
            self._store_pack()
        return place

    def finish(self, entry: Entry) -> None:
        """Store the table, and note in `entry` where it and the values are."""
        self._store_pack()
        entry.ref_chunks = sorted(on_disk({chunk for place in self.table.values() for chunk in chunks_of(place)}))
        entry.ref_table = self._chunks.put_buffer(memoryview(json.dumps(self.table).encode()))

    def _store_pack(self) -> None:
        self._pack_blob.append(self._chunks.put(bytes(self._pack)))
        self._pack, self._pack_blob = bytearray(), []


class RefValueReader:
    """Reads values by their place in a table, and reads a chunk that many of them share only once."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._pack = functools.lru_cache(maxsize=64)(chunks.get)

    def read(self, place: list[Any]) -> tuple[bytes, bytes | bytearray]:
        """Return the metadata and the data of one value."""
        metadata, blob, start, size = place
        data = self._chunks.get_blob(blob) if size >= _SMALL_BYTES else self._pack(blob[0])[start : start + size]
        return metadata.encode(), data

"""Large containers of numbers and strings, saved in slices.

Pickling one whole would build a table of all its items, and one changed item would shift every later byte.
"""

import io
import math
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from ray_notebook.checkpoints.storage.chunks import Blob, Chunks

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
MIN_ITEMS = 20_000

# Runs a function and returns its result, maybe in another process.
Isolate = Callable[[Callable[[], Any]], Any]

_SLICE_ITEMS = 8192
_SLICE_BYTES = 8 << 20
# Reading an object writes its reference count, which in a fork copies its page. Only ending the process
# gives those pages back, so each batch gets a process of its own.
_ISOLATE_FROM_ITEMS = 100_000
_BATCH_SLICES = 64
# Each process costs as much as the kernel is large, so their number must not grow with the container too.
_MOST_BATCHES = 16


def is_atom(value: object) -> bool:
    """Say whether `value` is None, a number, a string or bytes."""
    # A metaclass can make a class unhashable.
    return type(type(value)) is type and type(value) in ATOMS


def put(container: Any, chunks: Chunks, isolate: Isolate) -> Blob | None:
    """Store a list, set, dict or one-dimensional object array. Returns None if it holds anything but atoms."""
    sample = container.values() if type(container) is dict else container
    if not ATOMS.issuperset(map(type, islice(sample, 100))):
        return None
    batch_items = max(_BATCH_SLICES, len(container) // (_MOST_BATCHES * _SLICE_ITEMS)) * _SLICE_ITEMS
    step = len(container) if type(container) in (dict, set) else batch_items
    blob: Blob = []
    for start in range(0, len(container), step):
        work = partial(_put_slices, _slices(container, start, start + step), chunks)
        part = isolate(work) if len(container) >= _ISOLATE_FROM_ITEMS else work()
        if part is None:
            return None
        blob += part
    return blob


def get(kind: str, shape: list[int], blob: Blob, chunks: Chunks) -> Any:
    """Load what `put` stored."""
    parts = (pickle.loads(chunks.get(chunk)) for chunk in blob)
    if kind == "ndarray":
        import numpy

        array: Any = numpy.fromiter(chain.from_iterable(part for (part,) in parts), object, math.prod(shape))
        array.resize(shape, refcheck=False)  # In place, so that it goes on owning its memory.
        return array
    result: Any = {"list": list, "set": set, "dict": dict}[kind]()
    add = result.extend if kind == "list" else result.update
    for columns in parts:
        add(zip(*columns, strict=True) if kind == "dict" else columns[0])
    return result


def _slices(container: Any, start: int, stop: int) -> Iterator[list[list[Any]]]:
    """Yield each slice as columns: the keys and the values of a dict, or the items of anything else."""
    if type(container) in (dict, set):
        sources = [iter(container), iter(container.values())] if type(container) is dict else [iter(container)]
        while (columns := [list(islice(source, _SLICE_ITEMS)) for source in sources])[0]:
            yield columns
    else:
        for first in range(start, min(stop, len(container)), _SLICE_ITEMS):
            part = container[first : first + _SLICE_ITEMS]
            yield [part if type(part) is list else part.tolist()]


def _put_slices(slices: Iterator[list[list[Any]]], chunks: Chunks) -> Blob | None:
    blob = []
    for columns in slices:
        if not all(ATOMS.issuperset(map(type, column)) for column in columns):
            return None
        # Long documents would make one slice a large copy.
        size = 64 * sum(sum(map(sys.getsizeof, column[::64])) for column in columns)
        step = max(1, _SLICE_ITEMS // (1 + size // _SLICE_BYTES))
        for start in range(0, len(columns[0]), step):
            blob.append(chunks.put(_dumps([column[start : start + step] for column in columns])))
    return blob


def _dumps(columns: list[list[Any]]) -> bytes:
    texts = [item for column in columns for item in column if type(item) in (str, bytes)]
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    # Where no text occurs twice, the table of what has been seen would only slow the restore.
    pickler.fast = len(set(map(id, texts))) == len(texts)
    pickler.dump(columns)
    return file.getvalue()

"""Pickling values on a GPU, from what the kernel has copied. In the kernel itself, the device is read directly."""

import functools
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints.devices import (
    copier,
    cupy_memory,
    health,
    jax_memory,
    loading,
    tensorflow_memory,
    torch_memory,
)
from ray_notebook.checkpoints.devices.copier import DeviceCopies
from ray_notebook.checkpoints.devices.memory import BLOCK_BYTES, Memory
from ray_notebook.checkpoints.isolation import process_copy
from ray_notebook.checkpoints.libraries.support import Reduced
from ray_notebook.checkpoints.serializers import arrays
from ray_notebook.checkpoints.serializers.arrays import Store
from ray_notebook.checkpoints.serializers.refusals import Refused, Unprepared
from ray_notebook.checkpoints.storage.chunks import Blob, Chunks, blob_size

# Turns a function that writes a blob into what `rebuild` accepts as data.
StoreBlob = Callable[[Callable[[Chunks], Blob]], object]

_NOT_COPIED = "its GPU memory had not been copied to the host"
_READ_AT_ONCE = 16 * BLOCK_BYTES


class Unreadable(Refused):
    """GPU memory could not be read or stored, through no fault of the value."""


class _Allocation:
    """A stand-in for the memory of CuPy arrays, so that they share it again after a restore."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory


class DeviceReducer:
    """Reduces the GPU values of one save to `folder`."""

    def __init__(self, copies: DeviceCopies, folder: Path) -> None:
        self._copies = copies
        self._folder = folder
        self._stored: dict[str, str] = {}
        self._allocations: dict[Hashable, _Allocation] = {}

    def reduce(self, value: Any, store: Store, store_blob: StoreBlob) -> Reduced | None:
        """Return how to make `value` again, or None unless it is, or stands for, something on a device."""
        kind = type(value)
        if kind is arrays.Storage:
            memory = torch_memory.memory_of(value.storage)
            if memory.device.name != "cpu" or memory.key in self._copies.small or memory.key in self._copies.blocks:
                return loading.torch_storage, (self._data(memory, store, store_blob), memory.size, memory.device.name)
        elif kind is _Allocation:
            memory = value.memory
            return loading.cupy_allocation, (self._data(memory, store, store_blob), memory.size, memory.device.name)
        elif cupy_memory.is_array(value):
            memory = cupy_memory.memory_of(value)
            allocation = self._allocations.setdefault(memory.key, _Allocation(memory))
            offset = value.data.ptr - memory.handle.ptr
            return loading.cupy_array, (allocation, offset, value.shape, value.strides, value.dtype)
        elif jax_memory.is_array(value) and (held := jax_memory.memory_of(value)):
            content = (self._data(held, store, store_blob), value.shape, value.dtype, held.device.name)
            traits = (value.weak_type, getattr(value, "committed", False), len(value.sharding.device_set))
            return loading.jax_array, (sys.modules["jax"], *content, *traits)
        elif tensorflow_memory.is_value(value) and (held := tensorflow_memory.memory_of(value)):
            content = (self._data(held, store, store_blob), tuple(value.shape), value.dtype.name, held.device.name)
            options = None
            if tensorflow_memory.is_variable(value):
                name = value.name.rpartition(":")[0]
                options = {"trainable": value.trainable, "name": name, "constraint": value.constraint}
                options |= {"synchronization": value.synchronization, "aggregation": value.aggregation}
            return loading.tensorflow_value, (sys.modules["tensorflow"], *content, options)
        return None

    def note_stored(self) -> None:
        """Tell later saves which blocks this one has stored."""
        if self._stored:
            copier.write_index(self._folder, self._stored)

    def _data(self, memory: Memory, store: Store, store_blob: StoreBlob) -> object:
        if len(small := self._copies.small.get(memory.key, b"")) == memory.size:
            return store(memoryview(small))
        if memory.size < copier.SMALL_BYTES and memory.key not in self._copies.blocks:
            return store(memoryview(b"".join(bytes(block) for block in self._read_here(memory))))
        return store_blob(functools.partial(self._blob, memory))

    def _blob(self, memory: Memory, chunks: Chunks) -> Blob:
        blob = []
        for fingerprint, block in self._blocks(memory):
            if isinstance(block, str):
                chunks.tick(blob_size([block]))
            blob.append(block if isinstance(block, str) else chunks.put(block))
            if fingerprint and blob[-1] != ":":  # A pickler that only tries a value stores nothing.
                self._stored[fingerprint] = blob[-1]
        return blob

    def _blocks(self, memory: Memory) -> Iterator[tuple[str, str | memoryview]]:
        """Return the fingerprint of each block, if it has one, with its chunk or its bytes."""
        fingerprints = self._copies.blocks.get(memory.key, ())
        if memory.key not in self._copies.faults and len(fingerprints) == len(memory.block_sizes()):
            return ((fingerprint, self._block(fingerprint)) for fingerprint in fingerprints)
        return (("", block) for block in self._read_here(memory))

    def _read_here(self, memory: Memory) -> Iterator[memoryview]:
        if memory.key in self._copies.faults:
            raise Unreadable(self._copies.faults[memory.key])
        if process_copy.is_copy():
            raise Unprepared(_NOT_COPIED)
        return _read_directly(memory)

    def _block(self, fingerprint: str) -> str | memoryview:
        for known in (self._stored, self._copies.on_disk, self._index):
            chunk = known.get(fingerprint)
            if chunk and (chunk.startswith(":") or _has_size(self._folder / "chunks" / chunk, blob_size([chunk]))):
                return chunk
        if fingerprint not in self._copies.on_host:
            raise Unprepared(_NOT_COPIED)
        return self._copies.on_host[fingerprint]

    @functools.cached_property
    def _index(self) -> dict[str, str]:
        return copier.read_index(self._folder)


def _has_size(path: Path, size: int) -> bool:
    try:
        return os.stat(path).st_size == size
    except FileNotFoundError:
        return False


def _read_directly(memory: Memory) -> Iterator[memoryview]:
    """Yield the blocks of a memory. Each is valid only until the next is asked for."""
    buffer = memoryview(bytearray(min(memory.size, _READ_AT_ONCE)))
    for start in range(0, memory.size, _READ_AT_ONCE):
        part = buffer[: memory.size - start]
        try:
            health.wait_for(memory.device)
            memory.read_into(start, part)
        except Exception as error:
            raise Unreadable(health.explain(memory.device, error)) from error
        yield from (part[offset : offset + BLOCK_BYTES] for offset in range(0, len(part), BLOCK_BYTES))

"""The functions that stored pickles call. Their names and arguments are part of the stored format."""

import functools
import importlib
import itertools
import linecache
import mmap
import os
import pickle
import sys
import types
import weakref
from typing import Any

from ray_notebook.checkpoints.storage.chunks import Blob, Chunks, blob_size


class Payload:
    """Stored bytes that have not been read yet, so that they can be read straight into their final place."""

    def __init__(self, chunks: Chunks, blob: Blob) -> None:
        self.chunks = chunks
        self.blob = blob


def buffer(payload: Payload) -> memoryview:
    """Read a payload into new memory."""
    memory = fresh_memory(blob_size(payload.blob))
    payload.chunks.read_into(payload.blob, memory)
    return memory


def _read_into(data: Payload | bytes, target: memoryview) -> None:
    if isinstance(data, Payload):
        data.chunks.read_into(data.blob, target)
    else:
        target[:] = data


def fresh_memory(size: int) -> memoryview:
    """Return new memory, which goes back to the system when the last view of it is dropped."""
    # Unlike a bytearray, fresh pages are aligned and are not filled twice.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
    if size >= 4 << 20 and hasattr(mmap, "MADV_HUGEPAGE") and os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def code(file: str, text: str, *arguments: Any) -> types.CodeType:
    """Make a code object, and give tracebacks its source text."""
    if text:
        linecache.cache[file] = (len(text), None, [f"{line}\n" for line in text.split("\n")[:-1]], file)
    return types.CodeType(*arguments).replace(co_filename=file)


def function(code: types.CodeType, scope: Any, closure: tuple[types.CellType, ...] | None) -> Any:
    """Make a function whose globals are a dict, or those of a module."""
    return types.FunctionType(code, scope if isinstance(scope, dict) else vars(scope), None, None, closure)


def set_attributes(target: object, attributes: dict[str, Any]) -> None:
    """Set each attribute."""
    for name, value in attributes.items():
        setattr(target, name, value)


def fill_function(target: types.FunctionType, parts: tuple[dict[str, Any], dict[str, Any]]) -> None:
    """Set the attributes of a function, and the globals that it uses."""
    set_attributes(target, parts[0])
    target.__globals__.update(parts[1])


def instance(kind: type, *arguments: object) -> Any:
    """Make an empty object, without running a `__new__` that a cell defined or any `__init__`."""
    base: Any = next(base for base in kind.__mro__ if "__new__" in vars(base) and is_from_library(base))
    return base.__new__(kind, *arguments)


def is_from_library(kind: type) -> bool:
    """Say whether a class is a top-level name of an imported module, and so was not defined by a cell."""
    return kind.__module__ != "__main__" and getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind


def fill(target: Any, parts: tuple[Any, Any, dict[str, Any]]) -> None:
    """Set the state of an object as pickle would, and then the attributes that this state leaves out."""
    state, set_state, extra = parts
    if set_state is not None:
        set_state(target, state)
    elif state is not None and hasattr(target, "__setstate__"):
        target.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(target).update(attributes or {})
        set_attributes(target, slots)
    vars(target).update(extra)


def dict_iterator(mapping: dict[Any, Any], view: str, is_reversed: bool, done: int) -> Any:
    """Make an iterator over a dict's keys, values or items, which has already given `done` of them."""
    whole = getattr(dict, view)(mapping)
    iterator = reversed(whole) if is_reversed else iter(whole)
    next(itertools.islice(iterator, done, done), None)
    return iterator


def dict_view(mapping: dict[Any, Any], method: str) -> Any:
    """Return the keys, values or items of a dict, as a view that follows it."""
    return getattr(dict, method)(mapping)


def mapping_proxy(mapping: Any) -> Any:
    """Return a read-only view of a mapping."""
    return types.MappingProxyType(mapping)


def weak_reference(target: object) -> Any:
    """Return a weak reference to `target`, or a dead one for None."""
    return weakref.ref(set() if target is None else target)


def empty_cell() -> types.CellType:
    """Make a cell for a closure, to be filled later."""
    return types.CellType()


def cached_function(wrapped: Any, parameters: dict[str, Any]) -> Any:
    """Wrap a function in an empty `lru_cache`."""
    return functools.lru_cache(**parameters)(wrapped)


def member(module: types.ModuleType, name: str) -> Any:
    """Return an attribute of a module."""
    return getattr(module, name)


def marker(module: str, name: str, kind: type) -> Any:
    """Return a module's own marker object, such as its `MISSING`, or a new one if the module no longer has it."""
    found = getattr(importlib.import_module(module), name, None)
    return found if type(found) is kind else object.__new__(kind)


def array(data: Payload | bytes, shape: tuple[int, ...], dtype: Any, order: Any, writeable: bool) -> Any:
    """Make an array that owns its memory."""
    import numpy

    result = numpy.empty(shape, dtype, order)
    if result.nbytes:
        _read_into(data, memoryview(result.reshape(-1, order=order).view(numpy.uint8)))
    result.flags.writeable = writeable
    return result


def view(base: Any, offset: int, shape: Any, strides: Any, dtype: Any, writeable: bool, kind: type) -> Any:
    """Make an array that looks at the memory of `base`."""
    import numpy

    if dtype.hasobject:
        start = base.ravel("K")[offset // dtype.itemsize :]
        result = numpy.lib.stride_tricks.as_strided(start, shape, strides)
    else:
        result = numpy.ndarray.__new__(kind, shape, dtype, base, offset, strides)
        if kind is numpy.memmap:
            result.__array_finalize__(base)
    if not writeable:
        result.flags.writeable = False
    return result


def array_as(data: Any, kind: type) -> Any:
    """Make an instance of a subclass of ndarray that looks at the memory of a plain array."""
    return data.view(kind)


def memmap(path: str, dtype: Any, mode: Any, offset: int, shape: Any, order: Any, size: int) -> Any:
    """Map a file again."""
    import numpy

    # numpy would pad a shortened file with zeros.
    if os.path.getsize(path) < offset + size:
        raise ValueError(f"{path} has become too short for this memmap")
    return numpy.memmap(path, dtype, mode, offset, shape, order)


def fill_frame(frame: Any, parts: tuple[Any, bool]) -> None:
    """Set the state of a pandas object, with memory of its own if it had shared some."""
    state, lent = parts
    if lent:
        unshared_frame(frame, state)
    else:
        frame.__setstate__(state)


def unshared_frame(frame: Any, state: Any) -> None:
    """Set the state of a pandas object, and copy its data."""
    frame.__setstate__(state)
    frame._mgr = frame._mgr.copy(deep=True)


def polars_series(slices: list[Payload | bytes]) -> Any:
    """Join the slices of a polars Series."""
    first, *rest = (pickle.loads(buffer(part) if isinstance(part, Payload) else part) for part in slices)
    for part in rest:
        first.append(part)
    return first


def storage(data: Payload | bytes, size: int, device: str) -> Any:
    """Make a torch storage on its device."""
    import ctypes

    import torch

    result = torch.UntypedStorage(size)
    if size:
        _read_into(data, memoryview((ctypes.c_char * size).from_address(result.data_ptr())).cast("B"))
    return result if device == "cpu" else result.to(device=torch.device(device))


def storage_on_array(owner: Any, offset: int, size: int) -> Any:
    """Make a torch storage that lies in the memory of an array."""
    import numpy
    import torch

    memory = numpy.asarray(owner).ravel("K").view(numpy.uint8)
    return torch.from_numpy(memory[offset : offset + size]).untyped_storage()


def tensor(data: Any, dtype: Any, offset: int, shape: Any, strides: Any, parameter: bool, learns: bool) -> Any:
    """Make a tensor or a parameter on a storage."""
    import torch

    result = torch.empty(0, dtype=dtype, device=data.device).set_(data, offset, shape, strides)
    return torch.nn.Parameter(result, learns) if parameter else result.requires_grad_(learns)


def array_on_tensor(data: Any) -> Any:
    """Make an array of bytes that lies in a torch storage."""
    import torch

    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(data).numpy()


def remote(definition: Any, options: dict[str, Any]) -> Any:
    """Make a remote function or an actor class."""
    import ray

    return ray.remote(**options)(definition) if options else ray.remote(definition)

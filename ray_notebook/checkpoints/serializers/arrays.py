"""Reducing numpy arrays, data frames and torch tensors without copies, and with what they share intact."""

import ctypes
import mmap
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from ray_notebook.checkpoints import rebuild
from ray_notebook.checkpoints.libraries.support import Reduced, StoredCall
from ray_notebook.checkpoints.serializers.refusals import PICKLE_HOOKS, Refused

# Turns memory into what `rebuild` accepts as data.
Store = Callable[[memoryview], object]

_POLARS_ROWS = 1 << 19


class Storage:
    """A stand-in for one torch storage, so that all tensors on it share it again after a restore."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage

    def reduce(self, store: Store, owners: Callable[[], list[Any]]) -> Reduced:
        """Return how to make a CPU storage again. `owners` gives the arrays whose memory it may be using."""
        size = self.storage.nbytes()
        # Only the address leads from `torch.from_numpy(a)` back to `a`. Memory that is borrowed cannot be resized.
        for owner in owners() if size and not self.storage.resizable() else ():
            offset = self.storage.data_ptr() - address_of(owner)
            if 0 <= offset <= owner.nbytes - size:
                return rebuild.storage_on_array, (owner, offset, size)
        data = (ctypes.c_char * size).from_address(self.storage.data_ptr()) if size else b""
        return rebuild.storage, (store(memoryview(data).cast("B")), size, "cpu")


def buffer_address(view: memoryview) -> int:
    """Return where a buffer lies, or 0 if numpy is not there to tell."""
    numpy = sys.modules.get("numpy")
    return address_of(numpy.frombuffer(view, numpy.uint8)) if numpy and len(view) else 0


def address_of(array: Any) -> int:
    """Return where the data of an array lies."""
    return int(sys.modules["numpy"].ndarray.__array_interface__.__get__(array)["data"][0])


def owner_of(array: Any) -> Any:
    """Return the outermost array whose memory `array` looks at, which may be `array` itself."""
    ndarray = sys.modules["numpy"].ndarray
    owner, link = array, array.base
    # as_strided() puts an object of its own between the two arrays.
    while isinstance(link, ndarray) or type(link).__name__ == "DummyArray":
        if isinstance(link, ndarray):
            owner = link
        link = link.base
    return owner


def is_file_backed(array: Any) -> bool:
    """Say whether `array` is a whole memmap whose changes go to a file that can be opened again."""
    return (
        isinstance(array, sys.modules["numpy"].memmap)
        and isinstance(array.base, mmap.mmap)
        and array.mode != "c"
        and array.filename is not None
        and os.path.exists(array.filename)
    )


def reduce_array(array: Any, store: Store, storages: dict[int, Storage]) -> Reduced | None:
    """Reduce an array or a view without a copy of its data. Returns None to leave it to numpy."""
    numpy = sys.modules["numpy"]
    dtype, writeable = array.dtype, array.flags.writeable
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    if is_file_backed(array):
        mode = "r" if array.mode == "r" else "r+"
        path = os.fspath(array.filename)
        return rebuild.memmap, (path, dtype, mode, array.offset, array.shape, order, array.nbytes)
    owner = owner_of(array)
    layout = (array.shape, array.strides, dtype, writeable)
    torch = sys.modules.get("torch")
    if torch and isinstance(owner.base, torch.Tensor) and array.size:
        storage = storage_of(owner.base, storages)
        offset = address_of(array) - storage.storage.data_ptr()
        return rebuild.view, (StoredCall(rebuild.array_on_tensor, storage), offset, *layout, numpy.ndarray)
    if owner is not array and array.size and _can_view(array, owner):
        kind = type(array) if is_file_backed(owner) else numpy.ndarray
        return rebuild.view, (owner, address_of(array) - address_of(owner), *layout, kind)
    if dtype.hasobject or not dtype.itemsize or dtype.kind not in "biufcmMSUV":
        return None
    flat = numpy.asarray(array).ravel(order)
    data = store(memoryview(flat.view(numpy.uint8))) if array.size else b""
    return rebuild.array, (data, array.shape, dtype, order, writeable)


def plain_view(array: Any) -> object:
    """Return what loads as a plain array on the same memory as `array`, whose class is a subclass of ndarray."""
    ndarray = sys.modules["numpy"].ndarray
    plain, owner = ndarray.view(array, ndarray), owner_of(array)
    if owner is array or not (is_plain_subclass(type(owner)) and owner.flags.forc) or owner.dtype.hasobject:
        return plain
    layout = (plain.shape, plain.strides, plain.dtype, plain.flags.writeable)
    return StoredCall(rebuild.view, owner, address_of(plain) - address_of(owner), *layout, ndarray)


def is_plain_subclass(kind: type) -> bool:
    """Say whether `kind` is a subclass of ndarray whose instances consist of their data and their attributes."""
    numpy = sys.modules.get("numpy")
    if not numpy or kind is numpy.ndarray or not issubclass(kind, numpy.ndarray) or issubclass(kind, numpy.memmap):
        return False
    known = (numpy.ndarray, object, getattr(sys.modules.get("numpy.ma"), "MaskedArray", None))
    added = {name for base in kind.__mro__ if base not in known for name in vars(base)}
    return bool(kind.__dictoffset__) and added.isdisjoint((*PICKLE_HOOKS, "__slots__"))


def can_lend(owner: Any) -> bool:
    """Say whether a restored tensor could lie in the memory of this array, which is no view."""
    on_tensor = isinstance(owner.base, sys.modules["torch"].Tensor)
    return not (on_tensor or owner.dtype.hasobject) and owner.flags.writeable and _can_view(owner, owner)


def _can_view(array: Any, owner: Any) -> bool:
    numpy = sys.modules["numpy"]
    if type(owner) not in (numpy.ndarray, numpy.memmap) or not owner.flags.forc:
        return False
    if array.dtype.hasobject or owner.dtype.hasobject:
        return bool(array.dtype == owner.dtype and array.dtype.kind == "O")
    return True


class SharesMemory:
    """A marker that loads as whether any frame in its entry shared memory with another.

    That is kept out of the pickle, or a mere look at a column would count as the change that an undo takes back.
    """

    def __init__(self, frame: Any) -> None:
        self.is_lent = any(block.refs.has_reference() for block in frame._mgr.blocks)


def copies_on_write() -> bool:
    """Say whether a change to one pandas frame never shows in another, even if they lie in the same memory."""
    pandas = sys.modules["pandas"]
    return int(pandas.__version__.split(".")[0]) >= 3 or getattr(pandas.options.mode, "copy_on_write", 0) is True


def reduce_frame(frame: Any) -> Reduced | None:
    """Reduce a pandas object. Under copy-on-write, one that shared memory must load with memory of its own."""
    if not copies_on_write() or any("__reduce__" in vars(kind) for kind in type(frame).__mro__[:-1]):
        return None
    make, arguments, state = frame.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[:3]
    return make, arguments, (state, SharesMemory(frame)), None, None, rebuild.fill_frame


def reduce_polars(value: Any, store: Store) -> Reduced | None:
    """Reduce a polars object in slices, since polars joins a column's pieces on threads that a copy lacks."""
    polars = sys.modules["polars"]
    if type(value) is polars.DataFrame and value.width:
        return polars.DataFrame, (value.get_columns(),)
    if type(value) is not polars.Series:
        return None
    pieces = [piece for piece in value.get_chunks() if len(piece)] or [value.clear()]
    slices = (piece.slice(row, _POLARS_ROWS) for piece in pieces for row in range(0, len(piece) or 1, _POLARS_ROWS))
    return rebuild.polars_series, ([store(memoryview(pickle.dumps(part))) for part in slices],)


def is_plain_tensor(tensor: Any) -> bool:
    """Say whether `tensor` is a dense tensor or parameter, whose storage and layout describe it fully."""
    torch = sys.modules["torch"]
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg())
    )


def on_device(tensor: Any) -> bool:
    """Say whether the data of `tensor` is on a GPU or another accelerator."""
    return tensor.device.type not in ("cpu", "meta")


def storage_of(tensor: Any, storages: dict[int, Storage]) -> Storage:
    """Return the stand-in for the storage of `tensor`."""
    storage = tensor.untyped_storage()
    return storages.setdefault(storage._cdata, Storage(storage))


def reduce_tensor(tensor: Any, storages: dict[int, Storage]) -> Reduced | None:
    """Reduce a tensor so that it shares its storage again. Returns None to leave it to torch."""
    if not is_plain_tensor(tensor):
        if on_device(tensor):
            raise Refused("it holds a special kind of GPU tensor; keep a `.cpu()` copy to save it")
        return None
    layout = (tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    parameter = isinstance(tensor, sys.modules["torch"].nn.Parameter)
    attributes = dict(vars(tensor))
    if tensor.is_leaf and tensor.grad is not None:
        attributes["grad"] = tensor.grad
    arguments = (storage_of(tensor, storages), *layout, parameter, tensor.requires_grad)
    return rebuild.tensor, arguments, attributes or None, None, None, rebuild.set_attributes

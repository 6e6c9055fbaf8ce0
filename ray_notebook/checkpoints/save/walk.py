"""A bounded look through a value, in the kernel, for the parts that a copy of the kernel cannot read by itself.

It runs none of the user's code. It follows references as the garbage collector does, and calls only the methods of
base types, never those that a subclass may have replaced.
"""

import collections
import functools
import gc
import logging
import sys
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ray_notebook.checkpoints.devices import cupy_memory, jax_memory, tensorflow_memory, torch_memory
from ray_notebook.checkpoints.devices.memory import Memory
from ray_notebook.checkpoints.isolation.mappings import may_change, shared_regions
from ray_notebook.checkpoints.serializers import arrays, definitions
from ray_notebook.checkpoints.serializers.flat import is_atom
from ray_notebook.engine import actors, objects
from ray_notebook.host.suppressed import log_error

STEPS_PER_VARIABLE = 3000
WHOLE = sys.maxsize

_LONG_CONTAINER = 200
_SAMPLE = 8
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_PLAIN_TABLES = {id(dict), id(set), id(collections.OrderedDict)}
_OPAQUE = (types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType)

_log = logging.getLogger(__name__)


@dataclass
class Parts:
    """What a walk found in one value."""

    refs: list[Any] = field(default_factory=list)
    handles: list[Any] = field(default_factory=list)
    on_gpu: list[Memory] = field(default_factory=list)
    cpu_tensors: list[Any] = field(default_factory=list)
    jax_arrays: list[Any] = field(default_factory=list)  # Those on the CPU.
    array_owners: list[Any] = field(default_factory=list)
    functions: list[types.FunctionType] = field(default_factory=list)
    generator_code: list[types.CodeType] = field(default_factory=list)
    holds_namespace: bool = False
    shared_memory: bool = False  # Something lies in memory that the next cell could change under the writer.
    whole: bool = True  # Nothing was left out.
    steps: int = 0


class Walker:
    """Walks values, and reads the list of shared mappings at most once for all of them."""

    def __init__(self, namespace: dict[str, Any] | None = None) -> None:
        self._namespace = namespace
        self._regions = functools.cache(shared_regions)

    def walk(self, root: object, limit: int = STEPS_PER_VARIABLE) -> Parts:
        """Look inside at most `limit` objects. Of a long container only a sample is seen, unless `limit` is WHOLE."""
        parts = Parts()
        queue, seen = [root], set()
        for value in queue:
            # Each module of torch has a dozen empty tables of hooks.
            if is_atom(value) or id(value) in seen or (id(type(value)) in _PLAIN_TABLES and not value):
                continue
            seen.add(id(value))
            if objects.is_ref(value):
                parts.refs.append(value)
            elif actors.is_handle(value):
                parts.handles.append(value)
            elif parts.steps < limit:
                parts.steps += 1
                try:
                    queue += self._inside(value, parts, limit)
                except Exception as error:  # The writer reports what matters.
                    log_error(_log, "looking inside a value", error)
                    parts.whole = False
            else:
                parts.whole = False
        # A traceback or a reader of stacks may keep this frame. The writer would then take these objects to be shared.
        del queue, value
        return parts

    def _inside(self, value: Any, parts: Parts, limit: int) -> Iterable[object]:
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            return self._inside_container(value, parts, limit)
        if issubclass(kind, _OPAQUE):
            parts.holds_namespace |= kind is types.ModuleType and vars(value) is self._namespace
            return ()
        if issubclass(kind, type):
            if _class_dict(value).get("__module__") != "__main__":
                return ()
            definitions.identify_class(value)
            return [kind, *type.__getattribute__(value, "__bases__"), *_class_dict(value).values()]
        if kind is types.FunctionType:
            parts.functions.append(value)
            return [value.__closure__, value.__defaults__, vars(value)]
        if kind is types.GeneratorType:
            parts.generator_code.append(value.gi_code)
            return ()
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if numpy and issubclass(kind, numpy.ndarray):
            return self._inside_array(value, parts, limit)
        if torch and issubclass(kind, torch.Tensor):
            return self._inside_tensor(value, parts)
        if remote := objects.remote_definition(value):
            return remote
        if objects.is_dataset(value):
            return [objects.dataset_parts(value)]
        if cupy_memory.is_array(value):
            parts.on_gpu.append(cupy_memory.memory_of(value))
            return ()
        if jax_memory.is_array(value):
            if memory := jax_memory.memory_of(value):
                parts.on_gpu.append(memory)
            else:
                parts.jax_arrays.append(value)
            return ()
        if tensorflow_memory.is_value(value):
            parts.on_gpu += filter(None, [tensorflow_memory.memory_of(value)])
            return ()
        module = type.__getattribute__(kind, "__module__")
        return () if module in ("logging", "pyarrow.lib", "ray._private.worker") else gc.get_referents(value)

    def _inside_container(self, value: Any, parts: Parts, limit: int) -> Iterable[object]:
        base: Any = next(base for base in _CONTAINERS if issubclass(type(value), base))
        if base is dict and dict.__contains__(value, "__builtins__"):
            parts.holds_namespace |= value is self._namespace
            return ()
        if limit < WHOLE and base.__len__(value) > _LONG_CONTAINER:
            sample = list(islice(base.__iter__(value), _SAMPLE))
            sample += islice(dict.values(value), _SAMPLE) if base is dict else ()
            if not any(map(objects.is_ref, sample)) and not any(map(actors.is_handle, sample)):
                parts.whole = False
                return [type(value), *sample]
        return gc.get_referents(value)

    def _inside_array(self, value: Any, parts: Parts, limit: int) -> Iterable[object]:
        ndarray = sys.modules["numpy"].ndarray
        if type(value) is not ndarray and type(value).__module__.partition(".")[0] != "numpy":
            # Even a view of a subclass would call its `__array_finalize__`. This one is a plain array.
            return [ndarray.view(value, ndarray), *gc.get_referents(value)]
        owner = arrays.owner_of(value)
        parts.array_owners.append(owner)
        if ndarray.base.__get__(owner) is not None and not arrays.is_file_backed(owner):
            parts.shared_memory |= may_change(arrays.address_of(owner), self._regions())
        if value.dtype.kind != "O":
            return ()
        parts.whole &= value.size <= _SAMPLE or limit == WHOLE
        return list(ndarray.view(value, ndarray).flat[: None if limit == WHOLE else _SAMPLE])

    def _inside_tensor(self, value: Any, parts: Parts) -> Iterable[object]:
        torch = sys.modules["torch"]
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return gc.get_referents(value)  # Asking a subclass for its memory would run its code.
        if arrays.is_plain_tensor(value):
            storage = value.untyped_storage()
            memory = torch_memory.memory_of(storage)
            if memory.device.name == "cpu":
                parts.shared_memory |= value.is_shared()
                parts.cpu_tensors.append(value)
                if not getattr(storage, "resizable", bool)():  # Its memory is borrowed, as after `from_numpy`.
                    parts.shared_memory |= may_change(storage.data_ptr(), self._regions())
            else:
                parts.on_gpu.append(memory)
        return [value.grad if value.is_leaf else None, vars(value)]


def _class_dict(kind: type) -> Any:
    return type.__getattribute__(kind, "__dict__")


def functions_in(value: object) -> list[types.FunctionType]:
    """Return the functions and methods that using `value` could call."""
    return Walker().walk(value, 20 * STEPS_PER_VARIABLE).functions


def lenders_in(values: Iterable[object]) -> list[Any]:
    """Return the arrays in these values whose memory a tensor could be using."""
    walker = Walker()
    owners = {id(owner): owner for value in values for owner in walker.walk(value).array_owners}
    return list(filter(arrays.can_lend, owners.values()))

"""This module finds the variables that share an object, as a pipeline does with its steps.

It has to look at every variable of a notebook, so it pickles nothing and runs none of the user's code. It follows
references as the garbage collector does.
"""

import enum
import gc
import logging
import sys
import types
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, compress
from typing import Any

from ray_notebook.checkpoints.serializers import arrays, refusals
from ray_notebook.checkpoints.serializers.flat import ATOMS
from ray_notebook.checkpoints.serializers.identity import has_identity
from ray_notebook.host.suppressed import logged

_BATCH = 5000
_ATOM_IDS = frozenset(map(id, ATOMS))
_CONTAINER_IDS = frozenset(map(id, (list, set, tuple, frozenset)))
# These cannot change, but what they hold can.
_HOLDERS = (tuple, frozenset, types.BuiltinFunctionType, types.MappingProxyType, types.MethodType)
_OPAQUE = (types.ModuleType, types.FrameType, types.CodeType)
# The objects of these packages lead to the whole process, and not to the user's data.
_OPAQUE_PACKAGES = {"IPython", "asyncio", "ipykernel", "logging", "ray", "ray_notebook", "threading", "zmq"}
_SCRIPT_MODULES = ("__main__", "__mp_main__", "builtins")

_log = logging.getLogger(__name__)


class Sharing:
    """Which of some variables share objects. It describes the moment at which it was made.

    An instance does not count as sharing its class, because a class is updated in place when it comes back. If no
    variable names the class, what the class holds counts as held by its instances.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.classes: dict[str, list[type]] = {}
        """For each variable, the classes from cells that it holds or has instances of."""
        self.of_modules = _module_attributes()
        """The ids of the objects that are attributes of a module."""
        self._class_names: dict[int, list[str]] = defaultdict(list)
        named = set(map(id, variables.values()))
        passed_over = self.of_modules - named
        holders: dict[int, list[str]] = defaultdict(list)
        for name, value in variables.items():
            if issubclass(type(value), type):
                self._class_names[id(value)].append(name)
            search = _Search(value, passed_over, named)
            self.classes[name] = search.classes
            for key in search.parts:
                holders[key].append(name)
        self._groups = {frozenset(names) for names in holders.values() if len(names) > 1}

    def neighbours(self, name: str) -> set[str]:
        """Return the variables that themselves hold an object which `name` holds."""
        return set().union(*(group for group in self._groups if name in group)) - {name}

    def linked_to(self, names: Iterable[str], among: Collection[str] | None = None) -> set[str]:
        """Return these names and all that share with them, however indirectly. `among` limits the steps between."""
        found: set[str] = set()
        fresh = set(names)
        while fresh:
            found |= fresh
            fresh = set().union(*(group for group in self._groups if not group.isdisjoint(fresh))) - found
            fresh = fresh if among is None else fresh.intersection(among)
        return found

    def travelling_with(self, names: Iterable[str]) -> set[str]:
        """Return these names, all that are linked to them, and the variables that are the classes of any of those."""
        found: set[str] = set()
        fresh = set(names)
        while fresh:
            found = self.linked_to(found | fresh)
            kinds = (kind for name in found for kind in self.classes.get(name, ()))
            fresh = {name for kind in kinds for name in self._class_names.get(id(kind), ())} - found
        return found


class _Search:
    """A search of one value for the parts that can change and that something else may hold too."""

    def __init__(self, root: object, passed_over: set[int], named: Collection[int]) -> None:
        self.parts: set[int] = set()
        """The id of each such object, and the address of each array's or tensor's memory."""
        self.classes: list[type] = []
        self._root, self._passed_over, self._named = root, passed_over, named
        self._seen: set[int] = set()
        self._passed_over_classes: set[int] = set()
        stack = [] if id(type(root)) in _ATOM_IDS else [root]
        while stack:
            batch = stack[-_BATCH:]
            del stack[-_BATCH:]
            found = self._inside_all(batch)
            stack += compress(found, [kind not in _ATOM_IDS for kind in map(id, map(type, found))])
            del found
        del self._root, self._seen

    def _inside_all(self, batch: list[Any]) -> list[object]:
        # An object with a single owner is shared only if its owner is, so millions of rows need not be remembered.
        counts, one_owner = list(map(sys.getrefcount, batch)), max(map(sys.getrefcount, [[]])) + 1
        plain: list[object] = []
        found: list[object] = []
        for value, count in zip(batch, counts, strict=True):
            kind = type(value)
            if count > one_owner or value is self._root:
                if id(value) in self._seen or id(value) in self._passed_over:
                    continue
                self._seen.add(id(value))
                if issubclass(kind, type) and value is not self._root:
                    self.classes += [value] if _is_from_a_cell(value) else []
                    found += () if id(value) in self._named else self._inside(value)
                    continue
                if issubclass(kind, enum.Enum):  # A member loads as the one that its class has.
                    found.append(kind)
                    continue
                if not issubclass(kind, _HOLDERS):
                    if not has_identity(value):
                        continue
                    self.parts.add(id(value))
            if id(kind) in _CONTAINER_IDS or (kind is dict and "__builtins__" not in value):
                plain.append(value)
            elif kind is not dict:
                with logged(_log, "looking for what a value shares"):  # It may be only half made.
                    found += self._inside(value)
        return found + gc.get_referents(*plain)

    def _inside(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if issubclass(kind, type):
            return [kind, *value.__bases__, *vars(value).values()] if _is_from_a_cell(value) else ()
        if kind is types.FunctionType:
            return value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
        if issubclass(kind, _OPAQUE) or refusals.package_of(kind) in _OPAQUE_PACKAGES:
            return ()
        if id(kind) not in self._passed_over_classes:
            self._pass_over_attributes_of(kind)
        numpy, pandas, torch = map(sys.modules.get, ("numpy", "pandas", "torch"))
        if numpy and issubclass(kind, numpy.ndarray):
            return self._inside_array(value, numpy.ndarray)
        if torch and issubclass(kind, torch.Tensor):
            return self._inside_tensor(value)
        if pandas and issubclass(kind, pandas.Index):
            return ()
        if pandas and issubclass(kind, pandas.DataFrame | pandas.Series) and arrays.copies_on_write():
            cells = (block.values for block in value._mgr.blocks if block.dtype == object)
            return [kind, *chain.from_iterable(column.flat for column in cells)]
        return gc.get_referents(value)

    def _pass_over_attributes_of(self, kind: type) -> None:
        """What a library's class holds for all of its instances is no data of the user's."""
        self._passed_over_classes.add(id(kind))
        for base in kind.__mro__:
            if not _is_from_a_cell(base):
                self._passed_over.update(key for key in map(id, vars(base).values()) if key not in self._named)

    def _inside_array(self, array: Any, ndarray: Any) -> Iterator[object]:
        owner = arrays.owner_of(array)
        if owner is not array:
            yield owner
        elif ndarray.flags.__get__(array).writeable and ndarray.size.__get__(array):
            self.parts.add(arrays.address_of(array))
            yield ndarray.base.__get__(array)
        if ndarray.dtype.__get__(array).kind == "O":
            yield from ndarray.view(array, ndarray).flat
        yield from gc.get_referents(array)

    def _inside_tensor(self, tensor: Any) -> Iterable[object]:
        if not arrays.is_plain_tensor(tensor):
            return gc.get_referents(tensor)
        self.parts.update(filter(None, [tensor.untyped_storage().data_ptr()]))
        return tensor.grad if tensor.is_leaf else None, vars(tensor)


def _is_from_a_cell(kind: type) -> bool:
    return bool(type.__getattribute__(kind, "__dict__").get("__module__") == "__main__")


def _module_attributes() -> set[int]:
    """Return the ids of what modules hold. Two values that hold the same such object have no data in common."""
    modules = [module for name, module in sys.modules.copy().items() if name not in _SCRIPT_MODULES]
    spaces = (object.__getattribute__(each, "__dict__") for each in modules if issubclass(type(each), types.ModuleType))
    defaults = getattr(sys.modules.get("matplotlib"), "rcParams", {})  # Every figure holds some of its lists.
    return set(map(id, chain.from_iterable(list(dict.values(space)) for space in (*spaces, defaults))))

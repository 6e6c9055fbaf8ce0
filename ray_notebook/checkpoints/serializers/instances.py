"""Reducing ordinary objects so that they keep what pickle would drop, and load without running constructors."""

import copyreg
import gc
import operator
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from ray_notebook.checkpoints import libraries, rebuild
from ray_notebook.checkpoints.libraries.support import Reduced, Reducer, StoredCall, with_attributes
from ray_notebook.checkpoints.serializers import arrays, definitions, refusals

_VIEWS = {type({}.keys()): "keys", type({}.values()): "values", type({}.items()): "items"}
_DICT_ITERATORS: dict[type, tuple[str, bool]] = {
    type(start(getattr({}, view)())): (view, start is reversed)
    for view in _VIEWS.values()
    for start in (iter, reversed)
}
_ONE_OWNER = 2  # References to an instance's `__dict__`: its own, and the argument of `getrefcount`.
_HEAP_TYPE = 1 << 9  # The flag of a class that was made at run time.
# How many modules were loaded when they were last searched for plain `object()` markers, and those markers by id.
_markers: list[Any] = [0, {}]


def reduce_instance(value: Any) -> Reduced | None:
    """Return an improved reduction of `value`, or None where pickle's own is right."""
    kind = type(value)
    if kind in _VIEWS:
        return rebuild.dict_view, (gc.get_referents(value)[0], _VIEWS[kind])
    if kind in _DICT_ITERATORS and (left := operator.length_hint(value)):
        # Pickle would store a list of what is left, which shares nothing with the dict and misses its changes.
        mapping = gc.get_referents(value)[0]
        return rebuild.dict_iterator, (mapping, *_DICT_ITERATORS[kind], dict.__len__(mapping) - left)
    if kind is types.MappingProxyType and "__module__" not in value:
        return rebuild.mapping_proxy, (gc.get_referents(value)[0],)
    if kind is weakref.ref and value.__callback__ is None:
        return rebuild.weak_reference, (value(),)
    if kind is types.MethodType and _is_importable_class_method(value):  # cloudpickle would store its code.
        return getattr, (value.__self__, value.__name__)
    if is_library_function(value):
        return operator.attrgetter(value.__qualname__), (sys.modules[value.__module__],)
    if _can_be_marker(kind) and (place := _place_of_marker(value)):
        return rebuild.marker, (*place, kind)
    if (reduce := _reducer_for(kind)) and (reduced := reduce(value)):
        return reduced
    skips_constructor, drops_attributes = _habits(kind)
    if not (skips_constructor or (drops_attributes and getattr(value, "__dict__", None))):
        return None
    reduced = value.__reduce_ex__(5)
    if isinstance(reduced, str):
        return None
    if skips_constructor and reduced[0] is copyreg.__newobj__:  # type: ignore[attr-defined]
        reduced = (rebuild.instance, *reduced[1:])
    elif skips_constructor and reduced[0] is kind and issubclass(kind, BaseException):
        reduced = (rebuild.instance, (kind, *reduced[1]), *reduced[2:])
    return with_attributes(reduced, getattr(value, "__dict__", {})) if drops_attributes else reduced


def with_shared_attributes(value: Any, reduced: Reduced | None) -> Reduced | None:
    """Reduce an instance whose `__dict__` something else holds, as after `vars(args)`. Pickle would copy that dict."""
    if not _is_only_its_attributes(type(value)) or sys.getrefcount(vars(value)) <= _ONE_OWNER:
        return None
    make, arguments, state, items, pairs = (*(reduced or value.__reduce_ex__(5)), None, None, None)[:5]
    if state is not None and state is not vars(value):
        return None
    return make, arguments, {"__dict__": vars(value)}, items, pairs, rebuild.set_attributes


@refusals.or_else(False)
@refusals.per_class
def _is_only_its_attributes(kind: type) -> bool:
    """Say whether an instance is pickled with its whole `__dict__`, and can be given another."""
    hooks = ["__reduce__", "__reduce_ex__", "__getstate__", "__setattr__", "__getattribute__"]
    hooks += [] if kind.__module__ == "__main__" else ["__setstate__"]
    bases = [base for base in kind.__mro__ if base not in (object, list, dict)]
    if any(hook in vars(base) for base in bases for hook in hooks) or kind in copyreg.dispatch_table:
        return False
    return any("__dict__" in vars(base) for base in bases) and all(base.__module__ != "builtins" for base in bases)


def _is_importable_class_method(method: Any) -> bool:
    owner = method.__self__
    is_class = issubclass(type(owner), type) and definitions.is_importable(owner)
    return is_class and getattr(owner, getattr(method, "__name__", ""), None) == method


def is_library_function(value: object) -> bool:
    """Say whether `value` is a function of an installed library that a decorator has turned into an object."""
    if not (callable(value) and type(value).__dictoffset__):
        return False
    attributes = object.__getattribute__(value, "__dict__")
    named = "__wrapped__" in attributes and refusals.is_installed(str(attributes.get("__module__")))
    return named and definitions.is_importable(value)


@refusals.per_class
def _can_be_marker(kind: type) -> bool:
    """Say whether an instance without attributes has nothing but its identity."""
    in_python = all(base.__flags__ & _HEAP_TYPE and not vars(base).get("__slots__") for base in kind.__mro__[:-1])
    plain = in_python and kind.__new__ is object.__new__ and not refusals.has_own_pickling(kind)  # type: ignore[comparison-overlap]
    return plain and kind.__module__ != "__main__"


def _place_of_marker(value: object) -> tuple[str, str] | None:
    """Return the module and the name of a marker such as `MISSING = object()`, which code compares with `is`."""
    kind = type(value)
    if getattr(value, "__dict__", None):
        return None
    if kind is not object:
        return next((place for each, place in _attributes_of([kind.__module__]) if each is value), None)
    if _markers[0] != len(sys.modules):
        found = {id(each): (each, place) for each, place in _attributes_of(list(sys.modules)) if type(each) is object}
        _markers[:] = len(sys.modules), found
    return _markers[1].get(id(value), (None, None))[1]  # type: ignore[no-any-return]


def _attributes_of(modules: list[str]) -> Iterator[tuple[object, tuple[str, str]]]:
    for name in modules:
        module = sys.modules.get(name)
        if (
            type(module) is types.ModuleType
            and name not in ("__main__", "__mp_main__")
            and vars(module).get("__spec__")
        ):
            yield from ((value, (name, key)) for key, value in list(vars(module).items()))


def _reduce_array_subclass(array: Any) -> Reduced:
    """numpy's own pickling copies a view, and drops attributes, such as whether a mask is hard."""
    return with_attributes((rebuild.array_as, (arrays.plain_view(array), type(array))), vars(array))


def _reduce_vectorized(function: Any) -> Reduced:
    """A `numpy.vectorize` that has been called may remember ufuncs, which cannot be pickled."""
    return rebuild.instance, (type(function),), vars(function) | {"_ufunc": {}}


def _reduce_argument(action: Any) -> Reduced:
    """argparse compares a default with its string SUPPRESS by identity."""
    argparse = sys.modules["argparse"]
    again = StoredCall(rebuild.member, argparse, "SUPPRESS")
    state = {name: again if part is argparse.SUPPRESS else part for name, part in vars(action).items()}
    return rebuild.instance, (type(action),), state


def _reduce_attributes(value: Any) -> Reduced:
    return rebuild.instance, (type(value),), vars(value)


def reduce_proxy(proxy: Any) -> Reduced:
    """A weak proxy hands on every question, so the method that it gives is bound to its object."""
    try:
        return rebuild_proxy, (proxy.__sizeof__.__self__,)
    except ReferenceError:
        return rebuild_proxy, (None,)


def rebuild_proxy(target: object) -> Any:
    """Return a weak proxy for `target`, or a dead one for None. Stored pickles call this."""
    return weakref.proxy(set() if target is None else target)


# By package and name: the common base classes whose own pickling loses something that we can keep.
_REDUCERS: dict[tuple[str, str], Reducer] = {
    ("argparse", "Action"): _reduce_argument,
    ("numpy", "vectorize"): _reduce_vectorized,
}


@refusals.per_class
def _reducer_for(kind: type) -> Reducer | None:
    """Return our own reducer for `kind`, unless a subclass from another package has changed how it is pickled."""
    if arrays.is_plain_subclass(kind):
        return _reduce_array_subclass
    # patsy declines to promise a stable format. The data of every model that was made from a formula holds its objects.
    if refusals.package_of(kind) == "patsy" and "__getstate__" in vars(kind):
        return None if hasattr(kind, "__array_finalize__") else _reduce_attributes
    hooked_by: set[str] = set()
    for base in kind.__mro__:
        package = refusals.package_of(base)
        reducers = libraries.support_for(package).reducers
        if reduce := _REDUCERS.get((package, base.__name__)) or reducers.get(base.__name__):
            return reduce if hooked_by <= {package} else None
        if not vars(base).keys().isdisjoint(refusals.PICKLE_HOOKS):
            hooked_by.add(package)
    return None


@refusals.per_class
def _habits(kind: type) -> tuple[bool, bool]:
    """Say whether loading should skip a constructor, and whether a base type's pickling drops attributes."""
    if kind in copyreg.dispatch_table or kind.__module__ == "enum" or any(b.__module__ == "enum" for b in kind.__mro__):
        return False, False
    owners = {
        name: next((base for base in kind.__mro__ if name in vars(base)), object)
        for name in (*refusals.PICKLE_HOOKS, "__new__", "__init__", "__getnewargs__", "__getnewargs_ex__")
    }
    in_python = {name for name, owner in owners.items() if owner.__module__ != "builtins"}
    cells_new = "__new__" in in_python and not definitions.is_importable(owners["__new__"])
    skips_new = cells_new and in_python.isdisjoint(("__getnewargs__", "__getnewargs_ex__"))
    # An exception is loaded by calling its class with its `args`, which few constructors accept.
    skips_init = owners["__reduce__"] is BaseException and "__init__" in in_python and owners["__reduce_ex__"] is object
    hooked = {owners[name] for name in refusals.PICKLE_HOOKS} - {object}
    by_base_types = all(
        refusals.package_of(owner) in sys.stdlib_module_names or owner.__name__ == "ndarray" for owner in hooked
    )
    # A standard class that leaves out its own attributes means to. It cannot know those of a subclass.
    is_subclass = refusals.package_of(kind) not in sys.stdlib_module_names and kind.__name__ != "ndarray"
    leaves_state_alone = owners["__getstate__"] is object
    return skips_new or skips_init, bool(hooked) and by_base_types and leaves_state_alone and (
        is_subclass or kind.__module__ == "collections"
    )

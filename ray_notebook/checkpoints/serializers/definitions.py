"""Reducing what cells define: functions, their closures, and the wrappers around them."""

import enum
import functools
import sys
import types
import weakref
from typing import Any

import cloudpickle

from ray_notebook.checkpoints import rebuild
from ray_notebook.checkpoints.cell_names import names_used
from ray_notebook.checkpoints.libraries.support import Reduced
from ray_notebook.engine import objects

_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__", "__dict__"),
)
# This stands for the namespace as the globals of a function, which can reach only the variables that it names.
OWN_GLOBALS = object()

_MODULE_ATTRIBUTES = ("__name__", "__package__", "__file__")
_CACHED_FUNCTION = type(functools.cache(len))


def is_importable(definition: Any) -> bool:
    """Say whether another kernel gets this very function or class by importing it."""
    module = getattr(definition, "__module__", None)
    if module == "__main__" or not isinstance(module, str):
        return False
    found: Any = sys.modules.get(module)
    for part in getattr(definition, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is definition


def identify_class(kind: type) -> str:
    """Return the id by which a stored copy is recognised as this class. The kernel must ask before its copies do."""
    return str(cloudpickle.cloudpickle._get_or_create_tracker_id(kind))


def identified_class(class_id: str | None) -> type | None:
    """Return the class of this id, if this process has it."""
    return cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(class_id)  # type: ignore[no-any-return]


def forget_classes() -> None:
    """Make stored classes load as new ones, as they would in a new kernel."""
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()


def reduce_function(function: types.FunctionType, namespace: dict[str, Any], scopes: dict[int, Any]) -> Reduced:
    """Reduce a function so that it keeps its live globals, where cloudpickle would give it a stale copy of them.

    Functions whose globals are neither the namespace nor a module, as after `%run`, share one dict from `scopes`,
    into which each puts the globals that it uses.
    """
    own = function.__globals__
    scope: object = OWN_GLOBALS if own is namespace else sys.modules.get(own.get("__name__", ""))
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    if scope is OWN_GLOBALS or getattr(scope, "__dict__", None) is own:
        arguments = (function.__code__, scope, function.__closure__)
        return rebuild.function, arguments, attributes, None, None, rebuild.set_attributes
    scope = scopes.setdefault(id(own), {key: own[key] for key in _MODULE_ATTRIBUTES if key in own})
    used = {name: own[name] for name in sorted(names_used(function.__code__) & own.keys())}
    arguments = (function.__code__, scope, function.__closure__)
    return rebuild.function, arguments, (attributes, used), None, None, rebuild.fill_function


def with_overrides(kind: type, reduced: Any) -> Any:
    """Add to cloudpickle 3's reduction of a class the attributes that it drops because a base has the same value.

    Without them, a later change to the base would show in this class too.
    """
    if type(reduced) is tuple and len(reduced) == 6 and not issubclass(kind, enum.Enum):
        for name, value in vars(kind).items():
            if not name.startswith("__") and any(vars(base).get(name, kind) is value for base in kind.__bases__):
                reduced[2][0].setdefault(name, value)
    return reduced


def submodules_used(function: types.FunctionType) -> list[str]:
    """Return the modules `a.b` that a function reaches through its global `a`, which importing `a` may not load."""
    code, own = function.__code__, function.__globals__
    packages = [own[name].__name__ for name in code.co_names if type(own.get(name)) is types.ModuleType]
    for package in packages:
        packages += [f"{package}.{name}" for name in code.co_names if f"{package}.{name}" in sys.modules]
    return packages


def global_generator(value: object) -> tuple[types.ModuleType, str] | None:
    """Return the module and the attribute, if `value` is the global generator of `random` or of numpy.

    `from random import shuffle` gives a method of that generator, which `seed` must still reach after a restore.
    """
    if type(value).__name__ in ("Random", "RandomState"):
        for module, name in (("random", "_inst"), ("numpy.random.mtrand", "_rand")):
            if getattr(sys.modules.get(module), name, None) is value:
                return sys.modules[module], name
    return None


def reduce_wrapper(value: Any) -> Reduced | None:
    """Reduce a closure's cell, a wrapper around a definition, or a remote definition. Returns None for other values."""
    kind = type(value)
    if kind is types.CellType:
        # Filled after it is made, because a closure may hold its own function.
        try:
            contents = {"cell_contents": value.cell_contents}
        except ValueError:
            contents = {}
        return rebuild.empty_cell, (), contents, None, None, rebuild.set_attributes
    if kind is _CACHED_FUNCTION and not is_importable(value):
        attributes = {name: part for name, part in vars(value).items() if name != "cache_parameters"}
        return rebuild.cached_function, (value.__wrapped__, value.cache_parameters()), attributes or None
    if kind is functools.cached_property:
        return kind, (value.func,), {"attrname": value.attrname}
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return kind, (), None, None, iter(list(value.items()))
    if kind.__name__ == "NewType" and not is_importable(value):
        return kind, (value.__name__, value.__supertype__), {"__module__": value.__module__}
    if place := global_generator(value):
        return rebuild.member, place
    remote = objects.remote_definition(value)
    return (rebuild.remote, remote) if remote else None

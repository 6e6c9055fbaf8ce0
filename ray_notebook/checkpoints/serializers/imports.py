"""Variables that are an attribute of a module, as after `from settings import CONFIG`.

Such a variable comes back by import if a fresh import gives an equal value, so that it is the module's object again.
Otherwise it comes back as the saved copy, or by import if it has none, with a caveat either way.
"""

import gc
import pickle
import sys
import types
from collections.abc import Iterable
from typing import Any

import xxhash

from ray_notebook.checkpoints.serializers import comparison, definitions, instances, refusals
from ray_notebook.checkpoints.serializers.credentials import holds_credential, is_credential
from ray_notebook.checkpoints.serializers.flat import is_atom

_NOT_SOURCES = ("__main__", "__mp_main__", "builtins", "sys")


def attributes_by_id(modules: Iterable[str]) -> dict[int, tuple[str, str]]:
    """Return, for the id of each attribute of these modules, the module and the attribute's name."""
    found: dict[int, tuple[str, str]] = {}
    for name in sorted(set(modules).difference(_NOT_SOURCES), key=len, reverse=True):
        module = sys.modules.get(name)
        if type(module) is types.ModuleType and vars(module).get("__spec__"):
            found |= {id(value): (name, key) for key, value in vars(module).items() if not key.startswith("__")}
    return found


def digest(value: object, outer_sets: tuple[int, ...] = ()) -> str:
    """Return a text that is equal, in any process, for values with equal contents, even if they cannot be pickled."""
    state = xxhash.xxh3_64()
    pickler = _DigestPickler(
        types.SimpleNamespace(write=state.update), 5, buffer_callback=lambda buffer: state.update(buffer.raw())
    )
    pickler.outer_sets = outer_sets
    try:
        pickler.dump(value)
    except Exception:  # It counts as changed.
        return ""
    return state.hexdigest()


def changed_caveat(module: str, attribute: str, *, has_copy: bool) -> str:
    """Return the caveat for a value that differs from what a fresh import gives."""
    if has_copy and refusals.is_installed(module):  # A library has other names for it, which assigning would not reach.
        return (
            f"It has changed since {module} was imported, so it comes back as a copy that the module does not share. "
            "After a restore, import it again and repeat your changes to it."
        )
    if has_copy:
        return (
            f"It is not as importing {module} makes it, so it comes back as a copy that the module does not share. "
            f"If the module should see it, assign it to {module}.{attribute} after a restore."
        )
    return (
        f"It has changed since {module} was imported and cannot be pickled, so it comes back as a fresh import makes "
        "it. After a restore, run again the cells that changed it."
    )


def can_be_imported(name: str) -> bool:
    """Say whether a new kernel with the same import path would find the loaded module `name`."""
    package = name.partition(".")[0]
    spec = getattr(sys.modules.get(package), "__dict__", {}).get("__spec__")
    if package in (*_NOT_SOURCES, "ray_notebook") or package in sys.stdlib_module_names or package not in sys.modules:
        return True
    if "-packages" in str(spec and spec.origin):
        return True
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


class _DigestPickler(pickle.Pickler):
    """A pickler whose output is only hashed. A part that cannot be pickled counts by its type and its attributes."""

    outer_sets: tuple[int, ...]  # The ids of the sets that hold the value. It may lead back to them.

    def persistent_id(self, value: Any) -> object:
        if type(value) is str and len(value) > 1:
            return value.encode(errors="surrogatepass")  # Equal strings need not be the same object in both processes.
        if type(value) in (set, frozenset):  # Their order differs between processes.
            items, outer = () if id(value) in self.outer_sets else value, (*self.outer_sets, id(value))
            return sorted(repr(item) if is_atom(item) else digest(item, outer) for item in items)
        if type(value) is dict and holds_credential(value, ()):  # A quick hash of a password would give it away.
            return [pair for pair in value.items() if not is_credential(*pair)]
        return 0 if definitions.global_generator(value) else None

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        if isinstance(value, types.CodeType):
            return list, (), (value.co_code, value.co_consts, value.co_names)
        if isinstance(value, types.FunctionType) and not definitions.is_importable(value):
            return list, (), _function_contents(value)
        is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType)
        if is_named or instances.is_library_function(value):
            return list, (), (getattr(value, "__module__", None), getattr(value, "__qualname__", value.__name__))
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):  # Its own pickle holds the address of its storage.
            data = value.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
            return list, (), (str(value.dtype), tuple(value.shape), data)
        try:
            reduced = value.__reduce_ex__(5)
        except Exception:
            reduced = ""
        if isinstance(reduced, str):
            return list, (), (type(value), reduced or getattr(value, "__dict__", None))
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if refusals.is_installed(str(type(value).__module__)):
            state = _without_caches(state, type(value))
        if type(value).__name__ == "RcParams":  # Its backend depends on the process, and on whether it has drawn yet.
            pairs = (
                pair for pair in dict.items(value) if pair[0] not in ("backend", "backend_fallback", "interactive")
            )
        return list, (), [make, arguments, state, list(items or ()), list(pairs or ())]


def _function_contents(function: types.FunctionType) -> object:
    """Return what tells one lambda or closure from another. Those of a library may also enclose its caches."""
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    enclosed = {name: part for name, cell in cells for part in gc.get_referents(cell)}
    if refusals.is_installed(str(function.__globals__.get("__name__"))):
        enclosed = {name: part for name, part in enclosed.items() if is_atom(part) or type(part) is types.FunctionType}
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    # The values go by name, since that is how a credential is found and left out.
    return function.__module__, code, dict(defaults), function.__kwdefaults__, enclosed


def _without_caches(state: Any, kind: type) -> object:
    """Return the state of a library's object without what merely using it fills in, such as a table and its flag."""
    if type(state) is tuple:
        return [_without_caches(part, kind) for part in state]
    if type(state) is not dict:
        return state
    return {
        name: part
        for name, part in state.items()
        if type(name) is not str
        or not (
            comparison.is_made_on_demand(name, kind)
            or (name.startswith("_") and type(part).__name__ in ("bool", "ndarray"))
        )
    }

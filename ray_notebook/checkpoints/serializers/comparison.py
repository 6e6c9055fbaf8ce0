"""Finding out what a type's own pickling drops, by comparing a loaded object with an outline of the original.

An outline is a small tree of types and digests, three levels deep. It is made before the object is pickled, stored
beside it, and compared in the trial load and again at each restore. Neither step runs any code of the object's.
"""

import collections
import contextlib
import re
import sys
import types
import weakref
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from ray_notebook.checkpoints import libraries
from ray_notebook.checkpoints.serializers import refusals
from ray_notebook.checkpoints.serializers.credentials import is_credential
from ray_notebook.checkpoints.serializers.flat import is_atom
from ray_notebook.host.text import name_list

# The type's name, a digest ("" for an empty value, "=NAME" for the value of a variable), and the parts by their key.
Outline = tuple[str, str, dict[Any, "Outline"]]

_DEPTH = 3
_NODES = 150
_ITEMS = 8
_ITEMS_SEARCHED = 1000  # A loaded dict may have its keys in another order.
_SEQUENCES = (list, tuple, collections.deque)
_DEFINITIONS = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
# Types drop these on purpose, and make them again when they are needed.
_MADE_ON_DEMAND = re.compile(
    r"cache|memo(?!ry)|mutex|(?<![a-z])(?:lock|logger|weakref|handle|hash|ufunc)s?(?![a-z])", re.I
)
# Public attributes of the libraries that we test which nobody misses.
_NOT_MISSED = {
    "matplotlib": re.compile("canvas|stale_callback|callbacks|show|number|exception_handler"),
    "numba": re.compile("overloads|targetctx|typingctx"),  # It compiles again.
    "PIL": re.compile("(?!info$|filename$).*"),  # The rest serves to read a file that has now been read.
    "statsmodels": re.compile("mle_settings"),  # It loses the callback of a fit that has ended.
}
_REGISTERED = re.compile("hooks|callbacks|listeners|observers")
_REDO = "If you need that, run the cell that made it again after a restore."


@refusals.or_else(False)
@refusals.per_class
def needs_comparing(kind: type) -> bool:
    """Say whether a trial has to show that instances load as the same thing. The commonest types need none."""
    package = refusals.package_of(kind)
    if package in ("builtins", "numpy", "ray", "ray_notebook") or (package == "torch" and "Tensor" in kind.__name__):
        return False
    if any(name in support.not_compared for support, name in libraries.supported_bases(kind)):
        return False
    return package not in sys.stdlib_module_names and refusals.has_own_pickling(kind)


def kind_of(value: object, variables: Mapping[int, str]) -> tuple[object, ...]:
    """Return something that is equal for objects which their type's pickling presumably treats alike."""
    shape = sorted(
        (name, type(part).__name__, variables.get(id(part), ""), _is_empty(part))
        for name, part in _attributes(value).items()
    )
    return type(value).__module__, type(value).__qualname__, *shape


def outline(value: object, variables: Mapping[int, str]) -> Outline:
    """Describe `value`. `variables` gives, by id, the names of the objects whose sharing matters."""
    root: Outline = (type(value).__name__, _digest(value), {})
    queue, seen = [(value, root, 0)], {id(value)}
    for holder, node, depth in queue:
        for key, part in _parts(holder).items():
            if id(part) in variables and part is not value:
                node[2][key] = (type(part).__name__, "=" + variables[id(part)], {})
            else:
                node[2][key] = (type(part).__name__, _digest(part), {})
                if depth + 1 < _DEPTH and len(seen) < _NODES and not is_atom(part) and id(part) not in seen:
                    seen.add(id(part))
                    queue.append((part, node[2][key], depth + 1))
    return root


def differences(original: Outline, loaded: object, variables: Mapping[str, object]) -> list[str]:
    """Return caveats that say how `loaded` differs from the original. `variables` has the loaded variables."""
    name = original[0]
    if type(loaded).__name__ != name:
        return [f"Its {name} comes back as type {type(loaded).__name__}. {_REDO}"]
    found: dict[str, list[str]] = {"without": [], "with another": [], "with a copy": []}
    for how, what in _compare(
        original, loaded, variables, "", counts=True, is_cells=type(loaded).__module__ == "__main__"
    ):
        found[how].append(f"`{what}`")
    changes = [f"{how} {name_list(found[how], 4)}" for how in ("without", "with another") if found[how]]
    caveats = [f"Its {name} comes back {' and '.join(changes)}. {_REDO}"] if changes else []
    if copies := list(dict.fromkeys(found["with a copy"])):
        caveats.append(
            f"Its {name} comes back with its own copy of {name_list(copies, 4)}, so a change to one no longer "
            "reaches the other. After a restore, take the variable from it again."
        )
    return caveats


def is_made_on_demand(name: str, kind: type) -> bool:
    """Say whether the attribute `name` of an instance of `kind` is a cache, by its name or as a cached property."""
    maker = type(_class_attribute(kind, name))
    return bool(_MADE_ON_DEMAND.search(name) or re.search("cache|lazy", maker.__name__, re.I))


def _compare(
    original: Outline, loaded: object, variables: Mapping[str, object], path: str, *, counts: bool, is_cells: bool
) -> Iterator[tuple[str, str]]:
    """Yield how and where the parts differ. Unless this part `counts`, only lost sharing with variables does.

    `is_cells` says whether a cell defined the class of the outermost object.
    """
    parts = _parts(loaded, _ITEMS_SEARCHED)
    for key, node in original[2].items():
        kind, digest, _ = node
        is_attribute = type(key) is str and not key.startswith("[")
        here = f"{path}.{key}".lstrip(".") if is_attribute else f"{path}[{key}]" if type(key) is int else path + key
        part = parts.get(key)
        if is_attribute and key not in parts:
            part = _class_attribute(type(loaded), key)
            if type(part) is types.MemberDescriptorType:  # Only `__getattr__` can fill an empty slot.
                part = _class_attribute(type(loaded), "__getattr__")
            if hasattr(type(part), "__get__"):  # A descriptor, such as a cached property, makes it again.
                continue
        is_internal = is_attribute and key.startswith("_") and refusals.is_installed(str(type(loaded).__module__))
        part_counts = counts and (not is_internal or _is_shown(key, type(loaded)))
        if digest and (part is None or _length(part) == 0):
            if part_counts:
                yield "without", here
        elif digest.startswith("="):
            if variables.get(digest[1:]) is not part:
                yield "with a copy", digest[1:]
        elif type(part).__name__ == kind and _digest(part) == digest:
            yield from _compare(node, part, variables, here, counts=part_counts, is_cells=is_cells)
        elif part_counts and key in parts and (digest or kind != "NoneType"):
            # What a module keeps privately may be an id, a time or the like, which is made anew on purpose.
            is_incidental = not is_cells and (here.startswith("_") or "._" in here) and not _is_empty(part)
            if not is_incidental:
                yield "with another", here


def _is_shown(name: str, kind: type) -> bool:
    """Say whether users can see a library's private attribute: a property shows it, or it has what they registered.

    A library that leaves any other one out of its pickles means to, and makes it again.
    """
    public = name.lstrip("_")
    shown = (issubclass(type(_class_attribute(kind, each)), property) for each in (public, public + "_"))
    return any(shown) or bool(_REGISTERED.search(name))


def _class_attribute(kind: type, name: str) -> object:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def _parts(value: Any, items: int = _ITEMS) -> dict[Any, object]:
    """Return the first items by position, or by `[key]` if that is short text or a number, and the attributes."""
    kind = type(value)
    if is_atom(value) or issubclass(kind, _DEFINITIONS):
        return {}
    parts: dict[Any, object] = {}
    if issubclass(kind, dict):
        for place, (key, part) in enumerate(islice(dict.items(value), items)):
            is_short = (type(key) is str and len(key) <= 40) or (type(key) is int and abs(key) < 1 << 64)
            parts[f"[{key!r}]" if is_short and not is_credential(None, key) else place] = part
    for base in _SEQUENCES:
        if issubclass(kind, base):
            parts.update(enumerate(islice(base.__iter__(value), _ITEMS)))
    return parts | _attributes(value)


def _attributes(value: object) -> dict[str, object]:
    """Return the attributes that count. Of the libraries that we test by their behaviour, only public ones do."""
    kind, found = type(value), {}
    with contextlib.suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for name, slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    private_too, not_missed = refusals.package_of(kind) not in refusals.TESTED_PACKAGES, _not_missed(kind)
    return {
        name: part
        for name, part in found.items()
        if type(name) is str
        and (private_too or not name.startswith("_"))
        and not (not_missed and not_missed.fullmatch(name))
        if not name.startswith("__") and not _MADE_ON_DEMAND.search(name) and not issubclass(type(part), weakref.ref)
    }


@refusals.per_class
def _not_missed(kind: type) -> re.Pattern[str] | None:
    if patterns := {support.not_missed for support, _ in libraries.supported_bases(kind)} - {""}:
        return re.compile("|".join(patterns))
    return next(filter(None, (_NOT_MISSED.get(refusals.package_of(base)) for base in kind.__mro__)), None)


@refusals.per_class
def _slots(kind: type) -> list[tuple[str, Any]]:
    return [
        (name, member)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    ]


def _length(value: Any) -> int | None:
    base: Any = next((base for base in (dict, set, frozenset, *_SEQUENCES) if issubclass(type(value), base)), None)
    return None if base is None else int(base.__len__(value))


def _is_empty(value: Any) -> bool:
    return not value if is_atom(value) else _length(value) == 0


def _digest(value: Any) -> str:
    """Return "" for an empty value. The hash has only 16 bits, since the value may be a secret."""
    if _is_empty(value):
        return ""
    if is_atom(value):
        text = value[:200] if type(value) in (str, bytes) else hex(value) if type(value) is int else value
        return f"#{zlib.crc32(ascii(text).encode()) & 0xFFFF:x}"
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return f"{value.dtype.kind}{value.shape}"
    return str(_length(value) or "*")

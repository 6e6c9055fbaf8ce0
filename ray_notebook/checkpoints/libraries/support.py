"""What a library's file can say about its classes, and the parts from which its reducers are built."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_notebook.checkpoints import rebuild

Reduced = tuple[Any, ...]
# It returns what `__reduce__` would, or None to leave the object to its own pickling.
Reducer = Callable[[Any], Reduced | None]


@dataclass(frozen=True)
class Support:
    """How to save one library's objects. A class is given by its name, and stands for its subclasses too."""

    reducers: Mapping[str, Reducer] = field(default_factory=dict)
    unsaved: Mapping[str, str] = field(default_factory=dict)
    """The classes that cannot be saved, each with the reason in plain words."""
    values: Collection[str] = ()
    """The classes whose instances need not stay shared. Sharing one would tie unrelated variables together."""
    not_compared: Collection[str] = ()
    """The classes whose instances come back as another type on purpose."""
    not_missed: str = ""
    """A pattern for the attributes that may come back different without a caveat, as the library makes them again."""
    module_caveat: Callable[[Any], str] = lambda module: ""
    """Given the library's module, it returns what a crash would lose of the data in that module."""


class StoredCall:
    """An object that is pickled as a call, and so loads as the result of that call."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Reduced:
        return self._reduced


class Later:
    """A call that is pickled, and so made at a load, after all the rest of its variable. The marker loads as None.

    The call meets no half-loaded object, and a long chain of objects that are filled this way needs no deep recursion.
    """

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.call = StoredCall(function, *arguments)


@dataclass(frozen=True)
class Caveat:
    """A marker that gives its variable a caveat, and loads as None."""

    text: str


def first(value: Any, *markers: None) -> Any:
    """Return `value`. The other arguments are the places of markers."""
    return value


def new_instance(kind: type, *markers: None) -> Any:
    """Make an empty object. The other arguments are the places of markers."""
    return rebuild.instance(kind)


def put_attributes(target: object, attributes: dict[str, Any]) -> None:
    """Give an object attributes, without running any code of its class."""
    object.__getattribute__(target, "__dict__").update(attributes)


def attributes_of(value: object, without: Collection[str] = ()) -> dict[str, Any]:
    """Return a copy of an object's attributes, without running any code of its class."""
    return {name: part for name, part in object.__getattribute__(value, "__dict__").items() if name not in without}


def by_attributes(value: object, attributes: dict[str, Any] | None = None, *markers: Later | Caveat) -> Reduced:
    """Reduce an object to its class and these attributes, or all that it has, whatever its own pickling would do."""
    attributes = attributes_of(value) if attributes is None else attributes
    return new_instance, (type(value), *markers), attributes, None, None, put_attributes


def with_attributes(reduced: Reduced, attributes: dict[str, Any]) -> Reduced:
    """Return `reduced`, changed so that the loaded object also gets the attributes that its state leaves out."""
    make, arguments, state, items, pairs, set_state = (*reduced, None, None, None, None)[:6]
    extra = {name: part for name, part in attributes.items() if not (isinstance(state, dict) and name in state)}
    return (make, arguments, (state, set_state, extra), items, pairs, rebuild.fill) if extra else reduced


def keeping(pattern: str) -> Reducer:
    """Return a reducer that adds, to what a class pickles by itself, the attributes whose names match."""
    return lambda value: with_attributes(
        value.__reduce_ex__(5), {name: part for name, part in vars(value).items() if re.fullmatch(pattern, name)}
    )


def own_pickling(value: object) -> None:
    """Leave an object to its own pickling. To name this as its reducer says that its finalizer does no harm."""

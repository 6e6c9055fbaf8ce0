"""Saving a container without the few entries that cannot be saved, so that one bad entry does not cost the rest.

The container is never changed. A shallow copy without those entries is pickled in its place.
"""

import argparse
import collections
import copy
import types
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from ray_notebook.checkpoints import caveats, rebuild
from ray_notebook.checkpoints.serializers import refusals
from ray_notebook.checkpoints.serializers.credentials import is_credential, redact, repeats_any
from ray_notebook.checkpoints.serializers.flat import is_atom
from ray_notebook.host.text import clip, name_list

_MAX_OMITTED = 100
_MAX_DEPTH = 12
_SEQUENCES = (list, tuple, collections.deque)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)


@dataclass(frozen=True)
class Replacement:
    """The copy that is pickled in place of a container, and the caveat for each variable that holds it."""

    original: object  # Held, so that its id stays its own.
    copy: object
    caveat: str


class Omitter:
    """Finds the bad entries in a value, and adds a replacement for each container that directly holds some.

    `why_not` tries to pickle a value, while passing over the objects of the given ids, and returns why it cannot or "".
    """

    def __init__(
        self,
        replacements: dict[int, Replacement],
        why_not: Callable[[object, Collection[int]], str],
        secrets: Collection[str] | None,
    ) -> None:
        self._replacements = replacements
        self._why_not = why_not
        self._secrets = secrets
        self._open: set[int] = set()
        self._omitted = 0

    def mend(self, container: Any, path: str) -> bool:
        """Say whether `container` can be saved in part. It cannot if it is no container, or nothing would be left."""
        entries = _entries(container)
        if entries is None or len(self._open) >= _MAX_DEPTH:
            return False
        bad: dict[Any, str] = {}
        count = 0
        self._open.add(id(container))
        try:
            for key, item in entries:
                count += 1
                reason = self._reason(key, item)
                too_deep = "recursion" in reason.lower()
                if too_deep and type(item) is type(container):  # It is a chain, and its first link alone is of no use.
                    return False
                if reason and (too_deep or not self.mend(item, _path(container, path, key))):
                    bad[key] = reason
                    if self._omitted + len(bad) > _MAX_OMITTED:
                        return False
        finally:
            self._open.remove(id(container))
        if bad and len(bad) == count:
            return False
        if bad:
            self._omitted += len(bad)
            caveat = _caveat(container, path, bad)
            self._replacements[id(container)] = Replacement(container, _without(container, bad), caveat)
        return True

    def _reason(self, key: object, item: object) -> str:
        if self._secrets is not None and any(
            is_credential(name, text) or repeats_any(text, self._secrets) for name, text in ((key, item), (None, key))
        ):
            return refusals.CREDENTIAL
        parts = (part for part in (key, item) if not is_atom(part) and id(part) not in self._open)
        return next(filter(None, (self._why_not(part, self._open) for part in parts)), "")


def _entries(value: Any) -> Iterable[tuple[Any, object]] | None:
    kind = type(value)
    if any("__eq__" in vars(metaclass) for metaclass in type.mro(type(kind))[:-1]):  # `kind in ...` would run it.
        return None
    if kind in _MAPPINGS:
        return list(value.items())
    if kind in _SEQUENCES:
        return enumerate(value)
    if kind is set:
        return ((item, None) for item in value)
    plain = kind.__module__ == "__main__" and not refusals.has_own_pickling(kind) and not refusals.refusal(kind)
    if kind in (types.SimpleNamespace, argparse.Namespace) or (plain and _holds_only_attributes(kind)):
        return list(vars(value).items())
    return None


def _holds_only_attributes(kind: type) -> bool:
    return not any("__slots__" in vars(base) or base.__module__ == "builtins" for base in kind.__mro__[:-1])


def _without(container: Any, bad: Collection[Any]) -> object:
    kind = type(container)
    if kind in _SEQUENCES:
        items = [None if index in bad else item for index, item in enumerate(container)]
        return kind(items, container.maxlen) if kind is collections.deque else kind(items)
    if kind is set:
        return container.difference(bad)
    smaller = copy.copy(container) if kind in _MAPPINGS else rebuild.instance(kind)
    entries = smaller if kind in _MAPPINGS else vars(smaller)
    if kind not in _MAPPINGS:
        entries.update(vars(container))
    for key in bad:
        del entries[key]
    return smaller


def _path(container: object, path: str, key: object) -> str:
    if type(container) in (*_MAPPINGS, *_SEQUENCES, set):
        return f"{path}[{clip(redact(repr(key)), 40) if is_atom(key) else '...'}]"
    return f"{path}.{key}"


def _caveat(container: object, path: str, bad: dict[Any, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for key, reason in bad.items():
        by_reason.setdefault(reason, []).append(f"`{_path(container, path, key)}`")
    what = name_list([f"{name_list(places, 4)} ({reason})" for reason, places in by_reason.items()], 3)
    return caveats.missing_parts(what, len(bad), leaves_none=type(container) in _SEQUENCES)

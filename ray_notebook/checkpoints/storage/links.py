"""Pure functions that follow the links between a checkpoint's entries, and tell which differ. Nothing is unpickled."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping

from ray_notebook.checkpoints.storage.chunks import blob_size
from ray_notebook.checkpoints.storage.manifest import Entry
from ray_notebook.host.graphs import reachable


class Links:
    """Which entries of a checkpoint hold which others."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._holders: dict[str, list[str]] = {}
        for name, entry in entries.items():
            for other in entry.needs:
                self._holders.setdefault(other, []).append(name)

    def holders(self, name: str) -> list[str]:
        """Return the entries that name the value of `name`, or a part of it."""
        return self._holders.get(name, [])

    def with_holders(self, names: Iterable[str]) -> set[str]:
        """Return these names, and the entries that hold any of them, however indirectly."""
        return reachable(names, self.holders)

    def read_with(self, names: Iterable[str], read: Collection[str] = ()) -> set[str]:
        """Return these names and all that a save must read with them, leaving out what is `read` already."""

        def tied_to(name: str) -> list[str]:
            needs = self._entries[name].needs if name in self._entries else ()
            with_parts = (holder for holder in self.holders(name) if name in self._entries[holder].parts_of)
            return [other for other in (*needs, *with_parts) if other not in read]

        return reachable((name for name in names if name not in read), tied_to)

    def causes(self, name: str) -> set[str]:
        """Return the names whose `read_with` holds `name`."""
        return reachable([name], lambda each: (*self.holders(each), *self._entries[each].parts_of), self._entries)

    def seconds(self, names: Iterable[str]) -> float:
        """Return the processor time that reading these took last time."""
        return sum(self._entries[name].seconds for name in names if name in self._entries)


def needs_first(names: list[str], needs: Callable[[str], Iterable[str]], done: Container[str] = ()) -> list[str]:
    """Return these names and all that they need, each after its needs, without those that are `done`.

    Of the names, and of the needs of one, the last comes first.
    """
    order: dict[str, None] = {}
    opened: set[str] = set()
    stack = [name for name in names if name not in done]
    while stack:
        if stack[-1] in opened:
            order[stack.pop()] = None
        else:
            opened.add(stack[-1])
            stack += [other for other in needs(stack[-1]) if other not in opened and other not in done]
    return list(order)


def could_name(entries: Mapping[str, Entry], names: Iterable[str]) -> set[str]:
    """Return these names, and all that using their values could reach: what they hold, and their functions' globals."""
    return reachable(names, lambda name: (*entries[name].reads, *entries[name].needs) if name in entries else ())


def differing(one: Mapping[str, Entry], other: Mapping[str, Entry], *, ignore_looks: bool = False) -> set[str]:
    """Return the keys that only one side has, and those whose stored values may not be the same.

    An entry names an inner part of another by its place among the exports of that other. Merely showing a part adds it
    to those, so with `ignore_looks`, exports that have grown or shrunk are no difference.
    """

    def has_same_exports(key: str) -> bool:
        first, second = one[key].exports, other[key].exports
        return first == second or (ignore_looks and blob_size(first) != blob_size(second))

    def is_same(key: str) -> bool:
        first, second = one[key], other[key]
        if first.content() != second.content() or set(first.needs) != set(second.needs):
            return False
        return all(each in one and each in other and has_same_exports(each) for each in first.parts_of)

    return (one.keys() ^ other.keys()) | {key for key in one.keys() & other.keys() if not is_same(key)}


def with_sharers(sides: Iterable[Mapping[str, Entry]], keys: Iterable[str]) -> set[str]:
    """Return these keys, and all that must be loaded with them to share objects as they do on either side.

    To have the same class is not to share an object, since loading an instance uses the class that the kernel has.
    """
    neighbours: dict[str, list[str]] = {}
    for entries in sides:
        for key, entry in entries.items():
            for other in entry.needs:
                neighbours.setdefault(other, []).append(key)
                if other in entry.parts_of or not (other in entries and entries[other].is_class):
                    neighbours.setdefault(key, []).append(other)
    return reachable(keys, lambda key: neighbours.get(key, ()))

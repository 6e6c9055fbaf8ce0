"""Follows the edges of a graph."""

from collections.abc import Callable, Container, Iterable
from typing import TypeVar

T = TypeVar("T")


def reachable(roots: Iterable[T], neighbours: Callable[[T], Iterable[T]], among: Container[T] | None = None) -> set[T]:
    """Return the roots and all that they lead to, however indirectly. A node that is not `among` is passed over."""
    found: set[T] = set()
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node not in found and (among is None or node in among):
            found.add(node)
            waiting += neighbours(node)
    return found

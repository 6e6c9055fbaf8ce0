"""Knows which objects of Ray's object store this process is using. Nothing here imports Ray.

An array from `ray.get` lies in the store, as does whatever is made from it without a copy. Ray reuses that memory once
the last of them is dropped. A copy of the process shares the store, so the memory must be held while the copy reads it.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from ray_notebook.host.patches import Patches

# By id: the view through which each object was loaded. It lives for as long as any value uses the object's data.
_views: dict[int, weakref.ref[memoryview]] = {}
_holding: dict[int, list[object]] = {}  # By id: the list of each `hold` whose block is running.
_trackers: list[Patches] = []


def track(patches: Patches) -> None:
    """Note the objects that are loaded from now on, without holding or changing them."""
    module: Any = sys.modules["ray._private.serialization"]
    unpack = getattr(module, "unpack_pickle5_buffers", None)
    if unpack is None:
        return

    def unpack_and_note(data: Any) -> Any:
        view = memoryview(data)
        pickled, buffers = unpack(view)
        if buffers:
            # The callback has no Python frame, in which an interrupt would be lost.
            _views[id(view)] = weakref.ref(view, functools.partial(_views.pop, id(view)))
            for held in list(_holding.values()):
                held.append(data)
        return pickled, buffers

    patches.attribute(module, "unpack_pickle5_buffers", unpack_and_note)
    _trackers.append(patches)
    patches.on_undo(lambda: _trackers.remove(patches))


def is_tracking() -> bool:
    """Say whether `hold` knows of all the store's memory that is in use."""
    return bool(_trackers)


@contextlib.contextmanager
def hold() -> Iterator[list[object]]:
    """Give Ray's buffers for the objects that are in use at any moment of the block, as other threads may load more.

    Each buffer keeps its memory in the store, and no value of the user's.
    """
    buffers: list[object] = []
    _holding[id(buffers)] = buffers
    try:
        buffers += [view.obj for reference in list(_views.values()) if (view := reference()) is not None]
        yield buffers
    finally:
        del _holding[id(buffers)]

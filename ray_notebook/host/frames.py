"""Reads where a thread of this process is running."""

import sys
from collections.abc import Iterable
from types import FrameType

from ray_notebook.host.stack_agent import stack_from, without_collection


def frames_of(thread_id: int) -> list[FrameType]:
    """Return a thread's frames, innermost first."""
    return list(stack_from(without_collection(sys._current_frames).get(thread_id)))


def is_inside(frames: Iterable[FrameType], *packages: str) -> bool:
    """Return whether a frame belongs to a module of one of these packages."""
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{frame.f_globals.get('__name__')}.".startswith(prefixes) for frame in frames)

"""Reads where a thread of this process is running."""

import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from ray_notebook.host.stack_agent import of_all_threads


def frames_of(thread_id: int) -> list[FrameType]:
    """Return a thread's frames, innermost first."""
    frame = of_all_threads(sys._current_frames).get(thread_id)
    return [outer for outer, _ in traceback.walk_stack(frame)] if frame else []


def is_inside(frames: Iterable[FrameType], *packages: str) -> bool:
    """Return whether a frame belongs to a module of one of these packages."""
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{frame.f_globals.get('__name__')}.".startswith(prefixes) for frame in frames)

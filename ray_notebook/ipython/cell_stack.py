"""Tells from a cell's stack whether it is waiting for Ray."""

from types import FrameType

from ray_notebook.host.frames import is_inside


def waits_for_ray(frames: list[FrameType]) -> bool:
    """Return whether the running cell with these frames is inside Ray, or awaits something that may be a ref."""
    # A cell that awaits a ref has no frames at all: the kernel is back in its event loop.
    # IPython 7.34 to 9 runs a cell's code under `run_code`, so a loop below that frame is the cell's own.
    awaits = is_inside(frames[:1], "selectors") and all(frame.f_code.co_name != "run_code" for frame in frames)
    return awaits or is_inside(frames, "ray")

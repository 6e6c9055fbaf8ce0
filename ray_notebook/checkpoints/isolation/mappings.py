"""The memory that a copy of the kernel still shares with other processes, and the libraries that it has loaded."""

import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ray_notebook.engine import store_views

# For each kind of library that has a pool of threads: the calls, with their arguments, that make it use none.
_THREAD_POOLS = {
    "omp": (("omp_set_max_active_levels", 0),),
    "openblas": tuple(
        (f"{prefix}openblas_set_num_threads{suffix}", 1) for prefix in ("", "scipy_") for suffix in ("", "64_")
    ),
}


@dataclass(frozen=True)
class SharedRegion:
    """A range of addresses whose contents a copy does not freeze, because other processes see the same memory."""

    start: int
    end: int
    is_held: bool
    """It is the object store, and the kernel keeps the parts that it uses in place while a copy reads them."""


def shared_regions(lines: list[str] | None = None) -> list[SharedRegion]:
    """Return this process's writable shared mappings, or none where the system does not list them."""
    regions = []
    for line in _lines() if lines is None else lines:
        span, permissions = line.split(None, 2)[:2]
        if permissions.endswith("s") and "w" in permissions:
            start, end = (int(edge, 16) for edge in span.split("-"))
            # Ray 2.52 to 2.61 map the object store from files whose names hold this word.
            regions.append(SharedRegion(start, end, "plasma" in line and store_views.is_tracking()))
    return regions


def may_change(address: int, regions: list[SharedRegion]) -> bool:
    """Say whether a cell could change what a copy of the kernel sees at this address."""
    return any(region.start <= address < region.end and not region.is_held for region in regions)


def confine(own_memory: Collection[int]) -> list[SharedRegion]:
    """Make a copy safe for running the user's pickling code, and return its shared regions.

    Shared memory becomes read-only, except for the mappings that start at `own_memory`. So the copy cannot change a
    memmap, take a lock of `multiprocessing` or command a GPU. Libraries stop using their threads, which the copy lacks.
    """
    lines = _lines()
    regions = shared_regions(lines)
    protect = ctypes.CDLL(None).mprotect
    for region in regions:
        if region.start not in own_memory:
            protect(ctypes.c_void_p(region.start), ctypes.c_size_t(region.end - region.start), mmap.PROT_READ)
    for word, calls in _THREAD_POOLS.items():
        for path in {line.split(None, 5)[-1] for line in lines if word in line and word in line.rpartition("/")[2]}:
            for function, argument in calls:
                with contextlib.suppress(OSError, AttributeError):
                    getattr(ctypes.CDLL(path, os.RTLD_NOLOAD), function)(argument)
    return regions


def _lines() -> list[str]:
    return Path("/proc/self/maps").read_text(errors="replace").splitlines() if sys.platform == "linux" else []

"""Works out which processes of a container are the ones that NVML lists, since many drivers give the host's pids."""

import contextlib
import math
import os
import re
import time
from collections.abc import Collection, Mapping
from pathlib import Path

# Linux gives the host's own pid namespace this fixed number.
_HOST_NAMESPACE = "pid:[4026531836]"
# The bit of the flags in /proc/PID/stat that marks a fork which has run no other program.
_ONLY_FORKED = 0x40
_MAPPED_DEVICE = re.compile(rb" /dev/nvidia(\d+|-uvm)$", re.MULTILINE)
_RESCAN_S = 10


def has_own_pids() -> bool:
    """Return whether this process is in a pid namespace other than the host's."""
    return os.path.exists("/proc/self/ns/pid") and os.readlink("/proc/self/ns/pid") != _HOST_NAMESPACE


def processes_on(minor: int | None, proc: Path = Path("/proc")) -> set[int]:
    """Return the visible processes that have a CUDA context on /dev/nvidia`minor`, judged by what they have mapped.

    A process that has only counted the GPUs does not map the unified memory device. A fork may show its parent's
    mappings, but cannot use them.
    """
    forked_from = {}
    for folder in proc.glob("[0-9]*"):
        with contextlib.suppress(OSError):  # The process has ended, or is another user's.
            if {b"-uvm", str(minor).encode()} <= set(_MAPPED_DEVICE.findall((folder / "maps").read_bytes())):
                fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
                forked_from[int(folder.name)] = int(fields[1]) if int(fields[6]) & _ONLY_FORKED else None
    return {pid for pid, parent in forked_from.items() if parent not in forked_from}


def pair_up(
    listed: Collection[int], local: Collection[int], names: Mapping[int, str], known: Mapping[int, int]
) -> dict[int, int]:
    """Return the pid in this container for each of the `listed` pids whose process can be told.

    `local` are the processes here that use the GPU, and `known` is the previous result. What is left on both sides is
    paired if the numbers agree and all have one name. Both kinds of pid rise with time, so that is done in order.
    """
    pairs = {pid: known[pid] for pid in listed if known.get(pid) in local}
    pairs |= {pid: pid for pid in listed if pid in local and pid not in pairs and pid not in pairs.values()}
    unknown, unpaired = sorted(set(listed) - pairs.keys()), sorted(set(local) - set(pairs.values()))
    if len(unknown) == len(unpaired) and len({names.get(pid) for pid in unpaired}) == 1:
        pairs.update(zip(unknown, unpaired, strict=True))
    if not local:  # Nothing shows who uses the GPU, as on WSL. Newer drivers give the container's own pids.
        pairs = {pid: pid for pid in listed if pid in names}
    return pairs


class ContainerPids:
    """Translates the pids that NVML lists for one GPU. It remembers pairs, so that a newcomer is the only one left."""

    def __init__(self) -> None:
        self._pairs: dict[int, int] = {}
        self._listed: set[int] = set()
        self._scan_at = math.inf

    def translate(self, listed: Collection[int], minor: int | None, names: Mapping[int, str]) -> dict[int, int]:
        """Return the result of `pair_up`. Processes are read only after a change, or rarely while one is unknown."""
        if not has_own_pids():
            return {pid: pid for pid in listed}
        if set(listed) != self._listed or time.monotonic() > self._scan_at:
            self._listed, self._pairs = set(listed), pair_up(listed, processes_on(minor), names, self._pairs)
            self._scan_at = math.inf if len(self._pairs) == len(listed) else time.monotonic() + _RESCAN_S
        return self._pairs

"""The kernel's part in saving GPU memory: finding the blocks that are not stored yet, and copying only those.

If the host has room, they go into memory that the writer inherits and the kernel lets go of at once. Otherwise the
kernel writes them to disk itself, through a small buffer.
"""

import functools
import itertools
import logging
import os
import secrets
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ray_notebook.checkpoints import rebuild
from ray_notebook.checkpoints.devices import health
from ray_notebook.checkpoints.devices.memory import BLOCK_BYTES, Device, Memory
from ray_notebook.checkpoints.storage import committing, retention
from ray_notebook.checkpoints.storage.chunks import Chunks
from ray_notebook.host.files import read_json, write_json
from ray_notebook.host.limits import memory_usage
from ray_notebook.host.progress import ProgressLine
from ray_notebook.host.suppressed import log_error, logged
from ray_notebook.host.units import format_size

SMALL_BYTES = 64 << 10
"""Smaller memories are copied at each save, which costs less than checking them."""

_INDEX = "gpu-blocks.json"
_BUFFER_BLOCKS = 16
_BUFFER_BYTES = _BUFFER_BLOCKS * BLOCK_BYTES
_SPARE_BYTES = 1 << 30
# The fingerprints of one process mean nothing in another.
_PROCESS = secrets.token_hex(8)

_log = logging.getLogger(__name__)


@dataclass
class DeviceCopies:
    """What one save knows of GPU memory. It holds none of that memory."""

    small: dict[Hashable, bytes] = field(default_factory=dict)
    blocks: dict[Hashable, list[str]] = field(default_factory=dict)
    """The fingerprints of each larger memory."""
    on_host: dict[str, memoryview] = field(default_factory=dict)
    on_disk: dict[str, str] = field(default_factory=dict)
    """The chunk of each fingerprint. One that is in neither place is being stored by an earlier writer."""
    faults: dict[Hashable, str] = field(default_factory=dict)
    """Why a memory could not be read."""
    streamed: bool = False


@dataclass(frozen=True)
class Destination:
    """The store that a save writes to, and what the copier needs to know of the writers before it."""

    folder: Path
    root: Path | None
    budget: int | None
    earlier_folder: Path | None
    """The store of which `folder` will begin as a copy."""
    in_flight: Collection[str]
    """The fingerprints of the blocks that earlier writers are storing."""
    wait_for_writers: Callable[[], object]


@dataclass(frozen=True)
class _Run:
    """Adjacent blocks of one memory, which are read in one transfer."""

    memory: Memory
    start: int
    size: int
    fingerprints: list[str]

    def split(self, data: memoryview) -> Iterator[tuple[str, memoryview]]:
        """Yield each block's fingerprint with its part of `data`, which holds the whole run."""
        for index, fingerprint in enumerate(self.fingerprints):
            yield fingerprint, data[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES]


def read_index(folder: Path) -> dict[str, str]:
    """Return the chunks in `folder` that hold blocks of this kernel, by fingerprint. Some may have been deleted."""
    index = read_json(folder / _INDEX) or {}
    return dict(index.get(_PROCESS, {}))


def write_index(folder: Path, stored: Mapping[str, str]) -> None:
    """Add these blocks to the index, and drop those whose files are gone."""
    with logged(_log, "noting which blocks of GPU memory are stored", OSError):  # Then they are copied again.
        write_json(folder / _INDEX, {_PROCESS: _still_there(folder, read_index(folder) | dict(stored))})


def forget_index(folder: Path) -> None:
    """Have the next save copy every block."""
    (folder / _INDEX).unlink(missing_ok=True)


def host_room() -> int:
    """Return the bytes that a copy of GPU memory may take on the host."""
    usage = memory_usage()
    return max(usage.free - max(_SPARE_BYTES, usage.limit // 8), min(usage.free // 8, _BUFFER_BYTES))


def copy_changes(by_variable: Mapping[str, Sequence[Memory]], destination: Destination) -> DeviceCopies:
    """Return what the writer needs in order to store these memories."""
    return _Copier(by_variable, destination).copy() if any(by_variable.values()) else DeviceCopies()


class _Copier:
    """Prepares the GPU memory of one save. A memory that cannot be read costs only the variables that hold it."""

    def __init__(self, by_variable: Mapping[str, Sequence[Memory]], destination: Destination) -> None:
        self._by_variable = by_variable
        self._memories = {memory.key: memory for memories in by_variable.values() for memory in memories}
        self._destination = destination
        self._copies = DeviceCopies()

    def copy(self) -> DeviceCopies:
        destination, by_device = self._destination, dict[Device, list[Memory]]()
        for memory in self._memories.values():
            by_device.setdefault(memory.device, []).append(memory)
        for device, memories in by_device.items():
            self._look_at(device, memories)
        runs = self._changed(destination.in_flight)
        if _size_of(runs) > _BUFFER_BYTES and self._refuse_what_cannot_fit():
            runs = self._changed(destination.in_flight)
        if runs and _size_of(runs) > host_room():
            # They free their memory when they end, and would delete the files that no checkpoint names yet.
            destination.wait_for_writers()
            runs = self._changed(())
            if _size_of(runs) > host_room():
                self._stream(runs)
                return self._copies
        if runs:
            self._copy_to_host(runs)
        return self._copies

    def _look_at(self, device: Device, memories: list[Memory]) -> None:
        """Read the small memories of a device, and take the fingerprints of the others."""
        if not self._attempt(memories, lambda: health.wait_for(device)):
            return
        totals = itertools.accumulate(each.size if each.size < SMALL_BYTES else 0 for each in memories)
        small = [
            each
            for each, total in zip(memories, totals, strict=True)
            if each.size < SMALL_BYTES and (total < _BUFFER_BYTES or not each.size)
        ]
        try:
            self._read_small(device, small)
        except Exception as error:  # The device may be too full to join them, or one of them is at fault.
            log_error(_log, "reading small values from a GPU together", error)
            for memory in small:
                self._attempt([memory], functools.partial(self._read_alone, memory))
        done = self._copies.small.keys() | self._copies.faults.keys()
        if large := [memory for memory in memories if memory.key not in done]:
            try:
                fingerprints = device.fingerprints(large)
            except Exception as error:  # The device may be too full for the check. Copying needs no memory there.
                log_error(_log, "checking GPU memory for changes", error)
                fingerprints = [[secrets.token_hex(16) for _ in memory.block_sizes()] for memory in large]
            self._copies.blocks |= zip([memory.key for memory in large], fingerprints, strict=True)

    def _read_small(self, device: Device, memories: list[Memory]) -> None:
        self._copies.small |= zip([memory.key for memory in memories], device.read_all(memories), strict=True)

    def _read_alone(self, memory: Memory) -> None:
        self._copies.small[memory.key] = memory.read()

    def _changed(self, in_flight: Collection[str]) -> list[_Run]:
        """Note which blocks are on disk, and return the others, each content once."""
        copies, destination = self._copies, self._destination
        if not copies.blocks:
            return []
        folder = destination.earlier_folder or destination.folder
        copies.on_disk = _still_there(folder, read_index(folder))
        seen, runs = {*copies.on_disk, *in_flight}, []

        def is_new(block: tuple[int, str]) -> bool:
            count = len(seen)
            seen.add(block[1])
            return len(seen) > count

        for key, fingerprints in copies.blocks.items():
            memory = self._memories[key]
            for new, group in itertools.groupby(enumerate(() if key in copies.faults else fingerprints), is_new):
                while new and (blocks := list(itertools.islice(group, _BUFFER_BLOCKS))):
                    start = blocks[0][0] * BLOCK_BYTES
                    size = min(len(blocks) * BLOCK_BYTES, memory.size - start)
                    runs.append(_Run(memory, start, size, [fingerprint for _, fingerprint in blocks]))
        return runs

    def _refuse_what_cannot_fit(self) -> bool:
        """Spare the user a copy of what is over the disk budget, and say whether anything is."""
        destination, copies = self._destination, self._copies
        if destination.root is None:
            return False
        budget = retention.budget_of(destination.root) if destination.budget is None else destination.budget
        room = retention.room_for(destination.folder, destination.root, budget)
        sizes = {name: {each.key: each.size for each in memories} for name, memories in self._by_variable.items()}
        accepted: dict[Hashable, int] = {}
        for own in sorted(sizes.values(), key=lambda own: sum(own.values())):
            more = sum(size for key, size in own.items() if key not in accepted)
            if more <= room:
                accepted |= own
                room -= more
        refused = copies.blocks.keys() - accepted.keys()
        copies.faults |= dict.fromkeys(refused, over_budget(budget))
        return bool(refused)

    def _copy_to_host(self, runs: list[_Run]) -> None:
        try:
            rest = rebuild.fresh_memory(_size_of(runs))
        except OSError as error:  # This host promises no more memory.
            log_error(_log, "making room for a copy of GPU memory", error)
            self._destination.wait_for_writers()
            self._stream(self._changed(()))
            return
        for run in runs:
            data, rest = rest[: run.size], rest[run.size :]
            if self._attempt([run.memory], functools.partial(run.memory.read_into, run.start, data)):
                self._copies.on_host.update(run.split(data))

    def _stream(self, runs: list[_Run]) -> None:
        copies, chunks = self._copies, Chunks(self._destination.folder)
        if root := self._destination.root:
            chunks.before_write = functools.partial(committing.make_room, root)
        buffer = memoryview(bytearray(max((run.size for run in runs), default=0)))
        copies.streamed, done, total = True, 0, format_size(_size_of(runs))

        files_before = set(os.listdir(chunks.folder))

        def store(run: _Run) -> None:
            run.memory.read_into(run.start, buffer[: run.size])
            for fingerprint, block in run.split(buffer[: run.size]):
                copies.on_disk[fingerprint] = chunks.put(block)

        with ProgressLine(every_s=0.25) as line:
            for run in runs:
                if threading.current_thread() is threading.main_thread():  # Any other has no cell to print under.
                    line.show(f"Saving GPU memory straight to disk, as RAM is short: {format_size(done)} of {total}")
                self._attempt([run.memory], functools.partial(store, run))
                done += run.size
        if not copies.faults.keys().isdisjoint(run.memory.key for run in runs):
            # If the disk is full, the parts of what is not saved must make room for the checkpoint.
            whole = (blocks for key, blocks in copies.blocks.items() if key not in copies.faults)
            chunks.keep_only(files_before | {copies.on_disk.get(block, "") for blocks in whole for block in blocks})

    def _attempt(self, memories: list[Memory], work: Callable[[], None]) -> bool:
        """Do work on these memories of one device, or note why they cannot be saved. Say whether it was done."""
        faults = self._copies.faults
        if memories[0].key in faults:
            return False
        try:
            work()
        except Exception as error:
            log_error(_log, "reading GPU memory", error)
            faults |= dict.fromkeys((memory.key for memory in memories), health.explain(memories[0].device, error))
            return False
        return True


def over_budget(budget: int) -> str:
    """Return why a value that is too large for the disk budget is not saved."""
    return (
        f"it does not fit in the disk budget of {format_size(budget)}; "
        f"raise {retention.BUDGET_VARIABLE}, or free space with `%ray_state forget --all`"
    )


def _size_of(runs: list[_Run]) -> int:
    return sum(run.size for run in runs)


def _still_there(folder: Path, index: dict[str, str]) -> dict[str, str]:
    files = set(os.listdir(Chunks(folder).folder)) if index else set()
    return {fingerprint: chunk for fingerprint, chunk in index.items() if chunk in files or chunk.startswith(":")}

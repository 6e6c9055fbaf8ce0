"""Where a save runs: in a copy of the kernel that outlives it, or in the kernel on hosts that cannot make one.

The copy, called the writer, only watches. A copy of the writer does the pickling, so that a value which hangs or
crashes it can be left out, and the rest saved from the very same moment.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import resource
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from ray_notebook.checkpoints.crash_markers import CrashMarker
from ray_notebook.checkpoints.devices import loading
from ray_notebook.checkpoints.error_text import describe
from ray_notebook.checkpoints.isolation import mappings, process_copy, watchdog
from ray_notebook.checkpoints.isolation.watchdog import Died, ProgressBoard
from ray_notebook.checkpoints.load import trial
from ray_notebook.checkpoints.reports import Progress
from ray_notebook.checkpoints.save import plan
from ray_notebook.checkpoints.save.builder import CheckpointBuilder, SaveHooks, SaveRequest
from ray_notebook.checkpoints.save.failures import HUNG, SaveFailure
from ray_notebook.checkpoints.serializers import arrays
from ray_notebook.checkpoints.serializers.refusals import NoRoom, Refused, Unprepared
from ray_notebook.checkpoints.storage import store, verdicts
from ray_notebook.checkpoints.storage.links import Links
from ray_notebook.checkpoints.storage.manifest import EXCLUDED
from ray_notebook.engine import store_views
from ray_notebook.host.files import write_json
from ray_notebook.host.limits import memory_usage

# A writer gives up when less memory than this is free: the first while a cell runs, and the second between cells.
_FLOOR_BESIDE_A_CELL_BYTES = 150 << 20
_FLOOR_BYTES = 30 << 20
# A value that stopped the process is tried again only in the background, at the pace of one that takes this long.
_AFTER_A_DEATH_S = 1.0
SHORT_OF_MEMORY = "memory ran short"


class CellCounter:
    """A number in shared memory, by which a copy of the kernel sees whether the kernel has begun another cell."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 8)
        self._count = ctypes.c_int64.from_buffer(self._memory)

    def read(self) -> int:
        """Return how many cells have begun."""
        return self._count.value

    def advance(self) -> None:
        """Note that a cell begins."""
        self._count.value += 1


class ExtraSteps:
    """What the process that saves does besides. Each method does nothing until it is overridden."""

    def before_save(self, request: SaveRequest) -> None:
        """Prepare the store. No other writer is at work in it."""

    def after_commit(self, request: SaveRequest) -> dict[str, Any]:
        """Return fields to add to the outcome, or to replace in it."""
        return {}


class SaveProcess:
    """The kernel's handle on one writer, which starts its work when the `earlier` ones have ended."""

    def __init__(
        self,
        request: SaveRequest,
        earlier: Sequence["SaveProcess"],
        cells: CellCounter,
        hang_s: float,
        steps: ExtraSteps,
    ) -> None:
        self.number = request.number
        self.background = request.background
        self.board = ProgressBoard()
        self.cancelled = False
        self.started_at = time.monotonic()
        before = [process._copy.pipe for process in earlier]
        began = cells.read()
        writer = _Writer(request, self.board, lambda: cells.read() == began, hang_s, steps)
        with process_copy.for_copies_only(store.hold_writer_lock(request.store)) as lock, store_views.hold() as in_use:
            # Ray reuses its memory once the kernel drops it. The writer also reads what earlier saves fetched.
            self._held = [*request.earlier, request.prefetched, in_use]
            self._copy: process_copy.ProcessCopy = process_copy.start_copy(
                lambda _: writer.run(before), [lock, *before]
            )

    def wait(self, timeout_s: float) -> bool:
        """Wait for the writer to end, and say whether it has."""
        return self._copy.is_readable(timeout_s)

    def cancel(self) -> None:
        """End the writer. The checkpoint that it has not committed is never seen."""
        self.cancelled = True
        self._copy.kill()

    def close(self) -> None:
        """Release what is left of a writer that has ended."""
        self._copy.reap()


def save_here(
    request: SaveRequest, hang_s: float, progress: Progress | None = None, steps: ExtraSteps | None = None
) -> dict[str, Any]:
    """Save in this process, and return the outcome."""
    board, marker = ProgressBoard(), CrashMarker(request.store, "saving")
    hooks = SaveHooks(board, on_foreign=lambda name: marker.mark(name) if name else marker.clear())
    if progress:
        hooks.on_tick = lambda: progress(f"Saving {board.name}", board.done, 0)
    try:
        steps = steps or ExtraSteps()
        steps.before_save(request)
        with watchdog.alarm(board, hang_s):
            outcome = _commit(request, hooks)
        outcome |= steps.after_commit(request)
    except Exception as error:
        outcome = {"problem": problem(error)}
    finally:
        marker.close()
    return _record(request, outcome)


def problem(error: BaseException) -> str:
    """Return the words for an error that stopped a whole save."""
    return error.strerror if isinstance(error, OSError) and error.strerror else describe(error)


class _Writer:
    """The work of the copy that watches a save."""

    def __init__(
        self,
        request: SaveRequest,
        board: ProgressBoard,
        same_cell: Callable[[], bool],
        hang_s: float,
        steps: ExtraSteps,
    ) -> None:
        self._request = request
        self._board = board
        self._same_cell = same_cell
        self._steps = steps
        self._hang_s = hang_s

    def run(self, before: list[int]) -> None:
        """Wait for the earlier writers, save, and start the trials that the checkpoint calls for."""
        watchdog.still_watching()
        process_copy.give_way_to_kernel()
        outcome = None
        try:
            for pipe in before:
                while not process_copy.wait_for_pipe(pipe, watchdog.POLL_S):
                    self._check_memory()
            self._steps.before_save(self._request)
            while outcome is None:
                outcome = self._attempt()
            if "problem" not in outcome:
                outcome |= self._steps.after_commit(self._request)
        except MemoryError:
            outcome = {"problem": SHORT_OF_MEMORY}
        except Exception as error:
            outcome = {"problem": problem(error)}
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        _record(self._request, outcome | {"seconds": sum(usage.ru_utime + usage.ru_stime for usage in usages)})
        if outcome.get("untried"):
            trial.start(self._request.store, self._hang_s)

    def _attempt(self) -> dict[str, Any] | None:
        """Return the outcome, or None if one value stopped the work. The next attempt leaves that value out."""
        board, request = self._board, self._request
        try:
            return dict(watchdog.run_watched(self._save, board, self._hang_s, self._check_memory))
        except (Died, MemoryError) as error:
            if not isinstance(error, Died) or error.returncode == -signal.SIGKILL:
                # While a cell runs, this copy's own memory is what the kernel needs.
                if request.background or not self._same_cell() or not board.name:
                    raise MemoryError from None
                failure = SaveFailure("there was too little free memory to read it", True, seconds=_AFTER_A_DEATH_S)
            elif error.deadlocked:
                reason = "its pickling waits for another thread, which the process that saves it does not have"
                failure = SaveFailure(reason, True, retry=True, seconds=_AFTER_A_DEATH_S)
            elif error.returncode is None:
                failure = HUNG
            else:
                failure = SaveFailure(f"the process that was saving it {error}", True, seconds=_AFTER_A_DEATH_S)
            if not board.name or board.name in request.failures:
                return {"problem": f"the writer {error}", "passing": True}
            request.failures[board.name] = failure
            return None

    def _check_memory(self) -> None:
        watchdog.still_watching()
        if memory_usage().free < (_FLOOR_BYTES if self._same_cell() else _FLOOR_BESIDE_A_CELL_BYTES):
            raise MemoryError

    def _save(self) -> dict[str, Any]:
        os.nice(10)
        regions = mappings.confine([self._board.address])
        hooks = SaveHooks(self._board, _isolate, functools.partial(self._is_shared_memory, regions))
        return _commit(self._request, hooks)

    def _is_shared_memory(self, regions: list[mappings.SharedRegion], view: memoryview) -> bool:
        """A copy does not freeze shared memory. What was read from there counts only if no cell has run since."""
        is_shared = mappings.may_change(arrays.buffer_address(view), regions)
        if is_shared and not self._same_cell():
            raise Unprepared("it lies in shared memory, which the next cell may have changed")
        return is_shared


def _commit(request: SaveRequest, hooks: SaveHooks) -> dict[str, Any]:
    """Save, and return what the kernel should know of the checkpoint."""
    checkpoint = CheckpointBuilder(request, hooks).commit()
    entries = {name: checkpoint.entries[name] for name in checkpoint.names()}
    troubled = (
        checkpoint.variable(name)
        for name, entry in entries.items()
        if (entry.reason or entry.caveats or entry.failure) and entry.reason != EXCLUDED and not entry.pending
    )
    loud = [variable for variable in troubled if not variable.quiet]
    trials: dict[str, list[str]] = {}
    for name, entry in entries.items():
        if entry.trial and not entry.reason:
            trials.setdefault(entry.trial, []).append(name)
    found = {key: verdicts.read(request.store, key) for key in trials}
    links = Links(checkpoint.entries)
    return {
        "unsaved": {variable.name: variable.reason for variable in loud if not variable.saved},
        "caveats": {variable.name: variable.caveat for variable in loud if variable.saved},
        "trials": {key: trials[key] for key, verdict in found.items() if verdict is None or verdict.caveats},
        "untried": None in found.values(),
        "retry": [name for name, entry in entries.items() if entry.retry],
        "pending": [name for name, entry in entries.items() if entry.pending],
        "prepared": [name for name, entry in entries.items() if entry.prepared],
        "on_gpu": {name: [*links.causes(name)] for name, entry in entries.items() if loading.__name__ in entry.modules},
        "unread": [asdict(batch) for batch in plan.background_batches(checkpoint.entries)],
        "variables": len(entries),
    }


def _isolate(work: Callable[[], Any]) -> Any:
    try:
        return watchdog.run_in_copy(work)
    except Died:
        os.kill(os.getpid(), signal.SIGKILL)  # Only a want of memory ends this work, so report it as that.
    except RuntimeError as error:
        kind, _, message = str(error).partition(": ")
        raise (NoRoom if kind.endswith("NoRoom") else Refused)(message or kind) from None


def _record(request: SaveRequest, outcome: dict[str, Any]) -> dict[str, Any]:
    outcome["number"] = request.number
    with contextlib.suppress(OSError):  # The kernel takes a missing outcome for a failed save.
        write_json(request.store / store.OUTCOME, outcome)
    return outcome

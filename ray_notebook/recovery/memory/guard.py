"""The service that watches a running cell's memory, stops the cell, and frees what it held."""

import gc
import logging
import os
import sys
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING

from ray_notebook.checkpoints import cell_names
from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.host import heap
from ray_notebook.host.suppressed import logged
from ray_notebook.host.text import name_list
from ray_notebook.host.units import format_size
from ray_notebook.recovery.cell_events import RunningCell
from ray_notebook.recovery.faults import tell
from ray_notebook.recovery.memory import holders, rules
from ray_notebook.recovery.memory.interruption import MainThreadCall, safe_frames
from ray_notebook.recovery.memory.readings import KernelMemory, has_copies
from ray_notebook.recovery.memory.rules import Reading
from ray_notebook.recovery.services import KernelParts, KernelService

if TYPE_CHECKING:
    from ray_notebook.cluster.options import StartOptions

_log = logging.getLogger(__name__)

_KEPT_READINGS = 200
_WAIT_FOR_COPIES_S = 120.0
_WORTH_NAMING_BYTES = 20_000_000


class MemoryGuard(KernelService):
    """Raises `MemoryError` in a cell when the kernel's growth has nearly reached the limit on memory.

    While a cell runs, a thread looks at the kernel's size. Only when that has changed does it have the main thread
    read the limits and decide, so the cell cannot grow during the decision. Between cells the thread is blocked.
    """

    def __init__(self, kernel: KernelParts) -> None:
        super().__init__(kernel)
        self._pid = os.getpid()
        self._memory: KernelMemory | None = None
        self._thread: threading.Thread | None = None
        self._call = MainThreadCall(self._check)
        self._cell_runs = threading.Event()
        self._readings: list[Reading] = []
        """The running cell's readings. There are none until the kernel's size changes, since each takes a while."""
        self._last = Reading(0, 0, 0, "")
        self._read_at = 0.0
        self._size_at_start = 0
        self._wait_left_s = 0.0
        self._message: str | None = None
        """The text of the last error that was raised in this cell. The error itself would hold the memory."""
        self._names: set[str] = set()
        """The global names that the stopped code uses."""
        self._cell_before: int | None = None
        """The number of the last cell that ended."""

    def configure(self, options: "StartOptions") -> None:
        """Turn the guard on or off, from the running cell onwards."""
        if options.no_memory_guard or sys.platform != "linux":
            self.close()
        elif self._memory is None:
            self._memory = KernelMemory()
            self._last = self._memory.read()
            self._cell_runs = threading.Event()
            self._thread = threading.Thread(
                target=self._watch, args=(self._memory, self._cell_runs), name="ray-notebook-memory", daemon=True
            )
            self._thread.start()
            if self.kernel.events.running is not None:
                self.cell_started(self.kernel.events.running)

    def cell_started(self, cell: RunningCell) -> None:
        """Note the kernel's size, and wake the thread."""
        if self._memory is not None:
            self._readings, self._size_at_start = [], self._memory.size()
            self._wait_left_s, self._message, self._names = _WAIT_FOR_COPIES_S, None, set()
            self._cell_runs.set()

    def cell_ending(self, cell: RunningCell) -> None:
        """Stop watching. If the cell was stopped, free its memory before the save makes a copy of the kernel."""
        self._cell_runs.clear()
        self._call.cancel_repeat()
        if self._memory is None or self._message is None:
            return
        # The cell's own result lacks an error that was shown inside it, as under %%capture.
        errors = holders.chain(getattr(sys, "last_value", None))
        if not any(type(error) is MemoryError and error.args == (self._message,) for error in errors):
            heap.trim()  # The cell caught the error. What it has freed since is of no use to Ray until it is returned.
            return
        before = self._memory.size()
        for error in errors:
            holders.clear_frames(error)
        gc.collect()
        heap.trim()
        after = self._memory.size()
        shell = self.kernel.shell
        variables = Variables(shell.user_ns, lambda: shell.user_ns_hidden)
        sizes = {}
        for name, value in variables.among(self._names | cell_names.words(cell.source)).items():
            with logged(_log, "estimating a variable's size"):
                sizes[name] = min(holders.estimate_size(value), after)
        tell(describe_outcome(before - after, after - self._size_at_start, sizes))
        tell(describe_changes(self._cell_before if self.kernel.autosave.why_not_saving is None else None))

    def cell_finished(self, cell: RunningCell, error: BaseException | None) -> None:
        """Note which cell to go back to if the next one is stopped."""
        self._cell_before = cell.number

    def close(self) -> None:
        """End the thread."""
        self._call.cancel_repeat()
        memory, self._memory = self._memory, None
        if memory is not None and self._thread is not None:
            self._cell_runs.set()
            self._thread.join()
            memory.close()

    def _watch(self, memory: KernelMemory, cell_runs: threading.Event) -> None:
        while cell_runs.wait() and self._memory is memory:
            size = memory.size()
            if self._readings:
                due = rules.needs_reading(self._last, time.monotonic() - self._read_at, size)
            else:
                due = max(abs(size - self._size_at_start), abs(size - self._last.kernel)) > rules.LEAST_CHANGE
            if due:
                self._call.request()
            time.sleep(rules.pause_s(self._last, size))

    def _check(self, frame: FrameType) -> MemoryError | None:
        """Take a reading in the main thread, which is at `frame`. Return the error to raise there, if any."""
        memory = self._memory
        if memory is None or os.getpid() != self._pid or not self._cell_runs.is_set():
            return None
        with logged(_log, "checking the kernel's memory"):
            reading = memory.read()
            self._readings = self._readings or [rules.before_growth(reading, self._size_at_start)]
            if rules.must_stop([*self._readings, reading]):
                frames = safe_frames(frame, self.kernel.shell.user_global_ns)
                # IPython cannot show an error from an instruction that has no line, such as some jumps in Python 3.11.
                if not frames or frames[0] is not frame or frame.f_lineno is None:
                    self._call.repeat_in(frames)
                    return None
                reading = self._read_without_copies(memory)
                if rules.must_stop([*self._readings, reading]):
                    # Much memory may be garbage, such as a model that was replaced. Python collects by count, not size.
                    if gc.isenabled():
                        gc.collect()
                    heap.trim()
                    collected = memory.read()
                    if collected.free < 2 * rules.reserve([*self._readings, reading]):
                        return self._stop(reading, frames)
                    reading = collected
            first, *later = self._readings
            self._readings = [first, *later[-_KEPT_READINGS:], reading]
            self._last, self._read_at = reading, time.monotonic()
        return None

    def _read_without_copies(self, memory: KernelMemory) -> Reading:
        """Hold the cell until the saves that are under way have ended or have left room, and return a reading."""
        while True:
            began, waiting = time.monotonic(), self._wait_left_s > 0 and has_copies()
            reading = memory.read()
            if not waiting or reading.free >= rules.reserve([*self._readings, reading]):
                return reading
            time.sleep(0.05)
            self._wait_left_s -= time.monotonic() - began

    def _stop(self, reading: Reading, frames: list[FrameType]) -> MemoryError:
        _log.debug("Stopping a cell at %d bytes, with %d free", reading.kernel, reading.free)
        # A cell that catches the error is treated as one that starts here.
        self._readings, self._last, self._read_at = [reading], reading, time.monotonic()
        namespace = self.kernel.shell.user_global_ns
        self._names.update(name for frame in frames if frame.f_globals is namespace for name in frame.f_code.co_names)
        self._message = describe_stop(reading, self._size_at_start)
        return MemoryError(self._message)


def describe_stop(reading: Reading, size_at_start: int) -> str:
    """Return the message of the error."""
    return (
        "ray-notebook stopped this cell before Linux could kill the kernel for lack of memory. "
        f"The kernel grew from {format_size(size_at_start)} to {format_size(reading.kernel)}, which left "
        f"{format_size(reading.free)} of the {format_size(reading.limit)} set by {reading.source}. "
        "Work on less data at a time. To let cells run up to the limit, run %ray_start --no-memory-guard."
    )


def describe_changes(cell_before: int | None) -> str:
    """Return the warning that a stopped cell is half done, with the way back if `cell_before` was saved."""
    warning = "Unlike a crash, this error keeps what the cell had changed so far, such as a model that it was training."
    if cell_before is None:
        return warning
    return f"{warning} To put the variables back before you run it again, run: %ray_state restore --cell {cell_before}"


def describe_outcome(freed: int, still_held: int, sizes: dict[str, int]) -> str:
    """Return what was freed after a stopped cell, and which of the variables with these `sizes` hold the rest."""
    sentences = []
    if freed >= _WORTH_NAMING_BYTES:
        sentences.append(f"Freed {format_size(freed)} that the stopped code held, so %debug cannot show its variables.")
    if still_held >= max(_WORTH_NAMING_BYTES, freed / 5):
        sentences.append(f"The kernel still holds {format_size(still_held)} more than before this cell.")
        large = sorted((name for name in sizes if sizes[name] >= still_held / 10), key=lambda name: -sizes[name])[:4]
        if large:
            listed = name_list([f"{name} (about {format_size(sizes[name])})" for name in large], 4)
            noun = "variable is" if len(large) == 1 else "variables are"
            sentences.append(f"The cell's largest {noun} {listed}. To free that, run: del {', '.join(large)}")
        else:
            sentences.append("Delete the variables that you no longer need; %ray_state lists them with their sizes.")
    return " ".join(sentences) or "The kernel is back to about the size that it had before this cell."

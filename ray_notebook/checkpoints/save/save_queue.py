"""The saves that one kernel has begun: when and where each runs, and what the kernel learns from it."""

import collections
import logging
import mmap
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints import cell_names
from ray_notebook.checkpoints.cell_names import EVERYTHING
from ray_notebook.checkpoints.devices import copier, health
from ray_notebook.checkpoints.devices.copier import DeviceCopies
from ray_notebook.checkpoints.isolation import process_copy, watchdog
from ray_notebook.checkpoints.notices import Notices
from ray_notebook.checkpoints.reports import Cell, Progress
from ray_notebook.checkpoints.save import save_process
from ray_notebook.checkpoints.save.background import SHARE_OF_A_CORE, BackgroundSchedule
from ray_notebook.checkpoints.save.builder import CheckpointBuilder, SaveHooks, SaveRequest
from ray_notebook.checkpoints.save.failures import SaveFailure
from ray_notebook.checkpoints.save.plan import Batch
from ray_notebook.checkpoints.save.prefetch import Prefetched, Prefetcher
from ray_notebook.checkpoints.save.save_process import CellCounter, ExtraSteps, SaveProcess
from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.checkpoints.storage import manifest, store
from ray_notebook.checkpoints.storage.manifest import Checkpoint
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.files import read_json, write_json
from ray_notebook.host.limits import memory_usage
from ray_notebook.host.suppressed import log_error, logged

# Behind the save that runs, those of the last two cells wait, so that an undo can still take back exactly one.
_WAITING = 2
# While the queue is this short and this quick, every save waits, so that each cell can be gone back to.
_QUICK_QUEUE, _QUICK_QUEUE_S = 20, 2.0
_RETRIES = 2
_SPARE_BYTES = 300 << 20
_REFS_POLL_S = 1.0
_SLOWEST_REFS_POLL_S = 10.0
_CRASHED_THE_KERNEL = SaveFailure("saving it crashed the kernel; `%ray_state save` tries again")

_log = logging.getLogger(__name__)


class SaveQueue:
    """Starts saves, and follows them to their end. The Checkpointer holds its lock around every call.

    When saves fall behind the cells, some that have not started are dropped, and the next covers their cells.
    """

    def __init__(
        self, folder: Path, variables: Variables, *, root: Path | None, budget: int | None, fork: bool, hang_s: float
    ) -> None:
        self.prefetcher = Prefetcher(variables)
        self.notices = Notices(folder)
        self.cell = Cell(None, "", time.time())
        self.processes: list[SaveProcess] = []
        self.modules = variables.modules_used_so_far()
        self.excluded: set[str] = set()
        self.included: set[str] = set()
        self.suspects: set[str] = set()  # Saving these in the kernel has killed it.
        self.problem: str | None = None
        self.untried = False  # The last checkpoint holds a kind of value that had not had its trial.
        self.outcome: dict[str, Any] = {}  # Of the last save that has ended.
        self._steps = ExtraSteps()
        self.folder = folder
        self._variables = variables
        self._limits: dict[str, Any] = {"root": root, "budget": budget}
        self._fork = fork
        self._hang_s = hang_s
        self._number = store.last_number(folder)
        self._cells = CellCounter()
        self._named: dict[str, int] = {}  # The last save before which a cell used each name.
        self._uncommitted: dict[int, Prefetched] = {}
        self._in_flight: dict[int, set[str]] = {}  # By save: the blocks of GPU memory that only its writer holds.
        self._gpu_error_told = False
        self._next_cell_waits_for = 0  # The number of a save that reads shared memory.
        self._waited_for: set[str] = set()
        self._retry: set[str] = set()
        self._tries: collections.Counter[str] = collections.Counter()
        self._pending: set[str] = set()
        self._refs_due_at = 0.0
        self._background = BackgroundSchedule(time.monotonic())

    def before_cell(self, progress: Progress | None) -> None:
        """Wait for the writers if the cell could change what they read, or need the memory that they keep."""
        self.collect()
        self.retry(progress)
        if self.processes and self._must_wait():
            for process in self.processes:
                if process.background:
                    process.cancel()
            try:
                self.wait(None, progress)
            except KeyboardInterrupt:
                self.cancel()
        self._cells.advance()

    def after_cell(self, cell: Cell, text: str) -> None:
        """Start the save of the state that a cell has left."""
        self.cell = cell
        store.log_cell(self.folder, self._number + 1, cell)
        names = cell_names.words(text)
        # The history of outputs holds the values of variables under other names.
        if any(map(cell_names.HISTORY.fullmatch, names - {"_"})):
            names.add(EVERYTHING)
        self.modules |= cell_names.module_names(text)
        self._tries.clear()
        self._start(names, self._with_finished_refs())
        self._report_gpu_error()
        self.notices.of_values(
            self._variables.among(names - self.excluded - self.included), self.prefetcher.actors, self._number
        )

    def during_cell(self, cell: Cell, names: set[str], steps: ExtraSteps) -> None:
        """Start a save of a cell that goes on, and wait for it if the cell's work could spoil it or need its memory."""
        self.cell, self._steps = cell, steps
        self._tries.clear()
        retry, self._retry = self._retry, set()
        self._start(names, retry | self._with_finished_refs())
        while self.processes and self._must_wait():
            self.wait(None)
            self.retry()
        self._cells.advance()

    def for_running_cell(self, variables: Variables) -> "SaveQueue":
        """Return a queue for the saves of the running cell, whose store will begin as a copy of this one."""
        folder = self.folder / store.RUNNING
        queue = SaveQueue(folder, variables, **self._limits, fork=self._fork, hang_s=self._hang_s)
        queue.excluded, queue.included, queue.suspects = self.excluded, self.included, self.suspects
        queue.modules |= self.modules
        queue._named = dict.fromkeys(self._named, 1)
        queue.prefetcher.learn_from(self.prefetcher)
        return queue

    @property
    def wants_retry(self) -> bool:
        """Whether the last save fell short in a way that another may mend."""
        return bool(self._retry)

    def save_everything(self, progress: Progress | None) -> None:
        """Start a save that reads every variable, checks the stored files, and tries again whatever has failed."""
        self.suspects.clear()
        self._tries.clear()
        self.prefetcher.fetch_again()
        copier.forget_index(self.folder)
        self._start({EVERYTHING}, thorough=True, progress=progress)

    def retry(self, progress: Progress | None = None) -> bool:
        """Start a save if the last one fell short in a way that another may mend, and say whether it did."""
        names, self._retry = self._retry, set()
        if names:
            self._tries.update(names)
            self._start(set(), read_too=names, progress=progress)
        return bool(names)

    def work_while_idle(self) -> float | None:
        """Start the save that is due, if any. Returns the seconds until the next may be, or None for never."""
        self._report_gpu_error()
        now = time.monotonic()
        if self.retry():
            return 0
        if names := self._with_finished_refs():
            self._start(set(), read_too=names)
            return 0
        if self._can_copy() and (batch := self._background.take(now)):
            self._start(set(), read_too=batch, background=True)
            return 0
        waits = [self._background.due_in(now) if self._can_copy() else None]
        waits += [self._refs_due_at - now] if self._pending else []
        return min((wait for wait in waits if wait is not None), default=None)

    def draft(self, names: set[str]) -> Checkpoint:
        """Return these variables as they are now, with the values of refs that the last save stored."""
        values, board = self._variables.among(names), watchdog.ProgressBoard()
        namespace, prefetched = self._variables.namespace, self.prefetcher.recall(values)
        request = SaveRequest(self.folder, self._number + 1, self.cell, namespace, values.copy, prefetched)
        request.whole_values, request.included = True, self.included
        with watchdog.alarm(board, self._hang_s):
            return CheckpointBuilder(request, SaveHooks(board)).draft()

    def read_everything_next(self) -> None:
        """Have the next save read every variable, because something besides a cell has changed them or the store."""
        self._named[EVERYTHING] = self._number + 1
        self.prefetcher.fetch_again()

    def forget(self) -> None:
        """End all writers, and drop all plans for saves between cells."""
        self.cancel()
        self._retry, self._pending, self._background.batches = set(), set(), []
        self.read_everything_next()

    def wait(self, timeout_s: float | None, progress: Progress | None = None) -> bool:
        """Wait for the saves that have begun, and say whether they ended in time."""
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while self.processes:
            first = self.processes[0]
            if first.wait(min(0.1, deadline - time.monotonic())):
                self.collect()
            elif time.monotonic() >= deadline:
                return False
            elif progress:
                progress(f"Saving {first.board.name}".strip(), first.board.done, 0)
        return True

    def cancel(self) -> None:
        """End all writers."""
        for process in reversed(self.processes):
            process.cancel()
        self.wait(None)

    def collect(self) -> None:
        """Clear up after the writers that have ended, and learn from their outcomes."""
        for process in [each for each in self.processes if each.wait(0)]:
            self.processes.remove(process)
            process.close()
            self._in_flight.pop(process.number, None)
            if process.cancelled:
                continue
            outcome = read_json(self.folder / store.OUTCOME) or {}
            if outcome.get("number", 0) < process.number:
                outcome = {"number": process.number, "problem": self._why_no_outcome(), "passing": True}
            if outcome["number"] == process.number:
                self._learn(outcome, process.background)
        if not self.processes:
            self._uncommitted.clear()

    def fail(self, problem: str) -> None:
        """Note that a whole save has failed, and make the store again if someone has deleted it."""
        self.problem, self._retry = problem, set()
        _log.debug("Save %d failed", self._number)
        self.notices.problem(
            f"Variables could not be saved in {self.folder}: {problem}. "
            "The last checkpoint stands, and the next cell tries again."
        )
        if not (self.folder / "chunks").is_dir():
            with logged(_log, "making the store again", OSError, RayNotebookError):
                store.erase(self.folder)
                store.claim(self.folder)
                self.read_everything_next()

    def _start(
        self,
        named: set[str],
        read_too: Collection[str] = (),
        *,
        background: bool = False,
        thorough: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self._number += 1
        self.collect()
        if not self.processes:  # After a save that failed or was cancelled, what its cell named is still to be read.
            named = named | self._named.keys()
        elif self._named.get(EVERYTHING) == self._number:
            named = named | {EVERYTHING}
        self._named |= dict.fromkeys(named, self._number)
        # An earlier save may be dropped, and this one must then read its variables. One with GPU data never is.
        on_gpu = {name for at, each in self._uncommitted.items() if at not in self._in_flight for name in each.on_gpu}
        prefetched = self.prefetcher.prefetch(
            {*named, *read_too, *on_gpu},
            self.excluded,
            follow=not background,
            destination=self._destination(progress),
        )
        request = SaveRequest(
            self.folder,
            self._number,
            self.cell,
            self._variables.namespace,
            self._variables.all,
            prefetched,
            list(self._uncommitted.values()),
            named=self._named,
            read_too=read_too,
            modules=self.modules,
            excluded=self.excluded,
            included=self.included,
            background=background,
            thorough=thorough,
            **self._limits,
        )
        if self._can_copy():
            try:
                self._start_process(request)
                return
            except OSError as error:  # This host allows no more processes, or promises no more memory.
                log_error(_log, "copying the kernel", error)
                if background:
                    return
        self.wait(None, progress)
        request.failures |= dict.fromkeys(self.suspects, _CRASHED_THE_KERNEL)
        self._uncommitted[request.number] = prefetched
        self._learn(save_process.save_here(request, self._hang_s, progress, self._steps), background)
        self._uncommitted.clear()

    def _destination(self, progress: Progress | None) -> copier.Destination:
        begins_as_a_copy = self.folder.name == store.RUNNING and not manifest.listing(self.folder)
        earlier_folder = self.folder.parent if begins_as_a_copy else None
        return copier.Destination(
            self.folder,
            earlier_folder=earlier_folder,
            in_flight=set().union(*self._in_flight.values()),
            wait_for_writers=lambda: self._wait_for_memory(earlier_folder, progress),
            **self._limits,
        )

    def _wait_for_memory(self, earlier_folder: Path | None, progress: Progress | None) -> None:
        self.wait(None, progress)
        if earlier_folder:
            store.wait_for_writer(earlier_folder, progress)

    def _report_gpu_error(self) -> None:
        if not self._gpu_error_told and (error := health.lasting_error()):
            self._gpu_error_told = True
            health.mark(self.folder)
            self.notices.tell(health.notice(error))

    def _with_finished_refs(self) -> set[str]:
        """Return the variables whose tasks have finished since they were saved. Ray is asked at a limited rate."""
        now = time.monotonic()
        if not self._pending or now < self._refs_due_at:
            return set()
        names = self.prefetcher.with_news(self._pending)
        pause_s = (time.monotonic() - now) / SHARE_OF_A_CORE
        self._refs_due_at = now + min(max(pause_s, _REFS_POLL_S), _SLOWEST_REFS_POLL_S)
        return names

    def _start_process(self, request: SaveRequest) -> None:
        live = [process for process in self.processes if not process.cancelled]
        self.processes.append(SaveProcess(request, self.processes, self._cells, self._hang_s, self._steps))
        gpu, request.prefetched.gpu = request.prefetched.gpu, DeviceCopies()  # So it is freed when the writer ends.
        if gpu.on_host or gpu.streamed:
            self._in_flight[request.number] = {*gpu.on_host, *gpu.on_disk}
        self._uncommitted[request.number] = request.prefetched
        if request.prefetched.shared_memory or not self._waited_for.isdisjoint(self._named):
            self._next_cell_waits_for = request.number
        first_dropped = self._quick_saves(live)
        for process in live[first_dropped : max(first_dropped, len(live) + 1 - _WAITING)]:
            if process.number not in self._in_flight:
                process.cancel()

    def _quick_saves(self, live: list[SaveProcess]) -> int:
        """Return how many saves at the head of the queue can all be made without holding up the newest for long."""
        if not live or time.monotonic() - live[0].started_at > _QUICK_QUEUE_S:
            return 1
        return max(1, int(_QUICK_QUEUE_S / max(self.outcome.get("seconds", 0.0), _QUICK_QUEUE_S / _QUICK_QUEUE)))

    def _must_wait(self) -> bool:
        return self.processes[0].number <= self._next_cell_waits_for or _memory_is_short()

    def _can_copy(self) -> bool:
        return self._fork and process_copy.can_copy()

    def _why_no_outcome(self) -> str:
        """A writer that found the disk full could not write that down either."""
        try:
            write_json(probe := self.folder / "probe.json", {})
            probe.unlink()
        except OSError as error:
            return save_process.problem(error)
        return "the writer was killed, or could not write"

    def _learn(self, outcome: dict[str, Any], background: bool) -> None:
        self.outcome = outcome
        number, problem = outcome["number"], outcome.get("problem")
        if problem:
            passing = outcome.get("passing") or problem == save_process.SHORT_OF_MEMORY
            if passing and not background and self._tries[""] < _RETRIES:
                self._retry.add("")  # No variable has this name. The save reads what cells have named.
            elif not (passing and background):
                self.fail(problem)
            return
        _log.debug(
            "Save %d: %d variables, %.3f s of processor time; not saved: %s; with caveats: %s",
            *(number, outcome["variables"], outcome.get("seconds", 0), [*outcome["unsaved"]], [*outcome["caveats"]]),
        )
        self.problem, self.untried = None, outcome["untried"]
        for earlier in [each for each in self._uncommitted if each <= number]:
            self.prefetcher.note_stored(self._uncommitted.pop(earlier))
        self._named = {name: at for name, at in self._named.items() if at > number}
        self._retry = {name for name in outcome["retry"] if self._tries[name] < _RETRIES}
        self._waited_for = self._waited_for.intersection(outcome["prepared"]) | self._retry
        self.prefetcher.deep |= self._retry
        on_gpu = {name: set(causes) for name, causes in outcome["on_gpu"].items()}
        for later in self._uncommitted.values():
            on_gpu |= {name: on_gpu.get(name, set()) | later.on_gpu for name in later.on_gpu}
        self.prefetcher.read_on_gpu = on_gpu
        self.prefetcher.fetch_again(self._retry)
        self._pending = set(outcome["pending"])
        self._background.batches = [Batch(**batch) for batch in outcome["unread"]]
        seconds = outcome.get("seconds", 0.0)
        self._background.overhead_s = min(seconds, 1.1 * self._background.overhead_s or seconds)
        self.notices.of_save(outcome, self._retry)


def _memory_is_short() -> bool:
    """Say whether the free memory might not do if a cell rewrote all of the kernel while a writer keeps the old."""
    resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return memory_usage().free < 1.5 * (resident - shared) * mmap.PAGESIZE + _SPARE_BYTES

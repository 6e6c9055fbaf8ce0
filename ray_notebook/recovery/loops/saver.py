"""Decides when a running cell is saved, and starts those saves. It serves both kernels and jobs."""

import ast
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray_notebook.checkpoints import cell_names
from ray_notebook.checkpoints.devices import health
from ray_notebook.checkpoints.error_text import describe
from ray_notebook.checkpoints.reports import Cell
from ray_notebook.checkpoints.save.builder import SaveRequest
from ray_notebook.checkpoints.save.save_process import ExtraSteps
from ray_notebook.checkpoints.save.save_queue import SaveQueue
from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.checkpoints.storage import manifest, store
from ray_notebook.checkpoints.storage.chunks import Chunks
from ray_notebook.host.suppressed import log_error, logged
from ray_notebook.recovery.loops import data_loaders, iterators, saved_cell
from ray_notebook.recovery.loops.cell_code import CellCode
from ray_notebook.recovery.loops.save_points import Place, SavePoints
from ray_notebook.recovery.loops.saved_cell import LOOP_STATE, Position

# For tests: a fixed number of seconds between saves, whatever they cost. With 0, every save point makes a save.
INTERVAL_VARIABLE = "RAY_NOTEBOOK_CELL_SAVE_S"

_INTERVAL_S = 60.0
_SHARE_OF_THE_TIME = 0.01
_WRITER_POLL_S = 1.0

_log = logging.getLogger(__name__)


def interval_s(cost_s: float, fixed_s: float | None = None) -> float:
    """Return the time from one save to the next, if the first took `cost_s` of the cell's and the writer's time."""
    return max(_INTERVAL_S, cost_s / _SHARE_OF_THE_TIME) if fixed_s is None else fixed_s


class CellVariables(Variables):
    """The user's variables and, while a save starts, the state of the loop."""

    loop_state: iterators.LoopState | None = None

    def all(self) -> dict[str, Any]:
        """Return every variable, and the loop's state."""
        return self.among([*self.namespace.copy(), LOOP_STATE])

    def among(self, names: Iterable[str]) -> dict[str, Any]:
        """Return those of `names` that are variables or the loop's state, with their values."""
        names = list(names)
        own = {LOOP_STATE: self.loop_state} if self.loop_state and LOOP_STATE in names else {}
        return super().among(names) | own


@dataclass(frozen=True)
class SaveTarget:
    """Where a cell is saved, and how its user is told of a problem."""

    namespace: dict[str, Any]
    hidden: Callable[[], Mapping[str, object]]
    open_queue: Callable[[CellVariables], SaveQueue]
    tell: Callable[[str], None]
    number: int | None = None
    """What Jupyter shows beside the cell."""


class CellSaver:
    """Saves one run of a cell. All methods are for the cell's own thread. A timer thread only makes saves due."""

    def __init__(self, code: CellCode, target: SaveTarget) -> None:
        self._code, self._target = code, target
        self._variables = CellVariables(target.namespace, target.hidden)
        self._points = SavePoints(self.at_save_point)
        self._queue: SaveQueue | None = None
        self._timer: threading.Timer | None = None
        self._pid = os.getpid()
        self._fixed_s: float | None = None
        with logged(_log, "reading the interval between saves", ValueError):
            self._fixed_s = float(os.environ[INTERVAL_VARIABLE]) if INTERVAL_VARIABLE in os.environ else None
        self._saved_at = time.monotonic()
        self._pause_s = 0.0
        self._is_wanted = False
        self._was_retry = False
        self._stopped = False
        self._told: set[str] = set()

    @property
    def has_saved(self) -> bool:
        """Whether a save has been started."""
        return self._queue is not None

    def statements_to_run(
        self, start: Place, iterator: Iterator[Any] | None = None, *, between_statements: bool
    ) -> list[ast.stmt]:
        """Return the cell's statements from `start` on, with save points, and start the clock."""
        body = self._points.add_to(self._code.statements, start, iterator, between_statements=between_statements)
        self._look_again()
        return body

    def save_soon(self) -> None:
        """Have the next save point make a save."""
        self._is_wanted = True
        self._points.make_due()

    def at_save_point(self, place: Place, iterator: Iterator[Any] | None = None) -> None:
        """Save the cell if that is due. Only an interrupt reaches the caller."""
        __tracebackhide__ = True
        if self._stopped or os.getpid() != self._pid:
            return
        try:
            if self._last_save_has_ended() and self._due_in() <= 0:
                # After a GPU's error, the last save is the one to go on from.
                self._stopped = health.lasting_error() is not None
                if not self._stopped:
                    self._save(place, iterator)
        except data_loaders.NotNow:
            pass
        except Exception as error:
            log_error(_log, "saving a running cell", error)
            self._saved_at, self._is_wanted = time.monotonic(), False
            self._tell_once(f"This cell could not be saved while it runs: {describe(error)}. It is tried again later.")
        self._look_again()

    def stop(self) -> None:
        """Make no more saves, and end one that is under way. The cell may go on."""
        self._stopped = True
        if self._timer is not None:
            self._timer.cancel()
        if self._queue is not None and os.getpid() == self._pid:
            self._queue.cancel()

    def close(self) -> None:
        """Stop, and undo the changes to the process. The cell has ended."""
        self._points.remove()
        self.stop()

    def _last_save_has_ended(self) -> bool:
        queue = self._queue
        if queue is None:
            return True
        if self._fixed_s == 0:
            queue.wait(None)
        queue.collect()
        if queue.processes:
            return False
        if queue.wants_retry and not self._was_retry:
            self._is_wanted = True
        elif problem := queue.outcome.get("problem"):
            self._tell_once(f"This cell could not be saved while it runs: {problem}. It is tried again later.")
        elif notice := queue.outcome.get("notice"):
            self._tell_once(notice)
        return True

    def _due_in(self) -> float:
        cost_s = self._pause_s + (self._queue.outcome.get("seconds", 0.0) if self._queue else 0.0)
        return 0 if self._is_wanted else self._saved_at + interval_s(cost_s, self._fixed_s) - time.monotonic()

    def _look_again(self) -> None:
        """Have a save point call us when the writer may have ended, or else when the next save is due."""
        if self._timer is not None:
            self._timer.cancel()
        if self._stopped:
            return
        delay_s = self._due_in()
        if self._queue and self._queue.processes and self._fixed_s != 0:
            delay_s = _WRITER_POLL_S if self._fixed_s is None else min(_WRITER_POLL_S, self._fixed_s)
        if delay_s <= 0:
            self._points.make_due()
        elif self._points:
            self._timer = threading.Timer(delay_s, self._points.make_due)
            self._timer.name, self._timer.daemon = "ray-notebook-cell-saves", True
            with logged(_log, "starting the timer of a cell's saves", RuntimeError):
                self._timer.start()

    def _save(self, place: Place, iterator: Iterator[Any] | None) -> None:
        began, source = time.monotonic(), self._code.source
        names = set(self._code.names)
        described = iterators.describe(iterator, self._variables.among(names))
        position = self._code.position(place, self._target.namespace)
        obstacle = described.obstacle and f"what the loop iterates over could not be saved: {described.obstacle}"
        position = replace(
            position,
            with_recipes=sorted(described.state.variables),
            obstacle=position.obstacle or obstacle,
            notes=list(described.notes),
        )
        if self._queue is None:
            self._queue = self._target.open_queue(self._variables)
            self._queue.modules |= cell_names.module_names(source)
        if any(map(cell_names.HISTORY.fullmatch, names - {"_"})):
            names.add(cell_names.EVERYTHING)
        for name in self._queue.excluded.intersection(described.state.variables):
            del described.state.variables[name]
            position.with_recipes.remove(name)
        store.create(self._queue.folder)
        cell = Cell(self._target.number, cell_names.preview(source), time.time(), finished=False)
        self._was_retry = self._queue.wants_retry and not self._was_retry
        self._variables.loop_state = described.state
        try:
            self._queue.during_cell(cell, names | {LOOP_STATE}, _PositionSteps(position))
        finally:
            self._variables.loop_state = None
        self._saved_at, self._is_wanted = time.monotonic(), False
        self._pause_s = self._saved_at - began

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._target.tell(message)


class _PositionSteps(ExtraSteps):
    """What the writer of a running cell does beside saving the variables."""

    def __init__(self, position: Position) -> None:
        self._position = position

    def before_save(self, request: SaveRequest) -> None:
        """Begin the store as a copy of its run's, so that only what the cell touches is read. Write the position."""
        folder, run = request.store, request.store.parent
        if not manifest.listing(folder) and (run / store.OWNER).exists():
            store.wait_for_writer(run)
            if base := manifest.newest(run):
                store.create(folder)
                Chunks(folder).adopt(Chunks(run), base.files())  # This save writes what could not be linked.
                manifest.write(folder, replace(base, number=0), changed=True)
        self._position.write(folder, request.number)

    def after_commit(self, request: SaveRequest) -> dict[str, Any]:
        """Say what stands in the way of a resume. No trial load is made, since it would slow the cell."""
        saved = saved_cell.read(request.store)
        if saved is not None:
            saved_cell.keep_what_can_be_resumed(saved)
        return {"untried": False, "notice": saved and saved.notice()}

"""Turns IPython's events into one start and one end for each cell that a user ran.

Half a cell is not a state to come back to, so two kinds of cell are passed over: one that runs inside another, as
with `%%capture`, and one that a subshell runs beside another. So is the code that VS Code runs for its own views.
Only IPython's public events and attributes are used.
"""

import contextlib
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from ray_notebook.recovery.faults import FaultReporter
from ray_notebook.recovery.notebook import VSCODE_NAME

_log = logging.getLogger(__name__)

Change = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class RunningCell:
    """A cell that has started."""

    number: int | None
    """What Jupyter shows beside the cell. None if the cell is kept out of the history."""
    source: str


class CellListener:
    """The base class of objects that follow a kernel's cells. Each method does nothing until it is overridden."""

    def cell_started(self, cell: RunningCell) -> None:
        """Handle the start of a cell."""

    def cell_continued(self, source: str, run_id: str, saved_at: float) -> None:
        """Handle the running cell going on with the crashed cell `source`, from that run's save at that Unix time."""

    def cell_ending(self, cell: RunningCell) -> None:
        """Do what must come before the save. No listener has had `cell_finished` yet."""

    def cell_finished(self, cell: RunningCell, error: BaseException | None) -> None:
        """Handle the end of a cell, which raised `error` if that is not None."""

    def before_change(self, *, idle: bool) -> None:
        """Prepare for a change from `CellEvents.between_cells`. Unless `idle`, `cell_finished` follows the change."""

    def after_idle_change(self) -> None:
        """Handle a change that was made while the kernel was idle."""


@dataclass
class _OpenCell:
    """The outermost running cell, with what is needed to recognise its end."""

    cell: RunningCell
    info: object
    """IPython's `ExecutionInfo`. None for the cell during which the events were registered."""
    request_id: str | None
    thread: threading.Thread
    inner: list[object]
    """The `ExecutionInfo` of each cell that is running inside this one."""


class CellEvents:
    """The only registration of IPython events in a kernel. It calls its listeners in order, and contains their faults.

    `listeners` returns the present listeners. `before_any_cell` runs before them, and also for the cells that are
    passed over.
    """

    def __init__(
        self, shell: Any, listeners: Callable[[], Iterable[CellListener]], before_any_cell: Callable[[], None]
    ) -> None:
        self.faults = FaultReporter()
        self._shell = shell
        self._listeners = listeners
        self._before_any_cell = before_any_cell
        self._pid = os.getpid()
        self._threads = {threading.main_thread(), threading.current_thread()}
        self._changes: deque[Change] = deque()
        self._seen_count = shell.execution_count
        self._in_vscode = VSCODE_NAME in shell.user_ns
        self._open = self._cell_in_progress()
        self._callbacks: dict[str, Callable[..., None]] = {
            "pre_run_cell": self._pre_run_cell,
            "post_run_cell": self._post_run_cell,
            "post_execute": self._post_execute,
        }
        for event, callback in self._callbacks.items():
            shell.events.register(event, callback)

    @classmethod
    def of(cls, shell: Any) -> Self | None:
        """Return the instance that is registered with `shell`, for code that cannot import the session."""
        owners = (getattr(callback, "__self__", None) for callback in shell.events.callbacks["post_run_cell"])
        return next((owner for owner in owners if isinstance(owner, cls)), None)

    @property
    def running(self) -> RunningCell | None:
        """The outermost cell that is running, or None if the kernel is idle."""
        current = self._open
        return current.cell if current else None

    def close(self) -> None:
        """Unregister the events, and drop the changes that still wait."""
        for event, callback in self._callbacks.items():
            with contextlib.suppress(ValueError):  # The user may have removed it.
                self._shell.events.unregister(event, callback)
        self._open = None
        self._changes.clear()

    def between_cells(self, change: Change) -> None:
        """Have `change(namespace)` called while no cell runs, and its effect saved. Any thread may call this.

        An idle kernel makes the change at once. A busy kernel, or a terminal, makes it when its next cell ends.
        """
        self._changes.append(change)
        loop = getattr(getattr(self._shell, "kernel", None), "io_loop", None)
        if loop is not None:
            loop.add_callback(self._change_while_idle)

    def note_continued(self, source: str, run_id: str, saved_at: float) -> None:
        """Tell the listeners that the running cell goes on with the rest of the crashed cell `source`."""
        self._notify("note the resumed cell", lambda listener: listener.cell_continued(source, run_id, saved_at))

    def _pre_run_cell(self, info: Any) -> None:
        if os.getpid() != self._pid:
            return
        with self.faults.catching("note the start of this cell"):
            if self._is_hidden_request():
                return  # Nobody would see what is printed, so this must not use up a notice either.
            starts = self._is_followed_thread() and self._is_outermost(info)
            with self.faults.catching("attach to Ray again"):
                self._before_any_cell()
            if starts:
                # `info` lacks the number. `execution_count` rises before the cell in IPython 9.19 and after it in
                # 7.34, and `prompt_count` allows for that.
                number = self._shell.displayhook.prompt_count if info.store_history else None
                self._start(RunningCell(number, info.raw_cell), info)

    def _is_outermost(self, info: Any) -> bool:
        """Return whether the cell that starts now is outside any other. End an earlier one that was left open."""
        outer = self._open
        if outer is None:
            return True
        if outer.thread is not threading.current_thread():
            return False
        request_id = self._request_id()
        # A terminal and a widget's callback have no request. There, only a cell that a user types enters the history.
        is_inner = request_id == outer.request_id if request_id and outer.request_id else not info.store_history
        if is_inner:
            outer.inner.append(info)
            return False
        _log.debug("No end was reported for cell %s", outer.cell.number)
        if outer.cell.number is not None:
            self.faults.tell_once(
                "IPython did not report the end of the last cell, so no variable was saved until this one began. "
                "If that goes on, a crash between cells loses the last one. To mend it, run %ray_stop and %ray_start."
            )
        self._finish(outer.cell, None)
        return True

    def _post_run_cell(self, result: Any = None) -> None:
        # A cell that calls os.fork() ends twice, and only the kernel itself may save.
        if os.getpid() != self._pid:
            return
        if not self._is_followed_thread():
            self._seen_count = self._shell.execution_count
            return
        with self.faults.catching("note the end of this cell"):
            # ipykernel 6 and 7 pass None for an awaiting cell that was cancelled.
            info, error = (None, None) if result is None else (result.info, result.error_in_exec)
            outer = self._open
            if self._is_hidden_request() and not (outer and outer.request_id == self._request_id()):
                return
            if info is not None and not info.raw_cell.strip():
                return  # IPython reports the end of a blank cell, but not its start.
            if outer is not None:
                if self._ends(outer, info):
                    self._finish(outer.cell, error)
            elif info is not None:
                cell = RunningCell(result.execution_count if info.store_history else None, info.raw_cell)
                _log.debug("No start was reported for cell %s", cell.number)
                self._start(cell, info)
                self._finish(cell, error)

    def _ends(self, outer: _OpenCell, info: Any) -> bool:
        """Return whether the end that IPython reports with `info` is the end of the outermost cell."""
        if outer.thread is not threading.current_thread():
            return False
        if info is None or info is outer.info:
            return True
        if any(info is inner for inner in outer.inner):
            outer.inner = [inner for inner in outer.inner if inner is not info]
            return False
        # This cell began before the events were registered, or IPython made a new `info` after an error of its own.
        return bool(info.store_history) == (outer.cell.number is not None)

    def _post_execute(self) -> None:
        """Notice cells for which neither the start nor the end was reported. This event precedes a cell's end."""
        count, outer = self._shell.execution_count, self._open
        if count <= self._seen_count + 1 or not self._is_followed_thread():
            return
        # A cell of an earlier request can still be open, if its end was the first thing to go unreported.
        if outer is None or (outer.request_id and self._request_id() not in (None, outer.request_id)):
            _log.debug("Nothing was reported for the cells from %s to %s", self._seen_count, count - 1)
            self._seen_count = count
            self.faults.tell_once(
                "Cells are running without their variables being saved, because IPython does not report them. "
                "Run %ray_state save to save now. To mend it, run %ray_stop and then %ray_start."
            )

    def _start(self, cell: RunningCell, info: object) -> None:
        self._open = _OpenCell(cell, info, self._request_id(), threading.current_thread(), [])
        self._notify("note the start of this cell", lambda listener: listener.cell_started(cell))

    def _finish(self, cell: RunningCell, error: BaseException | None) -> None:
        self._open = None
        self._seen_count = self._shell.execution_count
        self._notify("note the end of this cell", lambda listener: listener.cell_ending(cell))
        self._make_changes(idle=False)
        self._notify("save the variables", lambda listener: listener.cell_finished(cell, error))

    def _change_while_idle(self) -> None:
        # The loop also runs while a cell awaits.
        if self._changes and self._open is None:
            self._make_changes(idle=True)
            self._notify("save the variables", lambda listener: listener.after_idle_change())

    def _make_changes(self, *, idle: bool) -> None:
        while self._changes:
            self._notify("update the variables", lambda listener: listener.before_change(idle=idle))
            with self.faults.catching("update the variables"):
                self._changes.popleft()(self._shell.user_ns)

    def _notify(self, doing: str, call: Callable[[CellListener], None]) -> None:
        for listener in self._listeners():
            with self.faults.catching(doing):
                call(listener)

    def _is_followed_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def _request(self) -> dict[str, Any]:
        """Return the execute request that the kernel is handling. It is empty in a terminal, or for other messages."""
        get_parent = getattr(getattr(self._shell, "kernel", None), "get_parent", None)
        request = get_parent("shell") if get_parent else {}
        return request if request.get("header", {}).get("msg_type") == "execute_request" else {}

    def _is_hidden_request(self) -> bool:
        """Return whether VS Code sent this request for itself. Those are not silent, but store no history."""
        self._in_vscode = self._in_vscode or VSCODE_NAME in self._shell.user_ns  # `%reset` removes the name.
        content = self._request().get("content", {})
        # VS Code does not name the notebook in a kernel that was already running, but its code has this prefix.
        return not content.get("store_history", True) and (self._in_vscode or "_VSCODE_" in content.get("code", ""))

    def _request_id(self) -> str | None:
        request = self._request()
        return request["header"]["msg_id"] if request else None

    def _cell_in_progress(self) -> _OpenCell | None:
        """Return the cell that is registering the events. It has started already, and may go on to crash."""
        hook, request = self._shell.displayhook, self._request()
        # `exec_result` is cleared when an inner cell ends, and `%%capture` replaces `sys.displayhook`.
        result = getattr(hook, "exec_result", None)
        if result is None and sys.displayhook is not hook:
            return None
        if request:
            content = request["content"]
            if content.get("silent"):
                return None
            numbered, source = content.get("store_history", True), content["code"]
        else:
            numbered, source = (result.info.store_history, result.info.raw_cell) if result else (True, "")
        cell = RunningCell(hook.prompt_count if numbered else None, source)
        return _OpenCell(cell, None, self._request_id(), threading.current_thread(), [])

"""The kernel's part of `%ray_inspect`: it notes its cells, counts their tasks, and reports unfetched errors."""

import linecache
import logging
import re
import sys
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray_notebook.checkpoints import redact
from ray_notebook.cluster import cell_log
from ray_notebook.host import frames, rpc
from ray_notebook.host.patches import Patches
from ray_notebook.host.suppressed import logged
from ray_notebook.inspector import variables
from ray_notebook.inspector.unfetched import UnfetchedErrors
from ray_notebook.monitor import task_errors
from ray_notebook.monitor.pacing import Paced
from ray_notebook.recovery.cell_events import RunningCell
from ray_notebook.recovery.services import KernelParts, KernelService

if TYPE_CHECKING:
    from ray_notebook.checkpoints.reports import RestoreReport
    from ray_notebook.engine.own_tasks import ResultWatcher
    from ray_notebook.recovery.runs import Run

# A running cell may be about to fetch the error.
_REPORT_IN_CELL_S, _REPORT_IDLE_S = 5.0, 0.5
# Ray's processes send their task events once a second.
_EVENTS_LAG_S = 1.2
_MAX_CELLS = 20
_MAX_SOURCE = 100_000
# These call their actors again and again from the cell's thread, so a count of the calls would mean nothing.
_PACKAGES_THAT_POLL = ("ray.tune", "ray.train", "ray.rllib")
_CELL_FILE = re.compile(r"ipykernel_\d+/|ipython-input-|<restored-cell-")

_log = logging.getLogger(__name__)


@dataclass
class _CellTasks:
    """The tasks that one cell has submitted."""

    number: int | None
    started_at: float
    first_at: float = 0.0
    submitted: int = 0
    unfinished: set[bytes] = field(default_factory=set)
    """Filled in when the cell ends. Until then, the tasks that no earlier cell has are this one's."""


class TaskWatch(KernelService):
    """Follows this kernel's tasks, and answers the head process's questions from a thread."""

    def __init__(self, kernel: KernelParts) -> None:
        super().__init__(kernel)
        self._patches, self._while_connected = Patches(), Patches()
        # It is held while another thread asks Ray, since Ray must not disconnect meanwhile.
        self._lock = threading.RLock()
        self._log_file: Path | None = None
        self._seen_files: set[str] = set()
        self._server: rpc.Server | None = None
        self._results: ResultWatcher | None = None
        self._errors = UnfetchedErrors(self._report_soon)
        self._timer: threading.Timer | None = None
        self._posted: list[task_errors.TaskError] = []
        self._thread_id, self._ray_thread = threading.get_ident(), None
        self._cell: _CellTasks | None = None
        self._earlier: list[_CellTasks] = []
        self._active_at = 0.0
        self._counts = Paced(self._count, share=0.02)

    def ray_connected(self, *, ray_died: bool) -> None:
        """Start anew, because a new connection has new tasks and a new Ray job id."""
        from ray_notebook.engine import own_tasks

        self.ray_disconnecting()
        record, job_id = self.kernel.cluster(), self.kernel.job_id()
        assert job_id is not None
        if self._results is None:
            self._results = own_tasks.ResultWatcher(self._errors)
            own_tasks.on_submission(self._patches, self._submitted)
            self._note_sources_when_compiled()
        self._results.clear()
        self._results.install(self._while_connected)
        self._errors.clear()
        self._log_file, self._seen_files = cell_log.path_of(record, job_id), set()
        self._earlier, self._cell, self._posted, self._ray_thread = [], None, [], None
        if running := self.kernel.events.running:
            self.cell_started(running)
        self._note_sources()
        ops: rpc.Ops = {"cells": self._cells, "unfetched": self._unfetched, "variables": self._variables}
        self._server = rpc.Server(cell_log.socket_of(record, job_id), ops, "ray-notebook-inspect")

    def ray_disconnecting(self) -> None:
        """Stop answering and calling Ray. If the kernel goes to another Ray, that one reports its own errors."""
        self._while_connected.undo()
        with self._lock:
            server, self._server, self._log_file = self._server, None, None
        if server:
            server.close()

    def close(self) -> None:
        """Undo every change to the kernel."""
        self.ray_disconnecting()
        if timer := self._timer:
            timer.cancel()
        self._patches.undo()
        self._results = None

    def cell_started(self, cell: RunningCell) -> None:
        """Note when the cell began, so that other processes can tell which tasks are its own."""
        self._thread_id, self._cell = threading.get_ident(), _CellTasks(cell.number, time.time())
        self._write([cell_log.start_entry(cell.number, self._cell.started_at)])

    def cell_ending(self, cell: RunningCell) -> None:
        """Note which of the cell's tasks go on."""
        with self._lock:
            ended, self._cell = self._cell, None
            if ended and ended.submitted and self._server:
                ended.unfinished = self._unfinished_of_running_cell()
                self._earlier = [*self._earlier, ended]
                self._active_at = time.monotonic()

    def cell_finished(self, cell: RunningCell, error: BaseException | None) -> None:
        """Print the line about unfetched errors, if there are new ones."""
        self._report()

    def after_restore(self, source: "Run", report: "RestoreReport") -> None:
        """Note the source of the restored functions, which the running cell may call."""
        self._note_sources()

    def wait_for_events(self) -> None:
        """Wait until Ray's record has the tasks that this kernel has just run."""
        active_at = time.monotonic() if self._cell and self._cell.submitted else self._active_at
        time.sleep(max(active_at + _EVENTS_LAG_S - time.monotonic(), 0))

    def errors_shown(self) -> None:
        """Note that the user has looked at all errors."""
        self._errors.all_shown()
        self._report()

    def _submitted(self) -> None:
        cell = self._cell
        if cell and threading.get_ident() == self._thread_id:
            if not cell.submitted:
                from ray_notebook.engine import own_tasks

                cell.first_at, self._ray_thread = time.time(), own_tasks.calling_thread()
                self._errors.new_tasks()
            cell.submitted += 1

    def _unfinished_of_running_cell(self) -> set[bytes]:
        """Return the unfinished tasks that no earlier cell has, and forget what has finished of earlier cells."""
        from ray_notebook.engine import own_tasks

        unfinished = own_tasks.unfinished(self._ray_thread)
        for cell in self._earlier:
            cell.unfinished &= unfinished
            unfinished -= cell.unfinished
        self._earlier = [cell for cell in self._earlier if cell.unfinished]
        return unfinished

    def _cells(self) -> dict[str, Any]:
        with self._lock:
            rows = self._counts() if self._server else []
            running_since = self._cell.started_at if self._cell else None
        return {"cells": [{**row, "current": row["started_at"] == running_since} for row in rows]}

    def _count(self) -> list[dict[str, Any]]:
        running = self._cell if self._cell and self._cell.submitted else None
        if running and frames.is_inside(frames.frames_of(self._thread_id), *_PACKAGES_THAT_POLL):
            running = None
        if not running and not self._earlier:
            return []
        # Tasks that are submitted between these two readings must not count as done.
        running = running and replace(running)
        own = self._unfinished_of_running_cell()
        cells = [*([replace(running, unfinished=own)] if running else []), *reversed(self._earlier)]
        return [{**vars(cell), "unfinished": min(len(cell.unfinished), cell.submitted)} for cell in cells[:_MAX_CELLS]]

    def _unfetched(self) -> dict[str, Any]:
        return {"errors": [error.to_dict() for error in self._errors.groups()]}

    def _variables(self, object_ids: list[str]) -> dict[str, Any]:
        return variables.holders(
            self.kernel.shell.user_ns, object_ids, dict(self._results.mapped if self._results else {})
        )

    def _report_soon(self) -> None:
        if self._timer is None:
            timer = self._timer = threading.Timer(_REPORT_IN_CELL_S if self._cell else _REPORT_IDLE_S, self._report)
            timer.name, timer.daemon = "ray-notebook-errors", True
            timer.start()

    def _report(self) -> None:
        timer, self._timer = self._timer, None
        if timer:
            timer.cancel()
        if line := self._errors.take_line():
            sys.stderr.write(f"{line}\n")
        with self._lock:
            errors = [replace(error, traceback="", message=error.message[:200]) for error in self._errors.groups()]
            if errors != self._posted and self._server:
                from ray_notebook.engine import bulletins

                self._posted, key = errors, str(self.kernel.job_id())
                if errors:
                    bulletins.post(task_errors.KIND, key, {"errors": [error.to_dict() for error in errors[::-1]]})
                else:
                    bulletins.withdraw(task_errors.KIND, key)

    def _note_sources_when_compiled(self) -> None:
        """Note a cell's source before it runs. IPython's events come before the cell has a file name."""
        compiler = self.kernel.shell.compile
        cache = compiler.cache

        def cache_and_note(*args: Any, **kwargs: Any) -> str:
            file: str = cache(*args, **kwargs)
            self._note_sources(file)
            return file

        self._patches.attribute(compiler, "cache", cache_and_note)

    def _note_sources(self, running_file: str | None = None) -> None:
        """Note the running cell's source, and that of any cell from before the connection or from before a crash."""
        with logged(_log, "noting the source of cells"):
            known = linecache.cache.copy()
            new = [file for file in known.keys() - self._seen_files if file != running_file and _CELL_FILE.search(file)]
            self._seen_files.update(known)
            entries = []
            for file in filter(None, (*new, running_file)):
                text = redact("".join(linecache.getlines(file))[:_MAX_SOURCE])
                entries.append(
                    cell_log.source_entry(file, cell_log.CellSource(self._number_of(file, running_file), text))
                )
            self._write(entries)

    def _number_of(self, file: str, running_file: str | None) -> int | None:
        if file == running_file:
            return self._cell.number if self._cell else None
        # IPython 7 does not keep the numbers.
        number: int | None = getattr(self.kernel.shell.compile, "_filename_map", {}).get(file)
        return number

    def _write(self, entries: list[dict[str, Any]]) -> None:
        if self._log_file and entries:
            with logged(_log, "noting a cell", OSError):
                cell_log.append(self._log_file, entries)

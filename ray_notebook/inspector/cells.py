"""Tells, in the head process, which cell a task came from, and asks kernels about their cells."""

import errno
import logging
import socket
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray_notebook.cluster import cell_log
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.engine.task_table import TaskRow, TaskTable
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import rpc
from ray_notebook.host.suppressed import log_error

_MAX_LOGS = 100
_MAX_PARENTS = 20_000
_CALLS_FOR_A_VIEW = 300

_log = logging.getLogger(__name__)


def main_thread_of(job_id: str) -> str:
    """Return the id that Ray gives as the parent of the tasks that a driver's main thread submits."""
    return "f" * 40 + job_id


class Cells:
    """The cell logs of one Ray's kernels, and what has been learnt of its tasks' parents. Any thread may use it."""

    def __init__(self, record: ClusterRecord, table: TaskTable) -> None:
        self._record, self._table = record, table
        self._lock = threading.Lock()
        self._logs: dict[str, cell_log.CellLog] = {}
        self._tasks: dict[str, TaskRow] = {}

    def log(self, job_id: str) -> cell_log.CellLog:
        """Return a driver's log as it is now."""
        with self._lock:
            if job_id not in self._logs and len(self._logs) >= _MAX_LOGS:  # Each restart of a kernel adds one.
                del self._logs[next(iter(self._logs))]
            return self._logs.setdefault(job_id, cell_log.CellLog(cell_log.path_of(self._record, job_id))).refreshed()

    def task(self, task_id: str) -> TaskRow | None:
        """Return an attempt of a task, for its name and origin, or None if Ray has no record of it."""
        row = self._tasks.get(task_id) or self._table.last_attempt(task_id)
        if row and row.submitted_at:
            if len(self._tasks) > _MAX_PARENTS:
                self._tasks = {}
            self._tasks[task_id] = row._replace(error_text="")
        return row

    def of(self, rows: Iterable[TaskRow]) -> dict[str, int | None]:
        """Return the number of each task's cell, by task id. A task that another submitted has that one's cell."""
        logs: dict[str, cell_log.CellLog] = {}
        parents: dict[str, TaskRow | None] = {}
        calls = 0
        found: dict[str, int | None] = {}
        for row in rows:
            root: TaskRow | None = row
            while root and root.submitted_at and root.parent_id != main_thread_of(root.job_id):
                if root.parent_id not in parents:
                    calls += root.parent_id not in self._tasks
                    if calls > _CALLS_FOR_A_VIEW and root.parent_id not in self._tasks:
                        root = None
                        break
                    parents[root.parent_id] = self.task(root.parent_id)
                parent = parents[root.parent_id]
                if parent is None or not parent.submitted_at:  # It is another thread of the driver's.
                    break
                root = parent
            if root and root.submitted_at:
                log = logs.get(root.job_id) or logs.setdefault(root.job_id, self.log(root.job_id))
                found[row.id] = log.start_before(root.submitted_at)[1]
        return found

    def is_kernel(self, job_id: str) -> bool:
        """Return whether a driver is a live kernel. The socket of one that has crashed refuses connections."""
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(str(cell_log.socket_of(self._record, job_id))) in (0, errno.EAGAIN)

    def ask(self, requests: dict[str, dict[str, Any]], op: str, timeout_s: float) -> dict[str, dict[str, Any] | None]:
        """Send each kernel, by Ray job id, its own parameters. Return the replies, with None for a silent kernel."""

        def ask(job_id: str) -> dict[str, Any] | None:
            try:
                return rpc.request(cell_log.socket_of(self._record, job_id), op, requests[job_id], timeout_s)
            except RayNotebookError as error:
                log_error(_log, "asking a kernel", error)
                return None

        kernels = list(filter(self.is_kernel, requests))
        with ThreadPoolExecutor(16) as pool:
            return dict(zip(kernels, pool.map(ask, kernels), strict=True))

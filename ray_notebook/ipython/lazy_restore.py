"""After a crash, attaches and restores before the first cell that needs what the crashed kernel had."""

import ast
import contextvars
import logging
import os
import re
import threading
from typing import Any

import psutil
from IPython.core.error import InputRejected

from ray_notebook.api import lifecycle, session
from ray_notebook.checkpoints.cell_names import EVERYTHING
from ray_notebook.checkpoints.set_since import SetSince
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.limits import memory_usage
from ray_notebook.host.suppressed import log_error
from ray_notebook.host.text import name_list
from ray_notebook.ipython.run_magic import KernelFront
from ray_notebook.recovery import cell_reads, kernel_log
from ray_notebook.recovery.faults import tell
from ray_notebook.recovery.identity import identify
from ray_notebook.recovery.start_options import RecordedStart
from ray_notebook.recovery.waiting import WaitingState

_EVENT = "pre_run_cell"
_ASKS_FOR_NO_RESTORE = re.compile(r"%ray_(re)?start\b.*--no[-_]restore|start\(.*\bno_restore\b")

_log = logging.getLogger(__name__)


def prepare(shell: Any) -> None:
    """Import all of our code that a restore needs.

    Ray is left out, because the first cell may yet set a variable that Ray reads at import, or upgrade a package.
    """
    session.import_saving()
    KernelFront(shell, None).prepare()


class LazyRestore:
    """Looks at each cell of a kernel that may follow a crash, until it has restored, offered, or has nothing to do."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._pid = os.getpid()
        self._set_since = SetSince()
        self._names: set[str] | None = None
        """The crashed kernel's names, once a cell has made it worth waiting for its last save."""
        self._bound: set[str] = set()
        """The names that this kernel has had. One that it no longer has was deleted on purpose."""
        self._is_open = True
        shell.events.register(_EVENT, self.before_cell)

    def before_cell(self, info: Any) -> None:
        """Restore if the cell needs it. Only an interrupt keeps the cell from running."""
        is_own_thread = os.getpid() == self._pid and threading.current_thread() is threading.main_thread()
        if not (info.store_history and is_own_thread):
            return
        callbacks, context = list(self._shell.events.callbacks[_EVENT]), contextvars.copy_context()
        try:
            self._consider(info.raw_cell)
        except KeyboardInterrupt:
            self._shell.ast_transformers.insert(0, _RejectCell(self._shell))
        except Exception as error:
            self._close()
            log_error(_log, "restoring before a cell", error)
            cause = str(error) if isinstance(error, RayNotebookError) else f"{type(error).__name__}: {error}"
            tell(f"Could not attach as the last kernel had. {cause} Run %ray_start to try again.")
        # IPython calls only the callbacks that it had when the event began.
        for callback in [each for each in self._shell.events.callbacks[_EVENT] if each not in callbacks]:
            callback(info)
        if not self._is_open and _awaits(self._shell, info):
            _keep_context_variables(self._shell, context)

    def _consider(self, source: str) -> None:
        if session.current() is not None:
            self._close()
            return
        namespace = self._shell.user_ns
        self._bound |= namespace.keys()
        cell = cell_reads.of_cell(source, namespace, self._shell.transform_cell)
        wanted = cell.read - (self._bound - {EVERYTHING})
        if wanted and not _ASKS_FOR_NO_RESTORE.search(source):
            self._restore_for(wanted)
        self._bound |= cell.deleted

    def _restore_for(self, wanted: set[str]) -> None:
        if self._names is not None and not self._needed(wanted):
            return
        # Since an earlier cell asked, the variables may have been forgotten, or have become too old.
        waiting = WaitingState.find(identify(self._shell))
        if waiting is None:
            self._close()
            return
        self._names = waiting.names
        needed = self._needed(wanted)
        if not needed:
            return
        self._close()
        kernel_log.start(self._shell)
        front = KernelFront(self._shell, None)
        reason = waiting.held_back(self._lacking(), memory_usage(), psutil.Process().memory_info().rss)
        if reason or waiting.start is None:
            front.recovered(waiting.offer(str(reason)))
            return
        names = sorted(needed - {EVERYTHING})
        needs = f"reads {name_list(names, 3)}" if names else "may need what the last kernel had"
        front.say(f"This cell {needs}, so ray-notebook restores first.")
        self._start(waiting.start, front)

    def _lacking(self) -> set[str]:
        """Return the crashed kernel's names that this one has never had. After `%reset` there are none."""
        return set() if EVERYTHING in self._bound else (self._names or set()) - self._bound

    def _needed(self, wanted: set[str]) -> set[str]:
        return wanted & {EVERYTHING, *self._lacking()}

    def _start(self, start: RecordedStart, front: KernelFront) -> None:
        deleted = (self._names or set()) - self._lacking() - self._shell.user_ns.keys()
        try:
            with self._set_since.protecting(deleted):
                front.attached(lifecycle.start_cluster(start.options, front, attach=True))
        finally:
            # The cell may crash again, and must not take along what was set before it.
            if own := session.current():
                own.save_before_cell(self._shell.displayhook.prompt_count - 1 or None)

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._set_since.close()
            self._shell.events.unregister(_EVENT, self.before_cell)


def _awaits(shell: Any, info: Any) -> bool:
    return bool(shell.should_run_async(info.raw_cell, transformed_cell=shell.transform_cell(info.raw_cell)))


def _keep_context_variables(shell: Any, before: contextvars.Context) -> None:
    """Give later cells the context variables that a restore has set, such as the settings of NumPy and `decimal`.

    A cell with a top-level `await` runs in a copy of the kernel's context, which ends with the cell.
    """
    now = contextvars.copy_context()
    changed = {key: value for key, value in now.items() if key not in before or before[key] is not value}

    def set_again(info: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            for key, value in changed.items():
                key.set(value)
            if not _awaits(shell, info):
                shell.events.unregister(_EVENT, set_again)

    shell.events.register(_EVENT, set_again)


class _NotRun(InputRejected):
    """The error of a cell whose restore was interrupted."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class _RejectCell(ast.NodeTransformer):
    """Keeps one cell from running. An event's callback cannot, because IPython goes on whatever that raises."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def visit(self, node: ast.AST) -> None:
        """Raise the error that IPython shows for the cell."""
        self._shell.ast_transformers.remove(self)
        raise _NotRun("This cell was not run, because the restore before it was interrupted.")

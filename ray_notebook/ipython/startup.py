"""What our IPython start-up file does: it registers the magics, and has a kernel's first cell look for a crash.

Every kernel of the environment imports this module, so it imports next to nothing. Start-up files that other
releases installed call `activate`, so its name is fixed.
"""

import logging
import sys
from typing import Any

from ray_notebook.errors import RayNotebookError
from ray_notebook.host import config, paths
from ray_notebook.host.shell import current_shell
from ray_notebook.host.suppressed import logged
from ray_notebook.ipython import magics

# The kernel first answers the requests with which a front end finds out that it has started.
_LOAD_AFTER_S = 0.1

_log = logging.getLogger(__name__)


def activate() -> None:
    """Prepare the running shell, unless `[ipython] startup` is false."""
    shell, is_on = current_shell(), True
    with logged(_log, "reading the start-up setting", RayNotebookError):  # `%ray_start` reports a bad file.
        is_on = config.is_startup_on()
    if shell is None or not is_on:
        return
    # Unlike `register_lazy`, this gives completion and help in IPython 7.34 too.
    magics.register(shell)
    # A terminal never restores by itself.
    if "ipykernel.kernelapp" in sys.modules and hasattr(shell, "kernel"):
        shell.events.register("pre_run_cell", _before_first_cell)
        sys.modules["tornado.ioloop"].IOLoop.current().call_later(_LOAD_AFTER_S, _load_while_idle)


def _may_have_crashed(shell: Any) -> bool:
    from ray_notebook.recovery.crash_hint import may_have_crashed

    connection_file = sys.modules["ipykernel.kernelapp"].IPKernelApp.instance().abs_connection_file
    return may_have_crashed(paths.home(), str(connection_file), shell.user_ns)


def _load_while_idle() -> None:
    """After a crash, import the code that restores while the user has not yet run a cell.

    This runs on the kernel's main thread, so no cell can fork or import in the middle of it.
    """
    shell, path = current_shell(), sys.path[:]
    try:
        sys.path[:] = filter(None, path)  # No file in the notebook's folder may run before a cell does.
        with logged(_log, "loading the code that restores"):
            if _before_first_cell in shell.events.callbacks["pre_run_cell"] and _may_have_crashed(shell):
                from ray_notebook.ipython.lazy_restore import prepare

                prepare(shell)
    finally:
        sys.path[:] = path


def _before_first_cell(info: Any) -> None:
    if not info.store_history:  # Front ends run their own code in this way.
        return
    shell, restore = current_shell(), None
    with logged(_log, "looking for a crashed kernel"):
        if _may_have_crashed(shell):
            from ray_notebook.ipython.lazy_restore import LazyRestore

            restore = LazyRestore(shell)
    shell.events.unregister("pre_run_cell", _before_first_cell)  # After an interrupt, the next cell looks again.
    if restore is not None:
        restore.before_cell(info)

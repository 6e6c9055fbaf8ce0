"""Keeps a kernel from mixing the modules of two releases. Importing this module makes the check.

An upgrade replaces our files under kernels that have imported some of them. Such a kernel runs no code of this release
until it first uses a magic or a public module, so each of those imports this module before any other of ours.
"""

import contextlib
import importlib
import sys

from ray_notebook.errors import RayNotebookError

RELEASE = "0.2.0"

# One of its functions may be running, and would no longer find itself among IPython's callbacks.
_STARTUP = "ray_notebook.ipython.startup"


def _reload_or_refuse() -> None:
    """Reload the few modules that registered the magics. A kernel that has used them holds objects of the old code."""
    if "ray_notebook.cluster.records" in sys.modules:
        raise RayNotebookError(
            "ray-notebook was upgraded after this kernel had loaded it, and this needs a restart of the kernel. "
            "Then run %ray_start and %ray_state restore to get the saved variables back. The cluster and its jobs "
            "go on, but this kernel's tasks and plain actors end, so let them finish first."
        )
    for name, module in list(sys.modules.items()):  # Each comes after those that it imports.
        is_ours = name.partition(".")[0] == "ray_notebook"
        if is_ours and name != _STARTUP and not getattr(module.__spec__, "_initializing", False):
            with contextlib.suppress(ModuleNotFoundError):  # This release no longer has it.
                importlib.reload(module)


if "ray_notebook.ipython.magics" in sys.modules and vars(sys.modules["ray_notebook"]).get("_RELEASE") != RELEASE:
    _reload_or_refuse()

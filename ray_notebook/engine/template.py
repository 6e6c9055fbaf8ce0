"""Prepares a template: a process that has imported Ray and done nothing else, so that workers can be its forks.

A fork is used only when it cannot differ from a new Python. The same packages must be installed, and each variable
that the interpreter, the loader or the import of Ray has read must have the same value.
"""

import contextlib
import gc
import importlib
import logging
import os
import runpy
import site
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from ray_notebook.engine import compat, private_names
from ray_notebook.host.collector import collection_paused
from ray_notebook.host.patches import Patches
from ray_notebook.host.suppressed import log_error

_log = logging.getLogger(__name__)

# We cannot see these being read, because native code reads them or a library searches all variables for them.
_UNSEEN = ("PYTHON", "LD_", "MALLOC_", "GLIBC_", "GRPC_", "LANG", "LC_", "TZ", "HOME", "TQDM_")
# Ray sets these itself.
_SET_LATER = ("PYTHONBREAKPOINT", "RAY_CLIENT_MODE")


@dataclass(frozen=True)
class Template:
    """The environment and packages under which this process imported Ray, and the variables that Ray read."""

    env: dict[str, str]
    read: frozenset[str]
    packages: frozenset[str]

    def fits(self, env: Mapping[str, str]) -> bool:
        """Return whether a fork would behave like a new Python that is started with `env`."""
        names = {*self.read, *(name for name in (*env, *self.env) if name.startswith(_UNSEEN))}.difference(_SET_LATER)
        return all(env.get(name) == self.env.get(name) for name in names) and _packages() == self.packages


def prepare() -> Template | None:
    """Import Ray and return the template. Return None if the import fails or this process is not safe to fork."""
    if sys.platform != "linux":
        return None
    env, packages, read = dict(os.environ), _packages(), set()
    look_up = type(os.environ).__getitem__

    def noted(variables: "os._Environ[str]", name: str) -> str:
        if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):
            read.add(name)
        return str(look_up(variables, name))

    try:
        with Patches() as patches, collection_paused():
            patches.attribute(type(os.environ), "__getitem__", noted)
            importlib.import_module("ray")
            # The first call finds the memory for the title through the original variables, which a fork replaces.
            sys.modules["ray"]._raylet.getproctitle()
            for name in ("journal.worker", "engine.waits", "engine.boot.mark_trials"):  # Every worker needs these.
                importlib.import_module(f"ray_notebook.{name}")
    except Exception as error:  # The head process imports Ray again, and reports the error then.
        log_error(_log, "importing Ray for the worker template", error)
        return None
    # No check of names can tell whether another Ray keeps state from its import that a fork must not share.
    if not compat.is_tested("ray") or compat.imported_version("ray") < private_names.OLDEST_RAY_WITH_FORKED_WORKERS:
        return None
    # Threads do not survive a fork, and numpy would give every fork the same random numbers.
    if len(os.listdir("/proc/self/task")) > 1 or "numpy" in sys.modules:
        return None
    gc.freeze()  # or a collection would write to every shared page
    return Template(env, frozenset(read), packages)


def run_script(argv: list[str], env: Mapping[str, str]) -> NoReturn:
    """Continue in a fork as `python *argv` would, with the environment `env`."""
    kept = {name: os.environ[name] for name in _SET_LATER if name in os.environ}
    os.environ.clear()
    os.environ.update(kept | dict(env))
    tempfile.tempdir = None
    sys.path_importer_cache.clear()
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
    sys.exit(0)


def _packages() -> frozenset[str]:
    names: set[str] = set()
    for folder in (*site.getsitepackages(), site.getusersitepackages()):
        with contextlib.suppress(OSError):
            names.update(os.listdir(folder))
    return frozenset(names - {"__pycache__"})

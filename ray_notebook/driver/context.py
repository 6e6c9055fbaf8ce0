"""Tells the head process the folder, environment, imports and settings that this driver's workers should have."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import site
import sys
import threading
import time
import types
import zlib
from collections.abc import Mapping
from importlib.machinery import PathFinder
from typing import Any

import psutil

from ray_notebook.checkpoints.serializers.credentials import is_secret_variable, repeats_any
from ray_notebook.checkpoints.settings import environ
from ray_notebook.cluster import control, environment
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.engine.context_numbers import DETAILS_VARIABLE, NUMBER_VARIABLE
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import tools_path
from ray_notebook.host.python import with_our_imports
from ray_notebook.host.suppressed import log_error, logged
from ray_notebook.journal.surroundings import is_portable

# After two failures in a row, sending pauses for this long, so that a frozen head does not delay every Ray call.
_PAUSE_S = 10

_log = logging.getLogger(__name__)


class ContextPublisher:
    """Sends one driver's contexts to the head process. It is called before each Ray call, so it must be fast."""

    def __init__(self, record: ClusterRecord, job_id: str) -> None:
        self._record, self._job_id = record, job_id
        self._lock = threading.RLock()
        self._seen: tuple[Any, ...] | None = None
        self._sent: dict[str, Any] | None = None
        self._failed = False
        self._paused_until = 0.0
        self._names_seen: set[str] = set()
        self._own_modules: set[str] = set()
        self._numbers: dict[bytes, str] = {}
        self._present = "", b""
        self._earlier: dict[bytes, str] = {}
        self._is_used = False
        self._extras: dict[str, Any] = {"settings": {}}

    @property
    def is_behind(self) -> bool:
        """Whether a change could not be sent, so that `use` gives an earlier context."""
        return self._failed and bool(self._numbers)

    def use(self) -> tuple[str, bytes]:
        """Return the number and description of the context that `publish` sent. From now on, a change gets a new one.

        The description holds only what a checkpoint may: the folder, the settings, and the variables that cells wrote.
        """
        self._is_used = True
        return self._present

    def number_of(self, description: bytes) -> str:
        """Send the present context with the parts that a description from `use` holds, and return its number."""
        with self._lock:
            if description not in self._earlier:
                folder, stored, settings = json.loads(zlib.decompress(description))
                since = {name: _first_variables().get(name) for name in environ.read()[0]}
                env = environment.changed(os.environ, since | stored)
                self._seen = None
                number = self._publish(folder if os.path.isdir(folder) else _folder(), env, {"settings": settings})
                if number is None:
                    raise RayNotebookError("Ray's head process does not answer.")
                self._earlier[description], self._is_used = number, True
            return self._earlier[description]

    def add(self, **extras: Any) -> None:
        """Make these details part of the context, from the next `publish` on."""
        with self._lock:
            if self._extras | extras != self._extras:
                self._extras, self._seen, self._earlier = self._extras | extras, None, {}

    def publish(self) -> None:
        """Send the context if the head process does not have it. When it does, this takes about two microseconds."""
        if self._record.external:
            return
        # CPython keeps the variables in `_data`, a plain dict that is far quicker to compare.
        raw = getattr(os.environ, "_data", os.environ)
        if (_folder(), raw, sys.path, len(sys.modules)) == self._seen or time.monotonic() < self._paused_until:
            return
        with self._lock:
            seen = (_folder(), dict(raw), list(sys.path), len(sys.modules))
            if (number := self._publish(seen[0], os.environ, {})) is not None:
                description = json.dumps([seen[0], environ.read()[0], self._extras["settings"]])
                self._seen, self._present = seen, (number, zlib.compress(description.encode()))

    def _publish(self, folder: str, given: Mapping[str, str], extras: dict[str, Any]) -> str | None:
        """Send a context unless it is the last that was sent. Return its number, or None after a failure."""
        own, extras = tools_path.removed(given), self._extras | extras
        # The journal checks these variables even if only native code reads them.
        changed = " ".join(sorted(name for name, value in own.items() if _first_variables().get(name) != value))
        env = {**with_our_imports(own), "RAY_NOTEBOOK_SET_VARIABLES": changed}
        path, files, imports = self._imports(folder)
        key = hashlib.sha256(json.dumps([folder, env, path, extras], sort_keys=True).encode()).digest()
        number = self._numbers.get(key, str(len(self._numbers) + 1)) if self._is_used else ""
        details = {**path, **extras, "modules": files, "variables": _for_other_machines(own)}
        env |= {NUMBER_VARIABLE: number, DETAILS_VARIABLE: json.dumps(details)}
        context = {"cwd": folder, "env": env, "imports": imports}
        if context != self._sent and not self._send(context):
            return None
        if not self._is_used:
            self._numbers.clear()
        self._numbers[key] = number
        return number

    def _send(self, context: dict[str, Any]) -> bool:
        # After a failure or an interrupt the head may have either context, so the next call must send again.
        self._seen = self._sent = None
        try:
            control.call_head(self._record, "set_context", job_id=self._job_id, **context)
        except RayNotebookError as error:
            # The user's call goes on: running workers are not affected, and the guard reports a head that is gone.
            log_error(_log, "sending the workers' folder and environment to the head process", error)
            self._paused_until = time.monotonic() + _PAUSE_S if self._failed else 0
            self._failed = True
            return False
        self._sent, self._failed = context, False
        return True

    def _imports(self, folder: str) -> tuple[dict[str, list[str]], dict[str, str], dict[str, Any]]:
        """Return the user's part of the import path, the modules that it would not find, and what all workers get.

        The interpreter's part is left out, since a runtime environment brings its own. What all workers get lets one
        that is already running, such as an actor, import what the driver has added since.
        """
        path = [os.path.normpath(os.path.join(folder, entry)) for entry in sys.path if isinstance(entry, str)]
        installed = {*site.getsitepackages(), site.getusersitepackages()}
        library = os.path.dirname(os.__file__)
        roots = tuple(root + os.sep for root in (library, *installed))
        own = [e for e in path if not (e + os.sep).startswith(roots) and not e.startswith(library[:-4])]
        first = next((index for index, entry in enumerate(path) if entry in installed), len(path))
        modules, files = sys.modules.copy(), {}
        # Python would remember that a folder is missing, and not import from it once it has been made.
        present = list(filter(os.path.exists, path))
        for name in modules.keys() - self._names_seen | self._own_modules:
            if "." not in name and name in modules:
                _send_by_value_if_made_in_memory(name, modules[name])
                file = _file_of(name, modules[name])
                if file and not file.startswith(roots):
                    self._own_modules.add(name)
                    if getattr(PathFinder.find_spec(name, present), "origin", None) != file:
                        files[name] = file
        self._names_seen.update(modules)
        parts = {
            "before": [entry for entry in own if entry in path[:first]],
            "after": [entry for entry in own if entry not in path[:first]],
        }
        files = dict(sorted(files.items()))
        return parts, files, {**parts, "modules": files}


def _folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return "/"


def _for_other_machines(env: Mapping[str, str]) -> dict[str, str | None]:
    """Return the variables that the notebook has set or deleted, less credentials and those about this machine."""
    stored, others = environ.read()
    secrets = [value for name, value in env.items() if len(value) > 6 and is_secret_variable(name, value)]
    values = {name: env.get(name) for name in (*stored, *others) if is_portable(name)}
    return {
        name: value
        for name, value in values.items()
        if value is None or not (is_secret_variable(name, value) or repeats_any(value, secrets))
    }


@functools.cache
def _first_variables() -> dict[str, str]:
    """Return the environment with which this process started."""
    with logged(_log, "reading this process's first environment", psutil.Error):
        return dict(psutil.Process().environ())
    return {}


def _send_by_value_if_made_in_memory(name: str, module: object) -> None:
    """Have a module that was built with `types.ModuleType` pickled with each task, since no worker can import it."""
    if type(module) is types.ModuleType and not name.startswith("_"):
        contents = vars(module)
        has_code = any(isinstance(v, types.FunctionType) and v.__globals__ is contents for v in list(contents.values()))
        if has_code and contents.get("__spec__") is None and not contents.get("__file__"):
            with contextlib.suppress(ValueError):  # it is known by another name than its own
                sys.modules["ray.cloudpickle"].register_pickle_by_value(module)


def _file_of(name: str, module: object) -> str | None:
    try:
        # Not getattr, which would load a lazy module.
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return os.path.abspath(file) if isinstance(file, str) and not name.startswith("__") else None

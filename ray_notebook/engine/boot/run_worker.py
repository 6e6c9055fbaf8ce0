"""Runs Ray's worker, lets it import whatever its driver can, and has it keep the journal and share its stacks."""

import sys

if not sys.flags.safe_path:
    del sys.path[0]

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import runpy
import socket
from collections.abc import Sequence
from types import ModuleType

# These are taken before the journal wraps them, so that the driver's file does not count as a task's input.
_stat, _open = os.stat, open


class DriverImports:
    """An import finder that follows the driver's `sys.path`, which may grow after this worker has started.

    It is the last finder, so it costs one `stat` for each import that would have failed.
    """

    def __init__(self, file: str, relay: str | None) -> None:
        self._file, self._relay = file, relay
        self._version = 0
        self._modules: dict[str, str] = {}

    def refresh(self) -> bool:
        """Add the driver's new path entries to `sys.path`. Return whether the driver's file had changed."""
        try:
            version = _stat(self._file).st_mtime_ns
            if version == self._version:
                return False
            with _open(self._file, "rb") as file:
                imports = json.load(file)
        except (OSError, ValueError):
            return False
        self._version, self._modules = version, imports["modules"]
        # Ahead of the installed packages as in the driver, but behind what a runtime environment put first.
        packages = next((i for i, entry in enumerate(sys.path) if entry.endswith("-packages")), len(sys.path))
        sys.path[packages:packages] = [entry for entry in imports["before"] if entry not in sys.path]
        sys.path.extend(entry for entry in imports["after"] if entry not in sys.path)
        return True

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Find a module on the driver's latest path, or among the modules that the driver loaded from a file."""
        if path is None and self._relay and not _asked_by_a_library():
            self._fetch(self._relay)
        if path is None and self.refresh() and (spec := importlib.machinery.PathFinder.find_spec(name)):
            return spec
        if name in self._modules:
            return importlib.util.spec_from_file_location(name, self._modules[name])
        return None

    def _fetch(self, relay: str) -> None:
        """Ask the node process to update the file, which is only a copy on a node other than the head."""
        request = {"op": "fetch_imports", "params": {"job_id": os.path.basename(self._file)}}
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(10)
            connection.connect(relay)
            connection.sendall(json.dumps(request).encode() + b"\n")
            connection.recv(4096)


def _asked_by_a_library() -> bool:
    """Return whether a library makes this import. Their many optional imports are not worth a network request."""
    frame = sys._getframe(2)
    while frame.f_back and "importlib" in frame.f_code.co_filename:
        frame = frame.f_back
    file = frame.f_code.co_filename
    unpickling = any(word in os.path.basename(file) for word in ("pickle", "serialization", "function_manager"))
    return not unpickling and ("-packages" in file or file.startswith(os.path.dirname(os.__file__)))


def _mark_trials() -> None:
    try:
        _import_ours("engine.boot.mark_trials").install()
    except Exception as error:  # Tasks must run all the same.
        print(f"ray-notebook: the logs of this worker's trials are not kept: {error!r}", file=sys.stderr)


def _import_ours(name: str) -> ModuleType:
    """Import a module of our package. It is loaded from beside this script, since this Python may lack it."""
    if "ray_notebook" not in sys.modules:
        package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        spec = importlib.util.spec_from_file_location("ray_notebook", os.path.join(package, "__init__.py"))
        if spec and spec.loader:
            sys.modules["ray_notebook"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["ray_notebook"])
    return importlib.import_module(f"ray_notebook.{name}")


def _keep_journal(file: str, relay: str | None, set_variables: str) -> None:
    try:
        _import_ours("journal.worker").install(file, relay, set_variables)
    except Exception as error:  # Tasks must run all the same.
        print(f"ray-notebook: after a crash, this worker's tasks will run again: {error!r}", file=sys.stderr)


def _share_stacks(folder: str) -> None:
    try:
        _import_ours("host.stack_agent").start(folder, _import_ours("engine.waits").WaitReporter().tick)
    except Exception as error:  # Tasks must run all the same.
        print(f"ray-notebook: %ray_inspect cannot show this worker's stack: {error!r}", file=sys.stderr)


def _report_unless_terminated(unraisable: "sys.UnraisableHookArgs") -> None:
    """Print an error from a finalizer, unless it is the SystemExit that Ray's SIGTERM handler raises.

    That signal may reach a worker that is already exiting, as at the end of a trial.
    """
    if not hasattr(unraisable.exc_value, "ray_terminate_msg"):
        sys.__unraisablehook__(unraisable)


def main() -> None:
    """Install our import finders, and run Ray's `default_worker.py`."""
    # Ray first, so that a user's `yaml.py` cannot break it.
    import ray

    # Ray records only the last 500 characters of a task's traceback, which may lack even the exception's name.
    if "RAY_MAX_APPLICATION_ERROR_LENGTH" not in os.environ:
        limits = sys.modules["ray._private.ray_constants"]
        vars(limits).update(MAX_APPLICATION_ERROR_LEN=4000, MAX_APPLICATION_ERROR_LENGTH=4000)
    _mark_trials()
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _report_unless_terminated
    if node_socket := os.environ.get("RAY_NOTEBOOK_HEAD_SOCKET"):
        _share_stacks(os.path.dirname(node_socket))
    set_variables = os.environ.pop("RAY_NOTEBOOK_SET_VARIABLES", "")
    if file := os.environ.pop("RAY_NOTEBOOK_IMPORTS", None):
        relay = os.environ.pop("RAY_NOTEBOOK_IMPORTS_RELAY", None)
        _keep_journal(file, relay, set_variables)
        imports = DriverImports(file, relay)
        imports.refresh()
        sys.meta_path.append(imports)
    # Otherwise Ray's state API, which Train calls, searches this machine's processes and may find two clusters.
    if address := next((a.partition("=")[2] for a in sys.argv if a.startswith("--gcs-address=")), None):
        os.environ.update(RAY_ADDRESS=address, RAY_API_SERVER_ADDRESS=address)
    script = os.path.join(os.path.dirname(ray.__file__), "_private", "workers", "default_worker.py")
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()

"""Imports Ray in a fork first, so that an import that crashes or hangs cannot harm this process."""

import contextlib
import faulthandler
import hashlib
import importlib
import importlib.util
import json
import logging
import os
import select
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from ray_notebook.cluster.launch import StartFailed
from ray_notebook.driver.log_filter import without_info_lines
from ray_notebook.engine import compat
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.collector import collection_paused
from ray_notebook.host.files import write_json
from ray_notebook.host.processes import describe_exit
from ray_notebook.host.suppressed import log_error, logged

# The exit status alone would pass an import that calls `os._exit(0)`.
_IMPORTED = b"\0imported"
_DECIDING_VARIABLES = ("RAY_", "GRPC_", "PROTOCOL_BUFFERS_", "LD_")

_log = logging.getLogger(__name__)


def require_real_ray() -> None:
    """Raise if `import ray` would find nothing, or would find a file of the user's."""
    importlib.invalidate_caches()
    spec = sys.modules["ray"].__spec__ if sys.modules.get("ray") else importlib.util.find_spec("ray")
    if spec is None or spec.origin is None:
        oldest = compat.format_version(compat.OLDEST_RAY)
        raise RayNotebookError(f"Ray is not installed for {sys.executable}. Run `%pip install 'ray>={oldest}'`.")
    origin = Path(spec.origin)
    if not spec.submodule_search_locations or not (origin.parent / "remote_function.py").exists():
        culprit = origin.parent if spec.submodule_search_locations else origin
        again = "restart the kernel" if "ray" in sys.modules else "run this again"
        raise RayNotebookError(f"{culprit} hides the real Ray package. Rename it, then {again}.")


def import_ray(proofs: Path, timeout_s: float) -> None:
    """Import Ray, after trying it in a fork unless a file in `proofs` shows that the same import worked before."""
    if "ray" in sys.modules:
        return
    proof = proofs / _import_fingerprint()
    loaded = {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names
    if sys.platform == "linux" and not _worked_beside(loaded, proof):
        _try_import_in_fork(timeout_s)
        with logged(_log, "noting that Ray can be imported", OSError):
            proofs.mkdir(exist_ok=True)
            write_json(proof, sorted(loaded))
    try:
        # On import, Ray 2.52 to 2.61 log a request for a newer ipywidgets than Colab can have.
        with without_info_lines("ray.widgets.util"), _interrupt_held(), collection_paused():
            importlib.import_module("ray")
    except Exception as error:
        raise StartFailed(f"Ray cannot be imported: {error!r}", traceback.format_exc(limit=-3)) from None


@contextlib.contextmanager
def _interrupt_held() -> Iterator[None]:
    """Delay one interrupt until the block ends, since an interrupted import leaves Ray half loaded for good."""
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        held.append(number)
        if len(held) > 1:
            raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if held:
        raise KeyboardInterrupt


def _worked_beside(loaded: set[str], proof: Path) -> bool:
    """Return whether the last trial had all these packages loaded. After a crash, a kernel has fewer than before."""
    try:
        return loaded.issubset(json.loads(proof.read_bytes()))
    except (OSError, ValueError):
        return False


def _import_fingerprint() -> str:
    """Return a hash of what else decides whether the import works: packages, the user's modules and variables."""
    # Ray (2.52 to 2.61) ends the process on import if one of its settings, such as RAY_health_check_period_ms, is bad.
    facts: list[object] = [sorted(item for item in os.environ.items() if item[0].startswith(_DECIDING_VARIABLES))]
    for entry in sys.path:
        with contextlib.suppress(OSError):
            if entry.endswith("-packages"):
                facts.append(os.stat(entry).st_mtime_ns)
            else:
                facts.append(sorted(name for name in os.listdir(entry or ".") if _is_module(entry, name)))
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def _is_module(folder: str, name: str) -> bool:
    """A folder without `__init__.py`, such as one of results, runs no code and hides no package."""
    return name.endswith(".py") or (name.isidentifier() and os.path.exists(os.path.join(folder, name, "__init__.py")))


def _try_import_in_fork(timeout_s: float) -> None:
    reader, writer = os.pipe()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of forks beside threads; this child has a deadline
            pid = os.fork()
    except OSError as error:  # There is no room for a fork. The head process imports the same Ray.
        log_error(_log, "forking to try the import of Ray", error)
        os.close(reader)
        os.close(writer)
        return
    if not pid:
        _import_in_child(writer)
    os.close(writer)
    output, finished = b"", False
    try:
        deadline = time.monotonic() + timeout_s
        poller = select.poll()
        poller.register(reader, select.POLLIN)
        while not finished and poller.poll(max(0, deadline - time.monotonic()) * 1000):
            chunk = os.read(reader, 65536)
            output, finished = (output + chunk)[-8000:], not chunk
    finally:
        os.close(reader)
        if not finished:
            os.kill(pid, signal.SIGKILL)
        try:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except ChildProcessError:  # SIGCHLD is ignored here
            code = 0
    if not (finished and output.endswith(_IMPORTED)):
        what = describe_exit(code) if finished else f"did not finish in {timeout_s:g} s"
        log = "\n".join(line[:300] for line in output.decode(errors="replace").splitlines()[:24])
        raise StartFailed(
            f"Ray cannot be imported here: a trial of `import ray` in a copy of this process {what}.", log
        )


def _import_in_child(writer: int) -> NoReturn:
    code = 1
    try:
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        os.closerange(3, 65536)
        sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        faulthandler.enable(sys.stderr, all_threads=False)
        with collection_paused():
            importlib.import_module("ray")
        os.write(2, _IMPORTED)
        code = 0
    except BaseException:
        traceback.print_exc(limit=-4)
    finally:
        os._exit(code)

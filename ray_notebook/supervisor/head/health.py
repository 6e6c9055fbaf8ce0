"""Detects that Ray has died or stopped working, so that drivers disconnect and the supervisor restarts it."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from ray_notebook.engine.node import ENV_AGENT
from ray_notebook.engine.raylet import Child, was_sent_sigterm
from ray_notebook.host.exits import ExitWatch
from ray_notebook.host.processes import ProcessId, describe_exit
from ray_notebook.supervisor.temp_folder import deletion_cause, is_deleted

_CHECK_S = 5
# As long as stock Ray waits, since a busy machine or a network outage can silence a GCS that is alive.
_SILENCE_S = 60
# By default the GCS of Ray 2.52 to 2.61 takes a raylet for dead after five checks, of up to 13 s each.
_RAYLET_SILENCE_S = 65
_CHECK_BROKEN = (
    "ray-notebook cannot read this Ray's list of nodes ({error}), so it will not notice a frozen raylet. "
    "Ray keeps running. See %ray_doctor, and %ray_logs for the traceback."
)

_log = logging.getLogger(__name__)


class RayHealth:
    """Watches Ray's processes and its GCS, and keeps the first fault. It calls `on_fault` when Ray breaks."""

    def __init__(self, temp_dir: Path | None, on_fault: Callable[[], None]) -> None:
        self.fault: str | None = None
        """How Ray broke, as a clause such as "its raylet died"."""
        self.notice: str | None = None
        """A line for the user if the check itself does not work with this Ray."""
        self.children: dict[str, Child] = {}
        """The daemons that are children of this process, whose exit codes can therefore be read."""
        self.vital: dict[str, ProcessId] = {}
        """The daemons without which Ray cannot work, by the name that users know."""
        self.sockets: Sequence[Path] = ()
        """The socket files that a new driver needs. Ray 2.52 to 2.61 end a driver that cannot find theirs."""
        self._temp_dir = temp_dir
        self._unnoticed_s = 0.0
        self._on_fault = on_fault
        self._faulted = threading.Event()
        self._node_is_alive: Callable[[], bool] = lambda: True

    def start(self, node_is_alive: Callable[[], bool]) -> None:
        """Start watching a Ray that is ready. `node_is_alive` asks the GCS, and raises if that does not answer."""
        self._node_is_alive = node_is_alive
        self._gcs_answers()  # now, so that a notice is shown by the start
        threading.Thread(target=self._watch_processes, name="processes", daemon=True).start()
        threading.Thread(target=self._watch_gcs, name="gcs", daemon=True).start()

    def declare(self, fault: str, unnoticed_s: float = 0) -> None:
        """Record that Ray has broken, unless an earlier fault is recorded, and wake those who wait for that."""
        if self.fault is None:
            self._unnoticed_s, self.fault = unnoticed_s, fault
        self._faulted.set()
        self._on_fault()

    def wait_for_fault(self, wait_s: float, check: bool = False) -> dict[str, Any]:
        """Wait up to `wait_s` for a fault and reply with it. A driver sets `check` to have the GCS asked now."""
        if any(map(is_deleted, self.sockets)):
            self.declare(deletion_cause(self._temp_dir))
        if check and self.fault is None:
            if not self._gcs_answers():
                return {"fault": self.fault or "its GCS does not answer"}
            if not all(process.alive() for process in self.vital.values()):
                wait_s = 2
        self._faulted.wait(wait_s)
        return {"fault": self.fault, "unnoticed_s": self._unnoticed_s, "notice": self.notice}

    def _watch_processes(self) -> None:
        if "raylet" not in self.vital:
            return
        watch = ExitWatch(self.vital.values())
        while not watch.wait(1):
            if was_sent_sigterm(self.vital["raylet"].pid):
                self.declare("its raylet was sent SIGTERM, as by `ray stop`")
                return
        self._on_fault()
        self.declare(self._first_death())

    def _first_death(self) -> str:
        for name, process in self.children.items():
            if not ProcessId.of(process.pid) and (code := process.wait()):
                return f"its {name} {describe_exit(code)}"
        dead = [name for name, process in self.vital.items() if not process.alive()]
        return f"its {dead[-1] if dead else 'raylet'} died"

    def _watch_gcs(self) -> None:
        answered_at = time.monotonic()
        while not self._faulted.wait(_CHECK_S):
            if self._gcs_answers():
                answered_at = time.monotonic()
            elif time.monotonic() - answered_at > _SILENCE_S:
                self.declare("its GCS stopped answering", time.monotonic() - answered_at)

    def _gcs_answers(self) -> bool:
        """Ask the GCS about this node, declare a fault if the node is dead, and return whether the GCS answered."""
        try:
            alive = self._node_is_alive()
        except Exception as error:
            if _is_silence(error):
                _log.warning("The GCS did not answer: %s", error)
                return False
            # Our check does not fit this Ray. A restart would lose the user's work and change nothing.
            if self.notice is None:
                _log.exception("Cannot read Ray's list of nodes")
                self.notice = _CHECK_BROKEN.format(error=f"{type(error).__name__}: {error}"[:200])
            return True
        # A process that has exited is left to `_watch_processes`, which can say how it ended.
        if not alive and all(process.alive() for process in self.vital.values()):
            self.declare("its raylet stopped answering", _RAYLET_SILENCE_S)
        return True


def _is_silence(error: Exception) -> bool:
    """Return whether this is how Ray 2.52 to 2.61 report a call to the GCS that failed or timed out."""
    import ray

    return isinstance(error, ray.exceptions.RayError | OSError)


def vital_processes() -> dict[str, ProcessId]:
    """Find Ray's essential daemons among this process's descendants, since `ray.init()` does not list them."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            title = " ".join(process.cmdline()[:3])
            name = {"gcs_server": "GCS", "raylet": "raylet"}.get(process.name())
            if "RuntimeEnvAgent" in title or "runtime_env/agent" in title:
                name = ENV_AGENT
            elif "DashboardAgent" in title or "dashboard/agent.py" in title:
                name = "dashboard agent"
            if name and (identity := ProcessId.of(process.pid)):
                found[name] = identity
    return found

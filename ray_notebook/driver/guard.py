"""Disconnects this process from a dying Ray before Ray can end it.

Ray 2.52 to 2.61 end a driver, with no exception, when it finds its object store gone. So a thread waits for the first
sign of that, interrupts any Ray call in the main thread, and disconnects.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from ray_notebook.cluster import control
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.engine.store_socket import StoreSocket
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.exits import ExitWatch, wait_for_exit
from ray_notebook.host.patches import Patches
from ray_notebook.host.stack_agent import of_other_threads, stack_from

# Not SIGINT: Tune and others catch that and carry on calling Ray.
_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
_LEAVE_S = 4
_TEARDOWN_S = 60


class Guard:
    """A thread that watches one connection. If Ray goes away before `cancel`, the thread calls `leave` once."""

    def __init__(self, record: ClusterRecord, leave: Callable[[], None]) -> None:
        self._leave = leave
        self._raylet = record.raylet
        self._store: StoreSocket | None = None
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._cancelled = self._triggered = False
        self._channel = socket.socket(socket.AF_UNIX)
        try:
            self._channel.settimeout(5)
            self._channel.connect(str(record.in_temp(control.LIFELINE_SOCKET)))
        except OSError:
            self._channel.close()
            raise RayNotebookError(f"Ray in {record.name!r} is going down. Run %ray_start again.") from None
        self._watch = ExitWatch(filter(None, [record.raylet]), [self._channel.fileno()])
        self._thread = threading.Thread(target=self._run, name="ray-notebook-guard", daemon=True)

    def start(self) -> None:
        """Start watching. Call this once the process is connected."""
        self._store = StoreSocket()
        self._thread.start()

    def is_lost(self) -> bool:
        """Return whether Ray has gone, even if the guard's thread has not woken yet."""
        lost = self._triggered or (not self._cancelled and self._watch.wait(0) and not self._cancelled)
        if lost and self._store and self._raylet and not self._raylet.alive():
            self._store.divert()
        return lost

    def cancel(self) -> bool:
        """Stop guarding, so that the caller can disconnect and `close`. Return False if the guard is disconnecting."""
        with self._lock:
            self._cancelled = not self.is_lost() or self._thread.ident is None
        return self._cancelled

    def close(self) -> None:
        """End the guard. If it is disconnecting, wait for that."""
        if os.getpid() != self._owner:
            return
        if self._cancelled:
            self._shut_channel()
        if self._thread.ident is not None:
            self._thread.join(30)
        if not self._thread.is_alive():
            self._watch.close()
            self._channel.close()

    def _run(self) -> None:
        self._watch.wait()
        with self._lock:
            self._triggered = not self._cancelled
        if self.is_lost() and not sys.is_finalizing():
            try:
                diverter = threading.Thread(target=self._divert_when_raylet_ends, name="ray-notebook-sink", daemon=True)
                with contextlib.suppress(RuntimeError):  # No more threads are allowed. This process must still leave.
                    diverter.start()
                _wait_until_out_of_ray()
                self._leave()
            finally:
                self._shut_channel()

    def _divert_when_raylet_ends(self) -> None:
        """The supervisor ends a raylet that still runs after some seconds, even if this process has not left."""
        if self._raylet and self._store and wait_for_exit(self._raylet, _TEARDOWN_S):
            self._store.divert()

    def _shut_channel(self) -> None:
        # Not close, which would leave the connection open in any child that was forked meanwhile.
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)


def install_interrupt(patches: Patches, interrupt: Callable[[], None]) -> None:
    """Install the signal handler that calls `interrupt` in the main thread when a guard finds it inside Ray."""

    def handle(number: int, frame: FrameType | None) -> None:
        if _inside_ray(frame):
            interrupt()

    if threading.current_thread() is threading.main_thread():
        previous = signal.signal(_SIGNAL, handle)

        def restore() -> None:
            with contextlib.suppress(ValueError):  # not the main thread
                signal.signal(_SIGNAL, previous or signal.SIG_DFL)

        patches.on_undo(restore)


def _wait_until_out_of_ray() -> None:
    """Wait a few seconds for all threads to leave Ray's calls, since disconnecting under one ends the process."""
    main = threading.main_thread()
    deadline = time.monotonic() + _LEAVE_S
    signalled_at = 0.0
    while time.monotonic() < deadline:
        frames = of_other_threads(sys._current_frames)
        if main.ident is not None and _inside_ray(frames.get(main.ident)):
            if time.monotonic() - signalled_at > 1.5 and callable(signal.getsignal(_SIGNAL)):
                signalled_at = time.monotonic()
                signal.pthread_kill(main.ident, _SIGNAL)
        elif not any(_in_api_call(frame) for frame in frames.values()):
            return
        del frames
        time.sleep(0.02)


def _modules(top: FrameType | None) -> list[str]:
    names = []
    for frame in stack_from(top):
        # An import that is broken off would leave half a package behind.
        if frame.f_code.co_name == "<module>" and str(frame.f_globals.get("__name__")).startswith("ray."):
            return []
        names.append(str(frame.f_globals.get("__name__")))
    return names


def _inside_ray(frame: FrameType | None) -> bool:
    names = _modules(frame)
    return any(name.startswith("ray.") for name in names) and __name__ not in names


def _in_api_call(frame: FrameType) -> bool:
    # Ray 2.52 to 2.61 wrap each call of their public API in a function of this module.
    return "ray._private.auto_init_hook" in _modules(frame)

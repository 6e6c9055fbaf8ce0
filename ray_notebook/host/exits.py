"""Waits for processes to end, including those that are not children of this one."""

import os
import select
import time
from collections.abc import Iterable

from ray_notebook.host.processes import ProcessId

_POLL_S = 0.1


def open_pidfd(process: ProcessId) -> int | None:
    """Return a descriptor that becomes readable when the process ends.

    Returns None if the process has already ended, or if the system has no pidfd.
    """
    try:
        descriptor = os.pidfd_open(process.pid)
    except (AttributeError, OSError):
        return None
    if process.alive():
        return descriptor
    os.close(descriptor)
    return None


class ExitWatch:
    """A watch that reports when any of the given processes ends or any of the descriptors becomes readable."""

    def __init__(self, processes: Iterable[ProcessId], descriptors: Iterable[int] = ()) -> None:
        self._pidfds: list[int] = []
        self._polled: list[ProcessId] = []
        for process in processes:
            if (pidfd := open_pidfd(process)) is None:
                self._polled.append(process)
            else:
                self._pidfds.append(pidfd)
        self._descriptors = [*self._pidfds, *descriptors]

    def wait(self, timeout_s: float | None = None) -> bool:
        """Return whether that happened within `timeout_s`. Any thread may call this, and it consumes no event."""
        poller = select.poll()
        for descriptor in self._descriptors:
            poller.register(descriptor, select.POLLIN)
        if not self._polled:
            return bool(poller.poll(None if timeout_s is None else timeout_s * 1000))
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        while all(process.alive() for process in self._polled):
            left = deadline - time.monotonic()
            if poller.poll(max(0, min(left, _POLL_S)) * 1000):
                break
            if left <= 0:
                return False
        return True

    def close(self) -> None:
        """Close the descriptors that this watch opened. Those that the caller gave stay open."""
        self._descriptors = []
        while self._pidfds:
            os.close(self._pidfds.pop())


def wait_for_exit(process: ProcessId, timeout_s: float | None) -> bool:
    """Wait up to `timeout_s` for the process to end, and return whether it did."""
    watch = ExitWatch([process])
    try:
        return watch.wait(timeout_s)
    finally:
        watch.close()

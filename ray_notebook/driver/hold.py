"""Gives the supervisor a copy of this driver's socket to the raylet, so that a crash does not end its Ray job."""

import os
import threading

from ray_notebook.cluster import kept_work
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.engine.store_socket import raylet_socket
from ray_notebook.host.processes import ProcessId

_lock = threading.Lock()
_offered: tuple[ProcessId | None, kept_work.Driver] | None = None
_holder: ProcessId | None = None


def offer(record: ClusterRecord, driver: kept_work.Driver) -> None:
    """Send the socket of the present connection, unless this supervisor has been sent it with the same details."""
    global _offered, _holder
    with _lock:
        if not (record.supervisor and record.supervisor.alive()):
            record = record.refreshed()
        if _offered == (record.supervisor, driver) or record.external:
            return
        _offered, _holder = (record.supervisor, driver), None
        if (descriptor := raylet_socket()) is not None:
            try:
                is_taken = kept_work.hand_over(record, driver, descriptor)
            finally:
                os.close(descriptor)
            if is_taken:
                _holder = record.supervisor
            elif is_taken is None:  # The supervisor does not listen yet, so the next call offers again.
                _offered = None


def forget() -> None:
    """Note that the connection is ending, so that the next one is offered again."""
    global _offered, _holder
    _offered = _holder = None


def is_held() -> bool:
    """Return whether a supervisor would keep this process's Ray job alive through a crash."""
    offered, holder = _offered, _holder
    return bool(offered and holder and (offered[1].run or offered[1].job) and holder.alive())

"""The requests with which a driver has its work kept after a crash, and with which others claim or end that work.

Ids are those of actors and placement groups, in hexadecimal. Where no supervisor answers, or one that is too old to
keep work, nothing is kept. So these functions then do nothing, and raise nothing.
"""

import json
import logging
import socket
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ray_notebook.cluster import control
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.json_data import JsonData
from ray_notebook.host.processes import ProcessId
from ray_notebook.host.suppressed import logged
from ray_notebook.monitor.kept_work import KeptWork

HOLD_SOCKET = "hold"
ACCEPTED = b"!"

_TIMEOUT_S = 5
_ENDING_TIMEOUT_S = 30

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Driver(JsonData):
    """What the supervisor needs to know about a driver whose work it is to keep."""

    job_id: str
    owner: str
    """The same for all kernels of a notebook, and for all attempts at a job."""
    name: str
    run: str | None = None
    """A kernel's run folder."""
    job: str | None = None
    """The folder of a `%%ray_job`."""
    path: str | None = None
    kernel_id: str | None = None
    keep_actors: bool = True


def hand_over(record: ClusterRecord, driver: Driver, raylet_socket: int) -> bool | None:
    """Give the supervisor a copy of this process's socket to the raylet.

    Return whether it took it, or None if it does not listen yet, as while it adopts a running Ray.
    """
    message = {"process": ProcessId.current().to_dict(), "driver": driver.to_dict()}
    with (
        logged(_log, "giving the raylet's socket to the supervisor", OSError, RayNotebookError),
        socket.socket(socket.AF_UNIX) as connection,
    ):
        connection.settimeout(_TIMEOUT_S)
        try:
            connection.connect(str(record.in_temp(HOLD_SOCKET)))
        except ConnectionRefusedError:
            return None
        socket.send_fds(connection, [b" "], [raylet_socket])
        connection.sendall(json.dumps(message).encode() + b"\n")
        return connection.recv(1) == ACCEPTED
    return False


def claim(record: ClusterRecord, ids: Collection[str]) -> None:
    """Keep these actors and placement groups of a crashed kernel for as long as this process lives."""
    if ids:
        _ask(record, "claim_kept", ids=list(ids))


def release(record: ClusterRecord, ids: Collection[str]) -> None:
    """Give up claims. Each actor then ends after its queued calls, unless some process has a handle to it."""
    if ids:
        _ask(record, "release_kept", ids=list(ids))


def give_up(record: ClusterRecord, ids: Collection[str]) -> None:
    """Stop keeping these for the saved variables of this notebook's crashed kernels. Claims on them still count."""
    if ids:
        _ask(record, "give_up_kept", ids=list(ids))


def free_name(record: ClusterRecord, owner: str, name: str, namespace: str) -> bool:
    """End the unclaimed actor with this name that is kept for one `Driver.owner`. Return whether there was one."""
    named = {"owner": owner, "name": name, "namespace": namespace}
    return bool(_work(_ask(record, "free_kept_name", _ENDING_TIMEOUT_S, **named)))


def end(
    record: ClusterRecord, *, owner: str | None = None, job_id: str | None = None, only_tasks: bool = False
) -> list[KeptWork]:
    """End what is kept for one `Driver.owner`, or for one Ray job. Return what there was.

    With neither, all unclaimed work ends. With `owner`, what this process has claimed ends too.
    """
    chosen = {"owner": owner, "job_id": job_id, "only_tasks": only_tasks}
    return _work(_ask(record, "end_kept", _ENDING_TIMEOUT_S, **chosen))


def kept_for(record: ClusterRecord, owner: str) -> list[KeptWork]:
    """Return the unclaimed work that is kept for one `Driver.owner`."""
    return _work(_ask(record, "list_kept", _ENDING_TIMEOUT_S, owner=owner))


def _work(reply: dict[str, Any]) -> list[KeptWork]:
    return [KeptWork.from_dict(item) for item in reply.get("kept", ())]


def _ask(record: ClusterRecord, op: str, timeout_s: float = _TIMEOUT_S, **params: Any) -> dict[str, Any]:
    with logged(_log, f"sending {op} to the supervisor", RayNotebookError):
        return control.call(record.refreshed(), op, timeout_s, process=ProcessId.current().to_dict(), **params)
    return {}

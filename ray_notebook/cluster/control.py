"""Sends requests to a cluster's supervisor and to its head process."""

from typing import Any

from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import rpc
from ray_notebook.host.same_release import RELEASE

CONTROL_SOCKET = "control"
HEAD_SOCKET = "head"
LIFELINE_SOCKET = "lifeline"


def call(record: ClusterRecord, op: str, /, timeout_s: float = 5, **params: Any) -> dict[str, Any]:
    """Send one request to the supervisor and return its result. Raises `rpc.Unanswered` after `timeout_s`."""
    if not record.is_local:
        raise RayNotebookError(f"The cluster {record.name!r} is on {record.host}. Run this there.")
    if not record.is_active:
        raise rpc.Unanswered(f"The cluster {record.name!r} is not running. Start it with %ray_start.")
    try:
        if not record.is_supervised():
            raise rpc.Unanswered("it is gone")
        return rpc.request(record.in_temp(CONTROL_SOCKET), op, params, timeout_s)
    except rpc.Unanswered as error:
        raise rpc.Unanswered(
            f"Cannot reach the supervisor of {record.name!r}: {error}. Run %ray_start to recover."
        ) from None


def runs_other_release(record: ClusterRecord) -> bool:
    """Return whether the supervisor has other code than this process. Those before 0.2.0 name no release."""
    return call(record, "ping", timeout_s=8).get("release") != RELEASE


def call_head(record: ClusterRecord, op: str, /, timeout_s: float = 5, **params: Any) -> dict[str, Any]:
    """Send one request to the head process, which talks to Ray. This works even if the supervisor is dead."""
    try:
        return rpc.request(record.in_temp(HEAD_SOCKET), op, params, timeout_s)
    except rpc.Unanswered as error:
        raise rpc.Unanswered(f"Cannot reach Ray in {record.name!r}: {error}. See %ray_status.") from None

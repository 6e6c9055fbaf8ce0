"""Checks what earlier clusters have left behind. It changes nothing and contacts no other machine."""

import os
from collections.abc import Iterator
from pathlib import Path

from ray_notebook.checks.report import Check
from ray_notebook.cluster import control, records
from ray_notebook.cluster.environment import CLUSTER_VARIABLE
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.units import format_duration

_STALE_HEARTBEATS = 10


def clusters() -> Iterator[Check]:
    """Yield a check for each running, stale, failed or newer cluster, and each setting that redirects `ray.init()`."""
    listing = records.listing()
    newer = [Check("clusters", "warning", str(error)) for error in listing.newer]
    found = [*filter(None, map(_judge, listing.records)), *newer, *_pointers()]
    yield from found or [Check("clusters", "ok", "No cluster is running, and none has left anything behind.")]


def _judge(record: ClusterRecord) -> Check | None:
    name = f"The cluster {record.name!r}"
    if record.state == "failed" and record.is_local:
        fix = f"See `ray-notebook logs --name {record.name}`."
        return Check("clusters", "warning", f"{name} failed. {record.error or ''}".strip(), fix)
    if not record.is_active:
        return None
    if not record.is_local:
        silence_s = record.heartbeat_age_s()
        if silence_s < _STALE_HEARTBEATS * records.HEARTBEAT_S:
            return Check("clusters", "ok", f"{name} is running on another host that shares this home folder.")
        message = f"{name} on another host has given no sign of life for {format_duration(silence_s)}."
        return Check("clusters", "warning", message, "It does no harm here. `ray-notebook list` names the host.")
    try:
        is_other_release = control.runs_other_release(record)
    except RayNotebookError:
        state = "does not answer" if record.is_supervised() else "is gone"
        fix = f"Run %ray_start to recover it, or `ray-notebook stop --name {record.name}` to clear it away."
        return Check("clusters", "warning", f"{name} is stale: its supervisor {state}.", fix)
    if warning := record.exposed_token_warning():
        return Check.of_message("clusters", "warning", warning)
    if is_other_release and record.id == records.for_name(record.name).id:  # Another environment has its own.
        message = f"{name} was started by another version of ray-notebook, so it may lack some features."
        return Check("clusters", "warning", message, "Let its work finish, and run %ray_restart.")
    return Check("clusters", "ok", f"{name} is {record.state}.")


def _pointers() -> Iterator[Check]:
    """Warn of settings that send a plain `ray.init()` to another cluster. It waits for minutes if that is dead."""
    if os.environ.get("RAY_ADDRESS") and CLUSTER_VARIABLE not in os.environ:
        message = "RAY_ADDRESS is set, so ray.init() looks for the cluster that it names."
        yield Check("clusters", "warning", message, "Unset it, unless that cluster is running and you want it.")
    root = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    pointer = Path(root, "ray", "ray_current_cluster")
    if os.path.isfile(pointer):
        message = f"`ray start` left {pointer}. %ray_start ignores it, but a ray.init() before that obeys it."
        yield Check("clusters", "warning", message, "Delete it, unless that cluster is still running.")

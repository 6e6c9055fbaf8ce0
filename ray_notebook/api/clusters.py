"""These functions find clusters and read their state. Nothing here imports Ray."""

import contextlib
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ray_notebook.cluster import control, options, records
from ray_notebook.cluster.environment import CLUSTER_VARIABLE
from ray_notebook.cluster.records import HEARTBEAT_S, ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.argument_types import explains_wrong_types
from ray_notebook.host.units import format_duration
from ray_notebook.monitor.snapshot import Snapshot
from ray_notebook.runner import job_infos

_ANSWER_S = 4
_MIN_TOKEN_LENGTH = 8


class Status(dict[str, Any]):
    """The object that `ray-notebook status --json` prints. Its keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        from ray_notebook.views.text import render

        printer.text(render(Snapshot.from_dict(self)))


@explains_wrong_types
def status(name: str | None = None) -> Status:
    """Return the state of a cluster: by default the one that this process is attached to."""
    return Status(snapshot_of(find(name)).to_dict())


def find(name: str | None = None) -> ClusterRecord:
    """Return the cluster of this name or id, even if it never ran. The default is this process's, or its parent's."""
    if name is not None:
        return records.load(name) or records.for_name(options.cluster_name(name))
    sessions = sys.modules.get("ray_notebook.api.session")
    session = sessions.current() if sessions else None
    if session:
        record: ClusterRecord = session.record.refreshed()
        return record
    inherited = records.load(os.environ[CLUSTER_VARIABLE]) if CLUSTER_VARIABLE in os.environ else None
    return inherited or records.for_name(options.defaults().get("name", "default"))


def exists(cluster_id: str) -> bool:
    """Return whether this home has a record of the cluster with this id."""
    return records.load(cluster_id) is not None


def by_id(cluster_id: str) -> ClusterRecord:
    """Return the record of the cluster with exactly this id, and raise if there is none."""
    record = records.load(cluster_id)
    if record is None:
        raise RayNotebookError(f"There is no cluster {cluster_id!r}. `ray-notebook list` shows those there are.")
    return record


def all_records() -> list[ClusterRecord]:
    """Return the record of every cluster in this home, without asking any supervisor."""
    return records.all_records()


def unreadable_notices() -> list[str]:
    """Return a message for each cluster that `all_records` leaves out, as its record is newer or not trusted."""
    return records.listing().notices


def auth_tokens(found: Iterable[ClusterRecord]) -> list[str]:
    """Return this process's Ray token and those of these clusters, so that a front can keep them out of its output."""
    tokens = [os.environ.get("RAY_AUTH_TOKEN", "")]
    for record in found:
        with contextlib.suppress(OSError):  # A stopped cluster's token file is gone.
            tokens.append(record.token_file.read_text().strip() if record.token_file else "")
    return [token for token in tokens if len(token) >= _MIN_TOKEN_LENGTH]


def snapshots() -> list[Snapshot]:
    """Return a snapshot of every cluster that has a record. Those that run come first."""
    found = sorted(all_records(), key=lambda r: (not r.is_active, not r.is_local, r.name))
    with ThreadPoolExecutor(8) as pool:  # so that one frozen supervisor delays the rest only once
        return list(pool.map(lambda record: snapshot_of(record, viewer=False), found))


def snapshot_of(record: ClusterRecord, history: bool = False, viewer: bool = True) -> Snapshot:
    """Return a cluster's snapshot. If the cluster cannot answer, the snapshot says why and nothing is raised.

    `history` adds the recent samples. `viewer` tells the supervisor that someone is looking, so that it samples
    more.
    """
    record = record.refreshed()
    if record.is_active and record.is_local:
        try:
            return ask_for_snapshot(record, history, viewer)
        except RayNotebookError as error:
            record = record.refreshed()
            record = replace(record, state="failed", error=str(error)) if record.is_active else record
    return replace(_from_the_record(record), jobs=tuple(job_infos(record)))


def ask_for_snapshot(record: ClusterRecord, history: bool = False, viewer: bool = True) -> Snapshot:
    """Return the snapshot that a cluster's supervisor gives. Unlike `snapshot_of`, raise if it gives none."""
    return Snapshot.from_dict(control.call(record, "snapshot", _ANSWER_S, history=history, viewer=viewer))


def _from_the_record(record: ClusterRecord) -> Snapshot:
    if not record.is_active:
        why = (f"Stopped: {record.last_loss}.",) if record.state == "stopped" and record.last_loss else ()
        return replace(record.bare_snapshot(), supervisor_pid=None, address=None, notices=why)
    age_s = record.heartbeat_age_s()
    if age_s > 10 * HEARTBEAT_S:
        error = f"This cluster is on {record.host}, which has not been heard from for {format_duration(age_s)}."
        return replace(record.bare_snapshot(), state="failed", error=error)
    return replace(record.bare_snapshot(), notices=(f"This cluster is on {record.host}. Look at it from there.",))

"""Reads, writes and locks the record that describes a cluster.

A record can outlive its cluster, so check `is_supervised` before trusting its state.
"""

import contextlib
import hashlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ray_notebook.errors import RayNotebookError
from ray_notebook.host import exposure, trust
from ray_notebook.host.files import file_lock
from ray_notebook.host.paths import HOME_VARIABLE, home, private_dir
from ray_notebook.host.platform import hostname
from ray_notebook.host.processes import ProcessId
from ray_notebook.host.python import environment_id
from ray_notebook.host.records import RecordListing, read_each, read_record, write_record
from ray_notebook.host.suppressed import log_error
from ray_notebook.monitor.snapshot import ClusterState, Snapshot

FORMAT = 1
HEARTBEAT_S = 30

_FILE = "cluster.json"
_NOT_USED = "the cluster's records are not used"
_PROCESS_FIELDS = ("supervisor", "head", "raylet")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClusterRecord:
    """The contents of one cluster's `cluster.json`: its identity, options, state and processes."""

    id: str
    name: str
    host: str
    python: str
    state: ClusterState = "stopped"
    options: dict[str, Any] = field(default_factory=dict)
    """The cluster options that the user gave."""
    sized: dict[str, Any] = field(default_factory=dict)
    """The values that the launch plan chose for the sizing options."""
    supervisor: ProcessId | None = None
    head: ProcessId | None = None
    """Leads the session of all Ray's processes. It is a new process each time Ray starts."""
    raylet: ProcessId | None = None
    temp_dir: Path | None = None
    session_dir: Path | None = None
    address: str | None = None
    dashboard_url: str | None = None
    ray_version: str | None = None
    python_version: str | None = None
    started_at: float | None = None
    restarts: int = 0
    phase: str | None = None
    """The step that a start has reached."""
    error: str | None = None
    """Why the cluster failed, or why it is restarting."""
    log_tail: str | None = None
    last_loss: str | None = None
    """Why Ray last ended, as a clause that its drivers can show."""
    notices: tuple[str, ...] = ()

    def ray_died_since(self, before: "ClusterRecord") -> bool:
        """Return whether this cluster's Ray has been replaced since the record `before`, and not on request."""
        is_new_ray = self.id == before.id and self.head != before.head
        return is_new_ray and "on request" not in (self.last_loss or "on request")

    @property
    def folder(self) -> Path:
        """Return the folder that holds this record and the cluster's lasting files."""
        return _root() / self.id

    @property
    def log_dir(self) -> Path:
        """Return the folder of Ray's logs: the live one, or the copy that is kept when Ray ends."""
        return self.session_dir / "logs" if self.session_dir else self.folder / "logs"

    @property
    def supervisor_log(self) -> Path:
        """Return the path of the file that takes the supervisor's log and error output."""
        return self.folder / "supervisor.log"

    @property
    def head_log(self) -> Path:
        """Return the path of the file that takes the output of the process that starts Ray."""
        return self.folder / "head.log"

    @property
    def token_file(self) -> Path | None:
        """Return the path of Ray's authentication token, or None if the cluster is not running."""
        return self.temp_dir / "token" if self.temp_dir else None

    def read_token(self) -> str:
        """Return Ray's authentication token, or raise if the cluster is not running."""
        try:
            return self.in_temp("token").read_text()
        except OSError:
            raise RayNotebookError(f"The cluster {self.name!r} has stopped.") from None

    def exposed_token_warning(self) -> str | None:
        """Return a warning if the cluster runs, and its token's file or a join file is open to other users."""
        if self.token_file is None or not (self.is_local and self.head and self.head.alive()):
            return None
        for file in filter(exposure.is_exposed, [self.token_file, *self.folder.glob("*/ticket.json")]):
            return (
                f"{file} was open to other users. It holds the token of the cluster {self.name!r}, with which they can "
                "run code as you. Run %ray_stop and then %ray_start to replace the token."
            )
        return None

    @property
    def external(self) -> bool:
        """Return whether Ray was started by someone else and given with `--address`."""
        return bool(self.options.get("address"))

    @property
    def is_local(self) -> bool:
        """Return whether the cluster is on this host. Hosts may share the home folder."""
        return self.host == hostname()

    @property
    def is_active(self) -> bool:
        """Return whether the stored state says that the cluster has processes. They are not checked."""
        return self.state in ("starting", "running", "restarting")

    def is_supervised(self) -> bool:
        """Return whether the cluster's supervisor is alive on this host."""
        return self.is_local and self.supervisor is not None and self.supervisor.alive()

    def in_temp(self, name: str) -> Path:
        """Return the path of `name` in the cluster's temporary folder, or raise if it is not running."""
        if self.temp_dir is None:
            raise RayNotebookError(f"The cluster {self.name!r} is not running. Start it with %ray_start.")
        return self.temp_dir / name

    def heartbeat_age_s(self) -> float:
        """Return the seconds since the record's file last changed, or infinity if it is gone."""
        try:
            return time.time() - (self.folder / _FILE).stat().st_mtime
        except OSError:
            return float("inf")

    def bare_snapshot(self) -> Snapshot:
        """Return a snapshot that holds only what this record says, with no measurements."""
        return Snapshot(
            id=self.id,
            name=self.name,
            state=self.state,
            host=self.host,
            python=self.python,
            address=self.address,
            supervisor_pid=self.supervisor.pid if self.supervisor else None,
            external=self.external,
            dashboard_url=self.dashboard_url,
            started_at=self.started_at,
            restarts=self.restarts,
            error=self.error,
            notices=self.notices,
        )

    def save(self) -> None:
        """Write this record to disk in one step."""
        data = {k: str(v) if isinstance(v, Path) else v for k, v in asdict(self).items()}
        write_record(private_dir(self.folder) / _FILE, FORMAT, data)

    def refreshed(self) -> "ClusterRecord":
        """Return the record as it is on disk now. A deleted or untrusted record gives a stopped cluster."""
        return load(self.id) or ClusterRecord(self.id, self.name, self.host, self.python, error=_distrust(self.id))


def _root() -> Path:
    return home() / "clusters"


def for_name(name: str) -> ClusterRecord:
    """Return the record of this name on this host and in this Python environment, even if it never ran."""
    place = hashlib.sha256(os.fsencode(f"{hostname()}\0{environment_id()}")).hexdigest()[:8]
    cluster_id = f"{name}-{place}"
    return ClusterRecord(cluster_id, name, hostname(), sys.executable).refreshed()


def load(cluster_id: str) -> ClusterRecord | None:
    """Return the record with this id, or None if it is missing, damaged or not trusted.

    A newer one raises `NewerFormatError`.
    """
    path = _root() / cluster_id / _FILE
    data = read_record(path, FORMAT) if path.parent.parent == _root() and not _distrust(cluster_id) else None
    if data is None or data.get("id") != cluster_id:
        return None
    try:
        values = {f.name: data[f.name] for f in fields(ClusterRecord) if data.get(f.name) is not None}
        values |= {k: ProcessId.from_dict(values[k]) for k in _PROCESS_FIELDS if k in values}
        values |= {k: Path(values[k]) for k in ("temp_dir", "session_dir") if k in values}
        return ClusterRecord(**{**values, "notices": tuple(values.get("notices", ()))})
    except (KeyError, TypeError, ValueError) as error:
        log_error(_log, "reading a cluster's record", error)
        return None


def listing() -> RecordListing[ClusterRecord]:
    """Return the records of all clusters on all hosts, with a notice for each that is newer or not trusted."""
    ids = [path.parent.name for path in sorted(_root().glob(f"*/{_FILE}"))]
    found = read_each(ids, load)
    left_out = sorted(set(ids) - {record.id for record in found.records})
    return replace(found, untrusted=list(filter(None, map(_distrust, left_out))))


def _distrust(cluster_id: str) -> str | None:
    """Return why a record must not be acted on. It names processes to kill, and a socket to send work to."""
    refusal = trust.admit_record(_root() / cluster_id / _FILE)
    return refusal.message(_NOT_USED) if refusal else None


def all_records() -> list[ClusterRecord]:
    """Return the records that this release can read. To show them to the user, call `listing` instead."""
    return listing().records


@contextlib.contextmanager
def locked(record: ClusterRecord, timeout_s: float = 90) -> Iterator[ClusterRecord]:
    """Hold the lock that allows starting or stopping this cluster, and yield its record as it is then."""
    folder = private_dir(record.folder)
    trust.require(folder, _NOT_USED)
    with contextlib.ExitStack() as stack:
        try:
            held = stack.enter_context(file_lock(folder / "lock", timeout_s))
        except OSError as error:
            raise RayNotebookError(
                f"Cannot write in {folder}: {error.strerror}. Set {HOME_VARIABLE} to a folder that you can write."
            ) from None
        if not held:
            raise RayNotebookError(
                f"Another process has been starting or stopping {record.name!r} for {timeout_s:g} s. "
                "Interrupt it, or choose another --name."
            )
        yield record.refreshed()

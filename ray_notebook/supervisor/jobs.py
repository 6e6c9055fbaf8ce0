"""The supervisor's service that starts jobs, lists them, and ends them when Ray ends."""

import contextlib
import json
import logging
import shutil
import subprocess
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.processes import ProcessId
from ray_notebook.host.python import module_command
from ray_notebook.host.sweep import MARKER_VARIABLE
from ray_notebook.monitor.snapshot import Snapshot
from ray_notebook.runner import records, retention, stopping
from ray_notebook.runner.records import JobRecord

_SCAN_S = 3

_log = logging.getLogger(__name__)


class JobService:
    """Starts each job's runner, and reads the jobs' records from disk, which is where their state is kept."""

    def __init__(self, record: Callable[[], ClusterRecord]) -> None:
        self.ops = {"start_job": self._start}
        self._record = record
        self._lock = threading.Lock()
        self._children: list[subprocess.Popen[bytes]] = []
        self._closed = threading.Event()
        self._prune_due = True
        # This includes the jobs that a killed supervisor started, which need nothing more to be adopted.
        self._jobs = records.stored(record())
        threading.Thread(target=self._keep_scanning, name="jobs", daemon=True).start()

    def describe(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` with the cluster's jobs filled in."""
        return replace(snapshot, jobs=records.infos(self._current(), self._record()))

    def users(self) -> list[str]:
        """Return a label for each job that is running on this machine."""
        return [f"job {job.name}" for job in self._current() if job.is_active and job.is_local]

    def ray_started(self) -> None:
        """Do nothing. Jobs are resumed only on request, since a cell may do things that must not happen twice."""

    def ray_ending(self, reason: str) -> None:
        """End the running jobs, and record them as interrupted for this reason."""
        with self._lock:
            stopping.sweep_jobs(self._record(), reason)

    def close(self) -> None:
        """Stop scanning the jobs' records, and end the running jobs."""
        self._closed.set()
        self.ray_ending(self._record().last_loss or "it was stopped")

    def _current(self) -> list[JobRecord]:
        return [job.refreshed() if job.is_active else job for job in self._jobs]

    def _start(self, job: dict[str, Any], env: dict[str, str], secrets: dict[str, str]) -> dict[str, Any]:
        """Start a job whose inputs are on disk, unless one of that name is running. Reply with the running one's id."""
        new = records.from_dict(job)
        if new is None:
            raise RayNotebookError("Another version of ray-notebook started this cluster. Run %ray_restart.")
        with self._lock:
            cluster = self._record()
            if cluster.state != "running":
                raise RayNotebookError(f"The cluster {cluster.name!r} is {cluster.state}. Try again once it runs.")
            for other in records.stored(cluster):
                if (other.id == new.id or (other.name == new.name and other.is_local)) and other.checked().is_active:
                    return {"id": other.id, "started": False}
                if other.id == new.id:
                    stopping.settle(other)
            try:
                self._spawn(new, env, secrets)
            except (OSError, ValueError) as error:
                raise RayNotebookError(f"The job {new.name} could not be started: {error}.") from None
            self._jobs = records.stored(cluster)
            self._prune_due = True
        return {"id": new.id, "started": True}

    def _spawn(self, job: JobRecord, env: dict[str, str], secrets: dict[str, str]) -> None:
        process = subprocess.Popen(
            module_command("ray_notebook.runner"),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            cwd="/",
            env={**env, MARKER_VARIABLE: str(job.folder)},
            start_new_session=True,
        )
        self._children.append(process)
        assert process.stdin is not None
        # A runner that gets no instructions ends, so no job runs without a record.
        with contextlib.suppress(BrokenPipeError), process.stdin as pipe:
            shutil.rmtree(job.folder / records.RESULTS, ignore_errors=True)
            replace(job, runner=ProcessId.of(process.pid)).save(durable=False)
            pipe.write(json.dumps({"folder": str(job.folder), "secrets": secrets}).encode())

    def _keep_scanning(self) -> None:
        while not self._closed.wait(_SCAN_S):
            try:
                self._scan()
            except Exception:
                _log.exception("Could not look at the jobs")

    def _scan(self) -> None:
        with self._lock:
            self._children = [child for child in self._children if child.poll() is None]
            if self._prune_due:
                self._prune_due = False
                retention.prune(self._record())
            self._jobs = records.stored(self._record())
            for job in self._jobs:
                if job.is_active:
                    stopping.settle(job)

"""Finds and reads logs. Those on a worker are named `WORKER:FILE`, and its batch job's output is `WORKER:job`."""

import contextlib
import logging
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ray_notebook.api.clusters import snapshot_of
from ray_notebook.batch import node_rpc
from ray_notebook.batch.pools import submitted_jobs
from ray_notebook.cluster import control, trial_logs
from ray_notebook.cluster import logs as local
from ray_notebook.cluster.logs import MAX_LINES, LogFile
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.cluster.trial_logs import TrialLog
from ray_notebook.cluster.trial_logs import find as find_trials
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.files import tail
from ray_notebook.host.shell import current_shell
from ray_notebook.host.suppressed import log_error, logged
from ray_notebook.recovery import kernel_log
from ray_notebook.recovery.identity import identify
from ray_notebook.recovery.kernel_log import KernelLog

__all__ = [
    "MAX_LINES",
    "KernelLog",
    "LogFile",
    "TrialLog",
    "find_logs",
    "find_trials",
    "kernel_logs",
    "list_logs",
    "read_log",
    "read_trial",
    "trial_text",
]

_log = logging.getLogger(__name__)

_REMOTE = re.compile(r"([A-Za-z]\w*-\d+)(?::(.+))?", re.ASCII)
_JOB = "job"
_JOBS_LISTED = 100
_NODES_LISTED = 8
_NODES_SEARCHED = 256
_LOGS_PER_NODE = 30
_ASK_S = 3


@dataclass(frozen=True)
class _WorkerLocation:
    """The path of a worker's batch job log, and the address of its node while it runs."""

    log: str | None = None
    address: str | None = None


def list_logs(record: ClusterRecord) -> list[LogFile]:
    """Return the head's logs, then those of its first workers. `find_logs` reaches all of them."""
    places = _places(record)
    jobs = [log for worker in list(places)[:_JOBS_LISTED] for log in _job_log(worker, places[worker])]
    return [*local.list_logs(record), *jobs, *_from_nodes(record, places, None, _NODES_LISTED)]


def find_logs(record: ClusterRecord, what: str) -> list[LogFile]:
    """Return the logs that match a worker's id, `WORKER:WHAT`, or a name on the head or else on any node."""
    places = _places(record)
    named = _REMOTE.fullmatch(what)
    if named and named[1] in places:
        own = {named[1]: places[named[1]]}
        job = _job_log(named[1], own[named[1]]) if named[2] in (None, _JOB) else []
        return job or _from_nodes(record, own, named[2], 1)
    found = local.find_logs(record, what)
    # A task's name leads to logs on many nodes, while `raylet` means the head's.
    if found and not all(log.name.startswith(("worker-", "old/worker-")) for log in found):
        return found
    return sorted([*found, *_from_nodes(record, places, what, _NODES_SEARCHED)], key=lambda log: -log.modified_at)


def read_log(record: ClusterRecord, name: str, lines: int = 200) -> str:
    """Return the end of one log, without the cluster's token."""
    named = _REMOTE.fullmatch(name)
    place = _places(record).get(named[1]) if named and named[2] and 1 <= lines <= MAX_LINES else None
    if named is None or place is None:
        return local.read_log(record, name, lines)
    if named[2] == _JOB and place.log:
        return local.redact(record, tail(Path(place.log), lines, 2_000_000))
    if place.address is None:
        raise RayNotebookError(f"{named[1]} is not running, and Ray's logs end with it. Try %ray_logs {named[1]}.")
    return str(_ask(record, place.address, "read_log", name=named[2], lines=lines)["text"])


def kernel_logs() -> list[KernelLog]:
    """Return the debug logs of this notebook's kernels, or outside IPython those of all, newest first."""
    shell = current_shell()
    return kernel_log.find(None if shell is None else identify(shell))


def read_trial(record: ClusterRecord, log: TrialLog, lines: int = 200) -> str:
    """Return the end of a trial's log, without the cluster's token."""
    return local.redact(record, trial_logs.read(log, lines))


def trial_text(record: ClusterRecord, trial: str, experiment: str | None, lines: int) -> str:
    """Return the end of one trial's output, for a view that follows it. `trial` is as in `%ray_logs --trial`.

    A trial that the cluster's status lists, and that has not started, gives "". An unknown one raises.
    """
    # An experiment's name would match all of its trials.
    if found := [log for log in find_trials(trial, experiment) if trial == log.trial or trial != log.experiment]:
        return read_trial(record, found[0], lines)
    listed = (it for it in snapshot_of(record, viewer=False).experiments if experiment in (None, it.name))
    if any(row.id == trial for it in listed for row in it.trials):
        return ""
    raise RayNotebookError(
        f"No trial that has started has the id or number {trial!r}. "
        f"`%ray_logs --trial {shlex.quote(experiment) if experiment else 'EXPERIMENT'} --list` lists those with a log."
    )


def _places(record: ClusterRecord) -> dict[str, _WorkerLocation]:
    """Return where each worker is. The logs of batch jobs are found even after the supervisor has gone."""
    places = {
        path.stem: _WorkerLocation(str(path))
        for path in submitted_jobs.folder(record).glob("*.log")
        if not path.is_symlink()
    }
    if record.is_active and (places or record.options.get("listen") or submitted_jobs.folder(record).exists()):
        with logged(_log, "asking where the workers are", RayNotebookError):
            known = control.call(record, "workers_places")
            return {worker: _WorkerLocation(**place) for worker, place in known.items()}
    return places


def _job_log(worker: str, place: _WorkerLocation) -> list[LogFile]:
    with contextlib.suppress(OSError):
        if place.log:
            info = Path(place.log).stat()
            return [LogFile(f"{worker}:{_JOB}", info.st_size, info.st_mtime, f"{worker}: job")]
    return []


def _from_nodes(
    record: ClusterRecord, places: dict[str, _WorkerLocation], what: str | None, most: int
) -> list[LogFile]:
    def ask(worker: str) -> list[LogFile]:
        try:
            found = _ask(record, str(places[worker].address), "list_logs", what=what)["logs"]
        except RayNotebookError as error:  # One that has just left must not hide the others.
            log_error(_log, "asking a worker for its logs", error)
            return []
        logs = map(LogFile.from_dict, found[:_LOGS_PER_NODE])
        return [replace(log, name=f"{worker}:{log.name}", label=f"{worker}: {log.label}") for log in logs]

    running = [worker for worker, place in places.items() if place.address][:most]
    with ThreadPoolExecutor(32) as pool:
        return [log for logs in pool.map(ask, running) for log in logs]


def _ask(record: ClusterRecord, address: str, op: str, **params: Any) -> dict[str, Any]:
    return node_rpc.request(address, record.read_token(), op, params, _ASK_S)

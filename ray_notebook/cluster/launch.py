"""Starts and stops a cluster's supervisor, makes sure that there is only one, and waits for Ray to run."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import psutil

from ray_notebook.cluster import control, records, teardown
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import exposure
from ray_notebook.host.exits import wait_for_exit
from ray_notebook.host.files import tail
from ray_notebook.host.paths import HOME_VARIABLE, home
from ray_notebook.host.processes import ProcessId
from ray_notebook.host.python import module_command, with_our_imports
from ray_notebook.host.rpc import Unanswered
from ray_notebook.host.suppressed import log_error

_SPAWN_S = 60
# Long enough for a busy machine, since a supervisor that misses it is replaced.
_PING_S = 8
_SUPERVISOR = "ray_notebook.supervisor"

_log = logging.getLogger(__name__)


class StartFailed(RayNotebookError):
    """An error that means that the supervisor or Ray did not start. `log` is the end of the relevant log."""

    def __init__(self, cause: str, log: str = "") -> None:
        super().__init__(cause)
        self.log = log


def ensure_supervisor(
    record: ClusterRecord,
    options: Mapping[str, Any],
    env: Mapping[str, str],
    start_timeout_s: float,
    meanwhile: Callable[[], object] = lambda: None,
) -> tuple[ClusterRecord, bool]:
    """Return the record of a supervised cluster, and whether this call began a new one with `options`.

    A dead or frozen supervisor is replaced. The new one adopts Ray if that is still healthy. `meanwhile` is called
    while a new supervisor's Python starts.
    """
    # The repair takes away the only sign that a token was exposed, so every cluster is looked at before it.
    for warning in filter(None, map(ClusterRecord.exposed_token_warning, records.all_records())):
        print(f"ray-notebook: {warning}", file=sys.stderr)
    exposure.repair_home()
    with records.locked(record) as record:
        record = _wait_for_deleted_record(record)
        if _answers(record):
            return record.refreshed(), False
        record = record.refreshed()
        teardown.kill_supervisor(record)
        adopt = record.state == "running" and _ray_answers(record)
        spec = {
            "name": record.name,
            "adopt": adopt,
            "options": options,
            "start_timeout_s": start_timeout_s,
        }
        return _spawn(record, spec, env, meanwhile), not adopt


def wait_until_running(
    record: ClusterRecord,
    timeout_s: float,
    progress: Callable[[str], None],
    other_than: ProcessId | None = None,
) -> ClusterRecord:
    """Wait until Ray can run work under a head process that is not `other_than`, and return the record."""
    deadline = time.monotonic() + timeout_s
    while True:
        supervised = record.is_supervised()
        previous, record = record, record.refreshed()
        if record.state == "running" and record.head != other_than:
            return record
        if record.state == "failed":
            raise StartFailed(record.error or "Ray did not start.", record.log_tail or "")
        if record.state == "stopped":
            raise RayNotebookError(f"The cluster {record.name!r} was stopped. Start it again with %ray_start.")
        if not supervised and record.supervisor == previous.supervisor:
            cause = f"The supervisor of {record.name!r} died. Run %ray_start to recover."
            raise StartFailed(cause, tail(record.supervisor_log, 10))
        if time.monotonic() > deadline:
            raise RayNotebookError(
                f"The cluster {record.name!r} was not ready after {timeout_s:g} s. "
                "Run %ray_start to wait again, or %ray_stop to give up."
            )
        progress(record.phase or "Waiting for Ray")
        time.sleep(0.025)


def stop(record: ClusterRecord, reason: str, before_sweep: Callable[[], None] = lambda: None) -> None:
    """End the cluster, whatever state its supervisor is in.

    If the supervisor did not clean up, this process calls `before_sweep` and then does it.
    """
    with records.locked(record) as record:
        if _answers(record) and record.supervisor is not None:
            control.call(record, "stop", reason=reason)
            wait_for_exit(record.supervisor, 60)
        teardown.kill_supervisor(record)
        record = record.refreshed()
        if record.state != "stopped" or record.temp_dir is not None:
            replace(record, state="stopped", last_loss=reason).save()
            before_sweep()
            replace(teardown.end_all(record), supervisor=None, error=None, last_loss=reason).save()


def _wait_for_deleted_record(record: ClusterRecord) -> ClusterRecord:
    """Return the record, after giving a live supervisor whose record was just deleted time to write it again.

    Otherwise a second cluster would take the name, and the first would stop with all its work.
    """
    deadline = time.monotonic() + _PING_S
    while records.load(record.id) is None and _has_unrecorded_supervisor() and time.monotonic() < deadline:
        time.sleep(0.1)
    return record.refreshed()


def _has_unrecorded_supervisor() -> bool:
    recorded = {known.supervisor.pid for known in records.all_records() if known.supervisor and known.is_local}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):  # It has exited, or is another user's.
            if process.pid not in recorded and process.cmdline()[-1:] == [_SUPERVISOR]:
                its_home = process.environ().get(HOME_VARIABLE)
                if its_home and os.path.realpath(its_home) == os.path.realpath(home()):
                    return True
    return False


def _answers(record: ClusterRecord) -> bool:
    if not record.is_active and record.supervisor is not None:
        wait_for_exit(record.supervisor, 60)  # it is still clearing up
    try:
        control.call(record, "ping", timeout_s=_PING_S, process=ProcessId.current().to_dict())
    except Unanswered as error:
        if record.is_active:
            log_error(_log, "pinging the supervisor", error)
        return False
    return True


def _ray_answers(record: ClusterRecord) -> bool:
    if record.head is None or not record.head.alive():
        return False
    try:
        return control.call_head(record, "fault", timeout_s=_PING_S, wait_s=0)["fault"] is None
    except RayNotebookError as error:
        log_error(_log, "asking whether Ray can be adopted", error)
        return False


def _spawn(
    record: ClusterRecord, spec: Mapping[str, Any], env: Mapping[str, str], meanwhile: Callable[[], object]
) -> ClusterRecord:
    log_path = record.supervisor_log
    try:
        with open(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
            process = subprocess.Popen(
                module_command(_SUPERVISOR),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd="/",
                env=with_our_imports({**env, "RAY_NOTEBOOK_HOME": str(record.folder.parent.parent)}),
                start_new_session=True,
            )
    except OSError as error:
        raise StartFailed(f"Cannot start the supervisor: {error}.", str(error)) from None
    # The supervisor closes its output once its record is on disk, or writes there why it cannot run.
    request, process.stdin = process.stdin, None
    assert request is not None
    try:
        with contextlib.suppress(BrokenPipeError), request:
            request.write(json.dumps(spec).encode())
        meanwhile()
        refusal = process.communicate(timeout=_SPAWN_S)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        process.kill()
        raise StartFailed(f"The supervisor did not start in {_SPAWN_S} s.", tail(log_path, 15)) from None
    except BaseException:
        process.communicate(timeout=_SPAWN_S)  # releasing the lock now could give two supervisors
        raise
    started = record.refreshed()
    if (started.supervisor == record.supervisor and started.state != "failed") or started == record:
        raise StartFailed(refusal.strip() or "The supervisor died as it started.", tail(log_path, 15))
    return started

"""Starts, stops and restarts a cluster."""

import atexit
import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray_notebook.api import clusters, preflight, session
from ray_notebook.api.clusters import Status
from ray_notebook.api.reporting import Reporter
from ray_notebook.cluster import control, environment, launch, options, records, teardown
from ray_notebook.cluster.options import StartOptions
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.driver import safe_import
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import drive, platform
from ray_notebook.host.argument_types import explains_wrong_types
from ray_notebook.host.paths import home
from ray_notebook.host.processes import ProcessId
from ray_notebook.host.python import with_our_imports
from ray_notebook.host.rpc import Unanswered
from ray_notebook.host.suppressed import logged
from ray_notebook.host.units import format_size, plural
from ray_notebook.runner import job_infos, sweep_jobs

_log = logging.getLogger(__name__)

_ON_REQUEST = "it was stopped on request"
_SAVING_OPTIONS = ("state_dir", "no_state", "keep_actors", "no_replay", "no_memory_guard")


@dataclass(frozen=True)
class _StartRequest:
    """What one call of `start` or `restart` wants, after its options have been merged with the other sources."""

    asked: Mapping[str, Any]
    """The options that this very call gave."""
    chosen: StartOptions
    for_record: Mapping[str, Any]
    """The options that a new cluster is created with."""
    old_head: ProcessId | None
    reporter: Reporter


def start(**given: Any) -> Status:
    """Start a cluster or attach to the running one, and connect this process to it.

    In IPython this also saves the variables after each cell, and restores them after a crash. The options are
    those of `%ray_start`, such as `num_cpus=2` or `object_store_memory="2GB"`.
    """
    return clusters.status(start_cluster(given, Reporter(), attach=True).id)


@explains_wrong_types
def stop(name: str | None = None, *, force: bool = False) -> None:
    """Stop a cluster and all that it started. Checkpoints are kept.

    Without `force` this refuses while other notebooks or jobs use the cluster.
    """
    stop_cluster(clusters.find(name), force)


@explains_wrong_types
def restart(*, force: bool = False, **given: Any) -> Status:
    """Start the same cluster afresh, with any options given here changed, and connect this process to it.

    Without `force` this refuses while others have work on the cluster.
    """
    return clusters.status(restart_with(given, force, Reporter(), attach=True).id)


def start_cluster(given: Mapping[str, Any], reporter: Reporter, *, attach: bool) -> ClusterRecord:
    """Start the cluster that the options name unless it is running. With `attach`, connect this process."""
    platform.require_supported()
    asked = options.parse(given)
    defaults = options.defaults()
    own = session.current()
    if own and not {"name", "address"} & asked.keys():
        # Every message that says "run %ray_start" means the cluster that this kernel has.
        asked |= {"name": own.record.name, "address": own.record.options.get("address", "local")}
    if "address" in defaults:
        asked = {"address": defaults.pop("address"), **asked}
    asked = preflight.settle_address(asked)
    if "address" in asked:
        defaults = options.of_scope(defaults, "driver", "call")
    record = records.for_name({**defaults, **asked}.get("name", "default"))
    return _bring_up(record, defaults, asked, reporter, attach=attach)


def restart_with(given: Mapping[str, Any], force: bool, reporter: Reporter, *, attach: bool) -> ClusterRecord:
    """Restart a cluster with the given options changed. With `attach`, connect this process to it."""
    asked = options.parse(given)
    if "address" in asked:
        raise RayNotebookError("A restart cannot move to another cluster. Use %ray_start --address.")
    record = clusters.find(asked.pop("name", None))
    if record.external:
        raise RayNotebookError(
            f"The cluster at {record.options['address']} is someone else's, so it is never restarted from here."
        )
    if record.id != records.for_name(record.name).id:
        raise RayNotebookError(f"{record.id} belongs to {record.python} on {record.host}. Restart it from there.")
    defaults = {**options.defaults(), **record.options}
    changed = {**record.options, **_for_record(asked, attach)}
    if not _is_supervised(record) and record.is_active and record.head and record.head.alive():
        record, _ = launch.ensure_supervisor(record, changed, _environment(), StartOptions().start_timeout)
    old_head = None
    if _is_supervised(record):
        preflight.check(changed)
        preflight.check_size(changed)
        if not force:
            _refuse_if_work_would_be_lost(record)
        own = session.current()
        if attach and own and own.record.id == record.id:
            own.disconnect()
        timeout_s = StartOptions(**{**defaults, **asked}).start_timeout
        if control.runs_other_release(record):  # The new supervisor adopts Ray and the pools, as after a crash.
            teardown.kill_supervisor(record)
            record, _ = launch.ensure_supervisor(record, changed, _environment(), timeout_s)
        old_head = _ask_for_restart(record, changed, with_our_imports(_environment()), timeout_s)
    return _bring_up(record, defaults, asked, reporter, attach=attach, old_head=old_head)


def restart_cluster(record: ClusterRecord) -> None:
    """Restart a running cluster as it is, from any Python environment."""
    if record.external:
        raise RayNotebookError("This is someone else's cluster, so it is never restarted from here.")
    timeout_s = StartOptions().start_timeout
    old_head = _ask_for_restart(record, record.options, None, timeout_s)
    launch.wait_until_running(record, timeout_s + 30, lambda phase: None, old_head)


def stop_cluster(record: ClusterRecord, force: bool) -> str:
    """Stop a cluster, and return a line that says what was done. Without `force`, refuse if others use it."""
    from ray_notebook.batch import cancel_leftovers

    if not record.is_local:
        return _forget_remote(record, force)
    users = [] if force else _other_users(record)
    if users:
        raise RayNotebookError(
            f"The cluster {record.name!r} is in use by {', '.join(users)}. To stop it all the same, add --force."
        )
    own = session.current()
    if own and own.record.id == record.id:
        own.close()
    done = _end(record)
    return " ".join(filter(None, (done, cancel_leftovers(record))))


def _end(record: ClusterRecord) -> str:
    if not record.is_active and record.temp_dir is None:
        return f"The cluster {record.name!r} is not running."
    launch.stop(record, _ON_REQUEST, before_sweep=lambda: sweep_jobs(record, _ON_REQUEST))
    if record.external:
        return f"Left the cluster at {record.options['address']}, which goes on running."
    return f"Stopped the cluster {record.name!r}. Saved variables are kept."


def _bring_up(
    record: ClusterRecord,
    defaults: Mapping[str, Any],
    asked: Mapping[str, Any],
    reporter: Reporter,
    *,
    attach: bool,
    old_head: ProcessId | None = None,
) -> ClusterRecord:
    """Have the cluster running, and with `attach` connect this process. `old_head` is one that is being replaced."""
    # Later sources win: the defaults, the running cluster's, this process's earlier calls, and then this call.
    inherited = options.of_scope(record.options, "driver") if record.is_active else {}
    earlier = session.of_this_process().options if attach else {}
    chosen = StartOptions(**{**defaults, **inherited, **earlier, **asked})
    if not chosen.no_state:
        drive.require_mounted(chosen.state_dir)
    request = _StartRequest(asked, chosen, _for_record({**defaults, **asked}, attach), old_head, reporter)
    return _start_and_attach(record, request) if attach else _start_only(record, request)


def _start_only(record: ClusterRecord, request: _StartRequest) -> ClusterRecord:
    with _explained(record, request.reporter):
        record, created = _ensure_supervisor(record, request)
        record = _wait_until_running(record, request)
        _announce(record, request, created, attached=False)
    return record


def _start_and_attach(record: ClusterRecord, request: _StartRequest) -> ClusterRecord:
    own, chosen, reporter = session.of_this_process(), request.chosen, request.reporter
    own.start(record)
    own.options |= {name: request.asked[name] for name in _SAVING_OPTIONS if name in request.asked}
    with _explained(record, reporter), _recovering(own, chosen, reporter):
        try:
            record, created = _ensure_supervisor(record, request, session.import_saving)
            if created and platform.is_batch_run():
                atexit.register(_stop_at_exit, record, os.getpid())
        finally:  # Variables are saved even if Ray fails.
            own.configure_saving(chosen)
        _import_ray(record, request, created)
        reporter.prepare()
        request = replace(request, old_head=request.old_head or own.lost_head())
        record = _wait_until_running(record, request)
        own.attach(record, chosen, set(request.asked), reporter)
        _announce(record, request, created, attached=True)
    return record


def _ensure_supervisor(
    record: ClusterRecord, request: _StartRequest, meanwhile: Callable[[], object] = lambda: None
) -> tuple[ClusterRecord, bool]:
    """Return the record of the supervised cluster, and whether this call created the cluster."""
    safe_import.require_real_ray()
    if not record.is_supervised():
        preflight.check(request.for_record)
    return launch.ensure_supervisor(record, request.for_record, _environment(), request.chosen.start_timeout, meanwhile)


def _import_ray(record: ClusterRecord, request: _StartRequest, created: bool) -> None:
    """Import Ray while the cluster starts. If that fails, stop the cluster that this call created."""
    if not record.temp_dir:
        return
    request.reporter.progress("Importing Ray")
    try:
        safe_import.import_ray(record.in_temp("rehearsed"), request.chosen.start_timeout)
    except RayNotebookError:
        if created:
            launch.stop(record, "Ray could not be imported")
        raise


def _wait_until_running(record: ClusterRecord, request: _StartRequest) -> ClusterRecord:
    # The supervisor's own deadline comes first, and brings a better explanation.
    timeout_s = request.chosen.start_timeout + 30
    return launch.wait_until_running(record, timeout_s, request.reporter.progress, request.old_head)


def _announce(record: ClusterRecord, request: _StartRequest, created: bool, *, attached: bool) -> None:
    say, restarted = request.reporter.say, request.old_head is not None
    if not request.chosen.quiet:
        say(_summary(record, "Restarted" if restarted and not created else None, created, attached))
    for notice in record.notices if created or restarted else ():
        say(notice)
    differences = options.differences(request.asked, {**record.options, **record.sized})
    if differences:
        say(
            f"It keeps the options that it was started with: {'; '.join(differences)}. "
            "To change them, give them to %ray_restart."
        )


def _summary(record: ClusterRecord, verb: str | None, created: bool, attach: bool) -> str:
    if record.external:
        return f"{'Attached to' if attach else 'Watching'} the cluster at {record.address}."
    verb = verb or ("Started" if created else "Attached to" if attach else "Already running:")
    parts = [plural(record.sized["num_cpus"], "CPU")]
    parts += [plural(record.sized["num_gpus"], "GPU")] if record.sized["num_gpus"] else []
    parts.append(f"{format_size(record.sized['object_store_memory'])} object store")
    line = f"{verb} the cluster {record.name!r}: {', '.join(parts)}."
    if record.dashboard_url:
        line += f"\nThe dashboard is at {record.dashboard_url}. It asks for the token in {record.token_file}."
    return line


@contextlib.contextmanager
def _recovering(own: session.Session, chosen: StartOptions, reporter: Reporter) -> Iterator[None]:
    """Restore variables after the block: once Ray is up, so that refs come back too, or once it has failed."""

    def recover() -> None:
        reporter.end_progress()
        recovery = own.autosave.recover(not chosen.no_restore) if own.autosave else None
        if recovery is not None and (recovery.important or not chosen.quiet):
            reporter.recovered(recovery)
        if recovery is not None and (home() / "jobs").exists():
            from ray_notebook.api import job_following

            job_following.rejoin(own.record, reporter, restored=bool(recovery.report))

    try:
        yield
    except Exception:
        recover()
        raise
    recover()


@contextlib.contextmanager
def _explained(record: ClusterRecord, reporter: Reporter) -> Iterator[None]:
    """Add the cause and the next step to a start that fails or is interrupted."""
    try:
        yield
    except KeyboardInterrupt:
        which = "" if record.id == clusters.find().id else f" --name {record.name}"
        reporter.say(
            f"Interrupted. The cluster goes on starting: %ray_start{which} attaches, %ray_stop{which} ends it."
        )
        raise
    except launch.StartFailed as error:
        from ray_notebook.checks import diagnose_start

        reporter.progress("Looking for the cause")
        diagnosis = diagnose_start(f"{error}\n{error.log}")
        log = f"The end of the log:\n{error.log}" if error.log else ""
        raise RayNotebookError("\n".join(filter(None, (str(error), diagnosis, log)))) from None
    finally:
        reporter.end_progress()


def _for_record(values: Mapping[str, Any], attach: bool) -> dict[str, Any]:
    # Given on the command line, a driver's options have no driver, and become the default for those that come.
    return options.of_scope(values, "cluster") if attach else options.of_scope(values, "cluster", "driver")


def _environment() -> dict[str, str]:
    return environment.for_new_cluster(os.environ)


def _is_supervised(record: ClusterRecord) -> bool:
    try:
        control.call(record, "ping", timeout_s=8)
    except Unanswered:
        return False
    return True


def _ask_for_restart(
    record: ClusterRecord, changed: Mapping[str, Any], env: Mapping[str, str] | None, timeout_s: float
) -> ProcessId | None:
    old_head = record.refreshed().head
    control.call(record, "restart", options=changed, env=env, start_timeout_s=timeout_s)
    return old_head


def _other_users(record: ClusterRecord) -> list[str]:
    try:
        users = list(control.call(record, "users", other_than=ProcessId.current().to_dict())["users"])
    except Unanswered:
        users = [f"job {job.name}" for job in job_infos(record) if job.ended_at is None]
    if not users and record.state == "running" and not record.external:
        # Scripts tell no supervisor, and one that has adopted Ray has not heard from idle kernels.
        with logged(_log, "asking the head process for its drivers", RayNotebookError):
            pids = control.call_head(record, "use")["drivers"]
            users = [f"process {pid}" for pid in pids if pid != os.getpid() and ProcessId.of(pid)]
    return users


def _refuse_if_work_would_be_lost(record: ClusterRecord) -> None:
    """Raise if others have work on the cluster, or may have. Idle notebooks attach again and lose nothing."""
    users = _other_users(record)
    if not users:
        return
    try:
        snapshot = clusters.ask_for_snapshot(record, viewer=False)
    except RayNotebookError as error:
        raise RayNotebookError(
            f"The cluster {record.name!r} is in use by {', '.join(users)}, and did not say whether work is running. "
            "Try again, or add --force to restart it all the same."
        ) from error
    own = session.current()
    actors = [a for a in snapshot.actors if a.state != "dead" and a.job_id != (own and own.job_id)]
    if actors or snapshot.tasks.running or any(job.ended_at is None for job in snapshot.jobs):
        raise RayNotebookError(
            f"The cluster {record.name!r} is in use by {', '.join(users)}, and a restart ends all its tasks, "
            "actors and jobs. To restart it all the same, add --force."
        )


def _forget_remote(record: ClusterRecord, force: bool) -> str:
    if record.is_active and (not force or clusters.snapshot_of(record).state != "failed"):
        raise RayNotebookError(
            f"The cluster {record.name!r} is on {record.host}, so stop it there. "
            "Once that host has been silent for five minutes, --force marks it as stopped."
        )
    replace(record, state="stopped").save()
    return f"Marked the cluster {record.name!r} on {record.host} as stopped."


def _stop_at_exit(record: ClusterRecord, pid: int) -> None:
    if os.getpid() == pid:
        with logged(_log, "stopping the cluster at exit", RayNotebookError):
            stop_cluster(record.refreshed(), force=True)

"""These functions follow a job that has started: they show its output and bring its results into the notebook."""

import logging
import time
from typing import Any

from ray_notebook.api.jobs import current_owner
from ray_notebook.api.reporting import Reporter
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.shell import current_shell
from ray_notebook.host.suppressed import logged
from ray_notebook.runner import (
    assignments,
    following,
    log,
    records,
    result_delivery,
    stopping,
)
from ray_notebook.runner.records import JobRecord

_REPLAYED = (100, 100_000)  # The lines and bytes of earlier output that a late follower is shown.

_log = logging.getLogger(__name__)


class _StoppedFollowing(KeyboardInterrupt):
    """The interrupt of a cell that was waiting for a job. IPython shows its message without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def wait_for(
    job: JobRecord,
    namespace: dict[str, Any] | None,
    *,
    offset: int | None = None,
    timeout_s: float | None = None,
    overwrite: bool = False,
    partial: bool = False,
) -> JobRecord:
    """Show a job's output until it ends, then bind its results in `namespace`. Raises unless it finished."""
    offset = recent_output_offset(job) if offset is None else offset
    tail = following.Tail(job, offset, following.write_here, limited=hasattr(current_shell(), "kernel"))
    deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
    goes_on = f"The job {job.name} goes on: %ray_jobs wait follows it again, and %ray_jobs cancel ends it."
    try:
        job = following.follow(job, tail, lambda: time.monotonic() > deadline)
    except KeyboardInterrupt:
        _watch_for_the_end(job, namespace)
        raise _StoppedFollowing(f"Stopped following. {goes_on}") from None
    if job.is_active:
        _watch_for_the_end(job, namespace)
        raise RayNotebookError(f"Waited {timeout_s:g} s. {goes_on}")
    if job.state != "finished" and not (partial and stopping.has_partial_results(job)):
        raise RayNotebookError(stopping.describe(job))
    print(stopping.describe(job).partition("\n")[0])
    if namespace is not None and (text := result_delivery.deliver(job, namespace, overwrite=overwrite)):
        print(text)
    elif namespace is None and (info := job.info()).notice:
        print(info.notice, info.fix, sep="\n")
    return job


def show_output(job: JobRecord, namespace: dict[str, Any] | None, offset: int, *, wait: bool) -> JobRecord:
    """Show a job's output from `offset` on: here until it ends if `wait`, or else in a notebook's background."""
    if wait:
        result_delivery.unwatch(job)
        return wait_for(job, namespace, offset=offset)
    if _is_notebook_namespace(namespace):
        result_delivery.watch(job, current_shell(), offset)
    return job


def recent_output_offset(job: JobRecord) -> int:
    """Return the place in a job's log from which someone who starts to follow it late is shown the output."""
    return log.start_of_last(job.folder, *_REPLAYED)


def rejoin(cluster: ClusterRecord, reporter: Reporter, *, restored: bool) -> None:
    """Tell a new kernel about its notebook's jobs. If its variables were `restored`, also deliver their results."""
    with logged(_log, "looking for the notebook's jobs", OSError, RayNotebookError):
        me = current_owner()
        earlier = [
            job for job in records.all_jobs(cluster) if job.owner.is_same(me) and job.owner.process != me.process
        ]
        for job in records.latest(earlier):
            if (info := job.info()).notice:
                assignments.watch(job)
                reporter.say(f"Job {job.name}: {info.notice} {info.fix}")
            if job.is_collected or result_delivery.is_watched(job):
                continue
            if restored and (job.is_active or job.state == "finished"):
                result_delivery.watch(job, current_shell(), None)
            if job.is_active:
                reporter.say(f"The job {job.name} is still running. To follow it: %ray_jobs wait {job.name}")
            elif job.state == "finished" and not restored:
                reporter.say(f"The job {job.name} has finished. To get its results: %ray_jobs wait {job.name}")
            elif job.state == "interrupted":
                reporter.say(f"The job {job.name} was interrupted. To run it again: %ray_jobs resume {job.name}")
            elif job.state == "failed" and restored:
                reporter.say(f"The job {job.name} has failed. To see why: %ray_jobs logs {job.name}")


def _watch_for_the_end(job: JobRecord, namespace: dict[str, Any] | None) -> None:
    if _is_notebook_namespace(namespace) and not result_delivery.is_watched(job):
        result_delivery.watch(job, current_shell(), None)


def _is_notebook_namespace(namespace: dict[str, Any] | None) -> bool:
    return current_shell() is not None and namespace is current_shell().user_ns

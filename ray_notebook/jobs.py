"""A job is code that runs outside this process and outlives it. These functions do what the job magics do.

Each that describes a job returns an object with `name`, `id`, `state`, `error`, `submitted_at`, `started_at` and
`ended_at`. Its `left_alone` names the variables that the results did not reach, `notice` says why, and `fix` says
what to do.
"""

import builtins as _builtins
import sys as _sys
from typing import Any as _Any

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import clusters as _clusters
from ray_notebook.api import job_following as _following
from ray_notebook.api import job_submission as _submission
from ray_notebook.api import jobs as _jobs
from ray_notebook.host.argument_types import explains_wrong_types as _explains_wrong_types
from ray_notebook.host.shell import current_shell as _current_shell
from ray_notebook.host.units import parse_duration as _parse_duration
from ray_notebook.monitor.snapshot import JobInfo as _JobInfo

__all__ = ["cancel", "forget", "list", "logs", "resume", "submit", "wait"]


@_explains_wrong_types
def submit(name: str, code: str, *, wait: bool = False, variables: dict[str, _Any] | None = None) -> _JobInfo:
    """Run `code` as a job, with what it reads from `variables`: by default the notebook's, or the caller's globals.

    With `wait`, follow it and bind its results there, as `wait` does.
    """
    return _submission.submit(name, code, _scope(variables), wait=wait).info()


@_explains_wrong_types
def wait(
    name: str,
    *,
    timeout: float | str | None = None,
    overwrite: bool = False,
    partial: bool = False,
    variables: dict[str, _Any] | None = None,
) -> _JobInfo:
    """Print a job's output until it ends, then bind the names that it assigned. Raises unless it finished.

    A name that has changed since the job was submitted is left alone, unless `overwrite` is set.
    With `partial`, a job that failed gives what it had assigned until then.
    """
    job = _jobs.find_job(_clusters.find(), name, _jobs.current_owner())
    timeout_s = None if timeout is None else _parse_duration(timeout)
    return _following.wait_for(job, _scope(variables), timeout_s=timeout_s, overwrite=overwrite, partial=partial).info()


@_explains_wrong_types
def resume(
    name: str | None = None, *, wait: bool = False, variables: dict[str, _Any] | None = None
) -> _builtins.list[_JobInfo]:
    """Continue a job from its last save, or else from its inputs. With no name, every job that was interrupted."""
    return [job.info() for job in _submission.resume(_clusters.find(), name, _scope(variables), wait=wait)]


@_explains_wrong_types
def logs(name: str, *, lines: int | None = None) -> str:
    """Return a job's output, or its last `lines` lines, and how it ended."""
    return _jobs.read_log(_clusters.find(), name, lines, _jobs.current_owner())


@_explains_wrong_types
def cancel(name: str) -> None:
    """End a job, with its tasks, actors and subprocesses."""
    _jobs.cancel_job(_clusters.find(), name, _jobs.current_owner())


@_explains_wrong_types
def forget(name: str) -> None:
    """Delete a job that has ended, with its log, inputs and results."""
    _jobs.forget_job(_clusters.find(), name, _jobs.current_owner())


def list() -> _builtins.list[_JobInfo]:
    """Return the latest job of each name. Those that run come first."""
    return [job.info() for job in _jobs.list_jobs(_clusters.find())]


def _scope(given: dict[str, _Any] | None) -> dict[str, _Any]:
    if given is not None:
        return given
    shell = _current_shell()
    # The caller is beyond the public function and its decorator.
    scope: dict[str, _Any] = shell.user_ns if shell else _sys._getframe(3).f_globals
    return scope

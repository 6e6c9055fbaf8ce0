"""Reads the failed attempts of tasks from Ray's record, and groups them."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ray_notebook.cluster import cell_log
from ray_notebook.engine import own_tasks
from ray_notebook.engine.task_table import TaskRow, TaskTable
from ray_notebook.host.text import clip
from ray_notebook.inspector.cells import Cells
from ray_notebook.monitor import task_errors
from ray_notebook.monitor.inspection import ErrorGroup
from ray_notebook.monitor.labels import label_of
from ray_notebook.monitor.task_errors import TaskError

MAX_ATTEMPTS = 10_000

_MAX_GROUPS = 100
_MAX_CELLS = 20
# After this long, Ray's record has the next attempt of a failed task if there is one.
_SETTLED_S = 15
_CRASH = "Its worker process died, as after a segfault, os._exit or a kill for lack of memory. %ray_logs may say why."


@dataclass(frozen=True)
class Failures:
    """One reading of the failed attempts, including the cancelled ones."""

    last: list[TaskRow]
    """Those that were the last attempt of their task."""
    retried: list[TaskRow]
    left_out: int


class FailureReader:
    """Reads failures. It remembers which were retried, since that takes a call for each."""

    def __init__(self, table: TaskTable) -> None:
        self._table = table
        self._was_retried: dict[tuple[str, int], bool] = {}

    def read(self) -> Failures:
        """Return the newest failures."""
        rows, left_out = self._table.in_state("FAILED", MAX_ATTEMPTS)
        known, settled_at = self._was_retried, time.time() - _SETTLED_S
        unknown = {row.id for row in rows if (row.id, row.attempt) not in known and row.error != own_tasks.CANCELLED}
        latest = self._table.attempt_numbers(unknown)
        retried = {
            (row.id, row.attempt): known.get((row.id, row.attempt), latest.get(row.id, 0) > row.attempt) for row in rows
        }
        settled = {(row.id, row.attempt) for row in rows if (row.ended_at or 0) < settled_at}
        self._was_retried = {key: value for key, value in retried.items() if value or key in settled}
        return Failures(
            [row for row in rows if not retried[row.id, row.attempt]],
            [row for row in rows if retried[row.id, row.attempt]],
            left_out,
        )


def groups(
    failures: Failures,
    unfetched: Mapping[str, Sequence[TaskError]],
    cells: Cells,
    owners: Mapping[str, str],
    hosts: Mapping[str, str],
) -> list[ErrorGroup]:
    """Return the groups with the newest first. `unfetched` is what each kernel knows, by its Ray job id."""
    parsed: dict[tuple[str, str], TaskError] = {}
    members: dict[tuple[str, str, str], list[TaskRow]] = defaultdict(list)
    for row in (*failures.last, *failures.retried):
        if not was_stopped(row):
            error = parsed.get((row.error, row.error_text)) or parsed.setdefault(
                (row.error, row.error_text), _error_of(row)
            )
            members[row.job_id, row.name, error.exception].append(row)
    last = {(row.id, row.attempt) for row in failures.last}
    left = {(job_id, e.name, e.exception): e for job_id, errors in unfetched.items() for e in errors}
    found = []
    newest_of = {key: max(rows, key=lambda row: row.ended_at or 0) for key, rows in members.items()}
    for key in sorted(members, key=lambda key: -(newest_of[key].ended_at or 0))[:_MAX_GROUPS]:
        (job_id, name, exception), rows, newest = key, members[key], newest_of[key]
        failed = sum((row.id, row.attempt) in last for row in rows)
        # A kernel does not know the name of a task whose worker died.
        own = left.pop(key, None) or (left.pop((job_id, "", exception), None) if failed else None)
        numbers = sorted({number for number in cells.of(rows).values() if number is not None})
        group = _group(parsed[newest.error, newest.error_text], name, job_id, cells, owners)
        found.append(
            replace(
                group,
                failed=max(failed, own.count if own and own.name else 0),
                retries=len(rows) - failed,
                unfetched=min(own.count, own.count if own.name else failed) if own else 0,
                cells=tuple(numbers[-_MAX_CELLS:]),
                last_at=newest.ended_at,
                task_id=newest.id,
                host=hosts.get(newest.node_id),
                pid=newest.pid,
            )
        )
    # Ray's record lags, and lacks the tasks that have enable_task_events=False.
    unrecorded = [
        replace(_group(error, name or "a task", job_id, cells, owners), failed=error.count, unfetched=error.count)
        for (job_id, name, _), error in left.items()
    ]
    return [*unrecorded, *found]


def _group(error: TaskError, name: str, job_id: str, cells: Cells, owners: Mapping[str, str]) -> ErrorGroup:
    traceback = cell_log.with_cell_lines(error.traceback, cells.log(job_id).sources)
    owner, label = owners.get(job_id), label_of(name)
    return ErrorGroup(name, error.exception, error.message, traceback, job_id=job_id, owner=owner, label=label)


def was_stopped(row: TaskRow) -> bool:
    """Return whether an attempt was cancelled, or ended with its actor or driver. Ray calls all those failed."""
    marks = ("killed by `ray.kill`", "INTENDED_", "its job has finished", "references to the actor")
    by_ray = row.error != own_tasks.USER_EXCEPTION
    # Ray records a cancelled call to an async actor as one that raised.
    cancelled = row.error == own_tasks.CANCELLED or f"ray.exceptions.{own_tasks.CANCELLED}: " in row.error_text
    return cancelled or row.is_unreported or (by_ray and any(mark in row.error_text for mark in marks))


def _error_of(row: TaskRow) -> TaskError:
    if row.error == own_tasks.USER_EXCEPTION:
        return task_errors.parse(row.error_text)
    # A failed constructor's text begins with Ray's own frames.
    text = _CRASH if row.error == "WorkerCrashedError" else row.error_text.rpartition(f"exceptions.{row.error}: ")[2]
    return replace(task_errors.parse(text), exception=row.error, message=clip(text.strip().partition("\x1b")[0], 500))

"""Counts and finds tasks in Ray's table of task events. Ray cannot filter it, so each call reads all of it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable
from typing import Any

from ray.core.generated import common_pb2, gcs_pb2

from ray_notebook.engine.tables import code_name, label_rules, latest_status
from ray_notebook.errors import RayNotebookError
from ray_notebook.monitor.observation import Request, TaskCounts
from ray_notebook.monitor.snapshot import TaskGroup

_MAX_NAMES = 30
_COLUMNS = {common_pb2.RUNNING: "running", common_pb2.FINISHED: "finished", common_pb2.FAILED: "failed"}
_ENDS = (common_pb2.FINISHED, common_pb2.FAILED)
_WORK = (common_pb2.NORMAL_TASK, common_pb2.ACTOR_TASK)


def is_unreported(error_text: str, *, driver_has_ended: bool) -> bool:
    """Return whether a task is recorded as failed only because its driver never reported how it ended.

    The GCS writes these errors by itself, for each task without an end, when the driver or the task's worker leaves.
    """
    if error_text.startswith("Worker running the task"):
        # An idle worker has ended its task. Ray takes a crashed driver to be alive while its work is kept.
        return driver_has_ended or "died with exit_type: 1 " in error_text
    return error_text.startswith("Job finishes")


def count_tasks(
    events: Iterable[bytes], ended_jobs: Container[bytes], is_hidden: Callable[[str, str], bool]
) -> TaskCounts:
    """Count tasks by name and state, and list the resources that the waiting ones ask for.

    `is_hidden` gets the name of a task's function and its Ray job id, and says whether to leave the task out.
    """
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    waiting: Counter[tuple[Any, ...]] = Counter()
    for event in map(gcs_pb2.TaskEvents.FromString, events):
        info = event.task_info
        if info.type not in _WORK or not (name := code_name(info.name)):
            continue
        if is_hidden(info.func_or_class_name, event.job_id.hex()):
            continue
        status = latest_status(event.state_updates.state_ts_ns)
        error, has_ended = event.state_updates.error_info, event.job_id in ended_jobs
        if status == common_pb2.FAILED and is_unreported(error.error_message, driver_has_ended=has_ended):
            continue
        if has_ended and status not in _ENDS:
            continue
        is_cancelled = status == common_pb2.FAILED and error.error_type == common_pb2.TASK_CANCELLED
        counts[name]["cancelled" if is_cancelled else _COLUMNS.get(status, "waiting")] += 1
        if status == common_pb2.PENDING_NODE_ASSIGNMENT and info.type == common_pb2.NORMAL_TASK:
            resources = info.required_resources
            shape = tuple((key, resources[key]) for key in sorted(resources))
            waiting[name, event.job_id, shape, label_rules(info)] += 1

    groups = [TaskGroup(name, label=None, **columns) for name, columns in counts.items()]
    groups.sort(key=lambda group: (-group.running, -group.waiting, -group.failed, -group.finished, group.name))
    requests = (
        Request(dict(shape), count, rules, name=name, job_ids=(job_id.hex(),))
        for (name, job_id, shape, rules), count in waiting.most_common(_MAX_NAMES)
    )
    return TaskCounts(tuple(groups[:_MAX_NAMES]), sum(group.running for group in groups), tuple(requests))


def unfinished_tasks(events: Iterable[bytes], job_id: str, spared_actors: Container[str]) -> dict[str, Any]:
    """Return the ids of a driver's unfinished tasks, and which of them other threads made and which are running.

    `task_ids` has the waiting ones first. `running` gives the name of each running task by its id.
    """
    if not re.fullmatch("[0-9a-f]{8}", job_id):
        raise RayNotebookError(f"{job_id!r} is not a Ray job's id. `ray-notebook status --json` lists them.")
    job = bytes.fromhex(job_id)
    main_thread = b"\xff" * 20 + job
    in_workers: set[bytes] = set()
    unfinished = []
    for event in map(gcs_pb2.TaskEvents.FromString, events):
        info = event.task_info
        in_workers.add(event.task_id)
        if info.job_id == job and info.type in _WORK and info.actor_id.hex() not in spared_actors:
            status = latest_status(event.state_updates.state_ts_ns)
            if status not in _ENDS:
                unfinished.append((status == common_pb2.RUNNING, event.task_id, info.parent_task_id, info.name))
    in_workers.discard(main_thread)
    own = {row[1].hex(): row for row in sorted(unfinished) if row[2] not in in_workers}
    return {
        "task_ids": list(own),
        "other_threads": [task for task, (_, _, parent, _) in own.items() if parent != main_thread],
        "running": {task: code_name(name) for task, (is_running, _, _, name) in own.items() if is_running},
    }

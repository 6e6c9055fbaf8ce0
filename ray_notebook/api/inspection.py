"""Reads the views of `%ray_inspect` from a cluster's head process and its nodes. Nothing here imports Ray."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ray_notebook.api import clusters, session
from ray_notebook.batch import node_rpc
from ray_notebook.cluster import control
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.suppressed import log_error
from ray_notebook.host.text import name_list
from ray_notebook.monitor.inspection import Errors, Objects, Progress, Running, Target, Timeline, Work
from ray_notebook.monitor.labels import label_of
from ray_notebook.monitor.snapshot import Snapshot
from ray_notebook.monitor.targets import matching

if TYPE_CHECKING:
    from ray_notebook.inspector.kernel import TaskWatch

_HEAD_TIMEOUT_S = 30
_NODE_TIMEOUT_S = 3

_log = logging.getLogger(__name__)


def progress(record: ClusterRecord, job_id: str | None = None) -> Progress:
    """Return how far each notebook's cells are, or those of one Ray job id. This may be called every second."""
    return Progress.from_dict(_ask_head(record, _snapshot(record), "progress", job_id=job_id))


def tasks(record: ClusterRecord) -> Running:
    """Return the running tasks and the actors of all nodes, with what their processes use."""
    snapshot = _settled_snapshot(record)
    running = _with_names(record, snapshot, Running.from_dict(_ask_head(record, snapshot, "tasks")))
    everything = (*running.tasks, *running.actors)
    measured = _ask_about(record, snapshot, "process_usage", everything)

    def with_usage(work: Work) -> Work:
        return replace(work, **(measured.get(work.node_id) or {}).get(str(work.pid), {}))

    silent = sorted({str(work.host) for work in everything if measured.get(work.node_id, {}) is None})
    notice = f"The use of CPU and memory is not known for {name_list(silent, 3)}, where ray-notebook does not answer."
    return replace(
        running,
        tasks=tuple(map(with_usage, running.tasks)),
        actors=tuple(map(with_usage, running.actors)),
        notices=running.notices + (notice,) * bool(silent),
    )


def errors(record: ClusterRecord) -> Errors:
    """Return the failures of tasks, grouped by function and exception. In a kernel, they then count as fetched."""
    found = Errors.from_dict(_ask_head(record, _settled_snapshot(record), "errors"))
    if watch := _own_watch(record):
        watch.errors_shown()
    return found


def objects(record: ClusterRecord) -> Objects:
    """Return the largest objects of the object stores, with what holds each."""
    snapshot = _snapshot(record)
    found = Objects.from_dict(_ask_head(record, snapshot, "objects"))
    return replace(found, store_used=snapshot.usage.store_used, store_total=snapshot.usage.store_total)


def timeline(record: ClusterRecord) -> Timeline:
    """Return the newest tasks, by worker and time."""
    return Timeline.from_dict(_ask_head(record, _settled_snapshot(record), "timeline"))


def targets(record: ClusterRecord, what: str) -> list[Target]:
    """Return the processes that `what` stands for, and raise if there are none.

    `what` is the name or id of a task or an actor, a pid, the name of a job or a notebook, or `kernel`.
    """
    snapshot = _settled_snapshot(record)
    reply = _ask_head(record, snapshot, "processes")
    running = _with_names(record, snapshot, Running.from_dict(reply["running"]))
    crashed = {work.job_id for work in snapshot.kept} | {n.job_id for n in snapshot.notebooks if n.state != "attached"}
    processes = [
        it for it in map(Target.from_dict, reply["targets"]) if it.kind == "worker" or it.job_id not in crashed
    ]
    found = matching(what, running, processes)
    if what == "kernel":
        found = [target for target in found if target.pid == os.getpid()] or found
    if not found:
        raise RayNotebookError(
            f"Nothing that runs now is called {what!r}. Give the name, id or pid of a task or an actor from "
            "%ray_inspect tasks, the name of a job or a notebook, or `kernel`."
        )
    return found


def ask_nodes(
    record: ClusterRecord,
    snapshot: Snapshot,
    op: str,
    pids: Mapping[str | None, Collection[int]],
    timeout_s: float,
    **params: Any,
) -> dict[str | None, dict[str, Any] | RayNotebookError]:
    """Ask our process on each node, or the head process for None, about its `pids`. Return each reply or error."""
    record = record.refreshed()
    heads = {None, *(node.id for node in snapshot.nodes if node.head and not snapshot.external)}

    def ask(node_id: str | None) -> dict[str, Any] | RayNotebookError:
        request = {"pids": list(pids[node_id]), **params}
        try:
            if node_id in heads:
                return control.call_head(record, op, timeout_s, **request)
            if address := control.call(record, "node_address", node_id=node_id)["address"]:
                return node_rpc.request(address, record.read_token(), op, request, timeout_s)
            return RayNotebookError("Its node was not started through ray-notebook, or has left.")
        except RayNotebookError as error:  # One node must not hide the others.
            log_error(_log, "asking a node about its processes", error)
            return error

    with ThreadPoolExecutor(256) as pool:
        return dict(zip(pids, pool.map(ask, pids), strict=True))


def _ask_about(
    record: ClusterRecord, snapshot: Snapshot, op: str, works: Iterable[Work]
) -> dict[str | None, dict[str, Any] | None]:
    """Ask each node about its processes among `works`. Return the replies by node id, with None for a silent node."""
    pids: dict[str | None, set[int]] = defaultdict(set)
    for work in works:
        if work.node_id and work.pid:
            pids[work.node_id].add(work.pid)
    replies = ask_nodes(record, snapshot, op, pids, _NODE_TIMEOUT_S)
    return {node_id: reply if isinstance(reply, dict) else None for node_id, reply in replies.items()}


def _with_names(record: ClusterRecord, snapshot: Snapshot, running: Running) -> Running:
    """Name the tasks that Ray has not recorded yet from their workers' titles, and drop those that have ended since."""
    replies = _ask_about(record, snapshot, "task_names", (task for task in running.tasks if not task.name))
    kept = []
    for task in running.tasks:
        name = task.name or (replies.get(task.node_id) or {}).get(str(task.pid), "a task").rpartition("<locals>.")[2]
        # An idle actor's title is its class.
        if task.name or (name and (task.actor_id is None or "." in name)):
            kept.append(replace(task, name=name, label=task.label if task.name else label_of(name)))
    return replace(running, tasks=tuple(kept), task_count=running.task_count - len(running.tasks) + len(kept))


def _own_watch(record: ClusterRecord) -> "TaskWatch | None":
    """Return the service that follows this kernel's tasks, if this is a kernel that uses the cluster."""
    own = session.current()
    if own is None or own.record.id != record.id:
        return None
    from ray_notebook.inspector.kernel import TaskWatch  # It loads the pickling code, which a shell never needs.

    return own.service(TaskWatch)


def _settled_snapshot(record: ClusterRecord) -> Snapshot:
    """Return the snapshot, once Ray has recorded the tasks that this kernel has just run."""
    if watch := _own_watch(record):
        watch.wait_for_events()
    return _snapshot(record)


def _snapshot(record: ClusterRecord) -> Snapshot:
    snapshot = clusters.ask_for_snapshot(record.refreshed(), viewer=False)
    if snapshot.state != "running":
        raise RayNotebookError(f"The cluster {record.name!r} is {snapshot.state}. See %ray_status.")
    return snapshot


def _ask_head(record: ClusterRecord, snapshot: Snapshot, view: str, **params: Any) -> dict[str, Any]:
    owners = {notebook.job_id: notebook.name for notebook in snapshot.notebooks if notebook.job_id}
    owners |= {work.job_id: f"{work.name} (crashed)" for work in snapshot.kept}
    owners |= {job.job_id: f"job {job.name}" for job in snapshot.jobs if job.job_id and job.ended_at is None}
    return control.call_head(record.refreshed(), "inspect", _HEAD_TIMEOUT_S, view=view, owners=owners, **params)

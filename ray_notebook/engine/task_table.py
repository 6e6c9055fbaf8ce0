"""Asks the GCS for some of its task events, and the raylets for their workers and references.

Ray's Python accessor can only read the whole table of events, which takes seconds after 100,000 tasks. Its gRPC
service takes filters and a limit. Even so, the GCS copies the whole table for any call that names no task.
"""

import logging
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import ray
from ray.core.generated import common_pb2, core_worker_pb2, gcs_pb2, gcs_service_pb2, node_manager_pb2

from ray_notebook.engine import own_tasks
from ray_notebook.engine.gcs import jobs_of
from ray_notebook.engine.tables import code_name
from ray_notebook.engine.task_events import is_unreported
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import grpc_call
from ray_notebook.host.rpc import Unanswered
from ray_notebook.host.suppressed import logged

_GCS_TIMEOUT_S = 10
_NODE_TIMEOUT_S = 1.0
_NODE_WITH_REFS_TIMEOUT_S = 5.0
# A call for one task costs about as much as this many rows do in a reading of the whole table.
_ROWS_PER_CALL = 200
_FULL_TABLE_ROWS = 100_000
_MAX_RUNNING = 10_000
# Ray keeps a smaller result in its owner's memory, and not in the object store.
_MAX_INLINE_BYTES = 100 * 1024
# An object's id ends in its number within its task. Those of `ray.put` come after those that a generator may yield.
_FIRST_PUT_NUMBER = 100_000_000

_log = logging.getLogger(__name__)


class TaskRow(NamedTuple):
    """One attempt of a task, of a call to an actor, or of an actor's constructor."""

    id: str
    attempt: int
    name: str
    job_id: str
    parent_id: str
    actor_id: str | None
    node_id: str = ""
    worker_id: str = ""
    pid: int | None = None
    submitted_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    error: str = ""
    """The class of Ray's error, or "" if the attempt has not failed."""
    error_text: str = ""
    is_unreported: bool = False
    """Whether its driver never reported its end. Ray calls such a task failed once its driver or worker has left."""


@dataclass(frozen=True)
class NodeRow:
    """One node, whether alive or dead."""

    id: str
    host: str
    alive: bool
    raylet_address: str


@dataclass(frozen=True)
class RefRow:
    """One process's reference to an object of the object store."""

    id: str
    size: int
    is_held: bool
    """Whether the process has a ref to it, or a value that uses its memory."""
    is_argument: bool
    is_contained: bool


@dataclass(frozen=True)
class WorkerRow:
    """One live worker or driver, as it describes itself."""

    id: str
    job_id: str
    node_id: str
    pid: int
    actor_id: str | None
    is_driver: bool
    running: int
    address: str
    refs: tuple[RefRow, ...] = ()


def is_put(object_id: str) -> bool:
    """Return whether an object was made by `ray.put`. Ray also puts a large argument of a task."""
    return int.from_bytes(bytes.fromhex(object_id[48:]), "little") > _FIRST_PUT_NUMBER


class TaskTable:
    """A client of the GCS and the raylets. Any thread may use it."""

    def __init__(self, gcs_address: str) -> None:
        self._address = gcs_address
        self._gcs = ray._raylet.GcsClient(address=gcs_address)
        self.size = _FULL_TABLE_ROWS
        """The number of attempts in Ray's record, as of the last reading."""

    def in_state(self, state: Literal["RUNNING", "FINISHED", "FAILED"], limit: int) -> tuple[list[TaskRow], int]:
        """Return the newest attempts that are in this state, and the number of those that `limit` left out."""
        reply = self._events(limit=limit, filters={"exclude_driver": True, "state_filters": [{"state": state}]})
        self.size = reply.num_total_stored
        rows = list(map(_task_row, reply.events_by_task))
        if any(is_unreported(row.error_text, driver_has_ended=True) for row in rows):
            live = self.drivers()
            rows = [
                row._replace(is_unreported=is_unreported(row.error_text, driver_has_ended=row.job_id not in live))
                for row in rows
            ]
        return rows, reply.num_truncated

    def last_attempt(self, task_id: str) -> TaskRow | None:
        """Return a task's latest attempt, or None if Ray has no record of it."""
        events = self._events(filters={"task_filters": [{"task_id": bytes.fromhex(task_id)}]}).events_by_task
        return _task_row(max(events, key=lambda event: event.attempt_number)) if events else None

    def running(self, workers: Collection[WorkerRow], silent_nodes: Collection[NodeRow]) -> list[TaskRow]:
        """Return the tasks that run now. One that Ray has not recorded yet has no name, and no time of its start.

        The workers are asked, because the record lags and never gets the end of a crashed driver's task.
        """
        busy = [worker for worker in workers if worker.running and not worker.is_driver]
        with ThreadPoolExecutor(32) as pool:
            where = {task: it for it, tasks in zip(busy, pool.map(_running_ids, busy), strict=True) for task in tasks}
        silent = {node.id for node in silent_nodes}
        if silent or not self._is_cheaper_singly(where):
            recorded = {row.id: row for row in self.in_state("RUNNING", _MAX_RUNNING)[0]}
        else:
            recorded = {row.id: row for row in map(self.last_attempt, where) if row}
        rows = [row for row in recorded.values() if row.node_id in silent and row.id not in where]
        for task, worker in where.items():
            row = recorded.get(task) or TaskRow(task, 0, "", worker.job_id, "", worker.actor_id)
            if row.ended_at:  # The record is still at the attempt before.
                row = row._replace(attempt=row.attempt + 1, started_at=None, ended_at=None, error="")
            rows.append(row._replace(node_id=worker.node_id, worker_id=worker.id, pid=worker.pid))
        return rows

    def attempt_numbers(self, task_ids: Collection[str]) -> dict[str, int]:
        """Return the number of the latest attempt for those of these tasks that Ray has run again, and maybe others."""
        if self._is_cheaper_singly(task_ids):
            return {row.id: row.attempt for row in map(self.last_attempt, task_ids) if row}
        events = self._events().events_by_task
        return dict(sorted((event.task_id.hex(), event.attempt_number) for event in events if event.attempt_number))

    def nodes(self) -> dict[str, NodeRow]:
        """Return all nodes by id."""
        return {
            key.hex(): NodeRow(
                key.hex(),
                node.node_manager_hostname,
                node.state == gcs_pb2.GcsNodeInfo.ALIVE,
                f"{node.node_manager_address}:{node.node_manager_port}",
            )
            for key, node in self._gcs.get_all_node_info(timeout=_GCS_TIMEOUT_S).items()
        }

    def drivers(self) -> dict[str, tuple[str, int]]:
        """Return the node id and pid of each connected driver, by Ray job id."""
        jobs = jobs_of(self._gcs, _GCS_TIMEOUT_S)
        live = (job for job in jobs if not job.is_dead)
        return {job.job_id.hex(): (job.driver_address.node_id.hex(), job.driver_pid) for job in live}

    def workers(self, nodes: Collection[NodeRow], *, with_refs: bool = False) -> tuple[list[WorkerRow], list[NodeRow]]:
        """Return the workers of the live nodes, and the nodes that did not answer. Workers answer without the GIL."""
        request = node_manager_pb2.GetNodeStatsRequest(include_memory_info=with_refs)
        timeout_s = _NODE_WITH_REFS_TIMEOUT_S if with_refs else _NODE_TIMEOUT_S
        silent = []

        def ask(node: NodeRow) -> list[tuple[str, Any]]:
            try:
                reply = _call(node.raylet_address, "NodeManagerService/GetNodeStats", request, timeout_s)
            except Unanswered:
                silent.append(node)
                return []
            # A raylet gives an empty row for a process that has died.
            rows = node_manager_pb2.GetNodeStatsReply.FromString(reply).core_workers_stats
            return [(node.id, row) for row in rows if row.job_id]

        with ThreadPoolExecutor(32) as pool:
            rows = [row for found in pool.map(ask, [node for node in nodes if node.alive]) for row in found]
        # Only its owner is sure to know an object's size.
        sizes = {ref.object_id: ref.object_size for _, row in rows for ref in row.object_refs if _is_stored(ref)}
        return [_worker_row(node_id, row, sizes) for node_id, row in rows], silent

    def _is_cheaper_singly(self, task_ids: Collection[str]) -> bool:
        # The table may have grown since, so a few calls are always taken to be cheaper.
        return len(task_ids) <= max(self.size // _ROWS_PER_CALL, 32)

    def _events(self, **request: Any) -> Any:
        message = gcs_service_pb2.GetTaskEventsRequest(**request)
        try:
            reply = _call(self._address, "TaskInfoGcsService/GetTaskEvents", message, _GCS_TIMEOUT_S)
        except Unanswered as error:
            raise RayNotebookError(f"Cannot read Ray's record of tasks: {error}. See %ray_status.") from None
        return gcs_service_pb2.GetTaskEventsReply.FromString(reply)


def _call(address: str, method: str, request: Any, timeout_s: float) -> bytes:
    token = ray._raylet.AuthenticationTokenLoader.instance().get_token_for_http_header()
    return grpc_call.call(address, f"/ray.rpc.{method}", request.SerializeToString(), token, timeout_s)


def _running_ids(worker: WorkerRow) -> list[str]:
    request = core_worker_pb2.GetCoreWorkerStatsRequest(
        intended_worker_id=bytes.fromhex(worker.id), include_task_info=True, limit=0
    )
    with logged(_log, "asking a worker for its tasks", Unanswered):  # It may have just ended.
        reply = _call(worker.address, "CoreWorkerService/GetCoreWorkerStats", request, _NODE_TIMEOUT_S)
        return [task.hex() for task in core_worker_pb2.GetCoreWorkerStatsReply.FromString(reply).running_task_ids]
    return []


def _unless_nil(raw: bytes) -> str | None:
    return raw.hex() if raw.strip(b"\xff") else None


def _task_row(event: Any) -> TaskRow:
    info, updates = event.task_info, event.state_updates
    at = updates.state_ts_ns.get
    failed_ns = at(common_pb2.FAILED)
    return TaskRow(
        event.task_id.hex(),
        event.attempt_number,
        code_name(info.name),
        event.job_id.hex(),
        info.parent_task_id.hex(),
        _unless_nil(info.actor_id),
        updates.node_id.hex(),
        updates.worker_id.hex(),
        updates.worker_pid or None,
        at(common_pb2.PENDING_ARGS_AVAIL, 0) / 1e9 or None,
        at(common_pb2.RUNNING, 0) / 1e9 or None,
        (failed_ns or at(common_pb2.FINISHED, 0)) / 1e9 or None,
        own_tasks.error_class(updates.error_info.error_type) if failed_ns else "",
        _error_text(updates.error_info) if failed_ns else "",
    )


def _error_text(error: Any) -> str:
    # The constructor of an actor that ended before it started has only the second.
    return str(error.error_message or error.actor_died_error.actor_died_error_context.error_message)


def _is_stored(ref: Any) -> bool:
    size = ref.object_size
    return bool(size > _MAX_INLINE_BYTES or (size > 0 and (ref.pinned_in_memory or is_put(ref.object_id.hex()))))


def _worker_row(node_id: str, row: Any, sizes: dict[bytes, int]) -> WorkerRow:
    refs = (
        RefRow(
            ref.object_id.hex(),
            sizes[ref.object_id],
            bool(ref.local_ref_count or ref.pinned_in_memory),
            bool(ref.submitted_task_ref_count),
            bool(ref.contained_in_owned),
        )
        for ref in row.object_refs
        if ref.object_id in sizes
    )
    return WorkerRow(
        row.worker_id.hex(),
        row.job_id.hex(),
        node_id,
        row.pid,
        _unless_nil(row.actor_id),
        row.worker_type == common_pb2.DRIVER,
        row.num_running_tasks,
        f"{row.ip_address}:{row.port}",
        tuple(refs),
    )

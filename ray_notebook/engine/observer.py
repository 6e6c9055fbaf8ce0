"""Reads the state of a cluster from the GCS's tables. It needs no dashboard, no grpcio and no driver."""

import functools
import json
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, TypeVar

import ray
from ray.core.generated import common_pb2, gcs_pb2

from ray_notebook.engine import bulletins, tables, task_events
from ray_notebook.engine.cancel import actor_of
from ray_notebook.engine.gcs import jobs_of
from ray_notebook.engine.train import end_requests, internals
from ray_notebook.engine.tune.trial_output import trial_in
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import heap
from ray_notebook.monitor.labels import label_of
from ray_notebook.monitor.observation import GroupState, Holder, Observation, WorkerDeath, group_of
from ray_notebook.monitor.pacing import Paced
from ray_notebook.monitor.row_order import some_of_each

T = TypeVar("T")

_TIMEOUT_S = 3
_DRIVER_TIMEOUT_S = 45
_MAX_ACTORS = 100
_MAX_FAILED_ACTORS = 10
_MAX_ROWS = 200
_RECENT_S = 600
_UNPLACED = ("PENDING_CREATION", "RESTARTING")


class _CachingParser(Generic[T]):
    """Parses the rows of a table, and reuses the result for each row that is the same as in the last call."""

    def __init__(self, parse: Callable[[bytes], T]) -> None:
        self._parse = parse
        self._rows: dict[int, T] = {}

    def __call__(self, table: Iterable[bytes]) -> list[T]:
        known = self._rows
        keyed = ((hash(data), data) for data in table)
        rows = {key: known[key] if key in known else self._parse(data) for key, data in keyed}
        self._rows = rows
        return list(rows.values())


class Observer:
    """Answers the supervisor's requests about nodes, actors and tasks. The head process serves its `ops`."""

    def __init__(self, gcs_address: str) -> None:
        self._address = gcs_address
        self._lock = threading.Lock()
        self._training_jobs: frozenset[str] = frozenset()
        self._crashed_jobs: set[str] = set()  # Ray takes these to be alive, since the supervisor keeps their work.
        self._parse_live = _CachingParser(tables.parse_actor)
        self._parse_dead = _CachingParser(tables.parse_actor)
        self._parse_groups = _CachingParser(tables.parse_group)
        self._parse_workers = _CachingParser(_parse_worker)
        # These tables keep every row that ever ended, so they get costlier as the cluster ages.
        self._dead_actors = Paced(self._read_dead_actors, share=0.001, min_interval_s=2.5)
        self._deaths = Paced(self._read_deaths, share=0.002, min_interval_s=1.5)
        self._groups = Paced(self._read_groups, share=0.003)
        self.ops: dict[str, Callable[..., dict[str, Any]]] = {
            "observe": self._observe,
            "task_counts": self._task_counts,
            "note_crashed": self._note_crashed,
            "live_actors": lambda: {"count": len(self._state.get_actor_table(None, "ALIVE"))},
            "unfinished_tasks": self._unfinished_tasks,
            "cancel_tasks": self._cancel_tasks,
            "kill_actor": self._kill_actor,
            "remove_group": self._remove_group,
            "end_train_run": self._end_train_run,
        }

    @functools.cached_property
    def _gcs(self) -> Any:
        return ray._raylet.GcsClient(address=self._address)

    @functools.cached_property
    def _bulletin_reader(self) -> bulletins.BulletinReader:
        return bulletins.BulletinReader(self._gcs, Paced(self._read_ended_jobs, share=0.001))

    @functools.cached_property
    def _state(self) -> Any:
        options = ray._raylet.GcsClientOptions.create(
            self._address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=False
        )
        accessor = ray._raylet.GlobalStateAccessor(options)
        if not accessor.connect():
            raise RayNotebookError(f"Ray does not answer at {self._address}. Check it with %ray_status.")
        return accessor

    def _observe(self) -> dict[str, Any]:
        # The calls without a deadline wait for as long as Ray is away. Callers must not pile up behind one.
        if not self._lock.acquire(timeout=_TIMEOUT_S):
            raise RayNotebookError("Ray does not answer.")
        try:
            began = time.thread_time()
            return {**self._observation().to_dict(), "cost_s": time.thread_time() - began}
        finally:
            self._lock.release()

    def _observation(self) -> Observation:
        infos = self._gcs.get_all_node_info(timeout=_TIMEOUT_S).values()
        usage = gcs_pb2.ResourceUsageBatchData.FromString(self._state.get_all_resource_usage() or b"")
        live = self.live_actors()
        alive = [row for row in live if row.ray_state == "ALIVE"]
        posted = self._read_bulletins(live)
        shown = [row for row in live if not self._is_trains(row.actor.class_name, row.actor.job_id)]
        dead_count, failed = self._dead_actors()
        counts: Counter[str] = Counter(row.actor.state for row in shown)
        counts["dead"] = dead_count
        shown.sort(key=lambda row: (row.actor.state == "alive", row.actor.class_name, row.actor.pid or 0))
        shown = some_of_each(shown, _kind_of, _MAX_ACTORS)
        now = time.time()
        return Observation(
            nodes=tables.parse_nodes(infos, usage),
            requests=tuple(
                tables.parse_requests(usage, (row for row in live if row.ray_state in _UNPLACED))[:_MAX_ROWS]
            ),
            holders=_holders(alive),
            gpu_shares=_gpu_shares(alive),
            groups=self._groups(),
            actors=tuple(
                replace(row.actor, label=label_of(row.actor.class_name, trial_of(row))) for row in shown + failed
            ),
            actor_counts=dict(+counts),
            actor_pids=tuple(row.actor.pid for row in alive if row.actor.pid),
            deaths=tuple(WorkerDeath(pid, now - at, by_monitor) for at, pid, by_monitor in self._deaths()),
            bulletins=posted,
        )

    def _read_bulletins(self, live: list[tables.ActorRow]) -> dict[str, tuple[dict[str, Any], ...]]:
        posted = self._bulletin_reader.read()
        # A Train run can outlive its driver, so it is abandoned only when its controller is gone.
        controllers = {row.actor.id for row in live if row.actor.class_name == internals.CONTROLLER}
        runs = tuple({**run, "abandoned": run["id"] not in controllers} for run in posted["train"])
        self._training_jobs |= {run["job_id"] for run in runs}
        return {**posted, "train": runs}

    def _is_trains(self, name: str, job_id: str | None) -> bool:
        """Return whether an actor's class or a task's function is a part of a Train run that the views show."""
        return job_id in self._training_jobs and internals.is_internal(name)

    def live_actors(self) -> list[tables.ActorRow]:
        """Return the actors that are not dead."""
        states = ("DEPENDENCIES_UNREADY", *_UNPLACED, "ALIVE")
        rows = self._parse_live(data for state in states for data in self._state.get_actor_table(None, state))
        # An actor that moved on between two of the calls is in both answers.
        return list({row.actor.id: row for row in rows}.values())

    def _read_dead_actors(self) -> tuple[int, list[tables.ActorRow]]:
        rows = self._parse_dead(self._state.get_actor_table(None, "DEAD"))
        rows = [row for row in rows if not self._is_trains(row.actor.class_name, row.actor.job_id)]
        since_ms = (time.time() - _RECENT_S) * 1000
        failed = [row for row in rows if row.actor.death_cause and row.ended_ms > since_ms]
        return len(rows), sorted(failed, key=lambda row: -row.ended_ms)[:_MAX_FAILED_ACTORS]

    def _read_deaths(self) -> list[tuple[float, int, bool]]:
        since = time.time() - _RECENT_S
        deaths = self._parse_workers(self._state.get_worker_table())
        return sorted(death for death in deaths if death and death[0] > since)[-_MAX_ROWS:]

    def _read_groups(self) -> tuple[GroupState, ...]:
        states = filter(None, self._parse_groups(self._state.get_placement_group_table()))
        return tuple(sorted(states, key=lambda state: (state.group.state, state.group.id)))

    def _jobs(self) -> list[Any]:
        return jobs_of(self._gcs, _TIMEOUT_S)

    def _read_ended_jobs(self) -> set[str]:
        return {job.job_id.hex() for job in self._jobs() if job.is_dead} | self._crashed_jobs

    def _note_crashed(self, job_ids: list[str]) -> dict[str, Any]:
        self._crashed_jobs = self._crashed_jobs.union(job_ids)
        return {}

    def _task_counts(self) -> dict[str, Any]:
        began = time.thread_time()
        ended_jobs = set(map(bytes.fromhex, self._read_ended_jobs()))
        counts = task_events.count_tasks(self._state.get_task_events(), ended_jobs, self._is_trains)
        heap.trim()
        return replace(counts, cost_s=time.thread_time() - began).to_dict()

    def _unfinished_tasks(self, job_id: str) -> dict[str, Any]:
        # Libraries such as Serve keep a call to their detached actors open at all times.
        spared = [row.actor.id for row in self.live_actors() if row.detached]
        tasks = task_events.unfinished_tasks(self._state.get_task_events(), job_id, set(spared))
        calls = {task: actor for task in tasks["task_ids"] if (actor := actor_of(task))}
        return {**tasks, "spared_actors": spared, "actor_calls": calls}

    def _cancel_tasks(self, job_id: str, task_ids: list[str]) -> dict[str, Any]:
        for job in self._jobs():
            if job.job_id.hex() == job_id and not job.is_dead:
                self._as_driver("cancel", owner=job.driver_address.SerializeToString().hex(), task_ids=task_ids)
        return {}

    def _kill_actor(self, actor_id: str) -> dict[str, Any]:
        for data in self._state.get_actor_table(None, None):
            row = gcs_pb2.ActorTableData.FromString(data)
            if row.actor_id.hex() == actor_id:
                was_dead = row.state == gcs_pb2.ActorTableData.DEAD
                if not was_dead:
                    self._as_driver("kill", owner=row.owner_address.SerializeToString().hex(), actor_id=actor_id)
                return {"was_dead": was_dead}
        raise RayNotebookError(f"This cluster has no actor {actor_id!r}. %ray_status lists its actors.")

    def _remove_group(self, group_id: str) -> dict[str, Any]:
        if not any(state.group.id == group_id for state in self._read_groups()):
            raise RayNotebookError(
                f"This cluster has no placement group {group_id!r}, or it is removed already. %ray_status lists them."
            )
        self._as_driver("remove", group_id=group_id)
        return {}

    def _end_train_run(self, run_id: str) -> dict[str, Any]:
        if not any(
            row.actor.id == run_id and row.actor.class_name == internals.CONTROLLER for row in self.live_actors()
        ):
            raise RayNotebookError(f"No Train run with the id {run_id!r} is running. %ray_status lists the runs.")
        end_requests.add(self._gcs, run_id)
        return {}

    def _as_driver(self, action: str, **arguments: Any) -> None:
        """Run `engine.cancel` in a new process. Only a driver can end work, and a crash of this one harms nothing."""
        request = json.dumps({"address": self._address, "action": action, **arguments})
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", "ray_notebook.engine.cancel"],
                input=request,
                capture_output=True,
                text=True,
                timeout=_DRIVER_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise RayNotebookError(f"Ray did not {action} in time. %ray_restart ends all work.") from None
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or ["no message"])[-1]
            raise RayNotebookError(f"Ray could not {action}: {cause}. %ray_restart ends all work.")


def _kind_of(row: tables.ActorRow) -> tuple[object, ...]:
    return row.actor.state, row.actor.class_name, row.actor.job_id, *sorted(row.actor.resources.items())


def _parse_worker(data: bytes) -> tuple[float, int, bool] | None:
    row = gcs_pb2.WorkerTableData.FromString(data)
    by_monitor = row.exit_type == common_pb2.NODE_OUT_OF_MEMORY
    if row.is_alive or row.worker_type != common_pb2.WORKER:
        return None
    if by_monitor or row.exit_type == common_pb2.SYSTEM_ERROR:
        return row.end_time_ms / 1000, row.pid, by_monitor
    return None


def trial_of(row: tables.ActorRow) -> str | None:
    """Return the id of the Tune trial that an actor runs, or None. Each trial is in a placement group."""
    return trial_in(row.node_address, row.actor.pid) if group_of(row.resources) else None


def _holders(alive: list[tables.ActorRow]) -> tuple[Holder, ...]:
    counts = Counter(
        (
            row.actor.class_name,
            row.actor.node_id or "",
            tuple(sorted(row.resources.items())),
            row.actor.job_id,
            trial_of(row) or "",
        )
        for row in alive
        if row.resources
    )
    return tuple(
        Holder(name, node_id, dict(resources), count, job_id, trial or None)
        for (name, node_id, resources, job_id, trial), count in sorted(counts.items())
    )


def _gpu_shares(alive: list[tables.ActorRow]) -> dict[str, dict[str, float]]:
    shares: dict[str, dict[str, float]] = {}
    for row in alive:
        for index, share in row.gpu_shares.items():
            node = shares.setdefault(row.actor.node_id or "", {})
            node[index] = node.get(index, 0) + share
    return shares

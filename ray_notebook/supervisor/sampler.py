"""Builds the cluster's snapshot every second or two, and serves the same one to every viewer."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray_notebook.errors import RayNotebookError
from ray_notebook.host.rpc import Reply
from ray_notebook.monitor import findings
from ray_notebook.monitor.assemble import with_earlier_runs, with_ray
from ray_notebook.monitor.facts import ClusterFacts
from ray_notebook.monitor.history import Recorder
from ray_notebook.monitor.observation import Observation
from ray_notebook.monitor.pacing import interval_for
from ray_notebook.monitor.row_order import to_end_first
from ray_notebook.monitor.snapshot import Snapshot, TaskGroup, Tasks
from ray_notebook.supervisor.actions import Actions
from ray_notebook.supervisor.machine import Machine
from ray_notebook.supervisor.task_counter import TaskCounter

_log = logging.getLogger(__name__)

_INTERVAL_S = 1.0
_IDLE_INTERVAL_S = 2.0
_SHARE_OF_A_CORE = 0.012
_VIEWER_TIMEOUT_S = 5
_FIRST_SAMPLE_S = 3
_OBSERVATION_KEEPS_S = 10
_SILENT_RAY = "Ray has not answered for a while, so its figures are missing. If that lasts, run %ray_restart."

# The fields that the supervisor knows at any moment, and that therefore never wait for the next sample.
_OWN_FIELDS = (
    *("id", "name", "state", "host", "python", "address", "supervisor_pid", "external", "dashboard_url"),
    *("started_at", "restarts", "error", "jobs", "pools", "workers", "kept"),
)


class _RayInstance:
    """The sampling state for one start of Ray, which is dropped when Ray restarts."""

    def __init__(self, facts: ClusterFacts, ask_head: Callable[..., dict[str, Any]]) -> None:
        self.key = _instance_key(facts)
        self.machine = Machine(facts)
        self.counter = TaskCounter(ask_head)
        self.candidate_filter = findings.CandidateFilter()
        self.observation = Observation()
        self.observed_at = time.monotonic()
        self.sample: Snapshot | None = None
        self.sampled_groups: tuple[TaskGroup, ...] = ()
        """The counts by name that the last sample was made from."""
        self.idle = False


def _instance_key(facts: ClusterFacts) -> object:
    return (facts.head_pid, facts.session_dir) if facts.base.state == "running" else None


class SnapshotSampler:
    """Samples the cluster on a thread, and answers requests for the latest snapshot and its history."""

    def __init__(self, facts: Callable[[], ClusterFacts], ask_head: Callable[..., dict[str, Any]]) -> None:
        self._facts = facts
        self._ask_head = ask_head
        self._instance: _RayInstance | None = None
        self._last_answered: Snapshot | None = None
        """The last sample for which Ray answered."""
        self._before_restart: Snapshot | None = None
        self._recorder = Recorder()
        self._replied: tuple[Snapshot | None, Snapshot | None] = (None, None)
        self._replies: dict[bool, dict[str, Any]] = {}
        self._viewed_at = -math.inf
        self._sampled = threading.Condition()
        self._wake = threading.Event()
        self._closed = False
        self._actions = Actions(ask_head, lambda: self._instance.machine if self._instance else None)
        self.ops: dict[str, Callable[..., dict[str, Any]]] = {
            "snapshot": self._snapshot,
            "pulse": self._pulse,
            **self._actions.ops,
        }

    def start(self) -> None:
        """Start the sampling thread."""
        threading.Thread(target=self._loop, name="sampler", daemon=True).start()

    def close(self) -> None:
        """Stop the sampling thread and the GPU readings."""
        self._closed = True
        self._wake.set()
        if self._instance:
            self._instance.machine.close()

    def sample_now(self) -> None:
        """Wait briefly for a new sample, so that a run that has just ended is not remembered as unfinished."""
        facts = self._facts()
        if (instance := self._instance) and self._sample_for(facts):
            instance.idle = False
            self._catch_up(facts, count_tasks=False)

    def _sample_for(self, facts: ClusterFacts) -> Snapshot | None:
        instance = self._instance
        return instance.sample if instance and instance.key == _instance_key(facts) else None

    def _snapshot(self, history: bool = False, viewer: bool = False) -> dict[str, Any]:
        facts = self._facts()
        arriving = viewer and time.monotonic() - self._viewed_at > _VIEWER_TIMEOUT_S
        if viewer:
            self._viewed_at = time.monotonic()
        if facts.base.state == "running" and (arriving or self._sample_for(facts) is None):
            self._catch_up(facts, count_tasks=arriving)
        with self._sampled:
            sample = self._sample_for(facts)
            if sample is not self._replied[0] or facts.base != self._replied[1]:
                self._replied = (sample, facts.base)
                self._replies = {False: Reply(_merged(facts.base, sample).to_dict())}
            if history and True not in self._replies:
                self._replies[True] = Reply(self._replies[False], history=vars(self._recorder.history()))
            return self._replies[bool(history)]

    def _pulse(self, job_id: str | None, history: bool = False, viewer: bool = False) -> dict[str, Any]:
        """Answer a kernel's periodic request with the snapshot, and any tasks that it has been asked to cancel."""
        snapshot, cancels = self._snapshot(history, viewer), self._actions.take_cancels(job_id)
        return {**snapshot, "cancel": cancels} if cancels else snapshot

    def _catch_up(self, facts: ClusterFacts, count_tasks: bool) -> None:
        """Wait briefly for a new sample, so that a viewer who asks only once does not get an empty or old one."""
        if count_tasks and self._instance:
            self._instance.idle = False
            self._instance.counter.refresh(wait_s=0.3)
        with self._sampled:
            before = self._sample_for(facts)
            self._wake.set()
            timeout_s = _FIRST_SAMPLE_S if before is None else 0.5
            self._sampled.wait_for(lambda: self._sample_for(facts) is not before, timeout_s)

    def _loop(self) -> None:
        last_error = ""
        while not self._closed:
            began, interval_s = time.monotonic(), _INTERVAL_S
            try:
                interval_s = self._tick()
            except Exception as error:  # Whatever went wrong, the next sample may be fine.
                if repr(error) != last_error:
                    _log.exception("A sample failed")
                last_error = repr(error)
            self._wake.wait(max(0.05, began + interval_s - time.monotonic()))
            self._wake.clear()

    def _tick(self) -> float:
        """Take a sample, and return the seconds to wait before the next."""
        began = time.thread_time()
        facts = self._facts()
        if self._instance and self._instance.key != _instance_key(facts):
            self._instance.machine.close()
            self._actions.forget_cancels()
            self._instance, self._before_restart = None, self._last_answered
        if facts.base.state != "running":
            return _INTERVAL_S
        instance = self._instance = self._instance or _RayInstance(facts, self._ask_head)
        viewed = time.monotonic() - self._viewed_at < _VIEWER_TIMEOUT_S
        if not _may_have_changed(instance):
            return _INTERVAL_S
        notices = self._observe(instance)
        observation = replace(instance.observation, requests=instance.counter.name(instance.observation.requests))
        snapshot = instance.machine.measure(replace(facts.base, sampled_at=time.time(), notices=notices))
        snapshot = with_ray(snapshot, observation, _tasks(instance, snapshot))
        candidates = findings.find_candidates(instance.machine.evidence(snapshot, observation))
        snapshot = replace(snapshot, findings=instance.candidate_filter.confirm(candidates, time.monotonic()))
        snapshot = to_end_first(snapshot, candidates)
        if self._before_restart:
            snapshot = with_earlier_runs(snapshot, self._before_restart)
        if observation.nodes:
            self._last_answered = snapshot
        with self._sampled:
            self._recorder.add(time.time(), snapshot)
            instance.sample = snapshot
            self._sampled.notify_all()

        unnamed = any(s.finding.kind in findings.BLOCKING and not s.finding.job_ids for s in candidates)
        if viewed or unnamed:
            instance.counter.refresh()
        instance.idle = not (
            candidates or snapshot.tasks.running or snapshot.waiting or "waiting" in snapshot.actor_counts
        )
        if instance.idle and not viewed:
            return _IDLE_INTERVAL_S
        cost_s = time.thread_time() - began + observation.cost_s
        return interval_for(cost_s, _SHARE_OF_A_CORE, _INTERVAL_S, _IDLE_INTERVAL_S)

    def _observe(self, instance: _RayInstance) -> tuple[str, ...]:
        try:
            instance.observation = Observation.from_dict(self._ask_head("observe", timeout_s=4))
            instance.observed_at = time.monotonic()
        except RayNotebookError as error:
            if time.monotonic() - instance.observed_at > _OBSERVATION_KEEPS_S:
                if instance.observation.nodes:
                    _log.warning("Ray does not answer: %s", error)
                instance.observation = Observation()
                return (_SILENT_RAY,)
        return ()


def _may_have_changed(instance: _RayInstance) -> bool:
    """Return whether to take a sample. An idle Ray gets one half as often, unless there is a sign of work."""
    if not instance.idle or time.monotonic() - instance.observed_at > (_INTERVAL_S + _IDLE_INTERVAL_S) / 2:
        return True
    if instance.counter.latest and instance.counter.latest[1].groups != instance.sampled_groups:
        return True
    before = instance.machine.workers
    instance.machine.read_titles()
    return instance.machine.workers != before


def _tasks(instance: _RayInstance, snapshot: Snapshot) -> Tasks:
    running = instance.machine.running_tasks(instance.observation.actor_pids)
    if instance.counter.latest is None:
        return Tasks(running)
    counted_at, counts = instance.counter.latest
    instance.sampled_groups = counts.groups
    age_s = round(time.monotonic() - counted_at, 1)
    # Process titles show only the tasks on this machine.
    remote = snapshot.external or sum(node.alive for node in instance.observation.nodes) > 1
    if remote and age_s < 60:
        running = max(running, counts.running)
    return Tasks(running, by_name=counts.groups, by_name_age_s=age_s)


def _merged(base: Snapshot, sample: Snapshot | None) -> Snapshot:
    if sample is None:
        return base
    memory = {notebook.pid: notebook.memory for notebook in sample.notebooks}
    return replace(
        sample,
        **{name: getattr(base, name) for name in _OWN_FIELDS},
        notices=base.notices + sample.notices,
        notebooks=tuple(
            replace(notebook, memory=memory.get(notebook.pid)) if notebook.state == "attached" else notebook
            for notebook in base.notebooks
        ),
    )

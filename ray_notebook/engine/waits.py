"""Has a Ray worker post a bulletin while all its threads for tasks are blocked in `ray.get` or `ray.wait`.

The finding `deadlock` joins these bulletins into cycles. This module imports Ray.
"""

import os
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from types import FrameType
from typing import Any

import ray

from ray_notebook.engine import bulletins
from ray_notebook.host.stack_agent import TICK_S, locals_of, of_other_threads, stack_from
from ray_notebook.monitor.waits import KIND, MAX_POST_INTERVAL_S, BlockedWorker, Wait

_MAX_REFS = 1000
_MAX_TARGETS = 20
# What `ray.wait` puts in place of a timeout of None.
_NO_TIMEOUT_S = 10**6
_LOOP_THREAD = "AsyncIO Thread: "


@dataclass(frozen=True)
class _Call:
    """A call of `ray.get` or `ray.wait` with no timeout. It returns when all but `spare` of the refs are ready."""

    refs: list[Any]
    spare: int
    function: str

    @property
    def identity(self) -> object:
        """A value that tells this call from the next one, and keeps no object alive."""
        return tuple(ref.binary() for ref in self.refs[:_MAX_TARGETS]), len(self.refs), self.spare


class WaitReporter:
    """Looks at this worker's threads now and then. Tasks pay nothing for it, except that their id is noted."""

    def __init__(self) -> None:
        self._module = sys.modules["ray._private.worker"]
        self._worker = self._module.global_worker
        self._task_id: Any = None
        self._blocked_in: object = None
        self._since = self._next_post = 0.0
        self._posted: str | None = None
        record_start = self._worker.record_task_log_start

        def note_task(task_id: Any, *args: Any, **kwargs: Any) -> Any:
            self._task_id = task_id  # Ray tells a task's id only to the thread that runs it.
            return record_start(task_id, *args, **kwargs)

        self._worker.record_task_log_start = note_task

    def tick(self) -> None:
        """Post the bulletin if the worker is blocked in the same calls as at the last tick, or else withdraw it."""
        calls, now = self._blocking_calls(), time.monotonic()
        blocked_in = [call.identity for call in calls]
        if blocked_in != self._blocked_in:
            self._blocked_in, self._since, self._next_post = blocked_in, now, now + TICK_S / 2
            if self._posted:
                bulletins.withdraw(KIND, self._posted)
                self._posted = None
        elif calls and now >= self._next_post:
            # Most long waits are healthy, so they are posted less and less often.
            self._next_post = now + min((now - self._since) / 4, MAX_POST_INTERVAL_S - TICK_S)
            self._post(calls, now - self._since)

    def _post(self, calls: list[_Call], waited_s: float) -> None:
        core, actor_id = self._worker.core_worker, self._worker.actor_id
        is_actor = not actor_id.is_nil()
        name = calls[0].function
        if is_actor and (instance := self._worker.actors.get(actor_id)) is not None:
            name = f"{type(instance).__name__}.{name}"
        waits = []
        for call in calls:
            refs = list(set(call.refs))
            unfinished = core.wait(refs, len(refs), 0, False)[1]
            targets = Counter(_target(ref) for ref in unfinished)
            actors_first = sorted(targets, key=len)[:_MAX_TARGETS]
            waits.append(Wait({target: targets[target] for target in actors_first}, call.spare))
        runs = (actor_id if is_actor else self._task_id).hex()
        self._posted = core.get_worker_id().hex()
        blocked = BlockedWorker(runs, is_actor, name, os.getpid(), round(waited_s, 1), tuple(waits))
        bulletins.post(KIND, self._posted, blocked.to_dict())

    def _blocking_calls(self) -> list[_Call]:
        """Return the call that each thread for tasks is blocked in, or nothing if any such thread could go on."""
        if self._task_id is None:
            return []
        tops = of_other_threads(sys._current_frames)
        calls = {ident: call for ident, top in tops.items() if (call := self._call_in(top))}
        if not calls:
            return []
        main = threading.main_thread().ident
        if main in calls:  # This thread runs plain tasks, plain actors, and every actor's constructor.
            return [calls[main]]
        loops = {thread.ident for thread in threading.enumerate() if thread.name.startswith(_LOOP_THREAD)}
        pool = {ident for ident, top in tops.items() if _callers(top)[-1].f_code.co_name == "actor_method_executor"}
        if not loops:
            # An idle thread of a pool has no frames. That includes the pools of concurrency groups.
            has_idle = of_other_threads(sys._current_exceptions).keys() - tops.keys()
            if has_idle or not pool or len(pool) < self._worker.core_worker.current_actor_max_concurrency():
                return []
        needed = loops or pool
        return [call for ident, call in sorted(calls.items()) if ident in needed] if needed <= calls.keys() else []

    def _call_in(self, top: FrameType) -> _Call | None:
        if top.f_globals is not vars(self._module) or top.f_code.co_name not in ("get_objects", "wait"):
            return None
        variables = locals_of(top)
        if variables["timeout"] not in (None, -1, _NO_TIMEOUT_S):
            return None
        if top.f_code.co_name == "get_objects":
            refs, spare = variables["object_refs"], 0
        else:
            refs = variables["ray_waitables"]
            spare = len(refs) - variables["num_returns"]
        modules = ((frame, str(frame.f_globals.get("__name__"))) for frame in _callers(top))
        function = next((frame for frame, name in modules if not name.startswith("ray._private.")), top).f_code.co_name
        # Leaving refs out can only hide a deadlock.
        return _Call([ref for ref in refs[:_MAX_REFS] if isinstance(ref, ray.ObjectRef)], spare, function)


def _callers(top: FrameType) -> list[FrameType]:
    return list(stack_from(top))


def _target(ref: Any) -> str:
    """Return the id of the actor that must make a ref's value, or for a plain task, the id of the task."""
    task_id = ref.task_id()
    actor_id = task_id.actor_id()
    is_plain = actor_id.binary().startswith(b"\xff" * (actor_id.size() - ray.JobID.size()))
    return str((task_id if is_plain else actor_id).hex())

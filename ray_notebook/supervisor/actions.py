"""The requests with which a viewer ends actors, placement groups and tasks, or replaces idle workers."""

import time
from collections.abc import Callable
from typing import Any

from ray_notebook.errors import RayNotebookError
from ray_notebook.supervisor.machine import Machine
from ray_notebook.supervisor.stale import retire

TIMEOUT_S = 50

_KERNEL_ANSWERS_S = 1.5


class Actions:
    """The handlers of the sidebar's and the card's buttons, served on the supervisor's control socket."""

    def __init__(self, ask_head: Callable[..., dict[str, Any]], machine: Callable[[], Machine | None]) -> None:
        self._ask_head = ask_head
        self._machine = machine
        self._cancels: dict[str | None, list[str]] = {}
        self.ops: dict[str, Callable[..., dict[str, Any]]] = {
            "kill_actor": self._kill_actor,
            "remove_group": lambda group_id: self._ask_head("remove_group", timeout_s=TIMEOUT_S, group_id=group_id),
            "end_train_run": lambda run_id: self._ask_head("end_train_run", timeout_s=TIMEOUT_S, run_id=run_id),
            "cancel_tasks": self._cancel_tasks,
            "refresh_workers": self._refresh_workers,
        }

    def take_cancels(self, job_id: str | None) -> list[str]:
        """Return and forget the ids of the tasks that the driver with this Ray job id has been asked to cancel."""
        return self._cancels.pop(job_id, [])

    def forget_cancels(self) -> None:
        """Drop the cancels that no driver has taken, because the next Ray gives the same ids to other tasks."""
        self._cancels.clear()

    def _kill_actor(self, actor_id: str) -> dict[str, Any]:
        return self._ask_head("kill_actor", timeout_s=TIMEOUT_S, actor_id=actor_id)

    def _cancel_tasks(self, job_id: str) -> dict[str, Any]:
        """Ask the driver to cancel its tasks, and fall back on the head process if the driver is too busy.

        The driver goes first because only it can cancel tasks whose refs were dropped.
        """
        task_ids = self._ask_head("unfinished_tasks", timeout_s=TIMEOUT_S, job_id=job_id)["task_ids"]
        if task_ids:
            self._cancels[job_id] = task_ids
            deadline = time.monotonic() + _KERNEL_ANSWERS_S
            while job_id in self._cancels and time.monotonic() < deadline:
                time.sleep(0.05)
            if job_id in self._cancels:
                self._ask_head("cancel_tasks", timeout_s=TIMEOUT_S, job_id=job_id, task_ids=task_ids)
        return {"count": len(task_ids), "task_ids": task_ids}

    def _refresh_workers(self) -> dict[str, Any]:
        machine = self._machine()
        if machine is None:
            raise RayNotebookError("Ray is not running, so it has no workers. See %ray_status.")
        machine.read_titles()
        retired = retire(machine.idle_workers())
        machine.read_titles()
        return {"retired": len(retired), "stale": len(machine.stale_workers())}

"""The supervisor's service that keeps the work of crashed drivers, and answers requests to claim or end it."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ray_notebook.cluster import control
from ray_notebook.cluster.kept_work import HOLD_SOCKET, Driver
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.engine.job_state import job_of
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.exits import wait_for_exit
from ray_notebook.host.processes import ProcessId
from ray_notebook.host.rpc import Ops
from ray_notebook.host.suppressed import logged
from ray_notebook.monitor.kept_work import KeptWork
from ray_notebook.monitor.snapshot import Snapshot
from ray_notebook.supervisor.kept import endings
from ray_notebook.supervisor.kept.agent import AgentProcess
from ray_notebook.supervisor.kept.jobs import HeldJob, HeldJobs
from ray_notebook.supervisor.kept.sockets import HeldSocket, SocketReceiver
from ray_notebook.supervisor.temp_folder import is_deleted

_TICK_S = 0.25
# While all drivers live, a tick only notes that they do. The end of one starts a tick at once.
_CALM_TICK_S = 2.0
_WHILE_TASKS_RUN_S = 0.5
_WHILE_WORK_RUNS_S = 2.0
_LONGEST_INTERVAL_S = 60.0
# The agent is ended between readings that are further apart than this.
_AGENT_STAYS_S = 10.0

_log = logging.getLogger(__name__)


@dataclass
class _LiveProcess:
    """A process that has sent its socket or made a claim, until its end has been dealt with."""

    driver: Driver | None = None
    socket: HeldSocket | None = None
    claims: set[str] = field(default_factory=set)
    given_up: set[str] = field(default_factory=set)
    """What need no longer be kept for the sake of an earlier kernel's saved variables."""
    connected_at: float = field(default_factory=time.monotonic)
    alive_at: float = field(default_factory=time.monotonic)
    died_at: float | None = None


class KeptWorkService:
    """Holds each driver's socket to the raylet, and after a crash looks after that driver's work on its own thread.

    `_acting` guards the held jobs, and is held during calls to Ray. `_lock` guards the live processes, is taken
    second, and is held only briefly, so that a kernel that connects or claims never waits for Ray.
    """

    def __init__(self, record: Callable[[], ClusterRecord]) -> None:
        self.ops: Ops = {
            "claim_kept": self._claim,
            "release_kept": self._release,
            "give_up_kept": self._give_up,
            "free_kept_name": self._free_name,
            "end_kept": self._end,
            "list_kept": self._list,
        }
        self._record = record
        self._agent = AgentProcess(record)
        self._held = HeldJobs(self._agent)
        self._acting, self._lock = threading.Lock(), threading.Lock()
        self._live: dict[ProcessId, _LiveProcess] = {}
        self._awaited: set[ProcessId] = set()
        self._shown: dict[str, HeldJob] = {}
        self._receiver: SocketReceiver | None = None
        self._changed_at = self._step_at = 0.0
        self._last_error = ""
        self._wake = threading.Event()
        threading.Thread(target=self._keep_stepping, name="kept-work", daemon=True).start()

    def describe(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` with the unclaimed work filled in."""
        return replace(snapshot, kept=tuple(job.work for job in self._shown.values() if job.work.summary()))

    def users(self, other_than: ProcessId | None = None) -> list[str]:
        """Return a label for each crashed driver with running work, except those of the notebook of `other_than`."""
        asker = self._live.get(other_than) if other_than else None
        own = self._left_to(asker) if asker else []
        return [
            f"the running work of {job.work.name}, which crashed"
            for job_id, job in self._shown.items()
            if job_id not in own and (job.work.running_tasks or job.work.train_runs)
        ]

    def ray_started(self) -> None:
        """Do nothing. Drivers connect as soon as the record says that Ray runs, so `listen` comes before that."""

    def listen(self) -> None:
        """Accept drivers' sockets. Someone else's cluster is left to its own rules."""
        path = self._record().in_temp(HOLD_SOCKET)
        if not self._record().external and (self._receiver is None or is_deleted(path)):
            self._receiver = SocketReceiver(path, self._receive)

    def ray_ending(self, reason: str) -> None:
        """Forget all sockets and claims, which end with Ray."""
        self._agent.interrupt()
        with self._acting, self._lock:
            for process in self._live.values():
                if process.socket:
                    process.socket.close()
            self._live.clear()
            for job_id in list(self._held.jobs):
                self._held.release(job_id, "Ray is ending")
            self._shown = {}
            self._agent.close()

    def close(self) -> None:
        """End the agent, because the cluster is ending."""
        self.ray_ending("it was stopped")

    def _follow(self, process: ProcessId) -> _LiveProcess:
        """Return what is known of a process, and have its end noticed. The caller holds `_lock`."""

        def await_exit() -> None:
            wait_for_exit(process, None)
            self._awaited.discard(process)
            self._wake.set()

        if process not in self._awaited:
            self._awaited.add(process)
            threading.Thread(target=await_exit, name="driver-exit", daemon=True).start()
        return self._live.setdefault(process, _LiveProcess())

    def _receive(self, process: ProcessId, driver: Driver, socket: HeldSocket) -> None:
        with self._lock:
            live = self._follow(process)
            if live.socket:
                live.socket.close()
            live.driver, live.socket = driver, socket
        self._wake.set()

    def _claim(self, process: dict[str, Any], ids: list[str]) -> dict[str, Any]:
        with self._lock:
            self._follow(ProcessId.from_dict(process)).claims.update(ids)
        return self._give_up(process, ids)

    def _give_up(self, process: dict[str, Any], ids: list[str]) -> dict[str, Any]:
        with self._lock:
            if live := self._live.get(ProcessId.from_dict(process)):
                live.given_up.update(ids)
        self._note_change()
        return {}

    def _release(self, process: dict[str, Any], ids: list[str]) -> dict[str, Any]:
        with self._lock:
            if live := self._live.get(ProcessId.from_dict(process)):
                live.claims.difference_update(ids)
        self._note_change()
        return {}

    def _list(self, process: dict[str, Any], owner: str) -> dict[str, Any]:
        with self._acting:
            self._catch_up()
            return _reply([self._held.jobs[held].work for held in self._left_to(self._asker(process, owner))])

    def _free_name(self, process: dict[str, Any], owner: str, name: str, namespace: str) -> dict[str, Any]:
        with self._acting:
            self._catch_up()
            ended = self._held.end_named(self._left_to(self._asker(process, owner)), name, namespace)
        self._note_change()
        return _reply(ended)

    def _end(self, process: dict[str, Any], owner: str | None, job_id: str | None, only_tasks: bool) -> dict[str, Any]:
        with self._acting:
            self._catch_up()
            chosen = [held for held in self._held.jobs if job_id in (None, held)]
            ids = []
            if owner:
                asker = self._asker(process, owner)
                chosen = self._left_to(asker)
                # A restored variable may also hold another notebook's actor.
                ids = [found for found in asker.claims if job_of(found) in chosen and not only_tasks]
            ended = [self._held.jobs[held].work for held in chosen] + self._held.end_now(ids)
            for held in chosen:
                if only_tasks:
                    self._held.jobs[held].cancelling = True
                else:
                    self._held.end_unclaimed(held)
            self._step()
        self._note_change()
        return _reply(ended)

    def _catch_up(self) -> None:
        """Deal with every driver that has died by now, which may take a moment, and read the cluster."""
        while not self._notice_deaths():
            time.sleep(0.02)
        self._step()

    def _asker(self, process: dict[str, Any], owner: str) -> _LiveProcess:
        """Return a copy of what is known of the process that sent a request. It need not be connected to Ray."""
        with self._lock:
            live = self._live.get(ProcessId.from_dict(process), _LiveProcess())
            return replace(live, driver=live.driver or Driver("", owner, ""), claims=set(live.claims))

    def _left_to(self, live: _LiveProcess) -> list[str]:
        return self._held.left_to(live.driver, live.connected_at) if live.driver else []

    def _note_change(self) -> None:
        self._changed_at = self._step_at = time.monotonic()
        self._wake.set()

    def _keep_stepping(self) -> None:
        while True:
            is_busy = self._held.jobs or any(live.died_at for live in list(self._live.values()))
            self._wake.wait(_TICK_S if is_busy else _CALM_TICK_S if self._live else None)
            self._wake.clear()
            try:
                with self._acting:
                    self._notice_deaths()
                    if time.monotonic() >= self._step_at:
                        self._step()
            except Exception as error:  # Whatever went wrong, the next step may be fine.
                if repr(error) != self._last_error:
                    _log.exception("Could not look after the work of crashed kernels")
                self._last_error = repr(error)

    def _notice_deaths(self) -> bool:
        """Keep or end the job of each driver that has died. Return False if it is not yet known how one did."""
        with self._lock:
            now = time.monotonic()
            dead = {process: live for process, live in self._live.items() if not process.alive()}
            for process in self._live.keys() - dead.keys():
                self._live[process].alive_at = now
        for process, live in dead.items():
            live.died_at = live.died_at or time.monotonic()
            crashed = live.driver is not None and endings.crashed(live.driver, time.monotonic() - live.died_at)
            if crashed is None:
                continue
            self._take_given_up()
            with self._lock:
                del self._live[process]
            if live.driver and crashed:
                connected = live.socket is not None and live.socket.is_connected()
                self._held.add(live.driver, live.socket if connected else None, live.claims, live.alive_at)
                self._publish()
            else:
                for job_id in self._left_to(live):
                    self._held.end_unclaimed(job_id, also=live.claims)
            if live.socket and not (crashed and live.socket.is_connected()):
                live.socket.end_job()
            self._note_change()
        return dead.keys().isdisjoint(self._live)

    def _take_given_up(self) -> set[str]:
        """Stop the clock of what each kernel has taken over from its own notebook. Return all that is claimed now."""
        with self._lock:
            for live in self._live.values():
                own = self._left_to(live)
                # Claims count each time, because one may arrive before the crashed kernel's checkpoint is read.
                self._held.drain({found for found in live.claims | live.given_up if job_of(found) in own})
                live.given_up = set()
            return {found for live in self._live.values() for found in live.claims}

    def _step(self) -> None:
        began = time.monotonic()
        try:
            self._held.step(self._take_given_up())
        except RayNotebookError as error:
            if str(error) != self._last_error:
                _log.warning("%s", error)
            self._last_error = str(error)
        finally:
            self._publish()
            now = time.monotonic()
            interval_s = self._interval_s(now)
            self._step_at = began if self._changed_at > began else now + max(interval_s, min(now - began, 2))
            if not self._held.jobs or interval_s > _AGENT_STAYS_S:
                self._agent.close()

    def _publish(self) -> None:
        if self._held.jobs.keys() - self._shown.keys():
            # Ray takes these jobs to be alive, so their waiting tasks and experiments would be shown for ever.
            with logged(_log, "telling the head process of a crash", RayNotebookError):
                control.call_head(self._record(), "note_crashed", job_ids=list(self._held.jobs))
        self._shown = {job_id: replace(job) for job_id, job in self._held.jobs.items()}

    def _interval_s(self, now: float) -> float:
        """Return the time until the next reading, which grows for as long as nothing runs or changes."""
        kept = [job.work for job in self._held.jobs.values()]
        if any(work.running_tasks for work in kept):
            limit_s = _WHILE_TASKS_RUN_S
        elif any(work.summary() and work.ends_at is None for work in kept):
            limit_s = _WHILE_WORK_RUNS_S
        else:
            limit_s = _AGENT_STAYS_S / 2 if self._held.is_busy else _LONGEST_INTERVAL_S
        self._changed_at = max(self._changed_at, now - 4 * limit_s)
        return (now - self._changed_at) / 4


def _reply(kept: list[KeptWork]) -> dict[str, Any]:
    return {"kept": [work.to_dict() for work in kept if work.summary()]}

"""The supervisor's service for worker nodes. It starts no thread and opens no port until workers are possible."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray_notebook.batch import join_file, node_rpc
from ray_notebook.batch.options import WorkerOptions
from ray_notebook.batch.pools import submitted_jobs, worker_exit
from ray_notebook.batch.pools.dispatcher import Dispatcher
from ray_notebook.batch.pools.membership import JOIN, Membership, Pool
from ray_notebook.batch.pools.node_api import NodeApi
from ray_notebook.batch.pools.pool_state import PoolState, shared_dir
from ray_notebook.batch.pools.reconcile import Reconciler
from ray_notebook.batch.pools.worker_exit import WorkerExit
from ray_notebook.batch.schedulers import registry
from ray_notebook.cluster import control
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.network import split_address
from ray_notebook.host.rpc import Ops
from ray_notebook.host.same_release import RELEASE
from ray_notebook.host.suppressed import logged
from ray_notebook.monitor.snapshot import Snapshot

_TICK_S = 1.0
_WORKERS_PER_TICK_S = 200
_ORPHANED = "Its supervisor died, so the workers that had no work were cancelled. Scale it to get them back."
_LOOPBACK = "The cluster no longer listens on a network. Run %ray_restart --listen INTERFACE."

_log = logging.getLogger(__name__)


class WorkerService:
    """The service that owns a cluster's pools, answers `%ray_workers`, and runs the threads of `batch.pools`.

    Locks are taken in this order: `_setting_up`, a dispatcher's scheduler lock, the locks of `PoolState`.
    """

    def __init__(self, record: Callable[[], ClusterRecord]) -> None:
        self._record = record
        self._state = PoolState(record)
        self._reconciler = Reconciler(self._state, self._ask_head)
        self._dispatchers: dict[str, Dispatcher] = {}
        self._server: node_rpc.NodeServer | None = None
        self._setting_up = threading.RLock()
        self._loaded = self._ticking = False
        self._closed = threading.Event()
        self.ops: Ops = {
            "workers": self._list,
            "workers_places": self._places,
            "node_address": self._node_address,
            "workers_add": self._add,
            "workers_scale": self._scale,
            "workers_remove": self._remove,
            "workers_open": self._open_node_api,
        }

    def describe(self, snapshot: Snapshot) -> Snapshot:
        """Return the snapshot with the pools and workers added."""
        pools, workers = self._state.view()
        return replace(snapshot, pools=pools, workers=workers) if pools else snapshot

    def users(self) -> list[str]:
        """Return no users, because workers alone do not keep a cluster from stopping."""
        return []

    def ray_started(self) -> None:
        """Let workers join the new Ray. The first call also takes over from a supervisor that died."""
        try:
            self._resume()
        except RayNotebookError as error:  # the cluster is still of use without workers
            _log.warning("Workers are not available: %s", error)

    def ray_ending(self, reason: str) -> None:
        """End the workers that are running. Queued jobs keep their place, and join the next Ray."""
        if not self._state.accepts_workers:
            return
        with self._state.changing() as members:
            self._state.accepts_workers = False
            for worker in members.live():
                if worker.state != "queued":
                    members.end(worker, WorkerExit("restart", f"The cluster's Ray ended: {reason}."), time.time())
        self._wake()

    def close(self) -> None:
        """Stop the threads and cancel all of the workers' batch jobs."""
        self._closed.set()
        self.ray_ending("it was stopped")
        with self._setting_up:
            for dispatcher in self._dispatchers.values():
                dispatcher.close()
            self._state.close()
        if warning := submitted_jobs.cancel_leftovers(self._record()):
            _log.warning("%s", warning)

    def _resume(self) -> None:
        with self._setting_up:
            record = self._record()
            if self._state.accepts_workers or self._closed.is_set():
                return
            found = None if self._loaded else submitted_jobs.load(record)
            if found:
                self._take_over(found)
            self._loaded = True
            if record.external:
                return
            with self._state.changing(persist=bool(self._state.submitted.sites)) as members:
                self._state.submitted.session = str(record.session_dir)
                self._state.submitted.release = RELEASE
                for pool in members.pools.values():
                    if pool.backend != JOIN and not pool.is_local and not _listens(record):
                        self._resize(members, pool, 0)
                        pool.notice = _LOOPBACK
            if self._server is not None:
                self._server.close()
                self._server = None
            if record.options.get("listen") or members.pools:
                self._open_node_api()
            for shared in self._state.submitted.shared_dirs:
                join_file.write(record, Path(shared))
            self._state.accepts_workers = True
        self._wake()

    def _take_over(self, found: submitted_jobs.SubmittedJobs) -> None:
        """Cancel a dead supervisor's jobs. Only those that hold work on a Ray that lives on are spared.

        A supervisor of another release was ended by `%ray_restart`, to upgrade it. Its pools stay as they are.
        """
        members, now = found.roster, time.time()
        if found.session != str(self._record().session_dir):
            for shared in found.shared_dirs:
                join_file.remove(Path(shared))
            found = replace(found, shared_dirs=(), roster=Membership(numbers=members.numbers))
        elif found.release == RELEASE:
            nodes = self._reconciler.read_load().nodes
            for worker in members.live():
                node = nodes.get(str(worker.node_id))
                if members.pools[worker.pool].backend != JOIN and (node is None or node.idle_s):
                    members.end(worker, WorkerExit("removed", "Its supervisor died."), now)
            for pool in members.pools.values():
                if pool.backend != JOIN:
                    members.set_size(pool, len(members.counted(pool)))
                    pool.notice = _ORPHANED
        with self._state.changing():
            self._state.submitted = found
        for backend, site in found.sites.items():
            self._dispatcher(backend, registry.environment_at(site))

    def _open_node_api(self) -> dict[str, Any]:
        with self._setting_up:
            record = self._record()
            if record.address is None or self._closed.is_set():
                raise RayNotebookError(f"The cluster {record.name!r} is not ready. Try again when it is running.")
            if self._server is None:
                host, ops = split_address(record.address)[0], NodeApi(self._state, self._wake).ops
                server = node_rpc.NodeServer(host, record.read_token(), ops)
                self._ask_head("announce_gate", address=server.address)
                self._server = server
            if not self._ticking:
                self._ticking = True
                threading.Thread(target=self._tick, name="workers", daemon=True).start()
        return {}

    def _dispatcher(self, backend: str, env: dict[str, str]) -> Dispatcher:
        scheduler = self._state.submitted.scheduler(self._record(), backend, env)
        if backend not in self._dispatchers:
            self._dispatchers[backend] = Dispatcher(self._state, backend, scheduler, env)
            self._dispatchers[backend].start()
        dispatcher = self._dispatchers[backend]
        dispatcher.scheduler, dispatcher.env = scheduler, env
        return dispatcher

    def _tick(self) -> None:
        pause_s = _TICK_S
        while not self._closed.wait(pause_s):
            try:
                with self._state.reading() as members:
                    live = len(members.live())
                    watched = live or any(pool.maximum for pool in members.pools.values())
                pause_s = max(_TICK_S, live / _WORKERS_PER_TICK_S)
                # This fails while Ray is down. The supervisor handles that elsewhere.
                with logged(_log, "comparing the workers with Ray's nodes", RayNotebookError):
                    if watched and self._state.accepts_workers:
                        self._reconciler.tick(time.time())
                self._state.save()
            except Exception:  # the next tick may be fine
                _log.exception("Checking the workers failed")

    def _add(
        self,
        backend: str,
        options: dict[str, Any],
        pool: str | None,
        count: int,
        minimum: int | None,
        maximum: int | None,
        folder: str | None,
        env: dict[str, str],
    ) -> dict[str, Any]:
        asked = WorkerOptions.from_dict(options)
        env = registry.find(backend).environment_for(env, asked)
        with self._setting_up:
            if self._record().state == "running":
                self._resume()
            if not self._state.accepts_workers:
                raise RayNotebookError("The cluster is not ready for workers. Check it with %ray_status.")
            self._open_node_api()
            with self._state.reading() as members:
                self._state.submitted.check_site(backend, env)
                chosen = members.pool_for(backend, asked, pool)
                before = replace(chosen) if members.pools.get(chosen.name) is chosen else None
                if maximum is None and chosen.maximum is not None:
                    raise RayNotebookError(
                        f"The pool {chosen.name!r} adapts. Change it with adapt, or fix it with scale."
                    )
            self._prepare(backend, shared_dir(self._record(), chosen), env)
            dispatcher = self._dispatcher(backend, env)
            # The first job is submitted now, so that a refusal reaches the user and leaves no pool behind.
            with dispatcher.paused():
                with self._state.changing() as members:
                    chosen.folder, base = folder, len(members.counted(chosen)) if chosen.halted else chosen.target
                    self._resize(members, chosen, base + count, minimum, maximum)
                try:
                    dispatcher.submit(chosen, time.time())
                except RayNotebookError:
                    with self._state.changing() as members:
                        chosen.target = before.target if before else 0
                        if before is None:
                            del members.pools[chosen.name]
                    raise
        return self._answer(chosen)

    def _prepare(self, backend: str, shared: Path, env: dict[str, str]) -> None:
        with self._state.changing():
            submitted = self._state.submitted
            submitted.sites[backend] = registry.site_of(env)
            known, submitted.shared_dirs = submitted.shared_dirs, tuple({*submitted.shared_dirs, str(shared)})
        try:
            self._state.save(needed=True)
            join_file.write(self._record(), shared)
        except RayNotebookError:
            submitted.shared_dirs = known
            raise

    def _scale(
        self,
        pool: str | None,
        count: int | None = None,
        minimum: int | None = None,
        maximum: int | None = None,
        idle_s: float | None = None,
    ) -> dict[str, Any]:
        with self._state.changing() as members:
            chosen = members.pool_named(pool)
            if not chosen.is_local and not _listens(self._record()):
                raise RayNotebookError(_LOOPBACK)
            self._resize(members, chosen, len(members.counted(chosen)) if count is None else count, minimum, maximum)
            if idle_s is not None:
                chosen.options = replace(chosen.options, idle_timeout=idle_s)
        return self._answer(chosen)

    def _resize(
        self, members: Membership, pool: Pool, target: int, least: int | None = None, most: int | None = None
    ) -> None:
        members.set_size(pool, target if most is None else max(least or 0, min(most, target)), least, most)
        members.shrink(pool, self._reconciler.idle, time.time())

    def _remove(self, names: list[str]) -> dict[str, Any]:
        now = time.time()
        with self._state.changing() as members:
            removed = members.remove(names, now)
        warnings = []
        for dispatcher in list(self._dispatchers.values()):
            try:
                dispatcher.cancel_unwanted(now)
            except RayNotebookError as error:
                warnings.append(f"{error} Their jobs are cancelled as soon as it does.")
        for worker, address in removed.items():
            if address and worker.startswith("joined-"):
                with logged(_log, "telling a joined machine to leave", RayNotebookError):
                    self._ask_node(address, "leave", ending=worker_exit.REMOVED.to_dict())
        return {"removed": list(removed), "warnings": warnings}

    def _list(self) -> dict[str, Any]:
        pools, workers = self._state.describe()
        return {"pools": [pool.to_dict() for pool in pools], "workers": [worker.to_dict() for worker in workers]}

    def _places(self) -> dict[str, Any]:
        with self._state.reading() as members:
            return {worker.id: {"log": worker.log, "address": worker.address} for worker in members.workers.values()}

    def _node_address(self, node_id: str) -> dict[str, Any]:
        with self._state.reading() as members:
            return {"address": next((w.address for w in members.workers.values() if w.node_id == node_id), None)}

    def _answer(self, pool: Pool) -> dict[str, Any]:
        self._state.save()
        self._wake()
        return next(info.to_dict() for info in self._state.view()[0] if info.name == pool.name)

    def _wake(self) -> None:
        for dispatcher in list(self._dispatchers.values()):
            dispatcher.wake()

    def _ask_head(self, op: str, **params: Any) -> dict[str, Any]:
        return control.call_head(self._record(), op, 10, **params)

    def _ask_node(self, address: str, op: str, **params: Any) -> dict[str, Any]:
        assert self._server is not None
        return node_rpc.request(address, self._server.token, op, params, 2)


def _listens(record: ClusterRecord) -> bool:
    return bool(record.options.get("listen"))

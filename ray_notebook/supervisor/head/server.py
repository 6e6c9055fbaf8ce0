"""The main part of the head process: it starts Ray, proves that it runs a task, and answers requests about it."""

import functools
import logging
import os
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ray_notebook.cluster import control, process_usage, records, teardown, trial_logs
from ray_notebook.cluster.stack_collector import StackCollector
from ray_notebook.engine import compat, forks
from ray_notebook.engine.raylet import Child
from ray_notebook.engine.tune import trial_output
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import rpc
from ray_notebook.host.network import why_unreachable
from ray_notebook.host.processes import ProcessId, describe_exit
from ray_notebook.supervisor.head import connecting
from ray_notebook.supervisor.head.contexts import DriverContexts
from ray_notebook.supervisor.head.disconnect_channel import DisconnectChannel
from ray_notebook.supervisor.head.health import RayHealth, vital_processes

if TYPE_CHECKING:
    from ray_notebook.inspector.head import Inspector

_ORPHAN_GRACE_S = 15
TEMPLATE_SOCKET = "template"

_log = logging.getLogger(__name__)


class Head:
    """One start of Ray, or one watch on someone else's cluster, with the socket that answers for it."""

    def __init__(
        self, spec: dict[str, Any], record: records.ClusterRecord, waiting_fork: forks.WaitingFork | None
    ) -> None:
        self._spec, self._waiting_fork = spec, waiting_fork
        self._record = record
        self._progress: dict[str, Any] = {"phase": "Importing Ray"}
        self._node_id: str | None = None
        self._own_job_id: str | None = None
        self._channel = DisconnectChannel(record.in_temp(control.LIFELINE_SOCKET))
        self._health = RayHealth(record.temp_dir, lambda: self._channel.release(0))
        ops: rpc.Ops = {
            "progress": lambda: self._progress,
            "fault": self._health.wait_for_fault,
            "release": self._release,
            **process_usage.OPS,
            **StackCollector(record.in_temp(control.HEAD_SOCKET).parent).ops,
        }
        self._server = rpc.Server(record.in_temp(control.HEAD_SOCKET), ops)

    def run(self) -> NoReturn:
        """Start Ray and serve requests. The supervisor ends this process; without one, it ends itself."""
        try:
            ready = self._watch_external() if self._record.external else self._start_ray()
            notices = [ready.get("notice"), *compat.cluster_notices(external=self._record.external)]
        except Exception as error:
            traceback.print_exc()
            ours = isinstance(error, RayNotebookError)
            self._fail_start(str(error) if ours else f"Ray did not start: {type(error).__name__}: {error}")
        else:
            self._health.start(lambda: self._gcs.is_alive(self._node_id))
            # Supervisors of every release copy these fields into the record, so they take one notice and no new field.
            notice = " ".join(filter(None, (*notices, self._health.notice)))
            self._progress = {"ready": {**ready, "notice": notice or None}}
            self._leave_as_driver()
        self._end_when_abandoned()

    def _start_ray(self) -> dict[str, Any]:
        versions = connecting.import_ray()

        from ray_notebook.engine import node as engine
        from ray_notebook.engine.gcs import Gcs

        self._progress = {"phase": "Starting Ray"}
        spec = engine.NodeSpec(**self._spec["node"])
        node = engine.start(spec, self._watch_during_start, self._waiting_fork)
        self._node_id = node.node_id
        self._stays_driver = node.notice is not None
        self._gcs = Gcs(node.address)
        contexts = None
        if node.notice is None:
            folder = Path(spec.temp_dir) / "imports"
            # The first release's key is "template". Its forks hold old modules of ours, so launchers ignore it.
            launch = {"setup_script": engine.setup_script(), "forks": str(self._record.in_temp(TEMPLATE_SOCKET))}
            contexts = DriverContexts(folder, self._spec["owned"], launch, self._local_driver_pid, self._live_job_ids)
            self._server.ops |= contexts.ops
        self._progress = {"phase": "Running a first task"}
        result = self._submit_first_task(node.address)
        # The task's worker takes longer to start than all of these steps.
        self._serve(node.address)
        trial_output.collect(node.address, trial_logs.Writer(self._record))
        if not spec.dashboard:
            from ray_notebook.supervisor.head.state_api import StateApi

            token = Path(str(self._record.token_file)).read_text()
            self._gcs.announce_state_api(StateApi(spec.node_ip, token, node.address).address)
        _wait_for_first_task(result, contexts)
        self._progress = {"phase": "Waiting for Ray's runtime environment agent"}
        while node.agent_address and why_unreachable(node.agent_address, 1):
            time.sleep(0.03)
        self._health.vital = vital_processes()
        self._health.sockets = [self._record.in_temp(control.LIFELINE_SOCKET), *_ray_sockets(node.session_dir)]
        raylet = self._health.vital.get("raylet")
        return {
            **versions,
            "address": node.address,
            "session_dir": node.session_dir,
            "dashboard_url": node.dashboard_url,
            "raylet": raylet and raylet.to_dict(),
            "notice": node.notice,
        }

    def _watch_external(self) -> dict[str, Any]:
        address = self._record.options["address"]
        if reason := why_unreachable(address, 3):
            raise RayNotebookError(f"Nothing answers at {address}: {reason}. Check that the cluster is up.")
        versions = connecting.import_ray()
        self._progress = {"phase": f"Connecting to {address}"}
        self._stays_driver = False
        # Connect here first, so that whatever would hang or crash a kernel as it connects happens to this process.
        try:
            context = connecting.connect(address)
        except Exception as error:
            raise RayNotebookError(connecting.explain_refusal(address, error)) from error

        from ray_notebook.engine.gcs import Gcs

        self._gcs = Gcs(address)
        self._serve(address)
        self._health.sockets = [self._record.in_temp(control.LIFELINE_SOCKET)]
        url = context.dashboard_url
        return {**versions, "address": address, "dashboard_url": url and f"http://{url}"}

    def _serve(self, address: str) -> None:
        from ray_notebook.engine.fleet import Fleet
        from ray_notebook.engine.observer import Observer

        self._observer = Observer(address)
        self._server.ops |= {**self._observer.ops, **Fleet(address).ops, "use": self._use}
        self._address = address
        self._server.ops["inspect"] = lambda view, **params: getattr(self._inspector, view)(**params)

    @functools.cached_property
    def _inspector(self) -> "Inspector":
        from ray_notebook.inspector.head import Inspector

        record = replace(self._record, head=ProcessId.current())
        return Inspector(record, self._address, self._observer.live_actors, self._own_job_id)

    def _submit_first_task(self, address: str) -> Any:
        import ray

        from ray_notebook.engine.connection import job_id, submit_empty_task

        if not ray.is_initialized():
            connecting.connect(address)
        self._own_job_id = job_id()
        return submit_empty_task()

    def _leave_as_driver(self) -> None:
        import ray

        if not self._stays_driver:
            ray.shutdown()

    def _watch_during_start(self, name: str, process: Child) -> None:
        def wait() -> None:
            code = process.wait()
            if "phase" in self._progress:
                self._fail_start(f"Ray did not start: its {name} {describe_exit(code)}.")

        self._health.children[name] = process
        threading.Thread(target=wait, name=name, daemon=True).start()

    def _fail_start(self, cause: str) -> None:
        if "failed" not in self._progress:
            self._progress = {"failed": cause}
            self._health.declare(cause)

    def _release(self, wait_s: float) -> dict[str, Any]:
        self._channel.release(wait_s)
        return {}

    def _local_driver_pid(self, job_id: str) -> int | None:
        ip, pid = self._gcs.drivers().get(job_id, (None, None))
        return pid if ip == self._spec["node"]["node_ip"] else None

    def _live_job_ids(self) -> set[str]:
        """Return the Ray job ids that may still start a worker: those with a driver, or an actor that is not dead."""
        return {*self._gcs.drivers(), *(str(row.actor.job_id) for row in self._observer.live_actors())}

    def _use(self) -> dict[str, Any]:
        drivers = [pid for _, pid in self._gcs.drivers().values() if pid != os.getpid()]
        return {"drivers": drivers, "actors": self._observer.ops["live_actors"]()["count"]}

    def _end_when_abandoned(self) -> NoReturn:
        """End a Ray that has broken or that nobody uses, if there is no supervisor to do so."""
        wanted_at, supervisor = time.monotonic(), self._record.supervisor
        while True:
            time.sleep(_ORPHAN_GRACE_S / 3)
            try:
                record = self._record.refreshed()
            except RayNotebookError:  # A newer release has adopted this Ray, and ends it when it should.
                continue
            recorded = record.head == ProcessId.current()
            # While the record is missing, the supervisor that it last named is about to write it again.
            supervisor = record.supervisor if recorded else supervisor
            limit_s: float = _ORPHAN_GRACE_S
            if supervisor is not None and supervisor.alive():
                wanted_at = time.monotonic()
            elif recorded and self._health.fault is None:
                limit_s = self._spec["idle_timeout_s"] or float("inf")
                wanted_at = time.monotonic() if self._may_be_in_use() else wanted_at
            if time.monotonic() - wanted_at > limit_s:
                self._channel.release(teardown.RELEASE_S)
                teardown.end_ray(replace(self._record, head=ProcessId.current(), raylet=None))
                os._exit(0)

    def _may_be_in_use(self) -> bool:
        try:
            return any(self._use().values())
        except Exception as error:  # If the GCS is really gone, the health check declares a fault.
            _log.warning("Cannot tell whether Ray is in use: %r", error)
            return True


def _wait_for_first_task(result: Any, contexts: DriverContexts | None) -> None:
    import ray

    while not ray.wait([result], timeout=0.25)[0]:
        # Ray 2.52 to 2.61 replace a worker that dies as it starts, for ever, and the task never fails.
        if contexts and contexts.last_worker_pid and not ProcessId.of(contexts.last_worker_pid):
            raise RayNotebookError("Ray started, but its workers die as they start.")
    ray.get(result)
    if contexts:
        contexts.task_has_run.set()


def _ray_sockets(session_dir: str) -> list[Path]:
    """Return the raylet's and the object store's socket files. A Ray that names them otherwise gives none."""
    return [path for name in ("raylet", "plasma_store") if (path := Path(session_dir, "sockets", name)).exists()]

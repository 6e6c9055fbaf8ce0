"""Starts Ray's daemons from this process, and leaves out those that Ray does not need.

Ray 2.52 to 2.61 have no flag that turns off the dashboard process or its agent. Those two take most of a start's time
and memory, and only they import grpc and call outside addresses. So this module builds Ray's `Node` itself. That is
called the lean start.
"""

import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray_notebook.engine import compat, private_names, raylet
from ray_notebook.engine.forks import WaitingFork
from ray_notebook.engine.log_forwarding import forward_logs
from ray_notebook.engine.raylet import Child
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.network import LOOPBACK, free_port, reserve_port
from ray_notebook.host.patches import Patches
from ray_notebook.host.suppressed import logged

_log = logging.getLogger(__name__)

ENV_AGENT = "runtime environment agent"

_BOOT = Path(__file__).parent / "boot"

# A raylet often calls its object store before the store listens, and Ray then waits a second before it tries again.
# These settings try more often, for the same total time.
_QUICK_RETRIES = {"raylet_client_connect_timeout_milliseconds": 50, "raylet_client_num_connect_attempts": 200}

# Users may override these in their environment.
LOG_ROTATION = {"RAY_ROTATION_MAX_BYTES": "50000000", "RAY_ROTATION_BACKUP_COUNT": "2"}
# Without these, Ray keeps trying to send metrics to the missing agent, and prints its failures in the notebook.
NO_METRICS = {"RAY_enable_metrics_collection": "0", "RAY_enable_open_telemetry": "0"}


@dataclass(frozen=True)
class NodeSpec:
    """The resources, addresses and folders with which to start one Ray node."""

    temp_dir: str
    node_ip: str
    num_cpus: int
    num_gpus: int
    memory: int
    object_store_memory: int
    plasma_directory: str
    resources: dict[str, float] = field(default_factory=dict)
    gpu_name: str | None = None
    dashboard: bool = False
    head_address: str | None = None
    """The cluster to join. Without it, the node is a head."""
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StartedNode:
    """The addresses of a Ray node that is running."""

    address: str
    session_dir: str
    node_id: str
    agent_address: str | None = None
    dashboard_url: str | None = None
    notice: str | None = None
    """Why the node was started through `ray.init`. It is None after a lean start."""


def setup_script() -> str:
    """Return the path of Ray's script that applies a runtime environment and then starts a worker."""
    return str(importlib.import_module("ray._private.workers.setup_worker").__file__)


def start(
    spec: NodeSpec, spawned: Callable[[str, Child], None], waiting_fork: WaitingFork | None = None
) -> StartedNode:
    """Start a node, through `ray.init` if this Ray lacks the private names that the lean start needs.

    `spawned` is called with each daemon as soon as it exists, so that the caller sees an early death without waiting
    for a timeout.
    """
    if not spec.dashboard:
        # Even asking whether the dashboard could run imports grpc, which a bad build turns into a crash.
        sys.modules["grpc"] = None  # type: ignore[assignment]
    _name_gpu(spec.gpu_name)
    importlib.import_module("ray")
    compat.check("gcs", "driver")  # Its errors are better raised before any daemon runs.
    missing = next((row for row in compat.missing("node") if row.use is private_names.LEAN_START), None)
    if missing is None:
        return _start_lean(spec, spawned, waiting_fork)
    if spec.head_address:
        raise RayNotebookError(f"This Ray lacks {missing.names[0]}, which a worker needs. {missing.fix}")
    return _start_public(spec, str(missing))


def _resources(spec: NodeSpec) -> dict[str, float]:
    # Unless it is given a count, Ray looks for TPUs by calling a cloud metadata address with no timeout.
    return {"TPU": 0, **spec.resources}


def _start_lean(spec: NodeSpec, spawned: Callable[[str, Child], None], waiting_fork: WaitingFork | None) -> StartedNode:
    """Build Ray's `Node` with the dashboard, its agent and the log monitor process left out."""
    from ray._private import services, utils
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from ray_notebook.engine.gcs import once_registered

    agent_port = reserve_port(spec.node_ip)
    head = spec.head_address is None
    config: dict[str, Any] = {
        # A worker that starts ahead of its driver cannot have that driver's folder and environment.
        "enable_worker_prestart": False,
        "prestart_worker_first_driver": False,
        # This times every event loop's handlers, and only Ray's own debugging dumps show the result.
        "event_stats": False,
    }
    if not any(f"RAY_{name}" in os.environ for name in _QUICK_RETRIES):
        config |= _QUICK_RETRIES
    params = RayParams(
        node_ip_address=spec.node_ip,
        num_cpus=spec.num_cpus,
        num_gpus=spec.num_gpus,
        memory=spec.memory,
        object_store_memory=spec.object_store_memory,
        plasma_directory=spec.plasma_directory,
        resources=_resources(spec),
        temp_dir=spec.temp_dir,
        include_dashboard=spec.dashboard,
        dashboard_host=LOOPBACK,
        dashboard_port=free_port(LOOPBACK, preferred=8265) if spec.dashboard else 0,
        dashboard_agent_listen_port=0,
        # Without a port, the raylet exits if the agent does not report one within a short deadline.
        runtime_env_agent_port=agent_port,
        no_monitor=not spec.dashboard,
        include_log_monitor=False,
        worker_path=str(_BOOT / "run_worker.py"),
        setup_worker_path=str(_BOOT / "launch_worker.py"),
        gcs_address=spec.head_address,
        labels=spec.labels or None,
        _system_config=config if head else None,
    )
    start_process = services.start_ray_process

    def start_changed(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == "raylet":
            command = command if spec.dashboard else raylet.without_dashboard_agent(command)
            if head:
                command, agent = raylet.take_env_agent(command, waiting_fork)
                spawned(ENV_AGENT, agent)
        elif process_type == "dashboard":
            script = next(i for i, part in enumerate(command) if part.endswith("dashboard.py"))
            command = [*command[:script], str(_BOOT / "run_dashboard.py"), *command[script:]]
        with raylet.sigterm_blocked() if head and process_type == "raylet" else contextlib.nullcontext():
            info = start_process(command, process_type, *args, **kwargs)
        if name := {"raylet": "raylet", "gcs_server": "GCS"}.get(process_type):
            spawned(name, info.process)
        return info

    with Patches() as patches:
        patches.attribute(services, "start_ray_process", start_changed)
        patches.attribute(services, "get_node", once_registered(services.get_node))
        if not head:  # Ray would look for a route to a public address, only to name this node in a message
            patches.attribute(services, "get_node_ip_address", lambda *_: spec.node_ip)
        if not spec.dashboard:
            patches.attribute(Node, "start_api_server", lambda *_, **__: None)
            patches.attribute(utils, "get_dashboard_dependency_error", ImportError)
        # No reaper on the head: if this process dies, drivers must get the chance to leave before the raylet does.
        # Elsewhere, Linux ends the raylet with the thread that runs this.
        node = Node(params, head=head, shutdown_at_exit=False, spawn_reaper=not head and sys.platform == "linux")
    forward_logs(node)
    return StartedNode(
        address=node.gcs_address,
        session_dir=node.get_session_dir_path(),
        node_id=node.node_id,
        agent_address=f"{spec.node_ip}:{agent_port}",
        dashboard_url=f"http://{node.webui_url}" if spec.dashboard and node.webui_url else None,
    )


def _start_public(spec: NodeSpec, notice: str) -> StartedNode:
    import ray

    info = ray.init(
        "local",
        num_cpus=spec.num_cpus,
        num_gpus=spec.num_gpus,
        object_store_memory=spec.object_store_memory,
        resources=_resources(spec),
        include_dashboard=spec.dashboard,
        log_to_driver=False,
        _memory=spec.memory,
        _node_ip_address=spec.node_ip,
        _plasma_directory=spec.plasma_directory,
        _temp_dir=spec.temp_dir,
    ).address_info
    return StartedNode(
        address=info["gcs_address"],
        session_dir=info["session_dir"],
        node_id=info["node_id"],
        dashboard_url=f"http://{info['webui_url']}" if spec.dashboard else None,
        notice=notice,
    )


def _name_gpu(name: str | None) -> None:
    """Give Ray the GPU's model, because Ray would ask NVML with no timeout. The supervisor has already asked."""
    with logged(_log, "giving Ray the GPU's model", ImportError, AttributeError):
        from ray._private.accelerators.nvidia_gpu import NvidiaGPUAcceleratorManager as Manager

        model = Manager._gpu_name_to_accelerator_type(name)
        Manager.get_current_node_accelerator_type = staticmethod(lambda: model)

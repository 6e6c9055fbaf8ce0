"""The services of a worker node beside Ray: they measure its usage, serve its logs and set up its Ray workers."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from ray_notebook.batch.node_setup import RELAY_SOCKET
from ray_notebook.cluster import environment, logs
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.engine import node as engine
from ray_notebook.engine.context_numbers import DETAILS_VARIABLE, LATEST, NUMBER_VARIABLE
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import gpus, limits, rpc, usage
from ray_notebook.host.files import write_json
from ray_notebook.host.network import split_address
from ray_notebook.host.paths import private_dir
from ray_notebook.host.platform import hostname
from ray_notebook.host.processes import ProcessId
from ray_notebook.host.suppressed import logged
from ray_notebook.journal import relay
from ray_notebook.monitor.snapshot import Gpu, Usage

_log = logging.getLogger(__name__)


class NodeUsageMeter:
    """A meter of the CPU, memory and GPUs that one worker node uses."""

    def __init__(self, spec: engine.NodeSpec, own_gpus: Sequence[gpus.UsableGpu], memory: int) -> None:
        self._memory = memory
        # A node that has a machine to itself counts all load on it. Any other node counts only its own.
        self._is_beside_head = split_address(str(spec.head_address))[0] == spec.node_ip
        self._cpu = usage.CpuMeter(spec.num_cpus, own_only=self._is_beside_head)
        self._gpus = gpus.GpuSampler(own_gpus)

    def read(self, pids: Sequence[int]) -> Usage:
        """Return the present usage of this process and the processes in `pids`."""
        pids = [os.getpid(), *pids]
        memory = limits.memory_usage()
        # Under a limit that is wider than this node, that limit's count includes other people's work.
        shared = self._is_beside_head or memory.limit > self._memory * 1.05
        return Usage(
            cpu_used=self._cpu.read(pids),
            cpu_total=self._cpu.total,
            memory_used=sum(usage.own_memory(pid) or 0 for pid in pids) if shared else memory.used,
            memory_total=self._memory if shared else memory.limit,
            gpus=tuple(
                Gpu(
                    index,
                    s.gpu.name,
                    None if s.utilization is None else s.utilization / 100,
                    s.memory_used,
                    s.gpu.memory,
                )
                for index, s in enumerate(self._gpus.sample())
            ),
        )


def log_ops(scratch: Path, session_dir: Path) -> rpc.Ops:
    """Return the RPC operations through which `%ray_logs` lists and reads this node's logs."""
    here = ClusterRecord(scratch.name, "worker", hostname(), sys.executable, temp_dir=scratch, session_dir=session_dir)

    def list_logs(what: str | None) -> dict[str, Any]:
        found = logs.list_logs(here) if what is None else logs.find_logs(here, what)
        return {"logs": [log.to_dict() for log in found]}

    return {"list_logs": list_logs, "read_log": lambda name, lines: {"text": logs.read_log(here, name, lines)}}


class ContextRelay:
    """A local server that tells this node's Ray workers their driver's folder, environment and imports.

    On the head node they ask the head process. Here the request is passed on to the supervisor, as are their
    entries for the task journal.
    """

    def __init__(
        self, scratch: Path, owned: Collection[str], ask: Callable[..., dict[str, Any]], *, has_journal: bool
    ) -> None:
        self._folder = private_dir(scratch / "imports")
        self._socket = scratch / RELAY_SOCKET
        self._owned, self._ask = owned, ask
        self._is_new = has_journal  # The first release's supervisor has no journal, and does not number contexts.
        self._base = dict(os.environ)
        self._known: dict[tuple[str, str], dict[str, Any]] = {}
        journal = relay.NodeRelay(ask if has_journal else relay.no_journal, lambda pid: ProcessId.of(pid) is not None)
        ops: rpc.Ops = {"worker_context": self._for_worker, "fetch_imports": self._fetch, relay.OP: journal.handle}
        rpc.Server(self._socket, ops)

    def _for_worker(self, job_id: str | None, pid: int, env: dict[str, str]) -> dict[str, Any]:
        number = env.get(NUMBER_VARIABLE, "")
        self._fetch(job_id or "", number)
        if job_id and self._is_new and (job_id, number) not in self._known:  # Ray will start another worker.
            raise RayNotebookError("The supervisor did not say which folder and variables this worker should have.")
        context = self._known.get((job_id or "", number)) or self._known.get((job_id or "", LATEST), {})
        if context.get("env"):
            theirs = {name: value for name, value in context["env"].items() if name not in self._owned}
            env = theirs | {k: v for k, v in env.items() if k in self._owned or self._base.get(k) != v}
        elif details := context.get("details"):
            changes = {k: v for k, v in json.loads(details)["variables"].items() if k not in self._owned}
            ours = {DETAILS_VARIABLE: details, "RAY_NOTEBOOK_SET_VARIABLES": " ".join(changes)}
            env = environment.changed(env, changes | ours)
        if job_id:
            env |= {"RAY_NOTEBOOK_IMPORTS": str(self._folder / job_id), "RAY_NOTEBOOK_IMPORTS_RELAY": str(self._socket)}
        return {"cwd": context.get("cwd") or os.curdir, "env": env, "setup_script": engine.setup_script()}

    def _fetch(self, job_id: str, number: str = LATEST) -> dict[str, Any]:
        # While the supervisor does not answer, a context that was fetched earlier is used.
        with logged(_log, "fetching a driver's context", RayNotebookError, OSError):
            if re.fullmatch("[0-9a-f]+", job_id):
                context = self._ask("context", job_id=job_id, **({"number": number} if number and self._is_new else {}))
                imports = context["imports"]
                if imports and imports != self._known.get((job_id, LATEST), {}).get("imports"):
                    modules = {name: file for name, file in imports["modules"].items() if os.path.exists(file)}
                    write_json(self._folder / job_id, {**imports, "modules": modules})
                self._known[job_id, number] = self._known[job_id, LATEST] = context
        return {}

"""Measures the part of a snapshot that comes from the operating system and not from Ray."""

import shutil
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ray_notebook.host import gpu_processes, limits, usage
from ray_notebook.host.gpus import GpuSampler, GpuUsage
from ray_notebook.host.units import plural
from ray_notebook.monitor import labels
from ray_notebook.monitor.facts import ClusterFacts
from ray_notebook.monitor.findings.evidence import Evidence, Kill, StaleWorker
from ray_notebook.monitor.findings.machine import KILL_SHOWN_S, MEMORY_SHORT
from ray_notebook.monitor.observation import Observation
from ray_notebook.monitor.pacing import Paced
from ray_notebook.monitor.snapshot import Gpu, GpuHolder, Snapshot, Usage
from ray_notebook.supervisor.memory_watch import MemoryWatch
from ray_notebook.supervisor.stale import StaleCode

# Ray 2.52 to 2.61 title each worker "ray::" and its task's name. Reading titles costs far less than asking the GCS.
_TITLE_PREFIX = "ray::"
_IDLE = "IDLE"
_NOT_WORKERS = ("DashboardAgent", "RuntimeEnvAgent", "IDLE_", "SPILL_", "RESTORE_", "DELETE_")
_SPILL_GROWING_S = 5
# How far apart Linux's count of a kill and Ray's note of a dead worker may be, and still be the same event.
_SAME_EVENT_S = 4
_MAX_NAMES = 2000
_MAX_GPU_HOLDERS = 10


def _worker_name(pid: int) -> str:
    """Return the name of what a process runs, or "" if it is not a worker."""
    before, _, name = usage.title(pid).partition(_TITLE_PREFIX)
    return "" if before or name.startswith(_NOT_WORKERS) else name


def _worker_noun(name: str) -> str:
    return labels.label_of(name) or f"{name} worker"


class Machine:
    """Reads CPU, memory, disk, GPUs and worker processes on this machine. Each start of Ray gets a new one."""

    def __init__(self, facts: ClusterFacts) -> None:
        self._session_id = facts.head_pid
        self._session_dir = facts.session_dir
        self._cpu = usage.CpuMeter(limits.read_limits().cpus)
        self._gpus = GpuSampler(facts.gpus) if facts.gpus else None
        self._gpu_pids: defaultdict[str, gpu_processes.ContainerPids] = defaultdict(gpu_processes.ContainerPids)
        self._watch = None
        if facts.head_pid and facts.session_dir:
            self._watch = MemoryWatch(facts.head_pid, facts.session_dir, self._cpu.total, _worker_name)
        self._code = StaleCode(facts.session_dir) if facts.session_dir else None
        self._stale = Paced(self.stale_workers, share=0.003)
        self._spilled = Paced(self._measure_spill, share=0.003)
        self._spilled_before = 0
        self._spill_grew_at = -float("inf")
        self._oom_file = limits.oom_counter_file()
        self._oom_count = limits.oom_kill_count(self._oom_file)
        self._oom_times: deque[float] = deque(maxlen=100)
        self._last_ran: dict[int, str] = {}
        self.workers: dict[int, str] = {}
        """The name of what each local worker runs, by pid."""

    def close(self) -> None:
        """Stop sampling the GPUs and watching the memory."""
        if self._gpus:
            self._gpus.close()
        if self._watch:
            self._watch.close()

    def idle_workers(self) -> frozenset[int]:
        """Return the pids of the local workers that were idle when their titles were last read."""
        return frozenset(pid for pid, name in self.workers.items() if name == _IDLE)

    def running_tasks(self, actor_pids: Collection[int]) -> int:
        """Return the number of local workers and actors that are running a task, judged by their process titles.

        An actor's title is its class, followed by a dot and the method while one runs.
        """
        actors = set(actor_pids)
        return sum("." in name if pid in actors else name != _IDLE for pid, name in self.workers.items())

    def measure(self, base: Snapshot) -> Snapshot:
        """Return `base` with this machine's usage and each attached kernel's memory filled in."""
        members = self.read_titles()
        self._last_ran.update((pid, name) for pid, name in self.workers.items() if name != _IDLE)
        if len(self._last_ran) > len(self.workers) + _MAX_NAMES:
            self._last_ran = dict(list(self._last_ran.items())[-_MAX_NAMES // 2 :])
        notebooks = tuple(
            replace(notebook, memory=usage.own_memory(notebook.pid))
            if notebook.state == "attached" and notebook.pid
            else notebook
            for notebook in base.notebooks
        )
        kernels = {n.pid: n for n in notebooks if n.state == "attached" and n.pid}
        memory = limits.memory_usage()
        disk_free, disk_total = self._disk()
        measured = Usage(
            cpu_used=self._cpu.read([*members, *kernels]),
            cpu_total=self._cpu.total,
            memory_used=memory.used,
            memory_total=memory.limit,
            memory_kernels=sum(notebook.memory or 0 for notebook in kernels.values()),
            spilled=self._spilled(),
            disk_free=disk_free,
            disk_total=disk_total,
            gpus=self._read_gpus({pid: notebook.name for pid, notebook in kernels.items()}),
        )
        return replace(base, usage=measured, notebooks=notebooks)

    def evidence(self, snapshot: Snapshot, observation: Observation) -> Evidence:
        """Return the input of the findings: the snapshot and observation, and what only this machine can tell."""
        return Evidence(
            snapshot,
            observation,
            memory_holders=self._memory_holders(snapshot),
            limit_hidden_from_ray=self._watch is not None and self._watch.is_watching,
            idle_workers=self.idle_workers(),
            kills=self._kills(observation),
            stale_workers=self._stale(),
            spill_dir=str(self._session_dir.parent) if self._session_dir else "",
            spill_growing=time.monotonic() - self._spill_grew_at < _SPILL_GROWING_S,
        )

    def stale_workers(self) -> tuple[StaleWorker, ...]:
        """Return the local workers that imported a file which has since changed."""
        return self._code.find(self.workers) if self._code else ()

    def read_titles(self) -> list[int]:
        """Update `workers` from the process titles, and return the pids of all of Ray's local processes."""
        members = usage.session_members(self._session_id) if self._session_id else []
        self.workers = {pid: name for pid in members if (name := _worker_name(pid))}
        return members

    def _spill_dirs(self) -> list[Path]:
        return sorted(self._session_dir.glob("ray_spilled_objects*")) if self._session_dir else []

    def _measure_spill(self) -> int | None:
        if self._session_dir is None:
            return None
        spilled = sum(map(usage.folder_size, self._spill_dirs()))
        if spilled > self._spilled_before:
            self._spill_grew_at = time.monotonic()
        self._spilled_before = spilled
        return spilled

    def _disk(self) -> tuple[int | None, int | None]:
        try:
            disk = shutil.disk_usage(self._session_dir) if self._session_dir else None
        except OSError:
            disk = None
        return (disk.free, disk.total) if disk else (None, None)

    def _read_gpus(self, kernels: dict[int, str]) -> tuple[Gpu, ...]:
        names = kernels | {
            pid: "idle worker" if name == _IDLE else labels.shown_name(name) for pid, name in self.workers.items()
        }
        gpus = []
        for index, sample in enumerate(self._gpus.sample() if self._gpus else ()):
            holders = sorted(self._gpu_holders(sample, names), key=lambda holder: -(holder.memory or 0))
            load = None if sample.utilization is None else sample.utilization / 100
            gpu = sample.gpu
            gpus.append(Gpu(index, gpu.name, load, sample.memory_used, gpu.memory, tuple(holders)[:_MAX_GPU_HOLDERS]))
        return tuple(gpus)

    def _gpu_holders(self, sample: GpuUsage, names: dict[int, str]) -> list[GpuHolder]:
        sizes = sample.processes or {}
        here = self._gpu_pids[sample.gpu.uuid].translate(sizes, sample.minor, names)
        holders = [GpuHolder(pid, names.get(pid, "another program"), sizes[listed]) for listed, pid in here.items()]
        if rest := [size for listed, size in sizes.items() if listed not in here]:
            # The host's pid means nothing in a container, and could be that of another process here.
            total = None if None in rest else sum(filter(None, rest))
            holders.append(GpuHolder(0, "unidentified processes", total))
        return holders

    def _memory_holders(self, snapshot: Snapshot) -> tuple[tuple[str, int], ...]:
        used = snapshot.usage
        if (used.memory_used or 0) < MEMORY_SHORT * (used.memory_total or 0):
            return ()
        sizes: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        for pid, name in self.workers.items():
            noun = "idle worker" if name == _IDLE else _worker_noun(name.partition(".")[0])
            sizes[noun] += usage.own_memory(pid) or 0
            counts[noun] += 1
        holders = [(plural(counts[noun], noun), size) for noun, size in sizes.items()]
        holders += [(notebook.name, notebook.memory or 0) for notebook in snapshot.notebooks]
        holders.append(("the object store", used.store_used or 0))
        return tuple(sorted((holder for holder in holders if holder[1]), key=lambda holder: -holder[1]))

    def _kills(self, observation: Observation) -> tuple[Kill, ...]:
        now, count = time.monotonic(), limits.oom_kill_count(self._oom_file)
        if count is not None and self._oom_count is not None:
            self._oom_times.extend([now] * min(count - self._oom_count, 100))
        self._oom_count = count
        unclaimed = list(self._oom_times)
        ours = self._watch.kills() if self._watch else {}
        kills = [replace(kill, name="") if kill.name == _IDLE else kill for kill in ours.values()]
        for death in observation.deaths:
            if death.age_s < KILL_SHOWN_S and death.pid not in ours:
                # To Ray, a kill by Linux looks like any other crash.
                match = next((at for at in unclaimed if abs(now - at - death.age_s) < _SAME_EVENT_S), None)
                if match is not None and not death.by_memory_monitor:
                    unclaimed.remove(match)
                if match is not None or death.by_memory_monitor:
                    kills.append(Kill(self._last_ran.get(death.pid, ""), death.age_s, death.by_memory_monitor))
        return tuple(kills)

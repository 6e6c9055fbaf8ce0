"""Measures some of this node's processes on request. It runs in the head process, or in a worker node's process."""

import contextlib
import functools
import time
from collections import Counter, defaultdict
from typing import Any

from ray_notebook.host import gpus, rpc, usage
from ray_notebook.host.gpu_processes import ContainerPids

_CPU_WINDOW_S = 0.25
_GPU_WAIT_S = 1.0

_gpu_pids: dict[str, ContainerPids] = defaultdict(ContainerPids)


def _measure(pids: list[int]) -> dict[str, Any]:
    """Return the CPU, memory and GPU memory of each process that is alive, by pid."""
    before, began = usage.cpu_seconds(pids), time.monotonic()
    on_gpu: Counter[int] = Counter()
    names = {pid: usage.title(pid) for pid in pids}
    with contextlib.closing(gpus.GpuSampler(_gpus())) as sampler:
        for sample in sampler.sample(_GPU_WAIT_S):
            sizes = sample.processes or {}
            here = _gpu_pids[sample.gpu.uuid].translate(sizes, sample.minor, names)
            on_gpu.update({pid: sizes[listed] or 0 for listed, pid in here.items()})
    time.sleep(max(began + _CPU_WINDOW_S - time.monotonic(), 0))
    after, elapsed_s = usage.cpu_seconds(before), time.monotonic() - began
    return {
        str(pid): {
            "cpu": round((seconds - before[pid]) / elapsed_s, 2),
            "memory": usage.own_memory(pid),
            "gpu_memory": on_gpu.get(pid) or None,
        }
        for pid, seconds in after.items()
    }


@functools.cache
def _gpus() -> tuple[gpus.UsableGpu, ...]:
    found = gpus.inventory()
    return found.gpus + found.spare


def _titles(pids: list[int]) -> dict[str, Any]:
    """Return the name of what each worker runs now, by pid, or "" if it is idle."""
    titles = {str(pid): usage.title(pid) for pid in pids}
    return {
        pid: title[5:] if title.startswith("ray::") and title != "ray::IDLE" else "" for pid, title in titles.items()
    }


OPS: rpc.Ops = {"process_usage": _measure, "task_names": _titles}

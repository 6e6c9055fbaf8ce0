"""Checks the machine's limits, disks, network and GPUs. It uses the launch plan, so it agrees with `%ray_start`."""

import dataclasses
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray_notebook.checks import ownership
from ray_notebook.checks.report import Check
from ray_notebook.cluster.plan import plan
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import paths
from ray_notebook.host.gpus import GpuSampler, Inventory, inventory
from ray_notebook.host.limits import SHM, Limits, read_limits
from ray_notebook.host.units import format_size, plural

_LOW_MEMORY = 500_000_000
_LOW_DISK = 1_000_000_000
_NO_DISK = 20_000_000


def limits() -> Iterator[Check]:
    """Read this machine's limits, and yield a check for each."""
    yield from judge_limits(read_limits())


def judge_limits(found: Limits) -> Iterator[Check]:
    """Yield a check for each of CPUs, memory, open files, processes and shared memory."""
    yield Check("cpus", "ok", f"{plural(round(found.cpus, 2), 'CPU')}, set by {found.cpus_source}.")
    memory = f"{format_size(found.memory)}, set by {found.memory_source}; {format_size(found.memory_free)} free."
    check = _judge("memory", memory, found, memory=found.memory, address_space=found.address_space)
    if check.verdict == "ok" and found.memory_free < _LOW_MEMORY:
        check = Check("memory", "warning", memory, "Delete large variables, or close other notebooks.")
    yield check
    files = f"Up to {found.open_files:,} open files." if found.open_files else "No limit on open files."
    yield _judge("files", files, found, open_files=found.open_files, file_size=found.file_size)
    threads = "No limit on processes and threads."
    if found.threads_free is not None:
        threads = f"Room for {found.threads_free:,} more processes and threads, set by {found.threads_source}."
    yield _judge("processes", threads, found, threads_free=found.threads_free)
    if found.shm_free is None:
        yield Check("shm", "skipped", f"This system has no {SHM}.")
    else:
        yield _judge("shm", f"{SHM} has {format_size(found.shm_free)} free.", found, shm_free=found.shm_free)


def _judge(name: str, summary: str, found: Limits, **only: Any) -> Check:
    """Return a check that says what the limits in `only` would do to a start if there were no others."""
    memory = max(found.memory, 10**9)
    roomy = Limits(found.cpus, memory, found.memory_free, shm_free=2**60, threads_source=found.threads_source)
    limited = dataclasses.replace(roomy, **only)
    try:
        plan(None, 0, None, dataclasses.replace(limited, memory_source=found.memory_source), Inventory())
    except RayNotebookError as error:
        return Check.of_message(name, "fault", str(error))
    anyway = plan(None, 0, None, roomy, Inventory()).notices if name != "memory" else ()
    notices = [notice for notice in plan(None, 0, None, limited, Inventory()).notices if notice not in anyway]
    if not notices:
        return Check(name, "ok", summary)
    if name == "shm":
        return Check.of_message(name, "warning", notices[0])
    return Check(name, "warning", " ".join(notices), "Raise that limit to use the whole machine.")


def disks() -> Iterator[Check]:
    """Check that our home folder and Ray's temporary folder can be written and have room, and what is trusted."""
    home = paths.home()
    existing = next(folder for folder in (home, *home.parents) if os.path.exists(folder))
    yield _disk(f"Checkpoints and records go to {home}", existing, paths.HOME_VARIABLE)
    yield from ownership.untrusted_folders()
    try:
        temp = paths.new_temp_dir()
    except RayNotebookError as error:
        yield Check.of_message("disk", "fault", str(error))
    else:
        temp.rmdir()
        yield _disk(f"Ray's logs and spilled objects go to {temp.parent}", temp.parent, "RAY_TMPDIR")


def _disk(purpose: str, folder: Path, variable: str) -> Check:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))
        usage = shutil.disk_usage(folder)
    except OSError as error:
        fix = f"Set {variable} to a folder that you can write, with room in it."
        return Check("disk", "fault", f"{purpose}, which cannot be written: {error.strerror}.", fix)
    message = f"{purpose}, with {format_size(usage.free)} free."
    fix = f"Free some space, or set {variable} to a folder on a larger disk."
    if usage.free < _LOW_DISK:
        return Check("disk", "fault" if usage.free < _NO_DISK else "warning", message, fix)
    if variable == "RAY_TMPDIR" and usage.free < usage.total * 0.05:
        return Check("disk", "warning", f"{message} Ray will not spill to a disk that is 95% full.", fix)
    return Check("disk", "ok", message)


def loopback() -> Iterator[Check]:
    """Check that a TCP connection to 127.0.0.1 works."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname(), timeout=5).close()
    except OSError as error:
        message = f"Ray's processes talk over 127.0.0.1, which does not work here: {error.strerror or error}."
        yield Check("loopback", "fault", message, "Bring up the `lo` interface, and let the firewall pass it.")
    else:
        yield Check("loopback", "ok", "127.0.0.1 accepts connections.")


def gpus() -> Iterator[Check]:
    """Check that the NVIDIA driver answers, and say which GPUs Ray would use."""
    found = inventory()
    if found.fault:
        yield Check.of_message("gpus", "fault", found.fault)
    if found.driver is None:
        if not found.fault:
            yield Check("gpus", "ok", f"{found.reason} Ray will use CPUs only.")
        return
    sampler = GpuSampler(found.gpus)
    usages = sampler.sample(wait_s=10)
    sampler.close()
    names = ", ".join(gpu.name + (f" ({format_size(gpu.memory)})" if gpu.memory else "") for gpu in found.gpus)
    message = f"{plural(len(found.gpus), 'GPU')}{names and ': '}{names}; driver {found.driver}. {found.reason}"
    errors = sorted({usage.error for usage in usages if usage.error})
    if errors:
        fix = "See whether nvidia-smi works."
        yield Check("gpus", "warning", f"{message.strip()} Their use cannot be read: {'; '.join(errors)}.", fix)
    elif not found.gpus and found.selection is not None:
        yield Check("gpus", "warning", message.strip(), "To use the GPUs, unset CUDA_VISIBLE_DEVICES.")
    else:
        quiet = any(usage.utilization is None for usage in usages)
        yield Check("gpus", "ok", message.strip() + (" The driver does not say how busy they are." * quiet))

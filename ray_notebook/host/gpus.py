"""Lists the GPUs that this process may use and measures their load.

NVML, NVIDIA's management library, can hang or crash, so it runs in a child process.
"""

import contextlib
import json
import logging
import os
import selectors
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_notebook.host.cuda import VISIBLE_DEVICES, Device, visible_devices
from ray_notebook.host.processes import describe_exit
from ray_notebook.host.suppressed import logged

_LIBRARY = "libnvidia-ml.so.1"
_WSL_LIBRARIES = "/usr/lib/wsl/lib"
_NO_DRIVER = "No NVIDIA driver was found."
_SEE_NVIDIA_SMI = "See whether nvidia-smi works; if it does not, the machine needs a restart."
_FIXES = {
    "NVMLError_LibRmVersionMismatch": (
        "The driver was updated while the old one is still loaded. Restart the machine, or in a container "
        "remove the image's own copy of libnvidia-ml."
    ),
    "NVMLError_LibraryNotFound": f"Add the folder that holds {_LIBRARY} to LD_LIBRARY_PATH.",
    "NVMLError_NoPermission": "Ask for access to the /dev/nvidia* devices.",
    "ModuleNotFoundError": "Install nvidia-ml-py, or give the count with --num-gpus.",
}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UsableGpu:
    """A GPU or MIG slice that Ray can give to a worker."""

    id: str
    """What a worker that is given this GPU finds in CUDA_VISIBLE_DEVICES."""
    index: int
    """The number in nvidia-smi, which the slices of one GPU share."""
    uuid: str
    name: str
    memory: int | None = None


@dataclass(frozen=True)
class Inventory:
    """The GPUs that this process may use, and why any others are missing."""

    gpus: tuple[UsableGpu, ...] = ()
    """What CUDA would show this process, in its order."""
    spare: tuple[UsableGpu, ...] = ()
    """MIG slices that CUDA shows only to a process that asks for them alone."""
    driver: str | None = None
    """The driver's version, or None if no driver answered."""
    selection: str | None = None
    """CUDA_VISIBLE_DEVICES as we found it."""
    reason: str = ""
    """Why these are not simply all the machine's GPUs."""
    fault: str = ""
    """What is broken, and the next step. Having no driver is not a fault."""


@dataclass(frozen=True)
class GpuUsage:
    """One reading of a GPU. A figure is None if the driver does not report it, as on WSL or for a MIG slice."""

    gpu: UsableGpu
    utilization: float | None = None
    """From 0 to 100."""
    memory_used: int | None = None
    processes: Mapping[int, int | None] | None = None
    """Bytes by pid. In a container, some drivers give the host's pids."""
    error: str | None = None
    minor: int | None = None
    """The number in the name of the GPU's device file, /dev/nvidiaN."""


def inventory(environ: Mapping[str, str] = os.environ, timeout_s: float = 10) -> Inventory:
    """Return the GPUs that this process may use.

    This never raises, and starts no process on a machine that shows no sign of a driver.
    """
    selection = environ.get(VISIBLE_DEVICES)
    if not _driver_likely(environ):
        return Inventory(selection=selection, reason=_NO_DRIVER)
    with contextlib.closing(_NvmlProcess(environ)) as helper:
        answer = helper.ask({}, timeout_s) or {"error": f"no answer in {timeout_s:g} s"}
    if "error" in answer:
        kind = answer.get("kind", "")
        unused_library = kind == "NVMLError_LibraryNotFound" and not os.path.exists("/dev/nvidiactl")
        if kind == "NVMLError_DriverNotLoaded" or unused_library:
            return Inventory(selection=selection, reason=_NO_DRIVER)
        fault = f"NVIDIA's driver cannot list the GPUs: {answer['error']}. {_FIXES.get(kind, _SEE_NVIDIA_SMI)}"
        return Inventory(selection=selection, fault=fault)
    rows = list(enumerate(answer["devices"]))
    devices = [_device(index, row) for index, row in rows if "error" not in row]
    # CUDA does not number the GPUs that a job's cgroup forbids, and nothing is wrong with them.
    lost = [f"GPU {n} is unusable: {row['error']}." for n, row in rows if row.get("forbidden") is False]
    visible = visible_devices(devices, selection, environ.get("CUDA_DEVICE_ORDER"), answer["driver"])
    # Beside a lost GPU, only a UUID is sure to select the right one.
    gpus = tuple(UsableGpu(d.uuid if lost else name, d.index, d.uuid, d.name, d.memory) for name, d in visible.devices)
    return Inventory(
        gpus=gpus[: visible.count],
        spare=gpus[visible.count :],
        driver=answer["driver"] or "unknown",
        selection=selection,
        reason=visible.reason,
        fault=" ".join([*lost, _SEE_NVIDIA_SMI]) if lost else "",
    )


class GpuSampler:
    """A reader of the load of `gpus`, for use by one thread. With no GPUs it starts no process."""

    def __init__(
        self, gpus: Sequence[UsableGpu], environ: Mapping[str, str] = os.environ, patience_s: float = 10
    ) -> None:
        self._gpus = tuple(gpus)
        self._helper = _NvmlProcess(environ)
        self._patience_s = patience_s
        self._retry_at = 0.0
        self._last = tuple(GpuUsage(gpu) for gpu in gpus)

    def sample(self, wait_s: float = 0.2) -> tuple[GpuUsage, ...]:
        """Return one reading for each GPU within `wait_s`. A slower answer is returned by a later call."""
        if not self._gpus or time.monotonic() < self._retry_at:
            return self._last
        answer = self._helper.ask({"uuids": [gpu.uuid for gpu in self._gpus]}, wait_s)
        if answer is None and self._helper.waited_s() > self._patience_s:
            answer = {"error": "The driver does not answer"}
        if answer is None:
            if self._helper.waited_s() > self._patience_s / 3:  # Do not report old figures as new.
                self._last = tuple(GpuUsage(usage.gpu, error=usage.error) for usage in self._last)
        elif "error" in answer:
            self._last = tuple(GpuUsage(gpu, error=answer["error"]) for gpu in self._gpus)
            self._helper.close()
            self._retry_at = time.monotonic() + self._patience_s
        else:
            self._last = tuple(_usage(gpu, answer["usage"][gpu.uuid]) for gpu in self._gpus)
        return self._last

    def close(self) -> None:
        """End the NVML process. Later calls of `sample` repeat the last readings."""
        self._retry_at = float("inf")
        self._helper.close()


class _NvmlProcess:
    """The child process that runs nvml.py. It has at most one unanswered request at a time."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = dict(environ)
        if os.path.isdir(_WSL_LIBRARIES):  # Not every distribution puts it on the loader's path.
            folders = [environ.get("LD_LIBRARY_PATH"), _WSL_LIBRARIES]
            self._environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._asked_at: float | None = None
        self._received = b""

    def ask(self, request: dict[str, Any], wait_s: float) -> dict[str, Any] | None:
        """Return the answer to this request or to an earlier unanswered one, or None if it does not come in time."""
        deadline = time.monotonic() + wait_s
        try:
            process = self._running()
            if process is None or process.stdin is None or process.stdout is None:
                return {"error": "The driver does not answer"}
            if self._asked_at is None:
                self._asked_at = time.monotonic()
                process.stdin.write(json.dumps(request).encode() + b"\n")
            with selectors.DefaultSelector() as selector:
                selector.register(process.stdout, selectors.EVENT_READ)
                while not self._received.endswith(b"}\n"):
                    if not selector.select(max(0, deadline - time.monotonic())):
                        return None
                    chunk = os.read(process.stdout.fileno(), 65536)
                    if not chunk:
                        return {"error": f"NVML {describe_exit(process.wait(1))}"}
                    self._received += chunk
            # A start-up hook of the interpreter may have printed lines of its own first.
            answer: dict[str, Any] = json.loads(self._received.splitlines()[-1])
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            return {"error": f"NVML could not be asked ({error})"}
        self._asked_at, self._received = None, b""
        return answer

    def waited_s(self) -> float:
        """Return how long the unanswered request has waited, or 0 if there is none."""
        return 0 if self._asked_at is None else time.monotonic() - self._asked_at

    def close(self) -> None:
        """Kill the process. The next request starts a new one, once the old one has ended."""
        self._asked_at, self._received, self._closed = None, b"", True
        if self._process:
            self._process.kill()
            for pipe in filter(None, (self._process.stdin, self._process.stdout)):
                pipe.close()
            with logged(_log, "waiting for the killed NVML process", subprocess.TimeoutExpired):
                self._process.wait(0.2)

    def _running(self) -> "subprocess.Popen[bytes] | None":
        if self._process and self._closed:
            # A process stuck inside the driver ignores even SIGKILL. More of them would only pile up.
            if self._process.poll() is None:
                return None
            self._process = None
        if self._process is None:
            self._closed = False
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("nvml.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._environ,
                bufsize=0,
            )
        return self._process


def _driver_likely(environ: Mapping[str, str]) -> bool:
    folders = [*environ.get("LD_LIBRARY_PATH", "").split(os.pathsep), _WSL_LIBRARIES]
    signs = ["/dev/nvidiactl", *(os.path.join(folder, _LIBRARY) for folder in folders if folder)]
    if any(map(os.path.exists, signs)) or "nvidia-ml" in environ.get("LD_PRELOAD", ""):
        return True
    try:
        return _LIBRARY.encode() in Path("/etc/ld.so.cache").read_bytes()
    except OSError:
        return False


def _device(index: int, row: dict[str, Any]) -> Device:
    return Device(
        index=index,
        uuid=row["uuid"],
        name=row["name"],
        memory=row["memory"],
        capability=tuple(row["capability"]),
        slices=tuple(_device(index, part) for part in row["slices"]) if "slices" in row else None,
        instance=tuple(row["instance"]) if "instance" in row else None,
    )


def _usage(gpu: UsableGpu, row: dict[str, Any]) -> GpuUsage:
    processes = row.pop("processes", None)
    return GpuUsage(gpu, processes=None if processes is None else dict(processes), **row)

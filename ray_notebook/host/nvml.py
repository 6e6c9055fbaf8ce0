"""Calls NVML for gpus.py. This file runs as a script, in a process that is allowed to hang or crash.

Each line on stdin is a JSON request, and each line on stdout a JSON answer. It imports nothing of ours, and
creates no CUDA context.
"""

import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

# A call stuck in the driver must not outlive a parent that was killed before it could end this process.
_CALL_TIMEOUT_S = 60


class _NvmlReader:
    """A wrapper around pynvml that answers the two kinds of request."""

    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml
        self._handles: dict[str, Any] = {}

    def devices(self) -> dict[str, Any]:
        """Return the driver's version and a description of each GPU."""
        nvml = self._nvml
        found = [self._device(index) for index in range(nvml.nvmlDeviceGetCount())]
        return {"driver": self._ask("nvmlSystemGetDriverVersion"), "devices": found}

    def usage(self, uuids: list[str]) -> dict[str, Any]:
        """Return the load, memory and processes of each GPU in `uuids`."""
        if not self._handles:
            self.devices()
        return {"usage": {uuid: self._usage(self._handles.get(uuid)) for uuid in uuids}}

    def _device(self, index: int) -> dict[str, Any]:
        try:
            handle = self._nvml.nvmlDeviceGetHandleByIndex(index)
            device = self._describe(handle)
        except self._nvml.NVMLError as error:
            return {"error": str(error), "forbidden": error.value == self._nvml.NVML_ERROR_NO_PERMISSION}
        if (self._ask("nvmlDeviceGetMigMode", handle) or [0])[0]:
            slots = range(self._ask("nvmlDeviceGetMaxMigDeviceCount", handle) or 0)
            slices = [self._ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots]
            device["slices"] = [self._slice(part) for part in slices if part is not None]
        return device

    def _slice(self, handle: Any) -> dict[str, Any]:
        ids = [self._ask(f"nvmlDeviceGet{kind}InstanceId", handle) for kind in ("Gpu", "Compute")]
        return {**self._describe(handle), "instance": ids}

    def _describe(self, handle: Any) -> dict[str, Any]:
        uuid = _text(self._nvml.nvmlDeviceGetUUID(handle))
        self._handles[uuid] = handle
        memory = self._memory(handle)
        return {
            "uuid": uuid,
            "name": self._ask("nvmlDeviceGetName", handle) or "NVIDIA GPU",
            "memory": memory and memory.total,
            "capability": self._ask("nvmlDeviceGetCudaComputeCapability", handle) or [0, 0],
        }

    def _usage(self, handle: Any) -> dict[str, Any]:
        if handle is None:
            return {"error": "The driver no longer lists this GPU"}
        try:
            memory = self._memory(handle)
        except self._nvml.NVMLError as error:
            return {"error": str(error)}
        rates = self._ask("nvmlDeviceGetUtilizationRates", handle)
        processes = self._ask("nvmlDeviceGetComputeRunningProcesses", handle)
        return {
            "utilization": rates and rates.gpu,
            "memory_used": memory and memory.used,
            "minor": self._ask("nvmlDeviceGetMinorNumber", handle),
            "processes": None if processes is None else [[p.pid, p.usedGpuMemory] for p in processes],
        }

    def _memory(self, handle: Any) -> Any:
        nvml = self._nvml
        # Version 1 counts what the driver reserves as used, so that an idle GPU would look occupied.
        memory = self._ask("nvmlDeviceGetMemoryInfo", handle, nvml.nvmlMemory_v2)
        try:
            return memory or nvml.nvmlDeviceGetMemoryInfo(handle)
        except nvml.NVMLError as error:
            if error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_UNKNOWN):
                raise
            return None

    def _ask(self, function: str, *arguments: Any) -> Any:
        """Call an NVML function. Return None if this GPU, driver or version of nvidia-ml-py does not support it."""
        call: Callable[..., Any] | None = getattr(self._nvml, function, None)
        try:
            return _text(call(*arguments)) if call else None
        except (self._nvml.NVMLError, UnicodeDecodeError):  # Some WSL drivers give names that are not text.
            return None


def _text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def main() -> None:
    """Answer each request on stdin until it closes."""
    # The library may print, so answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    driver = None
    for line in sys.stdin:
        request = json.loads(line)
        signal.alarm(_CALL_TIMEOUT_S)
        try:
            if driver is None:
                import pynvml

                pynvml.nvmlInit()
                driver = _NvmlReader(pynvml)
            answer = driver.usage(request["uuids"]) if "uuids" in request else driver.devices()
        except Exception as error:  # Every error is reported to the parent.
            answer = {"error": str(error), "kind": type(error).__name__}
        signal.alarm(0)
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()

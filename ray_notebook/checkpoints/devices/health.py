"""Noticing a lasting CUDA error, such as a device-side assert, after which every call fails until the process ends."""

import logging
import re
from pathlib import Path

from ray_notebook.checkpoints.devices import torch_memory
from ray_notebook.checkpoints.devices.memory import Device
from ray_notebook.checkpoints.error_text import message_of
from ray_notebook.host.suppressed import log_error, logged

BROKEN = "its GPU gave an error, after which CUDA needs a restart of the kernel"

_MARKER = "gpu-error"
# CUDA's own words and names for the errors after which "the process must be terminated and relaunched".
_LASTING = re.compile(
    r"device-side.assert|error.?assert|illegal.?(memory|address|instruction)|misaligned.?address|launch.?(fail|time)"
    r"|hardware.?stack|invalid.?(address.?space|program.counter|pc\b)|ecc.?(error|uncorrectable)|uncorrectable",
    re.IGNORECASE,
)

_log = logging.getLogger(__name__)

_seen: set[Device] = set()
_errors: dict[str, str] = {}  # By the name of the device.


def lasting_error() -> str | None:
    """Return the words of the lasting error that a GPU of this process has had, if one has. This waits for no work."""
    if not _errors:
        with logged(_log, "listing the GPUs in use"):
            _seen.update(torch_memory.devices_in_use())
        for device in list(_seen):
            try:
                device.check()
            except Exception as error:
                _note(device, error)
    return next(iter(_errors.values()), None)


def wait_for(device: Device) -> None:
    """Wait for the work of a device that is about to be read, and watch it for errors from now on."""
    _seen.add(device)
    device.wait()


def explain(device: Device, error: Exception) -> str:
    """Return why memory on `device` is not saved, when reading or storing it has raised `error`."""
    if isinstance(error, OSError) and error.strerror:
        return f"its GPU memory could not be written to disk ({error.strerror})"
    try:
        device.wait()
    except Exception as second:  # Only an error that comes again is a lasting one.
        _note(device, second)
    return BROKEN if device.name in _errors else f"its GPU memory could not be read ({message_of(error)})"


def notice(error: str) -> str:
    """Return what the user is told, once, after a lasting error."""
    return (
        f"The GPU cannot be used again until you restart the kernel ({error}). Restart it and run %ray_start: "
        "your variables then come back by themselves, and those on the GPU are as they were before the error."
    )


def mark(folder: Path) -> None:
    """Leave word for the next kernel that the run in `folder` had to be restarted."""
    with logged(_log, "noting a GPU's error", OSError):
        (folder / _MARKER).touch(0o600)


def is_marked(folder: Path) -> bool:
    """Say whether a GPU of the run in `folder` had a lasting error."""
    return (folder / _MARKER).exists()


def _note(device: Device, error: Exception) -> None:
    log_error(_log, f"asking {device.name} for its state", error)
    if _LASTING.search(str(error)):
        _errors.setdefault(device.name, message_of(error))

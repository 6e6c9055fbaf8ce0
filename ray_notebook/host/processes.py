"""Identifies a process in a way that stays correct when its pid is reused."""

import os
import signal
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from ray_notebook.host.platform import boot_id, stored_boot_id


@dataclass(frozen=True)
class ProcessId:
    """The identity of one process: its pid, its start time, and the boot in which it started."""

    pid: int
    started: int
    boot_id: str

    @classmethod
    def of(cls, pid: int) -> Self | None:
        """Return the identity of the process that has this pid now, or None if there is none or it is a zombie."""
        started = _start_time(pid)
        return None if started is None else cls(pid, started, boot_id())

    @classmethod
    def current(cls) -> Self:
        """Return the identity of this process."""
        return cls(os.getpid(), _start_time(os.getpid()) or 0, boot_id())

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Return the identity that `to_dict` stored."""
        return cls(int(data["pid"]), int(data["started"]), stored_boot_id(str(data["boot_id"])))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return asdict(self)

    def alive(self) -> bool:
        """Return whether this process still runs. Another process with the same pid does not count."""
        return self == self.of(self.pid)

    def signal(self, number: int) -> bool:
        """Send a signal if this process still runs, and return whether it was sent."""
        if not self.alive():
            return False
        try:
            os.kill(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True


def stat_fields(pid: int) -> list[bytes]:
    """Return the fields of Linux's /proc/PID/stat that follow the process's name, which may itself hold spaces."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _start_time(pid: int) -> int | None:
    try:
        if sys.platform != "linux":
            process = psutil.Process(pid)
            # From 7.1 on, psutil's public time on macOS follows each correction of the clock since its import.
            is_shifted = sys.platform == "darwin" and psutil.version_info >= (7, 1)
            started = process._proc.create_time(monotonic=True) if is_shifted else process.create_time()
            return None if process.status() == psutil.STATUS_ZOMBIE else int(started * 100)
        # Ticks since boot, which unlike psutil's wall time do not move when the clock is set.
        fields = stat_fields(pid)
        return None if fields[0] in (b"Z", b"X") else int(fields[19])
    except (OSError, IndexError, psutil.Error):
        return None


def describe_exit(returncode: int) -> str:
    """Return a phrase for a `subprocess` return code, such as "was killed by SIGSEGV"."""
    if returncode >= 0:
        return f"exited with code {returncode}"
    try:
        return f"was killed by {signal.Signals(-returncode).name}"
    except ValueError:
        return f"was killed by signal {-returncode}"

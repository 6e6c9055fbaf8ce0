"""Reads the exit status of a process that is not a child of this one."""

import contextlib
import fcntl
import os
import struct
import time

from ray_notebook.host.processes import ProcessId, stat_fields

# From linux/pidfd.h, 6.15 and later.
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_INFO = struct.Struct("=Q52xi")


def returncode(process: ProcessId, pidfd: int | None) -> int | None:
    """Return the exit status as `subprocess` would, or None if Linux no longer has it."""
    status = _status_of_zombie(process)
    if status is None and pidfd is not None:
        status = _status_of_reaped(pidfd)
        if status is None:
            # The parent may be reaping it at this very moment.
            time.sleep(0.01)
            status = _status_of_reaped(pidfd)
    return None if status is None else os.waitstatus_to_exitcode(status)


def _status_of_zombie(process: ProcessId) -> int | None:
    with contextlib.suppress(OSError, IndexError, ValueError):
        fields = stat_fields(process.pid)
        # Linux shows 0 to a reader that it does not trust, so only root can believe a 0.
        if fields[0] == b"Z" and int(fields[19]) == process.started and (int(fields[49]) or not os.geteuid()):
            return int(fields[49])
    return None


def _status_of_reaped(pidfd: int) -> int | None:
    try:
        mask, status = _INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _INFO.pack(_PIDFD_INFO_EXIT, 0)))
    except OSError:
        return None
    return int(status) if mask & _PIDFD_INFO_EXIT else None

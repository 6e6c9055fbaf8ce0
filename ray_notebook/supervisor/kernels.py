"""Tracks the kernels and scripts that are attached to a cluster, and records how each kernel exits."""

import contextlib
import logging
import math
import os
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from ray_notebook.host.cgroups import Cgroups
from ray_notebook.host.exits import open_pidfd
from ray_notebook.host.limits import memory_usage, oom_kill_count
from ray_notebook.host.processes import ProcessId
from ray_notebook.monitor.snapshot import CheckpointInfo, NotebookInfo
from ray_notebook.recovery.exit_cause import Exit, ending_of
from ray_notebook.recovery.history import CheckpointReader
from ray_notebook.recovery.policy import AUTOMATIC_WITHIN_S, relation
from ray_notebook.recovery.runs import Run
from ray_notebook.supervisor import exits

_log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.25
# Linux counts the kill when it sends the signal, and a large process can take seconds to exit.
_OOM_WINDOW_S = 5.0
_COUNT_KILLS_EVERY_S = 2.0
_MAX_CRASHED = 20
_MARK_ALIVE_EVERY_S = 60


class _AttachedProcess:
    """One attached kernel or script, with the recent memory readings that help to explain its exit."""

    def __init__(self, process: ProcessId) -> None:
        self.process = process
        self.pidfd = open_pidfd(process)
        self.info = NotebookInfo(f"process {process.pid}", pid=process.pid)
        self.run: Run | None = None
        self.checkpoint: CheckpointReader | None = None
        self._unreadable = False
        self._marked_alive_at = time.monotonic()
        self._memory: deque[int] = deque(maxlen=4)
        self._memory_limit: int | None = None
        self._oom_kills: int | None = None
        self._oom_seen_at: float | None = None
        self._kills_counted_at = -math.inf
        self._handle: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._handle = psutil.Process(process.pid)
            script = next((word for word in self._handle.cmdline() if word.endswith(".py")), None)
            if script:
                self.info = replace(self.info, name=Path(script).name)

    def describe(self, job_id: str | None, identity: dict[str, Any] | None) -> None:
        """Store the process's Ray job id and, for a kernel, its notebook's name and its run."""
        self.info = replace(self.info, job_id=job_id)
        if identity is None:
            return
        self.info = replace(
            self.info, name=identity["name"], path=identity.get("path"), kernel_id=identity.get("kernel_id")
        )
        self.run = Run.read(Path(identity["run"])) if identity.get("run") else None
        self.checkpoint = CheckpointReader(self.run) if self.run else None
        self._memory_limit = memory_usage(Cgroups(Path(f"/proc/{self.process.pid}"))).limit
        self.look()

    def look(self, *, has_ended: bool = False) -> None:
        """Read the kernel's memory use and the count of out-of-memory kills, which cannot be read after it exits."""
        if self.run is None:
            return
        if time.monotonic() - self._marked_alive_at > _MARK_ALIVE_EVERY_S:
            # If this process is killed together with the kernel, this time is the best one known for the crash.
            self._marked_alive_at = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self.run.fault_log)
        with contextlib.suppress(psutil.Error):
            if self._handle and (resident := self._handle.memory_info().rss):
                self._memory.append(resident)
        if not has_ended and time.monotonic() - self._kills_counted_at < _COUNT_KILLS_EVERY_S:
            return
        self._kills_counted_at = time.monotonic()
        count = oom_kill_count(Path(self.run.oom_counter)) if self.run.oom_counter else None
        if count is not None:
            if self._oom_kills is not None and count > self._oom_kills:
                self._oom_seen_at = time.monotonic()
            self._oom_kills = count

    def read_checkpoint(self) -> CheckpointInfo | None:
        """Return the kernel's latest checkpoint, or None if it has none that this supervisor can read."""
        try:
            return self.checkpoint.read() if self.checkpoint else None
        except Exception:  # The kernel may run a newer release, which must not break every viewer's snapshot.
            if not self._unreadable:
                _log.exception("Cannot read the checkpoints of %s", self.info.name)
            self._unreadable = True
            return None

    def exit(self) -> Exit:
        """Return what is known about the exit of this process, which has just ended."""
        returncode = exits.returncode(self.process, self.pidfd)
        self.look(has_ended=True)
        oom = self._oom_seen_at is not None and time.monotonic() - self._oom_seen_at < _OOM_WINDOW_S
        return Exit(time.time(), returncode, max(self._memory, default=None), self._memory_limit, oom)


class KernelWatch:
    """The list of attached and recently crashed processes. Its thread wakes as soon as one of them ends."""

    def __init__(self) -> None:
        self.ops: dict[str, Callable[..., dict[str, Any]]] = {"attach": self._attach, "detach": self._detach}
        self._lock = threading.Lock()
        self._attached: dict[ProcessId, _AttachedProcess] = {}
        self._crashed: deque[_AttachedProcess] = deque(maxlen=_MAX_CRASHED)
        self._closing = False
        self._wake_read, self._wake_write = os.pipe()
        self._thread = threading.Thread(target=self._watch, name="kernel-watch", daemon=True)
        self._thread.start()

    def notebooks(self) -> list[NotebookInfo]:
        """Return the attached processes and the recently crashed kernels, each with its latest checkpoint."""
        with self._lock:
            known = [*self._attached.values(), *self._crashed]
        return [
            replace(kernel.info, checkpoint=kernel.read_checkpoint())
            for kernel in known
            if kernel.info.died_at is None or time.time() - kernel.info.died_at < AUTOMATIC_WITHIN_S
        ]

    def live(self, other_than: ProcessId | None = None) -> list[str]:
        """Return the names of the attached processes that are still running."""
        with self._lock:
            attached = list(self._attached.values())
        return [kernel.info.name for kernel in attached if kernel.process != other_than and kernel.process.alive()]

    def close(self) -> None:
        """Stop the watching thread. Calling this again does nothing."""
        with self._lock:
            if self._closing:
                return
            self._closing = True
            self._wake()
        self._thread.join(timeout=2)

    def _attach(
        self, process: dict[str, Any], job_id: str | None = None, identity: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        key = ProcessId.from_dict(process)
        with self._lock:
            if not self._closing:
                kernel = self._attached[key] = self._attached.get(key) or _AttachedProcess(key)
                self._wake()
                kernel.describe(job_id, identity)
                for dead in [dead for dead in self._crashed if _replaces(kernel, dead)]:
                    self._crashed.remove(dead)
        return {}

    def _detach(self, process: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            if self._attached.pop(ProcessId.from_dict(process), None) and not self._closing:
                self._wake()
        return {}

    def _wake(self) -> None:
        os.write(self._wake_write, b".")

    def _watch(self) -> None:
        # Only this thread closes a pidfd, so that none is closed while it is being waited on.
        watched: set[_AttachedProcess] = set()
        with selectors.DefaultSelector() as selector:
            selector.register(self._wake_read, selectors.EVENT_READ)
            while True:
                with self._lock:
                    closing = self._closing
                    wanted = set() if closing else set(self._attached.values())
                for kernel in wanted ^ watched:
                    if kernel.pidfd is not None and kernel in wanted:
                        selector.register(kernel.pidfd, selectors.EVENT_READ)
                    elif kernel.pidfd is not None:
                        selector.unregister(kernel.pidfd)
                        os.close(kernel.pidfd)
                watched = wanted
                if closing:
                    break
                ready = {key.fd for key, _ in selector.select(_LOOK_EVERY_S if watched else None)}
                if self._wake_read in ready:
                    os.read(self._wake_read, 4096)
                for kernel in watched:
                    ended = not kernel.process.alive() if kernel.pidfd is None else kernel.pidfd in ready
                    try:
                        (self._record_exit if ended else _AttachedProcess.look)(kernel)
                    except Exception:
                        _log.exception("Could not record the state of %s", kernel.info.name)
        os.close(self._wake_read)
        os.close(self._wake_write)

    def _record_exit(self, kernel: _AttachedProcess) -> None:
        with self._lock:
            if self._attached.pop(kernel.process, None) is None or kernel.run is None:
                return
        seen = kernel.exit()
        # The kernel may have written its last phase since it attached.
        run = Run.read(kernel.run.folder)
        if run is None:
            return
        try:
            seen.write(run.exit_file)
        except OSError as error:
            _log.warning("Cannot record how the kernel of %s ended: %s", kernel.info.name, error)
        ending = ending_of(run)
        _log.info("The kernel of %s %s", kernel.info.name, ending.phrase)
        if ending.is_crash:
            kernel.info = replace(kernel.info, state="crashed", death_cause=ending.phrase, died_at=ending.at)
            with self._lock:
                if not any(_replaces(other, kernel) for other in self._attached.values()):
                    self._crashed.append(kernel)


def _replaces(new: _AttachedProcess, dead: _AttachedProcess) -> bool:
    if new.info.kernel_id and new.info.kernel_id == dead.info.kernel_id:
        return True
    if new.run is None or dead.run is None or new.run.notebook.front_end == "batch":
        return False
    return relation(new.run.notebook, new.run.host, dead.run) is not None

"""Sends workers' output to their drivers from a thread, which saves a process and an import of Ray."""

import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray_notebook.engine import ended_logs
from ray_notebook.engine.log_noise import QuietPublisher
from ray_notebook.host.changes import FolderWatch
from ray_notebook.host.suppressed import logged

_log = logging.getLogger(__name__)

_WAIT_S = 2
_PRUNE_S = 30
_MAX_ENDED_LOGS = 200


def forward_logs(node: Any) -> None:
    """Run Ray's log monitor for `node` on a thread, until this process ends."""
    from ray._private.log_monitor import LogMonitor, is_proc_alive

    def forward() -> None:
        monitor = LogMonitor(
            node.node_ip_address,
            node.get_logs_dir_path(),
            node.get_gcs_client(),
            is_proc_alive,
            gcs_address=node.gcs_address,
        )
        if hasattr(monitor, "gcs_client"):
            monitor.gcs_client = QuietPublisher(monitor.gcs_client)
        if hasattr(monitor, "should_update_filenames"):
            monitor.should_update_filenames = _when_files_appear(node.get_logs_dir_path())
        if hasattr(monitor, "check_log_files_and_publish_updates"):
            monitor.check_log_files_and_publish_updates = _LogPoller(monitor).publish_or_wait
        while True:
            try:
                monitor.run()
            except Exception as error:
                print(f"Forwarding logs failed, and goes on: {error!r}", file=sys.stderr, flush=True)
                threading.Event().wait(5)

    threading.Thread(target=forward, name="log-monitor", daemon=True).start()


class _LogPoller:
    """Replaces the polling step of Ray's log monitor with one that waits for a change in the log folder.

    Ray 2.52 to 2.61 read every log ten times a second, and hold up to 200 of them open for workers that have ended.
    """

    def __init__(self, monitor: Any) -> None:
        self._monitor = monitor
        self._publish = monitor.check_log_files_and_publish_updates
        self._watch = FolderWatch(monitor.logs_dir)
        self._closed_at = self._pruned_at = time.monotonic()
        self._ending: set[str] = set()
        self._ended: deque[str] = deque()

    def publish_or_wait(self) -> bool:
        """Publish new lines, or wait for some. Always return True, so that Ray does not sleep as well."""
        if not self._publish():
            if time.monotonic() - self._closed_at > _WAIT_S:
                self._close_logs_of_ended_workers()
                self._closed_at = time.monotonic()
            if time.monotonic() - self._pruned_at > _PRUNE_S:
                ended_logs.prune(Path(self._monitor.logs_dir), self._monitor.is_proc_alive_fn)
                self._pruned_at = time.monotonic()
            time.sleep(0.05)
            self._watch.wait(_WAIT_S if self._ending else _PRUNE_S)
        return True

    def _close_logs_of_ended_workers(self) -> None:
        """Close the logs of workers that had already ended at the last call, and so have no lines left to send."""
        monitor, ended, self._ending = self._monitor, self._ending, set()
        for logs in (monitor.open_file_infos, monitor.closed_file_infos):
            for log in list(logs):
                if log.filename in ended:
                    logs.remove(log)
                    self._ended.append(log.filename)
                    if log.file_handle:
                        log.file_handle.close()
                elif isinstance(log.worker_pid, int) and not monitor.is_proc_alive_fn(log.worker_pid):
                    self._ending.add(log.filename)
        # Move old logs aside as Ray does, so that the search for new ones stays quick.
        while len(self._ended) > _MAX_ENDED_LOGS:
            path = Path(self._ended.popleft())
            with logged(_log, "moving an old log file", OSError):
                path.rename(path.parent / "old" / path.name)
                monitor.log_filenames.discard(str(path))


def _when_files_appear(folder: str) -> Callable[[float], bool]:
    """Return a test for whether `folder` may have new files. Ray would search it at every poll."""
    seen = 0

    def should_search(searched_at: float) -> bool:
        nonlocal seen
        before, seen = seen, os.stat(folder).st_mtime_ns
        # The folder's time is coarse, so two changes that are close together can have the same one.
        return seen != before or searched_at - seen / 1e9 < 0.1 or time.time() - searched_at > 5

    return should_search

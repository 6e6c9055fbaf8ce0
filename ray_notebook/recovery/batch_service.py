"""Has the cluster that a batch run started stop once nothing uses it."""

import logging

from ray_notebook.cluster import control
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.suppressed import logged
from ray_notebook.recovery.services import KernelService

_log = logging.getLogger(__name__)


class BatchRunService(KernelService):
    """Tells the supervisor that a batch run started its cluster. An `--idle-timeout` takes the place of that rule."""

    def ray_connected(self, *, ray_died: bool) -> None:
        """Ask for the stop, if the cluster is no older than this batch run's first start."""
        record = self.kernel.cluster()
        is_new = (record.started_at or 0) >= self.kernel.first_start_at
        if self.kernel.autosave.notebook.front_end == "batch" and is_new and "idle_timeout" not in record.options:
            with logged(_log, "asking for the cluster to stop after this batch run", RayNotebookError):
                control.call(record, "stop_when_unused")

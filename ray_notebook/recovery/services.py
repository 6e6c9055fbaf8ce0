"""The interface between the session and the parts of crash recovery that live in a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ray_notebook.recovery.cell_events import CellEvents, CellListener

if TYPE_CHECKING:
    from ray_notebook.checkpoints.reports import RestoreReport
    from ray_notebook.cluster.options import StartOptions
    from ray_notebook.cluster.records import ClusterRecord
    from ray_notebook.recovery.autosave import Autosave
    from ray_notebook.recovery.policy import Decision
    from ray_notebook.recovery.report import ReportSection
    from ray_notebook.recovery.runs import Run


@dataclass(frozen=True)
class KernelParts:
    """What every service may use."""

    shell: Any
    events: CellEvents
    autosave: "Autosave"
    cluster: "Callable[[], ClusterRecord]"
    """Returns the cluster as it was when the kernel last connected, or else the one that was asked for."""
    job_id: Callable[[], str | None]
    """Returns the Ray job id of the present connection."""
    first_start_at: float
    """When the kernel first asked for a cluster. The services are made later, while that starts."""


class KernelService(CellListener):
    """The base class of the parts that keep running work. Each method does nothing until it is overridden.

    A service lives from `%ray_start` to `%ray_stop`. It hears of a cell after the autosave does, and an error in one
    of its methods becomes a notice.
    """

    def __init__(self, kernel: KernelParts) -> None:
        self.kernel = kernel

    def configure(self, options: "StartOptions") -> None:
        """Apply the options of a `%ray_start`. Ray may not be imported yet, and a cell is running."""

    def ray_connected(self, *, ray_died: bool) -> None:
        """Handle a new connection to Ray. With `ray_died`, the Ray of the last connection ended, and not on request."""

    def ray_disconnecting(self) -> None:
        """Handle the coming end of the connection to Ray. The guard's thread may call this."""

    def before_restore(self, source: "Run") -> None:
        """Prepare for a restore from `source`, whether it is automatic or was asked for."""

    def after_restore(self, source: "Run", report: "RestoreReport") -> None:
        """Handle a finished restore from `source`. The service may add to `report`."""

    def report(self, decision: "Decision") -> "list[ReportSection]":
        """Return this service's part of the report on the last kernel. It is called once, after any restore."""
        return []

    def close(self) -> None:
        """Undo every change to the kernel."""

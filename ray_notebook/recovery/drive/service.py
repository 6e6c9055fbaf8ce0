"""The service that keeps the copier running while a kernel saves to a state folder on Drive."""

from ray_notebook.cluster.options import StartOptions
from ray_notebook.host import drive
from ray_notebook.recovery.cell_events import RunningCell
from ray_notebook.recovery.drive import client, status
from ray_notebook.recovery.faults import tell
from ray_notebook.recovery.policy import Decision
from ray_notebook.recovery.report import ReportSection
from ray_notebook.recovery.services import KernelParts, KernelService


class DriveCopies(KernelService):
    """Lists the runs on Drive at the start, and tells the user when copies to Drive fail."""

    def __init__(self, kernel: KernelParts) -> None:
        super().__init__(kernel)
        self._drive: drive.DriveFolder | None = None
        self._told = ""
        self._has_waited = False

    def configure(self, options: StartOptions) -> None:
        """Begin to copy if the state folder is on Drive."""
        before, self._drive = self._drive, None if options.no_state else drive.find(options.state_dir)
        if self._drive is not None and self._drive != before:
            client.list_runs(self._drive)
            client.start_copier(self._drive)

    def cell_started(self, cell: RunningCell) -> None:
        """Allow one save in this cell to wait for its copy, and start the copier again if it has ended."""
        self._has_waited = False
        if self._drive is not None:
            client.start_copier(self._drive)

    def cell_finished(self, cell: RunningCell, error: BaseException | None) -> None:
        """Say so if copies have begun to fail or work again."""
        if self._drive is None:
            return
        told, self._told = self._told, status.problem_of(self._drive)
        if self._told and self._told != told:
            tell(f"Variables are saved on this machine, but are not being copied to Drive, because {self._told}")
        elif told and not self._told:
            tell("Variables are being copied to Drive again.")

    def copy_now(self) -> None:
        """Copy what was just saved, and wait. A cell that saves again and again gets the usual pace after the first."""
        if self._drive is not None and not self._has_waited:
            self._has_waited = True
            client.copy_now(self._drive)

    def look_again(self) -> None:
        """List the runs on Drive again, since this machine drops its list of old ones."""
        if self._drive is not None:
            client.list_runs(self._drive)

    def report(self, decision: Decision) -> list[ReportSection]:
        """Say how old the variables on offer are if they come from Drive, or else how far behind their copy is."""
        if decision.source is not None:
            return [ReportSection(line) for line in status.describe(decision.source.run.folder)[:1]]
        line = status.other_notebooks(self._drive) if self._drive and decision.last is None else None
        return [ReportSection(line)] if line else []

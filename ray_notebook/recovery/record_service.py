"""Keeps the record of this kernel's run true to the options and the notebook that the kernel has now."""

from dataclasses import replace

from ray_notebook.cluster.options import StartOptions
from ray_notebook.recovery import history
from ray_notebook.recovery.cell_events import RunningCell
from ray_notebook.recovery.identity import identify
from ray_notebook.recovery.policy import Decision
from ray_notebook.recovery.report import ReportSection
from ray_notebook.recovery.services import KernelParts, KernelService
from ray_notebook.recovery.start_options import RecordedStart


class RecordService(KernelService):
    """Writes the kernel's cluster, its start options and its notebook's present path into the record of its run."""

    def __init__(self, kernel: KernelParts) -> None:
        super().__init__(kernel)
        self._chosen = StartOptions()
        self._start: RecordedStart | None = None

    def configure(self, options: StartOptions) -> None:
        """Record the options before Ray starts. A later `%ray_start` or `%ray_restart` keeps `--no-restore`."""
        self._chosen = replace(options, no_restore=options.no_restore or self._chosen.no_restore)
        record = self.kernel.cluster()
        is_running = record.is_active and record.name == options.name
        given = {name: value for name, value in vars(options).items() if value != getattr(StartOptions, name)}
        self._start = RecordedStart.of(self._chosen, options.name, record.options if is_running else given)
        self._write()

    def ray_connected(self, *, ray_died: bool) -> None:
        """Record the options that the cluster really has."""
        record = self.kernel.cluster()
        self._start = RecordedStart.of(self._chosen, record.name, record.options)
        self._write()

    def cell_started(self, cell: RunningCell) -> None:
        """Notice a rename or a move."""
        self._write()

    def cell_finished(self, cell: RunningCell, error: BaseException | None) -> None:
        """Notice a rename or a move, and complete the record of a run that could only be opened now."""
        self._write()

    def report(self, decision: Decision) -> list[ReportSection]:
        """Return a warning if the last kernel's runtime environment had parts that were not stored, nor given again."""
        last = decision.last
        earlier = history.start_of(last.run) if last and last.ending.is_crash else None
        if earlier is None or self._start is None:
            return []
        missing = tuple(name for name in earlier.left_out if name not in self._start.left_out)
        warning = replace(earlier, left_out=missing).warning
        return [ReportSection(warning, warning=True)] if warning else []

    def _write(self) -> None:
        autosave, notebook = self.kernel.autosave, identify(self.kernel.shell)
        if notebook.connection_file and notebook != autosave.notebook:
            autosave.update_record(notebook=notebook)
        if autosave.run is not None and autosave.run.start != self._start:
            autosave.update_record(start=self._start)

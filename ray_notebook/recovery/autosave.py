"""Saves one kernel's variables after each cell, and restores variables into it."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ray_notebook import checkpoints
from ray_notebook.checkpoints.reports import RestoreReport
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import paths, trust
from ray_notebook.host.platform import hostname
from ray_notebook.host.suppressed import log_error
from ray_notebook.recovery import history, policy, restoring, runs
from ray_notebook.recovery.cell_events import CellEvents, CellListener, RunningCell
from ray_notebook.recovery.drive import status as drive_status
from ray_notebook.recovery.earlier_states import EarlierState
from ray_notebook.recovery.faults import tell
from ray_notebook.recovery.identity import identify
from ray_notebook.recovery.open_run import OpenRun, SaveSettings
from ray_notebook.recovery.progress import progress_line
from ray_notebook.recovery.report import Recovery, ReportSection
from ray_notebook.recovery.runs import Run
from ray_notebook.recovery.services import KernelService

__all__ = ["Autosave", "NameChoices", "SaveSettings"]

_log = logging.getLogger(__name__)

_NO_STATE = "this kernel was started with --no-state. Run %ray_stop, then %ray_start."


@dataclass
class NameChoices:
    """The names that the user has given to `exclude` and `include`. They last as long as the kernel."""

    excluded: set[str] = field(default_factory=set)
    included: set[str] = field(default_factory=set)


class Autosave(CellListener):
    """Connects a kernel's cells to a `Checkpointer`, between `%ray_start` and `%ray_stop`.

    It opens a run for the settings that `configure` was given. If the folder cannot be written, it tries again after
    each cell, and any earlier run stays in use until then. `on_new_run` is called when such a later try succeeds.
    """

    def __init__(
        self,
        shell: Any,
        events: CellEvents,
        choices: NameChoices,
        services: Sequence[KernelService],
        on_new_run: Callable[[], None],
    ) -> None:
        self.notebook = identify(shell)
        self.settings = SaveSettings(runs.root_of(None), enabled=False, keep_actors=False)
        self._shell = shell
        self._events = events
        self._faults = events.faults
        self._choices = choices
        self._services = services
        self._on_new_run = on_new_run
        self._open: OpenRun | None = None
        self._problem: str | None = None
        """Why no run could be opened for the settings. It completes "..., because"."""
        self._retry = False
        self._needs_recovery = True
        self._needs_announcement = False
        self.last_cell_number: int | None = None
        self._just_forgot = False
        self._restores = restoring.RestoreHistory()

    @property
    def run(self) -> Run | None:
        """The run that this kernel holds. After `--no-state` it is no longer written, but still holds its actors."""
        return self._open.run if self._open else None

    @property
    def why_not_saving(self) -> str | None:
        """Why no variable is saved, which completes "..., because". None while saving works."""
        if self._saving:
            return None
        return self._problem if self.settings.enabled else _NO_STATE

    @property
    def excluded(self) -> frozenset[str]:
        """The names that are not saved, by the user's choice."""
        return self._open.checkpointer.excluded if self._open else frozenset(self._choices.excluded)

    @property
    def checkpointer(self) -> "checkpoints.Checkpointer | None":
        """What saves the variables, or None while they are not saved."""
        return self._saving.checkpointer if self._saving else None

    @property
    def _saving(self) -> OpenRun | None:
        current = self._open
        return current if current and current.run.ended_at is None else None

    def configure(self, settings: SaveSettings) -> None:
        """Start saving, or move to other settings. A folder that cannot be used is reported by `recover`."""
        if settings == self.settings and self._problem is None:
            return
        if settings.root != self.settings.root and self._open is None and self._restores.last is None:
            self._needs_recovery = True
        saving = self._saving
        if saving is not None:
            saving.flush()  # Nothing has changed yet if this wait is interrupted.
        self.settings, self._problem, self._retry = settings, None, False
        self._needs_announcement = settings.enabled
        if settings.enabled and not (saving and saving.settings == settings):
            self._open_run()
        elif saving and not settings.enabled:
            # The checkpointer stays open, because closing it would end the kept actors.
            saving.checkpointer.before_cell()
            saving.recorder.end("stopped")

    def close(self) -> None:
        """Stop saving, end the kept actors, and undo every change to the kernel. The checkpoints stay."""
        current, self._open, self._retry = self._open, None, False
        if current is None:
            return
        self._choices.excluded = set(current.checkpointer.excluded)
        self._choices.included = set(current.checkpointer.included)
        with self._faults.catching("finish saving"):
            try:
                current.flush()
            finally:
                current.recorder.close()
                current.recorder.end("stopped")
                current.checkpointer.close()
        _log.debug("Stopped saving")

    def recover(self, restore: bool) -> Recovery | None:
        """Report on the last kernel and restore what the rules allow, then say where variables are saved.

        Returns None if the user has been told all of this already.
        """
        if not self._needs_announcement:
            return None
        self._needs_announcement = False
        recovery = Recovery()
        self.ray_connected()
        if self._needs_recovery:
            self._needs_recovery = False
            recovery = self._recover_last_kernel(restore)
        saving = self._saving
        if saving is None:
            return recovery.with_warning(f"Variables are not being saved, because {self._problem}")
        root = saving.settings.root
        if self._problem:
            return recovery.with_warning(f"Variables are still saved in {root}, because {self._problem}")
        with self._faults.catching("clear out old checkpoints"):
            checkpoints.prune(root)
        if refusal := trust.admit(saving.run.folder):
            warning = refusal.message("nothing will be restored from there unasked")
            recovery = recovery.with_warning(f"{warning} Or choose another --state-dir.")
        return replace(recovery, notes=(*recovery.notes, _where_saved(root)))

    def identity(self) -> dict[str, Any]:
        """Return what the supervisor needs to list this kernel and to record its end."""
        return {
            "name": self.notebook.label,
            "path": self.notebook.path,
            "kernel_id": self.notebook.kernel_id,
            "run": str(self._saving.run.folder) if self._saving else None,
        }

    def update_record(self, **changes: Any) -> None:
        """Change fields of the run's record. The supervisor is told of a new `notebook`, as after a rename."""
        if self._open is not None:
            self._open.recorder.update(**changes)
        if "notebook" in changes:
            self.notebook = changes["notebook"]
            self._on_new_run()

    def require_saving(self) -> OpenRun:
        """Return the run that is being written, or raise with the reason why there is none."""
        self.retry()
        if self._saving is None:
            raise RayNotebookError(f"This kernel's variables are not being saved, because {self.why_not_saving}")
        return self._saving

    def go_back(
        self, find: Callable[[int], EarlierState], names: Sequence[str] | None, overwrite: bool
    ) -> RestoreReport:
        """Do what `OpenRun.go_back` does, and tell the services."""
        return self._after_restore(*self.require_saving().go_back(find, names, overwrite))

    def restore(self, source: Run, names: Sequence[str] | None = None, overwrite: bool = False) -> RestoreReport:
        """Restore the variables of `source`, or only `names`. What is left over is offered after the next crash."""
        saving = self._saving
        is_own = self.run is not None and self.run.folder == source.folder
        if not is_own and policy.relation(self.notebook, hostname(), source):
            self._restores.begin(source)
            self._record_restores()
        for service in self._services:
            with self._faults.catching("prepare to reuse running work"):
                service.before_restore(source)
        if saving is None:
            # Saving may begin later, and must not then write what the user has kept off the disk.
            self._exclude(history.excluded_names(source))
            report = restoring.restore_unsaved(source, self._shell.user_ns, names, overwrite)
            self._restores.finish(source, names)
            return self._after_restore(source, report)
        with saving.recorder.restoring():
            report = saving.restore(source, names, overwrite)
            self._restores.finish(source, names)
            self._record_restores()
        source.note_restored()
        return self._after_restore(source, report)

    def exclude(self, names: Collection[str]) -> None:
        """Stop saving these variables, and erase their copies in this kernel's run."""
        if not self.settings.enabled:
            self.require_saving()
        self._exclude(names)

    def include(self, names: Collection[str]) -> None:
        """Save these variables, even if they were excluded or look like credentials."""
        if not self.settings.enabled:
            self.require_saving()
        if self._open is not None:
            self._open.checkpointer.include(names)
        self._choices.included |= set(names)
        self._choices.excluded -= set(names)

    def forget(self) -> None:
        """Delete the checkpoints of this kernel's run. The running cell is not saved, and the next one is."""
        if self._open is not None:
            self._open.forget()
        self._just_forgot = True

    def retry(self) -> None:
        """Open the run that could not be opened before, if the folder now allows it."""
        if self._retry and self._open_run():
            tell(f"The state folder can be written now. {_where_saved(self.settings.root)}")
            self._on_new_run()

    def ray_connected(self) -> None:
        """Take back the signal handlers that connecting to Ray replaces."""
        if self._saving is not None:
            with self._faults.catching("watch for crashes"):
                self._saving.recorder.arm()

    def ray_reconnected(self) -> str | None:
        """Bring saved object refs back on a new connection, and say what was lost with the old one."""
        if self._saving is not None:
            with self._faults.catching("bring object refs back"):
                return self._saving.checkpointer.ray_reconnected()
        return None

    def ray_disconnecting(self) -> None:
        """Finish the saves that still need Ray. The guard's thread may call this."""
        saving = self._saving
        if saving is not None:
            with self._faults.catching("finish saving object refs"):
                saving.checkpointer.ray_disconnecting()

    def cell_started(self, cell: RunningCell) -> None:
        """Write down which cell is running, and pause background saving."""
        self._just_forgot = False
        if self._saving is not None:
            self._saving.recorder.cell_started(cell)
            with progress_line() as progress:  # This may wait for the last save, and be interrupted.
                self._saving.checkpointer.before_cell(progress)
            for notice in self._saving.checkpointer.notices():  # This cell may run for hours, or crash.
                tell(notice)

    def cell_finished(self, cell: RunningCell, error: BaseException | None) -> None:
        """Save the state that the cell left, and print the notices that are new."""
        self.last_cell_number = cell.number
        self.retry()
        saving = self._saving
        if saving is None:
            return
        if not self._just_forgot:
            saving.checkpointer.after_cell(cell.number, cell.source)
        saving.recorder.cell_finished()
        for notice in saving.checkpointer.notices():
            tell(notice)

    def before_change(self, *, idle: bool) -> None:
        """Have the next save read every variable, because no cell's text names what is about to change."""
        if self._saving is not None:
            if idle:
                self._saving.checkpointer.before_cell()
            self._saving.checkpointer.read_everything_next()

    def after_idle_change(self) -> None:
        """Save the change under the number of the last cell."""
        self.cell_finished(RunningCell(self.last_cell_number, ""), None)

    def _open_run(self) -> bool:
        """Open a run for the settings, hand any earlier run over to it, and return whether that worked."""
        earlier = self._open
        try:
            opened = OpenRun(self._shell, self._events, self.notebook, self.settings, lambda: self.last_cell_number)
        except Exception as error:  # Ray is still worth starting.
            self._note_problem(error)
            return False
        self._open, self._problem, self._retry = opened, None, False
        if earlier is None:
            opened.checkpointer.include(self._choices.included)
            opened.checkpointer.exclude(self._choices.excluded)
        else:
            earlier.recorder.close()
            earlier.recorder.end("stopped")
            earlier.checkpointer.hand_over(opened.checkpointer)
        if not self._needs_recovery:
            opened.recorder.update(phase="running")
            self._record_restores()
        opened.recorder.arm()
        if self._events.running is not None:
            self.cell_started(self._events.running)
        _log.debug("Started saving in %s", opened.run.folder)
        return True

    def _note_problem(self, error: Exception) -> None:
        cause = error.__cause__ or error
        if not self._retry:
            log_error(_log, "opening a run", cause)
        self._retry = isinstance(cause, OSError)
        if isinstance(cause, OSError):
            self._problem = (
                f"{self.settings.root} cannot be written ({cause.strerror}). It is tried again after each cell. "
                "Mend that, or run %ray_start --state-dir with a folder that you can write."
            )
        else:
            self._problem = f"of this: {error}"

    def _recover_last_kernel(self, restore: bool) -> Recovery:
        try:
            with self._faults.catching("look for saved variables"):
                return restoring.recover_last_kernel(
                    self.notebook, self.settings.root, self._shell.user_ns, restore, self.restore, self._service_reports
                )
        except KeyboardInterrupt:
            tell("The restore was interrupted. Run %ray_state restore to finish it.")
            raise
        finally:
            if self._saving is not None and self._saving.run.phase == "starting":
                self._saving.recorder.update(phase="running")
        return Recovery()

    def _service_reports(self, decision: policy.Decision) -> list[ReportSection]:
        sections = []
        for service in self._services:
            with self._faults.catching("report on running work"):
                sections += service.report(decision)
        return sections

    def _after_restore(self, source: Run, report: RestoreReport) -> RestoreReport:
        for service in self._services:
            with self._faults.catching("note what was restored"):
                service.after_restore(source, report)
        return report

    def _record_restores(self) -> None:
        if self._saving is not None:
            restores = self._restores
            self._saving.recorder.update(restored_from=restores.last, partly_restored=dict(restores.partial))

    def _exclude(self, names: Collection[str]) -> None:
        if self._open is not None:
            self._open.checkpointer.exclude(names)
        self._choices.excluded |= set(names)
        self._choices.included -= set(names)


def _where_saved(root: Path) -> str:
    here = f"Variables are saved after each cell in {paths.with_tilde(root)}; %ray_state lists them."
    return drive_status.where_saved(root) or here

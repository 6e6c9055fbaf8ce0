"""Saves one kernel's variables after each cell, and restores variables into it."""

import logging
import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ray_notebook import checkpoints
from ray_notebook.checkpoints.reports import Cell, Progress, RestoreReport, Summary
from ray_notebook.checkpoints.storage import committing, manifest
from ray_notebook.engine import compat
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import paths, trust
from ray_notebook.host.limits import oom_counter_file
from ray_notebook.host.platform import hostname
from ray_notebook.host.suppressed import log_error
from ray_notebook.recovery import history, named_snapshots, policy, restoring, runs
from ray_notebook.recovery.cell_events import CellEvents, CellListener, RunningCell
from ray_notebook.recovery.drive import status as drive_status
from ray_notebook.recovery.earlier_states import EarlierState, is_this_kernels
from ray_notebook.recovery.faults import tell
from ray_notebook.recovery.identity import identify
from ray_notebook.recovery.last_cell import LastCell, excerpt
from ray_notebook.recovery.progress import progress_line
from ray_notebook.recovery.report import Recovery, ReportSection
from ray_notebook.recovery.run_recorder import RunRecorder
from ray_notebook.recovery.runs import Run
from ray_notebook.recovery.services import KernelService

_log = logging.getLogger(__name__)

_NO_STATE = "this kernel was started with --no-state. Run %ray_stop, then %ray_start."
_ONLY_A_SAVE = re.compile(r"%?ray_state\s+(save|export)\b.*|(ray_notebook\.)?state\.(save|export_file)\([^()]*\)")
_ONLY_A_RESTORE = re.compile(r"%?ray_state\s+restore\b.*|(ray_notebook\.)?state\.restore\([^()]*\)")


@dataclass(frozen=True)
class SaveSettings:
    """The options of `%ray_start` that concern saving."""

    root: Path
    enabled: bool
    keep_actors: bool | None


@dataclass
class NameChoices:
    """The names that the user has given to `exclude` and `include`. They last as long as the kernel."""

    excluded: set[str] = field(default_factory=set)
    included: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _OpenRun:
    """The run that this kernel writes, and the settings with which it was opened."""

    recorder: RunRecorder
    checkpointer: "checkpoints.Checkpointer"
    settings: SaveSettings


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
        self._open: _OpenRun | None = None
        self._problem: str | None = None
        """Why no run could be opened for the settings. It completes "..., because"."""
        self._retry = False
        self._needs_recovery = True
        self._needs_announcement = False
        self.last_cell_number: int | None = None
        self._just_forgot = False
        self._restores = restoring.RestoreHistory()
        self._undoable_restore: RestoreReport | None = None

    @property
    def run(self) -> Run | None:
        """The run that this kernel holds. After `--no-state` it is no longer written, but still holds its actors."""
        return self._open.recorder.run if self._open else None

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
    def _saving(self) -> _OpenRun | None:
        current = self._open
        return current if current and current.recorder.run.ended_at is None else None

    def configure(self, settings: SaveSettings) -> None:
        """Start saving, or move to other settings. A folder that cannot be used is reported by `recover`."""
        if settings == self.settings and self._problem is None:
            return
        if settings.root != self.settings.root and self._open is None and self._restores.last is None:
            self._needs_recovery = True
        saving = self._saving
        if saving is not None:
            self._flush(saving)  # Nothing has changed yet if this wait is interrupted.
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
                self._flush(current)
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
        if refusal := trust.admit(saving.recorder.run.folder):
            warning = refusal.message("nothing will be restored from there unasked")
            recovery = recovery.with_warning(f"{warning} Or choose another --state-dir.")
        return replace(recovery, notes=(*recovery.notes, _where_saved(root)))

    def identity(self) -> dict[str, Any]:
        """Return what the supervisor needs to list this kernel and to record its end."""
        return {
            "name": self.notebook.label,
            "path": self.notebook.path,
            "kernel_id": self.notebook.kernel_id,
            "run": str(self._saving.recorder.run.folder) if self._saving else None,
        }

    def update_record(self, **changes: Any) -> None:
        """Change fields of the run's record. The supervisor is told of a new `notebook`, as after a rename."""
        if self._open is not None:
            self._open.recorder.update(**changes)
        if "notebook" in changes:
            self.notebook = changes["notebook"]
            self._on_new_run()

    def flush(self) -> None:
        """Wait for the saves that have begun."""
        self._flush(self._require_saving())

    def status(self) -> Summary | None:
        """Wait for the saves that have begun, and return what the newest checkpoint holds."""
        saving = self._require_saving()
        self._flush(saving)
        with progress_line() as progress:
            return saving.checkpointer.status(progress)

    def save(self) -> Summary:
        """Read every variable and save it now. Inside a cell that does more, the save is labelled as during it."""
        checkpointer, cell = self._require_saving().checkpointer, self._events.running
        during = _so_far(cell) if cell is not None and not _is_only(_ONLY_A_SAVE, cell.source) else None
        with progress_line() as progress:
            return checkpointer.save(progress, during=during)

    def make_snapshot(self, name: str) -> None:
        """Keep the newest checkpoint under a name."""
        saving = self._require_saving()
        with progress_line() as progress, saving.checkpointer.paused(progress):
            named_snapshots.create(saving.recorder.run, name, progress)

    def go_back(
        self, find: Callable[[int], EarlierState], names: Sequence[str] | None, overwrite: bool
    ) -> RestoreReport:
        """Save the variables, and then make them, or `names`, what they were in an earlier state.

        `find` is given the number of this kernel's last finished cell, and returns that state.
        """
        saving, cell = self._require_saving(), self._events.running
        checkpointer = saving.checkpointer
        with progress_line() as progress, checkpointer.paused(progress):
            self._catch_up(checkpointer, progress)
            state = find(cell.number - 1 if cell and cell.number else self._shell.execution_count - 1)
            if unknown := sorted(set(names or ()) - set(state.checkpoint.names())):
                raise RayNotebookError(
                    f"There is no variable named {', '.join(unknown)} in {state.title}. "
                    f"%ray_state history {unknown[0]} lists where there is."
                )
            is_own = is_this_kernels(state.run)
            with saving.recorder.restoring():
                report = checkpointer.go_back(
                    state.folder, state.checkpoint, names, overwrite, progress, of_other_kernel=not is_own
                )
        undo = ["To take this back, run %ray_state undo."] if report.restored or report.removed else []
        report.notes = [*state.notes, *report.notes, *undo]
        return self._after_restore(saving.recorder.run if is_own else state.run, report)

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
        with saving.recorder.restoring(), progress_line() as progress:
            report = saving.checkpointer.restore(source.folder, names, overwrite, progress)
            self._restores.finish(source, names)
            self._record_restores()
        source.note_restored()
        self._undoable_restore = report
        return self._after_restore(source, report)

    def undo(self) -> RestoreReport:
        """Take back the last change to the variables."""
        saving, restored, namespace = self._require_saving(), self._undoable_restore, self._shell.user_ns
        with saving.recorder.restoring(), progress_line() as progress:
            if saving.checkpointer.has_just_gone_back:
                self._catch_up(saving.checkpointer, progress)
            saving.checkpointer.flush(progress=progress)
            changes = [item.changed for item in manifest.listing(saving.recorder.run.folder)]
            if restored is None or any(changes[1:]):
                return saving.checkpointer.undo(progress)
        # The only change so far is the restore in this kernel's first cell, and no checkpoint precedes it.
        self._undoable_restore = None
        names = [variable.name for variable in restored.restored if variable.name in namespace]
        for name in names:
            del namespace[name]
        return RestoreReport(restored.cell, restored.saved_at, removed=names)

    def exclude(self, names: Collection[str]) -> None:
        """Stop saving these variables, and erase their copies in this kernel's run."""
        if not self.settings.enabled:
            self._require_saving()
        self._exclude(names)

    def include(self, names: Collection[str]) -> None:
        """Save these variables, even if they were excluded or look like credentials."""
        if not self.settings.enabled:
            self._require_saving()
        if self._open is not None:
            self._open.checkpointer.include(names)
        self._choices.included |= set(names)
        self._choices.excluded -= set(names)

    def forget(self) -> None:
        """Delete the checkpoints of this kernel's run. The running cell is not saved, and the next one is."""
        if self._open is not None:
            self._open.checkpointer.forget()
        self._just_forgot = True
        self._undoable_restore = None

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
            opened = self._create_run()
        except Exception as error:  # Ray is still worth starting.
            self._note_problem(error)
            return False
        self._open, self._problem, self._retry, self._undoable_restore = opened, None, False, None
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
        _log.debug("Started saving in %s", opened.recorder.run.folder)
        return True

    def _create_run(self) -> _OpenRun:
        # Importing the checkpointer imports cloudpickle, and only an imported library is checked.
        from ray_notebook.checkpoints.checkpointer import Checkpointer

        for library in ("IPython", "ipykernel", "cloudpickle"):
            compat.check_and_print(library)
        shell, settings = self._shell, self.settings
        committing.make_room(settings.root, 0)
        run = runs.create(settings.root, self.notebook, oom_counter_file())
        recorder = None
        try:
            recorder = RunRecorder(shell, run, on_exit=lambda: checkpointer.close())
            checkpointer = Checkpointer(
                run.folder,
                shell.user_ns,
                root=settings.root,
                hidden=lambda: shell.user_ns_hidden,
                keep_actors=bool(settings.keep_actors),
            )
        except BaseException:
            if recorder is not None:
                recorder.close()
            run.abandon()
            raise
        return _OpenRun(recorder, checkpointer, settings)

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
            if self._saving is not None and self._saving.recorder.run.phase == "starting":
                self._saving.recorder.update(phase="running")
        return Recovery()

    def _service_reports(self, decision: policy.Decision) -> list[ReportSection]:
        sections = []
        for service in self._services:
            with self._faults.catching("report on running work"):
                sections += service.report(decision)
        return sections

    def _catch_up(self, checkpointer: "checkpoints.Checkpointer", progress: Progress | None) -> None:
        """Make sure that the newest checkpoint has the variables as they are now, even in the middle of a cell."""
        if (cell := self._events.running) is None:
            checkpointer.catch_up(Cell(self.last_cell_number, "", time.time()), "", may_have_changed=True)
        else:
            does_more = not _is_only(_ONLY_A_RESTORE, cell.source)
            checkpointer.catch_up(_so_far(cell), cell.source, may_have_changed=does_more, progress=progress)

    def _after_restore(self, source: Run, report: RestoreReport) -> RestoreReport:
        for service in self._services:
            with self._faults.catching("find what can be rebuilt"):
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

    def _require_saving(self) -> _OpenRun:
        self.retry()
        if self._saving is None:
            raise RayNotebookError(f"This kernel's variables are not being saved, because {self.why_not_saving}")
        return self._saving

    @staticmethod
    def _flush(current: _OpenRun) -> None:
        with progress_line() as progress:
            current.checkpointer.flush(progress=progress)


def _where_saved(root: Path) -> str:
    here = f"Variables are saved after each cell in {paths.with_tilde(root)}; %ray_state lists them."
    return drive_status.where_saved(root) or here


def _so_far(cell: RunningCell) -> Cell:
    return Cell(cell.number, LastCell(cell.number, excerpt(cell.source)).title, time.time(), finished=False)


def _is_only(command: re.Pattern[str], source: str) -> bool:
    """Return whether a cell is one `command`, so that the variables are still as the last cell left them."""
    code = "\n".join(line.partition("#")[0] for line in source.splitlines())
    return command.fullmatch(code.strip()) is not None

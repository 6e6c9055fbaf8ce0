"""The run that this kernel writes, and the commands that work on its checkpoints."""

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints.reports import Cell, Progress, RestoreReport, Summary
from ray_notebook.checkpoints.storage import committing, manifest
from ray_notebook.engine import compat
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.limits import oom_counter_file
from ray_notebook.recovery import named_snapshots, runs
from ray_notebook.recovery.cell_events import CellEvents, RunningCell
from ray_notebook.recovery.earlier_states import EarlierState, is_this_kernels
from ray_notebook.recovery.last_cell import title_of
from ray_notebook.recovery.notebook import Notebook
from ray_notebook.recovery.progress import progress_line
from ray_notebook.recovery.run_recorder import RunRecorder
from ray_notebook.recovery.runs import Run

_ONLY_A_SAVE = re.compile(r"%?ray_state\s+(save|export)\b.*|(ray_notebook\.)?state\.(save|export_file)\([^()]*\)")
_ONLY_A_RESTORE = re.compile(r"%?ray_state\s+restore\b.*|(ray_notebook\.)?state\.restore\([^()]*\)")


@dataclass(frozen=True)
class SaveSettings:
    """The options of `%ray_start` that concern saving."""

    root: Path
    enabled: bool
    keep_actors: bool | None


class OpenRun:
    """A new run, with the recorder that writes its record and the checkpointer that saves its variables.

    `last_cell_number` returns the number of the last cell that has ended.
    """

    def __init__(
        self,
        shell: Any,
        events: CellEvents,
        notebook: Notebook,
        settings: SaveSettings,
        last_cell_number: Callable[[], int | None],
    ) -> None:
        # Importing the checkpointer imports cloudpickle, and only an imported library is checked.
        from ray_notebook.checkpoints.checkpointer import Checkpointer

        for library in ("IPython", "ipykernel", "cloudpickle"):
            compat.check_and_print(library)
        self.settings = settings
        self._shell, self._events, self._last_cell_number = shell, events, last_cell_number
        self._undoable_restore: RestoreReport | None = None
        committing.make_room(settings.root, 0)
        run = runs.create(settings.root, notebook, oom_counter_file())
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(run.abandon)
            self.recorder = RunRecorder(shell, run, on_exit=lambda: self.checkpointer.close())
            on_failure.callback(self.recorder.close)
            self.checkpointer: Checkpointer = Checkpointer(
                run.folder,
                shell.user_ns,
                root=settings.root,
                hidden=lambda: shell.user_ns_hidden,
                keep_actors=bool(settings.keep_actors),
            )
            on_failure.pop_all()

    @property
    def run(self) -> Run:
        """The run's record, as it is now."""
        return self.recorder.run

    def flush(self) -> None:
        """Wait for the saves that have begun."""
        with progress_line() as progress:
            self.checkpointer.flush(progress=progress)

    def status(self) -> Summary | None:
        """Wait for the saves that have begun, and return what the newest checkpoint holds."""
        self.flush()
        with progress_line() as progress:
            return self.checkpointer.status(progress)

    def save(self) -> Summary:
        """Read every variable and save it now. Inside a cell that does more, the save is labelled as during it."""
        cell = self._events.running
        during = _so_far(cell) if cell is not None and not _is_only(_ONLY_A_SAVE, cell.source) else None
        with progress_line() as progress:
            return self.checkpointer.save(progress, during=during)

    def make_snapshot(self, name: str) -> None:
        """Keep the newest checkpoint under a name."""
        with progress_line() as progress, self.checkpointer.paused(progress):
            named_snapshots.create(self.run, name, progress)

    def restore(self, source: Run, names: Sequence[str] | None, overwrite: bool) -> RestoreReport:
        """Restore the newest variables of `source`, or only `names`."""
        with progress_line() as progress:
            self._undoable_restore = self.checkpointer.restore(source.folder, names, overwrite, progress)
        return self._undoable_restore

    def go_back(
        self, find: Callable[[int], EarlierState], names: Sequence[str] | None, overwrite: bool
    ) -> tuple[Run, RestoreReport]:
        """Save the variables, and then make them, or `names`, what they were in an earlier state. Return its run too.

        `find` is given the number of this kernel's last finished cell, and returns that state.
        """
        cell = self._events.running
        with progress_line() as progress, self.checkpointer.paused(progress):
            self._catch_up(progress)
            state = find(cell.number - 1 if cell and cell.number else self._shell.execution_count - 1)
            if unknown := sorted(set(names or ()) - set(state.checkpoint.names())):
                raise RayNotebookError(
                    f"There is no variable named {', '.join(unknown)} in {state.title}. "
                    f"%ray_state history {unknown[0]} lists where there is."
                )
            is_own = is_this_kernels(state.run)
            with self.recorder.restoring():
                report = self.checkpointer.go_back(
                    state.folder, state.checkpoint, names, overwrite, progress, of_other_kernel=not is_own
                )
        undo = ["To take this back, run %ray_state undo."] if report.restored or report.removed else []
        report.notes = [*state.notes, *report.notes, *undo]
        return self.run if is_own else state.run, report

    def undo(self) -> RestoreReport:
        """Take back the last change to the variables."""
        restored, namespace = self._undoable_restore, self._shell.user_ns
        with self.recorder.restoring(), progress_line() as progress:
            if self.checkpointer.has_just_gone_back:
                self._catch_up(progress)
            self.checkpointer.flush(progress=progress)
            if restored is None or any(item.changed for item in manifest.listing(self.run.folder)[1:]):
                return self.checkpointer.undo(progress)
        # The only change so far is the restore in this kernel's first cell, and no checkpoint precedes it.
        self._undoable_restore = None
        names = [variable.name for variable in restored.restored if variable.name in namespace]
        for name in names:
            del namespace[name]
        return RestoreReport(restored.cell, restored.saved_at, removed=names)

    def forget(self) -> None:
        """Delete the checkpoints."""
        self.checkpointer.forget()
        self._undoable_restore = None

    def _catch_up(self, progress: Progress) -> None:
        """Make sure that the newest checkpoint has the variables as they are now, even in the middle of a cell."""
        if (cell := self._events.running) is None:
            self.checkpointer.catch_up(Cell(self._last_cell_number(), "", time.time()), "", may_have_changed=True)
        else:
            does_more = not _is_only(_ONLY_A_RESTORE, cell.source)
            self.checkpointer.catch_up(_so_far(cell), cell.source, may_have_changed=does_more, progress=progress)


def _so_far(cell: RunningCell) -> Cell:
    return Cell(cell.number, title_of(cell.source), time.time(), finished=False)


def _is_only(command: re.Pattern[str], source: str) -> bool:
    """Return whether a cell is one `command`, so that the variables are still as the last cell left them."""
    code = "\n".join(line.partition("#")[0] for line in source.splitlines())
    return command.fullmatch(code.strip()) is not None

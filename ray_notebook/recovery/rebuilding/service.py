"""Records the statements of a kernel's cells, reports on what a restore lacks, and rebuilds that on request."""

import functools
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints import caveats
from ray_notebook.checkpoints.reports import RestoreReport, Variable
from ray_notebook.checkpoints.save import changes
from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.checkpoints.storage import manifest
from ray_notebook.host.records import NewerFormatError
from ray_notebook.host.suppressed import log_error, logged
from ray_notebook.recovery import last_cell
from ray_notebook.recovery.cell_events import RunningCell
from ray_notebook.recovery.last_cell import LastCell
from ray_notebook.recovery.rebuilding import cell_text, messages, record, withholding
from ray_notebook.recovery.rebuilding.command import Rebuild
from ray_notebook.recovery.rebuilding.log import StatementLog
from ray_notebook.recovery.rebuilding.plan import Planner
from ray_notebook.recovery.rebuilding.record import Statement
from ray_notebook.recovery.runs import Run
from ray_notebook.recovery.services import KernelParts, KernelService

_MOST_EARLIER_CELLS = 300

_log = logging.getLogger(__name__)


class RebuildService(KernelService):
    """Connects one kernel's cells and restores to its `StatementLog`, and keeps that in the run's folder."""

    def __init__(self, kernel: KernelParts) -> None:
        super().__init__(kernel)
        self._shell = kernel.shell
        self._statements = _log_of(kernel.shell)
        self._written_to: Path | None = None
        self._continued: str | None = None  # The crashed cell that the running one has resumed.
        self._just_forgot = False
        self._crashed: LastCell | None = None  # The cell that the restored kernel was running.
        with kernel.events.faults.catching("note the statements of earlier cells"):
            self._add_earlier_cells()

    def cell_continued(self, source: str, run_id: str, saved_at: float) -> None:
        """Note the crashed cell, whose statements were never recorded."""
        self._continued, self._crashed = source, None

    def cell_finished(self, cell: RunningCell, error: BaseException | None) -> None:
        """Record the statements of the cell."""
        continued, self._continued = self._continued, None
        forgot, self._just_forgot = self._just_forgot, False
        with self.kernel.events.faults.catching("note the statements of this cell"):
            parts = cell_text.of_cell(self._shell, cell.source, cell_text.failed_lines(error, self._shell.user_ns))
            if continued is not None:
                parts += cell_text.of_cell(self._shell, continued, [] if error is None else [0])
            self._add(cell.number, [] if forgot else parts)

    def after_idle_change(self) -> None:
        """Record which variables a job has bound."""
        self._add(None, [])

    def after_restore(self, source: Run, report: RestoreReport) -> None:
        """Take over the statements of `source`, and add to the report where each missing thing came from."""
        log, own = self._statements, self.kernel.autosave.run
        if own and own.folder == source.folder:
            return
        # A value that has replaced another of this kernel's is not the one that this kernel's statements made.
        new = [each for each in report.restored if log.is_new(each.name)]
        log.accept(each.name for each in new)
        log.exclude(self.kernel.autosave.excluded)
        kernel, until_then = self._inherit(source, report, new)
        self._crashed = last_cell.read(source.cell_file)
        self._write([])
        planner = Planner(log.record, log.present())
        histories = {name: history for name in log.missing() if (history := planner.history(name))}
        pending = planner.pending()
        in_part = [each.name for each in new if caveats.lacks_a_part(each.caveat) and each.name not in histories]
        report.origins = [
            *((name, messages.origin(history)) for name, history in histories.items()),
            *((package, messages.module_origin(statements)) for package, statements in pending.items()),
            *((name, messages.part_origin(name, history)) for name in in_part if (history := planner.history(name))),
        ]
        for name, history in histories.items():
            if later := [each for each in history if each.kernel == kernel and each.key not in until_then]:
                report.notes.append(messages.goes_further(name, later))
        if any(statements[0].text for statements in (*histories.values(), *pending.values())):
            report.notes.insert(0, messages.NEXT_STEP)

    def rebuild(self, names: Sequence[str], *, overwrite: bool) -> None:
        """Show and run the statements that make `names`, or all that is missing."""
        __tracebackhide__ = True
        self._statements.exclude(self.kernel.autosave.excluded)
        Rebuild(self.kernel, self._statements, self._crashed).run(names, overwrite=overwrite)

    def withhold(self) -> None:
        """Erase the statements about the variables that are excluded now."""
        self._statements.exclude(self.kernel.autosave.excluded)
        self._write([])

    def forget(self) -> None:
        """Erase every statement. Those of the running cell are not recorded either."""
        self._just_forgot = self.kernel.events.running is not None
        self._statements.clear()
        if run := self.kernel.autosave.run:
            (run.folder / record.FILE).unlink(missing_ok=True)

    def _add(self, number: int | None, parts: list[cell_text.CellStatement]) -> None:
        log = self._statements
        log.exclude(self.kernel.autosave.excluded)
        lost = len(log.record.lost)
        added = log.add_cell(number, parts)
        if log.record.statements or lost:
            self._write(added, lost_changed=lost != len(log.record.lost))

    def _add_earlier_cells(self) -> None:
        """Record the cells that ran before `%ray_start`. Only IPython 9 tells which of them raised."""
        log, history, running_cell = self._statements, self._shell.history_manager, self.kernel.events.running
        cells = list(enumerate(history.input_hist_raw))[
            log.last_cell + 1 : running_cell.number if running_cell else None
        ]
        log.exclude(self.kernel.autosave.excluded)
        for number, source in cells[-_MOST_EARLIER_CELLS:]:
            failed_at = [0] if number in getattr(history, "exceptions", ()) else []
            log.add_cell(number, cell_text.of_cell(self._shell, source, failed_at), is_latest=False)
        log.accept(name for each in log.record.statements for name in each.binds)

    def _write(self, added: list[Statement], *, lost_changed: bool = False) -> None:
        checkpointer, log = self.kernel.autosave.checkpointer, self._statements
        if checkpointer is None:
            self._written_to = None
            return
        folder, earlier, self._written_to = checkpointer.folder, self._written_to, None
        try:
            if log.was_rewritten or folder != earlier or not (folder / record.FILE).exists():
                record.write(folder, log.record)
            elif added or lost_changed:
                record.append(folder, added, log.record.lost)
        except OSError as error:  # The saver tells the user of a full disk, and the next cell writes all again.
            log_error(_log, "writing the statements", error)
            with logged(_log, "deleting an incomplete record of statements", OSError):
                (folder / record.FILE).unlink(missing_ok=True)
            return
        self._written_to, log.was_rewritten = folder, False

    def _inherit(self, source: Run, report: RestoreReport, new: list[Variable]) -> tuple[str, set[tuple[str, int]]]:
        """Take over the statements that had run at the restored state. Return their kernel, and their keys."""
        log, lost = self._statements, {each.name for each in report.lost if not each.quiet}
        try:
            earlier = record.read(source.folder) or record.Record("")
        except (ValueError, OSError, NewerFormatError) as error:
            log_error(_log, "reading the statements of an earlier run", error)
            why = error if isinstance(error, NewerFormatError) else "The record of its statements cannot be read."
            report.notes.append(f"Nothing from that run can be rebuilt. {why}")
            earlier = record.Record("")
        last = report.cell.count

        def is_restored(cell: int | None) -> bool:
            return last is None or cell is None or cell < last + report.cell.finished

        statements = [each for each in earlier.statements if each.kernel != earlier.kernel or is_restored(each.cell)]
        changed = {
            name: cell
            for name, cell in changes.noted_in(manifest.newest(source.folder)).items()
            if is_restored(cell + 1)
        }
        statements = log.observations(statements, earlier.kernel, changed)
        log.incomplete |= {
            each.name for each in new if each.name in earlier.lost or _only_lacks_actors(each, statements)
        }
        log.inherit(statements, lost | earlier.lost | log.incomplete)
        return earlier.kernel, {each.key for each in statements}


def withhold_in(folder: Path, names: Collection[str]) -> None:
    """Erase the statements about these variables from a run that has ended. A file that cannot be read is deleted."""
    try:
        stored = record.read(folder)
    except (ValueError, NewerFormatError):
        (folder / record.FILE).unlink(missing_ok=True)
        return
    if stored is not None:
        statements = [withholding.without_excluded(each, names) for each in stored.statements]
        if statements != stored.statements:
            record.write(folder, replace(stored, statements=statements))


def _only_lacks_actors(variable: Variable, statements: list[Statement]) -> bool:
    """Say whether a variable's actors have ended, and its statements account for all else that it holds."""
    if not caveats.lacks_actors(variable.caveat):
        return False
    last = next((each for each in reversed(statements) if variable.name in each.affects), None)
    is_container = variable.type in ("list", "tuple", "dict", "set")
    return variable.type == "ActorPool" or (is_container and last is not None and not last.is_observation)


@functools.cache
def _log_of(shell: Any) -> StatementLog:
    """Return the log of a shell. It outlives `%ray_stop`, as the variables do."""
    return StatementLog(Variables(shell.user_ns, lambda: shell.user_ns_hidden))

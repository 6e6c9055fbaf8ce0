"""Saves a kernel's running cells, and offers and resumes the one that a crash cut short."""

import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ray_notebook import checkpoints
from ray_notebook.checkpoints.devices import health
from ray_notebook.checkpoints.reports import Cell, RestoreReport
from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import trust
from ray_notebook.host.text import printable
from ray_notebook.recovery.cell_events import RunningCell
from ray_notebook.recovery.drive import client as drive
from ray_notebook.recovery.faults import tell
from ray_notebook.recovery.last_cell import cell_name, title_of
from ray_notebook.recovery.loops import later_changes, offers, resuming, saved_cell
from ray_notebook.recovery.loops.cell_code import digest_of
from ray_notebook.recovery.loops.later_changes import LaterChanges
from ray_notebook.recovery.loops.offers import ResumeOffer
from ray_notebook.recovery.loops.resuming import Resumption, listed
from ray_notebook.recovery.loops.saved_cell import SavedCell
from ray_notebook.recovery.loops.saver import SaveTarget
from ray_notebook.recovery.loops.shell_cell import ShellCell
from ray_notebook.recovery.policy import Decision
from ray_notebook.recovery.progress import progress_line
from ray_notebook.recovery.report import ReportSection
from ray_notebook.recovery.runs import Run
from ray_notebook.recovery.services import KernelParts, KernelService

if TYPE_CHECKING:
    from ray_notebook.checkpoints.checkpointer import Checkpointer
    from ray_notebook.cluster.options import StartOptions


class LoopService(KernelService):
    """Connects the cells of one kernel to the saving of running cells."""

    def __init__(self, kernel: KernelParts) -> None:
        super().__init__(kernel)
        self._namespace: dict[str, Any] = kernel.shell.user_ns
        self._cells: list[ShellCell] = []  # The running cell, and then any that it resumes.
        self._saving_with: Checkpointer | None = None
        self._offered: str | None = None  # The digest of the cell that is on offer.
        self._completed: set[str] = set()  # The digests of offered cells that have run to their end in this cell.
        self._later: LaterChanges | None = None
        self._half_done: Cell | None = None  # The cell during which the restored variables were saved.

    def configure(self, options: "StartOptions") -> None:
        """Stop saving the running cell if its run is no longer the one that is written."""
        if self._saving_with is not self.kernel.autosave.checkpointer:
            self._drop_saves()

    def cell_started(self, cell: RunningCell) -> None:
        """Give the cell its save points."""
        checkpointer, half_done = self.kernel.autosave.checkpointer, self._half_done
        if half_done and title_of(cell.source) == half_done.preview:
            self._half_done = None
            tell(
                f"The variables were restored from a save in the middle of this cell, which was "
                f"{cell_name(half_done.count)}. What it had changed before that save, it now changes a second time."
            )
        if checkpointer is None:
            return
        if self._offered and digest_of(cell.source) == self._offered and (offer := self._find()) and offer.usable:
            tell(
                f"This cell now starts again from its first line. To go on {offer.usable.position.place} instead, "
                "interrupt it and run: %ray_state resume --overwrite"
            )
        if self._later and self._later.needs_checkpoint:
            with progress_line() as progress:
                checkpointer.flush(progress=progress)
            self._later.note_checkpoint()
        self._follow(checkpointer, cell.source)

    def cell_finished(self, cell: RunningCell, error: BaseException | None) -> None:
        """Drop the saves of the cell, and the offer to resume it if it has now run to its end."""
        self._drop_saves()
        while self._cells:
            self._cells.pop().close()
        if self._offered and error is None and digest_of(cell.source) == self._offered:
            self._completed.add(self._offered)
        # Only now has the checkpoint begun that replaces their saves.
        while self._completed:
            self._withdraw(self._completed.pop())

    def after_restore(self, source: Run, report: RestoreReport) -> None:
        """Note where the variables come from, so that a resume can tell which have been changed since."""
        self._half_done = None if report.cell.finished else report.cell
        if (offer := self._find()) and (later := self._later_changes(offer)):
            later.note_restore(source.folder, report, self._namespace)

    def report(self, decision: Decision) -> list[ReportSection]:
        """Offer to resume the cell that an earlier kernel did not finish."""
        offer, last = self._find(), decision.last
        if offer is None:
            return []
        is_last = last is None or last.run.folder == offer.run.folder
        if not (is_last or (last and last.ending.is_crash)):
            return []
        earlier = offers.earlier_cells(self.kernel.autosave.notebook, self.kernel.autosave.settings.root, offer)
        return [*offer.sections(of_last_kernel=is_last), *earlier]

    def close(self) -> None:
        """Stop saving. The running cell keeps its save points, which do nothing from now on."""
        self._drop_saves()

    def save_soon(self) -> None:
        """Have the running cell saved at its next save point."""
        if self._cells and (saver := self._cells[-1].saver):
            saver.save_soon()

    def resume(self, *, overwrite: bool) -> None:
        """Set the variables back to the last save of the crashed cell, and run the rest of that cell."""
        __tracebackhide__ = True
        checkpointer = self.kernel.autosave.checkpointer
        if checkpointer is None:
            raise RayNotebookError(
                f"A cell is resumed only while variables are saved. They are not, because "
                f"{self.kernel.autosave.why_not_saving}"
            )
        offer = self._require_offer()
        resumption = self._load(offer, checkpointer, overwrite)
        position = resumption.saved.position
        lines = [f"Resuming {offer.cell} {position.place}."]
        lines += [f"Set back to that point: {listed(resumption.loaded)}."] if resumption.loaded else []
        lines += [*resumption.notes, *(section.text() for section in offers.skipped_settings(resumption.saved))]
        print(printable("\n".join(lines), escape=True), flush=True)
        self._half_done = None
        self._drop_saves()
        checkpointer.note_resumed(position.source)
        self.kernel.events.note_continued(position.source, offer.run.id, resumption.saved.checkpoint.cell.finished_at)
        cell = self._follow(checkpointer, position.source, resumption)
        try:
            cell.run()
        finally:
            cell.stop()
        self._completed |= {position.digest, digest_of(position.source)}

    def restore(self, run_id: str, names: Collection[str], *, overwrite: bool) -> RestoreReport:
        """Bring back variables as the crashed cell of the run `run_id` had them at its last save, and run nothing."""
        autosave = self.kernel.autosave
        found = [run for run in offers.runs_with_saves(autosave.notebook, autosave.settings.root) if run.id == run_id]
        saves = saved_cell.read_all(found[0].folder) if found else []
        if not saves:
            raise RayNotebookError(f"No run {run_id[:80]!r} of this notebook has the save of a cell that did not end.")
        drive.fetch_data(found[0].folder)
        saved = _trusted(saves[0])
        with progress_line() as progress:
            report = checkpoints.restore(
                saved.folder, self._namespace, names=names or saved.variables(), overwrite=overwrite, progress=progress
            )
        if autosave.checkpointer is not None:
            autosave.checkpointer.read_everything_next()
        self._half_done = Cell(report.cell.count, title_of(saved.position.source), 0, finished=False)
        return report

    def _require_offer(self) -> ResumeOffer:
        offer = self._find()
        if offer is None:
            raise RayNotebookError(
                "There is no cell to resume. A cell is first saved when it has run for a minute, between two of its "
                "statements or two turns of a loop at its top level. Run the cell again."
            )
        return offer

    def _load(self, offer: ResumeOffer, checkpointer: "Checkpointer", overwrite: bool) -> Resumption:
        """Load the variables, or raise with the reason why the resume would be wrong."""
        refusal = f"{offer.cell.capitalize()} was not resumed"
        if offer.usable is None:
            raise RayNotebookError(
                f"{refusal}, because {offer.saves[0].obstacle}. To get its variables as they were "
                f"{offer.saves[0].position.place}, run {offer.restore_command}"
            )
        drive.fetch_data(offer.run.folder)
        saved, later = _trusted(offer.usable), self._later_changes(offer)
        assert later is not None
        with progress_line() as progress:
            checkpointer.flush(progress=progress)
            variables = Variables(self._namespace, lambda: self.kernel.shell.user_ns_hidden).all()
            before = later_changes.entries_of(offer.run.folder)
            plan = resuming.plan_resume(saved, before, variables.keys(), later.changed(variables), overwrite=overwrite)
            del variables
            if plan.missing:
                reasons = "".join(f"\n  {name}: {reason}" for name, reason in plan.missing.items())
                raise RayNotebookError(
                    f"{refusal}, because it needs variables that could not be saved:{reasons}\n"
                    "Make them again, as the cell should find them at that point, and run %ray_state resume."
                )
            if plan.conflicts and not overwrite:
                raise RayNotebookError(
                    f"{refusal}, because it would set back {listed(plan.conflicts)}, which changed "
                    "after the crash. To give up those changes, run %ray_state resume --overwrite."
                )
            try:
                return resuming.load(saved, plan, self._namespace, progress)
            except RayNotebookError as error:
                raise RayNotebookError(f"{refusal}. {error}. Mend that, or run the cell again.") from None

    def _follow(self, checkpointer: "Checkpointer", source: str, resumption: Resumption | None = None) -> ShellCell:
        shell, running, stream = self.kernel.shell, self.kernel.events.running, sys.stderr
        target = SaveTarget(
            self._namespace,
            lambda: shell.user_ns_hidden,
            checkpointer.queue_for_running_cell,
            # `%%capture` replaces the stream later, and a notice is no output of the cell's.
            lambda message: tell(message, stream),
            running.number if running else None,
        )
        self._saving_with = checkpointer
        self._cells.append(ShellCell(shell, source, target, self.kernel.events.faults, resumption))
        return self._cells[-1]

    def _drop_saves(self) -> None:
        for cell in reversed(self._cells):
            cell.stop()
        checkpointer, self._saving_with = self._saving_with, None
        # After a CUDA error the saves are the last good state of the GPU, from which the next kernel can resume.
        if checkpointer is None or health.is_marked(checkpointer.folder):
            return
        if any(cell.saver and cell.saver.has_saved for cell in self._cells):
            saved_cell.delete(checkpointer.folder)

    def _find(self) -> ResumeOffer | None:
        autosave = self.kernel.autosave
        with progress_line() as progress:
            offer = offers.find(autosave.notebook, autosave.settings.root, progress, but=self._completed)
        self._offered = offer.saves[0].position.digest if offer else None
        return offer

    def _withdraw(self, digest: str) -> None:
        self._offered = None
        offers.withdraw(self.kernel.autosave.notebook, self.kernel.autosave.settings.root, digest)

    def _later_changes(self, offer: ResumeOffer) -> LaterChanges | None:
        own = self.kernel.autosave.run
        if own and not (self._later and (self._later.own, self._later.crashed) == (own.folder, offer.run.folder)):
            self._later = LaterChanges(own.folder, offer.run.folder)
        return self._later


def _trusted(saved: SavedCell) -> SavedCell:
    trust.require(saved.folder, "nothing is run or loaded from there")
    return saved

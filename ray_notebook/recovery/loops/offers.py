"""Finds the crashed cell that a kernel can resume, and words the offer."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ray_notebook.checkpoints.devices import health
from ray_notebook.checkpoints.reports import Progress
from ray_notebook.checkpoints.storage import manifest, store
from ray_notebook.host.text import clip_list
from ray_notebook.recovery import history
from ray_notebook.recovery.identity import Notebook
from ray_notebook.recovery.last_cell import cell_name
from ray_notebook.recovery.loops import saved_cell
from ray_notebook.recovery.loops.saved_cell import SavedCell
from ray_notebook.recovery.report import ReportSection, ago
from ray_notebook.recovery.runs import Run

_STATEMENTS_SHOWN = 10


@dataclass(frozen=True)
class ResumeOffer:
    """The saves of one cell whose kernel ended before it did."""

    run: Run
    saves: list[SavedCell]
    """The newest save, and then any earlier one that is easier to resume."""

    @property
    def cell(self) -> str:
        """The cell's name in a message."""
        return cell_name(self.saves[0].checkpoint.cell.count)

    @property
    def usable(self) -> SavedCell | None:
        """The newest save from which the cell can go on, if need be after some variables have been made again."""
        return next((saved for saved in self.saves if not saved.obstacle), None)

    @property
    def restore_command(self) -> str:
        """The command that brings back the variables of the newest save, and runs nothing."""
        return f"%ray_state restore --run {self.run.id}/{store.RUNNING} --overwrite"

    def sections(self, *, of_last_kernel: bool) -> list[ReportSection]:
        """Return the part of the crash report that makes the offer."""
        newest, usable = self.saves[0], self.usable
        cell = self.cell.capitalize() if of_last_kernel else f"In an earlier kernel, {self.cell}"
        opening = f"{cell} was saved while it ran, {_when(newest)}"
        sections = [ReportSection(opening, code=(newest.position.text,))]
        if newest is not usable:
            title = f"It cannot go on from there, because {newest.obstacle}. To get its variables of that time, run"
            sections.append(ReportSection(title, code=(self.restore_command,), warning=True))
        if usable is None:
            return sections
        if missing := usable.missing():
            title = "To go on, it needs these, which could not be saved. Make them again first"
            sections.append(ReportSection(title, rows=tuple(missing.items()), warning=True))
        sections += skipped_settings(usable, ". If the cell needs that, run them first")
        start = "there" if usable is newest else f"an earlier save, {_when(usable)}"
        return [*sections, ReportSection(f"To continue it from {start}, run", code=("%ray_state resume",))]


def skipped_settings(saved: SavedCell, advice: str = "") -> list[ReportSection]:
    """Return the section, if one is needed, on the statements whose effect a resume may lack."""
    statements = tuple(clip_list(saved.skipped_settings(), _STATEMENTS_SHOWN))
    title = f"A resume skips these statements, and what they may have set inside a module is not saved{advice}"
    return [ReportSection(title, code=statements, warning=True)] if statements else []


def runs_with_saves(me: Notebook, root: Path) -> list[Run]:
    """Return this notebook's runs that ended in the middle of a saved cell, newest first."""
    recent = history.recent(history.with_work_for(me, root))
    return [run for run in recent if (run.folder / store.RUNNING).is_dir() and not store.in_use(run.folder)]


def find(me: Notebook, root: Path, progress: Progress | None, but: Collection[str]) -> ResumeOffer | None:
    """Return the offer for the last cell that did not end, passing over the cells with the digests in `but`."""
    for run in runs_with_saves(me, root):
        if (saves := _saves_of_unfinished_cell(run, progress)) and saves[0].position.digest not in but:
            return ResumeOffer(run, saves)
    return None


def earlier_cells(me: Notebook, root: Path, offer: ResumeOffer) -> list[ReportSection]:
    """Return a section on each other cell that can be resumed after the one in `offer`."""
    sections, seen = [], {offer.saves[0].position.digest}
    for run in runs_with_saves(me, root):
        saves = _saves_of_unfinished_cell(run)
        if saves and saves[0].position.digest not in seen:
            seen.add(saves[0].position.digest)
            title = (
                f"An earlier kernel also saved {ResumeOffer(run, saves).cell} while it ran, {_when(saves[0])}. "
                "%ray_state resume comes to it when the cell above has run to its end"
            )
            sections.append(ReportSection(title, code=(saves[0].position.text,)))
    return sections


def withdraw(me: Notebook, root: Path, digest: str) -> None:
    """Delete what earlier kernels saved of the cell with this digest, which has now run to its end."""
    for run in runs_with_saves(me, root):
        if any(saved.position.digest == digest for saved in saved_cell.read_all(run.folder)):
            saved_cell.delete(run.folder)


def _saves_of_unfinished_cell(run: Run, progress: Progress | None = None) -> list[SavedCell]:
    """Return a run's saves of a running cell, once the writers that outlived its kernel have finished.

    A kernel that dies just after a cell has ended leaves both the cell's checkpoint and these saves, now outdated.
    That is not so if a CUDA error ended the cell.
    """
    for folder in (run.folder / store.RUNNING, run.folder):
        store.wait_for_writer(folder, progress)
    saves, last = saved_cell.read_all(run.folder), manifest.newest(run.folder)
    if saves and last and last.cell.finished and not health.is_marked(run.folder):
        during = saves[0].checkpoint.cell
        if last.cell.count == during.count and last.cell.finished_at > during.finished_at:
            return []
    return saves


def _when(saved: SavedCell) -> str:
    return f"{ago(saved.checkpoint.cell.finished_at)}, {saved.position.place}"

"""Keeps a kernel's task journal, and decides when the results of a crashed kernel or a dead Ray may be reused."""

import logging
import math
import threading
import time
from dataclasses import replace
from pathlib import Path

from ray_notebook import checkpoints
from ray_notebook.checkpoints.storage import manifest, ref_values, retention
from ray_notebook.checkpoints.storage.chunks import Chunks, Damaged
from ray_notebook.cluster.options import StartOptions
from ray_notebook.engine import calls
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.suppressed import logged
from ray_notebook.host.text import clip_list
from ray_notebook.host.units import plural
from ray_notebook.journal import offers
from ray_notebook.journal.offers import DriverJournal, Needed, Waiting
from ray_notebook.recovery import policy
from ray_notebook.recovery.cell_events import RunningCell
from ray_notebook.recovery.exit_cause import KernelExit, ending_of
from ray_notebook.recovery.faults import tell
from ray_notebook.recovery.report import ReportSection
from ray_notebook.recovery.runs import Run
from ray_notebook.recovery.services import KernelParts, KernelService

_FORGET = "%ray_state forget --results"
_MAX_REASONS = 5

_log = logging.getLogger(__name__)


class TaskReplay(KernelService):
    """Has this kernel's workers write the results of slow tasks, and reuse those from before a crash."""

    def __init__(self, kernel: KernelParts) -> None:
        super().__init__(kernel)
        self._journal: DriverJournal | None = None
        self._is_wanted = False
        self._restores_unasked = True
        self._last_folder: Path | None = None
        """The folder of the connection that has just ended."""
        self._last_success_at = 0.0
        self._cells_that_reused: set[str] = set()
        self._reused_in_cell = 0
        self._told_why_not = False

    def configure(self, options: StartOptions) -> None:
        """Turn the journal on or off, or move it to another run."""
        self._is_wanted = not (options.no_state or options.no_replay)
        self._restores_unasked = not options.no_restore
        self._follow_run()

    def ray_connected(self, *, ray_died: bool) -> None:
        """Begin a folder of entries. Those of the last connection are reused only if its Ray died."""
        last, self._last_folder = self._last_folder, None
        if self._journal is not None and last is not None:
            if not ray_died:
                # What an earlier crash left stays, since a restart with more memory may be the cure for that crash.
                self._journal.discard([last])
            elif (waiting := offers.waiting_in([last])).finished:
                tell(_waiting_line(waiting))
        self._follow_run()

    def ray_disconnecting(self) -> None:
        """Offer this connection's entries for now. Whether Ray has died is clear only at the next connection."""
        journal = self._journal
        if journal is not None and journal.is_connected:
            self._reused_in_cell += journal.newly_reused()
            if journal.has_entries():
                # The cell that fails with Ray may be run again, even if a checkpoint has been made after its error.
                needed = _needed(journal.owner)
                journal.keep_only(replace(needed, since=min(self._last_success_at, needed.since)))
            self._last_folder = journal.disconnect()
            self._cells_that_reused.clear()
            journal.pause(False)
            journal.offer(filter(None, [self._last_folder]), time.time() + policy.AUTOMATIC_WITHIN_S)

    def before_restore(self, source: Run) -> None:
        """Offer the results that `source` left, if it crashed."""
        if not source.is_live():
            self._offer(source, ending_of(source))

    def report(self, decision: policy.Decision) -> list[ReportSection]:
        """Offer the results of a crashed kernel that had no variable to restore, and say how many wait."""
        last, run = decision.last, self.kernel.autosave.run
        if last is None or run is None:
            return []
        if not was_lost(last.run, last.ending):
            offers.forget(last.run.folder, is_live=False)
            return []
        is_recent = time.time() - last.ending.at < policy.AUTOMATIC_WITHIN_S
        if self._restores_unasked and decision.last_is_own and is_recent and last.ending.is_crash:
            self._offer(last.run, last.ending)
        if self._journal is None or not self._journal.offered:
            return []
        waiting = offers.waiting_in(self._journal.offered)
        sections = [ReportSection(_waiting_line(waiting))] if waiting.finished or waiting.running else []
        reasons = [f"{count:,} of {reason}" for reason, count in waiting.left_out.most_common()]
        if reasons:
            sections.append(ReportSection("Slow tasks that will run again", code=(*clip_list(reasons, _MAX_REASONS),)))
        return sections

    def cell_started(self, cell: RunningCell) -> None:
        """Let a cell that has already been run again with reused results run everything."""
        self._follow_run()
        if self._journal is not None and self._journal.offered:
            self._journal.discard_if_lapsed()
            self._journal.pause(cell.source in self._cells_that_reused)

    def cell_finished(self, cell: RunningCell, error: BaseException | None) -> None:
        """Say how many results were reused, and delete the entries whose results are being saved."""
        journal = self._journal
        if journal is None:
            return
        journal.pause(False)
        reused, self._reused_in_cell = self._reused_in_cell + journal.newly_reused(), 0
        if reused:
            tell(offers.reused_line(reused, f"To have them run, use {_FORGET} and run the cell again."))
        # After an error the entries stay for now, since Ray may have died.
        if error is None:
            self._last_success_at = time.time()
            if reused:
                self._cells_that_reused.add(cell.source)
            if journal.has_entries():
                arguments = journal, self._last_success_at
                threading.Thread(target=_drop_saved, args=arguments, name="ray-notebook-journal", daemon=True).start()

    def close(self) -> None:
        """Delete all entries."""
        journal, self._journal = self._journal, None
        if journal is not None:
            journal.close()

    def _follow_run(self) -> None:
        """Keep the journal in the run that is being saved, and connected whenever Ray is."""
        autosave, old = self.kernel.autosave, self._journal
        run = autosave.run if self._is_wanted and autosave.why_not_saving is None else None
        if run is None:
            self.close()
            return
        if old is None or old.owner != run.folder:
            root = autosave.settings.root
            self._journal = DriverJournal(run.folder, lambda: _room(run.folder, root))
            if old is not None:
                old.disconnect()
                self._journal.offer(old.offered, time.time() + policy.AUTOMATIC_WITHIN_S)
        job_id, journal = self.kernel.job_id(), self._journal
        if job_id is None or journal is None or journal.is_connected or self._last_folder is not None:
            return
        cluster = self.kernel.cluster()
        if (reason := offers.why_not_possible(cluster)) is None:
            with logged(_log, "starting the task journal", OSError, RayNotebookError):  # The autosave reports the disk.
                journal.connect(cluster, job_id)
        elif not self._told_why_not:
            self._told_why_not = True
            tell(f"After a crash every task will run again, because {reason}.")

    def _offer(self, run: Run, ending: KernelExit) -> None:
        if self._journal is not None and was_lost(run, ending) and checkpoints.is_trusted(run.folder):
            # A restore that the user asks for after the usual day gets a day of its own.
            until = ending.at + policy.AUTOMATIC_WITHIN_S
            until = until if until > time.time() else time.time() + policy.AUTOMATIC_WITHIN_S
            self._journal.offer(offers.left_by(run.folder, _needed(run.folder)), until)


def was_lost(run: Run, ending: KernelExit) -> bool:
    """Return whether a kernel crashed, or went down with its machine."""
    return ending.is_crash or (ending.cause == "unclear" and not (run.is_local and run.same_boot))


def _needed(folder: Path) -> Needed:
    """Return which results the newest checkpoint of a run lacks."""
    with logged(_log, "reading a run's checkpoint", OSError, RayNotebookError):
        if (checkpoint := manifest.newest(folder)) is not None:
            saved, unfinished, chunks = set[str](), set[str](), Chunks(folder)
            for entry in checkpoint.entries.values():
                with logged(_log, "reading a table of refs", OSError, Damaged):
                    for ref, place in ref_values.read_table(entry, chunks).items():
                        if not isinstance(place, str):
                            (unfinished if isinstance(place, dict) else saved).add(calls.task_of(ref))
            saved_at = checkpoint.saved_at if saved or unfinished else 0
            since = checkpoint.cell.finished_at
            return Needed(since, frozenset(saved), frozenset(unfinished), _first_submission(checkpoint), saved_at)
    return Needed()


def _first_submission(checkpoint: manifest.Checkpoint) -> float:
    """Return when the oldest of a checkpoint's unfinished calls was made."""
    return min(filter(None, (entry.submitted_at for entry in checkpoint.entries.values())), default=math.inf)


def _drop_saved(journal: DriverJournal, cell_ended_at: float) -> None:
    with logged(_log, "deleting entries of the task journal"):
        checkpoints.wait_for_writer(journal.owner)
        # This may leave too many, since reading the tables of refs after each cell would be slow.
        if (checkpoint := manifest.newest(journal.owner)) is not None:
            journal.keep_only(Needed(min(cell_ended_at, checkpoint.cell.finished_at, _first_submission(checkpoint))))


def _room(folder: Path, root: Path) -> int:
    """Return half of what the disk budget leaves, since the variables that the results become need room too."""
    room = retention.room_for(folder, root, retention.budget_of(root))
    return (room - retention.store_size(folder, history=False)) // 2


def _waiting_line(waiting: Waiting) -> str:
    finished = f"{plural(waiting.finished, 'finished task')} will not run again" if waiting.finished else ""
    running = f"{plural(waiting.running, 'running task')} will be waited for" if waiting.running else ""
    both = ", and ".join(filter(None, (finished, running)))
    return f"When you run the cell again, {both}. To discard their results, run {_FORGET}"

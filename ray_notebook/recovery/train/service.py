"""The kernel's service that records each `fit`, and that follows, returns or continues it after a crash."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray_notebook import checkpoints
from ray_notebook.checkpoints.serializers.credentials import redact
from ray_notebook.cluster.options import StartOptions
from ray_notebook.engine import objects
from ray_notebook.engine.train.fit_call import FitCall
from ray_notebook.engine.train.hooks import FitHandlers
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.files import read_bytes
from ray_notebook.host.patches import Patches
from ray_notebook.host.suppressed import logged
from ray_notebook.monitor.train_runs import TrainRunInfo
from ray_notebook.recovery import history, runs
from ray_notebook.recovery.cell_events import RunningCell
from ray_notebook.recovery.exit_cause import ending_of
from ray_notebook.recovery.policy import Decision
from ray_notebook.recovery.replay import was_lost
from ray_notebook.recovery.report import ReportSection
from ray_notebook.recovery.services import KernelParts, KernelService
from ray_notebook.recovery.train import following, matching, messages, records, results
from ray_notebook.recovery.train.following import say
from ray_notebook.recovery.train.records import Fit, FitRecord, TunerRecord

_log = logging.getLogger(__name__)


class TrainService(KernelService):
    """Keeps the Train runs of the running cell through a crash. Each is given back to one later call of `fit`."""

    def __init__(self, kernel: KernelParts) -> None:
        super().__init__(kernel)
        self._enabled = False
        self._in_cell: list[FitRecord] = []
        """The running cell's calls, which stay on disk until the cell ends."""
        self._left: list[FitRecord] = []
        """The calls that a crash left and that none has claimed, oldest first. No new run may use their folders."""
        self._moved: dict[str, str] = {}
        """By the folder that a call asked for, the name that it got instead, which later calls get too."""
        self._named: set[Path] = set()
        """The records of which a differing call has already been told."""
        self._cell_claimed = False
        self._patches = Patches()
        self._patches.attribute(FitHandlers, "train", self._fit)
        self._patches.attribute(FitHandlers, "tune", self._tuning)

    @property
    def _unclaimed(self) -> list[FitRecord]:
        return [record for record in self._left if not record.is_forgotten()]

    def configure(self, options: StartOptions) -> None:
        """Keep runs unless `--no-replay` or `--no-state` is given."""
        self._enabled = not (options.no_replay or options.no_state)

    def report(self, decision: Decision) -> list[ReportSection]:
        """Take over the runs that a crash left, and name them. After any other ending, delete their records."""
        autosave, last = self.kernel.autosave, decision.last
        related = history.with_work_for(autosave.notebook, autosave.settings.root)
        found = [record for run in reversed(related) for record in _records_of(run) if not record.kernel.alive()]
        for record in found:
            # The kernel that had the record last decides. That may not be the last one of this notebook.
            owner = next((run for run in related if run.process == record.kernel), None)
            if owner is None or was_lost(owner, ending_of(owner)):
                self._left.append(record.taken_over())
            else:
                record.delete()
        tuner = TunerRecord.load(last.run.folder) if last and was_lost(last.run, last.ending) else None
        sections = [messages.run_section(record) for record in self._unclaimed if self._enabled]
        return [*sections, messages.tuner_section(tuner)] if tuner else sections

    def cell_continued(self, source: str, run_id: str, saved_at: float) -> None:
        """Delete the records of the calls that a resume skips. A later turn of a loop may make the very same call."""
        for record in [record for record in self._left if record.had_returned(run_id, saved_at)]:
            self._left.remove(record)
            record.delete()

    def cell_finished(self, cell: RunningCell, error: BaseException | None) -> None:
        """Delete the cell's records, so that running it again trains anew."""
        done, self._in_cell = self._in_cell, []
        if self._cell_claimed and error is None:
            # The crashed cell has now run to its end, so it will not ask for the rest.
            done += [record for record in self._unclaimed if not record.is_running()]
            self._left = [record for record in self._left if record not in done]
        self._cell_claimed = False
        for record in done:
            record.delete()

    def close(self) -> None:
        """Stop recording, and delete the records."""
        self._patches.undo()
        for record in (*self._in_cell, *self._left):
            record.delete()

    def _run_folder(self) -> Path | None:
        """Return where to record a call, or None if it is not a cell's own or nothing is saved."""
        run = self.kernel.autosave.run
        return run.folder if run and threading.current_thread() is threading.main_thread() else None

    @contextlib.contextmanager
    def _tuning(self, folder: str, trainable: str) -> Iterator[None]:
        with contextlib.ExitStack() as cleanup:
            if run_folder := self._run_folder():
                with logged(_log, "recording a Tune experiment", OSError):
                    TunerRecord(redact(folder.partition("?")[0]), trainable).write(run_folder)
                    cleanup.callback(TunerRecord.delete, run_folder)
            yield

    def _fit(self, call: FitCall) -> Any:
        __tracebackhide__ = True
        run_folder, fit = self._run_folder(), None
        if run_folder and (self._enabled or self._left):
            with self.kernel.events.faults.catching("keep this Train run through a crash"):
                from ray_notebook.recovery.train import keys  # It imports Ray.

                fit = Fit(call.name, redact(call.folder), keys.of(call))
        if fit is None or run_folder is None:
            return call.run(self._info(call))
        earlier_calls = len(self._in_cell)
        try:
            return self._claim_or_start(call, fit, run_folder)
        finally:
            for record in self._in_cell[earlier_calls:]:
                record.note_returned(run_folder.name)

    def _claim_or_start(self, call: FitCall, fit: Fit, run_folder: Path) -> Any:
        __tracebackhide__ = True
        same = next((record for record in self._unclaimed if not matching.differences(record.fit, fit)), None)
        if same and self._enabled:
            self._moved[fit.folder] = same.fit.name
            return self._claim(same, call.renamed(same.fit.name), run_folder)
        call, fit = self._apart_from_old_runs(call, fit)
        return call.run(self._info(call), self._record(run_folder, fit) if self._enabled else None)

    def _info(self, call: FitCall) -> TrainRunInfo:
        notebook = self.kernel.autosave.notebook
        return replace(call.info, path=redact(call.folder), notebook=notebook.label, kernel_id=notebook.kernel_id)

    def _record(self, run_folder: Path, fit: Fit) -> FitRecord | None:
        with self.kernel.events.faults.catching("keep this Train run through a crash"):
            self._in_cell.append(FitRecord.create(run_folder, fit))
            return self._in_cell[-1]
        return None

    def _claim(self, record: FitRecord, call: FitCall, run_folder: Path) -> Any:
        """Follow the old run, give its stored outcome, or continue it in its folder."""
        __tracebackhide__ = True
        self._cell_claimed = True
        followed = record.is_running()
        if followed:
            say(messages.following(record.fit))
            try:
                following.follow(record)
            except SystemExit:
                self._left.remove(record)
                record.delete()
                raise
        result, progress = _stored_result(record, call), record.progress()
        old = progress.info if progress else None
        if result is None and followed and (old is None or old.state not in ("finished", "failed")):
            raise RayNotebookError(messages.stopped_while_followed(record.fit))
        self._left.remove(record)
        if result is None:
            say(messages.continuing(record.fit, old))
            info = replace(self._info(call), resumed=True, checkpoint=old.checkpoint if old else None)
            keeper = self._record(run_folder, record.fit)
            record.delete()
            return call.run(info, keeper)
        self._in_cell.append(record)
        if not followed:
            say(messages.ended_meanwhile(record.fit, failed=bool(result.error)))
        if result.error:
            raise result.error
        return result

    def _apart_from_old_runs(self, call: FitCall, fit: Fit) -> tuple[FitCall, Fit]:
        """Return the call with a folder of its own, once the old runs leave it room, and say why it is a new run."""
        old = [record.fit for record in self._left]
        running = [record for record in self._unclaimed if record.is_running()]
        named = [*(record.fit for record in running), *(other for other in old if other.folder == fit.folder)]
        named += [record.fit for record in self._unclaimed if record.path not in self._named]
        self._named |= {record.path for record in self._left}
        if not named:
            return call, fit
        name = self._moved[fit.folder] = matching.free_name(fit, old, call.has_sibling, self._moved.get(fit.folder))
        call = call.renamed(name)
        fit = replace(fit, name=name, folder=redact(call.folder))
        say(messages.new_run(fit, named[0], running=bool(running)))
        if objects.connected_ray():
            following.wait_for_room(call.needs(), running)
        return call, fit


def _records_of(run: runs.Run) -> list[FitRecord]:
    found = records.in_run(run.folder)
    return found if found and checkpoints.is_trusted(run.folder) else []


def _stored_result(record: FitRecord, call: FitCall) -> Any:
    """Return the run's `Result`, or None if none was stored or it cannot be loaded."""
    with logged(_log, "loading the result of a Train run"):
        return results.loads(read_bytes(record.result_file), call.filesystem)
    return None

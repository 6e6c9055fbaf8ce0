"""Looks up earlier runs. It reads only small files, and unpickles nothing."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from ray_notebook import checkpoints
from ray_notebook.checkpoints.reports import Summary
from ray_notebook.checkpoints.storage import manifest
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.json_data import JsonData
from ray_notebook.host.platform import hostname
from ray_notebook.host.suppressed import logged
from ray_notebook.monitor.pacing import Paced
from ray_notebook.monitor.snapshot import CheckpointInfo
from ray_notebook.recovery import policy, runs
from ray_notebook.recovery.drive.records import copy_of
from ray_notebook.recovery.exit_cause import ending_of
from ray_notebook.recovery.notebook import Notebook
from ray_notebook.recovery.policy import EndedRun
from ray_notebook.recovery.runs import Run
from ray_notebook.recovery.start_options import RecordedStart

_log = logging.getLogger(__name__)

_OFFERED_FOR_S = 7 * 24 * 3600


@dataclass(frozen=True)
class Crash(JsonData):
    """A kernel that crashed, and whose variables the next `%ray_start` in it will bring back."""

    run: str
    kernel_id: str | None
    path: str | None
    cause: str
    message: str
    time: float
    cell: int | None
    variables: int
    start_line: str | None = None
    """The `%ray_start` line with the cluster and the options that the kernel had, if they are known."""


def summary_of(run: Run) -> Summary | None:
    """Return what the run's newest checkpoint holds, or None if it has none that can be read."""
    with logged(_log, "reading a run's checkpoint", OSError, RayNotebookError):
        return checkpoints.read_summary(run.folder)
    return None


def excluded_names(run: Run) -> list[str]:
    """Return the names that the user had excluded from the run's newest checkpoint."""
    with logged(_log, "reading a run's checkpoint", OSError, RayNotebookError):
        checkpoint = manifest.newest(run.folder)
        return sorted(checkpoint.excluded()) if checkpoint else []
    return []


def start_of(run: Run) -> RecordedStart | None:
    """Return the cluster and options that the run's kernel had, or None if they are unknown.

    A runtime environment runs code, so the options of a run that another user could have written count as unknown.
    """
    return run.start if checkpoints.is_trusted(run.folder) else None


def as_ended(run: Run) -> EndedRun:
    """Return a run that is over, with how it ended and how many variables it left."""
    summary = summary_of(run)
    variables = len(summary.variables) if summary else None
    return EndedRun(run, ending_of(run), variables, _is_orphan(run), run.last_cell_at(), run.restored_marks())


def _is_orphan(run: Run) -> bool:
    notebook = run.notebook
    if (copy := copy_of(run.folder)) and copy.from_drive:  # It may be any notebook's, so it is only ever offered.
        return False
    if notebook.front_end == "vscode":  # It gives a new id to each kernel that it launches.
        return True
    if notebook.launcher is not None and not notebook.launcher.alive():
        return True
    # A supervisor records each exit, unless it was killed together with the kernel, as all in a container are.
    return run.start is not None and run.ended_at is None and not run.exit_file.exists()


def related(me: Notebook, roots: list[Path]) -> list[Run]:
    """Return the runs of this kernel or notebook, newest first."""
    return [run for run in runs.all_runs(*roots) if policy.relation(me, hostname(), run)]


def with_work_for(me: Notebook, root: Path) -> list[Run]:
    """Return the related runs whose unfinished work this kernel may take over. A batch run leaves the user's alone."""
    found = related(me, [root, *runs.known_roots()])
    return [run for run in found if me.front_end != "batch" or run.notebook.front_end == "batch"]


def recent(found: list[Run]) -> list[Run]:
    """Return those of these runs whose work is still offered."""
    return [run for run in found if time.time() - run.last_active_at() < _OFFERED_FOR_S]


def crashes() -> list[Crash]:
    """Return the crashed kernels whose variables are waiting to be restored, latest run first."""
    return _crashes_among(runs.all_runs(*runs.known_roots()))


def latest_crashes() -> list[Crash]:
    """Return each notebook's latest crash, until a restore of its variables has finished.

    Unlike in `crashes`, a kernel that has attached since but has not restored does not end the wait.
    """
    every = runs.all_runs(*runs.known_roots())
    by_id = {run.id: run for run in every}
    found = _crashes_among([run for run in every if run.restored_from or not run.is_live()])
    return [crash for crash in found if not _crashed_again(by_id[crash.run], crash.time, every)]


def _crashed_again(crashed: Run, moment: float, every: list[Run]) -> bool:
    """Return whether another kernel of the same notebook crashed after `moment`, and left variables."""
    host = hostname()
    for run in every:
        is_other = policy.relation(crashed.notebook, host, run) == "notebook" and run.notebook.front_end != "batch"
        if is_other and not run.is_live():
            ending = ending_of(run)
            if ending.is_crash and (ending.at, run.number) > (moment, crashed.number) and as_ended(run).variables:
                return True
    return False


def _crashes_among(waiting: list[Run]) -> list[Crash]:
    now, host = time.time(), hostname()
    found = []
    while waiting:
        newest, *rest = waiting
        own = [newest, *(run for run in rest if policy.relation(newest.notebook, host, run) == "kernel")]
        folders = {run.folder for run in own}
        waiting = [run for run in rest if run.folder not in folders]
        is_recent = now - newest.last_active_at() < policy.AUTOMATIC_WITHIN_S
        if not is_recent or newest.is_live() or not ending_of(newest).is_crash:
            continue
        decision = policy.decide(newest.notebook, host, [as_ended(run) for run in own], now)
        if not (decision.automatic and decision.last and decision.source):
            continue
        # What a kernel restored just before it crashed in turn is waiting again.
        if not decision.source.run.was_restored(other_than=[run.process for run in own]):
            ending, summary = decision.last.ending, summary_of(decision.source.run)
            start = start_of(newest) or start_of(decision.source.run)
            found.append(
                Crash(
                    decision.source.run.id,
                    newest.notebook.kernel_id,
                    newest.notebook.present_path(),
                    ending.cause,
                    f"The kernel {ending.phrase}.",
                    ending.at,
                    ending.cell.number if ending.cell else None,
                    sum(variable.saved for variable in summary.variables) if summary else 0,
                    start.line if start else None,
                )
            )
    return found


class CheckpointReader:
    """Reads one run's newest checkpoint for the live view, which asks far more often than it changes."""

    def __init__(self, run: Run) -> None:
        self._read = Paced(lambda: _info_of(summary_of(run)), share=0.002, max_interval_s=10)

    def read(self) -> CheckpointInfo | None:
        """Return the facts about the checkpoint, which may be up to ten seconds old."""
        return self._read()


def _info_of(summary: Summary | None) -> CheckpointInfo | None:
    if summary is None:
        return None
    unsaved = [variable.name for variable in summary.variables if not (variable.saved or variable.quiet)]
    saved = sum(variable.saved for variable in summary.variables)
    # The field means "after this cell", which a save in the middle of one is not.
    cell = summary.cell.count if summary.cell.finished else None
    return CheckpointInfo(summary.saved_at, cell, saved, summary.size, tuple(unsaved[:20]))

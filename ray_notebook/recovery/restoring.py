"""Finds the last kernel of a notebook, applies the rules of `policy`, and restores or offers its variables."""

import logging
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray_notebook import checkpoints
from ray_notebook.checkpoints.reports import RestoreReport, Summary
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import trust
from ray_notebook.host.platform import hostname
from ray_notebook.host.processes import ProcessId
from ray_notebook.host.suppressed import log_error, logged
from ray_notebook.host.units import format_size, plural
from ray_notebook.recovery import history, policy, runs
from ray_notebook.recovery.notebook import Notebook
from ray_notebook.recovery.policy import Decision, EndedRun
from ray_notebook.recovery.progress import progress_line
from ray_notebook.recovery.report import Offer, Recovery, ReportSection, ago
from ray_notebook.recovery.runs import Run

_log = logging.getLogger(__name__)

_UNTRUSTED = "another user can write to their folder, and restoring runs whatever code is in it"


class RestoreHistory:
    """Remembers which runs this kernel has restored, wholly or in part, so that no remainder is forgotten."""

    def __init__(self) -> None:
        self.last: str | None = None
        """The id of the last run from which a restore finished."""
        self.partial: dict[str, tuple[str, ...]] = {}
        """For each run that has more to give, the names that have been restored from it."""
        self._whole: set[str] = set()

    def begin(self, source: Run) -> None:
        """Count `source` as partly restored, together with the runs that it had only partly restored itself."""
        for run_id, names in {**source.partly_restored, source.id: ()}.items():
            if run_id not in self._whole:
                self.partial.setdefault(run_id, names)

    def finish(self, source: Run, names: Sequence[str] | None) -> None:
        """Note that `names` have been restored from `source`, or with None that all its variables have."""
        self.last = source.id
        if names is None:
            self._whole.add(source.id)
            self.partial.pop(source.id, None)
        elif source.id in self.partial:
            self.partial[source.id] = tuple(sorted({*self.partial[source.id], *names}))


def decide(me: Notebook, related: list[Run], restore: bool) -> Decision:
    """Wait for the last saves of the runs that are over, and apply the rules to those runs."""
    over = [run for run in related if not run.is_live()]
    with progress_line() as progress:
        for run in over:
            if run.is_local:
                checkpoints.wait_for_writer(run.folder, progress)
    return policy.decide(me, hostname(), [history.as_ended(run) for run in over], time.time(), restore=restore)


def recover_last_kernel(
    me: Notebook,
    root: Path,
    namespace: dict[str, Any],
    wanted: bool,
    restore: Callable[[Run], RestoreReport],
    running_work: Callable[[Decision], list[ReportSection]],
) -> Recovery:
    """Call `restore` if the rules allow it and it is `wanted`, and return all that the user should be told."""
    roots = [root, *runs.known_roots()]
    related = history.related(me, roots)
    this_process = ProcessId.current()
    if any(run.process == this_process and run.phase == "stopped" for run in related):
        # Saving is only resuming after %ray_stop, and this kernel has been told before.
        return Recovery()
    notes = [
        f"Another kernel (process {run.process.pid}) has this notebook open. Each keeps its own variables."
        for run in related
        if me.path and run.process != this_process and run.is_live()
    ]
    recent = history.recent(related)
    decision = decide(me, recent, wanted)
    _log.debug(
        "The last kernel: %s. The run with variables: %s. Held back because: %s.",
        decision.last and decision.last.ending.phrase,
        decision.source and decision.source.run.id,
        decision.held_back,
    )
    recovery = _act(decision, restore)
    if decision.source is not None:
        offered = _saved_names(recovery.offer.summary) if recovery.offer else set()
        remainders = _remainders((decision.source, *decision.since), recent, offered | namespace.keys())
        recovery = replace(recovery, remainders=remainders)
        if recovery.offer and not remainders:
            notes += _larger_run(recovery.offer.summary, recent)
    warnings = (*recovery.warnings, *runs.newer_release_notices(roots, me))
    return replace(recovery, warnings=warnings, notes=tuple(notes), _running_work=tuple(running_work(decision)))


def restore_unsaved(
    source: Run, namespace: dict[str, Any], names: Sequence[str] | None, overwrite: bool
) -> RestoreReport:
    """Restore into a kernel that is not saving."""
    with progress_line() as progress:
        report = checkpoints.restore(source.folder, namespace, names=names, overwrite=overwrite, progress=progress)
    source.note_restored()
    return report


def _act(decision: Decision, restore: Callable[[Run], RestoreReport]) -> Recovery:
    source, last = decision.source, decision.last
    summary = history.summary_of(source.run) if source else None
    ending = last.ending if last else None
    warnings = _unreadable(last) if last and last.variables is None else ()
    if source is None or summary is None:
        return Recovery(ending, warnings=warnings) if ending and (ending.is_crash or warnings) else Recovery()

    refusal = trust.admit(source.run.folder)
    held_back = _UNTRUSTED if refusal else decision.held_back
    if refusal and not decision.held_back:
        warnings += (refusal.message("nothing is restored from there unasked"),)
    if held_back:
        # What is offered must not be pruned before the user can answer.
        with logged(_log, "renewing an offered run", OSError):
            os.utime(source.run.folder / "checkpoints")
        return Recovery(ending, offer=Offer(summary, held_back) if _saved_names(summary) else None, warnings=warnings)
    try:
        report = restore(source.run)
    except (RayNotebookError, OSError) as error:
        log_error(_log, "restoring after a crash", error)
        return Recovery(ending, warnings=(f"Nothing was restored. {error}",))
    if any(ended.run.phase == "running" for ended in decision.since):
        warnings += ("These variables are from the kernel before it. Run again any cell that ran since.",)
    return Recovery(ending, report, warnings=warnings)


def _unreadable(ended: EndedRun) -> tuple[str, ...]:
    """Return the warning for a run without a readable checkpoint, if it should have had one."""
    try:
        checkpoints.read_summary(ended.run.folder)
    except (RayNotebookError, OSError) as error:
        return (str(error),)
    expected = ended.ending.is_crash and ended.run.phase == "running"
    return ("It left no checkpoint that can be read.",) if expected else ()


def _remainders(ended: Sequence[EndedRun], recent: Sequence[Run], present: Collection[str]) -> tuple[Offer, ...]:
    """Return an offer for each run that the `ended` kernels had restored only in part, less the `present` names."""
    partial = {run_id: names for one in ended for run_id, names in one.run.partly_restored.items()}
    offers = []
    for run in recent:
        summary = history.summary_of(run) if run.id in partial else None
        if summary is None:
            continue
        missing = {name for name in _saved_names(summary) if name not in present}
        rest = missing.difference(partial[run.id])
        if rest:
            # Without names, the command would also bring back what was restored and then deleted.
            command = " ".join(["%ray_state restore", *(sorted(rest) if rest != missing else ()), "--run", run.id])
            variables = tuple(variable for variable in summary.variables if variable.name in rest)
            reason = "their restore was interrupted, or named only other variables"
            offers.append(Offer(replace(summary, variables=variables), reason, command))
    return tuple(offers)


def _larger_run(offered: Summary, recent: Sequence[Run]) -> list[str]:
    """Return a note on the largest earlier run, if later trivial runs would otherwise hide it."""
    names = _saved_names(offered)
    summaries = [summary for run in recent if not run.is_live() and (summary := history.summary_of(run))]
    larger = [summary for summary in summaries if summary.size > 2 * offered.size and _saved_names(summary) - names]
    if not larger:
        return []
    largest = max(larger, key=lambda summary: summary.size)
    return [
        f"An earlier run holds more: {plural(len(_saved_names(largest)), 'variable')} ({format_size(largest.size)}), "
        f"saved {ago(largest.saved_at)}. To bring those back, run %ray_state restore --run {largest.folder.name}"
    ]


def _saved_names(summary: Summary) -> set[str]:
    return {variable.name for variable in summary.variables if variable.saved}

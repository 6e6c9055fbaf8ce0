"""Words what the user is told about Train runs and Tune experiments after a crash."""

import os
from pathlib import Path

from ray_notebook.host.text import name_list
from ray_notebook.monitor.train_runs import TrainReport, TrainRunInfo
from ray_notebook.recovery.report import ReportSection, ago
from ray_notebook.recovery.train import matching
from ray_notebook.recovery.train.records import Fit, FitRecord, TunerRecord

END_COMMAND = "%ray_state forget --results"

_CONTINUES = "continues in the same folder"


def _title(fit: Fit) -> str:
    return f'Train run "{fit.name}"'


def report_line(report: TrainReport) -> str:
    """Return one report, such as "report 3: loss=0.25, epoch=2"."""
    shown = {name: "not finite" if value is None else f"{value:.6g}" for name, value in report.metrics.items()}
    values = ", ".join(f"{name}={value}" for name, value in shown.items())
    return f"report {report.number}: {values}" if values else f"report {report.number}"


def run_section(record: FitRecord) -> ReportSection:
    """Return the part of the crash report that names a run, its state, its folder and its last checkpoint."""
    progress = record.progress()
    info = progress.info if progress else TrainRunInfo("", record.fit.name)
    if record.is_running():
        state, then = "is still running", "follows it"
    elif record.result_file.exists():
        state, then = ("has failed", "raises its error") if info.error else ("has finished", "returns its result")
    else:
        state, then = "has stopped", _CONTINUES
    rows = [("Folder", record.fit.folder)]
    saved = info.checkpoint
    rows.append(("Last checkpoint", f"{saved.path}, {ago(saved.saved_at)}" if saved else "none"))
    if info.reports:
        rows.append(("Progress", report_line(info.reports[-1])))
    if info.error:
        rows.append(("Error", info.error))
    return ReportSection(f"The {_title(record.fit)} {state}. Run its cell again, and fit() {then}", rows=tuple(rows))


def tuner_section(record: TunerRecord) -> ReportSection:
    """Return the part of the crash report that says how to resume a plain `Tuner.fit`."""
    ended = f"Tuner.fit() ended with the kernel. Its experiment is in {record.folder}"
    if os.path.isabs(record.folder) and not any(Path(record.folder).glob("experiment_state*.json")):
        return ReportSection(f"{ended}, and Tune had not saved it yet. Run its cell again.")
    trainable = record.trainable if record.trainable.strip("'").isidentifier() else "..."
    code = ("from ray import tune", f"results = tune.Tuner.restore({record.folder!r}, trainable={trainable}).fit()")
    return ReportSection(f"{ended}. To resume it, pass the same trainable, with any wrappers that it had", code=code)


def following(fit: Fit) -> str:
    """Return the line for a call that waits for a run which is still going on."""
    return f"Following the {_title(fit)}, which went on through the crash. No new run was started."


def ended_meanwhile(fit: Fit, failed: bool) -> str:
    """Return the line for a call that gives the stored outcome of a run."""
    outcome = "failed, and this is its error" if failed else "finished, and this is its result"
    return f"The {_title(fit)} from before the crash has {outcome}. No new run was started."


def continuing(fit: Fit, info: TrainRunInfo | None) -> str:
    """Return the line for a call that starts a stopped run again in its folder."""
    saved = info and info.checkpoint
    where = f"ray.train.get_checkpoint() gives its last checkpoint, {saved.path}" if saved else "it had no checkpoint"
    return f"The {_title(fit)} from before the crash left no result, so it continues in {fit.folder}; {where}."


def new_run(new: Fit, old: Fit, *, running: bool) -> str:
    """Return the lines for a call that is not the one which a crash interrupted."""
    parts = matching.differences(old, new)
    unknown = [part for part in parts if part not in old.key or part not in new.key]
    if changed := [part for part in parts if part not in unknown]:
        why = f"it differs from the {_title(old)} of before the crash in its {name_list(changed, 4)}"
    elif unknown:
        why = f"its {name_list(unknown, 4)} could not be compared with the {_title(old)} of before the crash"
    else:
        why = f"the {_title(old)} of before the crash was forgotten, or --no-replay is on"
    text = f"This is a new run, in {new.folder}, because {why}."
    return f"{text}\nThe old run is still running. To end it, run {END_COMMAND}" if running else text


def waiting(resources: list[str], old: Fit) -> str:
    """Return the line for a new run that needs resources which an old run holds."""
    return (
        f"Not enough {name_list(resources, 4)} is free, so the new run waits until the {_title(old)} has ended. "
        f"To go on now, interrupt this cell, run {END_COMMAND}, and run the cell again."
    )


def stopped_while_followed(fit: Fit) -> str:
    """Return the error for a followed run that was ended from elsewhere."""
    return f"The {_title(fit)} was ended before it had finished. Run the cell again, and fit() {_CONTINUES}."


def kept(fit: Fit, *, running: bool) -> str:
    """Return the line for a run that is left alone while saved variables are deleted."""
    if running:
        return f"The {_title(fit)} goes on. To end it, repeat this command with --results."
    return f"The {_title(fit)} still waits for its cell. To forget it, repeat this command with --results."


def forgotten(fit: Fit, *, running: bool) -> str:
    """Return the line for a run that the user had us forget."""
    return f"{'Ended and forgot' if running else 'Forgot'} the {_title(fit)}. Its checkpoints stay in {fit.folder}."

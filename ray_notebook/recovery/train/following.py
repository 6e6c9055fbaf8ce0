"""Waits for the Train runs that an earlier kernel started, ends them, or keeps them through a `forget`."""

import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ray_notebook.checkpoints.storage import retention, store
from ray_notebook.engine import objects
from ray_notebook.host.exits import wait_for_exit
from ray_notebook.host.text import printable
from ray_notebook.recovery.faults import tell
from ray_notebook.recovery.runs import Run
from ray_notebook.recovery.train import matching, messages, records
from ray_notebook.recovery.train.records import FitRecord

_POLL_S = 0.2
_LINE_EVERY_S = 5
_END_TIMEOUT_S = 30


def say(text: str) -> None:
    """Print under the running cell."""
    print("\n".join(printable(line, escape=True) for line in text.splitlines()), flush=True)


def follow(record: FitRecord) -> None:
    """Print the run's newest report from time to time, until it has ended.

    An interrupt ends the run and raises `SystemExit`, as it does in Ray's own `fit`.
    """
    shown, due = 0, 0.0
    try:
        while record.is_running():
            progress = record.progress()
            reports = progress.info.reports if progress else ()
            if reports and reports[-1].number > shown and time.monotonic() >= due:
                shown, due = reports[-1].number, time.monotonic() + _LINE_EVERY_S
                say(f"  {messages.report_line(reports[-1])}")
            time.sleep(_POLL_S)
    except KeyboardInterrupt:
        tell("Interrupted, so the Train run is being ended. That may take a few seconds.")
        _end([record])
        raise SystemExit(0) from None


def forget_runs(run_folders: Iterable[Path]) -> list[str]:
    """End and forget the Train runs that these dead kernels left. Return a line about each."""
    left = [record for folder in run_folders for record in records.waiting_in(folder)]
    lines = [messages.forgotten(record.fit, running=record.is_running()) for record in left]
    _end(left)
    return lines


def forget_all_but_runs(run: Run) -> list[str]:
    """Delete all that a dead kernel left, except what leads to its Train runs. Return a line about each of those.

    If it left none, this deletes nothing.
    """
    left = records.waiting_in(run.folder)
    if left:
        names = (records.FOLDER, retention.RUN_RECORD, retention.NEEDED_LOCK, store.OWNER)
        # The last two say whether the kernel crashed, which decides whether its work is kept.
        kept = {*(run.folder / name for name in names), run.exit_file, run.fault_log}
        store.erase(run.folder)
        for path in set(run.folder.iterdir()) - kept:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        store.create(run.folder)
    return [messages.kept(record.fit, running=record.is_running()) for record in left]


def _end(ending: Sequence[FitRecord]) -> None:
    """End these runs, and wait a while for their controllers to free their resources."""
    controllers = [progress.controller for record in ending if (progress := record.progress())]
    for record in ending:
        record.forget()
    deadline = time.monotonic() + _END_TIMEOUT_S
    for controller in controllers:
        wait_for_exit(controller, max(0, deadline - time.monotonic()))


def wait_for_room(needs: Mapping[str, float], old: Sequence[FitRecord]) -> None:
    """Wait, and say so, while the old runs hold resources that a new one needs.

    Ray's `fit` would wait too, but it would not say for what, and could not be interrupted.
    """

    def lacking() -> list[str]:
        running = any(record.is_running() for record in old)
        return matching.lacking(needs, objects.require_ray().available_resources()) if running else []

    if resources := lacking():
        say(messages.waiting(resources, old[0].fit))
        while lacking():
            time.sleep(_POLL_S)

"""Carries a session to another machine: what goes into an exported file, and what an import says of the new place."""

import os
import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints import settings
from ray_notebook.checkpoints.reports import RestoreReport, Variable
from ray_notebook.checkpoints.storage import archive, listing, manifest, retention, store
from ray_notebook.checkpoints.storage.chunks import Chunks, Damaged
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.drive import require_mounted
from ray_notebook.host.processes import ProcessId
from ray_notebook.host.text import name_list, printable
from ray_notebook.host.units import format_size, plural
from ray_notebook.recovery.identity import Notebook
from ray_notebook.recovery.progress import progress_line
from ray_notebook.recovery.report import ago, when_saved
from ray_notebook.recovery.runs import Run

_RECORDS = (store.STATEMENTS,)
"""The files of a run that travel with its checkpoint."""

_SECRETS = (
    "Your data may still hold secrets, and values that you copied from the environment. "
    "Anyone who gets the file can read it, and Kaggle publishes /kaggle/working with a public notebook."
)


@dataclass(frozen=True, repr=False)
class Exported:
    """The file that an export wrote, and the variables of the session. Those that are not `saved` are not in it."""

    path: str
    size: int
    variables: tuple[Variable, ...]
    _lines: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return printable("\n".join(self._lines), escape=True)


def export_run(run: Run, path: object) -> Exported:
    """Write the newest checkpoint of `run` to one file."""
    file = _as_path(path)
    require_mounted(file)
    with progress_line() as progress:
        store.wait_for_writer(run.folder, progress)
        checkpoint, summary = manifest.newest(run.folder), listing.read_summary(run.folder)
        if checkpoint is None or summary is None:
            raise RayNotebookError(f"Run {run.id} has no checkpoint to export. %ray_state list --all shows the others.")
        # Of the environment variables, only those travel without which a value would load as another.
        stored = checkpoint.environment.get("variables", {})
        deciding = {name: stored[name] for name in settings.DECIDE_VALUES if name in stored}
        portable = replace(
            checkpoint,
            cell=replace(checkpoint.cell, preview=""),  # It may set an environment variable.
            environment={**checkpoint.environment, "variables": deciding},
        )
        about = {"notebook": run.notebook.label, "machine": _machine()}
        try:
            records = {name: (run.folder / name).read_bytes() for name in _RECORDS if (run.folder / name).exists()}
            archive.write(file, portable, Chunks(run.folder), records, about, progress)
        except OSError as error:
            raise RayNotebookError(f"{file} cannot be written: {error.strerror}. Choose another place.") from None
        except Damaged as error:
            raise RayNotebookError(
                f"Run {run.id} was not exported, because {error}. If its kernel is running, export from there."
            ) from None

    size, saved = file.stat().st_size, [variable for variable in summary.variables if variable.saved]
    lines = [f"Exported {plural(len(saved), 'variable')} ({format_size(size)}), {when_saved(summary.cell)}, to {file}"]
    left_out = [variable.name for variable in summary.variables if not (variable.saved or variable.quiet)]
    if left_out:
        lines.append(f"Not in the file: {name_list(left_out, 20)}. %ray_state says why.")
    if differing := [variable.name for variable in saved if variable.caveat and not variable.quiet]:
        lines.append(f"These will come back with a difference: {name_list(differing, 20)}. %ray_state says which.")
    if summary.later_cells:
        lines.append(f"What {plural(len(summary.later_cells), 'later cell')} changed was never saved, and is missing.")
    lines.append("The environment is not in the file" + (f", except {', '.join(deciding)}." if deciding else "."))
    lines += [_SECRETS, "To load it on another machine, run %ray_state import with the file's path there."]
    return Exported(str(file), size, summary.variables, tuple(lines))


def import_session(path: object, root: Path, restore: Callable[[Run], RestoreReport]) -> RestoreReport:
    """Check an exported file, unpack it under `root`, and have `restore` load it. The unpacked copy is then deleted."""
    file, folder = _as_path(path), None
    require_mounted(file)
    try:
        try:
            file.open("rb").close()
        except OSError as error:
            raise RayNotebookError(
                f"{file} cannot be read: {error.strerror}. Give the path of a file that %ray_state export wrote."
            ) from None
        try:
            # It has no run's record, so it is never listed or offered. If the kernel dies, it is pruned as a run is.
            folder = retention.new_run(root / "imports")
            with progress_line() as progress:
                checkpoint, about = archive.unpack(file, folder, _RECORDS, progress)
            environment, notes = _for_this_machine(checkpoint.environment, about)
            manifest.write(folder, replace(checkpoint, environment=environment), changed=True)
        except OSError as error:
            raise RayNotebookError(
                f"{file} could not be unpacked in {root}: {error.strerror}. "
                "Check that the file is whole, and that the folder has room and can be written."
            ) from None
        report = restore(Run(folder, Notebook(""), "", ProcessId.current(), checkpoint.saved_at, phase="stopped"))
    finally:
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
    saved = {name for name in checkpoint.names() if checkpoint.variable(name).saved}
    if failed := [each.name for each in report.lost if each.name in saved]:
        notes.append(
            f"Only the file has {name_list(failed, 20)}. Once the cause is mended, repeat this import, "
            "since %ray_state restore cannot load from there."
        )
    report.notes += [f"This session is from {about.get('notebook')}, saved {ago(checkpoint.saved_at)}.", *notes]
    return report


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise RayNotebookError(f"Give the file's path as text or a Path, not {path!r:.80}.")
    return Path(os.path.abspath(os.path.expanduser(os.fsdecode(path))))


def _machine() -> str:
    return f"{platform.system()} {platform.machine()}"


def _for_this_machine(environment: dict[str, Any], about: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the environment without the folders of the old machine, and a sentence for each thing that differs."""
    kept, notes = dict(environment), []
    old_folder = kept.pop("folder", None)
    if old_folder and old_folder != os.path.realpath("."):
        notes.append(
            f"Its working folder was {old_folder}. This kernel stays in {os.path.realpath('.')}, "
            "and no files came with the session, so check the paths that variables hold."
        )
    path = environment.get("path", ())
    gone = [folder for _, folder in path if folder and not os.path.exists(folder)]
    kept["path"] = [[first, folder] for first, folder in path if folder not in gone]
    if gone:
        notes.append(f"It imported from folders that are not here: {name_list(gone, 5)}.")
    if names := [name for name in kept.pop("variable_names", ()) if name not in kept.get("variables", ())]:
        notes.append(f"It had set these environment variables, whose values no export holds: {name_list(names, 20)}.")
    if about.get("machine") != _machine():
        notes.append(f"It was saved on {about.get('machine')}, and this is {_machine()}.")
    return kept, notes

"""The snapshots that `%ray_state save --as NAME` makes. Each is a store of one checkpoint, beside a notebook's runs.

<state folder>/checkpoints/<notebook key>/snapshots/<number>/
    snapshot.json           its name, and the id of the run that made it
    run.json                a copy of that run's record, which says whose snapshot it is
    statements.jsonl        a copy of that run's statements, for a rebuild
    checkpoints/, chunks/   hard links to that run's files, written last

It is no run, so neither its age nor the disk budget ever deletes it.
"""

import contextlib
import functools
import logging
import re
import secrets
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ray_notebook.checkpoints.reports import Progress
from ray_notebook.checkpoints.storage import manifest, retention, store
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.files import write_atomic
from ray_notebook.host.records import read_each, read_record, write_record
from ray_notebook.host.suppressed import logged
from ray_notebook.recovery.runs import Run

FORMAT = 1

_RECORD = "snapshot.json"
_NAME = re.compile(r"\w[\w.-]{0,63}")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NamedSnapshot:
    """One snapshot on disk."""

    name: str
    run_id: str
    """The run that made it, which may have been deleted since."""
    run: Run
    """That run's record, with the snapshot's folder in place of its own."""

    @property
    def folder(self) -> Path:
        """The snapshot's store."""
        return self.run.folder

    def delete(self) -> int:
        """Delete it, and return the bytes that this freed. Files that a run still shares free nothing."""
        freed = 0
        for path in self.folder.glob("*/*"):
            with contextlib.suppress(OSError):
                info = path.stat()
                freed += info.st_size if info.st_nlink == 1 else 0
        store.erase(self.folder)
        try:
            shutil.rmtree(self.folder)
        except OSError as error:
            raise RayNotebookError(f"The snapshot in {self.folder} cannot be deleted: {error.strerror}.") from None
        return freed


def check_name(name: object) -> str:
    """Return `name` if a snapshot can have it, and raise otherwise."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise RayNotebookError(
            f"{name!r:.80} cannot be a snapshot's name. Use text of up to 64 letters, digits, underscores, dots and "
            "hyphens, such as before-tuning."
        )
    return name


def under(roots: Iterable[Path]) -> list[NamedSnapshot]:
    """Return the snapshots of all notebooks under these roots, newest first."""
    found = read_each(_folders(roots), _read).records
    return sorted(found, key=lambda snapshot: retention.run_number(snapshot.folder), reverse=True)


def newer_release_notices(roots: Iterable[Path]) -> list[str]:
    """Return a message for each snapshot that only a newer release can read."""
    return read_each(_folders(roots), _read).notices


def create(run: Run, name: str, progress: Progress) -> NamedSnapshot:
    """Make a snapshot of a run's newest checkpoint. No writer may be at work in that run."""
    checkpoint, beside = manifest.newest(run.folder), run.folder.parent / store.SNAPSHOTS
    if checkpoint is None:
        raise RayNotebookError("There is no checkpoint to make a snapshot of. Run %ray_state save, and try again.")
    number = max([time.time_ns() // 1000, *(retention.run_number(other) + 1 for other in beside.glob("*"))])
    snapshot = NamedSnapshot(name, run.id, replace(run, folder=beside / f"{number}-{secrets.token_hex(3)}"))
    folder = snapshot.folder
    try:
        store.create(folder)
        snapshot.run.write()
        write_record(folder / _RECORD, FORMAT, {"name": name, "run": run.id})
        with contextlib.suppress(FileNotFoundError):
            write_atomic(folder / store.STATEMENTS, (run.folder / store.STATEMENTS).read_bytes())
        store.copy_checkpoint(
            run.folder, checkpoint, folder, functools.partial(progress, f"Saving the snapshot {name}")
        )
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError):
            raise RayNotebookError(
                f"The snapshot could not be written in {beside}: {error.strerror}. Make room there, and try again."
            ) from None
        raise
    return snapshot


def _folders(roots: Iterable[Path]) -> list[Path]:
    folders: list[Path] = []
    for root in dict.fromkeys(roots):
        with logged(_log, "listing snapshots", OSError):
            folders += root.glob(f"*/{store.SNAPSHOTS}/*")
    return folders


def _read(folder: Path) -> NamedSnapshot | None:
    data, run = read_record(folder / _RECORD, FORMAT, strict=True), Run.load(folder)
    if data is None or run is None or not _NAME.fullmatch(str(data.get("name"))):
        return None
    return NamedSnapshot(str(data.get("name")), str(data.get("run")), run)

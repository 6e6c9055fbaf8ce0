"""The folder of one run's checkpoints, called a store: who uses it, and which cells have finished."""

import contextlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from ray_notebook.checkpoints.reports import Cell, Progress
from ray_notebook.checkpoints.storage import manifest
from ray_notebook.checkpoints.storage.chunks import blob_size
from ray_notebook.checkpoints.storage.manifest import Checkpoint
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.files import hold_shared_lock, is_locked, read_json, tail, write_atomic, write_json
from ray_notebook.host.paths import private_dir
from ray_notebook.host.platform import hostname
from ray_notebook.host.processes import ProcessId
from ray_notebook.host.suppressed import logged

OWNER = "owner.json"
OUTCOME = "outcome.json"
TRIALS = "trials"
STATEMENTS = "statements.jsonl"
RUNNING, EARLIER = "running", "earlier"
HISTORY = "history"
SNAPSHOTS = "snapshots"  # This folder is beside a notebook's runs.
DAY_S = 86400

_CELL_LOG = "cells.log"
_WRITER_LOCK = "writer.lock"
# Writers end themselves when a value hangs, so this only matters if one was stopped from outside.
_LONGEST_WRITE_S = 900

_log = logging.getLogger(__name__)


def create(store: Path) -> None:
    """Make the folders of a store."""
    private_dir(store / "chunks")
    private_dir(store / "checkpoints")


def of_running_cell(owner: Path) -> tuple[Path, Path]:
    """Return the stores, in the folder of a run or a job, for the saves of a cell that has not ended."""
    return owner / RUNNING, owner / RUNNING / EARLIER


def claim(store: Path) -> None:
    """Make a store, or take one over, for this process. Raises if another kernel uses it."""
    owner = read_json(store / OWNER)
    if owner and owner.get("process") != ProcessId.current().to_dict() and in_use(store):
        raise RayNotebookError(f"Another kernel is saving to {store}. Choose another folder, or stop that one.")
    create(store)
    write_json(store / OWNER, {"host": hostname(), "process": ProcessId.current().to_dict()})


def release(store: Path) -> None:
    """Note that this process no longer uses the store."""
    with logged(_log, "releasing the store", OSError):
        write_json(store / OWNER, {})


def open_private(path: Path, flags: int = 0) -> int:
    """Open or create a file that only its owner can read."""
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC | flags, 0o600)


def append(path: Path, line: bytes) -> None:
    """Add a line to a file that only its owner can read."""
    with open(open_private(path, os.O_APPEND), "ab") as file:
        file.write(line)


def share_file(source: Path, target: Path) -> bool:
    """Make `target` a hard link to `source` and return True. Where there are none, as on Google Drive, copy it."""
    if target.exists() and source.samefile(target):
        return True
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        write_atomic(target, source.read_bytes())
        return False
    return True


def copy_checkpoint(
    source: Path, checkpoint: Checkpoint, target: Path, progress: Callable[[int, int], None] = lambda done, total: None
) -> None:
    """Give the store `target` this checkpoint of `source`, with all its files. `progress` gets counts of bytes."""
    create(target)
    files = checkpoint.files()
    done, total = 0, blob_size(files)
    for file in files:
        share_file(source / "chunks" / file, target / "chunks" / file)
        done += blob_size([file])
        progress(done, total)
    manifest.write(target, checkpoint, changed=True)


def hold_writer_lock(store: Path) -> int:
    """Return a descriptor that marks the store as being written for as long as any process keeps it open."""
    return hold_shared_lock(store / _WRITER_LOCK)


def being_written(store: Path) -> bool:
    """Say whether a save is under way."""
    return is_locked(store / _WRITER_LOCK)


def wait_for_writer(folder: Path, progress: Progress | None = None) -> None:
    """Wait for a save that has outlived its kernel."""
    deadline = time.monotonic() + _LONGEST_WRITE_S
    while being_written(folder) and time.monotonic() < deadline:
        if progress:
            progress("Waiting for the last save to finish", 0, 0)
        time.sleep(0.02)


def last_used(store: Path) -> float:
    """Return when the store was last written."""
    try:
        return max(store.stat().st_mtime, (store / "checkpoints").stat().st_mtime)
    except OSError:
        return 0.0


def in_use(folder: Path) -> bool:
    """Say whether its kernel or a writer lives. Another host's is presumed to for a day after its last save."""
    owner = read_json(folder / OWNER)
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if owner and owner["host"] != hostname():
            return time.time() - last_used(folder) < DAY_S
        if owner and ProcessId.from_dict(owner["process"]).alive():
            return True
    return being_written(folder)


def erase(store: Path) -> None:
    """Delete the checkpoints and their data, and nothing else in the folder."""
    # Checkpoints go first, so that a kill midway leaves none that lacks its data.
    for part in (HISTORY, "checkpoints", "chunks", TRIALS, RUNNING):
        shutil.rmtree(store / part, ignore_errors=True)
    for name in (_CELL_LOG, OUTCOME, STATEMENTS):
        (store / name).unlink(missing_ok=True)


def log_cell(store: Path, number: int, cell: Cell) -> None:
    """Note that a cell finished, so that a restore can name it if its save is lost."""
    with logged(_log, "noting a finished cell", OSError):
        append(store / _CELL_LOG, _cell_line(number, cell))


def change_logged_cells(store: Path, change: Callable[[Cell], Cell]) -> None:
    """Write the log of finished cells again, in place, so that a full disk cannot keep the old text."""
    with contextlib.suppress(FileNotFoundError), open(store / _CELL_LOG, "r+b") as file:
        cells = _parse_cells(file.read().decode(errors="replace"))
        changed = [(number, change(cell)) for number, cell in cells]
        if changed != cells:
            file.seek(0)
            file.writelines(_cell_line(*each) for each in changed)
            file.truncate()


def cells_after(store: Path, number: int) -> tuple[Cell, ...]:
    """Return the cells that finished after checkpoint `number`."""
    return tuple(cell for its_number, cell in _parse_cells(tail(store / _CELL_LOG, lines=1000)) if its_number > number)


def _cell_line(number: int, cell: Cell) -> bytes:
    return json.dumps([number, cell.count, cell.preview, cell.finished_at]).encode() + b"\n"


def _parse_cells(text: str) -> list[tuple[int, Cell]]:
    cells = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, TypeError):
            number, *cell = json.loads(line)
            cells.append((int(number), Cell(*cell)))
    return cells


def last_number(store: Path) -> int:
    """Return the highest number that a cell or a checkpoint has had."""
    logged_cells = _parse_cells(tail(store / _CELL_LOG, lines=1))
    return max([0, *(number for number, _ in logged_cells), *(item.number for item in manifest.listing(store))])

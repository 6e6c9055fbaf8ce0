"""The history of one run: the last checkpoint of each earlier cell, which is called a step.

<run>/history/
    checkpoints/, chunks/   as in any store; each file is a hard link to the run's own, for as long as that has it
    steps.log               a line for each step: its cell, what changed, and the chunks that it stopped using
    totals.json             the newest step, and the bytes that the history takes
    thinned                 empty; it is there if steps have been deleted for room

A save reads only the totals and the newest step, so its cost does not depend on the length of the history. The totals
are deleted before any change and written after it. Whoever finds them missing makes them and the log again.
"""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ray_notebook.checkpoints.reports import Cell
from ray_notebook.checkpoints.storage import manifest, store
from ray_notebook.checkpoints.storage.chunks import Chunks, Damaged, blob_size
from ray_notebook.checkpoints.storage.links import Links, differing
from ray_notebook.checkpoints.storage.manifest import Checkpoint, CheckpointFile
from ray_notebook.host.files import file_lock, write_atomic
from ray_notebook.host.records import NewerFormatError, check_format, read_record, write_record
from ray_notebook.host.suppressed import logged

FORMAT = 1

_LOG, _TOTALS, _THINNED, _LOCK = "steps.log", "totals.json", "thinned", "history.lock"
_LOCK_WAIT_S = 30
# Thinning reads the whole log. It frees at least this share of the history, so that it is rare.
_LEAST_SHARE_THINNED = 0.1

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Step:
    """One cell that can be gone back to, and how its variables differ from those of the step before."""

    number: int  # Of its checkpoint.
    cell: Cell
    changed: list[str]
    removed: list[str]


@dataclass
class _Totals:
    """What a save needs to know of a history."""

    newest: int = 0  # The number of the newest step, or 0 if there is none.
    stored: int = 0  # The bytes of all its checkpoints and chunks.
    size: int = 0  # The bytes that it takes beyond what the run takes without it.
    limit: int = 0  # What the budget left for it and the run's own files, when that was last worked out.
    copied: bool = False  # The file system has no hard links.


def is_step(checkpoint: Checkpoint) -> bool:
    """Say whether a checkpoint holds what a numbered cell left. One that a job's result caused has no cell's text."""
    cell = checkpoint.cell
    return checkpoint.number > 0 and cell.finished and cell.count is not None and bool(cell.preview)


def steps(run: Path) -> list[Step]:
    """Return the cells that can be gone back to, oldest first. The last may be the run's newest checkpoint."""
    newest, folder = manifest.newest(run), run / store.HISTORY
    present = {item.number for item in manifest.listing(folder)}
    found = [step for step, _ in _read_log(folder) if step.number in present]
    if newest and is_step(newest) and not (found and found[-1].number >= newest.number):
        found.append(_step(_read_step(folder, found[-1].number) if found else None, newest))
    return found


def read(run: Path, step: Step) -> tuple[Path, Checkpoint]:
    """Return the checkpoint of a step, after the store that has its chunks. Raises Damaged if it cannot be read."""
    folder, checkpoint = run / store.HISTORY, _read_step(run / store.HISTORY, step.number)
    if checkpoint is None:
        folder, checkpoint = run, manifest.newest(run)
    if checkpoint is None or checkpoint.cell != step.cell:
        raise Damaged("its checkpoint is damaged, or has just been deleted")
    return folder, checkpoint


def holds_any(run: Path, names: Collection[str]) -> bool:
    """Say whether any step has stored one of these variables."""
    folder = run / store.HISTORY
    checkpoints = filter(None, (_read_step(folder, item.number) for item in manifest.listing(folder)))
    return any(name in each.entries and not each.entries[name].reason for each in checkpoints for name in names)


def size(run: Path) -> int:
    """Return the bytes that deleting a run's history would free. It may say more, where runs share files."""
    folder = run / store.HISTORY
    with logged(_log, "measuring a history", OSError, NewerFormatError):
        totals = _read_totals(folder)
        return totals.size if totals else sum(path.stat().st_size for path in folder.glob("*/*"))
    return 0


def was_thinned(run: Path) -> bool:
    """Say whether steps have been deleted, or left out, for want of room."""
    return (run / store.HISTORY / _THINNED).exists()


def thin(run: Path, wanted: int) -> None:
    """Delete the oldest steps until `wanted` bytes are freed, or no step is left."""
    if manifest.listing(run / store.HISTORY):
        with logged(_log, "thinning a history", OSError, NewerFormatError), changing(run) as history:
            history.thin(wanted)


@contextlib.contextmanager
def changing(run: Path) -> Iterator["History"]:
    """Lock a run's history for a change. Any kernel's writer may thin it, since all runs share one budget."""
    folder = run / store.HISTORY
    for path in (folder, folder / "chunks", folder / "checkpoints"):
        path.mkdir(mode=0o700, exist_ok=True)
    with file_lock(folder / _LOCK, _LOCK_WAIT_S) as held:
        if not held:
            raise TimeoutError("another process is changing the history")
        totals = _read_totals(folder)
        (folder / _TOTALS).unlink(missing_ok=True)
        history = History(run, totals or _Totals())
        if totals is None:
            history.index_again()
        yield history
        write_record(folder / _TOTALS, FORMAT, asdict(history.totals))


class History:
    """A run's history while its lock is held."""

    def __init__(self, run: Path, totals: _Totals) -> None:
        self.totals = totals
        self.folder = run / store.HISTORY
        self._run = run

    @functools.cached_property
    def _newest(self) -> Checkpoint | None:
        return _read_step(self.folder, self.totals.newest)

    def add(self, checkpoint: Checkpoint, spare_bytes: int) -> None:
        """Make a step of a checkpoint that the run still has. Copies of files may take `spare_bytes` of the disk."""
        if self.totals.newest and self._newest is None:
            self.index_again()
        totals, before = self.totals, self._newest
        if checkpoint.number <= totals.newest:
            return
        files, earlier = checkpoint.files(), before.files() if before else set()
        if totals.copied and blob_size(files - earlier) > min(totals.limit, spare_bytes):
            (self.folder / _THINNED).touch(0o600)
            return
        for name in files - earlier:
            target = self.folder / "chunks" / name
            is_new = not target.exists()
            with contextlib.suppress(FileNotFoundError):  # Going back then names the variable that lacks it.
                totals.copied |= not store.share_file(self._run / "chunks" / name, target)
                totals.stored += blob_size([name]) * is_new
        for item in manifest.listing(self._run):
            if item.number == checkpoint.number:
                target = _path(self.folder, item.number)
                store.share_file(item.path(self._run), target)
                store.append(self.folder / _LOG, _line(_step(before, checkpoint), earlier - files))
                totals.stored += target.stat().st_size
                totals.newest, self._newest = checkpoint.number, checkpoint

    def measure(self) -> None:
        """Work out the size again, after the history or the run's own chunks have changed."""
        log = self.folder / _LOG
        self.totals.size = self.totals.stored - blob_size(self._shared()) + (log.stat().st_size if log.exists() else 0)

    def thin(self, wanted: int) -> None:
        """Delete the oldest steps until `wanted` bytes are freed. Files go before any is written, for a full disk."""
        if self._newest is None:
            self.index_again()
        wanted = max(wanted, int(_LEAST_SHARE_THINNED * self.totals.size))
        lines, shared = _read_log(self.folder), self._shared()
        in_use = self._newest.files() if self._newest else set()
        # A chunk goes with the step before the last one that stopped using it.
        last_used = {
            name: index - 1 for index, (_, unused) in enumerate(lines) for name in unused if name not in in_use
        }
        freed = dropped = 0
        while dropped < len(lines) and freed < wanted:
            path = _path(self.folder, lines[dropped][0].number)
            with contextlib.suppress(FileNotFoundError):
                freed += path.stat().st_size
                path.unlink()
            unused = lines[dropped + 1][1] if dropped + 1 < len(lines) else ()
            freed += blob_size(name for name in unused if last_used.get(name) == dropped and name not in shared)
            dropped += 1
        if dropped == len(lines):
            self._newest, in_use = None, set()
        self._keep(lines[dropped:], in_use.union(*(unused for _, unused in lines[dropped + 1 :])))
        (self.folder / _THINNED).touch(0o600)

    def index_again(self) -> None:
        """Make the log and the totals from the checkpoints, and delete the chunks that none of those uses."""
        lines: list[tuple[Step, Collection[str]]] = []
        wanted: set[str] = set()
        earlier: set[str] = set()
        self._newest = None
        for item in manifest.listing(self.folder):
            if checkpoint := _read_step(self.folder, item.number):
                files = checkpoint.files()
                lines.append((_step(self._newest, checkpoint), earlier - files))
                self._newest, earlier = checkpoint, files
                wanted |= files
        self._keep(lines, wanted)

    def _keep(self, lines: list[tuple[Step, Collection[str]]], chunks: set[str]) -> None:
        """Delete all but these steps and chunks, and write their log."""
        paths = {_path(self.folder, step.number) for step, _ in lines}
        for path in set((self.folder / "checkpoints").iterdir()) - paths:
            path.unlink()
        Chunks(self.folder).keep_only(chunks)
        (self.folder / _LOG).unlink(missing_ok=True)
        if lines:
            write_atomic(self.folder / _LOG, b"".join(_line(*line) for line in lines))
        self.totals.newest = self._newest.number if self._newest else 0
        self.totals.stored = blob_size(os.listdir(self.folder / "chunks"))
        self.totals.stored += sum(file.stat().st_size for file in os.scandir(self.folder / "checkpoints"))
        self.measure()

    def _shared(self) -> set[str]:
        """Return the chunks of which the history and the run have one file between them."""
        own = set(os.listdir(self._run / "chunks"))
        known = own & self._newest.files() if self._newest else set()
        if known and not self._is_linked(min(known)):
            known = set()
        return known | set(filter(self._is_linked, own - known))

    def _is_linked(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return os.path.samefile(f"{self.folder}/chunks/{name}", f"{self._run}/chunks/{name}")
        return False


def _step(before: Checkpoint | None, checkpoint: Checkpoint) -> Step:
    old = before.entries if before else {}
    names = set(checkpoint.names())
    changed = Links(checkpoint.entries).with_holders(differing(old, checkpoint.entries)) & names
    removed = set(before.names()) - names if before else ()
    return Step(checkpoint.number, checkpoint.cell, sorted(changed), sorted(removed))


def _path(folder: Path, number: int) -> Path:
    return CheckpointFile(number, whole=True, changed=True).path(folder)


def _read_step(folder: Path, number: int) -> Checkpoint | None:
    with contextlib.suppress(Damaged):
        return manifest.read(folder, CheckpointFile(number, whole=True, changed=True))
    return None


def _read_totals(folder: Path) -> _Totals | None:
    data = read_record(folder / _TOTALS, FORMAT, strict=True) or {}
    fields = {name: data.get(name) for name in vars(_Totals())}
    return _Totals(**fields) if all(isinstance(value, int) for value in fields.values()) else None  # type: ignore[arg-type]


def _line(step: Step, unused: Collection[str]) -> bytes:
    fields = {**vars(step), "cell": vars(step.cell), "unused": sorted(unused)}
    return json.dumps({"format": FORMAT, **fields}).encode() + b"\n"


def _read_log(folder: Path) -> list[tuple[Step, Collection[str]]]:
    """Return each step, with the chunks that the step before it used and it does not. Damaged lines are left out."""
    lines: list[tuple[Step, Collection[str]]] = []
    with contextlib.suppress(FileNotFoundError), open(folder / _LOG, "rb") as file:
        for line in file:
            with logged(_log, "reading a step of the history", ValueError, TypeError, LookupError):
                data = json.loads(line)
                check_format(data["format"], FORMAT, folder / _LOG)
                step = Step(int(data["number"]), Cell(**data["cell"]), list(data["changed"]), list(data["removed"]))
                lines.append((step, list(data["unused"])))
    return lines

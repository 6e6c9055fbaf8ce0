"""The files on Drive. Each is a zip archive, without compression, of one run or snapshot at one moment.

<folder on Drive>/copies/<id of the run>-<random>.zip
    copy.json    the format, the store's place under a root, and the number of this copy of it
    the rest     the store's files, with only its newest checkpoint and that of its running cell

Drive uploads each file as a whole and in no fixed order, so a copy is one file. A zip archive's index comes last, so a
file that was cut short cannot be opened, and is never taken for a copy.
"""

import json
import os
import re
import shutil
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ray_notebook.checkpoints.storage import store
from ray_notebook.checkpoints.storage.archive import MALFORMED
from ray_notebook.checkpoints.storage.chunks import Chunks, Damaged
from ray_notebook.host.files import read_end, write_atomic
from ray_notebook.host.records import RecordListing, check_format, read_each
from ray_notebook.recovery.drive import records

FORMAT = 1
FOLDER = "copies"

_ABOUT = "copy.json"
_ID = r"[0-9]{1,20}-[0-9a-f]{6}"
_FILE_NAME = re.compile(rf"({_ID})-[0-9a-f]{{4}}\.zip")
_PLACE = re.compile(rf"[\w-]{{1,64}}/({store.SNAPSHOTS}/)?{_ID}")
_MEMBER = re.compile(rf"({store.RUNNING}/({store.EARLIER}/)?)?((chunks|checkpoints|{store.TRIALS})/)?\w[\w.-]*")
_ONLY_LOCAL = re.compile(rf".*\.lock|restored-.*|{store.OWNER}|{records.COPY_RECORD}|{_ABOUT}")
# The end of a zip archive's index is within this many bytes of the end of the file.
_END_BYTES = 1 << 17
_STAGING_TRIES = 20


@dataclass(frozen=True)
class CopyFile:
    """One file in the folder of copies."""

    path: Path
    id: str
    """The id of the run or snapshot."""
    size: int
    made_at: float
    place: str = ""
    """The store's path under a root. It is "" if the file is not a whole copy."""
    sequence: int = 0
    """Of two copies of one store, the later has the higher number."""


def travels(name: str) -> bool:
    """Return whether the file at this path inside a store belongs in a copy."""
    return bool(_MEMBER.fullmatch(name)) and not _ONLY_LOCAL.fullmatch(name.rpartition("/")[2])


def names_in(folder: Path) -> list[str]:
    """Return the paths inside a store of the files that belong in a copy."""
    names = []
    for inner, children, files in os.walk(folder, onerror=_raise_unless_missing):
        children[:] = set(children) & {store.RUNNING, store.EARLIER, store.TRIALS, "chunks", "checkpoints"}
        names += [Path(inner, file).relative_to(folder).as_posix() for file in files]
    return sorted(filter(travels, names))


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def part_of(name: str) -> str:
    """Return the name of the folder that holds the file at this path inside a store."""
    return Path(name).parent.name


def list_files(folder: Path) -> RecordListing[CopyFile]:
    """Return our files in the folder of copies, with each store's later copies first."""
    names = os.listdir(folder) if folder.exists() else []
    listing = read_each((folder / name for name in names), _describe)
    listing.records.sort(key=lambda file: (file.sequence, file.id), reverse=True)
    return listing


def _describe(path: Path) -> CopyFile | None:
    name = _FILE_NAME.fullmatch(path.name)
    if name is None:
        return None
    info = path.stat()
    with path.open("rb") as file:
        read_end(file, _END_BYTES)  # zipfile would report a mount that fails as a file that is cut short.
        try:
            about = json.loads(zipfile.ZipFile(file).read(_ABOUT))
            check_format(about["format"], FORMAT, path)
            place, sequence, made_at = about["place"], int(about["sequence"]), float(about["made_at"])
            if _PLACE.fullmatch(place):
                return CopyFile(path, Path(place).name, info.st_size, made_at, place, sequence)
        except MALFORMED:
            pass
    return CopyFile(path, name[1], info.st_size, info.st_mtime)


def stage(folder: Path, draft: Path) -> int:
    """Link a store's present state into `draft`, where later saves cannot change it. Return its size in bytes."""
    for _ in range(_STAGING_TRIES):
        shutil.rmtree(draft, ignore_errors=True)
        try:
            for each, checkpoint in records.checkpoints_in(folder).items():
                store.copy_checkpoint(each, checkpoint, draft / each.relative_to(folder))
            for name in names_in(folder):
                if part_of(name) not in ("chunks", "checkpoints"):
                    (draft / name).parent.mkdir(0o700, parents=True, exist_ok=True)
                    write_atomic(draft / name, (folder / name).read_bytes())
        except FileNotFoundError:  # A save has replaced the checkpoint meanwhile.
            time.sleep(0.05)
        else:
            return sum((draft / name).stat().st_size for name in names_in(draft))
    raise Damaged("one of its files is missing")


def write(path: Path, draft: Path, place: str, sequence: int, progress: Callable[[int], None]) -> None:
    """Write a copy over the file at `path`. Replacing that file instead would move it to Drive's bin."""
    about = {"format": FORMAT, "place": place, "sequence": sequence, "made_at": time.time()}
    done = 0
    with open(store.open_private(path, os.O_TRUNC), "wb", buffering=0) as output:
        try:
            with open(output.fileno(), "wb", closefd=False) as buffered, zipfile.ZipFile(buffered, "w") as archive:
                for name in names_in(draft):
                    file = draft / name
                    is_chunk = part_of(name) == "chunks"
                    data = Chunks(file.parent.parent).get(file.name) if is_chunk else file.read_bytes()
                    archive.writestr(name, data)
                    done += len(data)
                    progress(done)
                # Closing writes the index even after an error. Without this member, that is still no copy.
                archive.writestr(_ABOUT, json.dumps(about))
            os.fsync(output.fileno())
        except BaseException:
            output.truncate(0)
            raise

"""The file that `%ray_state export` writes: one checkpoint and its chunks, for another machine.

The first line is `ray-notebook export FORMAT`. It also keeps hosts from unpacking an upload. A zip archive without
compression follows, with these members:

    about.json         where it was made, and the checksum of each member that is not a chunk
    checkpoints/NAME   the checkpoint's file
    chunks/NAME        each chunk, whose name is its checksum
    NAME.json          a record that the run keeps beside its checkpoints
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from ray_notebook.checkpoints.reports import Progress
from ray_notebook.checkpoints.storage import manifest, ref_values
from ray_notebook.checkpoints.storage.chunks import Chunks, Damaged, blob_size, on_disk
from ray_notebook.checkpoints.storage.manifest import Checkpoint, CheckpointFile
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.files import write_atomic
from ray_notebook.host.records import check_format
from ray_notebook.host.units import format_size

FORMAT = 1

_FIRST_LINE = re.compile(rb"ray-notebook export (\d{1,6})\n")
_ABOUT = "about.json"
_CHUNK = re.compile(r"[0-9a-f]{32}-[0-9]{1,12}")
_TRIAL = re.compile("[0-9a-f]*")
_ONLY_CHECKPOINT = CheckpointFile(1, whole=True, changed=True)
_CHECKPOINT = _ONLY_CHECKPOINT.path(Path()).as_posix()
# An altered zip header can raise any of these, and so can JSON of the wrong shape.
MALFORMED = (zipfile.BadZipFile, EOFError, ValueError, LookupError, TypeError, AttributeError, RuntimeError)


def write(
    file: Path,
    checkpoint: Checkpoint,
    chunks: Chunks,
    records: Mapping[str, bytes],
    about: Mapping[str, Any],
    progress: Progress,
) -> None:
    """Write the file in one step, so that a failure leaves an earlier export whole."""
    if file.exists() and not (file.is_file() and _format_of(file)):
        raise RayNotebookError(f"{file} exists and is not an export, so it was left alone. Give a new file's name.")
    names = sorted(checkpoint.files())
    total, done = blob_size(names), 0
    members = {_CHECKPOINT: manifest.encode(replace(checkpoint, number=_ONLY_CHECKPOINT.number)), **records}
    checksums = {name: xxhash.xxh3_128_hexdigest(data) for name, data in members.items()}
    _require_room(file.parent, total, "Make room there, choose another place, or leave variables out with exclude.")
    descriptor, draft = tempfile.mkstemp(prefix=".ray-notebook-export.", dir=file.parent)
    try:
        with open(descriptor, "wb") as output:
            output.write(f"ray-notebook export {FORMAT}\n".encode())
            with zipfile.ZipFile(output, "w") as archive:
                for name, data in {_ABOUT: json.dumps({**about, "checksums": checksums}).encode(), **members}.items():
                    archive.writestr(name, data)
                for name in names:
                    archive.writestr(f"chunks/{name}", chunks.get(name))
                    done += blob_size([name])
                    progress("Exporting", done, total)
            output.flush()
            os.fsync(descriptor)
        os.replace(draft, file)
    finally:
        Path(draft).unlink(missing_ok=True)


def unpack(file: Path, store: Path, records: Collection[str], progress: Progress) -> tuple[Checkpoint, dict[str, Any]]:
    """Check the whole file, and copy it into an empty store. `records` names those that it may hold.

    Nothing is unpickled. Returns the checkpoint, and the facts that `write` was given.
    """
    version = _format_of(file)
    if version is None:
        raise RayNotebookError(f"{file} is not a file that %ray_state export wrote, or its beginning is damaged.")
    check_format(version, FORMAT, file)
    with _refusing_damage(file), zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        names = {member.filename.removeprefix("chunks/") for member in members if member.filename.startswith("chunks/")}
        others = {member.filename for member in members if not member.filename.startswith("chunks/")}
        _require_inside(file, others - {_ABOUT, _CHECKPOINT, *records} | _not_chunks(names))
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise Damaged("it has been packed again")
        about = dict(json.loads(archive.read(_ABOUT)))
        small = {name: archive.read(name) for name in others - {_ABOUT}}
        if {name: xxhash.xxh3_128_hexdigest(data) for name, data in small.items()} != about["checksums"]:
            raise Damaged("a checksum does not match")
        for name, data in small.items():
            write_atomic(store / name, data)
        checkpoint = manifest.read(store, _ONLY_CHECKPOINT)
        trials = {entry.trial for entry in checkpoint.entries.values() if not _TRIAL.fullmatch(entry.trial)}
        _require_inside(file, _not_chunks(checkpoint.files()) | trials)
        if checkpoint.files() != names:
            raise Damaged("it lacks some of its data")

        total, done, chunks = blob_size(names), 0, Chunks(store)
        _require_room(store, total, "Make room there, or choose another place with %ray_start --state-dir.")
        for name in sorted(names):
            if chunks.put(archive.read(f"chunks/{name}")) != name:
                raise Damaged("a checksum does not match")
            done += blob_size([name])
            progress("Checking the file", done, total)
        for entry in checkpoint.entries.values():
            places = ref_values.read_table(entry, chunks).values()
            _require_inside(file, on_disk(chunk for place in places for chunk in ref_values.chunks_of(place)) - names)
    return checkpoint, about


def _format_of(file: Path) -> int | None:
    with file.open("rb") as opened:
        line = _FIRST_LINE.match(opened.read(64))
    return int(line[1]) if line else None


def _not_chunks(names: set[str]) -> set[str]:
    return {name for name in names if not _CHUNK.fullmatch(name)}


def _require_inside(file: Path, outside: set[str]) -> None:
    if outside:
        raise RayNotebookError(
            f"{file} was not imported, because it names {min(outside)[:200]!r}, which is not part of a saved session. "
            "It was damaged or altered after its export. Export the session again."
        )


def _require_room(folder: Path, size: int, advice: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise RayNotebookError(f"This needs {format_size(size)} in {folder}, which has {format_size(free)}. {advice}")


@contextlib.contextmanager
def _refusing_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (Damaged, *MALFORMED) as error:
        cause = str(error) if isinstance(error, Damaged) else "it was cut short or altered"
        raise RayNotebookError(
            f"{file} is damaged ({cause}), so nothing was imported. Copy it again, or export the session again."
        ) from None

"""The local files through which kernels and the copier tell each other about the copies on Drive.

<home>/drive/<key>/
    folder.json     which folder on Drive this one stands for
    status.json     what the copier is doing
    copier.lock     held by the copier
    copy-now        empty; asks the copier not to wait until the next copy is due
    forgotten/ID    empty; asks the copier to delete the copies of a run or a snapshot
    drafts/         stores that are being put together
    checkpoints/    the runs and snapshots, as in any state folder; each that has a copy holds on-drive.json
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from ray_notebook.checkpoints.storage import manifest, retention, store
from ray_notebook.host import paths
from ray_notebook.host.drive import DriveFolder
from ray_notebook.host.json_data import JsonData
from ray_notebook.host.records import read_record, write_record

FORMAT = 1
COPY_RECORD = "on-drive.json"
ROOT, LOCK, COPY_NOW, FORGOTTEN = "checkpoints", "copier.lock", "copy-now", "forgotten"

_FOLDER, _STATUS = "folder.json", "status.json"


@dataclass(frozen=True)
class CopyRecord(JsonData):
    """What the newest copy of one run or snapshot holds."""

    source: str
    """The path on Drive of the copy, or of a run that release 0.1 saved there directly. "" once it is gone."""
    sequence: int
    digest: str
    made_at: float
    cell: str = ""
    """Such as "after cell [3]"."""
    excluded: list[str] = field(default_factory=list)
    from_drive: bool = False
    """Whether the local store was made from the copy."""
    lacks_data: bool = False
    """Whether the store's chunks are still to be downloaded."""

    @property
    def version(self) -> tuple[str, int]:
        """What tells this copy from the store's other copies."""
        return self.source, self.sequence

    def write(self, folder: Path) -> None:
        """Write the record into the local store `folder`."""
        write_record(folder / COPY_RECORD, FORMAT, self.to_dict())


@dataclass(frozen=True)
class CopierStatus(JsonData):
    """What the copier last did. Times are Unix times."""

    at: float = 0.0
    due_at: float = 0.0
    """When the work of running kernels is next copied."""
    busy: bool = False
    done: int = 0
    total: int = 0
    problem: str = ""
    """Why the last try failed, and the next step. It completes "because"."""

    def write(self, drive: DriveFolder) -> None:
        """Write the record."""
        write_record(drive.local / _STATUS, FORMAT, self.to_dict())


def copy_of(folder: Path) -> CopyRecord | None:
    """Return the record of a local store's copy, or None if it has none."""
    data = read_record(folder / COPY_RECORD, FORMAT, strict=True)
    return CopyRecord.from_dict(data) if data and data.keys() >= CopyRecord.__annotations__.keys() else None


def status_of(drive: DriveFolder) -> CopierStatus:
    """Return what the copier last wrote."""
    return CopierStatus.from_dict(read_record(drive.local / _STATUS, FORMAT, strict=True) or {})


def register(drive: DriveFolder) -> None:
    """Create the local state folder, and note which folder on Drive it stands for."""
    place = {"path": str(drive.path), "mount": str(drive.mount)}
    write_record(paths.private_dir(drive.local) / _FOLDER, FORMAT, place)


def drive_of(path: Path) -> DriveFolder | None:
    """Return the folder on Drive to which the local folder, root or store at `path` is copied, if there is one."""
    local = next((each for each in (path, *path.parents) if each.parent == paths.home() / "drive"), None)
    data = read_record(local / _FOLDER, FORMAT, strict=True) if local else None
    return DriveFolder(Path(data["path"]), Path(data["mount"])) if data else None


def leave_mark(folder: Path, name: str) -> None:
    """Create an empty file in `folder`."""
    (paths.private_dir(folder) / name).touch(0o600)


def stores_under(root: Path) -> list[Path]:
    """Return the folders of the runs and snapshots under a root, newest first."""
    found = [*root.glob("*/*"), *root.glob(f"*/{store.SNAPSHOTS}/*")]
    return sorted(filter(retention.run_number, found), key=retention.run_number, reverse=True)


def checkpoints_in(folder: Path) -> dict[Path, manifest.Checkpoint]:
    """Return the newest checkpoint of a store, and those of its running cell, by their folders."""
    found = {each: manifest.newest(each) for each in (folder, *store.of_running_cell(folder))}
    return {each: checkpoint for each, checkpoint in found.items() if checkpoint is not None}


def digest_of(folder: Path) -> str:
    """Return a digest that changes whenever a restore from the store would, or "" if it holds no variable."""
    found = checkpoints_in(folder)
    parts: list[Any] = [
        [
            {name: (entry.content(), entry.ref_table, *entry.exports) for name, entry in checkpoint.entries.items()},
            checkpoint.environment,
            each != folder and checkpoint.number,  # A running cell also has a position.
        ]
        for each, checkpoint in found.items()
    ]
    has_variables = any(checkpoint.entries for checkpoint in found.values())
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode()) if has_variables else ""


def erased_in(folder: Path) -> list[str]:
    """Return the variables of a store that the user has excluded."""
    entries = (item for checkpoint in checkpoints_in(folder).values() for item in checkpoint.entries.items())
    return sorted({name for name, entry in entries if entry.reason == manifest.EXCLUDED})


def is_behind(folder: Path) -> bool:
    """Return whether a local store needs a new copy."""
    record = copy_of(folder)
    if record is not None and (record.from_drive or not record.source):
        return False
    return digest_of(folder) != (record.digest if record else "")

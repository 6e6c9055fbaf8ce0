"""The saves of a cell that had not ended, as they are on disk. Nothing is unpickled here.

<run or job>/running/          a store like any other, whose checkpoints were made while the cell ran
    position-NUMBER.json       where the cell was at the checkpoint of that number
    earlier/                   a store with the last save that can be resumed, while the newest cannot
"""

import logging
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from ray_notebook.checkpoints.storage import links, manifest, store
from ray_notebook.checkpoints.storage.manifest import Checkpoint
from ray_notebook.host.json_data import JsonData
from ray_notebook.host.records import read_record, write_record
from ray_notebook.host.suppressed import logged
from ray_notebook.host.units import plural

FORMAT = 1
LOOP_STATE = "_ray_notebook_loop"
"""The entry that holds the loop's iterator. It is never a variable of the user's."""
CREDENTIAL_IN_TEXT = "a credential is written in the rest of the cell, so that text was not saved"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Position(JsonData):
    """The record of where a cell was at one save."""

    source: str
    """The cell, without any statement that holds a credential."""
    digest: str
    """Tells whether another cell has the same code."""
    statements: int
    statement: int
    turns: int
    line: int
    text: str
    """The first line of the statement."""
    needed: list[str] = field(default_factory=list)
    """The names that the rest of the cell reads before it assigns them."""
    with_recipes: list[str] = field(default_factory=list)
    """The variables that come back with the loop's iterator."""
    settings: list[list[str]] = field(default_factory=list)
    """Pairs whose second part is a skipped statement that may have acted on a module. The first is not used."""
    obstacle: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def place(self) -> str:
        """Such as "after turn 8 of the loop in line 3"."""
        return (
            f"after turn {self.turns:,} of the loop in line {self.line}" if self.turns else f"before line {self.line}"
        )

    def write(self, folder: Path, number: int) -> None:
        """Write this as the position of the checkpoint `number`, before that is committed."""
        write_record(folder / f"position-{number}.json", FORMAT, self.to_dict())


@dataclass(frozen=True)
class SavedCell:
    """One save of a cell."""

    folder: Path
    checkpoint: Checkpoint
    position: Position

    @property
    def obstacle(self) -> str:
        """Why the cell cannot be continued from here whatever the user does, or "". It completes "because"."""
        entry = self.checkpoint.entries.get(LOOP_STATE)
        reason = "it is missing" if entry is None else entry.reason or entry.failure
        return self.position.obstacle or (reason and f"what the loop iterates over could not be saved: {reason}")

    def variables(self) -> list[str]:
        """Return the names of the user's variables."""
        return [name for name in self.checkpoint.names() if name != LOOP_STATE]

    def needed(self) -> set[str]:
        """Return the entries that the rest of the cell may use, also through functions and other values."""
        entries = self.checkpoint.entries
        found = links.could_name(entries, [*self.position.needed, LOOP_STATE]) & entries.keys()
        return {name for name in found.difference(self.position.with_recipes) if ":" not in name}

    def unsaved(self) -> dict[str, str]:
        """Return why each variable that is not saved as it was at this point is not."""
        found = {}
        for name in sorted(set(self.variables()).difference(self.position.with_recipes)):
            variable = self.checkpoint.variable(name)
            if reason := self.checkpoint.entries[name].failure if variable.saved else variable.reason:
                found[name] = reason
        return found

    def missing(self) -> dict[str, str]:
        """Return the part of `unsaved` that the rest of the cell needs."""
        needed = self.needed()
        return {name: reason for name, reason in self.unsaved().items() if name in needed}

    def skipped_settings(self) -> list[str]:
        """Return the skipped statements that may have changed a setting inside a module."""
        return list(dict.fromkeys(text for _, text in self.position.settings))

    def fault_level(self) -> int:
        """Return 0 if the cell can be resumed, 1 if the user must first make variables again, and 2 if it cannot."""
        return 2 if self.obstacle else int(bool(self.missing()))

    def why_not(self) -> str:
        """Return what stands in the way of a resume, which completes "because", or ""."""
        missing = self.missing()
        reasons = "; ".join(f"`{name}` ({reason})" for name, reason in list(missing.items())[:5])
        return self.obstacle or (
            reasons and f"it needs {plural(len(missing), 'variable')} that could not be saved: {reasons}"
        )

    def notice(self) -> str:
        """Return what the user should know now, while the cell runs, of a resume from here. It is "" if all is well."""
        if self.obstacle == CREDENTIAL_IN_TEXT:
            advice = "Next time, read it from the environment."
        elif self.obstacle:
            advice = "Next time, loop over a list or a range."
        else:
            advice = "Next time, make such a thing inside the statement or the turn that uses it."
        reason = self.why_not()
        return reason and f"After a crash, this cell could not simply go on from here, because {reason}. {advice}"


def read(folder: Path, before: int | None = None) -> SavedCell | None:
    """Return the newest save in one store. Raises `NewerFormatError`."""
    checkpoint = manifest.newest(folder, before)
    data = read_record(folder / f"position-{checkpoint.number}.json", FORMAT, strict=True) if checkpoint else None
    if checkpoint is None or data is None:
        return None
    with logged(_log, "reading the position of a cell", TypeError):
        return SavedCell(folder, checkpoint, Position.from_dict(data))
    return None


def read_all(owner: Path) -> list[SavedCell]:
    """Return the newest save in the folder of a run or a job, and then any earlier one that is easier to resume."""
    return list(filter(None, map(read, store.of_running_cell(owner))))


def exists(owner: Path) -> bool:
    """Say whether the folder of a run or a job holds a save of a cell, without reading it."""
    return any(item.number for item in manifest.listing(owner / store.RUNNING))


def delete(owner: Path) -> None:
    """Delete the saves of a cell in the folder of a run or a job."""
    store.erase(owner / store.RUNNING)
    shutil.rmtree(owner / store.RUNNING, ignore_errors=True)


def keep_what_can_be_resumed(newest: SavedCell) -> None:
    """Set the save before `newest` aside if it is easier to resume, and delete what is no longer of use."""
    folder, earlier = newest.folder, newest.folder / store.EARLIER
    level = newest.fault_level()
    previous = read(folder, before=newest.checkpoint.number) if level else None
    is_better = previous is not None and previous.fault_level() < level
    if is_better or not level:
        shutil.rmtree(earlier, ignore_errors=True)
    if previous and is_better:
        store.copy_checkpoint(folder, previous.checkpoint, earlier)
        previous.position.write(earlier, previous.checkpoint.number)
    needed = {folder / f"position-{item.number}.json" for item in manifest.listing(folder)}
    for path in set(folder.glob("position-*.json")) - needed:
        path.unlink(missing_ok=True)

"""This module records which variables a job's results did not reach, so that every view can say so."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from ray_notebook.host.json_data import JsonData
from ray_notebook.host.records import NewerFormatError, read_record, write_record
from ray_notebook.host.suppressed import logged
from ray_notebook.host.text import name_list

FORMAT = 1
NAMES_SHOWN = 20

_FILE = "left-alone.json"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LeftAlone(JsonData):
    """The notebook's variables that are not as a plain cell would have left them."""

    changed: list[str] = field(default_factory=list)
    """The notebook has a newer value."""
    uncompared: list[str] = field(default_factory=list)
    """Whether the notebook's value has changed cannot be told."""
    linked: list[str] = field(default_factory=list)
    """They share objects with one that has changed, and would no longer do so if they came back alone."""
    lost: list[str] = field(default_factory=list)
    """The job's value could not be brought back."""
    holders: list[str] = field(default_factory=list)
    """They did not go with the job, and hold objects of which the results have newer copies."""
    command: str = ""
    """What binds the results again."""

    @property
    def names(self) -> list[str]:
        """All of the variables."""
        return sorted({*self.changed, *self.uncompared, *self.linked, *self.outdated})

    @property
    def outdated(self) -> list[str]:
        """The variables that only the user can mend, by assigning them again."""
        return self.lost + self.holders

    def message(self) -> str:
        """Return what was left alone and why, or "" if nothing was."""
        sentences = (
            ("Changed here since the job was submitted, and left alone", self.changed),
            ("Left alone, because a change here since the job was submitted cannot be ruled out", self.uncompared),
            ("Left alone with them, because they share objects", self.linked),
            ("Left alone, because the job's values could not be brought back", self.lost),
            ("Left alone, and no longer sharing objects with what came back", self.holders),
        )
        return " ".join(f"{words}: {name_list(names, NAMES_SHOWN)}." for words, names in sentences if names)

    def fix(self, job_name: str) -> str:
        """Return what the user can do, after which the message is no longer shown."""
        steps = [f"To take the job's values: `{self.command} --overwrite`."] if self.changed or self.uncompared else []
        steps += [f"Assign {name_list(self.outdated, NAMES_SHOWN)} again, or delete them."] if self.outdated else []
        return " ".join([*steps, f"To keep things as they are, and delete the job: `%ray_jobs forget {job_name}`."])


def read(folder: Path) -> LeftAlone:
    """Return what the last delivery of the job in `folder` left alone."""
    with logged(_log, "reading what a job left alone", NewerFormatError):
        return LeftAlone.from_dict(read_record(folder / _FILE, FORMAT) or {})
    return LeftAlone()


def write(folder: Path, left: LeftAlone) -> None:
    """Record what a delivery has left alone, in place of any earlier record."""
    with logged(_log, "recording what a job left alone", OSError):
        if left.names:
            write_record(folder / _FILE, FORMAT, left.to_dict())
        else:
            (folder / _FILE).unlink(missing_ok=True)


def note_replaced(folder: Path, names: Collection[str]) -> None:
    """Note that the user has assigned or deleted these names, which mends those that were outdated."""
    left = read(folder)
    if any(name in names for name in left.outdated):
        lost, holders = ([name for name in part if name not in names] for part in (left.lost, left.holders))
        write(folder, replace(left, lost=lost, holders=holders))

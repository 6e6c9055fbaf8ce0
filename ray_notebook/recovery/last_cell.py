"""Keeps the running cell in a file, so that a crash report can name it."""

import json
import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from ray_notebook.checkpoints import redact
from ray_notebook.host.records import NewerFormatError, read_record
from ray_notebook.host.suppressed import logged

_log = logging.getLogger(__name__)

VERSION = 1
_MAX_CHARACTERS = 3000


@dataclass(frozen=True)
class LastCell:
    """The record of the last cell that a kernel started."""

    number: int | None
    """What Jupyter shows beside the cell."""
    source: str = ""
    memory: int | None = None
    """The kernel's resident bytes as the cell began."""
    oom_kills: int | None = None
    finished: bool = False
    machine_oom_kills: int | None = None
    """The whole machine's count, which is read only in a container that is killed as a whole."""

    @property
    def name(self) -> str:
        """The cell's name in a message, such as "cell [4]"."""
        return cell_name(self.number)

    @property
    def title(self) -> str:
        """The cell's first line of code."""
        lines = [line.strip() for line in self.source.splitlines() if line.strip()]
        code = [line for line in lines if not line.startswith("#")] or lines or [""]
        return code[0][:80] + (" ..." if len(code) > 1 or len(code[0]) > 80 else "")


def cell_name(number: int | None) -> str:
    """Return "cell [4]", or "a cell" for one without a number."""
    return "a cell" if number is None else f"cell [{number}]"


def excerpt(source: str) -> str:
    """Return the part of a cell that may go to the disk. A secret can span lines, so a cell with one keeps one line."""
    # IPython numbers lines from the first that is not blank.
    text = re.sub(r"\A\s*\n", "", source[:_MAX_CHARACTERS])
    redacted = redact(text)
    return text if redacted == text else redacted.partition("\n")[0]


def title_of(source: str) -> str:
    """Return the first line of a cell's code, as far as it may go to the disk."""
    return LastCell(None, excerpt(source)).title


class CellFile:
    """The file that names the running cell.

    It is overwritten in place twice a cell, because a rename is slower and a kill does not split a small write.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._length = 0
        self._cell: LastCell | None = None

    def started(self, cell: LastCell) -> None:
        """Write down that this cell is running."""
        self._cell = cell
        data = json.dumps({"version": VERSION, **vars(cell)}).encode()
        # A failed write costs a crash report some detail, and no variable.
        with logged(_log, "writing down the running cell", OSError):
            os.pwrite(self._descriptor, data.ljust(self._length), 0)
            self._length = len(data)

    def finished(self) -> None:
        """Write down that the cell has ended, and drop its source."""
        if self._cell is not None:
            self.started(replace(self._cell, source="", finished=True))

    def was_deleted(self) -> bool:
        """Return whether someone has deleted the file since it was opened."""
        return os.fstat(self._descriptor).st_nlink == 0

    def close(self) -> None:
        """Close the file."""
        os.close(self._descriptor)


def is_number(value: object) -> bool:
    """Return whether a value from a file that may be damaged is a number that can be computed with."""
    return isinstance(value, int | float) and abs(value) < 2**63


def read(path: Path) -> LastCell | None:
    """Return the cell that `path` names, or None if it cannot be read."""
    data = None
    with logged(_log, "reading a run's last cell", NewerFormatError):
        data = read_record(path, VERSION, key="version", strict=True)
    if data is None:
        return None
    names = ("number", "memory", "oom_kills", "machine_oom_kills")
    number, memory, oom_kills, machine_kills = (data[key] if is_number(data.get(key)) else None for key in names)
    return LastCell(number, str(data.get("source", "")), memory, oom_kills, bool(data.get("finished")), machine_kills)

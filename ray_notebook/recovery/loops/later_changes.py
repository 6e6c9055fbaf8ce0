"""Finds the variables that cells have changed since a crashed cell's run was restored.

A value may pickle differently in another process, so checkpoints are compared only with others of the same kernel.
A kernel that has a cell to resume keeps `untouched.json` in its run's folder. It lists the variables that came back
as the crashed run had them, with their digests in the first checkpoint after that. The next kernel carries the list on.
"""

import logging
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from ray_notebook.checkpoints.reports import RestoreReport
from ray_notebook.checkpoints.storage import manifest
from ray_notebook.checkpoints.storage.manifest import Entry
from ray_notebook.host.records import NewerFormatError, read_record, write_record
from ray_notebook.host.suppressed import logged

FORMAT = 1
_RECORD = "untouched.json"

_log = logging.getLogger(__name__)


def entries_of(run: Path) -> dict[str, Entry]:
    """Return the entries of a run's newest checkpoint."""
    checkpoint = manifest.newest(run)
    return checkpoint.entries if checkpoint else {}


def untouched_in(run: Path, crashed: Path) -> set[str]:
    """Return the variables that the newest checkpoint of `run` has as that of `crashed` had them."""
    entries = entries_of(run)
    if run == crashed:
        return set(entries)
    digests = _read(run, crashed)
    return {name for name, digest in digests.items() if name in entries and digest in (None, _digest(entries, name))}


class LaterChanges:
    """Follows what becomes of the variables that this kernel, whose run is `own`, has from the run `crashed`."""

    def __init__(self, own: Path, crashed: Path) -> None:
        self.own, self.crashed = own, crashed
        self._fresh: dict[str, int] = {}  # The ids of restored values that no checkpoint has been read for yet.

    @property
    def needs_checkpoint(self) -> bool:
        """Whether `note_checkpoint` should be called before the next cell runs."""
        return bool(self._fresh)

    def note_restore(self, source: Path, report: RestoreReport, namespace: dict[str, Any]) -> None:
        """Note what a restore from the run `source` has just bound. Going back to an earlier state is a change."""
        newest = manifest.newest(source)
        if newest and newest.saved_at == report.saved_at:
            names = untouched_in(source, self.crashed).intersection(each.name for each in report.restored)
            self._fresh |= {name: id(namespace[name]) for name in names}
            self._write(dict.fromkeys(self._fresh))

    def note_checkpoint(self) -> None:
        """Take the digests of the restored variables from the checkpoint of the cell that restored them."""
        entries, fresh, self._fresh = entries_of(self.own), self._fresh, {}
        self._write(
            {
                name: _digest(entries, name) if name in entries and entries[name].identity == identity else "rebound"
                for name, identity in fresh.items()
            }
        )

    def changed(self, variables: Mapping[str, object]) -> set[str]:
        """Return those of this kernel's variables that may not be as the crashed run's last checkpoint has them."""
        now, then, untouched = entries_of(self.own), entries_of(self.crashed), untouched_in(self.own, self.crashed)

        def is_same(name: str, value: object) -> bool:
            if type(value) is types.ModuleType or self._fresh.get(name) == id(value):
                return True
            if name not in now or now[name].identity != id(value):
                return False
            return name in untouched or (name in then and _digest(now, name) == _digest(then, name))

        return {name for name, value in variables.items() if not is_same(name, value)}

    def _write(self, digests: Mapping[str, str | None]) -> None:
        with logged(_log, "noting which variables were restored", OSError):
            fields = {"crashed": self.crashed.name, "digests": {**_read(self.own, self.crashed), **digests}}
            write_record(self.own / _RECORD, FORMAT, fields)


def _read(run: Path, crashed: Path) -> dict[str, str | None]:
    with logged(_log, "reading which variables were restored", NewerFormatError):
        data = read_record(run / _RECORD, FORMAT, strict=True) or {}
        if data.get("crashed") == crashed.name and isinstance(data.get("digests"), dict):
            return dict(data["digests"])
    return {}


def _digest(entries: Mapping[str, Entry], name: str) -> str:
    # An entry names a part of another by its place among the exports of that other.
    parts = "".join(ascii(entries[other].exports) for other in sorted(entries[name].parts_of) if other in entries)
    return xxhash.xxh3_64_hexdigest((ascii(entries[name].content()) + parts).encode())

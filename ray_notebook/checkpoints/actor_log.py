"""The file that tells a restore which actors were used after the checkpoint, since their state does not go back.

Each save begins a new period, and its checkpoint records the number. A line is `FORMAT EVENT ACTOR PERIOD`. Only the
first call to an actor in each period is written, and only if a save has met that actor.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints.storage import store
from ray_notebook.host.suppressed import logged

FILE = "actor-calls.log"

_FORMAT = "1"
_CALLED, _LENT = "called", "lent"
_ANY = "any"  # In place of an actor, this stands for a call to any task or actor.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ActorUse:
    """What a kernel did with its actors after one checkpoint."""

    called: set[str] = field(default_factory=set)
    lent: set[str] = field(default_factory=set)  # Tasks or other actors have had their handles, at any time.

    def may_have_changed(self, actor_ids: Collection[str]) -> bool:
        """Say whether the kernel started work that could have called one of these actors."""
        return _ANY in self.called and not self.lent.isdisjoint(actor_ids)


class ActorLog:
    """Writes down the use of actors in the folder that `run_folder` gives. Any thread may call it."""

    def __init__(self, run_folder: Callable[[], Path | None]) -> None:
        self._run_folder = run_folder
        self._folder: Path | None = None
        self._period = 0
        self._saved: set[str] = set()
        self._lent: set[str] = set()
        self._lent_written: set[str] = set()
        self._unwritten: set[str] = set()  # Those whose next call is their first in this period.

    def begin_period(self, saved: Iterable[str]) -> dict[str, Any]:
        """Note that a save has met these actors, and return what its checkpoint needs for `read`."""
        self._period += 1
        folder = self._run_folder()
        if folder != self._folder:
            self._folder, self._lent_written = folder, set()
        self._saved.update(saved)
        if not self._saved or folder is None:
            return {}
        self._unwritten = self._saved | {_ANY}
        for actor_id in (self._lent & self._saved) - self._lent_written:
            self.note_lent(actor_id)
        return {"run": folder.name, "period": self._period}

    def note_any_call(self) -> None:
        """Note a call to a task or an actor."""
        if _ANY in self._unwritten:
            self._write_call(_ANY)

    def note_call(self, actor_id: str) -> None:
        """Note a call to an actor."""
        self.note_any_call()
        if actor_id in self._unwritten:
            self._write_call(actor_id)

    def note_lent(self, actor_id: str) -> None:
        """Note that a handle to an actor has been serialized for others."""
        self._lent.add(actor_id)
        self.note_any_call()
        if actor_id in self._saved and actor_id not in self._lent_written:
            self._lent_written.add(actor_id)
            self._write(_LENT, actor_id)

    def inherit(self, lent: Collection[str]) -> None:
        """Note that an earlier kernel gave out the handles of these actors."""
        self._lent.update(lent)

    def _write_call(self, actor_id: str) -> None:
        self._unwritten.discard(actor_id)
        self._write(_CALLED, actor_id)

    def _write(self, event: str, actor_id: str) -> None:
        if self._folder is not None:
            with logged(_log, "noting the use of an actor", OSError):
                store.append(self._folder / FILE, f"{_FORMAT} {event} {actor_id} {self._period}\n".encode())


def read(store_folder: Path, mark: Mapping[str, Any]) -> ActorUse:
    """Return the use of actors after the checkpoint for which `begin_period` gave this mark.

    The checkpoint's store is the run's folder, or lies inside it.
    """
    use = ActorUse()
    folders = (folder for folder in (store_folder, *store_folder.parents) if folder.name == mark.get("run"))
    with logged(_log, "reading the use of actors", OSError):
        for line in (next(folders, store_folder) / FILE).read_text(errors="replace").splitlines() if mark else ():
            match line.split():
                case "1", "lent", actor_id, _:
                    use.lent.add(actor_id)
                case "1", "called", actor_id, period if period.isdecimal() and int(period) >= mark["period"]:
                    use.called.add(actor_id)
    return use

"""The actors that `--keep-actors` has detached, written down so that the next kernel can take them over.

That is done only where no supervisor would keep them, as with `--address`.
"""

import contextlib
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints import running_work
from ray_notebook.checkpoints.load.restoring import Restored
from ray_notebook.checkpoints.storage import store
from ray_notebook.engine import actors
from ray_notebook.host.suppressed import logged

_FILE = "actors.log"

_log = logging.getLogger(__name__)


class KeptActors:
    """The actors that outlive one kernel because of `--keep-actors`, and the file that lists them.

    Without `keep_new`, only the actors of earlier kernels are kept.
    """

    def __init__(self, folder: Path, namespace: dict[str, Any], keep_new: bool) -> None:
        self._folder = folder
        self._keep_new = keep_new
        self._lifetimes = actors.ActorLifetimes(namespace, self._append, _is_needed)
        self.install()

    def install(self) -> None:
        """Start keeping the actors that cells create. This has no effect until Ray has been imported."""
        if self._keep_new:
            self._lifetimes.install()

    def note_named(self, ids: Collection[str]) -> None:
        """Note that variables hold these actors."""
        self._lifetimes.note_named(ids)

    def inherit(self, folder: Path, restored: Restored) -> int:
        """Take over a dead run's actors, end those that its checkpoint does not hold, and count the ended ones."""
        if store.in_use(folder):
            return 0
        listed = _read(folder)
        for actor_id in listed.keys() & restored.handles.keys():
            self._lifetimes.adopt(restored.handles[actor_id])
        held = {actor_id for entry in restored.checkpoint.entries.values() for actor_id in entry.actors}
        return actors.end({actor_id: state for actor_id, state in listed.items() if state and actor_id not in held})

    def reconnected(self, handles: dict[str, Any]) -> None:
        """Follow the handles of a new connection to Ray in place of the old ones."""
        for actor_id in _read(self._folder).keys() & handles.keys():
            self._lifetimes.adopt(handles[actor_id])

    def hand_over(self, successor: "KeptActors") -> None:
        """Give all actors to a later run of the same kernel, which has none yet."""
        successor._lifetimes.uninstall()
        self._lifetimes.uninstall()
        self._lifetimes, successor._lifetimes = successor._lifetimes, self._lifetimes
        successor._lifetimes.record = successor._append
        for actor_id, state in _read(self._folder).items():
            successor._append(actor_id, state)
        (self._folder / _FILE).unlink(missing_ok=True)
        successor.install()

    def close(self) -> None:
        """End all kept actors."""
        self._lifetimes.close()

    def _append(self, actor_id: str, state: bytes) -> None:
        with logged(_log, "noting a kept actor", OSError):
            store.append(self._folder / _FILE, f"{actor_id} {state.hex()}\n".encode())


def detached_ids(folder: Path) -> set[str]:
    """Return the ids of the actors that `--keep-actors` has detached for the run in `folder`."""
    return set(_read(folder))


def _is_needed() -> bool:
    work = running_work.current()
    return work is None or not work.keeps_actors()


def _read(folder: Path) -> dict[str, bytes]:
    """Return each actor's serialized handle, which is empty for one that other actors may be using."""
    listed = {}
    with contextlib.suppress(OSError, ValueError):
        for line in (folder / _FILE).read_text().splitlines():
            actor_id, _, state = line.partition(" ")
            listed[actor_id] = bytes.fromhex(state)
    return listed

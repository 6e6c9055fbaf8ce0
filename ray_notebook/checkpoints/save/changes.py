"""Notes in each checkpoint when a variable was last seen to change, which a rebuild asks about its inputs."""

from collections.abc import Mapping

from ray_notebook.checkpoints.storage.links import Links, differing
from ray_notebook.checkpoints.storage.manifest import Checkpoint, Entry
from ray_notebook.host.graphs import reachable

CHANGED_AFTER = "changed_after"
"""The key under which a checkpoint's environment has the result of `changed_after`."""


def noted_in(checkpoint: Checkpoint | None) -> dict[str, int]:
    """Return what `changed_after` gave for a checkpoint."""
    return dict(checkpoint.environment.get(CHANGED_AFTER, {})) if checkpoint else {}


def changed_after(base: Checkpoint, entries: Mapping[str, Entry]) -> dict[str, int]:
    """Return, for each variable that has changed in this run, the last cell after which it was saved with other data.

    `base` is the checkpoint before the one that has these `entries`.
    """
    cells = {name: cell for name, cell in noted_in(base).items() if name in entries}
    if base.cell.count is None:
        return cells
    # A save in the middle of a cell says nothing about the statements that followed it.
    return cells | dict.fromkeys(changed(base, entries), base.cell.count - (not base.cell.finished))


def changed(base: Checkpoint, entries: Mapping[str, Entry]) -> set[str]:
    """Return the entries that are saved with other data than in `base`, which the same kernel has written."""
    # A value is stored in another form once it shares a part with another variable, so such a one is not compared.
    compared = {
        name
        for name, old in base.entries.items()
        if (new := entries.get(name)) and new.needs == old.needs and not (old.reason or new.reason or new.is_class)
    }
    return reachable(differing(base.entries, entries, ignore_looks=True), Links(entries).holders, among=compared)

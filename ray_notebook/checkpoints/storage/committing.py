"""The end of a save: the checkpoint is written, history gains a step, and what is no longer needed is deleted."""

import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from ray_notebook.checkpoints.storage import cell_history, manifest, retention, store
from ray_notebook.checkpoints.storage.chunks import blob_size
from ray_notebook.checkpoints.storage.links import differing
from ray_notebook.checkpoints.storage.manifest import Checkpoint
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.suppressed import logged

_NEARLY_FULL_BYTES = 16 << 20

_log = logging.getLogger(__name__)


def make_room(root: Path, size: int) -> None:
    """Delete history if the disk is too full for `size` more bytes, because a checkpoint comes first."""
    with _history_faults_logged():
        if shutil.disk_usage(root).free < size + _NEARLY_FULL_BYTES:
            retention.free_disk(root, size)


def commit(
    folder: Path, base: Checkpoint, checkpoint: Checkpoint, root: Path | None, budget: Callable[[], int], *, grew: bool
) -> None:
    """Write `checkpoint`, keep `base` in the history if it was its cell's last, and meet the budget of any `root`.

    `grew` says that `checkpoint` has brought new chunks. A fault in the history never fails the save.
    """
    names = (*base.names(), *checkpoint.names())
    changed = not differing(base.entries, checkpoint.entries, ignore_looks=True).isdisjoint(names)
    if root:
        make_room(root, 0)
    manifest.write(folder, checkpoint, changed=changed)
    manifest.tidy(folder, checkpoint)
    if root is None:
        return
    is_run = (folder / store.OWNER).exists()
    ends_a_cell = cell_history.is_step(base) and base.cell != checkpoint.cell
    if is_run and (ends_a_cell or grew):
        with _history_faults_logged(), cell_history.changing(folder) as history:
            if ends_a_cell:
                history.add(base, retention.spare_on_disk(folder))
            history.measure()
            grew |= history.totals.size + _own_bytes(folder) > history.totals.limit
    if grew:
        left = retention.fit(root, budget(), folder)
        if left < 0:
            manifest.tidy(folder, checkpoint, history=False)
        if is_run:
            with _history_faults_logged(), cell_history.changing(folder) as history:
                history.totals.limit = history.totals.size + _own_bytes(folder) + left
    with _history_faults_logged():
        retention.free_disk(root, 0)


def _own_bytes(folder: Path) -> int:
    checkpoint_bytes = sum(item.path(folder).stat().st_size for item in manifest.listing(folder))
    return checkpoint_bytes + blob_size(os.listdir(folder / "chunks"))


def _history_faults_logged() -> logged:
    return logged(_log, "keeping the history", OSError, ValueError, RayNotebookError)

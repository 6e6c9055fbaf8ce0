"""Writes the join file, from which a batch job reads its cluster's address and token.

Only its owner can read it. It keeps the token out of job scripts and command lines, which other users can see.
"""

import logging
from pathlib import Path
from typing import Any

import psutil

import ray_notebook
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import trust
from ray_notebook.host.files import write_atomic
from ray_notebook.host.paths import private_dir
from ray_notebook.host.records import read_record, write_record
from ray_notebook.host.suppressed import logged

FORMAT = 1
FILE_NAME = "ticket.json"
START_SCRIPT = "start_worker.py"

_PACKAGE = Path(ray_notebook.__file__).parent

_log = logging.getLogger(__name__)


def write(record: ClusterRecord, shared: Path) -> None:
    """Write the join file and a copy of the start script into `shared`, a folder that the workers can reach."""
    try:
        private_dir(shared)
    except RayNotebookError:
        raise RayNotebookError(f"Cannot create the folder {shared}. Name another --shared-dir.") from None
    if refusal := trust.verdict(shared, inside=False):
        raise RayNotebookError(f"{refusal.message('no worker starts from there')} Or name another --shared-dir.")
    trust.make_private(shared)
    content = {
        "address": record.address,
        "token": record.read_token(),
        "python_version": record.python_version,
        "ray_version": record.ray_version,
        "package": str(_PACKAGE),
        "libraries": str(Path(psutil.__file__).parents[1]),
    }
    try:
        write_atomic(shared / START_SCRIPT, (_PACKAGE / "engine" / "boot" / START_SCRIPT).read_bytes())
        write_record(shared / FILE_NAME, FORMAT, content)
    except OSError as error:
        raise RayNotebookError(f"Cannot write in {shared}: {error.strerror}. Name another --shared-dir.") from None


def read(path: Path) -> dict[str, Any] | None:
    """Return the content of a join file, or None if it is gone because the cluster has stopped."""
    return read_record(path, FORMAT)


def remove(shared: Path) -> None:
    """Delete the join file in `shared`, so that the token is gone and a job that starts later exits."""
    with logged(_log, "removing the join file", OSError):
        (shared / FILE_NAME).unlink(missing_ok=True)

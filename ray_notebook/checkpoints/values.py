"""Handing variables from one process to another, in the format of a checkpoint."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints import cell_names
from ray_notebook.checkpoints.isolation.watchdog import HANG_S
from ray_notebook.checkpoints.load import restoring
from ray_notebook.checkpoints.reports import Cell, RestoreReport, Variable
from ray_notebook.checkpoints.save import save_process
from ray_notebook.checkpoints.save.builder import SaveRequest
from ray_notebook.checkpoints.save.prefetch import Prefetcher
from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.checkpoints.save.walk import functions_in
from ray_notebook.checkpoints.storage import manifest, store
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.graphs import reachable


def save_values(folder: Path, namespace: dict[str, Any], names: Collection[str]) -> list[Variable]:
    """Save these variables whole, credentials included, in this process."""
    store.create(folder)
    values = {name: namespace[name] for name in names if name in namespace}
    prefetcher = Prefetcher(Variables(values), for_others=True)
    prefetcher.deep = set(values)
    number = store.last_number(folder) + 1
    request = SaveRequest(
        folder,
        number,
        Cell(None, "", time.time()),
        namespace,
        values.copy,
        prefetcher.prefetch(values, follow=False),
        named={cell_names.EVERYTHING: number},
        modules=Variables(namespace).modules_used_so_far(),
        thorough=True,
        keep_credentials=True,
        whole_values=True,
    )
    problem = save_process.save_here(request, HANG_S).get("problem")
    checkpoint = manifest.newest(folder)
    if problem or checkpoint is None:
        raise RayNotebookError(f"Variables could not be saved in {folder}: {problem}. Make room there and try again.")
    return [checkpoint.variable(name) for name in sorted(values)]


def load_values(folder: Path, namespace: dict[str, Any]) -> RestoreReport:
    """Bind all that `save_values` saved. The working folder and import path stay as they are."""
    checkpoint = restoring.newest(folder, None)
    return restoring.load(folder, checkpoint, namespace, checkpoint.names()).report


def names_read(names: Collection[str], namespace: dict[str, Any]) -> set[str]:
    """Return those of `names` that are variables, and all variables that their functions and objects may use."""
    variables = Variables(namespace).all()

    def globals_of(name: str) -> set[str]:
        functions = (each for each in functions_in(variables[name]) if each.__globals__ is namespace)
        return {used for each in functions for used in cell_names.names_used(each.__code__)}

    return reachable(names, globals_of, among=variables)

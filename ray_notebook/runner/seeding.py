"""Gives a job the state of the global random generators that the notebook has seeded.

What a job draws does not advance the notebook's generators. So each cell that seeds serves one job only. Otherwise
several jobs would draw the same numbers, or the same ones shifted by what the notebook had drawn in between.
"""

import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints import random_states
from ray_notebook.checkpoints.settings import cell_texts
from ray_notebook.checkpoints.storage.chunks import Chunks
from ray_notebook.host.after_import import after_import
from ray_notebook.host.patches import Patches

_SEEDS_ALL = r"\b(?:set_seed|set_random_seed|seed_everything)\("
_SEEDS_ONE = {"random": r"(?<![\w.])random\.seed\(", "numpy.random": r"\.random\.seed\(", "torch": r"\bmanual_seed\("}

# For each generator: how many cells had seeded it when a job was last given its state.
_given: dict[str, int] = {}


def generators_to_send() -> list[str]:
    """Return the generators whose present state a new job is to start from, and note that a job has had it."""
    cells = [text for text in cell_texts.texts() if "seed" in text and "run_cell_magic('ray_job'" not in text]
    names = []
    for name in random_states.random_states():
        seeds = re.compile("|".join(filter(None, (_SEEDS_ALL, _SEEDS_ONE.get(name)))))
        count = sum(bool(seeds.search(text)) for text in cells)
        if count != _given.get(name, 0):
            _given[name] = count
            names.append(name)
    return names


def set_states(names: Collection[str], environment: dict[str, Any], folder: Path) -> None:
    """Give these generators the states that a job's inputs in `folder` hold, each once its module is imported."""

    def reseed(name: str, module: object) -> None:
        random_states.reseed(environment, Chunks(folder), but={*random_states.MODULES, random_states.CUDA} - {name})

    for name in names:
        after_import(Patches(), name, functools.partial(reseed, name))

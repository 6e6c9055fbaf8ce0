"""Reading the states of the global random generators, and setting them again."""

import importlib
import logging
import pickle
import sys
from collections.abc import Collection
from typing import Any

from ray_notebook.checkpoints import libraries
from ray_notebook.checkpoints.devices import health, torch_memory
from ray_notebook.checkpoints.storage.chunks import Chunks, Damaged
from ray_notebook.host.suppressed import logged

_log = logging.getLogger(__name__)

CUDA = "torch.cuda"
# A module, and its functions that get and set the state of its global generator.
_GENERATORS = {
    "random": ("getstate", "setstate"),
    "numpy.random": ("get_state", "set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
}
MODULES = (*_GENERATORS, *libraries.WITH_GLOBAL_GENERATOR)


def random_states(modules: Collection[str] = MODULES) -> dict[str, Any]:
    """Return the states of the global random generators of those `modules` that have been imported."""
    states = {}
    for name in filter(sys.modules.get, modules):
        with logged(_log, f"reading the state of {name}"):  # It may be half imported, or not the real module.
            if name in libraries.WITH_GLOBAL_GENERATOR:
                states[name] = libraries.file_of(name).random_state()
            elif get := getattr(sys.modules[name], _GENERATORS[name][0], None):
                states[name] = get().tolist() if name == "torch" else get()
    return states


def cuda_states() -> list[list[int]] | None:
    """Return the states of CUDA's generators, or None if they cannot be read."""
    with logged(_log, "reading CUDA's random state"):
        return None if health.lasting_error() else torch_memory.random_states()
    return None


def describe(
    states: dict[str, Any], cuda: list[list[int]] | None, earlier: dict[str, Any], chunks: Chunks
) -> dict[str, Any]:
    """Store the states, and return the part of a checkpoint's `environment` that names them.

    If the kernel could not read CUDA's generators, `cuda` is None, and they stay as the `earlier` environment has them.
    """
    pickled = {name: pickle.dumps(state) for name, state in states.items()}
    if cuda is None:
        pickled |= {name: stored for name, stored in _stored_states(earlier, chunks).items() if name == CUDA}
    elif CUDA in sys.modules:
        pickled[CUDA] = pickle.dumps(cuda)
    with logged(_log, "storing the random states", OSError):
        return {"random": [chunks.put(pickle.dumps(pickled))]}
    return {}


def reseed(environment: dict[str, Any], chunks: Chunks, but: Collection[str] = ()) -> list[str]:
    """Give the global random generators their saved states, `but` for some. Return those of them that had one."""
    states = _stored_states(environment, chunks)
    for name, stored in states.items():
        if name not in but and (name in sys.modules or name.partition(".")[0] in sys.modules):
            set_state(name, stored)
    return [name for name in states if name in but]


def changed_since(environment: dict[str, Any], chunks: Chunks) -> list[str]:
    """Return the modules whose global random generators no longer have their saved states."""
    stored = _stored_states(environment, chunks)
    now = random_states([name for name in MODULES if name in stored])
    if CUDA in stored and (cuda := cuda_states()) is not None:
        now[CUDA] = cuda
    return [name for name, state in now.items() if pickle.dumps(state) != stored[name]]


def set_state(name: str, pickled: bytes) -> None:
    """Give the global generator of the module `name` a state. Another version of the library may refuse it."""
    with logged(_log, f"setting the state of {name}"):
        module, state = importlib.import_module(name), pickle.loads(pickled)
        if name in libraries.WITH_GLOBAL_GENERATOR:
            libraries.file_of(name).set_random_state(state)
            return
        setter = torch_memory.set_random_states if name == CUDA else getattr(module, _GENERATORS[name][1])
        setter(module.tensor(state, dtype=module.uint8, device="cpu") if name == "torch" else state)


def _stored_states(environment: dict[str, Any], chunks: Chunks) -> dict[str, bytes]:
    states: dict[str, bytes] = {}
    with logged(_log, "reading the random states", Damaged):
        for chunk in environment.get("random", ()):
            states |= pickle.loads(chunks.get(chunk))
    return states

"""PyTorch's optimizers, modules and data loaders. Its tensors are in `serializers.arrays`."""

import weakref
from typing import Any

from ray_notebook.checkpoints.libraries.support import (
    Caveat,
    Reduced,
    StoredCall,
    Support,
    attributes_of,
    by_attributes,
    keeping,
    with_attributes,
)

_NEW_WORKERS = Caveat(
    "A DataLoader in it comes back without its persistent workers. It starts new ones when it is next used, so its "
    "random order and its workers' seeds will differ."
)


def watched_step(optimizer: Any) -> Any:
    """Return a `step` that notes its calls, like the one that a scheduler gives its optimizer and warns without."""
    reference = weakref.ref(optimizer)

    def step(*arguments: Any, **options: Any) -> Any:
        owner: Any = reference()
        owner._opt_called = True
        return type(owner).step(owner, *arguments, **options)

    vars(step)["_wrapped_by_lr_sched"] = True
    return step


def _reduce_optimizer(optimizer: Any) -> Reduced | None:
    reduced = keeping("_optimizer_.*_hooks|_opt_called")(optimizer)
    if reduced and hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched"):
        return with_attributes(reduced, {"step": StoredCall(watched_step, optimizer)})
    return reduced


def _reduce_loader(loader: Any) -> Reduced | None:
    attributes = attributes_of(loader)
    if attributes.get("_iterator") is None:
        return None
    return by_attributes(loader, attributes | {"_iterator": None}, _NEW_WORKERS)


def _reduce_scaler(scaler: Any) -> Reduced:
    """A GradScaler's own pickling reads the GPU, and fails in the middle of a step, which it tracks by `id`."""
    attributes = attributes_of(scaler)
    if steps := attributes.get("_per_optimizer_states"):
        attributes["_per_optimizer_states"] = type(steps)(steps.default_factory)
    return by_attributes(scaler, attributes)


def _reduce_module(module: Any) -> Reduced | None:
    """`weight_norm` and the like give a module a class of its own that declines to be pickled. We store that class."""
    return by_attributes(module) if type(module).__module__ == "torch.nn.utils.parametrize" else None


_SCRIPT = "TorchScript keeps its code and weights in native code, where they cannot be saved"

SUPPORT = Support(
    reducers={
        "DataLoader": _reduce_loader,
        "GradScaler": _reduce_scaler,
        "Module": _reduce_module,
        "Optimizer": _reduce_optimizer,
    },
    unsaved={
        **dict.fromkeys(("ScriptModule", "ScriptFunction"), _SCRIPT),
        "_BaseDataLoaderIter": "the place of an iterator in its DataLoader cannot be saved",
    },
)

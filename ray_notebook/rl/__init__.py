"""This package lets any number of external simulators supply RLlib with experience, through a gateway.

The names load on first use, so that `ray_notebook.rl.client` needs neither Ray nor torch.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.errors import RayNotebookError as _RayNotebookError

if _TYPE_CHECKING:
    from ray_notebook.rl._config import gateway
    from ray_notebook.rl._directory import find
    from ray_notebook.rl._evaluation import evaluate
    from ray_notebook.rl._launch import launch

__all__ = ["evaluate", "find", "gateway", "launch"]

_MODULES = {"evaluate": "_evaluation", "find": "_directory", "gateway": "_config", "launch": "_launch"}


def __getattr__(name: str) -> _Any:
    if name == "client":
        return _import_module(f"{__name__}.client")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(_import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        raise _RayNotebookError(
            f"rl.{name} needs {error.name}, which is not installed. Run: pip install 'ray[rllib]' torch"
        ) from error


def __dir__() -> list[str]:
    return sorted([*__all__, "client"])

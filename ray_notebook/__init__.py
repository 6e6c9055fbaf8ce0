"""Runs Ray outside the Jupyter kernel, and saves the kernel's variables so that a crash loses nothing.

The public names load on first use, so that `%load_ext ray_notebook` and the Jupyter server never import Ray.
"""

from importlib import import_module as _import_module
from typing import Any

from ray_notebook.errors import RayNotebookError

__all__ = [
    "RayNotebookError",
    "cancel",
    "doctor",
    "inspect",
    "jobs",
    "no_replay",
    "restart",
    "start",
    "state",
    "status",
    "stop",
    "workers",
]

_RELEASE = "0.2.0"  # The release that this process has loaded. See host/same_release.py.

_FUNCTIONS = {
    "cancel": "api.tasks",
    "doctor": "api.doctor",
    "no_replay": "engine.no_replay",
    "restart": "api.lifecycle",
    "start": "api.lifecycle",
    "status": "api.clusters",
    "stop": "api.lifecycle",
}


def __getattr__(name: str) -> Any:
    if name in _FUNCTIONS:
        return getattr(_import_module(f"{__name__}.{_FUNCTIONS[name]}"), name)
    if name in ("inspect", "jobs", "state", "workers", "rl", "tune"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)


def load_ipython_extension(shell: Any) -> None:
    """Register the magics. IPython calls this for `%load_ext ray_notebook`."""
    _import_module(f"{__name__}.ipython.magics").register(shell)


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    return [{"src": "labextension", "dest": "ray-notebook"}]


def _jupyter_server_extension_points() -> list[dict[str, Any]]:
    return [{"module": f"{__name__}.server", "app": _import_module(f"{__name__}.server.app").RayNotebookApp}]

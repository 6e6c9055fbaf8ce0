"""Adds and removes the worker nodes of a cluster. These functions do what `%ray_workers` does."""

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api.workers import adapt, add, remove, scale, script, wait
from ray_notebook.api.workers import list_workers as list

__all__ = ["adapt", "add", "list", "remove", "scale", "script", "wait"]

"""Looks inside running work. These functions do what `%ray_inspect` does, and return what its `--json` prints.

A result is a dict whose keys can also be read as attributes. In each function `name` is the cluster, which by default
is the one that this process is attached to.
"""

import os
from pathlib import Path
from typing import Any

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import clusters, stacks
from ray_notebook.api.inspect_views import VIEWS
from ray_notebook.host.argument_types import explains_wrong_types

__all__ = ["errors", "objects", "profile", "stack", "tasks", "timeline"]


class _Result(clusters.Status):
    """The JSON of a view, which a notebook shows as the magic does."""

    def __init__(self, view: str, result: Any) -> None:
        super().__init__(result.to_dict())
        self._view, self._result = view, result

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(VIEWS[self._view].text(self._result))

    def _repr_html_(self) -> str | None:
        html = VIEWS[self._view].html
        return html(self._result) if html else None


def _read(view: str, name: str | None, **options: Any) -> _Result:
    return _Result(view, VIEWS[view].read(clusters.find(name), **options))


@explains_wrong_types
def tasks(*, name: str | None = None) -> dict[str, Any]:
    """Return the running tasks and the actors, with stragglers first, and the progress of each notebook's cells."""
    return _read("tasks", name)


@explains_wrong_types
def errors(*, name: str | None = None) -> dict[str, Any]:
    """Return the failures of tasks, grouped by function and exception."""
    return _read("errors", name)


@explains_wrong_types
def objects(*, name: str | None = None) -> dict[str, Any]:
    """Return the largest objects of the object store, with what holds each."""
    return _read("objects", name)


@explains_wrong_types
def timeline(*, output: str | os.PathLike[str] | None = None, name: str | None = None) -> dict[str, Any]:
    """Return the newest tasks, by worker and time. `output` is a file for Perfetto, or an .html file for a picture."""
    found = _read("timeline", name)
    if output is not None:
        VIEWS["timeline"].write(found._result, Path(output))
    return found


@explains_wrong_types
def stack(what: str | int, *, native: bool = False, name: str | None = None) -> dict[str, Any]:
    """Return the stacks of a task, an actor, a job or a kernel, given by name, id or pid. `native` needs py-spy."""
    return _read("stack", name, what=str(what), native=native)


@explains_wrong_types
def profile(what: str | int, *, seconds: float = stacks.DEFAULT_SECONDS, name: str | None = None) -> dict[str, Any]:
    """Sample a task, an actor, a job or a kernel for a few seconds, and return where it spent them."""
    return _read("profile", name, what=str(what), seconds=seconds)

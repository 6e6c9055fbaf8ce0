"""Lists, saves and restores a notebook's variables. These functions do what `%ray_state` does."""

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api.rebuilding import rebuild
from ray_notebook.api.state import exclude, export_file, forget, import_file, include, restore, resume, save, undo
from ray_notebook.api.state import list_history as history
from ray_notebook.api.state import list_saved as list

__all__ = [
    "exclude",
    "export_file",
    "forget",
    "history",
    "import_file",
    "include",
    "list",
    "rebuild",
    "restore",
    "resume",
    "save",
    "undo",
]

"""Works out which notebook a kernel belongs to, and follows that notebook through renames and moves."""

import contextlib
import functools
import os
from dataclasses import replace
from typing import Any

from ray_notebook.host.platform import notebook_service
from ray_notebook.host.processes import ProcessId
from ray_notebook.recovery import batch_runs, jupyter_sessions
from ray_notebook.recovery.notebook import VSCODE_NAME, Notebook, working_folder
from ray_notebook.recovery.notebook_file import NotebookFile, is_untitled

__all__ = ["Notebook", "identify"]


def identify(shell: Any) -> Notebook:
    """Return the notebook that this shell belongs to now. After the first call, this usually costs one `stat`."""
    if getattr(shell, "kernel", None) is None:
        # A terminal started from a notebook inherits that notebook's name, and is not that notebook.
        return Notebook(working_folder())
    return _tracker(shell).notebook()


class _Tracker:
    """Remembers one kernel's notebook, and looks for it again when its path no longer leads to its file."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._notebook = _first_look(shell)
        self._last_seen = self._notebook.file

    def notebook(self) -> Notebook:
        """Return the notebook with its present path."""
        known = self._notebook
        if known.front_end is None and VSCODE_NAME in self._shell.user_ns:
            self._notebook = _first_look(self._shell)
            self._last_seen = self._notebook.file
        elif known.path and known.file and (seen := NotebookFile.at(known.path)) != self._last_seen:
            path = known.path if seen and seen.is_inode_of(known.file) else _search(known)
            file = NotebookFile.at(path) if path else None
            if file is not None:
                self._notebook = replace(known, path=path, file=file, fixed_key=known.key)
            self._last_seen = file or seen
        return self._notebook


_tracker = functools.cache(_Tracker)


def _first_look(shell: Any) -> Notebook:
    connection_file, launched_at = _connection_file(), None
    with contextlib.suppress(OSError):
        launched_at = os.path.getmtime(connection_file or "")
    launcher_pid = os.environ.get("JPY_PARENT_PID", "")
    launcher = ProcessId.of(int(launcher_pid)) if launcher_pid.isdecimal() else None
    notebook = Notebook(
        working_folder(), connection_file, service=notebook_service(), launcher=launcher, launched_at=launched_at
    )
    # A batch run inherits the session name of any notebook that it was started from.
    if batch_runs.is_batch_kernel(shell):
        path = batch_runs.notebook_path(shell, launcher.pid if launcher else None)
        notebook = replace(notebook, front_end="batch", path=path)
    elif VSCODE_NAME in shell.user_ns:
        notebook = replace(notebook, front_end="vscode", path=_vscode_path(shell))
    else:
        notebook = replace(notebook, path=_session_path(shell, notebook))
    if notebook.path is None or notebook.machines_notebook:
        return notebook
    notebook = replace(notebook, file=NotebookFile.at(notebook.path))
    return replace(notebook, fixed_key=_earlier_key(notebook))


def _earlier_key(notebook: Notebook) -> str | None:
    """Return the key of the notebook's last run, under which its kept work and its logs are."""
    from ray_notebook.recovery import history, runs  # `%load_ext` imports this module, and does not need these.

    related = history.related(notebook, runs.known_roots())
    alike = (run for run in related if (run.notebook.front_end == "batch") == (notebook.front_end == "batch"))
    return next((run.folder.parent.name for run in alike), None)


def _vscode_path(shell: Any) -> str | None:
    path = _absolute(shell, shell.user_ns[VSCODE_NAME])
    # A notebook that has never been saved has no file, and the next new one gets its name.
    is_unsaved = path and is_untitled(path) and os.path.dirname(shell.user_ns[VSCODE_NAME]) in ("", "/")
    return None if is_unsaved else path


def _session_path(shell: Any, notebook: Notebook) -> str | None:
    """Return the path of a Jupyter session's notebook. The environment has the path that it had at the launch."""
    at_launch = _absolute(shell, os.environ.get("JPY_SESSION_NAME"))
    if at_launch is None or notebook.service:
        return at_launch
    present, file = _ask_server(notebook), NotebookFile.at(at_launch)
    if present and (os.path.exists(present) or file is None):
        return present
    is_taken = file and is_untitled(at_launch) and file.born_after(notebook.launched_at)
    return None if is_taken else at_launch


def _search(notebook: Notebook) -> str | None:
    """Return the path of a notebook whose file was renamed, moved or replaced, or None if it cannot be found."""
    assert notebook.path and notebook.file
    renamed = notebook.file.find_in(os.path.dirname(notebook.path))
    return renamed or _ask_server(notebook) or notebook.present_path()


def _ask_server(notebook: Notebook) -> str | None:
    if notebook.front_end or not (notebook.connection_file and notebook.kernel_id and notebook.launcher):
        return None
    return jupyter_sessions.present_path(notebook.connection_file, notebook.kernel_id, notebook.launcher.pid)


def _absolute(shell: Any, name: object) -> str | None:
    if not name or not isinstance(name, str):
        return None
    if os.path.isabs(name):
        return os.path.normpath(name)
    # Older servers give a path from their own root, but start the kernel in the notebook's folder.
    return os.path.join(str(shell.starting_dir), os.path.basename(name))


def _connection_file() -> str | None:
    from ipykernel.kernelapp import IPKernelApp

    if not IPKernelApp.initialized():
        return None
    return str(IPKernelApp.instance().abs_connection_file)

"""Finds and creates the folders that hold our files."""

import functools
import logging
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

from ray_notebook.errors import RayNotebookError
from ray_notebook.host.suppressed import logged

HOME_VARIABLE = "RAY_NOTEBOOK_HOME"

# A socket's path holds 107 bytes. Ray's own part takes 64, and ours 18 more.
_MAX_TEMP_ROOT_BYTES = 25

_log = logging.getLogger(__name__)


def home() -> Path:
    """Return the folder of all records and checkpoints. It may not exist yet."""
    chosen = os.environ.get(HOME_VARIABLE)
    return _absolute_once(chosen) if chosen else platformdirs.user_state_path("ray-notebook")


@functools.cache
def _absolute_once(chosen: str) -> Path:
    """Make a path absolute only once, so that it stays the same when the working folder changes."""
    return Path(chosen).expanduser().absolute()


def with_tilde(path: Path) -> str:
    """Return a path for showing, with `~` for the user's home, so that a shared notebook does not name the user."""
    user_home = Path(os.path.expanduser("~"))
    return str("~" / path.relative_to(user_home) if user_home.name and path.is_relative_to(user_home) else path)


def config_file() -> Path:
    """Return the path of the user's TOML file of defaults. It may not exist."""
    chosen = os.environ.get("RAY_NOTEBOOK_CONFIG")
    return _absolute_once(chosen) if chosen else platformdirs.user_config_path("ray-notebook") / "config.toml"


def private_dir(path: Path) -> Path:
    """Create `path` and its missing parents with mode 0700, and return it. Existing folders keep their mode."""
    try:
        for folder in reversed([p for p in (path, *path.parents) if not p.is_dir()]):
            folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise RayNotebookError(
            f"Cannot create the folder {path}: {error.strerror}. Set {HOME_VARIABLE} to a folder that you can write."
        ) from error
    return path


def is_private(path: Path) -> bool:
    """Return whether this user owns `path` and no other user can write it."""
    info = path.stat()
    return info.st_uid == os.geteuid() and not info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def new_temp_dir() -> Path:
    """Create and return a folder that only this user can open, with a path short enough for sockets."""
    roots = [os.environ.get("RAY_TMPDIR"), os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm"]
    for root in roots:
        if root and os.path.isabs(root) and len(os.fsencode(root)) <= _MAX_TEMP_ROOT_BYTES:
            with logged(_log, f"making a temporary folder in {root}", OSError):
                return Path(tempfile.mkdtemp(prefix="rnb-", dir=root))
    raise RayNotebookError(
        "There is no writable temporary folder with a path short enough for Ray's sockets. "
        f"Set RAY_TMPDIR to a writable folder whose path has at most {_MAX_TEMP_ROOT_BYTES} characters."
    )

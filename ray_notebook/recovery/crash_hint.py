"""Tells a new kernel, with the standard library alone, whether a crashed run may be its own.

The answer errs only towards yes. `policy` decides, and is too slow to import in a kernel that never used this package.
"""

import glob
import json
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

_ENDED_ON_REQUEST = ("restarted", "closed", "stopped")
_GPU_ERROR = "gpu-error"
# No crash that is older than this is restored unasked. The age counts from the last change to one of these files.
AUTOMATIC_WITHIN_S = 24 * 3600
_TRACES = ("run.json", "cell.json", "fault.log", "exit.json")


def may_have_crashed(home: str | os.PathLike[str], connection_file: str, namespace: Mapping[str, Any]) -> bool:
    """Return whether a run under `home` may be this kernel's and has crashed lately. It never raises.

    Call it at the first cell and not earlier, because VS Code names the notebook only after the kernel has started.
    """
    name = namespace.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
    name = name if isinstance(name, str) else ""
    is_hosted = "KAGGLE_KERNEL_RUN_TYPE" in os.environ or "COLAB_RELEASE_TAG" in os.environ
    inodes = {_inode(name), _inode(os.path.basename(name))} - {None}
    for folder, record in _records(os.fspath(home)):
        notebook = record.get("notebook")
        if not isinstance(notebook, dict):
            continue
        file = notebook.get("file")
        is_related = (
            notebook.get("connection_file") == connection_file
            or (is_hosted and notebook.get("service"))
            or (name and _may_be_one_path(name, str(notebook.get("path"))))
            or (isinstance(file, dict) and file.get("inode") in list(inodes))
        )
        if not is_related or not any(_is_recent(os.path.join(folder, trace)) for trace in _TRACES):
            continue
        if record.get("phase") not in _ENDED_ON_REQUEST or os.path.exists(os.path.join(folder, _GPU_ERROR)):
            return True
    return False


def _is_recent(path: str) -> bool:
    try:
        return time.time() - os.path.getmtime(path) < AUTOMATIC_WITHIN_S
    except OSError:
        return False


def _may_be_one_path(name: str, path: str) -> bool:
    """Return whether the notebook `name` may be at `path`. A name that is not absolute does not tell its folder."""
    if os.path.basename(name) != os.path.basename(path) or "\0" in name + path:
        return False
    return not os.path.isabs(name) or os.path.realpath(name) == os.path.realpath(path)


def _records(home: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the folder and the record of each run, in the default root and in those that `--state-dir` has named."""
    pointers = glob.glob(os.path.join(glob.escape(home), "state-dirs", "*.json"))
    for root in [os.path.join(home, "checkpoints"), *(_read(pointer).get("root") for pointer in pointers)]:
        if isinstance(root, str) and "\0" not in root:
            for path in glob.iglob(os.path.join(glob.escape(root), "*", "*", "run.json")):
                yield os.path.dirname(path), _read(path)


def _read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = json.load(file)
    except (OSError, ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except (OSError, ValueError):
        return None

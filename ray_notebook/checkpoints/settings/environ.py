"""The environment variables that cells have set: which may be stored, and setting those again."""

import functools
import logging
import os
import sys
from collections.abc import Collection, Mapping

import psutil

from ray_notebook.checkpoints.serializers.credentials import is_secret_variable, repeats_any
from ray_notebook.checkpoints.settings import cell_texts
from ray_notebook.host import tools_path
from ray_notebook.host.suppressed import logged

# This package and Jupyter set these for the process at hand, so they are wrong for any other.
_NEVER = (
    *("RAY_AUTH", "RAY_ADDRESS", "RAY_API_SERVER", "RAY_DASHBOARD_ADDRESS", "RAY_ENABLE_WINDOWS", "JPY_", "SPT_"),
    *("RAY_NOTEBOOK_CLUSTER", "RAY_NOTEBOOK_HOME", tools_path.PYTHON_VARIABLE),
)
# ipykernel and libraries set these by themselves. They count as the user's only if a cell names them.
_AUTOMATIC = (
    *("RAY_", "TERM", "CLICOLOR", "FORCE_COLOR", "PAGER", "GIT_PAGER", "MPLBACKEND", "PYDEVD_", "KMP_", "POLARS_"),
    *(
        "_RJEM_",
        "PYTHONBREAKPOINT",
        "TF2_BEHAVIOR",
        "TF_CPP_MIN_LOG_LEVEL",
        "TPU_",
        "ENABLE_RUNTIME_UPTIME",
        "TORCHINDUCTOR_CACHE_DIR",
    ),
    *("CUDA_MODULE_LOADING", "PYTORCH_NVML_BASED_CUDA_CHECK", "QT_QPA_", "ARROW_PRE_0_15", "MKL_THREADING_LAYER"),
    *("CRC32C_SW_MODE", "PYGAME_HIDE_SUPPORT_PROMPT", "TUNE_RESULT_BUFFER_LENGTH", "MPLCONFIGDIR"),
    *("DISABLE_CUPTI_LAZY_REINIT", "TEARDOWN_CUPTI"),
)
# How the names of variables begin, and the libraries that read those variables when they are imported.
_READ_ON_IMPORT = {
    ("KERAS_",): ("keras",),
    ("TF_",): ("tensorflow",),
    ("JAX_",): ("jax",),
    ("HF_",): ("huggingface_hub",),
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"): ("numpy", "torch"),
    ("POLARS_MAX_THREADS",): ("polars",),
}
_SHORTEST_SECRET = 7

_log = logging.getLogger(__name__)

restored: dict[str, str | None] = {}
"""What restores have set in this process. The cells that wrote these values out ran in an earlier one."""


def to_store() -> tuple[dict[str, str], list[str]]:
    """Return the variables that cells set to a literal which is no credential, and the names of the others."""
    stored, withheld = read()
    return {name: value for name, value in stored.items() if value is not None}, withheld


def read() -> tuple[dict[str, str | None], list[str]]:
    """Return what `to_store` does, with None for each variable that a cell has deleted."""
    now = dict(os.environ)
    written = {name: value for name, value in (*cell_texts.literals(), *restored.items()) if now.get(name) == value}
    secrets = []
    if written:
        secrets = [
            text for name, text in now.items() if is_secret_variable(name, text) and len(text) >= _SHORTEST_SECRET
        ]
    stored = {
        name: value
        for name, value in sorted(written.items())
        if not name.startswith(_NEVER)
        if value is None or not (is_secret_variable(name, value) or repeats_any(value, secrets))
    }
    others = (written.keys() | _changed()) & now.keys() - stored.keys()
    return stored, sorted(name for name in others if not name.startswith(_NEVER))


def set_again(stored: Mapping[str, str | None]) -> tuple[list[str], list[str]]:
    """Set or delete variables. Returns the names of those that changed, and of this process's own, which stay."""
    written = {name for name, value in cell_texts.literals() if os.environ.get(name) == value}
    own = {name for name in _changed() if (name, os.environ.get(name)) not in restored.items()} | written
    differing = [name for name, value in stored.items() if os.environ.get(name) != value]
    left = [name for name in differing if name in own]
    for name, value in stored.items():
        if name not in left:
            restored[name] = value
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
    return [name for name in differing if name not in own], left


def missing(names: Collection[str]) -> list[str]:
    """Return those of these variables, whose values were not stored, that this process has not been given anew."""
    changed = _changed()
    return [name for name in names if name not in changed]


def read_too_early(names: Collection[str]) -> dict[str, list[str]]:
    """Return each library that has been imported and has then read some of these variables, with their names."""
    found = {
        library: [name for name in names if name.startswith(beginnings)]
        for beginnings, libraries in _READ_ON_IMPORT.items()
        for library in libraries
        if library in sys.modules
    }
    return {library: read for library, read in found.items() if read}


def _changed() -> set[str]:
    """Return the names of the variables that the user's code has set or deleted since this process started."""
    first, now = tools_path.removed(_at_start()), tools_path.removed(os.environ)
    names = {name for name in {*first, *now} if first.get(name) != now.get(name)} if first else set()
    return {name for name in names if not name.startswith(_AUTOMATIC) or cell_texts.mention(name)}


@functools.cache
def _at_start() -> dict[str, str]:
    with logged(_log, "reading the environment that this process started with", psutil.Error):
        return dict(psutil.Process().environ())
    return {}

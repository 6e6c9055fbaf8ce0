"""This package runs Ray Tune experiments that resume on any machine and keep the cluster busy."""

from importlib.util import find_spec as _find_spec

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.errors import RayNotebookError as _Error

if _missing := [name for name in ("fsspec", "pandas", "pyarrow") if _find_spec(name) is None]:
    raise _Error(f'ray_notebook.tune needs {" and ".join(_missing)}. Run: pip install "ray[tune]"')

from ray_notebook.tune._batch import batch_trainable
from ray_notebook.tune._fit import fit

__all__ = ["batch_trainable", "fit"]

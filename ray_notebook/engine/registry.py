"""Stores small JSON values that the processes of a cluster share, in Ray's key-value store.

Unlike bulletins, they never appear in a snapshot.
"""

import json
from typing import Any

import ray

from ray_notebook.engine.gcs import jobs_of
from ray_notebook.errors import RayNotebookError

_NAMESPACE = b"ray_notebook_registry"
_TIMEOUT_S = 20


def put(key: str, value: Any) -> None:
    """Store `value` as JSON under `key`, in place of any earlier value."""
    _client().internal_kv_put(key.encode(), json.dumps(value).encode(), True, _NAMESPACE, _TIMEOUT_S)


def get(key: str) -> Any:
    """Return the value under `key`, or None if there is none."""
    value = _client().internal_kv_get(key.encode(), _NAMESPACE, _TIMEOUT_S)
    return None if value is None else json.loads(value)


def under(prefix: str) -> dict[str, Any]:
    """Return the values whose keys start with `prefix`, in the order of their keys."""
    keys = _client().internal_kv_keys(prefix.encode(), _NAMESPACE, _TIMEOUT_S)
    values = _client().internal_kv_multi_get(keys, _NAMESPACE, _TIMEOUT_S) if keys else {}
    return {key.decode(): json.loads(value) for key, value in sorted(values.items())}


def delete(key: str) -> None:
    """Remove `key`, if it exists."""
    _client().internal_kv_del(key.encode(), False, _NAMESPACE, _TIMEOUT_S)


def ended_jobs() -> set[str]:
    """Return the Ray job ids of the drivers that have disconnected."""
    jobs = jobs_of(_client(), _TIMEOUT_S)
    return {job.job_id.hex() for job in jobs if job.is_dead}


def _client() -> Any:
    from ray.experimental import internal_kv

    if not ray.is_initialized():
        raise RayNotebookError("This process is not connected to Ray. Run %ray_start or ray_notebook.start() first.")
    try:
        return internal_kv.internal_kv_get_gcs_client()
    except AttributeError as error:
        raise RayNotebookError(f"Ray {ray.__version__} has moved its key-value store. Upgrade ray-notebook.") from error

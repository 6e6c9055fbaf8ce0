"""The calls to the GCS that the head process needs to run a cluster. Those for the views are in `observer`."""

import logging
import time
from collections.abc import Callable
from typing import Any

import ray

from ray_notebook.host.suppressed import logged

_log = logging.getLogger(__name__)

_TIMEOUT_S = 5
_EAGER_S = 3


def once_registered(get_node: Callable[[str, str], Any]) -> Callable[[str, str], Any]:
    """Return a `get_node` that first polls until the raylet has registered. Ray's own would sleep for a second."""

    def eager(gcs_address: str, node_id: str) -> Any:
        # After an error, Ray's own call below retries or reports it.
        with logged(_log, "waiting for the raylet to register", ray.exceptions.RayError):
            gcs, deadline = Gcs(gcs_address), time.monotonic() + _EAGER_S
            while not gcs.is_alive(node_id) and time.monotonic() < deadline:
                time.sleep(0.02)
        return get_node(gcs_address, node_id)

    return eager


def jobs_of(client: Any, timeout_s: float) -> list[Any]:
    """Return the rows of the job table, without the fields for which the GCS would have to ask each driver."""
    skipped = {"skip_submission_job_info_field": True, "skip_is_running_tasks_field": True}
    return list(client.get_all_job_info(**skipped, timeout=timeout_s).values())


class Gcs:
    """A client of the GCS, Ray's central server, whose calls time out."""

    def __init__(self, address: str) -> None:
        self._client = ray._raylet.GcsClient(address=address)

    def is_alive(self, node_id: str | None) -> bool:
        """Return whether the GCS lists the node as alive, or True for None. Raise if the GCS does not answer."""
        nodes = self._client.get_all_node_info(timeout=_TIMEOUT_S)
        return node_id is None or any(key.hex() == node_id and not node.state for key, node in nodes.items())

    def drivers(self) -> dict[str, tuple[str, int]]:
        """Return the IP address and pid of each connected driver, by Ray job id."""
        jobs = jobs_of(self._client, _TIMEOUT_S)
        return {
            job.job_id.hex(): (job.driver_address.ip_address, job.driver_pid)
            for job in jobs
            if not job.is_dead and not job.config.ray_namespace.startswith("_ray_internal_")
        }

    def announce_state_api(self, address: str) -> None:
        """Register our state API as the dashboard. Without one, Ray's state API and Train keep retrying."""
        self._client.internal_kv_put(b"dashboard", address.encode(), True, b"dashboard", _TIMEOUT_S)

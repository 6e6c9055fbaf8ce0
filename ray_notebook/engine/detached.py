"""Lists the named, detached actors that have outlived their drivers. They keep their names and resources."""

from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.core.generated import gcs_pb2

from ray_notebook.engine import tables
from ray_notebook.engine.gcs import jobs_of

# Data, Serve, Train and our gateways find their own detached actors again, and users must not end those.
_LIBRARIES = ("ray", "ray_notebook")
_TIMEOUT_S = 10


@dataclass(frozen=True)
class NamedActor:
    """A live detached actor that has a name."""

    id: str
    class_name: str
    resources: dict[str, float]
    lookup: str
    """The code that gives this driver a handle to it."""
    in_own_namespace: bool


def left_over_actors() -> list[NamedActor]:
    """Return those of all namespaces, without the ones that libraries keep for themselves."""
    if not ray.is_initialized() or not ray.util.list_named_actors(all_namespaces=True):
        return []
    jobs = jobs_of(ray._private.worker.global_worker.gcs_client, _TIMEOUT_S)
    alive = {job.job_id for job in jobs if _has_driver(job)}
    own_namespace, found = ray.get_runtime_context().namespace, []
    for data in ray._private.state.state._connect_and_get_accessor().get_actor_table(None, None):
        row = gcs_pb2.ActorTableData.FromString(data)
        if not row.is_detached or not row.name or row.state == row.DEAD or row.job_id in alive:
            continue
        elsewhere = row.ray_namespace != own_namespace
        module = row.function_descriptor.python_function_descriptor.module_name
        # In the driver's own namespace, a class of Ray's is one that the user asked for, as with a named Queue.
        if elsewhere and module.partition(".")[0] in _LIBRARIES:
            continue
        actor = tables.parse_actor(data).actor
        lookup = f"ray.get_actor({row.name!r}{f', namespace={row.ray_namespace!r}' if elsewhere else ''})"
        found.append(NamedActor(actor.id, actor.class_name, actor.resources, lookup, not elsewhere))
    return sorted(found, key=lambda actor: actor.lookup)


def _has_driver(job: Any) -> bool:
    # Ray takes a driver to be alive while its work is kept, and for a moment after any restart.
    is_here = job.driver_address.ip_address == ray.util.get_node_ip_address()
    return not job.is_dead and (not is_here or psutil.pid_exists(job.driver_pid))

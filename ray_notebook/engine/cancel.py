"""Ends tasks and actors by their ids. Ray's public API can do that only through refs and handles.

Run with `python -m`, this module is a short-lived driver that does so for a kernel that is busy.
"""

import json
import sys
import time
from collections.abc import Collection, Iterable
from typing import Any

import ray

from ray_notebook.engine.gcs import jobs_of

# A task's id is 8 bytes of its own, 12 of its actor's and 4 of its job's. A part that is absent is all ones.
_OWN, _ACTOR, _ACTOR_AND_JOB = slice(0, 16), slice(16, 40), slice(16, None)


def _is_absent(part: str) -> bool:
    return not part.strip("f")


def actor_of(task_id: str) -> str | None:
    """Return the id of the actor that a task runs on, or None for a plain task."""
    return None if _is_absent(task_id[_ACTOR]) else task_id[_ACTOR_AND_JOB]


def _worker() -> Any:
    return ray._private.worker.global_worker


def pending_tasks() -> list[str]:
    """Return the ids of the unfinished tasks that the calling thread submitted, even if their refs are gone."""
    if not ray.is_initialized():
        return []
    children = _worker().core_worker.get_pending_children_task_ids(_worker().current_task_id)
    return [task_id for child in children if not _is_absent((task_id := child.hex())[_OWN])]


def cancel(task_ids: Iterable[str], owner: bytes | None = None) -> None:
    """Cancel tasks and all that they started. `owner` is their driver's address, if that is not this one."""
    if not ray.is_initialized():
        return
    core = _worker().core_worker
    if owner is None:
        (job,) = (job for job in jobs_of(_worker().gcs_client, 10) if job.job_id == _worker().current_job_id.binary())
        owner = job.driver_address.SerializeToString()
    for task_id in task_ids:
        # Cancelling an actor's constructor aborts the calling process.
        if _is_absent(task_id[_OWN]):
            continue
        first_result = ray.ObjectRef(bytes.fromhex(task_id) + (1).to_bytes(4, "little"), owner)
        core.deserialize_and_register_object_ref(first_result.binary(), ray.ObjectRef.nil(), owner, b"")
        # Force kills the worker, which for an actor would lose its state.
        ray.cancel(first_result, force=actor_of(task_id) is None, recursive=True)


def end_actors_and_groups(also: Collection[str] = ()) -> tuple[int, int]:
    """End the actors and placement groups of this driver's job, and count each. Detached ones stay, but for `also`.

    Ray ends the actors that an actor has created with that actor, but keeps its placement groups until the job ends.
    """
    from ray.core.generated import gcs_pb2

    job = _worker().current_job_id.binary()
    tables = ray._private.state.state._connect_and_get_accessor()
    rows = map(gcs_pb2.ActorTableData.FromString, tables.get_actor_table(None, None))
    actors = [row for row in rows if row.state != row.DEAD]
    in_actors = {row.address.worker_id for row in actors}
    own = [row for row in actors if row.job_id == job and row.owner_address.worker_id not in in_actors]
    ending = [row for row in own if not row.is_detached]
    ending += [row for row in actors if row.is_detached and row.actor_id.hex() in also]
    for row in ending:
        _kill_actor(row.actor_id.hex(), row.owner_address.SerializeToString())
    staying = _with_descendants([row for row in actors if row.is_detached and row not in ending], actors)
    groups = [
        row.placement_group_id
        for row in map(gcs_pb2.PlacementGroupTableData.FromString, tables.get_placement_group_table())
        if row.creator_job_id == job and row.creator_actor_id not in staying
        if row.state != row.REMOVED and not row.is_detached
    ]
    for group in groups:
        _remove_group(group)
    return len(ending), len(groups)


def _remove_group(group_id: bytes) -> None:
    from ray.util.placement_group import PlacementGroup

    ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group_id)))


def _with_descendants(rows: list[Any], actors: list[Any]) -> set[bytes]:
    """Return the ids of these actors, and of all that they have created, directly or not."""
    found: set[bytes] = set()
    while rows:
        found |= {row.actor_id for row in rows}
        workers = {row.address.worker_id for row in rows}
        rows = [row for row in actors if row.owner_address.worker_id in workers and row.actor_id not in found]
    return found


def _kill_actor(actor_id: str, owner: bytes) -> None:
    from ray.core.generated import common_pb2, core_worker_pb2

    identity = ray.ActorID(bytes.fromhex(actor_id))
    # A handle to a Java actor needs no class, so none of the user's code is imported.
    handle = core_worker_pb2.ActorHandle(
        actor_id=identity.binary(),
        owner_id=ray.TaskID.nil().binary(),
        owner_address=common_pb2.Address.FromString(owner),
        creation_job_id=identity.job_id.binary(),
        actor_language=common_pb2.JAVA,
        actor_cursor=ray.ObjectRef.nil().binary(),
    )
    handle.actor_creation_task_function_descriptor.java_function_descriptor.class_name = "Actor"
    ray.kill(_worker().core_worker.deserialize_and_register_actor_handle(handle.SerializeToString(), None, True))


def _main() -> None:
    request = json.load(sys.stdin)
    ray.init(address=request["address"], log_to_driver=False, logging_level="error")
    owner = bytes.fromhex(request.get("owner", ""))
    if request["action"] == "kill":
        _kill_actor(request["actor_id"], owner)
    elif request["action"] == "remove":
        _remove_group(bytes.fromhex(request["group_id"]))
    else:
        cancel(request["task_ids"], owner)
    # Ray sends the requests from another thread, and does not say when it has sent them.
    time.sleep(0.5 + len(request.get("task_ids", ())) / 5000)


if __name__ == "__main__":
    _main()

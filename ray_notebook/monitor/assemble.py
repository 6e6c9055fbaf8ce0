"""Adds what was read from Ray's tables to the public snapshot."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ray_notebook.monitor import experiments, gateways, train_runs
from ray_notebook.monitor.findings.packing import total
from ray_notebook.monitor.findings.room import library_noun
from ray_notebook.monitor.labels import label_of
from ray_notebook.monitor.observation import NodeState, Observation, Request, as_written, is_internal
from ray_notebook.monitor.row_order import some_of_each
from ray_notebook.monitor.snapshot import MAX_BUNDLES, Demand, Gpu, Node, Resource, Snapshot, Tasks

_MAX_NODES = 100
_MAX_DEAD_NODES = 10
_MAX_ROWS = 20
_MAX_RUNS = 10


def with_ray(snapshot: Snapshot, observation: Observation, tasks: Tasks) -> Snapshot:
    """Return `snapshot` with the nodes, resources, actors and waiting work of `observation`, cut to their limits."""
    alive = [node for node in observation.nodes if node.alive]
    dead = [node for node in observation.nodes if not node.alive]
    resources = _resources(alive)
    store = resources.get("object_store_memory")
    groups = sorted((state.group for state in observation.groups), key=lambda group: group.state == "placed")
    groups = some_of_each(groups, lambda group: (group.state, group.job_id, repr(group.bundles[:1])), _MAX_ROWS)
    return replace(
        snapshot,
        resources=resources,
        usage=replace(
            snapshot.usage,
            store_used=int(store.used) if store else None,
            store_total=int(store.total) if store else None,
            gpus=_with_reservations(snapshot.usage.gpus, observation),
        ),
        nodes=tuple(map(_node, alive[:_MAX_NODES] + dead[:_MAX_DEAD_NODES])),
        actors=observation.actors,
        actor_counts=observation.actor_counts,
        tasks=replace(
            tasks,
            waiting=sum(r.count for r in observation.requests if not r.actor),
            by_name=tuple(replace(group, label=label_of(group.name)) for group in tasks.by_name),
        ),
        waiting=tuple(
            Demand(
                "actor" if request.actor else "task",
                request.count,
                as_written(request.resources),
                request.name,
                label_of(request.name or ""),
                request.job_ids,
            )
            for request in observation.requests[:_MAX_ROWS]
        ),
        placement_groups=tuple(
            replace(group, bundles=group.bundles[:MAX_BUNDLES], label=library_noun(group, observation))
            for group in groups
        ),
        experiments=experiments.from_bulletins(observation.bulletins.get("experiment", ())),
        gateways=gateways.from_bulletins(observation.bulletins.get("gateway", ())),
        train_runs=train_runs.from_bulletins(observation.bulletins.get("train", ())),
    )


def with_earlier_runs(snapshot: Snapshot, earlier: Snapshot) -> Snapshot:
    """Return `snapshot` with the experiments and Train runs that it lacks of `earlier`, from before Ray restarted.

    They lose their Ray job ids, which the new Ray gives out again.
    """
    present = {(it.path, it.name) for it in snapshot.experiments}
    searches = [experiments.without_driver(it) for it in earlier.experiments if (it.path, it.name) not in present]
    runs = [train_runs.without_controller(run, earlier.sampled_at) for run in earlier.train_runs]
    return replace(
        snapshot,
        experiments=(*snapshot.experiments, *(replace(it, job_id=None) for it in searches))[:_MAX_RUNS],
        train_runs=(*snapshot.train_runs, *(replace(run, job_id=None) for run in runs))[:_MAX_RUNS],
    )


def with_names(requests: Sequence[Request], named: Mapping[object, Sequence[Request]]) -> tuple[Request, ...]:
    """Return `requests` with the task names and Ray job ids that `named` holds for the same shape."""
    result = []
    for request in requests:
        if not request.actor and (known := named.get(request.shape)):
            names = {other.name for other in known}
            job_ids = tuple(sorted({job_id for other in known for job_id in other.job_ids}))
            request = replace(request, name=names.pop() if len(names) == 1 else None, job_ids=job_ids)
        result.append(request)
    return tuple(result)


def _with_reservations(gpus: tuple[Gpu, ...], observation: Observation) -> tuple[Gpu, ...]:
    head = next((node for node in observation.nodes if node.head and node.alive), None)
    if head is None or not gpus or head.total.get("GPU") != len(gpus):
        return gpus
    used = _tidy(len(gpus) - head.available.get("GPU", 0))
    by_actors = observation.gpu_shares.get(head.id, {})
    if len(gpus) == 1 or used == len(gpus):
        return tuple(replace(gpu, reserved=_tidy(used / len(gpus))) for gpu in gpus)
    if _tidy(sum(by_actors.values())) == used:
        return tuple(replace(gpu, reserved=_tidy(by_actors.get(str(gpu.index), 0))) for gpu in gpus)
    return gpus


def _node(node: NodeState) -> Node:
    resources = _resources([node]) if node.alive else {}
    return Node(node.id, node.hostname, node.address, node.alive, node.head, resources, node.death_cause)


def _resources(nodes: Sequence[NodeState]) -> dict[str, Resource]:
    whole, free = total(node.total for node in nodes), total(node.available for node in nodes)
    return {
        name: Resource(_tidy(whole[name]), _tidy(max(0, whole[name] - free.get(name, 0))))
        for name in sorted(whole)
        if not is_internal(name)
    }


def _tidy(value: float) -> float:
    value = round(value, 4)
    return int(value) if value == int(value) else value

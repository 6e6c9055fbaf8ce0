"""Converts the rows of Ray's tables from protobuf messages to our dataclasses."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from ray.core.generated import common_pb2, gcs_pb2

from ray_notebook.host.text import clip
from ray_notebook.monitor.observation import (
    Amounts,
    GroupState,
    LabelRule,
    NodeState,
    Request,
    as_written,
)
from ray_notebook.monitor.snapshot import Actor, PlacementGroup

_MAX_NAME = 120
_MAX_CAUSE = 300

_ACTOR_STATES: dict[str, Literal["waiting", "alive", "restarting", "dead"]] = {
    "DEPENDENCIES_UNREADY": "waiting",
    "PENDING_CREATION": "waiting",
    "ALIVE": "alive",
    "RESTARTING": "restarting",
    "DEAD": "dead",
}
_ORDERLY_DEATHS = {"OWNER_DIED", "RAY_KILL", "OUT_OF_SCOPE", "REF_DELETED"}


@dataclass(frozen=True)
class ActorRow:
    """An actor as the views show it, with the further fields of Ray's row that the observer needs."""

    actor: Actor
    ray_state: str
    detached: bool
    resources: Amounts
    rules: tuple[LabelRule, ...]
    gpu_shares: dict[str, float]
    ended_ms: int
    node_address: str = ""
    started_ms: int = 0


def _clip(text: str, length: int = _MAX_NAME) -> str:
    return clip(text, length, "…")


def code_name(qualified: str) -> str:
    """Return a class's or task's name without the functions that it was defined in."""
    return _clip(qualified.rpartition("<locals>.")[2])


def label_rules(message: Any) -> tuple[LabelRule, ...]:
    """Return the label selector of an actor, task or bundle as rules, sorted by label."""
    selector = getattr(message, "label_selector", {})
    return tuple(LabelRule.parse(key, selector[key]) for key in sorted(selector))


def parse_actor(data: bytes) -> ActorRow:
    """Parse one serialized row of the actor table."""
    row = gcs_pb2.ActorTableData.FromString(data)
    ray_state = gcs_pb2.ActorTableData.ActorState.Name(row.state)
    resources = dict(row.required_resources)
    actor = Actor(
        id=row.actor_id.hex(),
        class_name=code_name(row.class_name),
        state=_ACTOR_STATES.get(ray_state, "waiting"),
        name=_clip(row.name) or None,
        job_id=row.job_id.hex(),
        node_id=row.node_id.hex() or None,
        pid=row.pid or None,
        # A request for one byte of memory only affects where the actor is placed.
        resources={name: amount for name, amount in as_written(resources).items() if (name, amount) != ("memory", 1)},
        restarts=row.num_restarts,
        death_cause=_failure(row.death_cause) if ray_state == "DEAD" else None,
    )
    gpu_shares = {
        str(unit.index): unit.quantity
        for entry in row.resource_mapping
        if entry.name == "GPU"
        for unit in entry.resource_ids
    }
    return ActorRow(
        actor,
        ray_state,
        row.is_detached,
        resources,
        label_rules(row),
        gpu_shares,
        row.end_time,
        row.address.ip_address,
        row.start_time,
    )


def _failure(cause: Any) -> str | None:
    """Return why an actor died, or None if it ended normally."""
    which = cause.WhichOneof("context")
    if which is None:
        return None
    if which == "oom_context":
        return "Killed because memory ran out."
    context = getattr(cause, which)
    if which == "creation_task_failure_context":
        lines = context.formatted_exception_string.strip().splitlines()
        return _clip(f"Its constructor raised {lines[-1] if lines else 'an error'}", _MAX_CAUSE)
    text = " ".join(getattr(context, "error_message", "").split())
    if which == "actor_died_error_context" and (
        type(context).Reason.Name(context.reason) in _ORDERLY_DEATHS or "exit type: INTENDED" in text
    ):
        return None
    return _clip(text, _MAX_CAUSE) or None


def parse_nodes(infos: Iterable[Any], usage: Any) -> tuple[NodeState, ...]:
    """Combine the node table with the latest usage reports. Live nodes come first, and the head first of those."""
    reports = {report.node_id: report for report in usage.batch}
    nodes = []
    for info in infos:
        alive = info.state == gcs_pb2.GcsNodeInfo.ALIVE
        report = reports.get(info.node_id) if alive else None
        # A node that has just joined has not reported yet.
        reported = report is not None and len(report.resources_total) > 0
        total = dict(report.resources_total if report and reported else info.resources_total)
        nodes.append(
            NodeState(
                id=info.node_id.hex(),
                hostname=info.node_manager_hostname,
                address=info.node_manager_address,
                alive=alive,
                head=info.is_head_node,
                total=total,
                available=dict(report.resources_available) if report and reported else total,
                labels=dict(info.labels),
                death_cause=None if alive else _clip(info.death_info.reason_message, _MAX_CAUSE) or None,
            )
        )
    return tuple(sorted(nodes, key=lambda node: (not node.alive, not node.head, node.hostname, node.id)))


def parse_requests(usage: Any, unplaced: Iterable[ActorRow]) -> list[Request]:
    """Return the work that waits for resources, with the largest counts first.

    Ray counts demand only by the resources that it asks for. So unplaced actors are matched by their resources, and
    the rest is taken to be tasks.
    """
    actors: dict[object, Counter[tuple[str, str]]] = {}
    for row in unplaced:
        names = actors.setdefault(Request(row.resources, rules=row.rules).shape, Counter())
        names[row.actor.class_name, row.actor.job_id or ""] += 1

    requests = []
    for demand in usage.resource_load_by_shape.resource_demands:
        left = demand.num_ready_requests_queued + demand.num_infeasible_requests_queued + demand.backlog_size
        request = Request(dict(demand.shape), rules=_demand_rules(demand))
        candidates = actors.pop(request.shape, Counter())
        if request.resources == {"CPU": 1} and demand.num_infeasible_requests_queued:
            # An actor that asks for nothing is still only placed on a node that has a CPU.
            candidates += actors.pop(Request({}, rules=request.rules).shape, Counter())
        for (name, job_id), count in sorted(candidates.items()):
            if taken := min(count, left):
                requests.append(replace(request, count=taken, actor=True, name=name, job_ids=(job_id,)))
                left -= taken
        if left:
            requests.append(replace(request, count=left))
    return sorted(requests, key=lambda request: (-request.count, sorted(request.resources.items())))


def _demand_rules(demand: Any) -> tuple[LabelRule, ...]:
    selectors = list(getattr(demand, "label_selectors", ()))
    # With fallback selectors any one of them is enough, so no rule is required.
    if len(selectors) != 1:
        return ()
    rules = (
        LabelRule(c.label_key, tuple(sorted(c.label_values)), c.operator == common_pb2.LABEL_OPERATOR_NOT_IN)
        for c in selectors[0].label_constraints
    )
    return tuple(sorted(rules, key=lambda rule: rule.key))


def parse_group(data: bytes) -> GroupState | None:
    """Parse one serialized row of the placement group table. Return None for a removed group."""
    row = gcs_pb2.PlacementGroupTableData.FromString(data)
    if row.state == gcs_pb2.PlacementGroupTableData.REMOVED:
        return None
    group = PlacementGroup(
        id=row.placement_group_id.hex(),
        state="placed" if row.state == gcs_pb2.PlacementGroupTableData.CREATED else "waiting",
        strategy=common_pb2.PlacementStrategy.Name(row.strategy),
        bundles=tuple(dict(bundle.unit_resources) for bundle in row.bundles),
        name=_clip(row.name) or None,
        job_id=row.creator_job_id.hex(),
    )
    rules = tuple(label_rules(bundle) for bundle in row.bundles)
    return GroupState(group, tuple(bundle.node_id.hex() for bundle in row.bundles), rules if any(rules) else ())


def latest_status(timestamps: Mapping[int, int]) -> int:
    """Return a task's status. Its owner and its worker report separately, so their clocks do not decide the order."""
    for status in (common_pb2.FINISHED, common_pb2.FAILED, common_pb2.RUNNING):
        if status in timestamps:
            return int(status)
    return max(timestamps, key=timestamps.__getitem__, default=int(common_pb2.NIL))

"""Decides, in pure functions, which actors and placement groups of crashed drivers are still needed, and by whom."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from ray_notebook.engine.job_state import JobsState, WorkerState, job_of
from ray_notebook.host.graphs import reachable
from ray_notebook.monitor.kept_work import KeptWork
from ray_notebook.monitor.observation import as_written, group_of, is_internal
from ray_notebook.monitor.train_runs import TRIAL_GROUP_PREFIX

UNCLAIMED_FOR_S = 3600

_TRAIN_CONTROLLER = "TrainController"


@dataclass(frozen=True)
class Wishes:
    """What kernels and users have asked for. The ids are those of actors and placement groups."""

    crashed: frozenset[str]
    """The Ray jobs that are held."""
    claimed: frozenset[str] = frozenset()
    saved: frozenset[str] = frozenset()
    """What the saved variables of crashed kernels hold, unless its time is up."""
    draining: frozenset[str] = frozenset()
    """Actors that were given up, and are still busy."""
    unread: frozenset[str] = frozenset()
    """The jobs whose checkpoints are not known yet."""
    recent: frozenset[str] = frozenset()
    """The jobs that crashed so recently that a handle may still be on its way to an actor, as an argument."""
    ending: frozenset[str] = frozenset()
    """The jobs of which a user wants to keep only what is claimed."""
    shared: frozenset[str] = frozenset()
    """The workers that have begun a task since the crash."""


@dataclass(frozen=True)
class Needs:
    """The ids of all actors and placement groups of the held jobs, sorted by who needs them."""

    claimed: frozenset[str] = frozenset()
    """Something that is alive has claimed them or has a handle to them."""
    for_train: frozenset[str] = frozenset()
    unclaimed: frozenset[str] = frozenset()
    unneeded: frozenset[str] = frozenset()
    claimed_tasks: frozenset[str] = frozenset()
    """The workers whose tasks a claimed or detached actor may have submitted. Those tasks are not kept work."""


def running_tasks(state: JobsState, job_id: str, claimed_tasks: Collection[str]) -> list[WorkerState]:
    """Return the workers that are running a plain task of this job, apart from `claimed_tasks`."""
    own = (worker for worker in state.workers if worker.job_id == job_id and worker.id not in claimed_tasks)
    return [worker for worker in own if worker.running and not worker.actor_id]


def sort_by_need(state: JobsState, wishes: Wishes) -> Needs:
    """Return who needs each actor and placement group."""
    uses = _uses(state)
    present = _ended_with_job(state)
    outside = (_name(worker) for worker in state.workers if _is_live_user(worker, present, wishes.crashed))
    claimed = _reachable([*wishes.claimed, *outside], uses)
    # An actor's tasks belong to the job that created the actor, and Ray does not say who submitted a task.
    submitting = {worker.job_id for worker in state.workers if worker.actor_id in claimed and worker.submitted}
    claimed_tasks = {it.id for job_id in submitting for it in running_tasks(state, job_id, ())} & wishes.shared
    claimed |= _reachable(claimed_tasks, uses)
    going_on = wishes.crashed - wishes.ending
    controllers = [actor.id for actor in state.actors if actor.class_name == _TRAIN_CONTROLLER]
    for_train = _reachable((found for found in controllers if job_of(found) in going_on), uses)

    roots = {found for found in present if job_of(found) in wishes.unread} | wishes.saved | wishes.draining
    for job_id in going_on:
        if tasks := running_tasks(state, job_id, claimed_tasks):
            # Nothing tells which placement groups a task has created, or was given.
            groups = (group for group in state.groups if not group.name.startswith(TRIAL_GROUP_PREFIX))
            roots |= {*map(_name, tasks), *(it.id for it in groups if job_of(it.id) == job_id and not it.creator)}
    kept = _reachable((root for root in roots if job_of(root) not in wishes.ending), uses)
    waiting = {actor.id for actor in state.actors if not actor.started}
    waiting |= {worker.actor_id for worker in state.workers if worker.actor_id and worker.queued}
    unsure = set(map(job_of, waiting & (kept | claimed | for_train))) & wishes.recent & going_on
    # A name must be free at once, because running the crashed cell again asks for it.
    kept |= _reachable((it.id for it in state.actors if job_of(it.id) in unsure and not it.name), uses)
    return Needs(
        frozenset(present & claimed),
        frozenset(present & for_train - claimed),
        frozenset(present & kept - claimed - for_train),
        frozenset(present - kept - claimed - for_train),
        frozenset(claimed_tasks),
    )


def last_work(state: JobsState, worked_at: Mapping[str, float]) -> dict[str, float]:
    """Return when each actor and placement group last had work, given that time for each worker."""
    times: dict[str, float] = {}
    for worker in state.workers:
        for found in filter(None, (worker.actor_id, group_of(worker.resources))):
            times[found] = max(times.get(found, worked_at[worker.id]), worked_at[worker.id])
    return times


def describe(blank: KeptWork, state: JobsState, needs: Needs, ends_at: Mapping[str, float]) -> KeptWork:
    """Return `blank` with one job's unclaimed work filled in. `ends_at` is the deadline of each saved id."""
    own = {found for found in needs.unclaimed | needs.for_train if job_of(found) == blank.job_id}
    tasks = running_tasks(state, blank.job_id, needs.claimed_tasks)
    actors = [actor for actor in state.actors if actor.id in own]
    groups = [group for group in state.groups if group.id in own]
    workers = [*tasks, *(worker for worker in state.workers if worker.actor_id in own)]
    resources: Counter[str] = Counter()
    for amounts in (
        *(group.resources for group in groups),
        *(as_written(worker.resources) for worker in workers if group_of(worker.resources) not in own),
    ):
        resources.update({name: amount for name, amount in amounts.items() if not is_internal(name)})
    train_runs = sum(actor.class_name == _TRAIN_CONTROLLER for actor in actors)
    is_running = train_runs or any(worker.running for worker in workers)
    return replace(
        blank,
        running_tasks=len(tasks),
        train_runs=train_runs,
        actors=sum(actor.id in needs.unclaimed for actor in actors),
        placement_groups=sum(group.id in needs.unclaimed for group in groups),
        resources=dict(+resources),
        ends_at=None if is_running else max((ends_at[found] for found in own & ends_at.keys()), default=None),
    )


def _ended_with_job(state: JobsState) -> set[str]:
    """Return the actors and placement groups, without those that a detached actor or its descendants have created."""
    listed = {actor.id for actor in state.actors}
    actor_in = {worker.id: worker.actor_id for worker in state.workers if worker.actor_id}
    created: defaultdict[str, set[str]] = defaultdict(set)
    for actor in state.actors:
        created[actor_in.get(actor.owner, "")].add(actor.id)
    for group in state.groups:
        created[group.creator or ""].add(group.id)
    return (listed | {group.id for group in state.groups}) - _reachable(set(actor_in.values()) - listed, created)


def _name(worker: WorkerState) -> str:
    return worker.actor_id or worker.id


def _is_live_user(worker: WorkerState, present: Collection[str], crashed: Collection[str]) -> bool:
    """Return whether the worker is a live driver, does the work of one, or is a detached actor."""
    if worker.actor_id:
        return worker.actor_id not in present
    return worker.job_id not in crashed and (worker.is_driver or bool(worker.running))


def _uses(state: JobsState) -> dict[str, set[str]]:
    """Return what each actor, worker and placement group needs directly."""
    uses: defaultdict[str, set[str]] = defaultdict(set)
    actor_in = {worker.id: worker.actor_id for worker in state.workers}
    for worker in state.workers:
        uses[_name(worker)] |= {*worker.handles, *filter(None, [group_of(worker.resources)])}
    for actor in state.actors:
        uses[actor.id] |= set(filter(None, [actor.group_id]))
        if owner := actor_in.get(actor.owner):
            uses[owner].add(actor.id)
            uses[actor.id].add(owner)
    for group in state.groups:
        if group.creator:
            uses[group.creator].add(group.id)
            uses[group.id].add(group.creator)
    return uses


def _reachable(roots: Iterable[str], uses: Mapping[str, set[str]]) -> set[str]:
    return reachable(roots, lambda name: uses.get(name, ()))

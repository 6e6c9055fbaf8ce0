"""Builds the tables and phrases of a snapshot. The card and the text view only lay them out.

To show something new in both, add a function to `SECTIONS`.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ray_notebook.host.units import format_duration, format_size, plural
from ray_notebook.monitor import words
from ray_notebook.monitor.labels import TRAIN_WORKER, group_label, shown_name
from ray_notebook.monitor.observation import is_internal
from ray_notebook.monitor.snapshot import MAX_BUNDLES, NotebookInfo, Snapshot
from ray_notebook.views import panels, train
from ray_notebook.views import workers as phrases
from ray_notebook.views.figures import measure

_COUNTS_ARE_OLD_S = 5
_FAILURE_SHOWN_S = 600


@dataclass(frozen=True)
class Table:
    """One table. `title` is the heading of its first column, and `columns` are the headings of the rest."""

    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str | int, ...]]
    note: str = ""
    wide: bool = False
    """Whether its last column holds sentences."""
    total: int = 0
    """How many rows there would be, if the snapshot had room for all."""

    def hidden(self, shown: int) -> int:
        """Return how many rows are left out when at most `shown` are shown."""
        return max(self.total, len(self.rows)) - min(shown, len(self.rows))


def counts(snapshot: Snapshot) -> list[tuple[str, str]]:
    """Return the cluster's main counts, each as a figure and the words that follow it."""
    if not snapshot.nodes:
        return []
    nodes = sum(node.alive for node in snapshot.nodes)
    actors = snapshot.actor_counts.get("alive", 0)
    waiting = snapshot.tasks.waiting + sum(snapshot.actor_counts.get(s, 0) for s in ("waiting", "restarting"))
    figures = [
        (f"{nodes:,}", words.verb(nodes, "node", "nodes")),
        (f"{actors:,}", words.verb(actors, "actor", "actors")),
        (f"{snapshot.tasks.running:,}", "running"),
        (f"{waiting:,}", "waiting"),
    ]
    for name, resource in snapshot.resources.items():
        if name not in ("CPU", "memory", "object_store_memory") and not name.startswith("accelerator_type:"):
            share = f"{words.number(resource.used)} of {words.number(resource.total)}"
            figures.append((share, f"{'GPUs' if name == 'GPU' else name} reserved"))
    return figures[:10]


def headline(snapshot: Snapshot) -> list[str]:
    """Return the phrases that follow the cluster's state, such as `up 5 min` and `1 restart`."""
    parts = [f"at {snapshot.address}"] if snapshot.external and snapshot.address else []
    if snapshot.state == "running" and snapshot.started_at:
        parts.append(f"up {age(snapshot, snapshot.started_at)}")
    if snapshot.restarts:
        parts.append(plural(snapshot.restarts, "restart"))
    return parts


def advice(snapshot: Snapshot) -> str:
    """Return a sentence for a cluster that is not running, or "" for one that is."""
    return {
        "starting": "Ray is starting.",
        "restarting": "Ray is starting again. Your variables are not affected.",
        "stopped": "Run %ray_start to start it.",
        "failed": "%ray_logs shows what happened, and %ray_start starts it again.",
    }.get(snapshot.state, "")


def age(snapshot: Snapshot, at: float) -> str:
    """Return how long before the snapshot the Unix time `at` was, such as `5 min`."""
    return format_duration((snapshot.sampled_at or time.time()) - at)


def checkpoint(snapshot: Snapshot, notebook: NotebookInfo) -> str:
    """Return a phrase for a notebook's newest checkpoint, such as `3 variables saved 5 s ago`."""
    saved = notebook.checkpoint
    if saved is None:
        return "no checkpoint"
    text = f"{plural(saved.variables, 'variable')} saved {age(snapshot, saved.saved_at)} ago"
    return f"{text}, {len(saved.not_saved):,} not saved" if saved.not_saved else text


def _is_a_trial(snapshot: Snapshot, name: str) -> bool:
    """Return whether this is Tune's actor for a function trial, which the experiment's panel already shows."""
    return bool(snapshot.experiments) and name.partition(".")[0] == "ImplicitFunc"


def tasks(snapshot: Snapshot) -> Table:
    """Return the table of task counts by name."""
    age_s = snapshot.tasks.by_name_age_s or 0
    groups = [group for group in snapshot.tasks.by_name if not _is_a_trial(snapshot, group.name)]
    columns = ("running", "waiting", "done", "failed", "cancelled")[: 5 if any(t.cancelled for t in groups) else 4]
    return Table(
        "Tasks",
        columns,
        [
            (shown_name(t.name), *(t.running, t.waiting, t.finished, t.failed, t.cancelled)[: len(columns)])
            for t in groups
        ],
        note=f"counted {format_duration(age_s)} ago" if age_s > _COUNTS_ARE_OLD_S else "",
    )


def actors(snapshot: Snapshot) -> Table:
    """Return the table of actor counts by class and resources."""
    groups: dict[tuple[str, str], Counter[str]] = {}
    for actor in snapshot.actors:
        if _is_a_trial(snapshot, actor.class_name):
            continue
        held = {name: amount for name, amount in actor.resources.items() if not is_internal(name)}
        needs = words.amounts(held) if held else ""
        groups.setdefault((shown_name(actor.class_name), needs), Counter())[actor.state] += 1
    rows: list[tuple[str | int, ...]] = [
        (name, needs, states["alive"], states["waiting"] + states["restarting"], states["dead"])
        for (name, needs), states in groups.items()
    ]
    live = sum(count for state, count in snapshot.actor_counts.items() if state != "dead")
    shown = sum(actor.state != "dead" for actor in snapshot.actors)
    note = f"{shown:,} of {live:,}" if shown < live else ""
    return Table("Actors", ("each", "alive", "waiting", "failed"), rows, note)


def placement_groups(snapshot: Snapshot) -> Table:
    """Return the table of placement groups, without those of Train runs and of running experiments' trials."""
    groups: dict[tuple[str, str], Counter[str]] = {}
    tuning = {it.job_id for it in snapshot.experiments if it.state == "running" and it.job_id}
    for group in snapshot.placement_groups:
        by_library = group.name is None or group_label(group.name)
        if by_library and (group.job_id in tuning or group.label == TRAIN_WORKER):
            continue
        shapes = Counter(words.amounts(bundle) for bundle in group.bundles)
        bundles = words.listing([f"{count} x {shape}" for shape, count in shapes.items()], most=2)
        bundles += " or more" * (len(group.bundles) == MAX_BUNDLES)
        name = group_label(group.name) or group.name or group.strategy
        groups.setdefault((name, bundles), Counter())[group.state] += 1
    rows: list[tuple[str | int, ...]] = [(*key, n["placed"], n["waiting"]) for key, n in groups.items()]
    return Table("Placement groups", ("bundles", "placed", "waiting"), rows)


def jobs(snapshot: Snapshot) -> Table:
    """Return the table of `%%ray_job` jobs, with how long each has run or when it ended."""
    rows: list[tuple[str | int, ...]] = []
    for job in snapshot.jobs:
        if job.ended_at:
            when = f"{age(snapshot, job.ended_at)} ago"
        else:
            when = f"for {age(snapshot, since)}" if (since := job.started_at or job.submitted_at) else ""
        rows.append((job.name, job.state, when))
    return Table("Jobs", ("state", "time"), rows)


def nodes(snapshot: Snapshot) -> Table:
    """Return the table of nodes, which has no rows if there is only one node."""
    rows: list[tuple[str | int, ...]] = []
    names = {worker.node_id: worker.id for worker in snapshot.workers}
    for node in snapshot.nodes if len(snapshot.nodes) > 1 else ():
        reserved = ", ".join(
            f"{words.number(resource.used)} of {words.amount(name, resource.total)}"
            for name, resource in node.resources.items()
            if name in ("CPU", "GPU")
        )
        state = ("head" if node.head else "alive") if node.alive else "dead"
        host = node.hostname or node.address
        rows.append((f"{names[node.id]} on {host}" if node.id in names else host, state, reserved))
    return Table("Nodes", ("state", "reserved"), rows)


def pools(snapshot: Snapshot) -> Table:
    """Return the table of pools, which has no rows if there is only one pool with few workers."""
    rows: list[tuple[str | int, ...]] = [
        (pool.name, phrases.tally(pool) or "none", phrases.use(pool.usage)) for pool in snapshot.pools
    ]
    return Table("Pools", ("workers", "in use"), rows if len(rows) > 1 or len(snapshot.workers) > 4 else [], wide=True)


def workers(snapshot: Snapshot) -> Table:
    """Return the table of live workers, after at most two that failed recently."""
    now = snapshot.sampled_at or time.time()
    failed = [w for w in snapshot.workers if w.state == "failed" and now - w.since < _FAILURE_SHOWN_S]
    live = [w for w in snapshot.workers if w.state not in ("failed", "left")]
    rows: list[tuple[str | int, ...]] = [
        (w.id, w.state, w.host or "", phrases.timing(w, now), w.reason or phrases.use(w.usage))
        for w in failed[:2] + live
    ]
    return Table("Workers", ("state", "host", "time", "use or reason"), rows, wide=True)


def trials(snapshot: Snapshot) -> Table:
    """Return the table of the trials of the first running experiment."""
    experiment = next((it for it in snapshot.experiments if it.state == "running"), None)
    if experiment is None:
        return Table("Trials", (), [])
    rows: list[tuple[str | int, ...]] = [
        (t.id, t.state, t.iterations, "" if t.value is None else measure(t.value), t.error or t.config)
        for t in experiment.trials
    ]
    columns = ("state", "iterations", experiment.metric or "", "config or error")
    return Table(f"Trials of {experiment.name}", columns, rows, wide=True, total=sum(experiment.counts.values()))


def experiments(snapshot: Snapshot) -> Table:
    """Return the table of the experiments that have no panel."""
    featured = panels.featured(snapshot)
    rows: list[tuple[str | int, ...]] = [
        (
            it.name,
            it.state,
            f"{it.metric} {measure(it.best[-1].value)}" if it.best else "",
            ", ".join(f"{count:,} {state}" for state, count in panels.tally(it)),
        )
        for it in snapshot.experiments
        if it not in featured
    ]
    return Table("Other experiments", ("state", "best", "trials"), rows, wide=True)


def train_runs(snapshot: Snapshot) -> Table:
    """Return the table of the Train runs that have no panel."""
    featured = panels.featured(snapshot)
    rows: list[tuple[str | int, ...]] = []
    for run in snapshot.train_runs:
        if run not in featured:
            results = [f"{name} {measure(curve[-1][1])}" for name, curve in train.curves(run).items()]
            saved = f"{age(snapshot, run.checkpoint.saved_at)} ago" if run.checkpoint else "none"
            rows.append((run.name, run.state, saved, run.error or ", ".join([*train.counters(run), *results[:2]])))
    return Table("Other Train runs", ("state", "checkpoint", "last report or error"), rows, wide=True)


def gateways(snapshot: Snapshot) -> Table:
    """Return the table of the gateways that have no panel."""
    featured = panels.featured(snapshot)
    rows: list[tuple[str | int, ...]] = [
        (it.name, it.state, it.clients, measure(it.steps_per_s, 3), measure(it.mean_return))
        for it in snapshot.gateways
        if it not in featured
    ]
    return Table("Other gateways", ("state", "clients", "steps a second", "mean return"), rows, wide=True)


def notebooks(snapshot: Snapshot) -> Table:
    """Return the table of notebooks, with the memory and the checkpoint of each."""
    rows: list[tuple[str | int, ...]] = [
        (n.name, n.state, "" if n.memory is None else format_size(n.memory), checkpoint(snapshot, n))
        for n in snapshot.notebooks
    ]
    return Table("Notebooks", ("state", "memory", "checkpoint"), rows)


SECTIONS: tuple[Callable[[Snapshot], Table], ...] = (
    *(trials, experiments, train_runs, gateways),
    *(jobs, tasks, actors, placement_groups, pools, workers, nodes),
)


def sections(snapshot: Snapshot) -> list[Table]:
    """Return the tables of `SECTIONS` that have rows."""
    return [section for make in SECTIONS if (section := make(snapshot)).rows]

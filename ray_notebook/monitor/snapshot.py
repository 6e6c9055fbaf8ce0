"""Defines `Snapshot`, the state of a cluster that the card, the sidebar, the text view and `status --json` show.

Field names are the keys of the public JSON, and labextension/src/snapshot.ts repeats them. Sizes are bytes, `*_at` is
Unix time, `*_s` is seconds, and CPU is in cores. A `job_id` is a Ray job id unless its field says otherwise. A figure
that could not be measured is None, never zero. Every list is bounded.
"""

from dataclasses import dataclass, field
from typing import Literal

from ray_notebook.host.json_data import JsonData
from ray_notebook.monitor.experiments import ExperimentInfo
from ray_notebook.monitor.gateways import GatewayInfo
from ray_notebook.monitor.kept_work import KeptWork
from ray_notebook.monitor.train_runs import TrainRunInfo

SCHEMA = 1

ClusterState = Literal["starting", "running", "restarting", "stopped", "failed"]
Severity = Literal["info", "warning", "error"]

MAX_BUNDLES = 32
"""A snapshot lists only this many of a placement group's bundles."""


@dataclass(frozen=True)
class Resource(JsonData):
    """The amount that Ray has of one resource, and how much of that is reserved."""

    total: float
    used: float


@dataclass(frozen=True)
class GpuHolder(JsonData):
    """A process that holds memory on a GPU."""

    pid: int
    name: str
    memory: int | None = None


@dataclass(frozen=True)
class Gpu(JsonData):
    """The load and memory of one GPU, and the processes that use it."""

    index: int
    name: str
    load: float | None = None
    """From 0 to 1."""
    memory_used: int | None = None
    memory_total: int | None = None
    holders: tuple[GpuHolder, ...] = ()
    reserved: float | None = None
    """The part that Ray has given out, from 0 to 1. Ray does not say which GPU a plain task has."""


@dataclass(frozen=True)
class Usage(JsonData):
    """The measured use of a machine, whatever Ray has reserved. Totals are the limits that apply to us."""

    cpu_used: float | None = None
    cpu_total: float | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    memory_kernels: int | None = None
    """The part of `memory_used` that attached kernels hold."""
    store_used: int | None = None
    store_total: int | None = None
    spilled: int | None = None
    """What is on disk now. `ray memory` gives the sum of all that was ever spilled."""
    disk_free: int | None = None
    """On the disk that Ray spills to."""
    disk_total: int | None = None
    gpus: tuple[Gpu, ...] = ()


@dataclass(frozen=True)
class History(JsonData):
    """The figures of up to ten minutes, oldest first. Each series is as long as `times`.

    The series are `cpu_used`, `cpu_reserved`, `memory_used`, `memory_kernels`, `store_used`, `spilled`,
    `tasks_running` and `tasks_waiting`; with GPUs also `gpu_reserved`, and `gpu0_load`, `gpu0_memory_used`
    and so on for each index.
    """

    times: tuple[float, ...] = ()
    series: dict[str, tuple[float | None, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Node(JsonData):
    """One Ray node and its resources. A dead node has none."""

    id: str
    hostname: str
    address: str
    alive: bool = True
    head: bool = False
    resources: dict[str, Resource] = field(default_factory=dict)
    death_cause: str | None = None


@dataclass(frozen=True)
class Actor(JsonData):
    """One Ray actor, with the resources that it holds or waits for."""

    id: str
    class_name: str
    state: Literal["waiting", "alive", "restarting", "dead"]
    name: str | None = None
    job_id: str | None = None
    node_id: str | None = None
    pid: int | None = None
    resources: dict[str, float] = field(default_factory=dict)
    restarts: int = 0
    death_cause: str | None = None
    label: str | None = None
    """What to show in place of `class_name` for an actor that a library made, such as `Tune trial 3f2a1_00007`."""


@dataclass(frozen=True)
class TaskGroup(JsonData):
    """The counts, by state, of the tasks that share a name. As in Ray's own summary, each attempt counts."""

    name: str
    running: int = 0
    waiting: int = 0
    finished: int = 0
    failed: int = 0
    label: str | None = None
    """What to show in place of `name` for the tasks that a library made."""
    cancelled: int = 0
    """Ray's state FAILED has these and `failed`."""


@dataclass(frozen=True)
class Tasks(JsonData):
    """The counts of a cluster's tasks, in total and by name."""

    running: int = 0
    """The workers and actors that are in a task. `by_name` counts each of an actor's concurrent calls."""
    waiting: int = 0
    """Tasks that are ready and wait for resources. `by_name` also counts those that wait for arguments."""
    by_name: tuple[TaskGroup, ...] = ()
    by_name_age_s: float | None = None
    """Counting by name is costly, so it may lag. None until the first count."""


@dataclass(frozen=True)
class Demand(JsonData):
    """A number of tasks or actors that wait for the same resources."""

    kind: Literal["task", "actor"]
    count: int
    resources: dict[str, float] = field(default_factory=dict)
    """What each of them asks for."""
    name: str | None = None
    label: str | None = None
    """What to call one of them in place of `name` and `kind`, if a library made them."""
    job_ids: tuple[str, ...] = ()
    """The Ray job ids that asked for them. Empty if that is not known yet."""


@dataclass(frozen=True)
class PlacementGroup(JsonData):
    """One Ray placement group that is placed or waits to be."""

    id: str
    state: Literal["waiting", "placed"]
    strategy: str
    bundles: tuple[dict[str, float], ...] = ()
    name: str | None = None
    job_id: str | None = None
    label: str | None = None
    """What runs in a group that a library made, such as `Tune trial`."""


@dataclass(frozen=True)
class Finding(JsonData):
    """A diagnosis of one problem: `message` says what is wrong and why, and `fix` says what to do."""

    kind: str
    severity: Severity
    message: str
    fix: str
    job_ids: tuple[str, ...] = ()
    """The Ray job ids that it concerns (see `NotebookInfo.job_id`). Empty for the whole cluster, or if unknown."""


@dataclass(frozen=True)
class CheckpointInfo(JsonData):
    """A summary of a notebook's newest checkpoint."""

    saved_at: float
    cell: int | None = None
    variables: int = 0
    size: int = 0
    not_saved: tuple[str, ...] = ()


@dataclass(frozen=True)
class NotebookInfo(JsonData):
    """A kernel or script that is attached, or a kernel that was and has died."""

    name: str
    state: Literal["attached", "crashed", "closed"] = "attached"
    path: str | None = None
    """The notebook's file, as Jupyter told the kernel. None for a script or a terminal."""
    kernel_id: str | None = None
    pid: int | None = None
    job_id: str | None = None
    memory: int | None = None
    """Filled in by the sampler."""
    checkpoint: CheckpointInfo | None = None
    death_cause: str | None = None
    died_at: float | None = None


@dataclass(frozen=True)
class JobInfo(JsonData):
    """The state of one `%%ray_job`, which is a cell that runs outside the kernel."""

    name: str
    state: str
    job_id: str | None = None
    submitted_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    error: str | None = None
    id: str = ""
    """Unique to this job, whereas two notebooks may use the same name."""
    left_alone: tuple[str, ...] = ()
    """The notebook's variables that the results did not reach, until the user has dealt with them."""
    notice: str | None = None
    """Why they were left alone, as sentences."""
    fix: str | None = None
    """What the user can do about them."""


@dataclass(frozen=True)
class WorkerInfo(JsonData):
    """The state of one added node, from its submission until some time after its end."""

    id: str
    pool: str
    state: Literal["queued", "starting", "joined", "draining", "failed", "left"]
    since: float
    """When it came into this state, in Unix time."""
    job_id: str | None = None
    """The scheduler's id for the batch job."""
    host: str | None = None
    node_id: str | None = None
    reason: str | None = None
    """Why it is queued, draining, failed or gone, as a sentence."""
    cause: str | None = None
    """Why it ended, as a word such as `walltime`, `memory`, `unreachable` or `version_mismatch`."""
    ends_at: float | None = None
    """When its walltime runs out."""
    usage: Usage | None = None


@dataclass(frozen=True)
class PoolInfo(JsonData):
    """A set of workers with the same options. The machines that ran `ray-notebook join` are the pool `joined`."""

    name: str
    backend: str
    target: int = 0
    minimum: int | None = None
    maximum: int | None = None
    """Set if the pool follows the waiting work."""
    resources: dict[str, float] = field(default_factory=dict)
    """What each worker brings."""
    counts: dict[str, int] = field(default_factory=dict)
    """By state, including the workers that `Snapshot.workers` has no room for."""
    halted: bool = False
    """It submits no more, because too many of its workers failed."""
    notice: str | None = None
    usage: Usage | None = None
    """The sum over its workers."""


@dataclass(frozen=True)
class Snapshot(JsonData):
    """The state of one cluster at one moment."""

    id: str
    name: str
    state: ClusterState
    schema: int = SCHEMA
    host: str = ""
    python: str = ""
    address: str | None = None
    supervisor_pid: int | None = None
    external: bool = False
    """Someone else's cluster, which we only watch."""
    dashboard_url: str | None = None
    started_at: float | None = None
    sampled_at: float | None = None
    restarts: int = 0
    error: str | None = None
    notices: tuple[str, ...] = ()
    resources: dict[str, Resource] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    nodes: tuple[Node, ...] = ()
    actors: tuple[Actor, ...] = ()
    """Those that a finding says to end first, then the other waiting and live actors, then the latest failures."""
    actor_counts: dict[str, int] = field(default_factory=dict)
    """By state, including those that `actors` has no room for."""
    tasks: Tasks = field(default_factory=Tasks)
    waiting: tuple[Demand, ...] = ()
    placement_groups: tuple[PlacementGroup, ...] = ()
    notebooks: tuple[NotebookInfo, ...] = ()
    kept: tuple[KeptWork, ...] = ()
    """The work that goes on for kernels and jobs that have crashed."""
    jobs: tuple[JobInfo, ...] = ()
    pools: tuple[PoolInfo, ...] = ()
    workers: tuple[WorkerInfo, ...] = ()
    experiments: tuple[ExperimentInfo, ...] = ()
    gateways: tuple[GatewayInfo, ...] = ()
    train_runs: tuple[TrainRunInfo, ...] = ()
    findings: tuple[Finding, ...] = ()
    history: History | None = None
    """Only when asked for."""

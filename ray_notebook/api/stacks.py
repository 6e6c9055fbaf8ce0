"""Takes the stacks and profiles of tasks, actors, jobs and kernels on any node. Nothing here imports Ray."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from ray_notebook.api import clusters, inspection
from ray_notebook.cluster import cell_log, native_stacks
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.platform import hostname
from ray_notebook.host.text import clip, name_list
from ray_notebook.monitor import stacks
from ray_notebook.monitor.inspection import Target
from ray_notebook.monitor.stacks import Frame, ProcessStack, Profile, Stacks
from ray_notebook.runner import records as job_records

DEFAULT_SECONDS = 3.0
MAX_SECONDS = 15.0

_MAX_PROCESSES = 16
_ANSWER_S = 4.0


def stack(record: ClusterRecord, what: str, *, native: bool = False) -> Stacks:
    """Return the stacks of the processes that `what` stands for. With `native`, py-spy pauses each briefly."""
    targets, notices = _targets(record, what)
    sources = _Sources(record, targets)
    found: dict[Target, dict[str, Any]] = {}
    for its, reply in _ask_nodes(
        record, targets, "stacks", _ANSWER_S + native * native_stacks.TIMEOUT_S, native=native
    ):
        silent = [{"notice": f"Its node did not answer. {reply}"}] * len(its)
        found |= dict(zip(its, silent if isinstance(reply, RayNotebookError) else reply["processes"], strict=True))

    def of(target: Target) -> ProcessStack:
        process = ProcessStack.from_dict(found[target])
        threads = tuple(replace(thread, frames=sources.placed(thread.frames)) for thread in process.threads)
        where: dict[str, Any] = {"pid": target.pid, "node_id": target.node_id, "host": target.host}
        return replace(process, name=target.name, kind=target.kind, threads=threads, **where)

    return Stacks(tuple(map(of, targets)), notices)


def profile(record: ClusterRecord, what: str, *, seconds: float = DEFAULT_SECONDS) -> Profile:
    """Sample the processes that `what` stands for, all at once, and return where they spent these seconds."""
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0.1 <= seconds <= MAX_SECONDS:
        raise RayNotebookError(f"A profile takes from 0.1 to {MAX_SECONDS:g} seconds, not {seconds!r}.")
    targets, notices = _targets(record, what)
    parts, failures = [], []
    for its, reply in _ask_nodes(record, targets, "profile", seconds + _ANSWER_S, seconds=seconds):
        if isinstance(reply, RayNotebookError):
            failures.append(f"Cannot profile {_title(its)}. {reply}")
        else:
            parts.append(Profile.from_dict(reply))
    if not parts:
        raise RayNotebookError(failures[0])
    sources = _Sources(record, targets)
    counts: Counter[tuple[Frame, ...]] = Counter()
    for part in parts:
        counts += replace(part, frames=sources.placed(part.frames)).counts()
    frames, sampled = stacks.indexed(counts)
    cpus = [part.cpu for part in parts if part.cpu is not None]
    return Profile(
        title=_title(targets),
        seconds=max(part.seconds for part in parts),
        processes=sum(part.processes for part in parts),
        samples=sum(part.samples for part in parts),
        idle_samples=sum(part.idle_samples for part in parts),
        cpu=round(sum(cpus), 2) if len(cpus) == len(parts) else None,
        frames=frames,
        stacks=sampled,
        notices=(*notices, *failures, *dict.fromkeys(notice for part in parts for notice in part.notices)),
    )


def _targets(record: ClusterRecord, what: str) -> tuple[list[Target], tuple[str, ...]]:
    found = inspection.targets(record, what)
    notice = f"These are {_MAX_PROCESSES} of {len(found):,} processes. Give a pid or an id for one of the others."
    return found[:_MAX_PROCESSES], (notice,) * (len(found) > _MAX_PROCESSES)


def _title(targets: Sequence[Target]) -> str:
    names = name_list(list(dict.fromkeys(target.name for target in targets)), 3)
    first = targets[0]
    return names if len(targets) > 1 else f"{names} (pid {first.pid}{f' on {first.host}' if first.host else ''})"


def _ask_nodes(
    record: ClusterRecord, targets: list[Target], op: str, timeout_s: float, **params: Any
) -> list[tuple[list[Target], dict[str, Any] | RayNotebookError]]:
    """Ask all the targets' nodes at once. Return each node's targets with its reply, or with why there is none."""
    record = record.refreshed()
    snapshot = clusters.ask_for_snapshot(record, viewer=False)
    by_node: dict[str | None, list[Target]] = defaultdict(list)
    for target in targets:
        # Of someone else's cluster, only the drivers on this machine know us.
        by_node[None if record.external and target.host == hostname() else target.node_id].append(target)
    pids = {node_id: [target.pid for target in its] for node_id, its in by_node.items()}
    replies = inspection.ask_nodes(record, snapshot, op, pids, timeout_s, **params)
    return [(its, replies[node_id]) for node_id, its in by_node.items()]


class _Sources:
    """The cells of the targets' notebooks, whose text no worker has."""

    def __init__(self, record: ClusterRecord, targets: list[Target]) -> None:
        self._jobs_folder = job_records.root_of(record.name)
        self._cells: dict[str, cell_log.CellSource] = {}
        for job_id in sorted({target.job_id for target in targets if target.job_id}):
            self._cells |= cell_log.read(record.refreshed(), job_id).sources

    def placed(self, frames: Iterable[Frame]) -> tuple[Frame, ...]:
        """Return the frames, with a cell or a job in place of each file that holds one."""
        return tuple(map(self._placed, frames))

    def _placed(self, frame: Frame) -> Frame:
        if source := self._cells.get(frame.file):
            place = "an earlier cell" if source.cell is None else f"cell {source.cell}"
            code = clip(source.line(frame.line), stacks.MAX_CODE)
            return replace(frame, origin="user", place=place, cell=source.cell, code=code)
        file = PurePath(frame.file)
        if file.parent.parent == self._jobs_folder:
            return replace(frame, place="the job's cell" if file.name == job_records.CELL else "an earlier cell")
        return frame

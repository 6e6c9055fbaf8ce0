"""What the kernel prepares for a save, because a copy of it cannot talk to Ray or to a GPU.

Only the variables that a cell could name are prepared. If the writer meets something that the bounded walk missed, it
says so, and the kernel walks that variable whole and saves again.
"""

import logging
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ray_notebook.checkpoints import cell_names, random_states, running_work
from ray_notebook.checkpoints.cell_names import EVERYTHING
from ray_notebook.checkpoints.devices import copier, torch_memory
from ray_notebook.checkpoints.devices.copier import Destination, DeviceCopies
from ray_notebook.checkpoints.save.pending_refs import PendingRefs
from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.checkpoints.save.walk import STEPS_PER_VARIABLE, WHOLE, Parts, Walker
from ray_notebook.checkpoints.storage.manifest import UNFINISHED
from ray_notebook.engine import actors, objects
from ray_notebook.engine.actors import KnownActor
from ray_notebook.engine.calls import Call
from ray_notebook.engine.objects import RawValue
from ray_notebook.host.limits import memory_usage
from ray_notebook.host.suppressed import log_error, logged

WAITING = "its value was still waiting to be saved"

_RAY_GONE = "Ray stopped before its value could be saved"
_FETCH_BYTES = 1 << 30
_STEPS_IN_ALL = 20_000
_FEW_STEPS = 8
_JAX_WAIT_S = 10.0

_log = logging.getLogger(__name__)


@dataclass
class Prefetched:
    """What one save needs from the kernel: Ray's buffers and copies of GPU memory, and none of the user's objects."""

    cluster: str = ""  # The mark that the ids of refs are stored with.
    refs: dict[str, RawValue | str] = field(default_factory=dict)  # By id: a value not yet stored, or why it has none.
    calls: dict[str, Call | str] = field(default_factory=dict)  # For the refs without a value; see `PendingRefs`.
    actors: dict[str, KnownActor] = field(default_factory=dict)
    actor_mark: dict[str, Any] = field(default_factory=dict)  # See `actor_log`.
    gpu: DeviceCopies = field(default_factory=DeviceCopies)
    on_gpu: set[str] = field(default_factory=set)
    cuda_random: list[list[int]] | None = None  # None if the states could not be read.
    shared_memory: bool = False  # The next cell must wait for the writer.
    fetched: dict[str, set[str]] = field(default_factory=dict)  # By name, the refs that this save stores.

    def followed_by(self, later: "Prefetched") -> "Prefetched":
        """Return `later`, with what this holds added. Copies of GPU memory are not, as they may be out of date."""
        refs, calls = (self.refs, self.calls) if self.cluster == later.cluster else ({}, {})
        return replace(later, refs=refs | later.refs, calls=calls | later.calls)


class Prefetcher:
    """Prepares saves, and remembers which refs' values are stored, so that each is fetched once.

    With `for_others`, the values are for another process while this one lives, so running work is not saved.
    """

    def __init__(self, variables: Variables, *, for_others: bool = False) -> None:
        self.deep: set[str] = set()  # The names to walk whole.
        self.read_on_gpu: dict[str, set[str]] = {}  # For each variable on a GPU, those that it is read with.
        self._large_on_gpu: set[str] = set()
        self.actors: dict[str, KnownActor] = {}
        self._known_actors: dict[str, KnownActor] = {}
        self._for_others = for_others
        self._variables = variables
        self._cluster = ""
        self._stored: dict[str, set[str]] = {}
        self._old_refs: list[object] = []

    def prefetch(
        self,
        names: Collection[str],
        skipped: Collection[str] = (),
        *,
        follow: bool = True,
        destination: Destination | None = None,
    ) -> Prefetched:
        """Prepare these variables but the `skipped` ones, and with `follow` those that their functions can name.

        Without a `destination`, no GPU memory is copied, so only a save in this process can read it.
        """
        found = self._walk(names, skipped, follow)
        prefetched = self._prepare_memory(found)
        if destination:
            memories = {name: parts.on_gpu + torch_memory.pinned(parts.cpu_tensors) for name, parts in found.items()}
            prefetched.on_gpu = {name for name in memories if memories[name]}
            for name in prefetched.on_gpu:  # Until the writer has told which are linked, all may be.
                self.read_on_gpu[name] = self.read_on_gpu.get(name, set()) | prefetched.on_gpu
            prefetched.gpu = copier.copy_changes(memories, destination)
            prefetched.cuda_random = random_states.cuda_states()
        work = None if self._for_others else running_work.current()
        if any(parts.refs or parts.handles for parts in found.values()):
            try:
                self._ask_ray(found, prefetched, work)
            except Exception as error:  # Whatever is wrong with Ray, the variables that do not need it are saved.
                log_error(_log, "asking Ray about refs and actors", error)
                fault = f"Ray could not be asked for its value ({type(error).__name__})"
                prefetched.refs = {ref.hex(): fault for parts in found.values() for ref in parts.refs}
                prefetched.fetched = {}
        keeps_plain = work is not None and work.keeps_actors()
        self.actors = {key: actor.if_kept(keeps_plain) for key, actor in self._known_actors.items()}
        if work:
            prefetched.actor_mark = work.actor_log.begin_period(self.actors)
        prefetched.cluster, prefetched.actors = self._cluster, self.actors
        return prefetched

    def learn_from(self, other: "Prefetcher") -> None:
        """Share what another prefetcher of this kernel knows of its values, but not what that one has stored."""
        self.deep, self._known_actors, self._cluster = other.deep, other._known_actors, other._cluster
        self.read_on_gpu, self._large_on_gpu = dict(other.read_on_gpu), other._large_on_gpu

    def note_stored(self, prefetched: Prefetched) -> None:
        """Note that the save for which this was prepared has been committed."""
        if prefetched.cluster == self._cluster:
            self._stored |= prefetched.fetched

    def fetch_again(self, names: Iterable[str] | None = None) -> None:
        """Forget that the values of the refs in these variables, or in all, are stored."""
        for name in list(self._stored) if names is None else names:
            self._stored.pop(name, None)

    def with_news(self, names: Collection[str]) -> set[str]:
        """Return those of the variables that hold a finished ref whose value is not stored."""
        return {
            name
            for name, parts in self._walk(names, (), follow=False).items()
            if objects.finished(list({ref for ref in parts.refs if ref.hex() not in self._stored.get(name, ())}))
        }

    def holders_of_old_refs(self, names: Collection[str]) -> set[str]:
        """Return those of the variables that hold refs or actor handles, which are of an earlier connection."""
        found, walker = set(), Walker()
        for name, value in self._variables.among(names).items():
            parts = walker.walk(value, WHOLE)
            # Dropping a ref of the old connection would free the new one's object of the same id.
            self._old_refs += parts.refs
            if parts.refs or parts.handles:
                found.add(name)
        return found

    def recall(self, values: dict[str, Any]) -> Prefetched:
        """Return what was known of these values under the last connection to Ray, which cannot be asked again."""
        found = {name: Walker().walk(value, WHOLE) for name, value in values.items()}
        prefetched = self._prepare_memory(found)
        prefetched.refs = {ref.hex(): _RAY_GONE for parts in found.values() for ref in parts.refs}
        prefetched.cluster, prefetched.actors = self._cluster, self.actors
        return prefetched

    def note_cluster(self) -> None:
        """Take the refs that variables hold from now on for those of the present cluster."""
        mark = objects.cluster_mark() or self._cluster
        if mark != self._cluster:
            self._cluster, self._stored = mark, {}

    def _walk(self, names: Collection[str], skipped: Collection[str], follow: bool) -> dict[str, Parts]:
        namespace = self._variables.namespace
        walker, steps = Walker(namespace), _STEPS_IN_ALL
        found: dict[str, Parts] = {}
        seen: set[str] = set(skipped)
        fresh = set(names)
        while fresh := fresh - seen:
            values = self._variables.all() if EVERYTHING in fresh else self._variables.among(fresh)
            values = {name: values[name] for name in sorted(values.keys() - seen)}
            seen |= fresh | values.keys()
            fresh = {name for name, causes in self.read_on_gpu.items() if not causes.isdisjoint(fresh)}
            for name, value in values.items():
                is_deep = name in self.deep or name in self._large_on_gpu
                parts = walker.walk(value, WHOLE if is_deep else STEPS_PER_VARIABLE if steps > 0 else _FEW_STEPS)
                steps -= 0 if is_deep else parts.steps
                if not parts.on_gpu:
                    self._large_on_gpu.discard(name)
                elif not parts.whole and not is_deep:  # Left to a second save, it could be lost in a crash.
                    self._large_on_gpu.add(name)
                    parts = walker.walk(value, WHOLE)
                found[name] = parts
                fresh |= globals_used(parts, namespace) if follow else set()
        return found

    def _prepare_memory(self, found: dict[str, Parts]) -> Prefetched:
        _wait_for_jax([array for parts in found.values() for array in parts.jax_arrays])
        return Prefetched(shared_memory=any(parts.shared_memory for parts in found.values()))

    def _ask_ray(self, found: dict[str, Parts], prefetched: Prefetched, work: running_work.RunningWork | None) -> None:
        self.note_cluster()
        handles = {actors.id_of(handle): handle for parts in found.values() for handle in parts.handles}
        self._known_actors |= actors.describe([handles[key] for key in handles.keys() - self._known_actors.keys()])
        by_name = {name: {ref.hex(): ref for ref in parts.refs} for name, parts in found.items() if parts.refs}
        wanted = {
            key: ref
            for name, refs in by_name.items()
            for key, ref in refs.items()
            if key not in self._stored.get(name, ())
        }
        prefetched.refs = dict.fromkeys(wanted, UNFINISHED if objects.connected_ray() else _RAY_GONE)
        ready = {ref.hex(): ref for ref in objects.finished(list(wanted.values()))}
        needed = {name: set(refs) for name, refs in by_name.items()}
        if work and len(ready) < len(wanted) and objects.connected_ray():
            pending = PendingRefs(work.calls)
            for name, refs in by_name.items():
                unfinished = [key for key in refs if key in wanted and key not in ready]
                needed[name] |= pending.trace(unfinished, self._stored.get(name, ()))
            # A ref that has finished since it was first asked about is among the inputs too.
            ready |= pending.inputs
            prefetched.calls = pending.calls
            prefetched.refs |= dict.fromkeys(pending.calls, UNFINISHED)
        prefetched.refs |= self._fetch(list(ready.values()))
        to_come = {key for key, value in prefetched.refs.items() if value in (UNFINISHED, WAITING, _RAY_GONE)}
        prefetched.fetched = {name: refs - to_come for name, refs in needed.items()}

    def _fetch(self, ready: list[Any]) -> dict[str, RawValue | str]:
        """Fetch as many as memory safely allows. The others wait for a later save."""
        if not ready:
            return {}
        free = memory_usage().free
        room = free // 4 if self._for_others else min(_FETCH_BYTES, free // 4)
        now: list[Any] = []
        left: dict[str, RawValue | str] = {}
        for ref, size in zip(ready, objects.sizes_of(ready), strict=True):
            if size > free // 2:
                left[ref.hex()] = "its value is too large for the free memory"
            elif size <= room or not now:
                now.append(ref)
                room -= size
            else:
                left[ref.hex()] = WAITING
        return left | objects.fetch_raw(now)


def globals_used(parts: Parts, namespace: dict[str, Any]) -> set[str]:
    """Return the variables that using a value with these parts could name."""
    codes = [function.__code__ for function in parts.functions if function.__globals__ is namespace]
    names = {name for code in (*codes, *parts.generator_code) for name in cell_names.names_used(code)}
    return names | {EVERYTHING} if parts.holds_namespace else names


def _wait_for_jax(jax_arrays: list[Any]) -> None:
    """JAX may still be computing an array when the cell returns, on threads that a copy of the kernel lacks."""
    deadline = time.monotonic() + _JAX_WAIT_S
    for array in jax_arrays:
        with logged(_log, "waiting for a JAX array"):
            while not array.is_deleted() and not array.is_ready() and time.monotonic() < deadline:
                time.sleep(0.002)

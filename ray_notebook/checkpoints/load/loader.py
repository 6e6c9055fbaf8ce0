"""Loading a checkpoint's entries so that each can fail alone."""

import collections
import contextlib
import importlib
import logging
import marshal
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints import environment
from ray_notebook.checkpoints.crash_markers import CrashMarker
from ray_notebook.checkpoints.devices import loading
from ray_notebook.checkpoints.error_text import describe
from ray_notebook.checkpoints.isolation import watchdog
from ray_notebook.checkpoints.isolation.watchdog import Hung, ProgressBoard
from ray_notebook.checkpoints.load import side_effects
from ray_notebook.checkpoints.load.new_refs import NO_CRASH, OTHER_PYTHON, NewRefs
from ray_notebook.checkpoints.load.second_thread import SecondThread, is_bulk
from ray_notebook.checkpoints.load.unpickler import EntryUnpickler
from ray_notebook.checkpoints.reports import Progress
from ray_notebook.checkpoints.serializers import comparison, definitions, imports, refusals
from ray_notebook.checkpoints.storage import ref_values
from ray_notebook.checkpoints.storage.chunks import Chunks, Damaged
from ray_notebook.checkpoints.storage.links import could_name, needs_first
from ray_notebook.checkpoints.storage.manifest import REF_PREFIX, UNFINISHED, Checkpoint, Entry
from ray_notebook.engine import actors, objects
from ray_notebook.host.collector import collection_paused
from ray_notebook.host.suppressed import log_error, logged

_MARKED_FROM_BYTES = 1 << 20
_PROGRESS_EVERY_S = 0.1
_WATCHED_PARTS = 100

_log = logging.getLogger(__name__)


class Loader:
    """Loads entries into a namespace, and notes why any failed and how any differ from what was saved. It is used once.

    In a trial, refs and actors load as None, GPU tensors load on the CPU, and no crash markers are written. With
    `resubmit`, the tasks of refs that have no stored value are submitted again.
    """

    def __init__(
        self,
        store: Path,
        checkpoint: Checkpoint,
        namespace: dict[str, Any],
        progress: Progress | None = None,
        *,
        board: ProgressBoard | None = None,
        is_trial: bool = False,
        resubmit: bool = False,
    ) -> None:
        self.namespace = namespace
        self.is_trial = is_trial
        self.exports: dict[str, list[Any]] = {}  # By entry. The first is its value.
        self.failures: dict[str, str] = {}
        self.missing_globals: set[str] = set()
        self.met_damage = False
        self.ref_faults: dict[str, dict[str, str]] = collections.defaultdict(dict)  # Why refs could not be made.
        self.resubmitted: set[str] = set()  # The entries for which tasks were submitted again.
        self.task_count = 0
        self.handles: dict[str, Any] = {}
        self.ended_actors: set[str] = set()
        self.live_classes: dict[str, type] = {}  # Entries of these names stand for these classes.
        self.changed_classes: Collection[str] = ()  # Only these variables may change a class that is there already.
        self._store = store
        self._checkpoint = checkpoint
        self._entries = checkpoint.entries
        self._chunks = Chunks(store, self._tick)
        self._second_thread: SecondThread | None = None
        self._marker = CrashMarker(store, "loading")
        self._board = board or ProgressBoard()
        self._progress = progress
        self._shown = 0.0
        self._total = 0
        self._current = ""
        self._refs: dict[str, Any] = {}
        self._ref_table: ref_values.RefTable = {}
        same_python = checkpoint.environment.get("python") == environment.python_version()
        self._new_refs = NewRefs(self._chunks, NO_CRASH if not resubmit else "" if same_python else OTHER_PYTHON)
        self._samples: dict[str, list[tuple[object, bytes]]] = {}
        self._import_caveats: dict[str, str] = {}
        self._device_caveats: dict[str, list[str]] = {}
        self._skipped_updates: dict[str, dict[int, Callable[[], None]]] = {}  # By entry, and by the id of a class.
        self._bind: set[str] = set()
        self._too_early: set[str] = set()

    def load(
        self, names: Iterable[str], hang_s: float, rule_out: Callable[[list[str]], dict[str, str]] | None = None
    ) -> None:
        """Load and bind these names, each as soon as it is there, since a `__setstate__` may use globals.

        `rule_out` is given the entries that run unknown code, and returns why any of them must not be loaded.
        """
        self._bind = set(names)
        modules_last = sorted(self._bind, key=lambda name: (self._entries[name].type == "module", name))
        order = needs_first(modules_last, self._needs)
        self._total = sum(self._entries[name].size() for name in order)
        doubtful: dict[str, None] = {}
        for name in order:
            if self._entries[name].foreign or not doubtful.keys().isdisjoint(self._needs(name)):
                doubtful[name] = None
        try:
            # The report speaks of changed versions once. Nearly all that is made is kept, so there is no garbage.
            with warnings.catch_warnings(action="ignore"), collection_paused():
                self._import(order)
                if rule_out and doubtful:
                    self.failures |= rule_out([name for name in doubtful if name not in self.failures])
                self._load_on_two_threads([name for name in order if name not in doubtful])
                with contextlib.nullcontext() if self.is_trial else watchdog.alarm(self._board, hang_s):
                    self._load_until_settled([name for name in order if name in doubtful or name in self._too_early])
        finally:
            self._marker.close()
            self.task_count = len(self._new_refs.tasks)
            # These refer back to the loader, which would keep every value alive until the next collection.
            del self._chunks, self._new_refs

    def caveats(self, name: str) -> list[str]:
        """Return how a loaded entry differs from the value that was saved."""
        values = {key: exports[0] for key, exports in self.exports.items() if exports} if name in self._samples else {}
        found = [self._import_caveats[name]] if name in self._import_caveats else []
        if moved := self._device_caveats.get(name):  # A comparison would only find the same again.
            return found + moved
        for value, outline in self._samples.get(name, ()):
            with logged(_log, "comparing a loaded value"):
                found += comparison.differences(marshal.loads(outline), value, values)
        return list(dict.fromkeys(found))[:5]

    def ref(self, entry: Entry, ref: str) -> Any:
        """Return a new ObjectRef to the stored value of `ref`, or one that raises if there is none."""
        if self.is_trial:
            return None
        if not entry.ref_table:
            if ref not in self._refs:
                self._refs[ref] = self._put_format_1(ref)
            return self._refs[ref]
        self._tick(0)
        new = self._new_refs.get(self._ref_table, ref)
        if fault := self._new_refs.faults.get(ref):
            self.ref_faults[self._current][ref] = fault
        elif self._new_refs.was_submitted(ref):
            self.resubmitted.add(self._current)
        return new

    def actor(self, actor_id: str, handle: bytes) -> Any:
        """Return a handle to an actor, or None if it has ended, so that what holds it is not lost with it."""
        if not (self.is_trial or actor_id in self.handles or actor_id in self.ended_actors):
            try:
                self.handles[actor_id] = actors.revive(actor_id, handle)
            except actors.ActorGone:
                self.ended_actors.add(actor_id)
        return self.handles.get(actor_id)

    def _put_format_1(self, ref: str) -> Any:
        key = REF_PREFIX + ref
        if key not in self.exports:
            return objects.put_loss(self.failures.get(key, UNFINISHED))
        value = self.exports[key][0]  # The others are parts of it.
        self.exports[key].clear()  # Values need not all be in memory at once.
        return objects.put(value)

    def _needs(self, name: str) -> list[str]:
        entry = self._entries[name]
        refs = (REF_PREFIX + ref for ref in entry.refs if objects.connected_ray())
        return [other for other in (*entry.needs, *refs) if other in self._entries]

    def _import(self, order: list[str]) -> None:
        """Import the modules first, since that may take long without being a hang."""
        tried: set[str] = set()
        for name in order:
            entry = self._entries[name]
            modules = entry.modules + entry.imported[:1]
            modules += environment.submodules(self._checkpoint.environment, modules)
            if name not in self.failures and not tried.issuperset(modules):
                tried.update(modules)
                self._mark(name)
                for module in modules:
                    with logged(_log, f"importing {module}", Exception, SystemExit):  # Loading names what is missing.
                        importlib.import_module(module)
        self._marker.clear()

    def _load_on_two_threads(self, names: list[str]) -> None:
        """The second thread begins with the largest, and this one comes to meet it from the other end."""
        entries = self._entries
        bulk = [name for name in names if name not in self.failures and is_bulk(name, entries[name])]
        bulk.sort(key=lambda name: entries[name].size())
        last = set(bulk).difference(*(entries[name].needs for name in names))
        self._second_thread = second = SecondThread(self._store, () if self.is_trial else bulk[::-1], self._unpickle)
        try:
            for name in [name for name in names if name not in last] + bulk:
                self._load(name)
        finally:
            self._second_thread = None
            second.close()
            self._board.advance(second.done)

    def _load_until_settled(self, names: list[str]) -> None:
        """Try again what failed for want of a global, for as long as others keep arriving."""
        loaded = -1
        while loaded < len(self.exports):
            loaded = len(self.exports)
            while self._too_early:
                del self.failures[self._too_early.pop()]
            for name in names:
                self._load(name)

    def _load(self, name: str) -> None:
        entry = self._entries[name]
        if name in self.failures or name in self.exports:
            return
        if obstacle := self._obstacle(entry):
            self.failures[name] = obstacle
            if not self._too_early.isdisjoint(entry.needs):
                self._too_early.add(name)
            return
        if entry.foreign or entry.modules or entry.submitted_at or entry.size() >= _MARKED_FROM_BYTES:
            self._mark(name)
        self._current = name
        self._board.begin(name)
        try:
            self.exports[name] = self._values_of(name, entry)
            stored, live = self.exports[name][0], self.live_classes.get(name)
            if live and isinstance(stored, type) and stored.__qualname__ == live.__qualname__:
                self.exports[name][0] = live
            if name.startswith(REF_PREFIX):
                self.ref(entry, name.removeprefix(REF_PREFIX))
            if name in self._bind:
                self.namespace[name] = self.exports[name][0]
        except KeyboardInterrupt:
            raise
        except Hung:
            self.failures[name] = "loading it hung"
        except (Damaged, objects.NotConnected) as error:
            self.failures[name] = str(error)
            self.met_damage |= isinstance(error, Damaged)
        except BaseException as error:  # Unpickling runs the user's code, which may even call exit().
            log_error(_log, f"loading {name}", error)
            self.failures[name] = f"loading it raised {describe(error)}"
            if isinstance(error, NameError):
                self._too_early.add(name)
                self.missing_globals.add(str(error.name))
        finally:
            self._board.begin("")
            self._marker.clear()

    def _values_of(self, name: str, entry: Entry) -> list[Any]:
        """Return the value of an entry, and the parts of it that others may name."""
        if entry.imported and (value := self._by_import(name, entry)):
            return value
        self._ref_table = ref_values.read_table(entry, self._chunks)
        loaded = self._second_thread and self._second_thread.take(name, lambda: self._tick(0))
        with self._side_effects_taken_back(name) if entry.foreign else contextlib.nullcontext():
            loaded = loaded or self._unpickle(name, self._chunks)
        for class_id, mark in entry.class_marks.items():
            if kind := definitions.identified_class(class_id):
                objects.set_class_mark(kind, mark)
        return loaded

    def _by_import(self, name: str, entry: Entry) -> list[Any]:
        """Return the module's own object, unless the entry's copy is the better thing to bring back."""
        module, attribute, digest, _ = entry.imported
        if not entry.stream:
            value = getattr(importlib.import_module(module), attribute)
        else:
            value = getattr(sys.modules.get(module), attribute, None)
        lends_parts = any(name in other.parts_of for other in self._entries.values())
        held = [other for other in entry.needs if not callable(self.exports[other][0])]
        if refusals.is_installed(module):
            # What a library's objects have in common, such as a base unit, is the library's and not the user's data.
            shares = any(other not in entry.parts_of and not self._entries[other].imported for other in held)
        else:
            shares = lends_parts or bool(held)
        unchanged = bool(digest) and imports.digest(value) == digest and not shares
        if not unchanged:
            self._import_caveats[name] = imports.changed_caveat(module, attribute, has_copy=bool(entry.stream))
        if unchanged and lends_parts and entry.stream:
            parts = self._unpickle(name, self._chunks)[1:]
            self._samples.pop(name, None)
            return [value, *parts]
        return [value] if unchanged or not entry.stream else []

    def _unpickle(self, name: str, chunks: Chunks) -> list[Any]:
        entry = self._entries[name]
        updates_class = entry.is_class and name in self.changed_classes
        unpickler = EntryUnpickler(self, chunks, entry, updates_class)
        with loading.placing(on_host=self.is_trial) as self._device_caveats[name]:
            values = [unpickler.load(), *(unpickler.load() if entry.exports else ())]
        if entry.samples:
            self._samples[name] = unpickler.load()
        self._skipped_updates[name] = unpickler.skipped_updates
        # A class that holds a variable which is one of its instances is stored inside that variable's entry.
        for other in entry.parts_of if updates_class else ():
            if update := self._skipped_updates.get(other, {}).get(id(values[0])):
                update()
        return values

    def _side_effects_taken_back(self, name: str) -> contextlib.AbstractContextManager[None]:
        reached = could_name(self._entries, [name])
        loaded = [
            key for key in reached & self.exports.keys() if self._entries[key].code or self._entries[key].is_class
        ]
        others = [part for key in loaded for part in self.exports[key] if issubclass(type(part), type)]
        if self._entries[name].code:  # A class in this entry may have a part of another as an attribute.
            parts = (part for key in self._entries[name].needs for part in self.exports[key][:_WATCHED_PARTS])
            others += [part for part in parts if type(part) in (list, dict, set)]
        globals_ = {read for key in reached & self._entries.keys() for read in self._entries[key].reads}
        return side_effects.taken_back(self.namespace, globals_, others)

    def _obstacle(self, entry: Entry) -> str:
        then = self._checkpoint.environment.get("python")
        if entry.code and then != environment.python_version():
            return f"it holds code that was compiled by Python {then}; run its cell again"
        if entry.needs_ray and not (self.is_trial or objects.connected_ray()):
            return str(objects.NotConnected())
        for other in entry.needs:
            if other not in self.exports:
                return f"it shares data with `{other.rpartition(':')[2]}`, which could not be loaded"
        return entry.reason

    def _mark(self, name: str) -> None:
        if not self.is_trial:
            self._marker.mark(name)

    def _tick(self, size: int) -> None:
        self._board.advance(size)
        if self._progress and time.monotonic() - self._shown > _PROGRESS_EVERY_S:
            self._shown = time.monotonic()
            name = "ObjectRefs" if self._current.startswith(REF_PREFIX) else self._current
            done = self._board.done + (self._second_thread.done if self._second_thread else 0)
            self._progress(f"Restoring {name}", min(done, self._total), self._total)

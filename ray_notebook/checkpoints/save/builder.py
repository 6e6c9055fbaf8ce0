"""One save: pickling the variables that the plan names, and committing a checkpoint of all of them."""

import errno
import functools
import os
import sys
import time
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from ray_notebook.checkpoints import environment, random_states, settings
from ray_notebook.checkpoints.devices import copier
from ray_notebook.checkpoints.devices.reducer import DeviceReducer, Unreadable
from ray_notebook.checkpoints.error_text import describe
from ray_notebook.checkpoints.isolation.watchdog import Hung, ProgressBoard
from ray_notebook.checkpoints.reports import Cell
from ray_notebook.checkpoints.save import changes, plan, walk
from ray_notebook.checkpoints.save.failures import HUNG, SaveFailure, failed_entries, share_again
from ray_notebook.checkpoints.save.prefetch import Prefetched, globals_used
from ray_notebook.checkpoints.save.shared_parts import SharedParts
from ray_notebook.checkpoints.save.stored_refs import StoredRefs
from ray_notebook.checkpoints.serializers import flat, imports, refusals
from ray_notebook.checkpoints.serializers.credentials import is_credential, repeats_any
from ray_notebook.checkpoints.serializers.identity import has_identity
from ray_notebook.checkpoints.serializers.omissions import Omitter
from ray_notebook.checkpoints.serializers.pickling import Pickler, PicklingContext
from ray_notebook.checkpoints.serializers.refusals import NoRoom, Refused, Unprepared
from ray_notebook.checkpoints.storage import committing, manifest, retention
from ray_notebook.checkpoints.storage.chunks import Chunks, on_disk
from ray_notebook.checkpoints.storage.links import Links
from ray_notebook.checkpoints.storage.manifest import EXCLUDED, Checkpoint, Entry

# The name on the progress board while the global random generators are read.
RANDOM_STATES = "the random generators"
SETTINGS = "the settings"

# Reading a little plain data takes no longer than this. More is measured only for the first value that a copy reads.
_TINY_BYTES, _TINY_S = 2000, 0.0003
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass
class SaveRequest:
    """What the kernel asks one save to do."""

    store: Path
    number: int
    cell: Cell
    namespace: dict[str, Any]
    values: Callable[[], dict[str, Any]]  # It is called by the writer, so that the kernel holds no value.
    prefetched: Prefetched
    earlier: list[Prefetched] = field(default_factory=list)  # For saves that may never run, oldest first.
    named: dict[str, int] = field(default_factory=dict)  # The last save before which a cell used each name.
    read_too: Collection[str] = ()
    modules: Collection[str] = ()  # What may be the names of modules that cells used.
    excluded: Collection[str] = ()
    included: Collection[str] = ()  # These are saved even if they look like credentials.
    failures: dict[str, SaveFailure] = field(default_factory=dict)  # These are not to be tried.
    root: Path | None = None  # None for no budget.
    budget: int | None = None
    background: bool = False  # No cell has run since the last save.
    thorough: bool = False  # Check stored files, and try again what hung.
    keep_credentials: bool = False
    whole_values: bool = False  # Never save a part of a value, or an older copy of it.


@dataclass
class SaveHooks:
    """What a save calls, which depends on whether it runs in the kernel or in a copy of it."""

    board: ProgressBoard
    isolate: flat.Isolate = lambda work: work()
    is_shared_memory: Callable[[memoryview], bool] = lambda view: False
    on_foreign: Callable[[str], None] = lambda name: None
    on_tick: Callable[[], None] = lambda: None


class _NoChunks(Chunks):
    """Chunks that store nothing, for finding out whether a value can be pickled."""

    def put(self, data: bytes | memoryview) -> str:
        self.tick(len(data))
        return ":"


class CheckpointBuilder:
    """Builds one checkpoint from the one before it and the kernel's variables. It is used once."""

    def __init__(self, request: SaveRequest, hooks: SaveHooks) -> None:
        self._request = request
        self._hooks = hooks
        self._values = request.values()
        self._chunks = Chunks(request.store, self._tick, verify=request.thorough)
        self._chunks.before_write = self._check_budget
        self._base = manifest.newest(request.store, before=request.number) or Checkpoint(0, request.cell, 0, {})
        self._links = Links(self._base.entries)
        self._old_files = set(os.listdir(self._chunks.folder))
        self._entries: dict[str, Entry] = {}
        self._prefetched = functools.reduce(Prefetched.followed_by, [*request.earlier, request.prefetched])
        self._refs = StoredRefs(self._base, self._prefetched, self._chunks, self._old_files, verify=request.thorough)
        self._shared_parts = SharedParts({}, self._chunks)
        self._sharers: set[str] = set()  # Variables that share an object with the one that was read last.
        self._fallen_back: set[str] = set()  # Variables that this save has given their last good copy.
        self._room: int | None = None
        self._used = 0
        self._name = ""
        secrets = {
            name: value
            for name, value in self._values.items()
            if not request.keep_credentials and name not in request.included and is_credential(name, value)
        }
        self._secrets = {value for value in secrets.values() if type(value) is str and len(value) >= 7}
        copies = [name for name, value in self._values.items() if self._secrets and repeats_any(value, self._secrets)]
        self._withheld = dict.fromkeys({*secrets, *copies}.difference(request.included), refusals.CREDENTIAL)
        self._withheld |= dict.fromkeys(request.excluded, EXCLUDED)
        self._devices = DeviceReducer(self._prefetched.gpu, request.store)
        self._context = PicklingContext(
            request.namespace,
            self._chunks,
            {},
            self._prefetched.actors,
            self._prefetched.cluster,
            hooks.isolate,
            secrets=None,
            is_shared_memory=hooks.is_shared_memory,
            on_foreign=lambda: hooks.on_foreign(self._name),
            lenders=functools.cache(self._lenders),
            reduce_on_device=self._devices.reduce,
        )

    def commit(self) -> Checkpoint:
        """Write the checkpoint, and delete the files that are no longer needed."""
        request, base = self._request, self._base
        try:
            self._read(self._carry_over())
            share_again(self._entries, self._fallen_back, base)
            self._devices.note_stored()
            self._hooks.board.begin(RANDOM_STATES)
            states = {} if RANDOM_STATES in request.failures else random_states.random_states()
            self._hooks.board.begin(SETTINGS)
            chosen = settings.describe(base.environment, read_libraries=SETTINGS not in request.failures)
        finally:
            self._let_go()
        modules = {module for entry in self._entries.values() for module in entry.modules}
        described = environment.describe(modules, request.modules) | chosen
        described |= random_states.describe(
            states, self._prefetched.cuda_random, base.environment, Chunks(request.store)
        )
        described |= {"included": sorted(request.included), "excluded": sorted(request.excluded)}
        described["actors"] = self._prefetched.actor_mark
        described[changes.CHANGED_AFTER] = changes.changed_after(base, self._entries)
        checkpoint = Checkpoint(request.number, request.cell, time.time(), self._entries, described)
        checkpoint.drop_unused()
        grew = bool(checkpoint.files() - self._old_files) or self._prefetched.gpu.streamed
        committing.commit(request.store, base, checkpoint, request.root, self._budget, grew=grew)
        return checkpoint

    def draft(self) -> Checkpoint:
        """Return the values as they are now, in a checkpoint that is to be loaded at once and never committed."""
        try:
            self._read(set(self._values))
        finally:
            self._let_go()
        return replace(self._base, entries=self._entries, environment=self._base.environment | {"actors": {}})

    def _let_go(self) -> None:
        """These refer back to the builder, and would keep every value alive until the next collection."""
        self._hooks.board.begin("")
        del self._context, self._chunks, self._refs, self._values, self._shared_parts, self._devices

    def _carry_over(self) -> set[str]:
        """Take over the entries that the plan does not read again, and return the names that it does."""
        request, base = self._request, self._base
        damaged = {key for key, entry in base.entries.items() if not on_disk(entry.chunks()) <= self._old_files}
        withheld = {name for name, entry in base.entries.items() if entry.reason in (EXCLUDED, refusals.CREDENTIAL)}
        read = plan.plan_save(
            base.entries,
            {name: id(value) for name, value in self._values.items()},
            [name for name, number in request.named.items() if number > base.number],
            {*request.read_too, *request.failures, *damaged, *withheld.symmetric_difference(self._withheld)},
            0 if request.background else plan.SMALL_VALUES_S,
        )
        same_cell = base.cell == request.cell
        for key, entry in base.entries.items():
            if ":" in key:
                self._entries[key] = entry
            elif key in self._values and key not in read:
                self._entries[key] = entry if same_cell else replace(entry, unchecked=True, part_ids=[])
        self._shared_parts = SharedParts({key: self._entries[key] for key in self._values.keys() - read}, self._chunks)
        self._used = sum(entry.size() for entry in self._entries.values())
        return read

    def _read(self, names: set[str]) -> None:
        """Pickle these variables, each after those that it holds, and any other that turns out to need it."""
        values, waiting = self._values, self._context.waiting
        aliases: dict[int, list[str]] = {}
        for name, value in values.items():
            entry = self._entries.get(name)
            if name not in self._withheld and has_identity(value) and not (entry and (entry.reason or entry.failure)):
                waiting.setdefault(id(value), name)
                aliases.setdefault(id(value), []).append(name)
                if not (flat.is_atom(value) or issubclass(type(value), type | types.FunctionType | tuple)):
                    self._context.variables.setdefault(id(value), name)
        # Plain data goes first, so that it does not depend on a value that may fail to load.
        stack = sorted(names, key=lambda name: (not refusals.is_foreign(type(values[name])), name))
        done: set[str] = set()

        def read_too(more: Collection[str]) -> None:
            fresh = self._links.read_with(more, names) & values.keys()
            names.update(fresh)
            stack[:0] = sorted(fresh)

        while stack:
            name = stack[-1]
            if name in done:
                stack.pop()
                continue
            # It may be one that was to be carried over and has turned up inside another, or a new name for such a one.
            read_too([name, *aliases.pop(id(values[name]), ())])
            waiting.pop(id(values[name]), None)
            first = self._read_one(name, values[name])
            stack += sorted(first)
            if not first:
                done.add(name)
                read_too(self._sharers)
                if self._entries[name].reason or self._entries[name].failure:
                    read_too(self._links.holders(name))

    def _read_one(self, name: str, value: object) -> set[str]:
        """Give `name` its entry. If other variables must be read first, return their names instead."""
        origin = self._origin(value)  # The first call does work for all variables, which must not count for this one.
        started = _processor_time()
        self._name = name
        self._hooks.board.begin(name)
        old = self._base.entries.get(name)
        failure = self._known_failure(name, value, old, is_imported=origin is not None)
        shared_before = len(self._context.shared)
        try:
            if failure is None:
                entry, first = self._pickle(name, value, old)
                if first:
                    return first
                entry.cell = self._request.cell.count
                self._used += entry.size()
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Pickling runs the user's code, which may even call exit().
            failure = self._failure_from(error, value)
        finally:
            self._hooks.on_foreign("")
        if failure is not None:
            # It may have failed after it was pickled. No other entry may name the parts of what was not stored.
            while len(self._context.shared) > shared_before:
                self._context.shared.popitem()
            keep = not (self._request.whole_values or name in self._withheld)
            entries = failed_entries(name, value, failure, self._base if keep else None, self._old_files)
            entry = entries.pop(name)
            entry.reads = sorted(globals_used(walk.Walker().walk(value), self._request.namespace))
            self._entries |= entries
            self._fallen_back |= {name} if entry.failure else set()
        entry.type = entry.type or refusals.type_name(value)
        entry.identity, entry.unchecked = id(value), False
        entry.seconds = round(max(_processor_time() - started, failure.seconds if failure else 0), 6)
        if not (failure or entry.modules or entry.code or entry.ref_table) and entry.size() < _TINY_BYTES:
            entry.seconds = min(entry.seconds, _TINY_S)
        self._entries[name] = entry
        return set()

    def _known_failure(self, name: str, value: object, old: Entry | None, *, is_imported: bool) -> SaveFailure | None:
        if name in self._withheld:
            return SaveFailure(self._withheld[name])
        if name in self._request.failures:
            return self._request.failures[name]
        if old and old.hung == id(value) and not self._request.thorough:
            return HUNG
        reason = refusals.finished(value)
        return SaveFailure(reason, quiet=True) if reason and not is_imported else None

    def _pickle(self, name: str, value: object, old: Entry | None) -> tuple[Entry, set[str]]:
        """Pickle a value whole, or else as an import, or else without its bad entries."""
        context = self._context
        searched = not self._request.keep_credentials and name not in self._request.included
        context.secrets = self._secrets if searched else None
        origin = None if id(value) in context.shared else self._origin(value)
        digest = imports.digest(value) if origin else ""
        try:
            pickler = Pickler(context)
            entry = pickler.save(name, value)
        except Exception as error:
            if _is_not_the_values_fault(error):
                raise
            pickler = Pickler(context)
            omitter = Omitter(context.replacements, self._why_not, context.secrets)
            if not self._request.whole_values and omitter.mend(value, name):
                entry = pickler.save(name, value)
            elif origin:
                entry = Entry("", modules=[origin[0]])
            else:
                raise
        if pickler.first:
            return entry, pickler.first
        self._sharers = self._shared_parts.note(entry, pickler.part_ids)
        if pickler.refs:
            is_ref = refusals.type_name(value) == "ObjectRef"
            self._refs.store(entry, pickler.refs, old, context.secrets, is_the_value=is_ref)
        if origin and not (self._request.whole_values and entry.stream):
            first_digest = old.imported[3] if old and old.imported[:2] == [*origin] else digest
            entry.imported = [*origin, digest, first_digest]
            entry.trial = xxhash.xxh3_64_hexdigest(ascii((entry.trial, origin, digest == first_digest)).encode())
        for module in entry.modules:
            if not self._can_be_imported(module):
                entry.caveats.append(
                    f"It needs the module {module}, which is not on the import path. After a crash, load that "
                    f"module again, and then run `%ray_state restore {name}`."
                )
        return entry, set()

    def _why_not(self, value: object, passed_over: Collection[int]) -> str:
        context = replace(self._context, chunks=_NoChunks(self._request.store, self._tick), isolate=lambda work: work())
        try:
            Pickler(context, passed_over).dump(value)
        except Exception as error:
            if _is_not_the_values_fault(error):
                raise
            return refusals.finished(value) or (str(error) if isinstance(error, Refused) else describe(error))
        return ""

    def _failure_from(self, error: BaseException, value: object) -> SaveFailure:
        if self._hooks.board.advance(0):
            saved = {chunk for entry in self._entries.values() for chunk in on_disk(entry.chunks())}
            self._chunks.keep_only(self._old_files | saved)
        if isinstance(error, Hung):
            return HUNG
        if isinstance(error, OSError) and error.errno in _DISK_IS_FULL:
            return SaveFailure(f"there is no room for it in {self._request.store} ({error.strerror})", passing=True)
        reason = str(error) if isinstance(error, Refused) else describe(error)
        return SaveFailure(reason, passing=_is_not_the_values_fault(error), retry=isinstance(error, Unprepared))

    def _origin(self, value: object) -> tuple[str, str] | None:
        """Return the module and the attribute that `value` is, if it is one and can change."""
        if id(value) not in self._context.variables or value is os.environ:
            return None
        return self._module_attributes.get(id(value))

    @functools.cached_property
    def _module_attributes(self) -> dict[int, tuple[str, str]]:
        bound = [vars(value).get("__name__") for value in self._values.values() if type(value) is types.ModuleType]
        return imports.attributes_by_id(name for name in (*bound, *self._request.modules) if name in sys.modules)

    @functools.cached_property
    def _can_be_imported(self) -> Callable[[str], bool]:
        return functools.cache(imports.can_be_imported)

    def _lenders(self) -> list[Any]:
        return walk.lenders_in(value for name, value in self._values.items() if name not in self._withheld)

    def _tick(self, size: int) -> None:
        self._hooks.board.advance(size)
        self._hooks.on_tick()

    def _check_budget(self, size: int) -> None:
        request = self._request
        if request.root:
            if self._room is None:
                self._room = retention.room_for(request.store, request.root, self._budget())
            if self._used + self._hooks.board.advance(0) > self._room:
                raise NoRoom(copier.over_budget(self._budget()))
            committing.make_room(request.root, size)

    def _budget(self) -> int:
        if self._request.budget is None:
            self._request.budget = retention.budget_of(self._request.root or self._request.store)
        return self._request.budget


def _is_not_the_values_fault(error: BaseException) -> bool:
    full = isinstance(error, OSError) and error.errno in _DISK_IS_FULL
    return full or isinstance(error, Unprepared | Unreadable | NoRoom | MemoryError)


def _processor_time() -> float:
    """Return the seconds that this thread and the copies that it has waited for have used."""
    times = os.times()
    return time.thread_time() + times.children_user + times.children_system

"""Pickling one variable so that it can share objects with the variables pickled before it."""

import enum
import importlib
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import xxhash

from ray_notebook.checkpoints import cell_names, libraries
from ray_notebook.checkpoints.caveats import NO_HISTORY
from ray_notebook.checkpoints.error_text import describe
from ray_notebook.checkpoints.libraries.support import Caveat, Later, Reduced, StoredCall, with_attributes
from ray_notebook.checkpoints.serializers import arrays, comparison, definitions, flat, instances, refusals, source_text
from ray_notebook.checkpoints.serializers.credentials import holds_credential
from ray_notebook.checkpoints.serializers.flat import ATOMS
from ray_notebook.checkpoints.serializers.identity import LONG_TEXT, has_identity, is_imported_module
from ray_notebook.checkpoints.serializers.omissions import Replacement
from ray_notebook.checkpoints.serializers.refusals import Refused, Unprepared
from ray_notebook.checkpoints.storage.chunks import Blob, BlobWriter, Chunks
from ray_notebook.checkpoints.storage.manifest import Entry
from ray_notebook.engine import actors, objects

_OUT_OF_BAND_BYTES = 64 << 10
# Settings are small and near the top of a value. Searching whole data sets would only find false alarms.
_SEARCHED_CONTAINERS = 300
_SEARCHED_ITEMS = 500
_LISTS_OF_AN_ENTRY = ("needs", "parts_of", "actors", "placement_groups", "modules", "reads")


_INSTANCES_LOOKED_AT = 10  # For each type in a value.
_MAX_SAMPLES = 100
_SEPARATE_ATTRIBUTES = (
    "`{name}` is the `vars()` of an object in it, and comes back as a copy. Set `{name}` again after a restore."
)
_NO_HOOKS = "A tensor in it comes back without its hooks. Register them again after a restore."


@dataclass
class PicklingContext:
    """What all the picklers of one save have in common."""

    namespace: dict[str, Any]
    chunks: Chunks
    storages: dict[int, arrays.Storage]
    actors: dict[str, actors.KnownActor]
    cluster: str
    isolate: flat.Isolate
    secrets: set[str] | None  # None if credentials are to be saved like anything else.
    is_shared_memory: Callable[[memoryview], bool]  # It raises Unprepared if the buffer may have changed meanwhile.
    on_foreign: Callable[[], None]
    lenders: Callable[[], list[Any]]
    # It is given a value, `_store` and `_store_blob`, and returns None unless the value is on a GPU.
    reduce_on_device: Callable[[Any, Any, Any], Reduced | None]
    finalized: set[int] = field(default_factory=refusals.finalized_ids)
    # By id: the entry that holds an object, its place in that entry's exports, and the object, kept alive.
    shared: dict[int, tuple[str, int, object]] = field(default_factory=dict)
    # By id: the variables whose turn has not come. Each must hold its own value, so that it loads alone.
    waiting: dict[int, str] = field(default_factory=dict)
    # By id: the variables whose values can change, so that it matters which objects hold them.
    variables: dict[int, str] = field(default_factory=dict)
    replacements: dict[int, Replacement] = field(default_factory=dict)
    scopes: dict[int, Any] = field(default_factory=dict)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one variable into chunks, and fills in its entry.

    Objects whose ids are in `passed_over` are left out, which is only of use for finding out what can be pickled.
    """

    def __init__(self, context: PicklingContext, passed_over: Collection[int] = ()) -> None:
        self._file = BlobWriter(context.chunks)
        super().__init__(self._file, protocol=5)
        self._context = context
        self._shared = context.shared
        self._waiting = context.waiting
        self._replacements = context.replacements
        self._passed_over = passed_over
        self._visited: list[Any] = []
        self._flats: dict[int, tuple[Any, ...] | None] = {}
        self._held: list[object] = []
        self._classes: list[weakref.ref[type]] = []  # Weak, because reference counts show what is shared.
        self._searches_left = 0 if context.secrets is None else _SEARCHED_CONTAINERS
        self._samples: dict[object, tuple[object, bytes]] = {}
        self._instances_seen: dict[int, int] = {}
        self._later: list[StoredCall] = []
        self._last_kind: type = object  # The type that was being pickled, should that fail.
        self._caveats: dict[str, None] = {}
        self._sets: dict[str, set[str]] = {key: set() for key in _LISTS_OF_AN_ENTRY}
        self.entry = Entry("")
        self.refs: dict[str, None] = {}  # The marked ids of its ObjectRefs, whose values the caller stores.
        self.part_ids: list[int] = []  # Of the parts that something else holds too.
        self.first: set[str] = set()  # Variables to save before this one is tried again.

    def save(self, name: str, value: object) -> Entry:
        """Store `value`. The result is void if `first` has names afterwards."""
        entry = self.entry
        entry.is_class = issubclass(type(value), type)
        self.dump(value)
        if type(value) is types.ModuleType and (caveat := libraries.support_for(value.__name__).module_caveat(value)):
            self._caveats[caveat] = None
        entry.stream = self._file.take()
        if self.first:
            return entry
        self._searches_left = 0
        exports = [value] if id(value) in self._shared else [value, *self._also_held_elsewhere(value)]
        self.part_ids = [id(part) for part in exports[1:]]
        last_steps = list(self._class_contents()) if entry.foreign else []
        if len(exports) > 1 or last_steps:
            self.dump(exports[1:] + last_steps)
            entry.exports = self._file.take()
        if self._samples:
            self.dump(list(self._samples.values()))
            entry.samples = self._file.take()
            entry.trial = xxhash.xxh3_64_hexdigest(ascii(sorted(map(ascii, self._samples))).encode())
        for place, part in enumerate(exports):
            if place or has_identity(value):
                self._shared.setdefault(id(part), (name, place, part))
        for key, names in self._sets.items():
            setattr(entry, key, sorted(names))
        entry.caveats, entry.quiet = list(self._caveats), list(self._caveats) == [NO_HISTORY]
        return entry

    def dump(self, value: object) -> None:
        """Pickle `value`, and then the calls that its reducers have left for later. Raises Refused if it cannot be."""
        try:
            super().dump(value)
            while self._later:
                calls, self._later = self._later, []
                super().dump(calls)
        except (Refused, OSError, MemoryError):
            raise
        except Exception as error:
            is_part = self._last_kind not in (object, type(value))
            what = f"the {self._last_kind.__name__} in it" if is_part else "it"
            raise Refused(f"{what} cannot be pickled ({describe(error)})") from error

    def persistent_id(self, value: Any) -> object:
        """Return what to store in place of `value`, or None to have it pickled here."""
        kind = type(value)
        if kind in ATOMS and (kind not in (str, bytes) or len(value) < LONG_TEXT):
            return None
        key = id(value)
        if key in self._shared:
            name, place, _ = self._shared[key]
            self._sets["needs"].add(name)
            if place:
                self._sets["parts_of"].add(name)
            return "shared", name, place
        if key in self._waiting:
            self.first.add(self._waiting[key])
            return "waiting"
        if key in self._passed_over:
            return "waiting"
        if key in self._replacements:
            self._visited.append(value)
            self._caveats[self._replacements[key].caveat] = None
            return "replaced", self._replacements[key].copy
        if kind in (dict, list, tuple, set):
            if value is self._context.namespace:
                self._sets["reads"].add(cell_names.EVERYTHING)
                return "namespace"
            if self._searches_left and len(value) <= _SEARCHED_ITEMS:
                self._searches_left -= 1
                if holds_credential(value, self._context.secrets or ()):
                    raise Refused(refusals.CREDENTIAL)
            self._visited.append(value)
            return self._flat(value, value) if len(value) >= flat.MIN_ITEMS and kind is not tuple else None
        if kind in ATOMS:
            return None
        if value is definitions.OWN_GLOBALS:
            return "namespace"
        if kind is _PutBack:
            return "put back", value.holder, value.contents
        if kind is Later:
            self._later.append(value.call)
            return "later"
        if kind is Caveat:
            self._caveats[value.text] = None
            return "replaced", None
        if kind is _Stored:
            return "payload", value.index
        if kind is arrays.SharesMemory:
            self.entry.lent |= value.is_lent
            return "lent"
        if kind is pickle.PickleBuffer:
            return self._buffer(value)
        if kind.__name__ in ("ObjectRef", "ActorHandle") and (special := self._ref_or_actor(value)):
            return special
        self._visited.append(value)
        if kind.__name__ == "ndarray" and kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            large = value.dtype.kind == "O" and value.size >= flat.MIN_ITEMS
            if large and value.base is None and value.flags.c_contiguous and value.flags.writeable:
                return self._flat(value, value.reshape(-1))
        return None

    def reducer_override(self, value: Any) -> Any:
        """Return how to make `value` again, or NotImplemented to leave that to cloudpickle."""
        kind: type = type(value)
        if issubclass(kind, type) or kind is types.FunctionType:
            return self._reduce_definition(value)
        if kind is types.ModuleType:
            self._sets["modules"].add(value.__name__)
            if vars(value) is self._context.namespace:
                self._sets["reads"].add(cell_names.EVERYTHING)
            return NotImplemented
        if is_imported_module(value):  # Its own pickling, such as that of `transformers`, may make a second one.
            self._sets["modules"].add(value.__name__)
            return importlib.import_module, (value.__name__,)
        self._last_kind = kind
        if kind is weakref.ProxyType or kind is weakref.CallableProxyType:
            return instances.reduce_proxy(value)
        if reason := refusals.refusal(kind):
            is_closed = refusals.finished(value) == refusals.CLOSED_FILE
            raise Refused("it holds a closed file, which cannot be saved" if is_closed else reason)
        if group := actors.id_of_group(value):
            self._sets["placement_groups"].add(group)
        if kind is memoryview and not value.readonly:
            raise Refused("a writable memoryview would come back as bytes")
        if id(value) in self._context.finalized:
            raise Refused(refusals.FINALIZER)
        if not self.entry.foreign and refusals.is_foreign(kind):
            self.entry.foreign = True
            self._context.on_foreign()
        if kind is types.CodeType:
            self.entry.code = True
            return source_text.reduce_code(value, self._context.secrets or ())
        if on_device := self._context.reduce_on_device(value, self._store, self._store_blob):
            self.entry.prepared = True
            return on_device
        if comparison.needs_comparing(kind):
            self._take_sample(value)
        reduced = self._reduce_data(value) or definitions.reduce_wrapper(value) or instances.reduce_instance(value)
        if kind.__dictoffset__ and (sharing := self._keep_attributes_shared(value, reduced)):
            return sharing
        return reduced or NotImplemented

    def _keep_attributes_shared(self, value: object, reduced: Reduced | None) -> Reduced | None:
        sharing = instances.with_shared_attributes(value, reduced)
        if sharing is None and (name := self._context.variables.get(_id_of_attributes(value))):
            self._caveats[_SEPARATE_ATTRIBUTES.format(name=name)] = None
        return sharing

    def _take_sample(self, value: object) -> None:
        """Outline the first object of each kind, before its own pickling has had a chance to change it."""
        seen = self._instances_seen[id(type(value))] = self._instances_seen.get(id(type(value)), 0) + 1
        if seen <= _INSTANCES_LOOKED_AT and len(self._samples) < _MAX_SAMPLES:
            kind = comparison.kind_of(value, self._context.variables)
            if kind not in self._samples:
                self._samples[kind] = value, marshal.dumps(comparison.outline(value, self._context.variables), 2)

    def _reduce_definition(self, definition: Any) -> Any:
        if definitions.is_importable(definition):
            self._sets["modules"].add(definition.__module__)
            return NotImplemented
        if type(definition) is types.FunctionType:
            if definition.__globals__ is self._context.namespace:
                self._sets["reads"] |= cell_names.names_used(definition.__code__)
            else:
                self._sets["modules"].update(definitions.submodules_used(definition))
            return definitions.reduce_function(definition, self._context.namespace, self._context.scopes)
        self._classes.append(weakref.ref(definition))
        if mark := objects.class_mark(definition):
            self.entry.class_marks[definitions.identify_class(definition)] = mark
        return definitions.with_overrides(definition, super().reducer_override(definition))

    def _reduce_data(self, value: Any) -> Reduced | None:
        kind, storages = type(value), self._context.storages
        numpy, pandas, torch = map(sys.modules.get, ("numpy", "pandas", "torch"))
        if numpy and kind in (numpy.ndarray, numpy.memmap):
            return arrays.reduce_array(value, self._store, storages)
        if kind is arrays.Storage:
            return value.reduce(self._store, self._context.lenders)  # type: ignore[no-any-return]
        if pandas and issubclass(kind, pandas.DataFrame | pandas.Series):
            public = {name: part for name, part in vars(value).items() if not name.startswith("_")}
            return with_attributes(arrays.reduce_frame(value) or value.__reduce_ex__(5), public)
        if kind.__name__ in ("DataFrame", "Series") and kind.__module__.startswith("polars."):
            return arrays.reduce_polars(value, self._store)
        if torch and issubclass(kind, torch.Tensor):
            if not value.is_leaf:
                self._caveats[NO_HISTORY] = None
            elif value._backward_hooks:
                self._caveats[_NO_HOOKS] = None
            return arrays.reduce_tensor(value, storages)
        return None

    def _store(self, view: memoryview) -> object:
        is_small = len(view) < _OUT_OF_BAND_BYTES and not self.first
        data = bytes(view) if is_small else self._store_blob(lambda chunks: chunks.put_buffer(view))
        self.entry.prepared |= self._context.is_shared_memory(view)
        return data

    def _store_blob(self, write: Callable[[Chunks], Blob]) -> object:
        if self.first:
            return b""
        self.entry.buffers.append(write(self._context.chunks))
        return _Stored(len(self.entry.buffers) - 1)

    def _buffer(self, buffer: pickle.PickleBuffer) -> object:
        view = buffer.raw()
        stored = self._store(view)
        if isinstance(stored, _Stored):
            return "buffer", stored.index, view.readonly
        return "bytes", stored, view.readonly

    def _flat(self, container: Any, items: Any) -> object:
        if id(container) not in self._flats:
            blob = [] if self.first else flat.put(items, self._context.chunks, self._context.isolate)
            self._flats[id(container)] = None
            if blob is not None:
                self.entry.buffers.append(blob)
                self._held.append(container)  # As the pickler's memo holds every other object.
                shape = getattr(container, "shape", ())
                self._flats[id(container)] = "flat", len(self.entry.buffers) - 1, type(container).__name__, *shape
        return self._flats[id(container)]

    def _ref_or_actor(self, value: Any) -> object:
        """Return only the id. Ray's own pickling keeps the thing alive for ever, and hangs in a copy of the kernel."""
        if objects.is_ref(value):
            ref = f"{value.hex()}@{self._context.cluster}"
            self.refs[ref] = None
            return "ref", ref
        if not actors.is_handle(value):
            return None
        actor = self._context.actors.get(actors.id_of(value))
        if actor is None:
            raise Unprepared("it holds an actor that Ray could not be asked about")
        if not actor.handle:
            raise Refused(actor.why_unsaved)
        self._sets["actors"].add(actor.id)
        return "actor", actor.id, actor.handle

    def _class_contents(self) -> Iterator["_PutBack"]:
        """Yield the data of the classes in this entry, which an instance's `__setstate__` may change as it loads."""
        for kind in (reference() for reference in self._classes):
            if kind is None or kind.__module__ != "__main__" or issubclass(kind, enum.Enum):
                continue
            data = {name: part for name, part in vars(kind).items() if not name.startswith("__")}
            yield _PutBack(kind, {name: part for name, part in data.items() if flat.is_atom(part)})
            for part in data.values():
                is_own = id(part) not in self._shared and id(part) not in self._replacements
                if is_own and type(part) in (list, dict, set) and len(part) < flat.MIN_ITEMS:
                    yield _PutBack(part, part.copy())

    def _also_held_elsewhere(self, root: object) -> list[object]:
        """Return the parts that a second variable could reach. One with a single owner is reached through it."""
        visited, self._visited = self._visited, []
        probe: list[Any] = [[]]
        one_owner = _reference_counts(probe)[0] + 2  # Its owner, and the pickler's memo.
        counts = zip(visited, _reference_counts(visited), strict=True)
        parts = {id(part): part for part, count in counts if count > one_owner and part is not root}
        return [part for part in parts.values() if has_identity(part)]


@refusals.or_else(0)
def _id_of_attributes(value: object) -> int:
    attributes = object.__getattribute__(value, "__dict__")
    return 0 if attributes is value else id(attributes)


@dataclass(frozen=True)
class _PutBack:
    """The attributes of a class, or the contents of a container, which it is given again once its entry has loaded."""

    holder: object
    contents: object


@dataclass(frozen=True)
class _Stored:
    """The position of a buffer among the entry's buffers."""

    index: int


def _reference_counts(parts: list[Any]) -> list[int]:
    return list(map(sys.getrefcount, parts))

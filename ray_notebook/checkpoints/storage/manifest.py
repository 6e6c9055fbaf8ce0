"""The checkpoint files, which say what chunks make up each variable after a cell.

Renaming such a file into place is the only step that commits anything. Format 1 also had deltas, which list only
what differs from the checkpoint numbered just before. They are still read.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from ray_notebook.checkpoints.caveats import missing_refs
from ray_notebook.checkpoints.reports import Cell, Variable
from ray_notebook.checkpoints.storage.chunks import Blob, Chunks, Damaged, blob_size, on_disk
from ray_notebook.host.files import read_bytes, write_atomic
from ray_notebook.host.graphs import reachable
from ray_notebook.host.records import check_format

FORMAT = 2
# Format 1 gave the value of each ObjectRef an entry, with this before the ref's id as its key.
REF_PREFIX = "ref:"
EXCLUDED = "it is excluded"
UNFINISHED = "its task had not finished"
# The task may well have finished since. What follows this says why it is not submitted again.
NOT_READY = "it had no value yet at the last save, and "

_FILE_NAME = re.compile(r"(\d{10})-(whole|delta)-(changed|same)")


@dataclass
class Entry:
    """What a checkpoint holds of one variable, or of an older copy that another entry still needs."""

    type: str
    reason: str = ""  # Why it is not saved.
    caveats: list[str] = field(default_factory=list)  # What is known, without a trial, to differ after a restore.
    quiet: bool = False  # The reason or the caveats deserve no warning.

    # These three pickles are read in turn by one unpickler.
    stream: Blob = field(default_factory=list)  # The value.
    exports: Blob = field(default_factory=list)  # The inner parts that other entries may name.
    samples: Blob = field(default_factory=list)  # The parts to compare after loading, with their outlines.
    buffers: list[Blob] = field(default_factory=list)
    ref_table: Blob = field(default_factory=list)  # Where the value of each ObjectRef is; see `ref_values`.
    ref_chunks: Blob = field(default_factory=list)
    refs: list[str] = field(default_factory=list)  # In format 1: the ids of its ObjectRefs.
    actors: list[str] = field(default_factory=list)
    placement_groups: list[str] = field(default_factory=list)
    submitted_at: float = 0.0  # When the oldest of the calls in its table of refs was made.
    class_marks: dict[str, str] = field(default_factory=dict)  # From cloudpickle's id of a class to Ray's.
    imported: list[str] = field(default_factory=list)  # Module, attribute, digest now, digest when first read.

    # What loading it takes.
    needs: list[str] = field(default_factory=list)  # The entries that it names.
    parts_of: list[str] = field(default_factory=list)  # Those among `needs` of which it names an inner part.
    modules: list[str] = field(default_factory=list)
    is_class: bool = False
    code: bool = False  # It holds bytecode, which only the same Python version can run.
    foreign: bool = False  # Loading it runs code from outside the libraries that we test.
    lent: bool = False  # A frame in it shared memory with another, until either should be written to.
    trial: str = ""  # The key of the trial load that speaks for this kind of value.

    # What the plan of the next save goes by.
    reads: list[str] = field(default_factory=list)  # The globals that its functions use.
    identity: int = 0  # The `id` of the value when it was last read.
    seconds: float = 0.0  # The processor time that reading it took.
    cell: int | None = None  # The cell after which the stored value was read.
    unchecked: bool = False  # It was last read before the checkpoint's cell.
    part_ids: Blob = field(default_factory=list)  # The `id` of each of its exports; see `shared_parts`.
    prepared: bool = False  # It can be read only after the kernel has prepared it.
    pending: bool = False  # It holds refs whose values are still to come.
    failure: str = ""  # Why the present value could not be saved, so that this is an older one.
    retry: bool = False  # Reading it failed for a cause that may pass.
    hung: int = 0  # The `id` of a value that hung the writer.

    @property
    def needs_ray(self) -> bool:
        """Whether it holds refs, actor handles or placement groups."""
        return bool(self.ref_table or self.refs or self.actors or self.placement_groups)

    def chunks(self) -> Iterator[str]:
        """Yield every chunk that it uses."""
        for blob in (self.stream, self.exports, self.samples, self.ref_table, self.ref_chunks, *self.buffers):
            yield from blob
        yield from self.part_ids

    def size(self) -> int:
        """Return its stored bytes."""
        return blob_size(self.chunks()) - blob_size(self.part_ids)

    def content(self) -> object:
        """Return something that is equal for two entries unless the value changed in a way that an undo takes back."""
        return self.stream, self.buffers, bool(self.reason and not self.ref_table), self.imported[:3]


@dataclass
class Checkpoint:
    """The entries of all variables at one moment."""

    number: int
    cell: Cell
    saved_at: float
    entries: dict[str, Entry]
    environment: dict[str, Any] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)  # In a delta.

    def names(self) -> list[str]:
        """Return the names of the variables. The keys of other entries hold a colon."""
        return [name for name in self.entries if ":" not in name]

    def excluded(self) -> set[str]:
        """Return the names that the user had excluded, also those that no variable had at that moment."""
        erased = {name for name in self.names() if self.entries[name].reason == EXCLUDED}
        return erased.union(self.environment.get("excluded", ()))

    def with_needs(self, keys: Iterable[str]) -> set[str]:
        """Return these entries and all that they need, however indirectly."""
        return reachable(keys, lambda key: self.entries[key].needs, among=self.entries)

    def drop_unused(self) -> None:
        """Remove the entries that are not variables, and that no variable needs."""
        if any(":" in key for key in self.entries):
            used = self.with_needs(self.names())
            used |= {REF_PREFIX + ref for key in used for ref in self.entries[key].refs}
            self.entries = {key: entry for key, entry in self.entries.items() if key in used}

    def files(self) -> set[str]:
        """Return the names of the chunk files that it uses."""
        chunks = (chunk for entry in self.entries.values() for chunk in entry.chunks())
        return on_disk(chunks) | on_disk(self.environment.get("random", []))

    def variable(self, name: str) -> Variable:
        """Describe a variable by its own entry. `listing.variables` adds what trials and other entries say."""
        entry = self.entries[name]
        values = [self.entries.get(REF_PREFIX + ref) for ref in entry.refs]
        size = entry.size() + sum(value.size() for value in values if value)
        faults = [fault for value in values if (fault := value.reason if value else UNFINISHED)]
        reason = entry.reason or (faults[0] if faults and entry.type == "ObjectRef" else "")
        if reason:
            return Variable(name, entry.type, size, False, reason, quiet=entry.quiet)
        caveats = [*entry.caveats, *([missing_refs(faults, len(values))] if faults else [])]
        if entry.failure:
            when = "an earlier cell" if entry.cell is None else f"cell [{entry.cell}]"
            caveats.insert(
                0,
                f"The saved copy is as {when} left it, because the present value could not be saved: {entry.failure}. "
                "After a restore, run again the later cells that changed it.",
            )
        saved = Variable(name, entry.type, size, True)
        return with_caveats(saved, caveats, quiet=entry.quiet and not entry.failure)

    def sharing_with(self, names: Iterable[str]) -> set[str]:
        """Return these names, and all that share an object with them, however indirectly."""
        neighbours: dict[str, set[str]] = {}
        for name, entry in self.entries.items():
            for other in entry.needs:
                neighbours.setdefault(name, set()).add(other)
                neighbours.setdefault(other, set()).add(name)
        return reachable(names, lambda name: neighbours.get(name, ()))


def with_caveats(variable: Variable, caveats: Iterable[str], *, quiet: bool = False) -> Variable:
    """Return a saved variable with these sentences added to its caveat."""
    added = " ".join(dict.fromkeys(caveats))
    if not added or not variable.saved:
        return variable
    caveat = f"{variable.caveat} {added}" if variable.caveat else added
    return replace(variable, reason=caveat, caveat=caveat, quiet=quiet)


def older_key(number: int, name: str) -> str:
    """Return the key under which the entry that `name` had in checkpoint `number` lives on."""
    return name if ":" in name else f"older:{number}:{name}"


@dataclass(frozen=True, order=True)
class CheckpointFile:
    """What the name of a checkpoint's file says about it."""

    number: int
    whole: bool
    changed: bool  # Its variables differ from those of the checkpoint before.

    def path(self, store: Path) -> Path:
        """Return where the file is."""
        kind, change = "whole" if self.whole else "delta", "changed" if self.changed else "same"
        return store / "checkpoints" / f"{self.number:010d}-{kind}-{change}"


def variable_of(key: str) -> str:
    """Return the name of the variable whose value the entry `key` holds."""
    return key.rpartition(":")[2]


def write(store: Path, checkpoint: Checkpoint, *, whole: bool = True, changed: bool) -> None:
    """Commit a checkpoint whose chunks are all on disk."""
    write_atomic(CheckpointFile(checkpoint.number, whole, changed).path(store), encode(checkpoint))


def encode(checkpoint: Checkpoint) -> bytes:
    """Return the content of a checkpoint's file."""
    entries = {
        name: {key: value for key, value in vars(entry).items() if value or key == "type"}
        for name, entry in checkpoint.entries.items()
    }
    body = json.dumps({**vars(checkpoint), "cell": vars(checkpoint.cell), "entries": entries}).encode()
    return f"ray-notebook checkpoint {FORMAT} {xxhash.xxh3_128_hexdigest(body)}\n".encode() + body


def listing(store: Path) -> list[CheckpointFile]:
    """List the checkpoints, oldest first, without deltas on a checkpoint that was never committed."""
    try:
        matches = map(_FILE_NAME.fullmatch, os.listdir(store / "checkpoints"))
    except OSError:
        return []
    usable: list[CheckpointFile] = []
    for item in sorted(CheckpointFile(int(m[1]), m[2] == "whole", m[3] == "changed") for m in matches if m):
        if item.whole or (usable and usable[-1].number == item.number - 1):
            usable.append(item)
    return usable


def newest(store: Path, before: int | None = None) -> Checkpoint | None:
    """Return the newest checkpoint that is intact, of those numbered below `before`."""
    for _ in range(3):
        listed = [item for item in listing(store) if before is None or item.number < before]
        remaining = listed
        while remaining:
            chain = _chain(remaining)
            remaining = remaining[: -len(chain)]
            checkpoint = None
            with contextlib.suppress(Damaged):
                for item in chain:
                    checkpoint = _apply(checkpoint, read(store, item))
            if checkpoint:
                return checkpoint
        # A writer may have replaced the files between the listing and the reading.
        if all(item.path(store).exists() for item in listed):
            break
    return None


def before_last_change(store: Path) -> Checkpoint | None:
    """Return the checkpoint that an undo goes back to."""
    changes = [item.number for item in listing(store) if item.changed]
    return newest(store, before=changes[-1]) if changes else None


def tidy(store: Path, current: Checkpoint, *, history: bool = True) -> None:
    """Delete all before `current` but what an undo, or damage to `current`, would need."""
    listed = [item for item in listing(store) if item.number <= current.number]
    keep = set(listed[-1:])
    if history:
        last_change = max((index for index, item in enumerate(listed) if item.changed), default=0)
        for end in (len(listed) - 1, last_change, last_change + 1):
            keep.update(_chain(listed[:end]))
    names = {item.path(store).name for item in keep}
    for name in os.listdir(store / "checkpoints"):
        number = name.lstrip(".")[:10]
        if name not in names and number.isdigit() and int(number) <= current.number:
            (store / "checkpoints" / name).unlink(missing_ok=True)
    wanted = current.files()
    for item in keep:
        if item.whole and item.number != current.number:
            with contextlib.suppress(Damaged):
                wanted |= read(store, item).files()
    Chunks(store).keep_only(wanted)


def _chain(listed: list[CheckpointFile]) -> list[CheckpointFile]:
    """Return the last item, preceded by those that it builds on."""
    return listed[max((index for index, item in enumerate(listed) if item.whole), default=0) :]


def _apply(base: Checkpoint | None, delta: Checkpoint) -> Checkpoint:
    if base is None:
        return delta
    base.entries.update(delta.entries)
    for name in delta.removed:
        base.entries.pop(name, None)
    return Checkpoint(delta.number, delta.cell, delta.saved_at, base.entries, base.environment)


def read(store: Path, item: CheckpointFile) -> Checkpoint:
    """Read one file. Raises Damaged if it is missing or altered."""
    try:
        header, _, body = read_bytes(item.path(store)).partition(b"\n")
    except OSError as error:
        raise Damaged(str(error)) from error
    match = re.fullmatch(rb"ray-notebook checkpoint (\d{1,6}) (\w+)", header)
    if not match or match[2].decode() != xxhash.xxh3_128_hexdigest(body):
        raise Damaged("its checksum does not match")
    check_format(int(match[1]), FORMAT, item.path(store))
    data = json.loads(body)
    for entry in data["entries"].values():
        entry.pop("sealed", None)  # Format 1 had this.
    entries = {name: Entry(**entry) for name, entry in data["entries"].items()}
    return Checkpoint(**{**data, "cell": Cell(**data["cell"]), "entries": entries})

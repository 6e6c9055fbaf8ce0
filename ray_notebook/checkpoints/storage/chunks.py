"""Chunks: the files that hold saved data. Each is named by the checksum of its content, and never changes."""

import base64
import contextlib
import io
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import xxhash

from ray_notebook.host.files import open_file, write_atomic
from ray_notebook.host.paths import is_private

# A run of bytes, as the chunks that hold it. A chunk is "CHECKSUM-SIZE", or ":" and a few bytes in base64.
Blob = list[str]

READERS = min(4, os.cpu_count() or 1)
"""The number of threads that fill one large buffer."""

_INLINE_BYTES = 512
_MIN_CHUNK_BYTES = 128 << 10
_MAX_CHUNK_BYTES = 4 << 20
_STREAM_CHUNK_BYTES = 1 << 20
_BATCH_BYTES = 16 << 20


class Damaged(Exception):
    """Stored data is missing, or is not what was written."""


def blob_size(blob: Iterable[str]) -> int:
    """Return the bytes that these chunks hold."""
    return sum(map(_chunk_size, blob))


def on_disk(blob: Iterable[str]) -> set[str]:
    """Return those of the chunks that are files."""
    return {chunk for chunk in blob if not chunk.startswith(":")}


def _chunk_size(chunk: str) -> int:
    if chunk.startswith(":"):
        return len(chunk.rstrip("=")[1:]) * 3 // 4
    return int(chunk.rpartition("-")[2])


def _name(data: bytes | memoryview) -> str:
    return f"{xxhash.xxh3_128_hexdigest(data)}-{len(data)}"


class Chunks:
    """The chunk files of one run.

    `tick` is given the size of each chunk that is put or read, and `before_write` that of each new file. With `verify`,
    a file that is there already is read before it is relied on.
    """

    def __init__(self, store: Path, tick: Callable[[int], None] = lambda size: None, *, verify: bool = False) -> None:
        self._verify = verify
        self.folder = store / "chunks"
        self.tick = tick
        self.cores: contextlib.AbstractContextManager[object] = contextlib.nullcontext()  # A reader holds this.
        self.before_write: Callable[[int], None] = lambda size: None

    def put(self, data: bytes | memoryview) -> str:
        """Store `data` unless it is stored already, and return its chunk."""
        if len(data) <= _INLINE_BYTES:
            return ":" + base64.b64encode(data).decode()
        self.tick(len(data))
        name = _name(data)
        with contextlib.suppress(FileNotFoundError, Damaged):
            if os.stat(f"{self.folder}/{name}").st_size == len(data):
                if self._verify:
                    self._read(name, memoryview(bytearray(len(data))))
                return name
        self.before_write(len(data))
        # Another thread may be writing to the original, and the name must match what reaches the file.
        data = bytes(data)
        name = _name(data)
        write_atomic(self.folder / name, data)
        return name

    def put_buffer(self, view: memoryview) -> Blob:
        """Store a large buffer in several chunks."""
        # About a hundredth of the buffer, so that a change in one place rewrites little.
        step = min(max(1 << (len(view) // 256).bit_length(), _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)
        return [self.put(view[start : start + step]) for start in range(0, len(view), step)]

    def get(self, chunk: str) -> bytes | bytearray:
        """Return the checked content of one chunk."""
        if chunk.startswith(":"):
            return base64.b64decode(chunk[1:])
        data = bytearray(_chunk_size(chunk))
        self.tick(self._read(chunk, memoryview(data)))
        return data

    def read_into(self, blob: Blob, target: memoryview) -> None:
        """Fill `target`. The files are copied and not mapped, as a mapped file that is cut short kills its reader."""
        ends = list(accumulate(map(_chunk_size, blob)))
        parts = [target[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        if len(target) < _BATCH_BYTES:
            self.tick(sum(map(self._read, blob, parts)))
            return
        # Threads that filled adjacent chunks would both clear the same huge page.
        step = max(1, len(blob) * _BATCH_BYTES // len(target))

        def read_batch(first: int) -> int:
            with self.cores:
                return sum(map(self._read, blob[first : first + step], parts[first : first + step]))

        with ThreadPoolExecutor(READERS) as pool:
            for size in pool.map(read_batch, range(0, len(blob), step)):
                self.tick(size)

    def get_blob(self, blob: Blob) -> bytearray:
        """Return the checked content of several chunks, joined."""
        data = bytearray(blob_size(blob))
        self.read_into(blob, memoryview(data))
        return data

    def _read(self, chunk: str, target: memoryview) -> int:
        if chunk.startswith(":"):
            target[:] = base64.b64decode(chunk[1:])
            return len(target)
        try:
            with open_file(f"{self.folder}/{chunk}") as file:
                filled = 0
                while filled < len(target) and (size := file.readinto(target[filled:])):
                    filled += size
        except OSError as error:
            raise Damaged(f"one of its files cannot be read ({error.strerror})") from error
        if filled < len(target) or _name(target) != chunk:
            raise Damaged("one of its files was cut short or altered")
        return len(target)

    def adopt(self, source: "Chunks", chunks: Iterable[str]) -> None:
        """Share another store's files where the file system allows. Otherwise the next save writes them."""
        for chunk in chunks:
            with contextlib.suppress(OSError):
                if is_private(source.folder / chunk):  # Whoever can write it there could write it here too.
                    os.link(source.folder / chunk, self.folder / chunk)

    def keep_only(self, wanted: set[str]) -> None:
        """Delete every other file."""
        for name in set(os.listdir(self.folder)) - wanted:
            (self.folder / name).unlink(missing_ok=True)


class BlobWriter:
    """A file for a pickler to write to, which never holds more than one chunk in memory."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._held = bytearray()
        self._blob: Blob = []

    def write(self, data: bytes) -> None:
        """Add `data` to the blob."""
        view = memoryview(data).cast("B")
        if len(view) >= _STREAM_CHUNK_BYTES:
            self._cut()
            self._blob += self._chunks.put_buffer(view)
            return
        self._held += view
        if len(self._held) >= _STREAM_CHUNK_BYTES:
            self._cut()

    def take(self) -> Blob:
        """Return the blob of everything written since the last call."""
        self._cut()
        blob, self._blob = self._blob, []
        return blob

    def _cut(self) -> None:
        if self._held:
            self._blob.append(self._chunks.put(bytes(self._held)))
            self._held = bytearray()


class BlobReader(io.RawIOBase):
    """A file that reads a blob. No byte is handed out before its chunk has been checked."""

    def __init__(self, chunks: Chunks, blob: Blob) -> None:
        self._parts = map(chunks.get, blob)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        """Say that it can be read."""
        return True

    def readinto(self, target: memoryview) -> int:  # type: ignore[override]
        """Fill `target` from the present chunk, and return the number of bytes."""
        self._rest = self._rest or memoryview(next(self._parts, b""))
        size = min(len(target), len(self._rest))
        target[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size

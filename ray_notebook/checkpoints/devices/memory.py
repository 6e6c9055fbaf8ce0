"""What a save needs of a GPU, whichever library owns the memory, and the check that tells which parts have changed.

The check reads memory as rows of 32-bit words. The device multiplies each word by a random 64-bit key of its column,
and adds up each row modulo 2**64. Only those sums reach the host. This is a universal hash: for any change to a row,
the chance that its sum stays the same is at most 2**-33. It reads the bytes, so how they were changed does not matter.
"""

import abc
import array
import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

BLOCK_BYTES = 4 << 20
"""Memory is checked, copied and stored in blocks of this size. Each becomes one chunk."""

WORD_TYPES = {1: "uint8", 4: "int32", 8: "int64"}
"""By its size in bytes, the type of a word, which every library calls by this name."""

_ROW_WORDS = 1 << 14
_ROWS_AT_ONCE = 1 << 8  # Their products take 32 MiB on the device.
_JOINED_AT_ONCE = 256
_KEYS = os.urandom(8 * _ROW_WORDS)


@dataclass(frozen=True)
class Memory:
    """A run of bytes on a device. `key` finds it again in a copy of the process, and `handle` is the library's own."""

    device: "Device"
    key: Hashable
    size: int
    handle: Any = field(compare=False, repr=False)

    def block_sizes(self) -> list[int]:
        """Return the size of each of its blocks."""
        return [min(BLOCK_BYTES, self.size - start) for start in range(0, self.size, BLOCK_BYTES)]

    def read_into(self, start: int, target: memoryview) -> None:
        """Fill `target` with its bytes from `start` on."""
        if len(target):
            with self.device.in_use():
                self.device.read_into(self, start, target)

    def read(self) -> bytes:
        """Return all its bytes."""
        data = bytearray(self.size)
        self.read_into(0, memoryview(data))
        return bytes(data)


@dataclass(frozen=True)
class Device(abc.ABC):
    """One device as one library sees it. Its methods must not be called in a copy of the process."""

    name: str

    def in_use(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which the library's calls go to this device."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def check(self) -> None:
        """Raise if the device has had an error from which it does not recover. This does not wait for its work."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Wait for the work that has been queued, so that what is read next is its result."""

    @abc.abstractmethod
    def read_into(self, memory: Memory, start: int, target: memoryview) -> None:
        """Fill `target`, which is not empty, with the bytes of `memory` from `start` on."""

    @abc.abstractmethod
    def fingerprints(self, memories: Sequence[Memory]) -> list[list[str]]:
        """Return a text for each block of each memory. Blocks with equal texts hold equal bytes."""

    def read_all(self, memories: Sequence[Memory]) -> list[bytes]:
        """Return the contents of small memories."""
        return [memory.read() for memory in memories]


class ArrayDevice(Device):
    """A device whose memory changes in place, and whose library has the arithmetic for the check."""

    @abc.abstractmethod
    def upload(self, data: bytes) -> Memory:
        """Return new memory that holds `data`."""

    @abc.abstractmethod
    def view(self, memory: Memory, word_bytes: int, start: int, shape: tuple[int, ...]) -> Any:
        """Return an array on `memory` from the word `start` on. Words are uint8, int32 or int64, by their size."""

    @abc.abstractmethod
    def download(self, arrays: list[Any]) -> bytes:
        """Return the bytes of these flat arrays of one type, in one transfer."""

    def word_bytes(self, memory: Memory) -> int:
        """Return 4 if `memory` can be read as 32-bit words, and otherwise 1."""
        return 1 if memory.size % 4 else 4

    def row_sums(self, words: Any, keys: Any) -> Any:
        """Return the sum of each row of `words`, weighted by `keys`."""
        return (words * keys).sum(1)

    def read_all(self, memories: Sequence[Memory]) -> list[bytes]:
        """Return the contents of small memories, with few transfers."""
        with self.in_use():
            views = (self.view(memory, 1, 0, (memory.size,)) for memory in memories if memory.size)
            return _split(self._download_all(views), [memory.size for memory in memories])

    def fingerprints(self, memories: Sequence[Memory]) -> list[list[str]]:
        """Return a digest of the row sums of each block."""
        if not _adds_correctly(self):
            raise ArithmeticError(f"{self.name} does not compute with 64-bit integers as the host does")
        blocks = [[(size, self.word_bytes(memory)) for size in memory.block_sizes()] for memory in memories]
        lengths = [8 * -(-size // (word * _ROW_WORDS)) for each in blocks for size, word in each]
        sums = iter(_split(self.sums_of(memories), lengths))
        return [[f"{xxhash.xxh3_128_hexdigest(next(sums))}-{size}-{word}" for size, word in each] for each in blocks]

    def sums_of(self, memories: Sequence[Memory]) -> bytes:
        """Return the sums of all rows of these memories, as 64-bit integers."""
        with self.in_use():
            keys = self.view(self.upload(_KEYS), 8, 0, (_ROW_WORDS,))
            return self._download_all(sums for memory in memories for sums in self._sums(memory, keys))

    def _sums(self, memory: Memory, keys: Any) -> Iterator[Any]:
        word = self.word_bytes(memory)
        rows, rest = divmod(memory.size // word, _ROW_WORDS)
        for row in range(0, rows, _ROWS_AT_ONCE):
            shape = (min(_ROWS_AT_ONCE, rows - row), _ROW_WORDS)
            yield self.row_sums(self.view(memory, word, row * _ROW_WORDS, shape), keys)
        if rest:
            yield self.row_sums(self.view(memory, word, rows * _ROW_WORDS, (1, rest)), keys[:rest])

    def _download_all(self, arrays: Iterator[Any]) -> bytes:
        return b"".join(map(self.download, iter(lambda: list(itertools.islice(arrays, _JOINED_AT_ONCE)), [])))


@functools.cache
def _adds_correctly(device: ArrayDevice) -> bool:
    """Compare the check with plain arithmetic once, since a device that drops the high bits would miss changes."""
    keys = array.array("q", _KEYS)
    expected = array.array("Q")
    samples = [_KEYS[: 4 * _ROW_WORDS + 400], _KEYS[:401]]
    with device.in_use():
        memories = list(map(device.upload, samples))
    for sample, memory in zip(samples, memories, strict=True):
        words = array.array("i" if device.word_bytes(memory) == 4 else "B", sample)
        for start in range(0, len(words), _ROW_WORDS):
            expected.append(sum(map(operator.mul, words[start : start + _ROW_WORDS], keys)) % 2**64)
    return device.sums_of(memories) == expected.tobytes()


def _split(data: bytes, lengths: list[int]) -> list[bytes]:
    return [data[start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)])]

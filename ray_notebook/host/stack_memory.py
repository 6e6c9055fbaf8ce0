"""Reads the Python stacks of another process from its memory, without a signal, a pause or its GIL.

A process may always open its own `/proc/self/mem`, and Linux checks the rights only then. So each process opens it
for reading and hands over the descriptor with a `Layout`, and the reader needs no ptrace rights. A read that races
with the running program cannot harm it. The reader drops what makes no sense, but may misplace a call that lasted only
microseconds.
"""

import contextlib
import ctypes
import os
import struct
import sys
import threading
import types
from dataclasses import dataclass

from ray_notebook.host.json_data import JsonData

RawFrame = tuple[str, int, str]
"""A frame's file, line and function."""

MAX_DEPTH = 2000

_WORD = struct.Struct("P")
_HEADER = object.__basicsize__
_SEARCHED_BYTES = 256
_MAX_THREADS = 1000
_MAX_WALKS = 5
_MAX_OBJECT_BYTES = 1_000_000
# Python 3.14 keeps flags in the low bits of a frame's pointer to its code.
_UNTAGGED = ~3
_UNREADABLE = (OSError, OverflowError, ValueError, struct.error)


@dataclass(frozen=True)
class Layout(JsonData):
    """Where one process keeps its stacks: two addresses, and the offsets of fields in CPython's structures.

    The offsets change with each version of Python, so `measure` finds them by searching for values that it knows.
    """

    thread: int
    """The address of one thread's state. Its first two fields link it to all the others."""
    code_type: int
    thread_id: int
    top_frame: tuple[int, ...]
    """The offsets to follow from a thread's state: two before Python 3.13, and then one."""
    caller: int
    code: int
    instruction: int
    file: int
    function: int
    first_line: int
    line_table: int
    bytecode: int
    ascii_text: int
    other_text: int


def open_own() -> tuple[int, Layout] | None:
    """Return a read-only descriptor of this process's memory, with a layout that holds while this thread lives.

    Return None where there is no such file, or if this thread's stack cannot be read back rightly through it.
    """
    try:
        memory = os.open("/proc/self/mem", os.O_RDONLY)
    except OSError:
        return None
    with contextlib.suppress(AttributeError, *_UNREADABLE):
        layout, code = _measure(memory), sys._getframe().f_code
        found, line = StackReader(memory, layout).read(), sys._getframe().f_lineno
        if (code.co_filename, line, code.co_qualname) in found.get(threading.get_ident(), ()):
            return memory, layout
    os.close(memory)
    return None


def _measure(memory: int) -> Layout:
    def words(address: int) -> list[int]:
        return [word & _UNTAGGED for word in memoryview(os.pread(memory, _SEARCHED_BYTES, address)).cast("P")]

    def offset(address: int, value: int) -> int:
        return words(address).index(value & _UNTAGGED) * _WORD.size

    # A frame object begins with `f_back`, and then points to the structure that the interpreter uses.
    frame, caller = (words(id(each) + _HEADER)[1] for each in (sys._getframe(), sys._getframe(1)))
    code = sys._getframe().f_code
    start = id(code) + types.CodeType.__basicsize__
    thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()
    # These reads are made by this very frame, which is therefore the thread's top frame.
    fields = memoryview(os.pread(memory, _SEARCHED_BYTES, thread)).cast("P").tolist()
    top_frame = [fields.index(frame)] if frame in fields else []
    for index, pointer in enumerate(fields):
        with contextlib.suppress(*_UNREADABLE):
            inner = memoryview(os.pread(memory, 2 * _WORD.size, pointer)).cast("P").tolist()
            top_frame = top_frame or [index, inner.index(frame)]
    probe = code.replace(co_qualname="probe", co_firstlineno=0x1234567)
    return Layout(
        thread=thread,
        code_type=id(types.CodeType),
        thread_id=offset(thread, threading.get_ident()),
        top_frame=tuple(index * _WORD.size for index in top_frame),
        caller=offset(frame, caller),
        code=offset(frame, id(code)),
        instruction=[start <= word < start + len(code.co_code) for word in words(frame)].index(True) * _WORD.size,
        file=offset(id(probe), id(probe.co_filename)),
        function=offset(id(probe), id(probe.co_qualname)),
        first_line=os.pread(memory, _SEARCHED_BYTES, id(probe)).index(struct.pack("i", probe.co_firstlineno)),
        line_table=offset(id(probe), id(probe.co_linetable)),
        bytecode=types.CodeType.__basicsize__,
        ascii_text="".__sizeof__() - 1,
        other_text=(chr(0xE9) * 2).__sizeof__() - 3,
    )


class StackReader:
    """A reader of one process's stacks. It remembers the code that it has seen, so it serves for one profile."""

    def __init__(self, memory: int, layout: Layout) -> None:
        self._memory, self._layout = memory, layout
        self._frames: dict[tuple[int, ...], RawFrame] = {}
        self._roots: dict[int, int] = {}

    def read(self) -> dict[int, list[RawFrame]]:
        """Return each thread's frames, outermost first, by the thread's id. It is empty if the process has ended."""
        stacks = {}
        for thread in self._threads():
            with contextlib.suppress(*_UNREADABLE):
                if frames := self._stack(thread):
                    stacks[self._word(thread + self._layout.thread_id)] = frames
        return stacks

    def _threads(self) -> list[int]:
        threads = [self._layout.thread]
        for link in (0, _WORD.size):
            with contextlib.suppress(*_UNREADABLE):
                thread = self._layout.thread
                while (thread := self._word(thread + link)) and len(threads) < _MAX_THREADS:
                    threads.append(thread)
        return threads

    def _stack(self, thread: int) -> list[RawFrame]:
        # A generator that yields during the walk cuts it short. So a walk counts if it ends where the last one did.
        for _ in range(_MAX_WALKS):
            frames = self._walk(thread)
            root, self._roots[thread] = self._roots.get(thread), next(reversed(frames), 0)
            if root == self._roots[thread]:
                break
        # The frames change far more often than their code, so all of them were read first.
        described = map(self._describe, reversed(frames.values()))
        return [frame for frame in described if frame and frame[0] != "<shim>"]

    def _walk(self, thread: int) -> dict[int, bytes]:
        """Return the start of each of a thread's frames by its address, innermost first."""
        layout, address = self._layout, thread
        for offset in layout.top_frame:
            address = self._word(address + offset)
        size = max(layout.caller, layout.code, layout.instruction) + _WORD.size
        frames: dict[int, bytes] = {}
        while address and address not in frames and len(frames) < MAX_DEPTH:
            frames[address] = os.pread(self._memory, size, address)
            address = _field(frames[address], layout.caller)
        return frames

    def _describe(self, frame: bytes) -> RawFrame | None:
        """Return a frame's place, or None for one that only marks a call from native code."""
        layout = self._layout
        address = _field(frame, layout.code) & _UNTAGGED
        if not address:  # Python 3.14 clears this when a call returns.
            return None
        code = os.pread(self._memory, layout.bytecode, address)
        if _field(code, _HEADER - _WORD.size) != layout.code_type:
            return None
        file, function, table = (_field(code, field) for field in (layout.file, layout.function, layout.line_table))
        first_line = struct.unpack_from("i", code, layout.first_line)[0]
        position = _field(frame, layout.instruction) - address - layout.bytecode
        key = (file, function, table, first_line, position)
        if key not in self._frames:
            lines = self._bytes(table + bytes.__basicsize__ - 1, self._word(table + _HEADER))
            self._frames[key] = self._text(file), _line_at(position, first_line, lines), self._text(function)
        return self._frames[key]

    def _text(self, address: int) -> str:
        length, _, state = struct.unpack("nnB", os.pread(self._memory, 2 * _WORD.size + 1, address + _HEADER))
        width, is_ascii = state >> 2 & 7, state >> 6 & 1
        data = self._bytes(address + (self._layout.ascii_text if is_ascii else self._layout.other_text), length * width)
        return data.decode({1: "latin-1", 2: "utf-16"}.get(width, "utf-32"), "replace")

    def _bytes(self, address: int, size: int) -> bytes:
        if not 0 <= size <= _MAX_OBJECT_BYTES:
            raise ValueError("This is not the size of a name or a line table.")
        return os.pread(self._memory, size, address)

    def _word(self, address: int) -> int:
        return _field(os.pread(self._memory, _WORD.size, address), 0)


def _field(data: bytes, offset: int) -> int:
    return int(_WORD.unpack_from(data, offset)[0])


def _line_at(position: int, first_line: int, table: bytes) -> int:
    """Return the line of the instruction at `position`. The table's format is the same since Python 3.11."""
    end, line = 0, first_line
    for _, end, number in _line_at.__code__.replace(co_firstlineno=first_line, co_linetable=table).co_lines():
        line = number or line
        if position < end:
            break
    if not -2 <= position < end:
        raise ValueError("The frame changed while it was read.")
    return line

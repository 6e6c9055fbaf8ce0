"""Noticing that work on a value hangs, crashes or takes the kernel's memory, and knowing which value it was."""

import contextlib
import ctypes
import json
import mmap
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ray_notebook.checkpoints.isolation.process_copy import ProcessCopy, is_copy, start_copy
from ray_notebook.host.processes import describe_exit

HANG_S = 20.0
POLL_S = 0.02

_PR_SET_PDEATHSIG = 1
_SLOWEST_BYTES_PER_S = 5 << 20
_WATCHER_ALARM_S = 60


class ProgressBoard:
    """Memory that a process shares with its copies, which says what value is being worked on and how far along."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 1024)
        # All bytes so far, and those before the value at hand. Each is written in one step, as others read meanwhile.
        self._counts = memoryview(self._memory)[:16].cast("q")

    @property
    def address(self) -> int:
        """Where the shared memory starts."""
        return ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    @property
    def done(self) -> int:
        """The bytes counted so far, for all values."""
        return self._counts[0]

    @property
    def name(self) -> str:
        """The name of the value at hand, or "" between values."""
        return self._memory[16:].partition(b"\0")[0].decode(errors="replace")

    def begin(self, name: str) -> None:
        """Note that work on the value `name` starts."""
        self._counts[1] = self._counts[0]
        self._memory[16:] = name.encode(errors="replace")[:1008].ljust(1008, b"\0")

    def advance(self, size: int) -> int:
        """Count bytes, and return how many there have been since `begin`. With 0 it only reads, as a watcher must."""
        if size:
            self._counts[0] += size
        return max(0, self._counts[0] - self._counts[1])


class HangDetector:
    """A timer that tells a value that hangs from one that is only large, by watching a board."""

    def __init__(self, board: ProgressBoard, hang_s: float) -> None:
        self._board = board
        self._hang_s = hang_s
        self._seen = (board.name, board.done)
        self._since = time.monotonic()

    def hangs(self) -> bool:
        """Say whether the board has stood still for too long. Work between values gets longer, as disks can stall."""
        seen = (self._board.name, self._board.done)
        if seen != self._seen:
            self._seen, self._since = seen, time.monotonic()
        allowed = self._hang_s + self._board.advance(0) / _SLOWEST_BYTES_PER_S if seen[0] else 30 * HANG_S
        return time.monotonic() - self._since > allowed


class Hung(BaseException):
    """Raised into code that hangs. It is no Exception, so that this code is unlikely to swallow it."""


@dataclass(frozen=True)
class Died(Exception):
    """A watched process ended without a result."""

    returncode: int | None = None  # None if it hung and was ended.
    deadlocked: bool = False  # It hung on a thread that it lacks, so a later copy of the kernel may not.

    def __str__(self) -> str:
        return "hung" if self.returncode is None else describe_exit(self.returncode)


def run_in_copy(work: Callable[[], Any], check: Callable[[], None] = lambda: None) -> Any:
    """Return what `work` returns, which must suit JSON, from a copy that dies with its caller.

    `check` is called while the copy works, and ends it by raising.
    """

    def answer(pipe: int) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        try:
            reply = {"result": work()}
        except OSError as error:
            reply = {"errno": error.errno, "error": error.strerror or str(error)}
        except Exception as error:
            reply = {"error": traceback.format_exception_only(error)[-1].strip()}
        with open(pipe, "w") as file:
            json.dump(reply, file)

    decoded = json.loads(read_to_end(start_copy(answer), check))
    if "error" in decoded:
        raise (OSError(decoded["errno"], decoded["error"]) if "errno" in decoded else RuntimeError(decoded["error"]))
    return decoded["result"]


def run_watched(work: Callable[[], Any], board: ProgressBoard, hang_s: float, check: Callable[[], None]) -> Any:
    """Do as `run_in_copy` does, and also end the copy and raise Died if its `board` stands still."""
    board.begin("")
    detector = HangDetector(board, hang_s)

    def check_both() -> None:
        check()
        if detector.hangs():
            raise Died

    return run_in_copy(work, check_both)


def read_to_end(copy: ProcessCopy, check: Callable[[], None]) -> bytes:
    """Return all that a copy writes, once it has ended well. Raises Died otherwise, or whatever `check` raises."""
    reply, ended, blocked = b"", False, 0
    try:
        while not ended:
            if copy.is_readable(POLL_S):
                part = os.read(copy.pipe, 1 << 20)
                reply, ended = reply + part, not part
                continue
            check()
            blocked = blocked + 1 if copy.is_deadlocked() else 0
            if blocked > 2:
                raise Died(deadlocked=True)
    except BaseException:
        copy.kill()
        copy.reap()
        raise
    returncode = copy.reap()
    if returncode or not reply:
        raise Died(returncode)
    return reply


def still_watching() -> None:
    """Put off the alarm that ends a watching copy. Nobody watches that copy, and it too may meet an inherited lock."""
    if is_copy():
        signal.alarm(_WATCHER_ALARM_S)


@contextlib.contextmanager
def alarm(board: ProgressBoard, hang_s: float) -> Iterator[None]:
    """Raise Hung in this thread if the board stands still. Code that never returns to Python escapes this."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGALRM) is None:
        yield
        return
    detector = HangDetector(board, hang_s)

    def check(*_: object) -> None:
        if detector.hangs():
            board.advance(1)
            raise Hung

    handler = signal.signal(signal.SIGALRM, check)
    timer = signal.setitimer(signal.ITIMER_REAL, hang_s / 4, hang_s / 4)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)

"""Lets the stack collector of this node see this process's stacks. Kernels, jobs and Ray's workers all run this.

It uses no signal. A thread that sleeps on a socket answers the collector, and for the times when that thread cannot
get the GIL, the collector is given a way to read the stacks itself (see `stack_memory`). Only the standard library is
used, because a worker's Python may have nothing else.
"""

import _thread
import contextlib
import functools
import gc
import itertools
import json
import logging
import operator
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from types import CoroutineType, FrameType
from typing import Any, TypeVar, cast

from ray_notebook.host import stack_memory
from ray_notebook.host.stack_memory import RawFrame
from ray_notebook.host.suppressed import logged

SOCKET = "stacks"
"""The name of the collector's socket, which is beside the socket that a node's workers ask for their context."""
TICK_S = 2.0

_CONNECT_S = 2
_MAX_COROUTINES = 1000

_T = TypeVar("_T")

_log = logging.getLogger(__name__)


def start(folder: str | os.PathLike[str], tick: Callable[[], None] | None = None) -> Callable[[], None]:
    """Connect to the collector in `folder`, and return a function that disconnects. This never raises.

    The agent's thread also calls `tick` every `TICK_S`.
    """
    connection, introduced = socket.socket(socket.AF_UNIX), threading.Event()

    def run() -> None:
        with connection, logged(_log, "serving this process's stacks"):
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are for the user's threads.
                _introduce(connection, os.path.join(folder, SOCKET))
            finally:
                introduced.set()
            _serve(connection, tick)

    def stop() -> None:
        if os.getpid() == pid:  # A fork shares the connection.
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    pid = os.getpid()
    with logged(_log, "starting the stack agent", RuntimeError):
        # Code that joins all of `threading.enumerate()` must not find this thread.
        _thread.start_new_thread(run, ())
        introduced.wait(_CONNECT_S)  # The caller's next step may hold the GIL for good.
    return stop


def _introduce(connection: socket.socket, path: str) -> None:
    memory, layout = stack_memory.open_own() or (None, None)
    hello = {"pid": os.getpid(), "main_thread": threading.main_thread().ident, "layout": layout and layout.to_dict()}
    try:
        connection.settimeout(_CONNECT_S)
        connection.connect(path)
        socket.send_fds(connection, [json.dumps(hello).encode()], [] if memory is None else [memory])
    finally:
        if memory is not None:
            os.close(memory)


def _serve(connection: socket.socket, tick: Callable[[], None] | None) -> None:
    """Answer each request, which is a number on a line, with that number and the stacks."""
    while True:
        connection.settimeout(TICK_S if tick else None)
        try:
            requests = connection.recv(4096).split()
        except TimeoutError:
            pass
        else:
            if not requests:
                return
            reply = json.dumps({"request": int(requests[-1]), "threads": _threads()})
            connection.settimeout(None)
            connection.sendall(reply.encode() + b"\n", socket.MSG_NOSIGNAL if sys.platform == "linux" else 0)
        if tick:
            with logged(_log, "looking at what this worker waits for"):
                tick()


def without_collection(read: Callable[[], _T]) -> _T:
    """Call a built-in that reads the frames of other threads, such as `sys._current_frames`.

    Python 3.11 may collect garbage in the middle of such a call. That can deadlock, as in
    https://github.com/python/cpython/issues/106883, or let the other thread free the frame, which crashes the process.

    The result must not be put in a variable here. It may contain this very frame, and that cycle would keep the other
    threads' variables alive until the next collection. A caller that keeps the result uses `of_other_threads`.
    """
    if sys.version_info < (3, 12) and gc.isenabled():
        # No other thread runs between the steps of one `map`, so none sees the collector off.
        steps: tuple[Callable[[], Any], ...] = (gc.disable, read, gc.enable)
        try:
            return cast(_T, list(map(operator.call, steps))[1])
        except BaseException:  # An audit hook may refuse the call.
            gc.enable()
            raise
    return read()


def stack_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame and its callers. Unlike `traceback.walk_stack`, this is safe for another thread's frame."""
    while frame is not None:
        yield frame
        frame = without_collection(functools.partial(getattr, frame, "f_back"))


def locals_of(frame: FrameType) -> Any:
    """Return the variables of a frame, which may be another thread's."""
    return without_collection(functools.partial(getattr, frame, "f_locals"))


def of_other_threads(read: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    """Return the result of `sys._current_frames` or `sys._current_exceptions`, without the calling thread."""
    found = without_collection(read)
    found.pop(threading.get_ident(), None)
    return found


def _threads() -> list[dict[str, Any]]:
    """Return the frames of each thread, and of each asyncio task that is suspended."""
    tops = of_other_threads(sys._current_frames)
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads = [{"id": ident, "name": names.get(ident), "frames": _frames(top)} for ident, top in tops.items()]
    with logged(_log, "listing asyncio's tasks"):
        for task in itertools.islice(_asyncio_tasks(list(tops.values())), _MAX_COROUTINES):
            threads.append({"id": None, "name": "asyncio task", "frames": list(_awaiting(task.get_coro()))})
    return threads


def _frames(top: FrameType) -> list[RawFrame]:
    return [_place(frame) for frame in itertools.islice(stack_from(top), stack_memory.MAX_DEPTH)][::-1]


def _place(frame: FrameType) -> RawFrame:
    return frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno, frame.f_code.co_qualname


def _asyncio_tasks(tops: list[FrameType]) -> Iterator[Any]:
    asyncio = sys.modules.get("asyncio")
    if asyncio is None:
        return
    frames = (frame for top in tops for frame in stack_from(top))
    loops = [locals_of(each)["self"] for each in frames if each.f_code is asyncio.BaseEventLoop.run_forever.__code__]
    # uvloop, which Ray prefers, has no frames. Up to Python 3.13, one weak set has the tasks of all loops.
    registry = getattr(asyncio.tasks, "_all_tasks" if sys.version_info < (3, 12) else "_scheduled_tasks", None)
    loops += [task.get_loop() for ref in list(getattr(registry, "data", ())) if (task := ref())]
    for loop in {id(loop): loop for loop in loops}.values():
        yield from asyncio.all_tasks(loop)


def _awaiting(coroutine: Any) -> Iterator[RawFrame]:
    """Yield the frames of a suspended coroutine, outermost first. A running one is in its thread's stack."""
    while not getattr(coroutine, "cr_running", True):
        # Ray runs an actor's method under coroutines that are written in Cython, and have no real frames.
        if type(coroutine) is CoroutineType and (frame := coroutine.cr_frame):
            yield _place(frame)
        coroutine = coroutine.cr_await
        if type(coroutine).__name__ == "coroutine_wrapper":  # what a coroutine's `__await__` returns
            coroutine = gc.get_referents(coroutine)[0]

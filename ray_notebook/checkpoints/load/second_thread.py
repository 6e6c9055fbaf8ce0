"""Loading large arrays and frames on a second thread, while the first unpickles Python objects."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints.crash_markers import CrashMarker
from ray_notebook.checkpoints.storage.chunks import READERS, Chunks
from ray_notebook.checkpoints.storage.manifest import REF_PREFIX, Entry

_FROM_BYTES = 8 << 20
_PACKAGES = {"builtins", "numpy", "pandas", "pyarrow", "ray_notebook", "scipy"}


def is_bulk(name: str, entry: Entry) -> bool:
    """Say whether an entry is large, stands alone, and runs no code that could mind which thread it is on."""
    tied = entry.needs or entry.needs_ray or entry.imported or entry.reason or name.startswith(REF_PREFIX)
    return (
        entry.type in ("ndarray", "DataFrame", "Series", "Table")
        and not (tied or entry.code or entry.foreign)
        and _PACKAGES.issuperset(module.partition(".")[0] for module in entry.modules)
        and entry.size() >= _FROM_BYTES
    )


class SecondThread:
    """A thread that runs `load` for each name in turn. The caller loads what has failed here, or not been begun."""

    def __init__(self, store: Path, names: Iterable[str], load: Callable[[str, Chunks], list[Any]]) -> None:
        self.done = 0  # Bytes.
        self._store = store
        # The caller keeps a core to itself, except while it waits.
        self._cores = threading.Semaphore(max(1, READERS - 1))
        self._load = load
        self._closed = False
        self._marker = CrashMarker(store, "loading", "second")
        self._pool = ThreadPoolExecutor(1, "ray-notebook-restore")
        self._loads: dict[str, Future[list[Any] | None]] = {}
        try:
            for name in names:
                self._loads[name] = self._pool.submit(self._work, name)
        except RuntimeError:  # No thread is to be had.
            pass

    def take(self, name: str, waiting: Callable[[], None]) -> list[Any] | None:
        """Return what the thread loads for `name`, calling `waiting` meanwhile, or None if the caller is to load it."""
        load = self._loads.pop(name, None)
        if load is None or load.cancel():
            return None
        self._cores.release()
        while not wait([load], 0.1).done:
            waiting()
        self._cores.acquire(blocking=False)
        return load.result()

    def close(self) -> None:
        """Stop the thread."""
        self._closed = True
        self._pool.shutdown(cancel_futures=True)
        self._loads.clear()
        self._marker.close()

    def _work(self, name: str) -> list[Any] | None:
        self._marker.mark(name)
        chunks = Chunks(self._store, self._tick)
        chunks.cores = self._cores
        try:
            return self._load(name, chunks)
        except Exception:  # The caller meets the same fault, and names it.
            return None
        finally:
            self._marker.clear()

    def _tick(self, size: int) -> None:
        self.done += size
        if self._closed:
            raise InterruptedError

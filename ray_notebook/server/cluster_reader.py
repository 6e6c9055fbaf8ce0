"""This module reads clusters for the server, without blocking its event loop and once for all viewers."""

import asyncio
import bisect
import functools
import os
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ray_notebook.api import clusters
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.recovery import history

T = TypeVar("T")

_FRESH_S = 0.9


class ClusterReader:
    """A thread pool and a short-lived cache, shared by all requests, through which the server calls the API."""

    def __init__(self) -> None:
        # Jupyter's own calls use the loop's pool, and must not queue behind a stuck cluster.
        self._threads = ThreadPoolExecutor(32, thread_name_prefix="ray-notebook")
        self._cache: dict[Hashable, tuple[float, asyncio.Future[Any]]] = {}

    def in_thread(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> asyncio.Future[T]:
        """Run a blocking function in our own thread pool, and return a future of its result."""
        call = functools.partial(function, *args, **kwargs)
        return asyncio.get_running_loop().run_in_executor(self._threads, call)

    def close(self) -> None:
        """Cancel the queued calls, since Python would wait for every one of them at exit."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def clear_cache(self) -> None:
        """Drop the cached answers after an action, so that the next answer shows its effect."""
        self._cache.clear()

    async def snapshots(self, watch: str | None = None, since: float = 0) -> list[dict[str, Any]]:
        """Return every cluster's snapshot. The one to `watch` has counts by task name, and history after `since`."""
        records, _ = await self._cached("records", _read_records)
        found = await asyncio.gather(
            *(self._cached((r.id, r.id == watch), _read_snapshot, r, r.id == watch) for r in records)
        )
        return [{**snapshot, "history": _after(snapshot["history"], since)} for snapshot in found]

    async def crashes(self, root: str) -> list[dict[str, Any]]:
        """Return each notebook's latest unrestored crash, with the notebook's path relative to Jupyter's `root`."""
        return await self._cached("crashes", _read_crashes, root)

    async def any_work(self) -> bool:
        """Return whether a cluster that we started on this host has a running task, job or Train run."""
        return any(
            snapshot["tasks"]["running"]
            or any(job["state"] in ("starting", "running") for job in snapshot["jobs"])
            # Train's workers train in a thread, and not in a task.
            or any(run["state"] in ("running", "restarting") for run in snapshot["train_runs"])
            for snapshot in await self.snapshots()
            if snapshot["local"] and snapshot["state"] == "running" and not snapshot["external"]
        )

    async def without_tokens(self, text: str) -> str:
        """Replace Ray's tokens in `text`, since a task can print its environment or raise an error that holds it."""
        _, tokens = await self._cached("records", _read_records)
        for token in tokens:
            text = text.replace(token, "[token]")
        return text

    async def _cached(self, key: Hashable, read: Callable[..., T], *args: Any) -> T:
        now = time.monotonic()
        self._cache = {k: (at, f) for k, (at, f) in self._cache.items() if now - at < _FRESH_S or not f.done()}
        if key not in self._cache:
            self._cache[key] = (now, self.in_thread(read, *args))
        result: T = await asyncio.shield(self._cache[key][1])
        return result


def _read_records() -> tuple[list[ClusterRecord], list[str]]:
    records = clusters.all_records()
    return records, clusters.auth_tokens(records)


def _read_snapshot(record: ClusterRecord, watched: bool) -> dict[str, Any]:
    snapshot = clusters.snapshot_of(record, history=watched, viewer=watched)
    return {**snapshot.to_dict(), "local": record.is_local}


def _read_crashes(root: str) -> list[dict[str, Any]]:
    return [{**crash.to_dict(), "notebook": _under(root, crash.path)} for crash in history.latest_crashes()]


def _under(root: str, path: str | None) -> str | None:
    """Return a file's path as Jupyter's file browser names it, or None if the file is not under `root`."""
    if path and os.path.isfile(path):
        for file, folder in ((Path(path), Path(root)), (Path(path).resolve(), Path(root).resolve())):
            if file.is_relative_to(folder):
                return file.relative_to(folder).as_posix()
    return None


def _after(history: dict[str, Any] | None, since: float) -> dict[str, Any] | None:
    if history is None:
        return None
    first = bisect.bisect_right(history["times"], since)
    series = {name: values[first:] for name, values in history["series"].items()}
    return {"times": history["times"][first:], "series": series}

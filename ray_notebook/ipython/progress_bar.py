"""Shows a progress bar under a cell that waits for Ray's tasks, and removes it when the cell ends.

The bar is an ordinary output of the running cell, not a widget, because Colab drops a widget's updates from a thread.
"""

import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from ray_notebook.host.frames import frames_of, is_inside
from ray_notebook.host.units import format_duration
from ray_notebook.ipython import cell_stack, hosts
from ray_notebook.monitor.inspection import CellProgress

# The view looks once a second.
_LOOKS_BEFORE_SHOWING = 3
_PACKAGES_WITH_OWN_OUTPUT = ("ray.data", "ray.train", "ray.tune", "ray.rllib", "ray_notebook.tune", "ray_notebook.rl")
_COLOURS = {"done": "#22a565", "failed": "#e5484d", "cancelled": "#8c8c8c", "running": "#2f86eb"}
# A kernel that has crashed cannot remove its bar. Each update starts these animations afresh, so they end only then, or
# while a call holds the GIL. What they hide is the look of a bar that has stopped.
_KEYFRAMES = "<style>@keyframes rnb-hide{from,to{visibility:hidden}}@keyframes rnb-colour{from,to{filter:none}}</style>"
_STALLED_AFTER_S = 6


class ProgressBar:
    """The bar of one cell. It is created and closed on the cell's thread, and `look` is called from another."""

    def __init__(self, shell: Any, output: hosts.CellOutput) -> None:
        self._shell, self._output = shell, output
        self._publisher = shell.display_pub
        self._thread_id = threading.get_ident()
        self._started_at = time.time()
        self._looks = 0
        self._lock = threading.Lock()
        self._closed = False
        self._display_id: str | None = None
        self._shown: CellProgress | None = None

    def look(self, read_progress: Callable[[], Iterable[CellProgress]]) -> None:
        """Show, update or hide the bar. `read_progress` gives this notebook's cells, with the newest first."""
        frames = frames_of(self._thread_id)
        if is_inside(frames, *_PACKAGES_WITH_OWN_OUTPUT) or self._is_captured() or self._has_tqdm_bar():
            self._looks = 0
        elif cell_stack.waits_for_ray(frames):
            self._looks += 1
        del frames  # They hold the variables of the cell's functions, and `read_progress` can take a while.
        progress = None
        if self._looks >= _LOOKS_BEFORE_SHOWING and hosts.kind(self._shell) in ("notebook", "colab"):
            # A cell often waits for the tasks that an earlier cell submitted.
            progress = next((cell for cell in read_progress() if cell.running or cell.waiting), None)
        with self._lock:
            if not self._closed:
                self._draw(progress)

    def close(self) -> None:
        """Remove the bar. Nothing is sent afterwards."""
        with self._lock:
            self._closed = True
            self._draw(None)

    def _draw(self, progress: CellProgress | None) -> None:
        if progress == self._shown:
            return
        self._shown = progress
        data = {"text/html": render(progress), "text/plain": describe(progress)} if progress else hosts.EMPTY_OUTPUT
        if self._display_id is None:
            self._display_id = f"rnb-progress-{uuid.uuid4().hex}"
            self._output.display(self._display_id, data)
        else:
            self._output.update_display(self._display_id, data)

    def _is_captured(self) -> bool:
        """Return whether `%%capture` is taking the cell's output."""
        return self._shell.display_pub is not self._publisher

    def _has_tqdm_bar(self) -> bool:
        """Return whether the cell draws a bar of its own, which an output between its lines would break in two."""
        bars = getattr(getattr(sys.modules.get("tqdm.std"), "tqdm", None), "_instances", ())
        return any(getattr(bar, "start_t", 0) >= self._started_at for bar in list(bars))


def describe(progress: CellProgress) -> str:
    """Return the bar's words, such as `12 of 40 tasks done, 2 running, 1 failed, about 30 s left`."""
    total = _total(progress)
    parts = [f"{progress.done:,} of {total:,} {'task' if total == 1 else 'tasks'} done"]
    parts.append(f"{progress.running:,} running")
    if progress.failed:
        parts.append(f"{progress.failed:,} failed")
    if progress.cancelled:
        parts.append(f"{progress.cancelled:,} cancelled")
    if progress.left_s is not None:
        parts.append(f"about {format_duration(max(progress.left_s, 1))} left")
    if progress.current:
        return ", ".join(parts)
    return f"{'An earlier cell' if progress.cell is None else f'Cell {progress.cell}'}: {', '.join(parts)}"


def render(progress: CellProgress) -> str:
    """Return the bar as HTML. Its styles are inline, because Colab gives each output a page of its own."""
    shares = "".join(
        f'<span style="width:{count / _total(progress):.2%};min-width:2px;background:{colour}"></span>'
        for state, colour in _COLOURS.items()
        if (count := getattr(progress, state))
    )
    delay = f"0s {_STALLED_AFTER_S}s backwards"
    return (
        f'{_KEYFRAMES}<div class="rnb-progress" style="display:flex;flex-wrap:wrap;align-items:center;gap:2px 12px;'
        'margin:4px 0;font:13px var(--jp-ui-font-family,system-ui,sans-serif);font-variant-numeric:tabular-nums">'
        '<span aria-hidden="true" style="display:flex;width:240px;max-width:100%;height:6px;border-radius:3px;'
        "overflow:hidden;background:rgba(128,128,128,.25);"
        f'filter:grayscale(1) opacity(.6);animation:rnb-colour {delay}">{shares}</span>'
        f"<span>{describe(progress)}</span> "
        f'<span style="opacity:.7;animation:rnb-hide {delay}">no update since {time.strftime("%H:%M:%S")}</span></div>'
    )


def _total(progress: CellProgress) -> int:
    return progress.done + progress.running + progress.waiting + progress.failed + progress.cancelled

"""The kernel's live view of its cluster: one thread that updates the card and watches the running cell."""

import contextvars
import logging
import sys
import threading
import time
from typing import Any, NamedTuple, Protocol

from IPython.display import display

from ray_notebook.api import clusters, inspection, session, tasks
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.host.shell import current_shell
from ray_notebook.host.suppressed import logged
from ray_notebook.ipython import blocked, card, hosts
from ray_notebook.ipython.progress_bar import ProgressBar
from ray_notebook.monitor.findings import BLOCKING
from ray_notebook.monitor.snapshot import Snapshot
from ray_notebook.recovery.cell_events import RunningCell
from ray_notebook.views import text

_log = logging.getLogger(__name__)

# Jupyter takes any message from a kernel for activity, so a card that never rests would defeat its culler.
PAUSE_AFTER_S = 60.0
_INTERVAL_S = 1.0
_RESTING_INTERVAL_S = 3.0


class _Card(Protocol):
    """A card that can be updated. Colab and the other front ends need different ones."""

    def update(self, snapshot: Snapshot, mode: card.Mode) -> None:
        """Draw a newer snapshot."""

    def close(self, last: Snapshot | None = None) -> None:
        """Stop updating, and leave a still picture of `last` or of the latest snapshot."""


class _WatchedCell(NamedTuple):
    """What the view keeps for the running cell."""

    output: hosts.CellOutput
    blocked: blocked.BlockedCell
    bar: ProgressBar


class LiveView(session.SessionView):
    """Updates the newest card from a background thread, and tells a cell that waits for Ray what it waits for."""

    def __init__(self, shell: Any, *, in_cell: bool) -> None:
        self.attached: ClusterRecord | None = None
        self._shell = shell
        self._lock = threading.Lock()
        self._card: tuple[_Card, ClusterRecord] | None = None
        self._paused = False
        self._active_at = time.monotonic()
        self._cell: _WatchedCell | None = None
        self._wake = threading.Event()
        self._closed = False
        if in_cell:
            self._watch_cell()
        # Early ipykernel 7 cannot send a widget's update from a thread that lacks a cell's context.
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=(self._loop,), name="ray-notebook-live", daemon=True)
        self._thread.start()

    def show(self, new: _Card, record: ClusterRecord) -> None:
        """Make `new` the card that is updated. The one before it stays as a picture."""
        with self._lock:
            if self._card:
                self._card[0].close()
            self._card = new, record
            self._paused, self._active_at = False, time.monotonic()
        self._wake.set()

    def close(self) -> None:
        """End the thread, and leave the card as a picture of the cluster's present state."""
        self._closed = True
        self._stop_watching_cell()
        self._wake.set()
        with self._lock:
            if self._card:
                shown, record = self._card
                self._card = None
                shown.close(clusters.snapshot_of(record.refreshed(), history=True))
        self._thread.join(1)

    def cell_started(self, cell: RunningCell) -> None:
        """Start watching whether the cell waits for Ray, and wake a paused card."""
        self._watch_cell()

    def cell_finished(self, cell: RunningCell, error: BaseException | None) -> None:
        """Stop watching the cell. If it was interrupted in a wait for Ray, say which tasks go on."""
        self._stop_watching_cell()
        with logged(_log, "counting this kernel's tasks"):  # A hint is not worth a notice of its own.
            line = blocked.after_interrupt(error)
            if line:
                print(line, file=sys.stderr)

    def _watch_cell(self) -> None:
        was_resting = self._is_resting()
        self._stop_watching_cell()
        output = hosts.CellOutput(self._shell)
        self._cell = _WatchedCell(output, blocked.BlockedCell(), ProgressBar(self._shell, output))
        if was_resting:
            self._wake.set()

    def _stop_watching_cell(self) -> None:
        cell, self._cell, self._active_at = self._cell, None, time.monotonic()
        if cell:
            cell.bar.close()

    def _is_resting(self) -> bool:
        return self._cell is None and time.monotonic() - self._active_at > PAUSE_AFTER_S

    def _loop(self) -> None:
        while True:
            watchful = self._cell is not None or (self._card is not None and not self._paused)
            self._wake.wait(_INTERVAL_S if watchful else _RESTING_INTERVAL_S)
            self._wake.clear()
            if self._closed:
                return
            with logged(_log, "looking at the cluster"):  # The next look may be fine.
                self._tick()

    def _tick(self) -> None:
        shown, attached, cell = self._card, self.attached, self._cell
        moving = shown is not None and not self._is_resting()
        snapshot = None
        if attached:
            snapshot = tasks.poll_supervisor(
                attached, viewing=moving and shown is not None and shown[1].id == attached.id
            )
            if cell:
                self._look_at_cell(cell, attached, snapshot)
        if shown is None:
            return
        if snapshot is None or snapshot.id != shown[1].id:
            snapshot = tasks.poll_supervisor(shown[1], viewing=moving)
        if has_work(snapshot):
            self._active_at = time.monotonic()
        with self._lock:
            resting = self._is_resting()
            if self._card is shown and (moving or not self._paused):
                shown[0].update(snapshot if moving else self._with_history(shown[1]), "paused" if resting else "live")
                self._paused = resting

    def _look_at_cell(self, cell: _WatchedCell, attached: ClusterRecord, snapshot: Snapshot) -> None:
        job_id = tasks.own_ray_job_id()
        line = cell.blocked.look(snapshot, job_id)
        if line and cell is self._cell:
            cell.output.warn(line)
        if job_id:
            with logged(_log, "counting the cell's tasks"):  # The card must go on without the bar.
                cell.bar.look(lambda: inspection.progress(attached, job_id).cells)

    @staticmethod
    def _with_history(record: ClusterRecord) -> Snapshot:
        return tasks.poll_supervisor(record, viewing=True)


def has_work(snapshot: Snapshot) -> bool:
    """Return whether anything is running. Idle actors and work that cannot start may last for ever, so do not count."""
    stuck = any(finding.kind in BLOCKING for finding in snapshot.findings)
    jobs = any(job.state == "running" for job in snapshot.jobs)
    training = any(run.state in ("running", "restarting") for run in snapshot.train_runs)
    return jobs or training or snapshot.tasks.running > 0 or (snapshot.tasks.waiting > 0 and not stuck)


def _view(shell: Any) -> LiveView:
    own = session.of_this_process()
    if not isinstance(own.view, LiveView):
        own.view = LiveView(shell, in_cell=own.cell_events(shell).running is not None)
    return own.view


def follow(shell: Any, record: ClusterRecord) -> None:
    """Follow the cluster that this kernel is attached to, until the session closes. This may be called again."""
    _view(shell).attached = record


def show(record: ClusterRecord) -> None:
    """Show the cluster in the running cell, in the best form that this front end has."""
    shell = current_shell()
    kind = hosts.kind(shell)
    snapshot = clusters.snapshot_of(record, history=kind != "terminal")
    if kind == "terminal":
        print(text.render(snapshot))
    elif kind == "batch" or not record.is_local or snapshot.state in ("stopped", "failed"):
        html = card.style() + card.render(snapshot)
        display({"text/html": html, "text/plain": text.render(snapshot)}, raw=True)
    elif kind == "colab":
        from ray_notebook.ipython.colab import ColabCard

        _view(shell).show(ColabCard(shell, snapshot), record)
    else:
        from ray_notebook.ipython.widget import WidgetCard

        _view(shell).show(WidgetCard(shell, snapshot), record)

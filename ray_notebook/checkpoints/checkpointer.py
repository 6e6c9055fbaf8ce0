"""The object through which a kernel saves its variables, restores them, and takes a change back."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints import cell_names, environment, settings
from ray_notebook.checkpoints.crash_markers import suspects
from ray_notebook.checkpoints.isolation.watchdog import HANG_S
from ray_notebook.checkpoints.kept_actors import KeptActors
from ray_notebook.checkpoints.load import going_back, restoring, trial
from ray_notebook.checkpoints.notices import listed
from ray_notebook.checkpoints.reports import Cell, Progress, RestoreReport, Summary
from ray_notebook.checkpoints.save import save_process
from ray_notebook.checkpoints.save.save_queue import SaveQueue
from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.checkpoints.settings import cell_texts
from ray_notebook.checkpoints.storage import erasing, listing, manifest, retention, store, verdicts
from ray_notebook.checkpoints.storage.chunks import Chunks
from ray_notebook.checkpoints.storage.manifest import Checkpoint
from ray_notebook.engine import actors, objects
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.suppressed import log_error
from ray_notebook.host.units import plural

_WRITER_POLL_S = 0.05
# In Run All, the next cell arrives well within this time.
_IDLE_AFTER_S = 0.2

_log = logging.getLogger(__name__)


class Checkpointer:
    """Saves `namespace` to `folder` after each cell.

    The runs under `root` share the disk `budget`. `hidden` gives the names that are the shell's own, for as long as
    they have the values given. Without `fork`, every save runs in this process. The kernel's main thread and one
    background thread share this object, under one lock.
    """

    def __init__(
        self,
        folder: Path,
        namespace: dict[str, Any],
        *,
        root: Path | None = None,
        budget: int | None = None,
        hidden: Callable[[], Mapping[str, object]] = dict,
        keep_actors: bool = False,
        fork: bool = True,
        hang_s: float = HANG_S,
    ) -> None:
        self.folder = folder = folder.absolute()
        budget = retention.chosen_budget() if budget is None else budget
        store.claim(folder)
        self._namespace = namespace
        self._hang_s = hang_s
        self._put_back: set[str] = set()  # What going back has changed since the last save began.
        self._fork = fork
        self._variables, root = Variables(namespace, hidden), (root or folder).absolute()
        self._saves = SaveQueue(folder, self._variables, root=root, budget=budget, fork=fork, hang_s=hang_s)
        self._saves.read_everything_next()
        self._kept = KeptActors(folder, namespace, keep_actors)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._idle_since: float | None = None
        self._ray_leaving = False
        self._closed = False
        self._wake = threading.Event()
        threading.Thread(target=self._work_between_cells, name="ray-notebook-checkpoints", daemon=True).start()

    @property
    def excluded(self) -> frozenset[str]:
        """The names that the user keeps off the disk."""
        return frozenset(self._saves.excluded)

    @property
    def included(self) -> frozenset[str]:
        """The names that are saved even if they look like credentials."""
        return frozenset(self._saves.included)

    @property
    def has_just_gone_back(self) -> bool:
        """Whether going back has changed variables since the last save began."""
        return bool(self._put_back)

    def before_cell(self, progress: Progress | None = None) -> None:
        """Note that a cell begins. If memory is short, this waits for the saves that are under way."""
        with self._lock, self._reporting():
            self._idle_since = None
            self._kept.install()
            self._saves.before_cell(progress)

    def after_cell(self, count: int | None, text: str) -> None:
        """Save the state that a cell left. A failure becomes a notice."""
        # A cell that calls os.fork() ends twice.
        if self._closed or os.getpid() != self._pid:
            return
        with self._lock, self._reporting():
            preview = cell_names.without_values_of(self._saves.excluded, cell_names.preview(text))
            cell_texts.literals()  # Parsed here, a cell is parsed once. A writer's cache ends with it.
            self._start_save(Cell(count, preview, time.time()), text)
            self._kept.note_named(self._saves.prefetcher.actors.keys())
        self._idle_since = time.monotonic()
        self._wake.set()

    def queue_for_running_cell(self, variables: Variables) -> SaveQueue:
        """Return a queue that saves the running cell apart from the last finished one. Only its caller uses it."""
        with self._lock:
            self._saves.collect()
            return self._saves.for_running_cell(variables)

    def note_resumed(self, text: str) -> None:
        """Note that the running cell continues the cell `text`, and so changes more than its own text names."""
        with self._lock:
            self._saves.modules |= cell_names.module_names(text)
            self._saves.read_everything_next()

    def notices(self) -> list[str]:
        """Return what the user has not been told yet."""
        with self._lock:
            self._saves.collect()
            return self._saves.notices.take()

    def flush(self, timeout_s: float | None = None, progress: Progress | None = None) -> bool:
        """Wait for the saves that have begun, and say whether they ended in time."""
        with self._lock:
            ended = self._saves.wait(timeout_s, progress)
            again = timeout_s is None
            while again:
                again = False
                with self._reporting():
                    again = self._saves.retry(progress)
                self._saves.wait(None, progress)
            return ended

    def save(self, progress: Progress | None = None, during: Cell | None = None) -> Summary:
        """Read every variable again, even those that failed before, and wait. `during` is the cell that is running."""
        with self._lock:
            self._saves.wait(None, progress)
            if during:
                self._saves.cell = replace(during, finished=False)
            with self._reporting():
                verdicts.forget_skipped(self.folder)
                self._saves.save_everything(progress)
            self.flush(progress=progress)
            summary = self.status(progress)
            if self._saves.problem or summary is None:
                raise RayNotebookError(
                    f"Variables could not be saved in {self.folder}: {self._saves.problem}. "
                    "Make room there, or choose another place with `%ray_start --state-dir`."
                )
            return summary

    def status(self, progress: Progress | None = None) -> Summary | None:
        """Return what the newest checkpoint holds, once each kind of value in it has had its trial."""
        if self._saves.untried:
            trial.finish(self.folder, self._hang_s, progress, fork=self._fork)
        return listing.read_summary(self.folder)

    def exclude(self, names: Iterable[str]) -> None:
        """Stop saving these variables, and erase what this run and its history have stored of them."""
        with self._lock:
            names = set(names)
            self._saves.excluded |= names
            self._saves.included -= names
            if names:
                self._saves.wait(None)
                erasing.erase_variables(self.folder, names)
                self._saves.read_everything_next()

    def include(self, names: Iterable[str]) -> None:
        """Save these variables from now on, even if they were excluded or look like credentials."""
        with self._lock:
            self._saves.included.update(names)
            self._saves.excluded -= self._saves.included
            self._saves.read_everything_next()

    def read_everything_next(self) -> None:
        """Have the next save read every variable, because something besides a cell has changed them."""
        with self._lock:
            self._saves.read_everything_next()

    def restore(
        self,
        folder: Path,
        names: Collection[str] | None = None,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> RestoreReport:
        """Restore from a run, and take over its files, exclusions and kept actors."""
        with self._lock:
            saves = self._saves
            saves.wait(None, progress)
            restored = restoring.restore_newest(folder, self._namespace, names, overwrite, progress, self._hang_s)
            self._inherit_choices(restored.checkpoint)
            saves.suspects |= suspects(folder, "saving")
            saves.read_everything_next()
            if folder.absolute() != self.folder:
                Chunks(self.folder).adopt(Chunks(folder), restored.files)
                verdicts.adopt(self.folder, folder)
                if ended := self._kept.inherit(folder, restored):
                    restored.report.notes.append(f"Ended {plural(ended, 'kept actor')} that no saved variable held.")
            return restored.report

    def undo(self, progress: Progress | None = None) -> RestoreReport:
        """Take back the last change. That is a change too, so a second undo brings it back."""
        with self._lock:
            self.flush(progress=progress)
            now, then = manifest.newest(self.folder), manifest.before_last_change(self.folder)
            if now is None or then is None:
                raise RayNotebookError("There is no earlier checkpoint to go back to. %ray_state shows the latest.")
            if store.cells_after(self.folder, now.number):
                raise RayNotebookError(
                    "The last cell was not saved, so an undo would lose more than one change. To go back to the "
                    f"last checkpoint all the same, run %ray_state restore --run {self.folder.name} --overwrite."
                )
            report = going_back.undo(self.folder, now, then, self._namespace, progress, self._hang_s)
            report.notes += settings.changed_since(then.environment)
            self._saves.read_everything_next()
            return report

    def catch_up(self, cell: Cell, text: str, *, may_have_changed: bool, progress: Progress | None = None) -> None:
        """Wait for the saves, and save the running `cell` so far unless the newest checkpoint has all that it did."""
        with self._lock:
            self.flush(progress=progress)
            newest = manifest.newest(self.folder)
            saved = {name: newest.entries[name].identity for name in newest.names()} if newest else None
            is_behind = self._put_back or saved != {name: id(value) for name, value in self._variables.all().items()}
            if may_have_changed or is_behind or self._saves.problem:
                with self._reporting():
                    self._start_save(cell, text)
                self.flush(progress=progress)

    def go_back(
        self,
        folder: Path,
        then: Checkpoint,
        names: Collection[str] | None = None,
        overwrite: bool = False,
        progress: Progress | None = None,
        *,
        of_other_kernel: bool = False,
    ) -> RestoreReport:
        """Make all variables, or `names`, what they are in `then`, whose store is `folder`. Call `catch_up` first.

        Another kernel's state also brings its import path and, as a whole, the settings that this one has not set.
        """
        with self._lock:
            self.flush(progress=progress)
            now = manifest.newest(self.folder)
            if now is None or store.cells_after(self.folder, now.number):
                if not overwrite:
                    raise RayNotebookError(
                        "The variables as they are now could not be saved, so an undo could not bring them back. "
                        "%ray_state says why. To go back all the same, add --overwrite."
                    )
                unknown = {name: manifest.Entry("", "it is not saved") for name in self._variables.all()}
                now = replace(then, entries=unknown)
            elif self._saves.untried and not overwrite:
                trial.finish(self.folder, self._hang_s, progress, fork=self._fork)
            described = listing.variables(self.folder, now)
            notes: list[str] = []
            if of_other_kernel:
                notes = environment.enter(then.environment, change_folder=False)
                self._inherit_choices(then)
            with restoring.settings_restored(then, wanted=of_other_kernel and names is None) as told:
                restored = going_back.go_back(
                    folder, now, described, then, self._namespace, names, overwrite, progress, self._hang_s
                )
            if names is None and not of_other_kernel:
                told = settings.changed_since(then.environment)
            self._put_back.update(restored.report.removed, (variable.name for variable in restored.report.restored))
            Chunks(self.folder).adopt(Chunks(folder), restored.files)
            restored.report.notes += notes + told + environment.version_notes(then.environment)
            return restored.report

    @contextlib.contextmanager
    def paused(self, progress: Progress | None = None) -> Iterator[None]:
        """Wait for the saves that have begun, and start no other until the block ends."""
        with self._lock:
            for process in self._saves.processes:
                if process.background:  # It only reads again what no cell has named, and may take long.
                    process.cancel()
            self.flush(progress=progress)
            yield

    def forget(self) -> None:
        """Delete this run's checkpoints. The next cell saves afresh."""
        with self._lock:
            self._saves.forget()
            store.erase(self.folder)
            store.create(self.folder)

    def ray_disconnecting(self) -> None:
        """Stop using Ray from the background, and let go of its memory."""
        self._ray_leaving = True
        # The cell's own thread may hold the lock while it is stuck in the Ray that is going away.
        if self._lock.acquire(timeout=1):
            try:
                self._saves.wait(2)  # The supervisor waits only a few seconds for a driver to leave.
            finally:
                self._lock.release()

    def ray_reconnected(self) -> str | None:
        """Replace the refs and handles of the old connection, and say what became of them."""
        with self._lock:
            self._ray_leaving = False
            saves = self._saves
            saves.wait(None)
            checkpoint = manifest.newest(self.folder)
            if checkpoint is None:
                saves.prefetcher.note_cluster()
                return None
            present = {name for name in checkpoint.names() if name in self._namespace}
            holders = saves.prefetcher.holders_of_old_refs(
                [
                    name
                    for name in present
                    if checkpoint.entries[name].needs_ray or actors.is_handle(self._namespace[name])
                ]
            )
            names = checkpoint.sharing_with(holders) & present
            # The checkpoint lacks what a running cell has done so far, and loading it would undo that.
            draft = saves.draft(names)
            # Should this Ray die before the next save, its refs must not pass for the old ones of the same ids.
            saves.prefetcher.note_cluster()
            restored = restoring.load(
                self.folder, draft, self._namespace, names, None, self._hang_s, changed_classes=(), reconnecting=True
            )
            self._kept.reconnected(restored.handles)
            saves.read_everything_next()
            return self._describe_reconnection(restored.report)

    def hand_over(self, successor: "Checkpointer") -> None:
        """Close, and give the kept actors, the exclusions and the inclusions to a later run of the same kernel."""
        successor.include(self.included)
        successor.exclude(self.excluded)
        self._kept.hand_over(successor._kept)
        self.close()

    def close(self) -> None:
        """Stop saving, and end the kept actors. A save that has begun goes on by itself."""
        self._closed = True
        self._wake.set()
        self._kept.close()
        store.release(self.folder)

    def _start_save(self, cell: Cell, text: str) -> None:
        """Start a save that reads what `text` names, and what going back has changed."""
        put_back, self._put_back = self._put_back, set()
        self._saves.after_cell(cell, "\n".join([text, *put_back]))

    def _inherit_choices(self, checkpoint: Checkpoint) -> None:
        """Take over what the kernel that made `checkpoint` had excluded, included and imported."""
        saves = self._saves
        saves.included |= set(checkpoint.environment.get("included", ())) - saves.excluded
        saves.excluded |= checkpoint.excluded()
        saves.excluded -= saves.included
        saves.modules.update(checkpoint.environment.get("submodules", ()))

    def _describe_reconnection(self, report: RestoreReport) -> str | None:
        lost: dict[str, list[str]] = {}
        for variable in report.lost:
            if variable.type == "ObjectRef" and objects.connected_ray():
                # Left as it is, it could read whatever comes to have its id in the new cluster.
                self._namespace[variable.name] = objects.put_loss(variable.reason)
            reason = "its actor has ended" if variable.reason == actors.PLAIN_ACTOR else variable.reason
            lost.setdefault(reason, []).append(variable.name)
        back = [variable.name for variable in report.restored]
        lines = [f"Put back into Ray: {listed(back)}."] if back else []
        lines += [f"Lost: {listed(names)}: {reason}." for reason, names in lost.items()]
        lines += [f"`{variable.name}`: {variable.caveat}" for variable in report.restored if variable.caveat]
        return "\n".join(lines + report.notes) or None

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:  # No fault in saving may reach the user's cell.
            log_error(_log, "saving", error)
            self._saves.fail(save_process.problem(error))

    def _work_between_cells(self) -> None:
        """Clear up after writers, and start the saves that an idle kernel makes."""
        saves = self._saves
        pause_s: float | None = None
        while saves.processes or not self._closed:
            self._wake.wait(pause_s)
            self._wake.clear()
            pause_s = None
            with self._lock, self._reporting():
                saves.collect()
                if saves.processes:
                    pause_s = _WRITER_POLL_S
                elif self._idle_since is not None and not (self._closed or self._ray_leaving):
                    pause_s = self._idle_since + _IDLE_AFTER_S - time.monotonic()
                    pause_s = pause_s if pause_s > 0 else saves.work_while_idle()

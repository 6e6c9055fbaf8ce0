"""The service that lets variables which hold unfinished tasks, actors or placement groups survive a crash."""

from pathlib import Path
from typing import Any

from ray_notebook.checkpoints.running_work import Keeping, RunningWork
from ray_notebook.cluster import kept_work
from ray_notebook.cluster.options import StartOptions
from ray_notebook.driver import hold
from ray_notebook.engine import no_replay
from ray_notebook.recovery.exit_cause import ending_of
from ray_notebook.recovery.replay import was_lost
from ray_notebook.recovery.runs import Run
from ray_notebook.recovery.services import KernelParts, KernelService


class RunningValues(KernelService):
    """Connects the checkpoints' `RunningWork` to the options, the cells and the supervisor."""

    def __init__(self, kernel: KernelParts) -> None:
        super().__init__(kernel)
        self._saves = self._replay = self._keep_actors = False
        self._work = RunningWork(
            Keeping(
                run_folder=self._run_folder,
                replays=self._replays,
                keeps_actors=lambda: self._keep_actors and hold.is_held(),
                claim=lambda ids: kept_work.claim(kernel.cluster(), ids),
                release=lambda ids: kept_work.release(kernel.cluster(), ids),
            )
        )

    def configure(self, options: StartOptions) -> None:
        """Apply `--no-state`, `--no-replay` and `--no-keep-actors`."""
        self._saves, self._replay = not options.no_state, not options.no_replay
        self._keep_actors = options.keep_actors is not False
        self._work.record(self._saves)

    def ray_connected(self, *, ray_died: bool) -> None:
        """Note whether Ray died, and start recording calls, unless nothing is saved."""
        self._work.resubmits_on_reconnecting = self._replay and ray_died
        self._work.calls.clear()
        self._work.record(self._saves)

    def cell_finished(self, cell: Any, error: BaseException | None) -> None:
        """Drop the records of the tasks that have finished."""
        self._work.calls.sweep()

    def before_restore(self, source: Run) -> None:
        """Allow the restore to submit unfinished tasks again, if `source` crashed or lost its machine."""
        if self._replay and not source.is_live() and was_lost(source, ending_of(source)):
            self._work.crashed_runs.add(source.folder.absolute())
        else:
            self._work.crashed_runs.discard(source.folder.absolute())

    def close(self) -> None:
        """Remove the hooks, and give up the claims on actors and placement groups."""
        self._work.close()

    def _run_folder(self) -> Path | None:
        run = self.kernel.autosave.run
        return run.folder.absolute() if run else None

    def _replays(self, function: Any) -> bool:
        return self._replay and not no_replay.is_marked(function)

"""A TuneController subclass that calls our hooks on each step of Tune's loop.

Tune still starts, stops and schedules every trial. Ray 2.52 to 2.61 have no setting for the controller's class, so
`using_hooks` patches it.
"""

import contextlib
import copy
import importlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Protocol

import ray
from ray.tune.execution.tune_controller import TuneController
from ray.tune.schedulers import FIFOScheduler

from ray_notebook.engine import compat
from ray_notebook.host.patches import Patches
from ray_notebook.host.suppressed import logged

_log = logging.getLogger(__name__)


class LoopHooks(Protocol):
    """The calls that a `HookedController` makes as an experiment runs. All are made on the thread that runs Tune."""

    def begin(self, loop: "HookedController", spec: dict[str, Any]) -> None:
        """Prepare the experiment, before Tune creates any trial."""

    def added(self, trial: Any) -> None:
        """Note a trial that Tune has added."""

    def touched(self, trial: Any) -> None:
        """Note that a trial's state has changed."""

    def reported(self, trial: Any) -> None:
        """Note a result that Tune has processed."""

    def checkpointed(self, trial: Any, saved: Any) -> None:
        """Note a trial's new checkpoint, before Tune deletes an older one."""

    def failed(self, trial: Any, error: Exception) -> None:
        """Note a trial's error, before Tune decides whether to retry it."""

    def idle(self) -> None:
        """Wait briefly, because Tune has no trial to run and the searcher has given none."""

    def settle(self) -> None:
        """Act after Tune has asked for actors, and before it waits for the next event."""

    def stepped(self) -> None:
        """Act at the end of one step of the loop."""

    def close(self) -> None:
        """Finish, before Tune marks the running trials as terminated."""


class HookedController(TuneController):  # type: ignore[misc]
    """Tune's controller, which also calls `LoopHooks` and gives them access to its private state."""

    # Slots stay out of the state that Tune saves.
    __slots__ = ("_hooks", "_kept", "at_once")
    # These attributes are Tune's.
    _max_pending_trials: Any
    _placeholder_resolvers: Any
    _scheduler_alg: Any
    _search_alg: Any

    def __init__(self, hooks: LoopHooks, **arguments: Any) -> None:
        self._hooks = hooks
        self._kept: tuple[Any, int] = (None, 0)
        self.at_once: int | None = None
        """The user's limit on concurrent trials. Tune applies it only to new trials, and not to restored ones."""
        super().__init__(**arguments)

    def setup_experiments(self, experiments: list[Any], total_num_samples: int) -> None:
        """Call the `begin` hook, let Tune set up the experiment, and save Tune's state once."""
        # The hooks record each checkpoint, so `num_to_keep` need not force a save of everything.
        self._checkpoint_manager._sync_every_n_trial_checkpoints = None
        self._hooks.begin(self, experiments[0].spec)
        super().setup_experiments(experiments, total_num_samples)
        self.checkpoint(force=True, wait=True)

    def add_trial(self, trial: Any) -> None:
        """Add a trial as Tune does, and call the `added` hook."""
        super().add_trial(trial)
        # Tune's table in a notebook raises for a trial that has no folder yet, as one that waits for its turn.
        if not trial.relative_logdir:
            trial.init_local_path()
        self._hooks.added(trial)

    def step(self) -> None:
        """Run one step of Tune's loop, and call the `stepped` hook."""
        super().step()
        self._hooks.stepped()

    def cleanup(self) -> None:
        """Call the `close` hook, and then let Tune stop its trials if Ray is still connected."""
        self._hooks.close()  # First, for Tune now marks each running trial as terminated.
        if ray.is_initialized():
            self.keep_actors(None, 0)
            super().cleanup()

    def _update_trial_queue(self, blocking: bool = False, timeout: int = 600) -> bool:
        """Ask for a trial without blocking. Tune would block for ten minutes and ignore interrupts."""
        added = bool(super()._update_trial_queue(blocking=False))
        if blocking and not added:
            self._hooks.idle()
        return added

    def _maybe_add_actors(self) -> None:
        most = self._max_pending_trials
        if self.at_once is None:
            super()._maybe_add_actors()
        elif (room := self.at_once - len(self._trial_to_actor)) > 0:
            self._max_pending_trials = min(most, self._actor_manager.num_pending_actors + room)
            super()._maybe_add_actors()
            self._max_pending_trials = most
        else:
            for trial in list(self._staged_trials):
                self._maybe_reuse_cached_actor(trial)
        self._hooks.settle()

    def _mark_trial_to_checkpoint(self, trial: Any) -> None:
        super()._mark_trial_to_checkpoint(trial)
        self._hooks.touched(trial)

    def _process_trial_result(self, trial: Any, result: dict[str, Any]) -> Any:
        decision = super()._process_trial_result(trial, result)
        self._hooks.reported(trial)
        return decision

    def _process_trial_save(self, trial: Any, checkpoint_value: Any) -> None:
        if checkpoint_value.checkpoint:  # First, for Tune may now delete the checkpoint before it.
            self._hooks.checkpointed(trial, checkpoint_value)
        super()._process_trial_save(trial, checkpoint_value)

    def _process_trial_failure(self, trial: Any, exception: Exception) -> None:
        self._hooks.failed(trial, exception)
        super()._process_trial_failure(trial, exception)

    # The rest is for the hooks to call.

    @property
    def staging_path(self) -> str:
        """Return the local folder in which Tune writes files before it copies them to storage."""
        return str(self._storage.experiment_driver_staging_path)

    @property
    def for_scheduler(self) -> Any:
        """Return the restricted view of the controller that Tune passes to schedulers."""
        return self._wrapped()

    def count_trials(self) -> tuple[int, int, int]:
        """Return how many trials run, how many are pending, and how many of those only wait for an actor to change."""
        running, pending = len(self._running_trials), len(self._pending_trials)
        changing = self._actor_manager.num_live_actors - running - self._actor_cache.num_cached_objects
        return running, pending, max(0, min(pending, changing))

    def search_with(self, algorithm: Any) -> None:
        """Take trials from an algorithm that itself decides how many are pending."""
        self._search_alg = algorithm
        self._max_pending_trials = 1_000_000

    def copy_with(self, copy_all: Callable[[], None]) -> None:
        """Replace the copying of the staging folder to storage."""

        def sync_up(*_: object) -> bool:
            copy_all()
            return True

        storage = self._checkpoint_manager._storage = copy.copy(self._storage)
        storage.syncer = SimpleNamespace(sync_up=sync_up, wait=lambda: None)

    def keep_actors(self, resources: Any, count: int) -> None:
        """Keep that many idle actors for trials that do not exist yet. Tune would keep one."""
        if self._kept[1]:
            self._actor_cache.decrease_max(*self._kept)
        self._kept = (resources, count)
        if count:
            self._actor_cache.increase_max(resources, count)

    def readmit(self, trial: Any, *, tell_scheduler: bool) -> None:
        """Add a stored trial. Its config is final, so `sample_from` must not draw again."""
        resolvers, scheduler = self._placeholder_resolvers, self._scheduler_alg
        self._placeholder_resolvers, self._scheduler_alg = None, scheduler if tell_scheduler else FIFOScheduler()
        try:
            self.add_trial(trial)
        finally:
            self._placeholder_resolvers, self._scheduler_alg = resolvers, scheduler

    def release(self) -> None:
        """End the trials' actors, which Tune leaves running after a second interrupt."""
        if ray.is_initialized():
            # The cluster may be stopping, and the error that is being raised says why.
            with logged(_log, "ending Tune's actors"):
                self._actor_manager.cleanup()


@contextlib.contextmanager
def using_hooks(hooks: LoopHooks) -> Iterator[None]:
    """Make the Tune experiment that this thread starts use a `HookedController` with `hooks`.

    Raise RayNotebookError if this Tune lacks a private name that we need.
    """
    module = importlib.import_module("ray.tune.tune")
    compat.check_and_print("tune")
    stock = module.TuneController
    thread, loops = threading.get_ident(), list[HookedController]()

    def controller(**arguments: Any) -> Any:
        if loops or threading.get_ident() != thread:
            return stock(**arguments)
        loops.append(HookedController(hooks, **arguments))
        return loops[0]

    with Patches() as patches:
        patches.attribute(module, "TuneController", controller)
        if threading.current_thread() is threading.main_thread():  # Tune leaves its handlers in place.
            for number in (signal.SIGINT, signal.SIGUSR1):
                patches.on_undo(_restorer(number))
        try:
            yield
        finally:
            for loop in loops:
                loop.release()


def _restorer(number: int) -> Callable[[], None]:
    handler = signal.getsignal(number)

    def restore() -> None:
        if handler is not None:
            signal.signal(number, handler)

    return restore

"""This module runs Tune's searcher on its own thread, so that a slow suggestion does not delay Tune's loop."""

import logging
import math
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray.tune.search import Searcher, SearchGenerator

from ray_notebook.engine.tune import learner_state
from ray_notebook.engine.tune.trial_data import TrialFactory

_RETRY_S = 0.5
_log = logging.getLogger("ray.tune")

_busy: dict[int, threading.Thread] = {}
"""The thread that uses each searcher, by the searcher's id. After an interrupt, it may still be in `suggest()`."""


def wait_until_free(searcher: Any) -> None:
    """Wait until no thread from an earlier call of `fit` is using this searcher."""
    if thread := _busy.get(id(learner_state.layers(searcher)[-1])):
        thread.join()


def how_many_ahead(slots: int, suggest_s: float, trial_s: float) -> int:
    """Return how many suggestions to prepare in advance.

    It is enough for trials that end together, and no more, because an early suggestion is based on fewer results.
    """
    return max(1, min(slots, math.ceil(3 * slots * suggest_s / max(trial_s, 0.1))))


def how_many_pending(empty_slots: int, ahead: int, cores: int | None) -> int:
    """Return how many trials should be pending. `cores` is None if they need no new process.

    Starting a process takes a core for seconds. If more start at once than there are cores, all are late. They then
    run and end together, so the cores and the slots stand idle in turn.
    """
    wanted = max(1, empty_slots + ahead)
    return wanted if cores is None else min(wanted, max(cores, ahead))


@dataclass(frozen=True)
class _Suggestion:
    """A config that waits to become a trial, with the searcher's state just after it was suggested."""

    trial_id: str
    config: dict[str, Any]
    searcher_state: dict[str, Any]


class BackgroundSearch(SearchGenerator):  # type: ignore[misc]
    """A Tune search algorithm that calls the user's searcher from one background thread.

    The methods that Tune calls never wait. They queue updates, which the searcher receives in order.
    """

    def __init__(self, searcher: Any, factory: TrialFactory, total: int, made: int, live: dict[str, int]) -> None:
        """`live` maps each trial that the searcher waits for to the last iteration that it has received."""
        self._searcher, self._factory, self._total = searcher, factory, total
        self._live, self._heard = live, dict(live)
        self._made = self._suggested = made
        self._updates: deque[Callable[[], None]] = deque()
        self._ready: deque[_Suggestion] = deque()
        self._changed = threading.Condition()
        self._wanted = 0
        self._retry_at = 0.0
        self._over = self._closed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._serve, name="ray-notebook-searcher", daemon=True)
        self.searcher_state: dict[str, Any] | None = None
        """The searcher's state just after it suggested the newest trial."""
        self.suggest_s = 0.0
        self.refused_at: int | None = None
        """How many trials were live when the searcher last suggested nothing. None once it has exceeded that."""

    def start(self) -> None:
        """Start the thread, and mark the searcher as in use."""
        _busy[id(learner_state.layers(self._searcher)[-1])] = self._thread
        self._thread.start()

    def close(self, wait_s: float | None) -> None:
        """Tell the thread to deliver the queued updates and end. Wait up to `wait_s` for that, or for ever if None."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join(wait_s)

    def want(self, count: int) -> None:
        """Set how many suggestions the thread should have ready."""
        with self._changed:
            if count != self._wanted:
                self._wanted = count
                self._changed.notify_all()

    def wait(self, timeout_s: float) -> None:
        """Wait until a suggestion is ready, for at most `timeout_s`."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready, timeout_s)

    # What Tune calls.

    @property
    def searcher(self) -> "BackgroundSearch":
        """This object itself, because BOHB's scheduler calls `searcher.on_pause` and `searcher.on_unpause`."""
        return self

    @property
    def metric(self) -> Any:
        """The name of the metric that the searcher optimises."""
        return self._searcher.metric

    @property
    def total_samples(self) -> int:
        """The most trials that the experiment may have, including those from before a resume."""
        return self._total

    def is_finished(self) -> bool:
        """Return whether no more trials will come."""
        with self._changed:
            return not self._ready and (self._over or self._made >= self._total)

    def set_finished(self) -> None:
        """Make no more trials, and drop the suggestions that are ready."""
        with self._changed:
            self._total = self._made
            self._ready.clear()

    def next_trial(self) -> Any:
        """Return a trial for the oldest ready suggestion. With none, raise the searcher's error or return None."""
        with self._changed:
            if not self._ready:
                if self._error:
                    raise self._error
                return None
            suggestion = self._ready.popleft()
            self._wanted -= 1
        trial = self._factory.suggested(suggestion.trial_id, suggestion.config, self._made + 1)
        self._made += 1
        self.searcher_state = suggestion.searcher_state
        return trial

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Queue a result for the searcher, which does not get those that it had before a resume."""

        def tell() -> None:
            iteration = result.get("training_iteration")
            if trial_id in self._heard and iteration is not None and iteration <= self._heard[trial_id]:
                return  # A resumed trial reports again the results since its checkpoint.
            self._heard.pop(trial_id, None)
            self._live[trial_id] = -1 if iteration is None else iteration
            self._searcher.on_trial_result(trial_id, result)

        self._tell(trial_id, tell)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Queue the end of a trial for the searcher."""

        def tell() -> None:
            del self._live[trial_id]
            self._retry_at = 0
            learner_state.complete(self._searcher, trial_id, result, error)

        self._tell(trial_id, tell)

    def on_pause(self, trial_id: str) -> None:
        """Queue a call of the searcher's `on_pause`."""
        self._tell(trial_id, lambda: self._searcher.on_pause(trial_id))

    def on_unpause(self, trial_id: str) -> None:
        """Queue a call of the searcher's `on_unpause`."""
        self._tell(trial_id, lambda: self._searcher.on_unpause(trial_id))

    def save_to_dir(self, *args: object, **kwargs: object) -> None:
        """Do nothing. The journal saves `searcher_state` together with the trials, so that the two agree."""

    def _tell(self, trial_id: str, tell: Callable[[], None]) -> None:
        def carefully() -> None:
            try:
                if trial_id in self._live:
                    tell()
            except Exception as error:  # If this stopped the experiment, it would stop every resume too.
                _log.warning("The searcher could not take in a result of trial %s: %r", trial_id, error)

        with self._changed:
            self._updates.append(carefully)
            self._changed.notify_all()

    # The thread.

    def _serve(self) -> None:
        try:
            while True:
                with self._changed:
                    while not (self._updates or self._closed or self._should_ask()):
                        self._changed.wait(_RETRY_S)
                    updates, self._updates, closed = self._updates, deque(), self._closed
                for tell in updates:
                    tell()
                if closed:
                    return
                if self._should_ask():
                    self._ask()
        except BaseException as error:  # Raised again in Tune's loop.
            self._error = error
        finally:
            _busy.pop(id(learner_state.layers(self._searcher)[-1]), None)

    def _should_ask(self) -> bool:
        with self._changed:
            more = not (self._over or self._closed) and self._suggested < self._total
            return more and len(self._ready) < self._wanted and time.monotonic() >= self._retry_at

    def _ask(self) -> None:
        trial_id, began = uuid.uuid4().hex[:8], time.monotonic()
        config = self._searcher.suggest(trial_id)
        if config is None:
            self.refused_at = len(self._live)
            self._retry_at = time.monotonic() + _RETRY_S
        elif config == Searcher.FINISHED:
            self._over = True
        else:
            self._live[trial_id] = -1
            self._suggested += 1
            if self.refused_at is not None and len(self._live) > self.refused_at:
                self.refused_at = None
            searcher_state = self._save_searcher()
            took_s = time.monotonic() - began
            self.suggest_s += (took_s - self.suggest_s) * (0.3 if self.suggest_s else 1)
            with self._changed:
                if self._made + len(self._ready) < self._total:
                    self._ready.append(_Suggestion(trial_id, config, searcher_state))
                self._changed.notify_all()

    def _save_searcher(self) -> dict[str, Any]:
        try:
            return {"live": dict(self._live), "saved": learner_state.save_searcher(self._searcher)}
        except Exception as error:  # A user's object.
            return {"problem": f"{type(error).__name__}: {error}"}

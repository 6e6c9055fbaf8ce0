"""This module holds the hooks that Tune's loop calls during `fit`."""

import fnmatch
import logging
import sys
import time
from collections import deque
from dataclasses import replace
from statistics import fmean
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.tune.search import SearchGenerator

from ray_notebook.engine.tune import learner_state, trial_data
from ray_notebook.engine.tune.controller import HookedController
from ray_notebook.host.suppressed import logged
from ray_notebook.host.units import plural
from ray_notebook.monitor import words
from ray_notebook.monitor.experiments import ExperimentInfo
from ray_notebook.monitor.slots import Pace
from ray_notebook.tune import _journal, _resume
from ray_notebook.tune._arguments import FitArguments
from ray_notebook.tune._background_search import BackgroundSearch, how_many_ahead, how_many_pending
from ray_notebook.tune._capacity import ClusterCapacity
from ray_notebook.tune._history import Mirror
from ray_notebook.tune._idleness import Idleness, SlotCounts
from ray_notebook.tune._progress import ExperimentProgress
from ray_notebook.tune._stored import TUNES_STATE, StoredExperiment

_log = logging.getLogger(__name__)

_POST_S = 1
_HEARTBEAT_S = 10
_SEARCHER_EXIT_S = 1


class ExperimentHooks:
    """The hooks for one call of `fit`. They restore and store trials, request suggestions and post progress."""

    def __init__(self, args: FitArguments, stored: StoredExperiment) -> None:
        self._args, self._stored = args, stored
        info = ExperimentInfo(args.name, path=args.folder.shown, resumed=bool(stored.trials))
        self.progress = ExperimentProgress(replace(info, metric=args.metric, mode=args.mode), stored.progress)
        self.finished = False
        self._open = self._announced = False
        self._capacity, self._idleness = ClusterCapacity(), Idleness()
        self._search: BackgroundSearch | None = None
        self._searcher: Any = None
        self._request: Any = None
        """The resources of the newest trial."""
        self._uniform = True
        self._warned: set[str] = set()
        self._running_since: dict[str, float] = {}
        self._durations: deque[float] = deque(maxlen=20)
        self._posted_at = self._beat_at = 0.0

    def begin(self, loop: HookedController, spec: dict[str, Any]) -> None:
        """Restore the stored searcher, trials and callbacks, and tell the user whether this is a start or a resume."""
        self._loop, args, stored = loop, self._args, self._stored
        mirror = Mirror(loop.staging_path, args.folder)
        self._journal = _journal.Journal(stored.store, mirror, self._warn)
        if args.folder.local:
            loop.copy_with(lambda: self._copy_all(mirror))
        algorithm, factory = loop.search_alg, trial_data.TrialFactory(spec)
        self._total = algorithm.total_samples
        loop.at_once = learner_state.limit_of(algorithm)
        searcher_state = _journal.read(stored.store, "searcher") or {}
        live = searcher_state.get("live", {})
        if isinstance(algorithm, SearchGenerator):
            self._searcher = algorithm.searcher
            if "saved" in searcher_state:
                _resume.restore_searcher(self._searcher, searcher_state, args.folder)
            self._search = BackgroundSearch(self._searcher, factory, self._total, len(stored.trials), live)
            loop.search_with(self._search)
        else:
            learner_state.skip_variants(algorithm, len(stored.trials), args.seed(stored.experiment))
        for each in stored.trials:
            continues = stored.continues(each, args.retry_failed)
            trial, rows = _resume.restore_trial(loop, factory, args.folder, self._journal, each, continues)
            _resume.replay_results(loop, args.run_config.stop, trial, rows, each.record["bracket"])
            if self._search and each.id in live:
                _resume.update_searcher(self._search, trial, rows)
        states = _journal.read(stored.store, "callbacks") or {}
        for key, callback in self._callbacks().items():
            if states.get(key):
                callback.set_state(states[key])
        args.save_experiment(stored, finished=False)
        args.say(self._opening(searcher_state))
        self._open = True
        if self._search:
            self._search.start()

    def _opening(self, searcher_state: dict[str, Any]) -> str:
        args, scheduler = self._args, self._loop.scheduler_alg
        if not self._stored.trials:
            return " ".join([f'Starting "{args.name}" in {args.folder.shown}.', *self._stored.notes])
        lines = [f'Resuming "{args.name}" from {args.folder.shown}.', *self._stored.notes]
        lines.append(_resume.describe_kept(self._loop.get_trials(), self._total))
        learners = {args.searcher_name: "saved" in searcher_state} if self._search else {}
        if learner_state.learns(scheduler):
            learners[type(scheduler).__name__] = learner_state.can_relearn(scheduler)
        if names := [str(name) for name, kept in learners.items() if kept]:
            verb = words.verb(len(names), "keeps what it", "keep what they")
            lines.append(f"{words.listing(names)} {verb} had learned.")
        lines += [
            f"{name} cannot keep what it had learned, and starts afresh." for name in learners if name not in names
        ]
        return "\n".join(lines)

    # The hooks that Tune's loop calls as it runs.

    def added(self, trial: Any) -> None:
        """Check a new trial's resources, and add it and the searcher's state to the journal."""
        if not trial.is_finished():
            request = trial.placement_group_factory
            self._capacity.check_pinned_nodes(request)
            self._uniform &= self._request is None or request == self._request
            self._request = request
        self._journal.add(trial, learner_state.bracket_of(self._loop.scheduler_alg, trial))
        if self._search and (searcher_state := self._search.searcher_state):
            self._journal.put("searcher", searcher_state)
            if "problem" in searcher_state:
                self._warn(
                    f"{self._args.searcher_name} cannot be saved, so a resume would start it afresh: "
                    f"{searcher_state['problem']}. Give it save() and restore()."
                )

    def touched(self, trial: Any) -> None:
        """Mark a trial as changed in the journal, and measure how long it runs."""
        self._journal.touch(trial)
        if trial.status == "RUNNING":
            self._running_since.setdefault(trial.trial_id, time.monotonic())
        elif (since := self._running_since.pop(trial.trial_id, None)) is not None:
            self._durations.append(time.monotonic() - since)

    def reported(self, trial: Any) -> None:
        """Update the best value from the trial's new result."""
        self.progress.see(trial)

    def checkpointed(self, trial: Any, saved: Any) -> None:
        """Store a trial's new checkpoint at once, before Tune can delete the previous one."""
        if self._open:
            self._journal.checkpoint(trial, saved)
            self.settle()

    def failed(self, trial: Any, error: Exception) -> None:
        """Note a trial's error, and whether its process or node died."""
        self._journal.note_failure(trial, lost=isinstance(error, RayError) and not isinstance(error, RayTaskError))
        self.progress.failed(trial, error)

    def idle(self) -> None:
        """Wait up to 0.1 s for a suggestion, while Tune has no trial to run."""
        if self._search:
            self._search.wait(0.1)
        else:
            time.sleep(0.1)

    def settle(self, *, heartbeat: bool = False) -> None:
        """Commit the journal if a trial has changed. With `heartbeat`, commit anyway, to store the elapsed time."""
        if self._open and (self._journal.collect() or heartbeat):
            self._journal.put("progress", self.progress.saved())
            self._journal.commit()

    def stepped(self) -> None:
        """After a step of Tune's loop, store changes, request suggestions, count empty slots and post progress."""
        now = time.monotonic()
        heartbeat = now - self._beat_at > _HEARTBEAT_S
        if heartbeat:
            self._beat_at = now
            self._save_callbacks()
        self.settle(heartbeat=heartbeat)
        slots = self._capacity.slots(self._request) if self._request else None
        running, pending, changing = self._loop.count_trials()
        more = not self._loop.search_alg.is_finished()
        max_pending = self._request_suggestions(self._search, slots, running, pending, more) if self._search else None
        if slots:
            refused_at = self._search.refused_at if self._search else None
            limit, warm = self._loop.at_once, bool(self._durations)
            counts = SlotCounts(slots, running, pending, changing, more, limit, refused_at, warm, max_pending)
            self._idleness.see(counts, now)
        if slots is not None and not self._announced:
            self._announced = True
            room = f"room for {plural(slots, 'trial')} at once" if slots else "no room for a trial yet"
            self._args.say(f"The cluster has {room}, at {words.amounts(self._request.required_resources)} each.")
        if now - self._posted_at > _POST_S:
            self._posted_at = now
            self._update(slots)
            self.progress.post(self._pace(more or pending > 0) if slots else None)

    def close(self) -> None:
        """Store the final state and end the searcher's thread, before Tune stops the running trials."""
        if not self._open:
            return
        self._save_callbacks()
        self.settle(heartbeat=True)
        self._open = False
        self._update(self.progress.info.slots)
        self.finished = self._loop.is_finished()
        if self._search:
            self._search.close(None if self.finished else _SEARCHER_EXIT_S)

    def abandon(self) -> None:
        """Stop storing and searching, after an error or an interrupt that may have come in the middle of a step."""
        self._open = False
        if self._search:
            self._search.close(0)

    def _request_suggestions(
        self, search: BackgroundSearch, slots: int | None, running: int, pending: int, more: bool
    ) -> int:
        """Ask the searcher for the trials that are missing, and return how many should be pending."""
        reuse = self._args.tune_config.reuse_actors
        wanted = 1  # Always keep one trial pending, because its demand is what adds workers.
        if slots:
            ahead = how_many_ahead(slots, search.suggest_s, self._trial_s())
            wanted = how_many_pending(slots - running, ahead, None if reuse else self._capacity.cores)
        elif slots is None and self._request:
            wanted = self._loop.at_once or 1
        search.want(wanted - pending)
        if reuse:
            coming = min(slots or 1, search.refused_at or slots or 1) - running if more and self._uniform else -1
            self._loop.keep_actors(self._request, max(0, coming + 1) if self._request else 0)
        return wanted

    def _trial_s(self) -> float:
        if self._durations:
            return fmean(self._durations)
        return time.monotonic() - min(self._running_since.values(), default=time.monotonic())

    def _update(self, slots: int | None) -> None:
        trials = self._loop.get_trials()
        self.progress.update(
            trials,
            planned=max(self._total, len(trials)) if self._total < sys.maxsize else None,
            slots=slots,
            resources=self._request.required_resources if self._request else {},
        )

    def _pace(self, more: bool) -> Pace:
        search, tune_config = self._search, self._args.tune_config
        by_hand = "ConcurrencyLimiter" if search else "max_concurrent"
        return Pace(
            # For trials of several sizes the count of slots is rough, and only a cap is certain.
            idle={c: n for c, n in self._idleness.means().items() if self._uniform or c in ("limit", "searcher")},
            more=more,
            limit=self._loop.at_once,
            limiter="max_concurrent_trials" if tune_config.max_concurrent_trials == self._loop.at_once else by_hand,
            searcher=self._args.searcher_name if search else None,
            batches=any(getattr(layer, "batch", None) is True for layer in learner_state.layers(self._searcher)),
            ax=learner_state.is_ax(self._searcher),
            refused_at=search.refused_at if search else None,
            suggest_s=search.suggest_s if search else 0,
            reuse=bool(tune_config.reuse_actors),
            bundles=tuple(self._request.bundles) if self._uniform else (),
            strategy=self._request.strategy,
        )

    def _callbacks(self) -> dict[str, Any]:
        return {f"{n}/{type(each).__name__}": each for n, each in enumerate(self._args.run_config.callbacks or ())}

    def _save_callbacks(self) -> None:
        if states := {key: state for key, each in self._callbacks().items() if (state := each.get_state())}:
            self._journal.put("callbacks", states)

    def _copy_all(self, mirror: Mirror) -> None:
        folder, current = self._args.folder, self._loop.experiment_state_file_name
        # The journal meets the same fault, and warns the user.
        with logged(_log, "copying Tune's staging folder", OSError):
            mirror.tree()
            # Tune (Ray 2.52 to 2.61) reads the file whose dated name sorts last, and clocks differ between machines.
            for name in set(fnmatch.filter(folder.names(), TUNES_STATE)) - {current}:
                folder.delete(name)

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            print(text, file=sys.stderr, flush=True)

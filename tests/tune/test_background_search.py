"""The searcher's thread, and what searchers and schedulers keep."""

import copy
import pickle
import threading
from types import SimpleNamespace

import pytest
from ray import tune
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher
from ray.tune.search.optuna import OptunaSearch

from ray_notebook.engine.tune import learner_state
from ray_notebook.tune._background_search import BackgroundSearch, how_many_ahead, how_many_pending
from support.waiting import wait_for

MAKER = SimpleNamespace(suggested=lambda trial_id, config, number: (trial_id, config))


class Counting(Searcher):
    """It has no `save`."""

    def __init__(self, most=100):
        super().__init__("loss", "min")
        self.count, self.most, self.heard = 0, most, []

    def suggest(self, trial_id):
        self.count += 1
        return {"n": self.count} if self.count <= self.most else Searcher.FINISHED

    def on_trial_result(self, trial_id, result):
        self.heard.append(result["training_iteration"])

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.heard.append(result["loss"])


@pytest.fixture
def start_search():
    searches = []

    def start(searcher, total=100, live=None):
        searches.append(BackgroundSearch(searcher, MAKER, total, len(live or ()), live or {}))
        searches[-1].start()
        return searches[-1]

    yield start
    for search in searches:
        search.close(None)


def take(search, count):
    search.want(count)
    return [wait_for(search.next_trial) for _ in range(count)]


def test_tune_never_waits_for_a_suggestion_and_gets_no_more_than_it_wants(start_search):
    thinking, answer = threading.Event(), threading.Event()

    class Slow(Counting):
        def suggest(self, trial_id):
            thinking.set()
            answer.wait(60)
            return super().suggest(trial_id)

    searcher = Slow()
    search = start_search(searcher, live={"old": -1})
    search.want(3)
    assert thinking.wait(60)
    search.on_trial_complete("old", {"loss": "told"})
    assert search.next_trial() is None and searcher.heard == []
    answer.set()
    assert [config["n"] for _, config in take(search, 3)] == [1, 2, 3]
    search.close(None)
    assert (searcher.count, searcher.heard) == (3, ["told"])


@pytest.mark.parametrize(("most", "total"), [(2, 100), (100, 2)])
def test_it_finishes_with_the_searcher_or_the_samples(start_search, most, total):
    search = start_search(Counting(most), total)
    search.want(50)
    assert len([wait_for(search.next_trial) for _ in range(2)]) == 2
    wait_for(search.is_finished)
    assert search.next_trial() is None


def test_a_cap_is_noticed_and_asked_past_when_a_trial_ends(start_search):
    search = start_search(ConcurrencyLimiter(Counting(), 2))
    (first, _), _ = take(search, 2)
    search.want(1)
    wait_for(lambda: search.refused_at == 2)
    search.on_trial_complete(first, {"loss": 1})
    assert wait_for(search.next_trial)[1] == {"n": 3}


def test_a_resumed_trial_is_not_heard_twice_and_one_bad_result_stops_nothing(start_search):
    searcher = Counting()
    search = start_search(searcher, live={"a": 5, "b": -1})
    search.on_trial_complete("b", {})
    for iteration in (5, 6):
        search.on_trial_result("a", {"training_iteration": iteration})
    for trial_id in ("a", "a", "unknown"):
        search.on_trial_complete(trial_id, {"loss": "end"})
    search.close(None)
    assert searcher.heard == [6, "end"]


def test_an_error_in_suggest_reaches_tune(start_search):
    search = start_search(Searcher())
    with pytest.raises(NotImplementedError):
        take(search, 1)


def test_a_searcher_that_cannot_be_saved_still_serves(start_search):
    searcher = Counting()
    searcher.lock = threading.Lock()
    search = start_search(searcher)
    take(search, 1)
    assert "lock" in search.searcher_state["problem"]


def optuna(by_run=False):
    space = (lambda trial: {"y": trial.suggest_float("x", 0, 1)}) if by_run else {"x": tune.uniform(0, 1)}
    return OptunaSearch(space, "loss", "min", seed=1)


@pytest.mark.parametrize("make", [Counting, optuna, lambda: optuna(by_run=True), lambda: Repeater(optuna(), 2)])
def test_a_restored_searcher_goes_on_as_the_first_would_have(start_search, make):
    search = start_search(make())
    take(search, 3)
    searcher_state = pickle.loads(pickle.dumps(search.searcher_state))
    restored = ConcurrencyLimiter(make(), 5)
    learner_state.restore_searcher(restored, searcher_state["saved"], searcher_state["live"])
    assert len(restored.live_trials) == 3
    expected = [config for _, config in take(search, 2)]
    assert [config for _, config in take(start_search(restored, live=searcher_state["live"]), 2)] == expected


def test_used_objects_are_put_back_and_so_are_their_copies():
    searcher, generator = ConcurrencyLimiter(Counting(), 2), BasicVariantGenerator()
    for each in (searcher, generator):
        learner_state.rewind(each)
    searcher.suggest("a")
    generator.set_finished()
    searcher = copy.deepcopy(searcher)
    searcher.max_concurrent = 7
    for each in (searcher, generator):
        learner_state.rewind(each)
    assert (searcher.searcher.count, searcher.live_trials, searcher.max_concurrent) == (0, set(), 7)
    assert not generator.is_finished()


class Trial:
    def __init__(self, trial_id, status="RUNNING"):
        self.trial_id, self.status = trial_id, status


@pytest.mark.parametrize(
    "make",
    [
        lambda: tune.schedulers.ASHAScheduler(metric="loss", mode="min", max_t=9, grace_period=2),
        lambda: tune.schedulers.MedianStoppingRule("training_iteration", "loss", "min", grace_period=2),
    ],
)
def test_a_scheduler_that_has_relearned_stops_a_bad_trial_that_a_fresh_one_lets_go_on(make):
    def verdict(scheduler):
        scheduler.on_trial_add(None, bad := Trial("bad"))
        controller = SimpleNamespace(get_live_trials=list, get_trials=list)
        return scheduler.on_trial_result(controller, bad, {"training_iteration": 2, "loss": 9.0})

    taught = make()
    for name in "abc":
        taught.on_trial_add(None, trial := Trial(name, "TERMINATED"))
        rows = [{"training_iteration": step, "loss": loss} for step, loss in enumerate(["null", 1.0, 1.0], 1)]
        learner_state.relearn(taught, None, trial, rows, None)
    assert (verdict(make()), verdict(taught)) == ("CONTINUE", "STOP")


def test_only_slow_suggestions_are_asked_for_far_ahead():
    assert [how_many_ahead(6, suggest_s, trial_s=10) for suggest_s in (0, 0.02, 1.5, 60)] == [1, 1, 3, 6]


@pytest.mark.parametrize(
    ("empty_slots", "ahead", "cores", "pending"),
    [(6, 1, 2, 2), (6, 1, 48, 7), (6, 1, None, 7), (0, 1, 2, 1), (-2, 1, 2, 1), (0, 3, 2, 3)],
)
def test_no_more_new_processes_start_at_once_than_there_are_cores(empty_slots, ahead, cores, pending):
    assert how_many_pending(empty_slots, ahead, cores) == pending

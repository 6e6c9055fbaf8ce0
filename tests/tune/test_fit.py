"""`fit` in a notebook, on a real cluster."""

import shutil
from types import SimpleNamespace

import pytest

from support import tuning
from support.tuning import RESUMED, WHOLE
from support.waiting import wait_for

FIT = """
def fit(name, trainable=function, space=None, where="results", retry_failed=False, run={}, **options):
    options = {"metric": "loss", "mode": "min", "reuse_actors": True} | options
    return ray_notebook.tune.fit(
        trainable,
        name=name,
        param_space={"x": tune.uniform(0, 1)} if space is None else space,
        tune_config=tune.TuneConfig(**options),
        run_config=tune.RunConfig(storage_path=where, **{"verbose": 0} | run),
        retry_failed=retry_failed,
    )
"""


@pytest.fixture(scope="module")
def notebook(shared):
    kernel = shared.kernel("--quiet --no-state")
    kernel.run(tuning.CODE + FIT)
    return kernel


@pytest.fixture
def notes(shared):
    return tuning.Notes(shared.work)


def shown(shared, name, state):
    def experiment():
        return next((e for e in shared.status()["experiments"] if (e["name"], e["state"]) == (name, state)), None)

    return wait_for(experiment)


def interrupted(notebook, notes, cell, first, held):
    notes.hold_from(first)
    request = notebook.send(cell)

    def check():
        assert not notebook.so_far(request).error, notebook.so_far(request).traceback

    notes.wait_until_held(held, check)
    notebook.interrupt()
    wait_for(lambda: "Stop signal received" in notebook.so_far(request).text)
    # Released any sooner, a trial might be heard from again.
    result = notebook.result(request)
    notes.release()
    assert result.error.startswith("KeyboardInterrupt") and "Call fit again to resume it" in result.text
    return result


SEARCH = """
import signal
from ray.tune.search.optuna import OptunaSearch
searcher = OptunaSearch(seed=3)
asha = tune.schedulers.ASHAScheduler(max_t=8, grace_period=7)
before = signal.getsignal(signal.SIGUSR1)
def search(where, num_samples=5, **more):
    return fit("search", where=where, search_alg=searcher, scheduler=asha, num_samples=num_samples, **more)
"""


@pytest.fixture(scope="module")
def search(shared, notebook):
    """One search that is interrupted, moved, damaged and resumed with the same objects. Its results are `resumed`.

    A later `fit` resets the searcher and the scheduler and replaces the view, so those are read here.
    """
    notes, seen = tuning.Notes(shared.work), SimpleNamespace()
    notebook.run(SEARCH)
    seen.first_text = interrupted(notebook, notes, "search('first')", first=2, held=2).text
    seen.first_view = shown(shared, "search", "interrupted")

    shutil.move(shared.work / "first", shared.work / "moved")
    (seen.damaged,) = (shared.work / "moved" / "search").glob("experiment_state-*.json")
    seen.damaged.write_bytes(seen.damaged.read_bytes()[:500])
    seen.text = notebook.run("resumed = search('moved')").text
    seen.view = shown(shared, "search", "finished")
    seen.steps = notes.steps()
    seen.searcher_states = notebook.value("[t.state.name for t in searcher._ot_study.trials]")
    seen.rung = notebook.value("sorted(asha._brackets[0]._rungs[-1][1])")
    return seen


def test_an_interrupted_search_says_how_it_started_and_shows_what_it_did(search):
    assert 'Starting "search"' in search.first_text and "room for 2 trials at once, at 1 CPU each" in search.first_text
    view = search.first_view
    assert (view["counts"]["finished"], view["slots"], view["slots_used"], view["planned"]) == (2, 2, 0, 5)


def test_a_resume_says_what_was_damaged_and_what_it_kept(search):
    text = search.text
    assert 'Resuming "search"' in text and f"{search.damaged.name} is damaged. Using the last good copy" in text
    assert "Kept 2 finished trials. 2 go on from checkpoints at iterations 4 and 4. 1 is yet to start." in text
    assert "OptunaSearch and AsyncHyperBandScheduler keep what they had learned." in text


def test_a_resume_in_a_moved_folder_repeats_only_the_steps_after_each_checkpoint(shared, notebook, search):
    steps = search.steps
    assert list(steps.values())[:2] in ([WHOLE, WHOLE], [WHOLE[:7], WHOLE], [WHOLE, WHOLE[:7]])
    assert [each[:9] for each in list(steps.values())[2:4]] == [RESUMED[:9]] * 2
    assert notebook.value("histories(resumed)") == {trial: sorted(set(each)) for trial, each in steps.items()}
    assert not (shared.work / "first").exists()


def test_the_searcher_and_the_scheduler_know_each_trial_once_after_a_resume(notebook, search):
    assert search.searcher_states == ["COMPLETE"] * 5
    assert notebook.value("len({result.config['x'] for result in resumed})") == 5
    assert search.rung == sorted(search.steps)


def test_the_view_of_a_resumed_search_has_all_its_trials_and_the_best_value(notebook, search):
    view = search.view
    assert view["resumed"] and view["counts"] == {"finished": 5}
    assert view["best"][-1]["value"] == notebook.value("resumed.get_best_result().metrics['loss']")
    assert {trial["id"] for trial in view["trials"]} == set(search.steps)
    assert view["trials"][0]["config"].startswith("x=0.")


def test_a_finished_search_returns_the_same_results_and_runs_nothing(notebook, search, notes):
    assert "has already finished, so nothing was run: 5 trials" in notebook.run("again = search('moved')").text
    assert notebook.value("type(again) is tune.ResultGrid and histories(again) == histories(resumed)")
    same = "[(r.config, r.metrics, r.path, r.checkpoint.path, len(r.best_checkpoints)) for r in {}]"
    assert notebook.value(f"{same.format('again')} == {same.format('resumed')}")
    assert notes.steps() == {}


def test_a_plain_tuner_reads_the_results_of_a_resumed_search(notebook, search, notes):
    assert notebook.value("len(tune.Tuner.restore(os.path.abspath('moved/search'), function).get_results())") == 5
    assert notes.steps() == {}


def test_a_changed_search_space_is_refused(notebook, search, notes):
    changed = notebook.run("search('moved', space={'x': tune.uniform(0, 2)})", check=False).error
    assert "param_space['x'] was Float(0, 1, Uniform) and is now Float(0, 2, Uniform)" in changed
    assert notes.steps() == {}


def test_fit_leaves_tunes_controller_and_the_signal_handlers_as_they_were(notebook, search):
    assert notebook.value("signal.getsignal(signal.SIGUSR1) == before")
    assert notebook.value("__import__('sys').modules['ray.tune.tune'].TuneController.__name__") == "TuneController"


def test_failed_trials_run_again_only_when_asked_and_more_samples_extend_a_grid(shared, notebook):
    notebook.run("""
def fragile(config):
    if config["n"] == 1 and os.path.exists(NOTES + "/broken"):
        raise ValueError("a typo")
    return {"loss": config["drawn"]}
import random
space = {"n": tune.grid_search([0, 1]), "drawn": tune.sample_from(lambda _: random.random())}
os.makedirs(NOTES, exist_ok=True); open(NOTES + "/broken", "w").close()
""")
    options = "'grid', fragile, space, max_concurrent_trials=1"
    assert "2 trials, of which 1 failed" in notebook.run(f"first = fit({options})").text
    assert [t["error"] for t in shown(shared, "grid", "finished")["trials"] if t["error"]] == ["ValueError: a typo"]
    notebook.run("os.remove(NOTES + '/broken')")
    assert "nothing was run" in notebook.run(f"grid = fit({options})").text
    assert "a typo" in notebook.value("str(grid.errors[0])")
    # The table is drawn while a new trial waits behind the one that is retried.
    options += ", run={'verbose': 1, 'progress_reporter': tune.JupyterNotebookReporter(max_report_frequency=0)}"
    assert "4 trials." in notebook.run(f"grid = fit({options}, num_samples=2, retry_failed=True)").text
    assert notebook.value("[result.config['n'] for result in grid]") == [0, 1, 0, 1]
    assert notebook.value("[result.config for result in grid][:2] == [result.config for result in first]")
    assert notebook.value("[result.metrics['loss'] == result.config['drawn'] for result in grid]") == [True] * 4


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("fit('a', space={'data': {'train': [ray.put(1)]}})", "param_space['data']['train'] holds an ObjectRef"),
        ("fit('a', space={'data': tune.choice([ray.put(1)])})", "tune.with_parameters"),
        ("fit('b', tune.with_resources(lambda c: 1, {'cpu': 1, 'node:192.0.2.1': 0.1}))", "no live node has that"),
        ("fit('../a')", "cannot be a folder's"),
        ("fit(None)", 'needs name="..."'),
        ("fit('a', run={'name': 'b'})", "Give only one"),
        ("fit('a', 3)", "must be a function"),
        ("fit('a', space=[1])", "must be a dict"),
        ("fit('a', type('Old', (tune.Trainable,), {}))", "needs Old.reset_config"),
        ("fit('a', where='/proc/none')", "Cannot write in /proc/none/a"),
        ("ray_notebook.tune.fit(function, 'a', tune_config={})", "must be a ray.tune.TuneConfig"),
    ],
)
def test_what_cannot_work_is_refused_beforehand(notebook, notes, call, reason):
    error = notebook.run(call, check=False).error
    assert error.startswith("RayNotebookError") and reason in error
    assert notes.steps() == {}


@pytest.mark.extended
def test_a_class_resumes_from_its_only_checkpoint_without_the_pin_that_it_had(shared, notebook, notes):
    notebook.run("""
keep_one = {"checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=2, num_to_keep=1)}
def pinned(address):
    trainable = tune.with_resources(Class, {"cpu": 1, f"node:{address}": 0.01}) if address else Class
    return fit("class", trainable, {"n": tune.grid_search([0, 1, 2])}, run=keep_one)
""")
    interrupted(notebook, notes, "pinned(ray.util.get_node_ip_address())", first=1, held=2)
    refused = notebook.run("pinned('192.0.2.1')", check=False)
    assert "node:192.0.2.1" in refused.error and "Resuming" not in refused.text
    assert "snapshotting" not in notebook.run("grid = pinned(None)").text
    assert list(notes.steps().values()) == [WHOLE, RESUMED, RESUMED]
    assert list(notebook.value("histories(grid)").values()) == [WHOLE] * 3
    assert [path.name for path in shared.work.glob("results/class/*/checkpoint_*")] == ["checkpoint_000003"] * 3


@pytest.mark.extended
def test_a_job_holds_the_name_and_resumes_after_its_cluster_has_stopped(shared, notebook, notes):
    notes.hold_from(1)
    notebook.run("%%ray_job tuning\nfrom_job = fit('job', num_samples=3)")
    notes.wait_until_held(2)
    assert "running in another cell, notebook or job" in notebook.run("fit('job', num_samples=3)", check=False).error
    wait_for(lambda: shown(shared, "job", "running")["slots_used"] == 2)
    notebook.run("%ray_restart --force")
    notes.release()
    text = notebook.run("%ray_jobs resume tuning --wait", timeout_s=240).text
    assert "Kept 1 finished trial. 2 go on from checkpoints at iterations 4 and 4." in text
    assert list(notes.steps().values()) == [WHOLE, RESUMED, RESUMED]
    assert list(notebook.value("histories(from_job)").values()) == [WHOLE] * 3

"""Train runs, experiments, gateways and kept work in the card and the text view."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_notebook.ipython import card
from ray_notebook.monitor.experiments import BestPoint, ExperimentInfo, TrialInfo, ended
from ray_notebook.monitor.gateways import GatewayInfo
from ray_notebook.monitor.kept_work import KeptWork
from ray_notebook.monitor.snapshot import Actor, Finding, PlacementGroup, Snapshot, TaskGroup, Tasks
from ray_notebook.monitor.train_runs import TrainReport, TrainRunInfo
from ray_notebook.views import panels, text
from ray_notebook.views.figures import measure
from support.snapshots import NOW, experiment, gateway, kept_work, train_run


def cluster(*runs):
    return Snapshot(
        "id",
        "default",
        "running",
        sampled_at=NOW,
        train_runs=tuple(run for run in runs if isinstance(run, TrainRunInfo)),
        kept=tuple(run for run in runs if isinstance(run, KeptWork)),
        experiments=tuple(run for run in runs if isinstance(run, ExperimentInfo)),
        gateways=tuple(run for run in runs if isinstance(run, GatewayInfo)),
    )


def card_words(snapshot):
    return re.sub(r"</?code>|(<[^>]*>)", lambda tag: " " * bool(tag[1]), card.render(snapshot))


@pytest.fixture(params=[text.render, card_words], ids=["text", "card"])
def shown(request):
    return lambda *runs: " ".join(request.param(cluster(*runs)).replace("`", "").split())


def test_an_experiment_shows_its_trials_slots_and_best_result(shown):
    said = shown(experiment())
    for part in ("23 of 50 ended", "21 finished", "2 failed", "7 running", "1 pending", "7 of 8 in use", "resumed"):
        assert part in said
    assert "Best loss 0.01312 lowest from 2.31, log scale" in said
    assert "Best trial: 3f2a1_00019, with lr=0.0031" in said and "%ray_logs --trial 3f2a1_00012" in said
    assert "3f2a1_00030 running 2 0.49 lr=0.0014" in said


def test_an_interrupted_experiment_says_how_to_resume_and_holds_no_slots(shown):
    said = shown(ended(experiment(), "interrupted"))
    assert "8 interrupted" in said and "Call fit() again" in said and "Slots" not in said


@pytest.mark.parametrize(
    ("trials", "head"),
    [
        (["finished"], 'rnb-good">finished'),
        (["finished", "failed"], 'rnb-warning">finished'),
        (["failed"], 'rnb-error">failed'),
    ],
)
def test_an_experiments_colour_follows_its_trials(trials, head):
    run = experiment(counts=dict.fromkeys(trials, 1), trials=tuple(TrialInfo("id", state) for state in trials))
    assert head in card.render(cluster(ended(run, "finished")))


def test_a_loss_that_has_diverged_does_not_show_its_last_finite_value(shown):
    reports = (TrainReport(1, 0, {"loss": 0.3}), TrainReport(2, 0, {"loss": None}))
    assert "loss n/a not finite" in shown(train_run(reports=reports))


def test_a_gateway_shows_its_five_figures(shown):
    said = shown(gateway())
    for part in ("Clients 1,000", "Steps a second 12,480", "batch 212", "Policy lag 0.02", "Mean return 171.8"):
        assert part in said


def test_a_train_run_shows_its_workers_metrics_and_last_checkpoint(shown):
    said = shown(train_run())
    for part in ("for 10 min", "epoch 20", "train.ipynb", "Workers 2 of 2 running", "Last checkpoint 12 s ago"):
        assert part in said
    assert "loss 0.1 from 2 val_loss 0.2 from 2.1 accuracy 0.96 from 0.2 Also reported: lr 0.001" in said
    assert "/data/resnet/checkpoint_19" in said


def test_a_train_run_that_has_not_begun_or_has_failed_says_so(shown):
    said = shown(TrainRunInfo("ab", "new", num_workers=4), train_run("old", state="failed", error="ValueError: NaN"))
    for part in ("0 of 4 running", "Last checkpoint none", "none has been reported", "old failed 12 s ago ValueError"):
        assert part in said


def test_kept_work_says_what_it_holds_when_it_ends_and_how_to_end_it(shown):
    said = shown(kept_work())
    assert "lost.ipynb crashed: 2 running tasks, 1 actor. Reserved: 1 GPU. Running work is never timed out" in said
    assert "%ray_cancel --actors in that notebook" in said
    said = shown(kept_work("job sweep", path=None, running_tasks=0, ends_at=NOW + 3000))
    assert "It ends in 50 min" in said and "run ray-notebook cancel --actors in a shell" in said
    assert "also kept for n4 and n5" in shown(*(kept_work(f"n{number}") for number in range(6)))
    assert "cancel --actors --name gpu" in card.render(replace(cluster(kept_work()), name="gpu"))
    assert "Kept" not in shown() and "Train" not in shown()


def test_what_was_not_measured_is_not_zero(shown):
    said = shown(ExperimentInfo("new"), GatewayInfo("sim"))
    assert said.count("n/a") == 5 and "names no metric" in said and "No client is connected" in said


def test_runs_under_way_get_the_panels_and_no_other_is_left_out(shown):
    runs = [experiment("old", state="finished"), *(experiment(f"run{n}") for n in range(3)), gateway("sim")]
    assert [panel.name for panel in panels.panels(cluster(*runs))] == ["run0", "run1", "run2"]
    assert "old finished loss 0.01312" in shown(*runs) and "sim sampling 1,000 12,480 171.8" in shown(*runs)
    assert len(card.parts(cluster(*runs), "live")) == len(card.parts(cluster(), "live"))


def test_tunes_own_actors_tasks_and_groups_give_way_to_the_panel():
    busy = replace(
        cluster(experiment(job_id="02")),
        tasks=Tasks(by_name=(TaskGroup("ImplicitFunc.train", 1), TaskGroup("load", 1))),
        actors=(Actor("a", "ImplicitFunc", "alive"), Actor("b", "Store", "alive")),
        placement_groups=(
            PlacementGroup("a", "placed", "PACK", job_id="02"),
            PlacementGroup("b", "placed", "SPREAD", job_id="01"),
        ),
    )
    names = ("Tune trial", "load", "Store", "PACK", "SPREAD")
    assert [name for name in names if name in text.render(busy)] == ["load", "Store", "SPREAD"]
    without_panel = text.render(replace(busy, experiments=()))
    assert all(name in without_panel for name in names) and without_panel.count("Tune trial") == 2
    assert "ImplicitFunc" not in without_panel + text.render(busy)


def test_a_train_runs_own_placement_group_gives_way_to_the_panel():
    run = train_run(job_id="02")
    own = PlacementGroup("a", "placed", "PACK", (run.resources,) * 2, job_id="02", label="Train worker")
    other = replace(own, strategy="SPREAD", bundles=({"CPU": 1},) * 32, label=None)
    said = text.render(replace(cluster(run), placement_groups=(own, other)))
    assert "SPREAD" in said and "32 x 1 CPU or more" in said and "PACK" not in said


def test_the_best_result_is_drawn_against_time_and_a_far_first_one_flattens_nothing():
    def points(*values):
        best = tuple(BestPoint(10 * n, value, "id") for n, value in enumerate(values))
        (panel,) = panels.panels(cluster(experiment(best=best, elapsed_s=40)))
        return [(x, round(y, 2)) for x, y in panel.plots[0].points]

    assert points(-3, -2, 1) == [(0, 0), (0.25, 0.25), (0.5, 1)]
    assert points(100, 1, 0.01) == [(0, 1), (0.25, 0.5), (0.5, 0)]
    assert points(7) == [(0, 0.5)]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), max_size=6))
def test_any_results_stay_inside_their_plot(values):
    """A bulletin turns NaN and infinity into None."""
    best = tuple(BestPoint(n, value, "id") for n, value in enumerate(values))
    reports = tuple(TrainReport(n + 1, 0, {"loss": value}) for n, value in enumerate(values))
    snapshot = cluster(experiment(best=best, elapsed_s=0), gateway(returns=tuple(values)), train_run(reports=reports))
    plots = [plot for panel in panels.panels(snapshot) for plot in panel.plots]
    assert all(0 <= x <= 1 and 0 <= y <= 1 for plot in plots for x, y in plot.points)
    assert not re.search(r"\b(nan|inf|None)\b", card.render(snapshot) + text.render(snapshot))


@pytest.mark.parametrize(
    ("value", "written"),
    [(0, "0"), (0.031249, "0.03125"), (-1234.5, "-1,234"), (9999.7, "10,000"), (3.2e-7, "3.2e-07"), (2e12, "2e+12")],
)
def test_a_figure_of_any_size_is_short(value, written):
    assert measure(value) == written


def test_quoted_words_in_a_finding_are_set_as_code():
    finding = Finding("underused", "info", "Limiter(batch=True) waits.", "Pass `<Limiter>` or max_concurrent_trials=8.")
    html = card.render(replace(cluster(), findings=(finding,)))
    assert "Pass <code>&lt;Limiter&gt;</code> or <code>max_concurrent_trials=8</code>." in html
    assert "<code>Limiter(batch=True)</code> waits." in html

"""Slots, why they stand empty, and what the views are told."""

import pytest

from ray_notebook.monitor import experiments
from ray_notebook.monitor.experiments import BestPoint
from ray_notebook.monitor.findings import Evidence, underused
from ray_notebook.monitor.observation import GroupState, Holder, NodeState, Observation
from ray_notebook.monitor.slots import Pace, count_slots
from ray_notebook.monitor.snapshot import PlacementGroup, Snapshot, TaskGroup, Tasks
from ray_notebook.tune._idleness import Idleness, SlotCounts, causes
from ray_notebook.tune._progress import ending_with, value_of, with_point

NODES = [{"memory": 4e9}, {"CPU": 24, "GPU": 2}, {"CPU": 24, "GPU": 2}]
TRIAL = {"CPU": 8, "GPU": 0.25}


@pytest.mark.parametrize(
    ("bundles", "strategy", "slots"),
    [
        ([TRIAL], "PACK", 6),
        ([{"GPU": 0.6}], "PACK", 4),
        ([{"GPU": 0.33}], "PACK", 12),
        ([{"CPU": 0.1}], "PACK", 480),
        ([{"CPU": 25}], "PACK", 0),
        ([{"CPU": 1, "licence": 1}], "PACK", 0),
        ([{"CPU": 8}, {"CPU": 8}], "PACK", 3),
        ([{"CPU": 8}, {"CPU": 8}], "STRICT_PACK", 2),
        ([{"CPU": 1}, {"GPU": 1}, {"GPU": 1}], "PACK", 2),
        ([{"CPU": 1}] * 3, "STRICT_SPREAD", 0),
    ],
)
def test_slots(bundles, strategy, slots):
    assert count_slots(bundles, strategy, NODES) == slots


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        (SlotCounts(6, 6, 1, 0, True), {}),
        (SlotCounts(6, 2, 0, 0, False), {}),
        (SlotCounts(6, 3, 0, 0, True, limit=3, refused_at=3), {"limit": 3}),
        (SlotCounts(6, 3, 0, 0, True, limit=100, refused_at=3), {"searcher": 3}),
        (SlotCounts(6, 2, 0, 0, True, limit=4, refused_at=3), {"limit": 2, "searcher": 2}),
        (SlotCounts(6, 2, 1, 1, True), {"start": 1, "suggest": 3}),
        (SlotCounts(6, 0, 7, 6, True, warm=False), {}),
        (SlotCounts(6, 2, 5, 0, True), {"others": 4}),
        (SlotCounts(6, 1, 2, 2, True, max_pending=2), {"start": 5}),
        (SlotCounts(6, 1, 2, 0, True, max_pending=2), {"others": 5}),
        (SlotCounts(6, 1, 1, 1, True, max_pending=2), {"start": 1, "suggest": 4}),
    ],
)
def test_each_empty_slot_has_one_cause(counts, expected):
    assert causes(counts) == expected


def test_a_passing_cause_fades():
    idleness = Idleness()
    for at in range(100):
        idleness.see(SlotCounts(6, 3 if at < 50 else 6, 0, 0, True), at)
        if at == 49:
            assert idleness.means()["suggest"] > 2.9
    assert idleness.means() == {}


def evidence(nodes=NODES, free=None, tasks=(), **observed):
    states = tuple(NodeState(str(i), total=node, available=(free or nodes)[i]) for i, node in enumerate(nodes))
    return Evidence(Snapshot("id", "default", "running", tasks=Tasks(by_name=tasks)), Observation(states, **observed))


def said(bulletin=None, holders=(), **pace):
    data = {
        "name": "x",
        "slots": 6,
        "job_id": "01",
        "pace": Pace(**{"more": True} | pace).to_dict(),
        **(bulletin or {}),
    }
    found = underused.experiments(evidence(bulletins={"experiment": (data,)}, holders=holders))
    return " ".join(f"{each.finding.message} {each.finding.fix}" for each in found)


@pytest.mark.parametrize(
    ("pace", "phrases"),
    [
        (
            {"idle": {"searcher": 3}, "ax": True, "refused_at": 3},
            ["Ax has its own cap", "3 trials are", "enforce_sequential_optimization=False"],
        ),
        ({"idle": {"searcher": 3}, "searcher": "Mine", "refused_at": 3}, ["Mine has its own cap", "limit to 6"]),
        ({"idle": {"limit": 4}, "limit": 2, "limiter": "ConcurrencyLimiter"}, ["ConcurrencyLimiter(max_concurrent=2)"]),
        ({"idle": {"limit": 4}, "limit": 2, "limiter": "max_concurrent_trials"}, ["max_concurrent_trials=2", "to 6"]),
        ({"idle": {"suggest": 2, "start": 1}, "searcher": "Mine", "suggest_s": 1.6}, ["about 1.5 s", "of 10 s or"]),
        ({"idle": {"suggest": 2}, "suggest_s": 1.5, "limit": 6}, ["ask for suggestions in advance"]),
        ({"idle": {"searcher": 4}, "batches": True}, ["slowest trial of each batch", "batch=False"]),
        ({"idle": {"start": 2}}, ["new actor to start", "reuse_actors=True"]),
        ({"idle": {"start": 2}, "reuse": True}, ["setup shorter"]),
        ({"bundles": (TRIAL,)}, ["48 CPUs, 6 trials fit", "strands 2.5 of 4 GPUs", "With 3 CPUs a trial, 16 would"]),
        ({"bundles": ({"GPU": 0.6},)}, ["strands 1.6 of 4 GPUs", "With 0.5 GPUs a trial, 8 would"]),
        ({"bundles": ({"CPU": 13},)}, ["strands 22 of 48 CPUs", "With 12 CPUs a trial, 4 would"]),
    ],
)
def test_the_finding_names_the_cause_and_the_fix(pace, phrases):
    assert [phrase for phrase in phrases if phrase not in said(**pace)] == []


def test_other_work_is_blamed_only_if_there_is_some():
    assert "other work holds" in said(idle={"others": 4}, holders=(Holder("Model", "1", {"CPU": 24}, 1, "02"),))
    assert "reuse_actors" in said(idle={"others": 4})


def test_a_full_ending_or_dead_experiment_has_no_finding():
    assert said(idle={"start": 0.5}, bundles=({"CPU": 8},)) == ""
    assert said(bundles=({"CPU": 1, "GPU": 1},)) == ""
    assert said(idle={"limit": 4}, more=False) == ""
    assert said({"abandoned": True}, idle={"limit": 4}) == ""
    assert said({"slots": None}, idle={"limit": 4}) == ""


def plain(running, waiting=0, name="ImplicitFunc", **more):
    ids = [f"{index:036x}" for index in range(running + waiting)]
    states = ["placed"] * running + ["waiting"] * waiting
    groups = tuple(
        GroupState(PlacementGroup(id_, state, "PACK", (TRIAL,), job_id="01"))
        for id_, state in zip(ids, states, strict=True)
    )
    holders = tuple(Holder(name, "1", {f"CPU_group_{id_}": 8}, 1, "01") for id_ in ids[:running])
    free = [
        NODES[0],
        {"CPU": 24 - 8 * min(running, 3), "GPU": 1.25},
        {"CPU": 24 - 8 * max(running - 3, 0), "GPU": 1.25},
    ]
    found = underused.plain_tuners(evidence(free=free, groups=groups, holders=holders, **more))
    return " ".join(each.finding.message for each in found)


def test_a_plain_tuner_gets_what_can_be_seen_from_outside():
    assert "uses 3 of its 6 slots" in plain(3)
    assert "uses 3 of its 6 slots" in plain(3, name="Mine", tasks=(TaskGroup("Mine.train", 3),))
    assert "strands 2.5 of 4 GPUs" in plain(6, waiting=1)
    assert plain(6) == plain(3, name="Server") == ""
    assert plain(3, bulletins={"experiment": ({"job_id": "01", "state": "running"},)}) == ""


def test_an_experiment_whose_last_post_was_lost_hides_no_later_tuner():
    silent = {"job_id": "01", "state": "running", "age_s": 60}
    assert "uses 3 of its 6 slots" in plain(3, bulletins={"experiment": (silent,)})


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_best_so_far_is_bounded_and_keeps_its_ends(mode):
    best, sign = [], 1 if mode == "max" else -1
    for step in range(500):
        for value in (step, -1):
            best = with_point(best, BestPoint(step, sign * value, "a"), mode)
    assert len(best) == experiments.MAX_POINTS and (best[0].value, best[-1].value) == (0, sign * 499)


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_the_best_so_far_loses_the_values_that_no_trial_has_kept(mode, sign):
    first, second, dip = (
        BestPoint(at, sign * value, trial) for at, value, trial in [(0, 8, "a"), (1, 4, "b"), (2, 2, "a")]
    )
    assert ending_with([first, second, dip], BestPoint(9, sign * 4, "b"), mode) == [first, second]
    worse = BestPoint(9, sign * 9, "a")
    assert ending_with([first, dip], worse, mode) == [worse]


def test_only_finite_numbers_are_values():
    result = {"a": {"b": 2}, "nan": float("nan"), "text": "1"}
    assert [value_of(result, metric) for metric in ("a/b", "nan", "text", "none", None)] == [2, None, None, None, None]


def test_an_experiment_whose_driver_is_gone_shows_as_interrupted_after_the_running_ones():
    dead = {"name": "dead", "abandoned": True, "started_at": 2, "slots_used": 2, "counts": {"running": 2, "failed": 1}}
    first, second = experiments.from_bulletins([dead, {"name": "live", "started_at": 1}])
    assert (first.name, second.state, second.slots_used) == ("live", "interrupted", 0)
    assert second.counts == {"failed": 1, "interrupted": 2}

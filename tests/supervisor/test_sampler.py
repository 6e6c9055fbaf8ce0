"""An idle cluster is sampled half as often, unless there is a sign of work."""

from types import SimpleNamespace

from ray_notebook.monitor.facts import ClusterFacts
from ray_notebook.monitor.observation import Observation, TaskCounts
from ray_notebook.monitor.snapshot import Snapshot, TaskGroup
from ray_notebook.supervisor import machine, sampler


def test_an_idle_cluster_is_sampled_again_when_it_is_due_or_shows_work(monkeypatch):
    now, titles, asked = [100.0], {7: "ray::IDLE"}, []
    clock = SimpleNamespace(monotonic=lambda: now[0], time=lambda: now[0], thread_time=lambda: 0.0)
    monkeypatch.setattr(sampler, "time", clock)
    monkeypatch.setattr(machine.usage, "session_members", lambda session: list(titles))
    monkeypatch.setattr(machine.usage, "title", titles.get)
    facts = ClusterFacts(Snapshot("id", "default", "running"), head_pid=1)
    sampling = sampler.SnapshotSampler(lambda: facts, lambda op, timeout_s: asked.append(op) or Observation().to_dict())

    def samples_after_a_second():
        asked.clear()
        now[0] += 1
        sampling._tick()
        return asked == ["observe"]

    assert [samples_after_a_second() for _ in range(5)] == [True, False, True, False, True]

    # Tasks that ended between two looks show only in the counts by name.
    sampling._instance.counter.latest = (now[0], TaskCounts((TaskGroup("brief", finished=3),)))
    assert [samples_after_a_second() for _ in range(3)] == [True, False, True]
    assert sampling.ops["snapshot"]()["tasks"]["by_name"][0]["finished"] == 3

    titles[7] = "ray::slow"
    assert [samples_after_a_second() for _ in range(3)] == [True, True, True]
    assert sampling.ops["snapshot"]()["tasks"]["running"] == 1


def test_a_cancel_that_no_driver_took_does_not_reach_one_of_the_next_ray(monkeypatch):
    monkeypatch.setattr("ray_notebook.supervisor.actions._KERNEL_ANSWERS_S", 0)
    monkeypatch.setattr(machine.usage, "session_members", lambda session: [])
    facts = [ClusterFacts(Snapshot("id", "default", "running"), head_pid=1)]
    replies = {"unfinished_tasks": {"task_ids": ["ab"]}, "cancel_tasks": {}, "observe": Observation().to_dict()}
    sampling = sampler.SnapshotSampler(lambda: facts[0], lambda op, **_: replies[op])
    sampling._tick()
    for job_id in ("01", "02"):
        sampling.ops["cancel_tasks"](job_id)
    assert sampling.ops["pulse"]("01")["cancel"] == ["ab"]
    facts[0] = ClusterFacts(facts[0].base, head_pid=2)
    sampling._tick()
    assert "cancel" not in sampling.ops["pulse"]("02")

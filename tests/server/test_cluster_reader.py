import asyncio
from dataclasses import replace

import pytest

from ray_notebook.api import clusters
from ray_notebook.cluster import records
from ray_notebook.monitor.snapshot import JobInfo, Snapshot, Tasks
from ray_notebook.server.app import RayNotebookApp
from ray_notebook.server.cluster_reader import ClusterReader
from support.snapshots import busy_snapshot

IDLE = Snapshot("id", "default", "running")


@pytest.fixture
def record(home):
    record = records.for_name("default")
    record.save()
    return record


def test_one_reading_serves_all_viewers(record, monkeypatch):
    asked = []
    monkeypatch.setattr(clusters, "snapshot_of", lambda record, **options: asked.append(options) or IDLE)

    async def ten_viewers():
        reader = ClusterReader()
        return await asyncio.gather(*(reader.snapshots(record.id) for _ in range(10)))

    assert [len(answer) for answer in asyncio.run(ten_viewers())] == [1] * 10
    assert asked == [{"history": True, "viewer": True}]


@pytest.mark.parametrize(
    ("changes", "busy"),
    [
        ({}, False),
        ({"tasks": Tasks(running=1)}, True),
        ({"tasks": Tasks(waiting=1)}, False),
        ({"tasks": Tasks(running=1), "external": True}, False),
        ({"jobs": (JobInfo("fit", "running"),)}, True),
        ({"jobs": (JobInfo("fit", "starting"),)}, True),
        ({"jobs": (JobInfo("fit", "failed"),)}, False),
        ({"train_runs": (replace(busy_snapshot().train_runs[0], state="running"),)}, True),
        ({"train_runs": (replace(busy_snapshot().train_runs[0], state="finished"),)}, False),
    ],
)
def test_only_running_work_holds_off_the_idle_shutdown(record, monkeypatch, changes, busy):
    monkeypatch.setattr(clusters, "snapshot_of", lambda record, **options: replace(IDLE, **changes))
    app = RayNotebookApp()
    asyncio.run(app.check_activity())
    assert app.current_activity() is busy

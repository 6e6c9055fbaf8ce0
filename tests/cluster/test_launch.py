"""The launcher may do other work while a new supervisor starts."""

import os
import sys

import pytest

from ray_notebook.cluster import launch, records
from support.waiting import wait_for

SUPERVISOR = """
import json, os, pathlib, sys, time
pathlib.Path({folder!r}, "started-" + json.load(sys.stdin)["name"]).touch()
while not os.path.exists({folder!r} + "/interrupted"):
    time.sleep(0.01)
pathlib.Path({folder!r}, "recorded").touch()
"""


def test_an_interrupt_of_that_work_keeps_the_lock_until_the_supervisor_has_written_its_record(
    home, tmp_path, monkeypatch
):
    command = [sys.executable, "-c", SUPERVISOR.format(folder=str(tmp_path))]
    monkeypatch.setattr(launch, "module_command", lambda module: command)

    def meanwhile():
        wait_for((tmp_path / "started-default").exists)
        (tmp_path / "interrupted").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        launch.ensure_supervisor(records.for_name("default"), {}, os.environ, 60, meanwhile)
    assert (tmp_path / "recorded").exists()

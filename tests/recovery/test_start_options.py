"""The options in a run's record, and the cheap hint that a crashed run exists."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict

import pytest

from ray_notebook.checkpoints.devices import health
from ray_notebook.cluster import options
from ray_notebook.cluster.options import StartOptions
from ray_notebook.commands.start import command
from ray_notebook.ipython.arguments import split
from ray_notebook.recovery import history, runs
from ray_notebook.recovery.crash_hint import may_have_crashed
from ray_notebook.recovery.identity import Notebook
from ray_notebook.recovery.start_options import RecordedStart

CLUSTER = {"num_cpus": 2, "object_store_memory": 200_000_000, "resources": {"it's": 1.0}, "idle_timeout": 0.0}
CHOSEN = StartOptions(
    namespace="a {b} $c",
    runtime_env={"env_vars": {"MODE": 'it\'s "fast"\n'}},
    state_dir="/my state\n'}: x",
    keep_actors=False,
    no_restore=True,
    quiet=True,
)


def test_the_options_come_back_from_the_record_and_from_the_line(home):
    start = RecordedStart.of(CHOSEN, "big", CLUSTER)
    run = runs.create(home / "checkpoints", Notebook("/work"), None).updated(start=start)
    found = history.start_of(runs.Run.read(run.folder))
    assert (found, found.warning) == (start, None)
    wanted = StartOptions(**{**vars(CHOSEN), **CLUSTER, "name": "big", "quiet": False})
    assert StartOptions(**{**found.options, "address": None}) == wanted
    assert found.line.isprintable()
    given = command.make_context("start", split(found.line, {})[1:]).params
    assert StartOptions(**options.parse(given)) == wanted
    assert RecordedStart.of(StartOptions(), "default", {}).line == "%ray_start"

    run.folder.chmod(0o777)
    assert history.start_of(run) is None


def test_credentials_and_objects_in_a_runtime_environment_are_named_and_not_stored():
    runtime_env = {
        "env_vars": {"HF_TOKEN": "hunter2", "MODE": "fast"},
        "py_modules": [json],
        "pip": ["https://me:hunter2@example.org/x.whl"],
    }
    start = RecordedStart.of(StartOptions(runtime_env=runtime_env), "default", {})
    assert "hunter2" not in json.dumps(asdict(start))
    assert start.options["runtime_env"] == {"env_vars": {"MODE": "fast"}}
    assert "env_vars.HF_TOKEN, py_modules, pip" in start.warning


@pytest.mark.parametrize(
    "data", [None, [], {"options": 1}, {"options": {"num_cpus": "x"}}, {"options": {}, "left_out": 1}]
)
def test_damaged_options_are_unknown(data):
    assert RecordedStart.from_json(data) is None


def test_the_hint_finds_only_runs_that_may_be_this_kernels_and_may_have_crashed(home, tmp_path, monkeypatch):
    monkeypatch.delenv("JPY_SESSION_NAME", raising=False)
    assert not may_have_crashed(home, "/run/a.json", {})
    run = runs.create(tmp_path / "elsewhere", Notebook("/work", "/run/a.json", "/work/a.ipynb"), None)
    assert may_have_crashed(home, "/run/a.json", {})
    assert may_have_crashed(home, "/run/b.json", {"__vsc_ipynb_file__": "/work/a.ipynb"})
    assert not may_have_crashed(home, "/run/b.json", {"__vsc_ipynb_file__": "/work/b.ipynb"})
    assert not may_have_crashed(home, "/run/b.json", {"__vsc_ipynb_file__": "/elsewhere/a.ipynb"})
    assert may_have_crashed(home, "/run/b.json", {"__vsc_ipynb_file__": "work/a.ipynb"})
    os.utime(run.folder / "run.json", (0, time.time() - 25 * 3600))
    assert not may_have_crashed(home, "/run/a.json", {})
    run.exit_file.touch()
    assert may_have_crashed(home, "/run/a.json", {})
    run.ended("restarted")
    assert not may_have_crashed(home, "/run/a.json", {})
    (run.folder / health._MARKER).touch()
    assert may_have_crashed(home, "/run/a.json", {})
    (run.folder / "run.json").write_text("[")
    assert not may_have_crashed(home, "/run/a.json", {})


def test_the_hint_imports_only_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import ray_notebook.recovery.crash_hint\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["ray_notebook"]

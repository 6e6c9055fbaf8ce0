"""The parts of %ray_inspect that need no cluster."""

import random
import traceback
from dataclasses import replace
from types import SimpleNamespace

import numpy
import pytest

from ray_notebook.cluster import cell_log, process_usage
from ray_notebook.engine.task_table import TaskRow
from ray_notebook.host.patches import Patches
from ray_notebook.inspector import progress, variables
from ray_notebook.inspector.cells import main_thread_of
from ray_notebook.inspector.failures import Failures
from ray_notebook.inspector.progress import Rate
from ray_notebook.inspector.unfetched import UnfetchedErrors
from ray_notebook.monitor import pacing, task_errors
from ray_notebook.monitor.inspection import Lane, Running, Span, Target, Timeline, Work
from ray_notebook.monitor.targets import matching
from ray_notebook.monitor.task_errors import TaskError
from ray_notebook.views import perfetto
from support import nvml

HEADER = "\x1b[36mray::{}()\x1b[39m (pid=1, ip=127.0.0.1)\n"
FRAME = '  File "/tmp/ipykernel_1/2.py", line 2, in load\n'
ERROR = TaskError("ValueError", "bad", "text", ("load",))


@pytest.mark.parametrize(
    ("text", "names", "exception", "message"),
    [
        (f"User exception:\n{HEADER.format('load')}{FRAME}ValueError: a\nB: c", ("load",), "ValueError", "a\nB: c"),
        (f"{HEADER.format('f.<locals>.g')}{FRAME}    code\n    ^^^^\nlib.errors.Gone", ("g",), "Gone", ""),
        (
            f"ray.exceptions.RayTaskError: {HEADER.format('Map(f)')}  An input failed:\n"
            f"ray.exceptions.RayTaskError: {HEADER.format('load')}{FRAME}KeyError: 3\n",
            ("Map(f)", "load"),
            "KeyError",
            "3",
        ),
        (
            f"Error: User exception:\n{HEADER.format('A.__init__')}{FRAME}KeyError: 3\n\nSystem error:\nX: y",
            ("A.__init__",),
            "KeyError",
            "3",
        ),
        (f"User exception:\nne 2, in load\n{FRAME}OSError: full", (), "OSError", "full"),
        ("User exception:\nthe end\nof: a long message", (), "Exception", "the end\nof: a long message"),
    ],
)
def test_rays_text_gives_the_tasks_and_the_exception(text, names, exception, message):
    error = task_errors.parse(text)
    assert (error.names, error.exception, error.message) == (names, exception, message)


def test_an_exception_group_is_named_as_one():
    try:
        raise ExceptionGroup("two", [ValueError(1), KeyError(2)])
    except ExceptionGroup:
        assert task_errors.parse(traceback.format_exc()).exception == "ExceptionGroup"


def test_any_text_gives_a_bounded_error_and_one_line():
    pieces = [HEADER.format("f"), FRAME, "\n", "ValueError: ", "x" * 5000, "   ^^", "User exception:\n", "\x1b[2J", "."]
    chance = random.Random(0)
    for _ in range(300):
        error = task_errors.parse("".join(chance.choices(pieces, k=chance.randrange(8))))
        assert error.exception and len(error.message) <= 500 and len(error.traceback) < 6100
        assert task_errors.sentence([error]).isprintable()


@pytest.fixture
def errors():
    return UnfetchedErrors(lambda: None)


def counts(errors):
    return {error.name: error.count for error in errors.groups()}


def test_a_failure_counts_once_however_it_is_noticed(errors):
    for ref in (None, b"a", b"a", b"b"):
        errors.noticed(ERROR, ref)
    assert counts(errors) == {"load": 2}


def test_a_group_gets_one_line_until_another_cell_has_tasks(errors):
    errors.noticed(ERROR, b"a")
    assert errors.take_line().startswith("1 load task failed (ValueError: bad), and nothing has fetched the error.")
    errors.noticed(ERROR, b"b")
    assert errors.take_line() is None
    errors.new_tasks()
    errors.noticed(ERROR, b"c")
    assert errors.take_line().startswith("1 load task") and counts(errors) == {"load": 3}


def test_fetching_an_error_clears_only_the_tasks_that_it_names(errors):
    errors.noticed(ERROR, b"a")
    errors.noticed(replace(ERROR, names=("other",)), b"b")
    errors.fetched(replace(ERROR, names=("train", "load")), [b"c"], [])
    assert counts(errors) == {"other": 1}


def test_the_rest_of_a_failed_get_is_no_news_but_a_later_task_is(errors):
    errors.fetched(ERROR, [b"a"], [b"b", b"c"])
    errors.new_tasks()
    errors.noticed(ERROR, b"b")
    errors.noticed(replace(ERROR, message="another"), None)
    assert errors.take_line() is None
    errors.noticed(ERROR, b"later")
    assert counts(errors) == {"load": 1}


def test_the_time_left_counts_down_and_is_withdrawn_when_overdue():
    rate = Rate(0)
    found = [rate.left_s(now, ended, 10 - ended) for now, ended in ((5, 0), (10, 2), (15, 2), (20, 4), (51, 4))]
    assert found == [None, 40, 35, 30, None]


def test_the_time_left_follows_the_recent_rate():
    rate = Rate(0)
    for second in range(1, 201):
        left_s = rate.left_s(second, min(second, 100) * 10 + max(second - 100, 0), 50)
    assert left_s == 50


@pytest.mark.parametrize(("record_size", "counts"), [(13, (10, 1, 1, 1)), (100_000, (11, 2, 0, 0))])
def test_slow_readings_leave_progress_behind_only_if_the_record_is_large(monkeypatch, record_size, counts):
    clock = SimpleNamespace(now=0.0)
    for module in (pacing, progress):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now))

    def slowly(value):
        clock.now += 0.5
        return value

    row = TaskRow("a", 0, "work", "01000000", main_thread_of("01000000"), None)
    cell = {"started_at": 0, "first_at": 0, "number": 1, "submitted": 13, "unfinished": 2, "current": None}
    log = SimpleNamespace(start_before=lambda at: (0, 1))
    cells = SimpleNamespace(ask=lambda *_: {row.job_id: {"cells": [cell]}}, log=lambda job_id: log)
    running, failed = [row, row], []
    reader = progress.ProgressReader(
        cells, lambda: slowly(running), lambda: slowly(Failures(failed, [], 0)), lambda: record_size
    )
    reader.read({row.job_id: "a.ipynb"})
    failed.append(running.pop()._replace(error="ValueError"))
    clock.now += 3
    [now] = reader.read({row.job_id: "a.ipynb"}).cells
    assert (now.done, now.running, now.waiting, now.failed) == counts


def test_looking_at_variables_runs_none_of_their_code():
    calls = []

    class Watchful(dict):
        def __getattribute__(self, name):
            calls.append(name)

        __iter__ = __len__ = __repr__ = __bool__ = lambda self: calls.append("special")

    array = numpy.ones(100)
    start = array.ctypes.data
    looped = [Watchful(part=array[50:]), list(range(10**5))]
    looped.append(looped)
    namespace = {"data": looped, "other": numpy.ones(100), "_3": array}
    found = variables.holders(namespace, ["id"], {"freed": range(start, start + 800), "id": range(start, start + 800)})
    assert (found, calls) == ({"id": ["data[0]['part']"]}, [])


def test_a_cut_off_entry_spoils_no_other_and_a_traceback_gets_the_cells_line(tmp_path):
    path = tmp_path / "cells" / "log"
    cell_log.append(path, [cell_log.start_entry(1, 10)])
    path.write_bytes(path.read_bytes() + b'\n{"format": 1, "ce')
    log = cell_log.CellLog(path).refreshed()
    source = cell_log.CellSource(2, "def load():\n    1 / 0")
    cell_log.append(path, [cell_log.start_entry(2, 20), cell_log.source_entry("/tmp/ipykernel_1/2.py", source)])
    assert [log.refreshed().start_before(at)[1] for at in (5, 15, 25)] == [None, 1, 2]
    assert cell_log.with_cell_lines(FRAME, log.sources) == "  Cell 2, line 2, in load\n    1 / 0\n"


def test_the_first_format_of_the_cell_log_opens(tmp_path):
    (tmp_path / "log").write_text(
        '\n{"format": 1, "cell": 4, "at": 9.5}\n\n{"format": 1, "cell": 4, "file": "f.py", "text": "x = 1"}\n'
    )
    log = cell_log.CellLog(tmp_path / "log").refreshed()
    assert (log.start_before(10), log.sources["f.py"].line(1)) == ((9.5, 4), "x = 1")


def test_overlapping_calls_get_threads_of_their_own_in_a_trace():
    spans = tuple(Span(0, "call", start, 2) for start in (0, 1, 2))
    events = perfetto.trace(Timeline((Lane("node"),), spans))["traceEvents"]
    assert [(e["tid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"] == [
        (1, 0, 2e6),
        (2, 1e6, 2e6),
        (1, 2e6, 2e6),
    ]


@pytest.mark.parametrize(
    ("what", "pids"),
    [("fit", [2]), ("ab_001", [2]), ("abcdef", [1]), ("abc", []), ("train", [3]), ("study", [4]), ("5", [5]), ("", [])],
)
def test_what_a_name_stands_for(what, pids):
    tasks = (
        Work("abcdef12", "load", node_id="n", pid=1),
        Work("1", "A.fit", node_id="n", pid=2, label="Tune trial ab_001"),
    )
    others = [Target("job", "job train", 3, "n"), Target("kernel", "study.ipynb", 4, "n"), Target("worker", "", 5, "n")]
    assert [target.pid for target in matching(what, Running(tasks), others)] == pids


@pytest.mark.parametrize("listed", [1, 40_000], ids=["on the host", "in a container"])
def test_a_process_has_its_memory_on_all_gpus(tmp_path, monkeypatch, listed):
    monkeypatch.setattr("ray_notebook.host.gpu_processes.has_own_pids", lambda: listed != 1)
    monkeypatch.setattr("ray_notebook.host.gpu_processes.processes_on", lambda minor: {1})
    machine = nvml.Machine(nvml.build(tmp_path), tmp_path).gpu().gpu().process(0, listed, 300).process(1, listed, 400)
    monkeypatch.setattr(process_usage, "_GPU_WAIT_S", 60)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(process_usage, "_gpus", process_usage._gpus.__wrapped__)
    assert process_usage.OPS["process_usage"]([1, 2**22 + 1]).keys() == {"1"}
    assert process_usage.OPS["process_usage"]([1])["1"]["gpu_memory"] == 700


def test_wrappers_may_be_undone_in_any_order():
    class Owner:
        method = staticmethod(print)

    first, second = Patches(), Patches()
    first.attribute(Owner, "method", lambda: 1)
    second.attribute(Owner, "method", lambda: 2)
    first.undo()
    assert Owner.method() == 2
    second.undo()
    assert Owner.method is print

"""Values that hang or crash, processes that are killed, and room that runs out."""

import contextlib
import os
import random
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ray_notebook import checkpoints
from ray_notebook.checkpoints.devices import health
from ray_notebook.checkpoints.save.save_queue import SaveQueue
from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.checkpoints.storage import store
from ray_notebook.errors import RayNotebookError
from support.keeping import keep, keep_cell
from support.namespaces import fresh
from support.waiting import wait_for

FAULTS = {"segfault": "ctypes.string_at(0)", "hang": "time.sleep(999)", "exit": "sys.exit(1)"}
# Its save waits until the file `go` exists.
GATE = (
    "import os, time\nclass Gate:\n def __reduce__(self):\n"
    "  while not os.path.exists('go'): time.sleep(0.01)\n  return int, ()\n"
)


def bad_value(hook, fault):
    return (
        f"import ctypes, sys, time\nclass Bad:\n def {hook}(self, *_): {FAULTS[fault]}\n"
        "good = [1]; bad = Bad(); bad.part = good; other = [good]"
    )


def script(code, *arguments):
    start = "import sys; from pathlib import Path; from support.namespaces import *; root = Path(sys.argv[1])\n"
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-c", start + code, *map(str, arguments)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("hook", ["__getstate__", "__setstate__"])
@pytest.mark.parametrize(("fault", "reason"), [("segfault", "SIGSEGV"), ("hang", "hung"), ("exit", "SystemExit")])
def test_a_value_that_misbehaves_costs_only_itself(new_cells, hook, fault, reason):
    first, second = new_cells(hang_s=1).run(bad_value(hook, fault)), new_cells(hang_s=1)
    first.checkpointer.flush()
    (lost,) = second.checkpointer.restore(first.folder).lost
    assert lost.name == "bad" and reason in lost.reason
    second.run("assert other[0] is good and Bad")


def test_without_a_fork_a_hang_is_cut_short_and_not_repeated(new_cells):
    cells = new_cells(fork=False, hang_s=0.3).run(
        "tries = []\n" + bad_value("__getstate__", "hang").replace("time.sleep", "tries.append(1); time.sleep")
    )
    assert cells.run("bad").lost() == {"bad": "saving it hung"}
    assert cells.namespace["tries"] == [1]


def test_without_a_fork_a_value_crashes_one_restore_and_no_more(cells):
    cells.run(bad_value("__setstate__", "segfault")).checkpointer.flush()
    code = (
        "from ray_notebook.checkpoints.isolation import process_copy; process_copy.can_copy = bool\n"
        "print([each.name for each in checkpoints.restore(root, fresh()).lost])"
    )
    assert script(code, cells.folder).wait() == -signal.SIGSEGV
    assert script(code, cells.folder).communicate()[0] == "['bad']\n"


def test_without_a_fork_a_value_crashes_one_save_and_no_more(new_cells, tmp_path):
    source = bad_value("__getstate__", "segfault")
    assert script("Cells(root, fork=False).run('a = 1').run(sys.argv[2])", tmp_path / "state", source).wait() < 0
    (crashed,) = checkpoints.runs(tmp_path / "state" / "notebook")
    cells = new_cells(fork=False)
    assert [cell.count for cell in cells.checkpointer.restore(crashed).later_cells] == [2]
    assert "crashed the kernel" in cells.run(source).lost()["bad"]


def test_cells_do_not_wait_for_a_slow_save_and_the_last_is_not_lost(cells, tmp_path):
    cells.run(GATE + "gate = Gate(); log = []")
    for step in range(5):
        cells.run(f"log.append({step})").run(f"n = {step}")
    assert checkpoints.read_summary(cells.folder) is None
    (tmp_path / "go").touch()
    namespace = cells.restored()
    assert (namespace["log"], namespace["n"], cells.report.cell.count) == ([0, 1, 2, 3, 4], 4, 11)


def test_shared_memory_is_never_saved_as_a_later_cell_left_it(cells, tmp_path):
    # Far enough down a list that only the writer comes upon it.
    cells.run(GATE + "import mmap, numpy as np; data = [0] * 300 + [Gate(), np.frombuffer(mmap.mmap(-1, 8))]")
    cells.checkpointer.before_cell()
    cells.namespace["data"][-1][0] = 1
    (tmp_path / "go").touch()
    assert cells.checkpointer.flush(timeout_s=60)
    assert [each.name for each in checkpoints.read_summary(cells.folder).variables if not each.saved] == ["data"]
    assert cells.run("data[-1][0] = 2").restored()["data"][-1][0] == 2


def test_a_full_disk_costs_what_does_not_fit_then_keeps_the_last_checkpoint(either):
    either.run("import os; a = [1]").checkpointer.flush()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        lost = either.run("big = os.urandom(500_000); a.append(2)").lost()
        notices = either.checkpointer.notices()
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
        namespace = either.run("a.append(3)").restored()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "no room" in lost["big"] and "`big`" in notices[0]
    assert namespace["a"] == [1, 2] and [cell.count for cell in either.report.later_cells] == [3]
    assert "last checkpoint stands" in either.checkpointer.notices()[0]
    with pytest.raises(RayNotebookError, match="would lose more than one change"):
        either.checkpointer.undo()
    assert all(variable.saved for variable in either.checkpointer.save().variables)


@pytest.mark.parametrize("seed", range(8))
def test_a_kill_at_any_point_leaves_one_cells_state(tmp_path, seed):
    chance, writers_too = random.Random(seed), seed % 2
    code = (
        f"cells = Cells(root, fork={seed < 6}).run('n = 1; log = []; same = [log]; blob = bytes([1]) * 400_000')\n"
        "cells.checkpointer.flush()\n"
        "while True:\n"
        " print(cells.count, flush=True)\n"
        " cells.run('n += 1' if cells.count % 3 else 'n += 1; log.append(n); blob = bytes([n % 256]) * 400_000')"
    )
    process = script(code, tmp_path)
    for _ in range(chance.randrange(1, 12)):
        finished = process.stdout.readline()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(chance.random() / 30)
    process.send_signal(signal.SIGSTOP)
    for child in psutil.Process(process.pid).children(recursive=True) if writers_too else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    process.kill()
    finished = int((finished + process.communicate()[0]).split()[-1])
    namespace = fresh()
    report = checkpoints.restore(checkpoints.runs(tmp_path / "notebook")[0], namespace)
    n = report.cell.count
    assert (namespace["n"], namespace["log"], report.lost) == (n, list(range(4, n + 1, 3)), [])
    assert namespace["same"][0] is namespace["log"] and namespace["blob"][0] == [1, *namespace["log"]][-1] % 256
    assert n + len(report.later_cells) >= finished
    assert n >= finished or writers_too


def test_a_save_outlives_its_kernel_and_holds_none_of_its_ports(kernel):
    keep(kernel)
    kernel.run(GATE + "gate = Gate(); log = []")
    kernel.result([kernel.send(f"log.append({step})") for step in range(4)][-1])
    kernel.kill()
    restoring = kernel.send(keep_cell())
    wait_for(lambda: "Waiting" in kernel.so_far(restoring).text)
    (kernel.cwd / "go").touch()
    kernel.result(restoring)
    assert kernel.value("log") == [0, 1, 2, 3]


@pytest.mark.parametrize("gpu_first", [True, False])
def test_a_gpu_error_and_a_failed_save_are_both_told(tmp_path, monkeypatch, gpu_first):
    monkeypatch.setattr(health, "lasting_error", lambda: "device-side assert")
    store.claim(tmp_path)
    queue = SaveQueue(tmp_path, Variables({}), root=None, budget=None, fork=False, hang_s=1)
    for step in [queue.work_while_idle, lambda: queue.fail("the disk is full")][:: 1 if gpu_first else -1]:
        step()
    told = "".join(queue.notices.take())
    assert "device-side assert" in told and "the disk is full" in told

"""After a crash, the next cell that needs a saved name restores by itself."""

import pytest

from ray_notebook.checkpoints.reports import Cell, Summary, Variable
from ray_notebook.host.limits import MemoryUsage
from ray_notebook.recovery.start_options import RecordedStart
from ray_notebook.recovery.waiting import WaitingState
from support.vscode import VSCodeNotebook
from support.waiting import wait_for

SAVED = """
import os, random, sys, numpy as np
os.mkdir("old"); os.chdir("old")
sys.path.insert(0, "/old-code")
os.environ["KEPT"] = "old"; os.environ["SET_SINCE"] = "old"
np.set_printoptions(precision=3, linewidth=50, edgeitems=1)
random.seed(1); np.random.seed(1)
count, rate, scratch = 41, 0.1, "old"
"""
SINCE = """
import os, sys, numpy as np
sys.path.insert(0, "/new-code")
rate = 0.5
scratch = "new"; del scratch
os.chdir("/")
os.environ["SET_SINCE"] = "new"
np.set_printoptions(precision=8, linewidth=99)
np.random.seed(2)
def next_count(): return count + 1
"""
IS_STARTED = "'ray' in __import__('sys').modules"


def has_imported(kernel, module):
    """Ask as a front end does, so that the kernel has still not run a cell."""
    asked = {"answer": f"{module!r} in __import__('sys').modules"}
    reply = kernel.client.execute("", silent=True, user_expressions=asked, reply=True, timeout=120)
    return reply["content"]["user_expressions"]["answer"]["data"]["text/plain"] == "True"


@pytest.fixture
def kernel(shared, tmp_path):
    yield shared.use_startup_file().new_kernel(cwd=tmp_path)
    shared.close_kernels()


def test_the_first_cell_that_reads_a_saved_name_restores_and_replaces_nothing_set_since(kernel, tmp_path):
    kernel.run(f"%ray_start --namespace mine --state-dir {tmp_path}/state")
    kernel.run(SAVED + "import ray; ref = ray.put(7)\n%ray_state save")
    (tmp_path / "xxhash.py").write_text("raise SystemExit('The idle kernel has run a file of the notebook.')")
    kernel.crash()

    wait_for(lambda: has_imported(kernel, "ray_notebook.api.services"), what="the idle kernel to prepare")
    assert not any(has_imported(kernel, name) for name in ("ray", "numpy", "ipywidgets"))
    (tmp_path / "xxhash.py").unlink()
    assert kernel.run(SINCE).text == ""
    assert not kernel.value(IS_STARTED)
    first = kernel.run("import asyncio\nawait asyncio.sleep(0)\nprint('got', next_count())").text
    assert "This cell reads count" in first and "segmentation fault" in first and "got 42" in first, first
    assert "working folder is left" in first and "left as this kernel has set or used them: numpy.random." in first
    assert kernel.value("[rate, 'scratch' in globals(), os.getcwd()]") == [0.5, False, "/"]
    assert kernel.value("[os.environ['KEPT'], os.environ['SET_SINCE']]") == ["old", "new"]
    assert kernel.value("[np.get_printoptions()[key] for key in ('precision', 'linewidth', 'edgeitems')]") == [8, 99, 1]
    assert kernel.value("[folder for folder in sys.path if folder.endswith('-code')]") == ["/new-code", "/old-code"]
    assert kernel.value("random.random() == random.Random(1).random()")
    assert kernel.value("np.random.rand() == np.random.RandomState(2).rand()")
    assert kernel.value("[ray.get(ref), ray.get_runtime_context().namespace]") == [7, "mine"]

    # The cell that restores is an ordinary one. If it crashes too, what was set before it is kept.
    kernel.run("%ray_state save")
    kernel.crash()
    kernel.run("rate = 0.7")
    kernel.send("count += 1\nimport ctypes; ctypes.string_at(0)")
    kernel.revive()
    last = kernel.run("%time print('got', count, rate)").text
    assert "in cell [2]" in last and "got 41 0.7" in last, last
    assert len(list(tmp_path.glob("state/checkpoints/*/*/run.json"))) == 4


@pytest.mark.extended
def test_a_start_line_decides_and_its_no_restore_outlives_the_kernel(kernel):
    kernel.run("%ray_start")
    kernel.run("count = 41\n%ray_state save")
    kernel.crash()
    assert "NameError" in kernel.run("%ray_start --no-restore\ncount", check=False).error
    assert "NameError" in kernel.run("count", check=False).error

    kernel.run("other = 1\n%ray_state save")
    kernel.crash()
    offer = kernel.run("other", check=False)
    assert "NameError" in offer.error and "Not restored, because of --no-restore" in offer.text
    assert kernel.run("other", check=False).text == "" and not kernel.value(IS_STARTED)
    kernel.run(offer.text.strip().splitlines()[-1].strip())
    assert kernel.value("other") == 1

    kernel.restart()
    restarted = kernel.run("other", check=False)
    assert "NameError" in restarted.error and restarted.text == ""


SLOW_TO_LOAD = """
class Slow:
    def __reduce__(self):
        return exec, ("import os, time\\nif os.path.exists('slow'): open('loading', 'w').close(); time.sleep(20)",)
slow, count = Slow(), 41
%ray_state save
"""


@pytest.mark.extended
def test_hidden_requests_restore_nothing_and_an_interrupt_keeps_the_cell_from_running(kernel, tmp_path):
    kernel.run("%ray_start")
    kernel.run(SLOW_TO_LOAD)
    kernel.crash()
    kernel.client.execute("globals()", store_history=False)
    assert not kernel.value(IS_STARTED)

    (tmp_path / "slow").touch()
    request = kernel.send("ran = True\ncount")
    wait_for((tmp_path / "loading").exists)
    kernel.interrupt()
    assert "This cell was not run" in kernel.result(request).error
    assert not kernel.value("'ran' in globals()")
    kernel.run("%ray_state restore count")
    assert kernel.value("count") == 41


def test_a_state_that_nearly_fills_the_memory_is_only_offered(home):
    def reason(stored, kernel_bytes=0, lacking=("data",), start=RecordedStart({})):  # noqa: B008
        summary = Summary(home, Cell(1, "", 0), 0, (Variable("data", "list", stored, True),), (), False, None)
        waiting = WaitingState(None, summary, start, kernel_bytes)
        return waiting.held_back(lacking, MemoryUsage(used=200, limit=1200, source="a test"), own_bytes=100)

    assert reason(500) is None and reason(900, lacking=()) is None
    assert "of memory that is free" in reason(900)
    assert "of memory that is free" in reason(100, kernel_bytes=1000)
    assert "not known which cluster" in reason(1, start=None)
    (home.parent / "config.toml").write_text("[start]\nno-restore = true")
    assert reason(1) == "of --no-restore"


@pytest.mark.extended
def test_in_vs_code_the_next_cell_restores_and_the_variables_view_does_not(shared, tmp_path):
    notebook = VSCodeNotebook(shared.use_startup_file(), tmp_path / "train.ipynb")
    notebook.run("%ray_start")
    notebook.run("count = 41\n%ray_state save")
    notebook.crash()
    assert notebook.run("other = 1").text == "" and not notebook.kernel.value(IS_STARTED)
    told = notebook.run("print('got', count + other)").text
    assert "segmentation fault in cell [3]" in told and "got 42" in told, told
    shared.close_kernels()

"""The bar under a cell that waits for tasks. tests/browser/test_inspect.py looks at it."""

import io
from dataclasses import replace
from types import SimpleNamespace

import pytest
from tqdm import tqdm

from ray_notebook.ipython import hosts
from ray_notebook.ipython.progress_bar import ProgressBar, describe
from ray_notebook.monitor.inspection import CellProgress
from support.waiting import wait_for

WORKING = CellProgress("01", cell=4, done=1200, running=2, waiting=797, failed=1, left_s=150, current=True)
WORDS = "1,200 of 2,000 tasks done, 2 running, 1 failed, about 2 min left"


class Cell:
    """A bar, with the outputs that it has sent."""

    def __init__(self):
        self.sent, self.reads = [], 0
        self.shell = SimpleNamespace(display_pub=object())
        self.bar = ProgressBar(self.shell, self)

    def display(self, display_id, data):
        self.sent.append(("new", data["text/plain"]))

    def update_display(self, display_id, data):
        self.sent.append(("update", data["text/plain"]))

    def spend(self, seconds, *cells, inside="ray._private.worker"):
        def read():
            self.reads += 1
            return cells

        for _ in range(seconds):
            eval("look(read)", {"__name__": inside, "look": self.bar.look, "read": read})


@pytest.fixture
def cell(monkeypatch):
    monkeypatch.setattr(hosts, "kind", lambda shell: "notebook")
    return Cell()


def test_the_words_name_another_cell_and_leave_out_what_is_not_known():
    assert describe(WORKING) == WORDS
    assert describe(CellProgress("01", cell=3, running=1)) == "Cell 3: 0 of 1 task done, 1 running"


def test_the_bar_comes_after_a_few_seconds_and_leaves_nothing(cell):
    cell.spend(2, WORKING)
    assert (cell.sent, cell.reads) == ([], 0)
    cell.spend(5, WORKING)
    cell.bar.close()
    cell.spend(1, WORKING)
    assert cell.sent == [("new", WORDS), ("update", "")]


def test_a_cell_that_does_not_wait_for_ray_costs_no_request(cell):
    cell.spend(10, WORKING, inside="__main__")
    cell.bar.close()
    assert (cell.sent, cell.reads) == ([], 0)


def test_a_cell_that_waits_for_an_earlier_cell_shows_that_one(cell):
    cell.spend(3, CellProgress("01", cell=5, done=1, current=True), replace(WORKING, current=False))
    assert cell.sent == [("new", f"Cell 4: {WORDS}")]


@pytest.mark.parametrize("library", ["ray.tune.tuner", "ray.data.dataset", "ray.train.v2", "ray_notebook.tune"])
def test_the_bar_gives_way_to_the_output_of_rays_libraries(cell, library):
    cell.spend(3, WORKING)
    cell.spend(10, WORKING, inside=library)
    assert cell.sent == [("new", WORDS), ("update", "")]


def test_there_is_no_bar_beside_tqdm_under_capture_or_in_a_batch_run(cell, monkeypatch):
    with tqdm(total=5, file=io.StringIO()):
        cell.spend(5, WORKING)
    with monkeypatch.context() as patch:
        patch.setattr(cell.shell, "display_pub", object())
        cell.spend(5, WORKING)
    monkeypatch.setattr(hosts, "kind", lambda shell: "batch")
    cell.spend(5, WORKING)
    assert cell.sent == []


def test_a_real_cell_shows_its_own_tasks_and_then_those_of_the_cell_before(shared):
    kernel = shared.new_kernel()
    kernel.run("""%load_ext ray_notebook
%ray_start --no-state
import os, ray, time

@ray.remote(num_cpus=0.1, max_retries=0)
def step(number):
    while number == 0 and not os.path.exists("bar-seen"):
        time.sleep(0.05)
    assert number != 1
""")
    first = kernel.send("refs = [step.remote(n) for n in range(4)]\nray.wait(refs, num_returns=4)")
    words = "2 of 4 tasks done, 1 running, 1 failed"
    wait_for(lambda: any(text.startswith(words) for text in kernel.so_far(first).progress), what="the bar")
    kernel.interrupt()
    assert kernel.result(first).progress[-1] == ""
    second = kernel.send("ray.get(refs[0])")
    wait_for(lambda: any(f": {words}" in text for text in kernel.so_far(second).progress), what="the second bar")
    (shared.work / "bar-seen").touch()
    assert kernel.result(second).progress[-1] == ""


def test_a_function_that_waited_under_the_bar_frees_its_variables_without_a_collection(shared):
    notebook = shared.kernel()
    notebook.run("""
import gc, os, ray, time, weakref

@ray.remote
def held():
    while not os.path.exists("let-go"):
        time.sleep(0.05)

def work():
    local = set()
    ray.get(held.remote())
    return weakref.ref(local)
""")
    request = notebook.send("gc.set_threshold(0); local = work()")
    wait_for(lambda: notebook.so_far(request).progress)
    (notebook.cwd / "let-go").touch()
    assert not notebook.result(request).error
    wait_for(lambda: notebook.value("local() is None"))

import collections
import contextlib
import ctypes
import functools
import re
import sys
import threading
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_notebook.recovery.memory import holders, rules
from ray_notebook.recovery.memory.guard import describe_outcome
from ray_notebook.recovery.memory.interruption import MainThreadCall, safe_frames
from support.keeping import keep
from support.memory_cap import capped_python
from support.users import START

MB = 10**6
STOPPED = "MemoryError: ray-notebook stopped this cell"


def stops(*pairs, limit=4000):
    """Each pair is the kernel's size and the free memory, in MB."""
    return rules.must_stop([rules.Reading(size * MB, free * MB, limit * MB, "a test") for size, free in pairs])


def test_a_growing_kernel_is_stopped_near_the_limit_and_earlier_if_its_steps_are_large():
    slow = [(size, 3600 - size) for size in range(100, 3500, 10)]
    assert stops(*slow) and not stops(*slow[:-10])
    assert stops((100, 3500), (2900, 700), (3100, 500), (3300, 300))


@pytest.mark.parametrize(
    "readings",
    [
        pytest.param([(100, 3500), (3000, 600)], id="one large allocation that fitted"),
        pytest.param([(100, 3500), (3300, 300)], id="one that has left less than a tenth"),
        pytest.param([(100, 3500), (110, 3490), (1700, 1900), (3300, 300)], id="two such allocations"),
        pytest.param([(3000, 600), (3000, 20)], id="a large kernel that is steady"),
        pytest.param([(100, 3500), (2000, 1600), (2050, 20)], id="a greedy task beside a kernel that grew earlier"),
        pytest.param([(100, 3500), (3400, 200), (3000, 400), (3350, 50)], id="a size that the cell has had before"),
        pytest.param([(100, 60), (900, 25)], id="caches that Linux drops but does not report"),
        pytest.param([(3500, 100), (3540, 60)], id="a small cell in a kernel that is nearly full"),
    ],
)
def test_a_cell_is_left_alone(readings):
    assert not stops(*readings)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(1000, 10**6), st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=1), st.floats(0, 1))
def test_no_cell_is_stopped_with_a_tenth_of_the_limit_free(limit, earlier, size):
    pairs = [(int(a * limit), int(b * limit)) for a, b in earlier]
    assert not stops(*pairs, (int(size * limit), limit // 10 + 1), limit=limit)


def test_a_requested_check_raises_in_the_main_thread_without_cutting_a_native_sleep_short():
    call, slept = MainThreadCall(lambda frame: MemoryError(threading.current_thread().name)), []
    with pytest.raises(MemoryError, match="MainThread"):
        threading.Timer(0.02, call.request).start()
        slept.extend(map(ctypes.CDLL(None).usleep, [200_000]))
        while True:
            time.sleep(0.01)
    assert -1 not in slept  # A sleep that is cut short returns -1.


def function_of(module):
    return eval("lambda then: then()", {"__name__": module})


@pytest.mark.parametrize(
    ("callers", "safe"),
    [
        (["pandas.core", "__main__"], 3),
        (["pandas.core", "ray._private.worker", "numpy"], 2),
        (["importlib._bootstrap", "torch"], 1),
        (["IPython.core.magics", "__main__"], 3),
        (["ray_notebook.checkpoints", "__main__"], 1),
    ],
)
def test_an_error_may_be_raised_only_outside_our_code_and_fragile_libraries(callers, safe):
    namespace = {"__name__": "__main__"}
    call = lambda: safe_frames(sys._getframe(1), namespace)  # noqa: E731
    assert call() == []
    for module in reversed(callers):
        call = functools.partial(function_of(module), call)
    namespace["call"] = call
    exec("frames = call()", namespace)
    assert len(namespace["frames"]) == safe


def test_sizes_are_estimated_without_calling_the_users_code():
    class Box:
        def __init__(self, content):
            self.content = content

        def __sizeof__(self):
            raise AssertionError

        __len__ = __iter__ = __sizeof__

    arrays = [np.ones(12_500) for _ in range(100)]
    for value in (
        arrays,
        Box(arrays),
        collections.deque(arrays),
        {str(number): array[1:] for number, array in enumerate(arrays)},
        [str(number).ljust(950) for number in range(10_000)],
        pd.DataFrame({"a": np.ones(1_250_000)}),
    ):
        assert 8 * MB < holders.estimate_size(value) < 12 * MB
    assert holders.estimate_size([arrays[0]] * 1000) < 10 * MB
    assert holders.estimate_size(np) == 0


def test_the_outcome_names_only_variables_that_hold_much():
    text = describe_outcome(0, 500 * MB, {"i": 28, "parts": 100 * MB, "rows": 400 * MB})
    assert "rows (about 400 MB), parts (about 100 MB)" in text and text.endswith("del rows, parts")
    assert "%ray_state" in describe_outcome(0, 500 * MB, {"i": 28})
    assert "still holds" not in describe_outcome(500 * MB, 30 * MB, {"old": 900 * MB})


@pytest.fixture
def capped_kernel(user, tmp_path):
    def start(limit):
        return user.new_kernel(python=stack.enter_context(capped_python(tmp_path, limit)))

    with contextlib.ExitStack() as stack:
        yield start
        user.leave()


def test_a_greedy_cell_gets_an_error_and_one_that_fits_does_not(capped_kernel):
    kernel = capped_kernel("600M")
    handlers = "[str(signal.getsignal(number)) for number in signal.valid_signals() - {signal.SIGTERM}]"
    kernel.run("import numpy as np, os, signal, sys\nprecious = [1]")
    before = kernel.value(handlers)
    keep(kernel)
    assert kernel.value(handlers) == before

    result = kernel.run("def f():\n parts = []\n while True: parts.append(np.ones(1_000_000))\nf()", check=False)
    assert result.error.startswith(STOPPED) and "of the 629 MB set by the container's" in result.error
    assert "Freed " in result.stderr and "still holds" not in result.stderr

    kernel.run("try: f()\nexcept MemoryError: pass")
    assert kernel.value("__import__('psutil').Process().memory_info().rss") < 300 * MB

    kernel.run("untouched = np.zeros(10**9); untouched[::10**7] = 1; del untouched")
    kernel.run("with open('big', 'wb') as file:\n for _ in range(70): file.write(bytes(10**7)); os.fsync(file)")
    kernel.run("os.remove('big'); del file; fits = [np.ones(1_000_000) for _ in range(45)]")
    kernel.run("del fits; fits = [np.ones(1_000_000) for _ in range(45)]; del fits")

    kernel.run("import gc; old = [np.ones(1_000_000) for _ in range(35)]; old.append(old); _ = gc.collect()")
    kernel.run("%ray_state exclude old")
    kernel.run("del old; fits = [np.ones(1_000_000) for _ in range(45)]; del fits")  # It fits once `old` is collected.

    result = kernel.run("rows = []\nwhile True: rows.append(str(len(rows)) * 100)", check=False)
    assert result.error.startswith(STOPPED) and result.stderr.count("To free that, run: del rows\n") == 1
    # Python 3.11 has no line for the jump that ends this loop, and IPython cannot show an error that is raised there.
    result = kernel.run("rows = []\nfor n in range(1, 10**9):\n if n: rows += [f'{n:1000}']", check=False)
    assert result.error.startswith(STOPPED) and "Unexpected exception" not in result.stdout
    kernel.run("del rows; precious.append(2)")

    result = kernel.run("precious.append('half done'); f()", check=False)
    assert result.error.startswith(STOPPED) and kernel.value("precious") == [1, 2, "half done"]
    kernel.run(re.search(r"before you run it again, run: (.*)", result.stderr)[1])
    kernel.run("%ray_state save")
    assert kernel.value("sys.gettrace()") is None
    kernel.kill()
    keep(kernel)
    assert kernel.value("precious") == [1, 2]


@pytest.mark.extended
def test_ray_works_after_the_error_and_a_greedy_task_does_not_stop_the_cell(capped_kernel):
    kernel = capped_kernel("1400M")
    kernel.run(START)
    kernel.run("import numpy as np, ray, sys\nref = ray.put(b'x' * 10**7)")
    result = kernel.run("def f():\n parts = []\n while True: parts.append(ray.get(ref))\nf()", check=False)
    assert result.error.startswith(STOPPED) and "Freed " in result.stderr
    assert kernel.value("ray.get(ray.remote(lambda: 7).remote()), sys.gettrace()") == [7, None]

    kernel.run("def greedy():\n parts = []\n while True: parts.append(np.ones(10**6))")
    kernel.run(
        "task, mine = ray.remote(max_retries=0)(greedy).remote(), []\n"
        "while not ray.wait([task], timeout=0.05)[0]: mine = [*mine[-200:], b'x' * 500_000]"
    )
    assert "MemoryError: ray-notebook" not in kernel.run("ray.get(task)", check=False).error

    kernel.run("%ray_start --no-memory-guard")
    assert "ray-notebook-memory" not in kernel.value("[t.name for t in __import__('threading').enumerate()]")

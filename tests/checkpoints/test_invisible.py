"""A kernel that is being saved computes what one that is not would, and lives wherever that one would."""

import psutil
import pytest

from ray_notebook.host.processes import ProcessId
from support.cells import GATE
from support.keeping import keep
from support.memory_cap import capped_python
from support.waiting import wait_for

SAVED = "{each.name for each in __import__('ray_notebook').state.list().variables if each.saved and not each.caveat}"


@pytest.fixture
def saving(kernel):
    keep(kernel)
    return kernel


@pytest.fixture
def attached(shared):
    yield shared.kernel()
    shared.close_kernels()


def saved(kernel):
    return set(kernel.value(f"list({SAVED})"))


def test_threads_in_blas_openmp_and_grpc_neither_stop_a_cell_nor_a_save(saving):
    saving.run(
        "import grpc, threading, numpy as np\nfrom concurrent.futures import ThreadPoolExecutor\n"
        "from sklearn.cluster import KMeans\n"
        "server = grpc.server(ThreadPoolExecutor(1)); echo = grpc.unary_unary_rpc_method_handler(lambda x, _: x)\n"
        "server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler('s', {'echo': echo})])\n"
        "server.add_insecure_port('unix:socket'); server.start()\n"
        "call = grpc.insecure_channel('unix:socket').unary_unary('/s/echo')\n"
        "A = np.random.default_rng(0).random((300, 300)); turns = [0, 0, 0]; log = []\n"
        "def loop(n, work):\n while True: work(); turns[n] += 1\n"
        "for pair in enumerate([lambda: A @ A, lambda: KMeans(2, n_init=1).fit(A), lambda: call(b'x')]):\n"
        " threading.Thread(target=loop, args=pair, daemon=True).start()"
    )
    for step in range(15):
        saving.run(f"log.append({step})", timeout_s=60)
    before = saving.value("turns")
    wait_for(lambda: all(now > then for now, then in zip(saving.value("turns"), before, strict=True)))
    assert saving.value("call(b'still').decode()") == "still"
    saving.kill()
    keep(saving)
    assert saving.value("log") == list(range(15))


def test_the_users_children_signal_handlers_and_fork_hooks_see_nothing(saving):
    saving.run(
        "import os, signal, threading, time, numpy as np; events = []; big = np.ones(20_000_000)\n"
        "note = lambda what: lambda *_: open('events', 'a').write(what)\n"
        "signal.signal(signal.SIGCHLD, note('signal')); signal.signal(signal.SIGALRM, note('alarm'))\n"
        "os.register_at_fork(before=note('before'), after_in_parent=note('parent'), after_in_child=note('child'))\n"
        "class Local:\n def __del__(self): note('finalizer')()\n"
        "local = threading.local(); ready = threading.Event()\n"
        "def hold(): local.x = Local(); ready.set(); time.sleep(999)\n"
        "threading.Thread(target=hold, daemon=True).start()\n"
        "ready.wait(); signal.setitimer(signal.ITIMER_REAL, 999)"
    )
    assert "big" in saved(saving) and not (saving.cwd / "events").exists()
    saving.run("big += 1")
    assert "ChildProcessError" in saving.run("os.wait()", check=False).error
    saving.run("big += 1")
    saving.run("child = os.fork() or os._exit(7); waited = os.wait()")
    assert saving.value("[waited[0] == child, waited[1] >> 8, signal.getitimer(signal.ITIMER_REAL)[0] > 900]") == [
        True,
        7,
        True,
    ]


def test_saving_holds_no_object_descriptor_or_lock(saving):
    saving.run("import fcntl, mmap, socket, numpy as np, pyarrow as pa; slow = [{} for _ in range(200_000)]")
    saving.run(
        "open('data', 'wb').write(bytes(8000)); file = open('data', 'rb'); fcntl.flock(file, fcntl.LOCK_EX)\n"
        "with open('data', 'rb') as other: mm = mmap.mmap(other.fileno(), 0, access=mmap.ACCESS_READ)\n"
        "a, b = np.frombuffer(mm), pa.py_buffer(mm); server = socket.create_server(('127.0.0.1', 0)); slow;"
    )
    saving.run(
        "del a, b; mm.close(); address = server.getsockname(); server.close(); socket.create_server(address).close()\n"
        "file.close(); fcntl.flock(open('data'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    )
    assert saving.value("mm.closed")


def test_saving_runs_none_of_the_users_code_in_the_kernel_and_changes_no_shared_memory(saving):
    saving.run(
        "import grpc, os, numpy as np; channel = grpc.insecure_channel('unix:nowhere'); pid = os.getpid(); calls = []\n"
        "def spy(name, base):\n"
        " def method(self, *arguments):\n"
        "  if armed: calls.append(name)\n"
        "  return getattr(base, name)(self, *arguments)\n"
        " return method\n"
        "armed = False; hooks = '__len__ __iter__ __getattribute__ __getitem__ __eq__ __reduce_ex__'.split()\n"
        "kinds = [type('Spy', (b,), {name: spy(name, b) for name in hooks}) for b in (list, dict, np.ndarray)]\n"
        "spies = [kinds[0](range(999)), kinds[1](a=1), np.ones(3).view(kinds[2])]; one, two, three = spies\n"
        "class Edits:\n def __getstate__(self): del self.__dict__['model']; return self.__dict__\n"
        "class Writes:\n def __getstate__(self): mapped[0] = 9; return {}\n"
        "edits = Edits(); edits.model = 1; writes = Writes(); mapped = np.memmap('m', 'u1', 'w+', shape=9)\n"
        "armed = True"
    )
    assert "mapped" in saved(saving)
    assert saving.value("[calls, edits.model, int(mapped[0])]") == [[], 1, 0]


def test_a_cell_that_rewrites_most_of_the_memory_fits_as_it_does_without_saving(new_kernel, tmp_path):
    with capped_python(tmp_path, "800M") as python:
        kernel = new_kernel(python=python)
        try:
            keep(kernel)
            cells = [
                "import numpy as np; a = np.ones(60_000_000)",
                "a += 1",
                "a += 1",
                "del a; b = np.ones(60_000_000)",
            ]
            for request in [kernel.send(cell) for cell in (*cells, "b *= 3")]:
                assert not kernel.result(request).error
            kernel.kill()
            keep(kernel)
            assert kernel.value("[b.min(), b.max(), 'a' in dir()]") == [3, 3, False]
        finally:
            kernel.shutdown()


def test_objects_that_memory_is_too_short_to_read_cost_only_themselves(new_kernel, tmp_path):
    with capped_python(tmp_path, "500M") as python:
        kernel = new_kernel(python=python)
        try:
            keep(kernel)
            kernel.run("rows = [{'n': 1}]")
            kernel.run("small = [1]; rows += [{'n': n} for n in range(1_300_000)]")
            assert "too little free memory" in kernel.run("%ray_state").text
            assert "small" in saved(kernel) and kernel.value("len(rows)") == 1_300_001
        finally:
            kernel.shutdown()


def test_saving_a_ref_leaves_the_users_classes_alone_and_a_restored_one_gives_their_instances(attached):
    attached.run("import ray; S = 1\nclass M:\n lr = 0.1\n def f(self): return S")
    attached.run("ref = ray.put(M()); later = ray.remote(lambda m: (__import__('time').sleep(1), m)[1]).remote(M())")
    attached.run("S = 2; M.lr = 0.5")
    wait_for(lambda: "later" in saved(attached))
    assert attached.value("[M().f(), M.lr]") == [2, 0.5]
    attached.run("%%ray_job made --wait\nmade = M()")
    assert attached.value("[M().f(), M.lr, isinstance(made, M)]") == [2, 0.5, True]
    attached.crash()
    attached.run("%load_ext ray_notebook\n%ray_start")
    assert attached.value("[M().f(), M.lr, isinstance(ray.get(ref), M), isinstance(ray.get(later), M)]") == [
        2,
        0.5,
        True,
        True,
    ]


def test_the_value_of_a_ref_is_never_loaded_by_a_save_or_a_restore(attached):
    attached.run(
        "import ctypes, ray, numpy as np\nclass Bomb:\n def __reduce__(self): return ctypes.string_at, (0,)\n"
        "bomb = ray.put(Bomb()); nested = ray.put([bomb]); kinds = [ray.put(v) for v in (b'', None, np.arange(9e4))]\n"
        "many = [ray.remote(lambda: [{} for _ in range(200_000)]).remote() for _ in range(10)]\n"
        "ray.wait(many, num_returns=10, fetch_local=False)\n"
        "rss = lambda: __import__('psutil').Process().memory_info().rss\n"
        "before = rss()"
    )
    assert {"bomb", "kinds", "many"} <= saved(attached) and "nested" not in saved(attached)
    assert attached.value("rss() - before") < 50e6
    attached.kill()
    assert "further ObjectRefs" in attached.run("%load_ext ray_notebook\n%ray_start").text
    assert attached.value("[len(ray.get(many[9])), ray.get(kinds[0]) == b'', ray.get(kinds[1]), 'bomb' in dir()]") == [
        200_000,
        True,
        None,
        True,
    ]
    assert attached.value("bool((ray.get(kinds[2]) == np.arange(9e4)).all())")


def test_an_array_from_the_object_store_is_saved_though_the_next_cell_reuses_its_memory(attached):
    attached.run("import ray, numpy as np; slow = [{} for _ in range(300_000)]")
    first = attached.send("slow; view = ray.get(ray.put(np.ones(10**7)))")
    attached.send("del view; [ray.put(np.full(10**7, 7.0)) for _ in range(4)]; __import__('ctypes').string_at(0)")
    attached.result(first)
    attached.revive()
    attached.run("%load_ext ray_notebook\n%ray_start")
    assert attached.value("[view.min(), view.max()]") == [1, 1]


def test_the_kernels_log_has_each_save_and_restore_and_no_value(saving):
    saving.run("words = ['unmistakable']; pipe = (n for n in 'ab')")
    saving.run("%ray_state")
    assert "not saved: ['pipe']" in saving.run("%ray_logs kernel").text
    saving.crash()
    keep(saving)
    log = saving.run("%ray_logs kernel").text
    assert "Loaded checkpoint" in log and "unmistakable" not in log


def test_calling_a_function_does_not_read_large_variables_that_it_does_not_name(cells, monkeypatch):
    monkeypatch.setattr("ray_notebook.checkpoints.save.background.SHARE_OF_A_CORE", 1e-6)
    cells.run("rows = [{} for _ in range(100_000)]\ndef uncalled(): return rows\ndef small(): pass").restored()
    cells.run("small()").restored()
    assert cells.report.read_earlier == ["rows"]
    cells.run("uncalled()").restored()
    assert cells.report.read_earlier == []


_FROM_THE_STORE = """
import numpy as np, polars as pl, pyarrow as pa, ray
def borrow(count=30_000, fill=1):
    return ray.get(ray.put(np.full(count, fill)))
class Copied:
    def __init__(self, array): self.array = array
    def __reduce__(self): return Copied, (self.array.tolist(),)
"""


def test_whatever_uses_the_object_store_is_saved_right_though_later_cells_reuse_that_memory(attached):
    """The writer cannot tell where most of these lie, and the kernel looks only at the first items of a long list."""
    attached.run(f"{_FROM_THE_STORE}\n{GATE}\n%ray_state save")
    gate = attached.cwd / "gate"
    gate.touch()
    attached.run("held = gate")
    made = "borrow(), pl.Series(borrow()), Copied(borrow()), ray.get(ray.put(pa.table({'a': borrow()})))"
    attached.run(f"values = [[] for _ in range(300)] + [{made}]")
    cell = attached.value("get_ipython().execution_count - 1")
    attached.run("del values; others = [borrow(fill=2) for _ in range(20)]")
    gate.unlink()
    attached.run(f"%ray_state restore values --cell {cell}")
    attached.run("array, series, copied, table = values[-4:]")
    assert attached.value("[np.unique(x).tolist() for x in (array, series, copied.array, table['a'])]") == [[1]] * 4


def test_the_object_store_gets_its_memory_back_when_the_writers_have_ended(attached):
    attached.run(f"{_FROM_THE_STORE}\nfrom ray_notebook.engine import store_views\nkept, dropped = borrow(), borrow()")
    count = "with store_views.hold() as held: {}\nprint(len(held)); del held"
    assert attached.run(count.format("pass")).stdout == "2\n"
    attached.run("del dropped")
    assert attached.run(count.format("pass")).stdout == "1\n"
    assert attached.run(count.format("borrow().sum()")).stdout == "2\n"
    attached.run("del kept\n%ray_state save")
    in_use = "ray._private.internal_api.get_memory_info_reply(ray._private.state.state).store_stats.num_local_objects"
    attached.run("import ray._private.internal_api")
    wait_for(lambda: attached.value(in_use) == 0)


def test_a_waiting_writer_stores_the_right_value_of_a_ref_that_later_cells_drop(attached):
    """The second writer gets the ref's memory from the first save, which is over long before it reads that."""
    attached.run(f"import numpy as np, ray\n{GATE}\n%ray_state save")
    gate = attached.cwd / "gate"
    gate.touch()
    attached.run("ref = ray.put(np.full(30_000, 1)); held = gate")
    first = set(psutil.Process(attached.pid).children())
    cell = attached.value("get_ipython().execution_count - 1")
    (second,) = set(psutil.Process(attached.pid).children()) - first
    second.suspend()
    gate.unlink()
    wait_for(lambda: not any(ProcessId.of(process.pid) for process in first))
    attached.run("del ref")
    attached.run("others = [ray.put(np.full(30_000, 2)) for _ in range(20)]")
    second.resume()
    attached.run(f"%ray_state restore ref --cell {cell}")
    assert attached.value("int(ray.get(ref)[0])") == 1

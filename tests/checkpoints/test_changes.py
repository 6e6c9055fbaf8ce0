"""Every change is caught, and little else is written."""

import errno
import gc
import pickle
import random
import sys
import types
import weakref

import pytest

from ray_notebook import checkpoints
from ray_notebook.checkpoints.serializers import definitions
from ray_notebook.checkpoints.storage import manifest
from ray_notebook.errors import RayNotebookError
from support.namespaces import fresh
from support.waiting import wait_for


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", types.ModuleType("library"))


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("", "data[0][0] = 1"),
        ("other = data", "other[0][0] = 1"),
        ("inner = data[0]", "inner[0] = 1"),
        ("def f(): data[0][0] = 1\ndef g(): f()", "g()"),
        ("class C:\n def f(self): data[0][0] = 1\nc = C(); del C", "c.f()"),
        ("def f():\n global data; data = [[1]]", "f()"),
        ("", "data[0][0] = 1; 1 / 0"),
        ("", "globals()['da' + 'ta'][0][0] = 1"),
        ("import library; library.held = data", "library.held[0][0] = 1; del library.held"),
        ("import library; library.held = data[0]", "library.held[0] = 1"),
        ("import library; library.call = lambda: data[0].__setitem__(0, 1)", "library.call()"),
        ("steps = (data[0].__setitem__(0, 1) for _ in 'a')", "next(steps)"),
    ],
)
def test_a_change_is_caught_however_it_is_made(either, library, setup, change):
    either.run("data = [[0]]").run(setup).run("len('')").checkpointer.flush()
    assert either.run(change, raises=ZeroDivisionError).restored()["data"] == [[1]]


def test_a_threads_change_is_caught_by_a_cell_that_touches_nothing(either):
    either.run(
        "import threading; data = [0]; go, done, end = (threading.Event() for _ in range(3))\n"
        "def work(): go.wait(); data[0] = 1; done.set(); end.wait()\n"
        "threading.Thread(target=work, daemon=True).start()"
    )
    either.namespace["go"].set()
    either.namespace["done"].wait()
    assert either.run("x = 1").restored()["data"] == [1]
    either.namespace["end"].set()


@pytest.mark.parametrize("make", ["(n, 0)", "Decimal(n)", "'x' * 200 + str(n)"])
def test_a_value_that_a_function_rebinds_is_caught_even_at_the_same_address(either, make):
    either.run(f"from decimal import Decimal\ndef step(n):\n global best; best = None; best = {make}")
    for n in range(6):
        assert either.run(f"step({n})").restored()["best"] == either.namespace["best"]


def test_a_callbacks_changes_are_not_hidden_by_a_cell_that_touches_nothing(cells):
    cells.run("clicks = 0; log = []; note = lambda: log.append(1)\ndef count():\n global clicks; clicks += 1")
    cells.namespace["count"]()
    assert cells.run("x = 1").restored()["clicks"] == 1
    cells.namespace["note"]()
    assert cells.run("x = 2").restored()["log"] == [1]


@pytest.mark.parametrize("seed", range(6))
def test_any_run_of_cells_is_restored_with_its_sharing(new_cells, seed):
    chance, cells = random.Random(seed), new_cells(fork=seed < 2)
    templates = [
        *("{a} = {n}", "{a} = [{n}]", "{a} = {{'k': [{n}]}}", "{a} = {b}", "{a} = [{b}, {c}]", "del {a}", "{a} += 1"),
        *("{a}.append({b})", "{a}.append({n})", "{a} = {b}[0]", "{a}['k'].append({b})", "{a} = {b}['k']", "{a}.pop()"),
    ]
    for _ in range(25 if seed < 2 else 120):
        a, b, c = chance.choices("pqrs", k=3)
        cells.run(chance.choice(templates).format(a=a, b=b, c=c, n=chance.randrange(99)), raises=Exception)
        if chance.random() < 0.4:
            # A pickle spells out which objects are the same one.
            spelled = [
                pickle.dumps([(name, namespace[name]) for name in "pqrs" if name in namespace])
                for namespace in (cells.namespace, cells.restored())
            ]
            assert shape(pickle.loads(spelled[0]), {}) == shape(pickle.loads(spelled[1]), {})
            assert (cells.report.cell.count, cells.report.later_cells) == (cells.count, ())


def shape(value, seen):
    if not isinstance(value, list | dict | tuple):
        return value
    if id(value) in seen:
        return "again", seen[id(value)]
    seen[id(value)] = len(seen)
    return type(value), [shape(item, seen) for item in (value.values() if isinstance(value, dict) else value)]


def test_deleted_names_stay_deleted(either):
    either.run("a = [1]; b = [a]; n = 1").run("del n").run("del a")
    assert either.restored().keys() - fresh().keys() == {"b"}
    assert either.run("del b").restored() == fresh()


@pytest.mark.parametrize(
    ("make", "change"),
    [
        ("import numpy as np; big = np.arange(2_000_000)", "big[5] = -1"),
        ("big = {str(i): i for i in range(600_000)}", "big['5'] = 'a longer value'"),
    ],
)
def test_one_changed_element_rewrites_little(cells, make, change):
    before = cells.run(make).files()
    after = cells.run(change).files()
    assert 0 < sum(after[name] for name in after.keys() - before.keys()) <= 0.02 * sum(before.values())


def test_data_that_nothing_can_have_reached_is_not_read_again(new_cells, monkeypatch):
    monkeypatch.setattr("ray_notebook.checkpoints.save.plan.SMALL_VALUES_S", 0)
    cells = new_cells(fork=False).run("import numpy as np; big = np.arange(100_000)\ndef uncalled(): return big")
    monkeypatch.setattr("ray_notebook.checkpoints.storage.chunks.Chunks.put_buffer", None)
    assert len(cells.run("y = [len('')]").restored()["big"]) == 100_000


def test_a_large_value_that_no_cell_named_is_listed_until_the_background_has_read_it(cells, library, monkeypatch):
    monkeypatch.setattr("ray_notebook.checkpoints.save.background.SHARE_OF_A_CORE", 1e-6)
    cells.run("import library; rows = [{'n': n} for n in range(50_000)]; library.held = rows").checkpointer.flush()
    cells.run("library.held[0]['n'] = -1").restored()
    assert cells.report.read_earlier == ["rows"]
    monkeypatch.setattr("ray_notebook.checkpoints.save.background.SHARE_OF_A_CORE", 10)
    cells.run("del library.held")
    wait_for(lambda: cells.restored()["rows"][0] == {"n": -1})
    assert cells.report.read_earlier == [] and cells.report.cell.count == 3


@pytest.mark.parametrize(
    ("take", "check"),
    [
        ("taken = library.box[0]", "taken is rows"),
        ("taken = library.box[0][0]", "taken is rows[0]"),
        ("taken = [library.box[0][0]]", "taken[0] is rows[0]"),
        ("taken = [[]]; library.box[0].append(taken[0])", "taken[0] is rows[1]"),
    ],
)
def test_what_two_saves_read_is_shared_once_the_background_has_caught_up(cells, library, monkeypatch, take, check):
    monkeypatch.setattr("ray_notebook.checkpoints.save.plan.SMALL_VALUES_S", 0)
    monkeypatch.setattr("ray_notebook.checkpoints.save.background.SHARE_OF_A_CORE", 10)
    cells.run("import library; rows = [[0]]; library.box = [rows]").checkpointer.flush()
    cells.run(take)
    wait_for(lambda: cells.restored() and not cells.report.read_earlier)
    assert eval(check, cells.restored())


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("import __main__ as main; name = 'data'", "getattr(main, name).append(1)"),
        ("import sys\ndef f(): sys.modules['__main__'].data.append(1)", "f()"),
        ("def f():\n import __main__ as main; main.data.append(1)", "f()"),
        ("import sys\ndef f(): sys._getframe().f_globals['data'].append(1)", "f()"),
    ],
)
def test_a_large_value_is_read_when_a_cell_reaches_the_namespace_itself(new_cells, monkeypatch, setup, change):
    monkeypatch.setattr("ray_notebook.checkpoints.save.plan.SMALL_VALUES_S", 0)
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    monkeypatch.setattr("support.namespaces.fresh", lambda: vars(sys.modules["__main__"]))
    cells = new_cells(fork=False).run("data = []").run(setup).run(change)
    assert cells.restored({})["data"] == [1]


def test_a_class_keeps_an_attribute_whose_value_its_base_has_too(new_cells):
    cells = new_cells(fork=False).run("class Base: rate = 1\nclass Leaf(Base): rate = 1")
    definitions.forget_classes()
    cells.check("Base.rate = 2; assert Leaf.rate == 1")


@pytest.mark.parametrize("name", ["a", "z"], ids=["read last", "read first"])
@pytest.mark.parametrize("make", ["argparse.Namespace(n=1)", "Settings()"])
def test_the_attributes_of_an_instance_stay_shared_with_a_variable(new_cells, make, name):
    cells = new_cells(fork=False).run(f"import argparse\nclass Settings: pass\nargs = {make}; {name} = vars(args)")
    cells.check(f"args.n = 2; assert {name} == {{'n': 2}}")


def test_attributes_that_cannot_stay_shared_have_a_caveat(new_cells):
    cells = new_cells(fork=False).run("import types; args = types.SimpleNamespace(n=1); config = vars(args)")
    assert "`config` is the `vars()`" in cells.caveats()["args"]


def test_a_variable_that_fails_after_its_pickling_lends_no_part_to_another(new_cells, monkeypatch):
    def note(self, entry, part_ids):
        if part_ids and errors:
            raise errors.pop()
        return set()

    cells, errors = new_cells(fork=False).run("a, b = [['old']], [0]; b[0] = a[0]"), [OSError(errno.ENOSPC, "full")]
    monkeypatch.setattr("ray_notebook.checkpoints.save.shared_parts.SharedParts.note", note)
    namespace = cells.run("a[0] = b[0] = ['new']").restored()
    assert sorted([namespace["a"], namespace["b"]]) == [[["new"]], [["old"]]] and len(cells.caveats()) == 1


@pytest.mark.parametrize("is_new", [True, False], ids=["in a new kernel", "in the same"])
@pytest.mark.parametrize(
    "arrange",
    ["item = Leaf()", "item = Leaf(); del Base, Middle, Leaf", "a = [Base.log]; item = Leaf(); del Base, Middle, Leaf"],
)
def test_loading_an_instance_leaves_the_data_of_its_classes_as_it_was(new_cells, arrange, is_new):
    cells = new_cells(fork=False).run(
        "class Base:\n log, loads = [], 0\n def __init__(self): self.n = 1\n"
        " def __setstate__(self, state): vars(self).update(state); self.log.append(1); type(self).loads += 1\n"
        "class Middle(Base): pass\nclass Leaf(Middle): loads = 0"
    )
    cells.run(arrange).checkpointer.flush()
    if is_new:
        definitions.forget_classes()
    else:
        type(cells.namespace["item"]).loads = 7
    cells.check(f"assert (item.n, item.log, item.loads) == (1, [], {0 if is_new or 'del' not in arrange else 7})")


def test_saving_keeps_nothing_alive(either):
    either.run("class A: pass\na = A()")
    alive = weakref.ref(either.namespace["a"])
    either.run("del a")
    assert alive() is None


def test_restoring_keeps_nothing_alive(cells):
    namespace = cells.run("class A: pass\na = A()").restored()
    alive = weakref.ref(namespace.pop("a"))
    assert alive() is None


def test_large_arrays_load_beside_the_rest_and_still_share_and_fail_alone(new_cells, monkeypatch):
    monkeypatch.setattr("ray_notebook.checkpoints.load.second_thread._FROM_BYTES", 1)
    cells = new_cells(fork=False).run("import numpy as np; a, b, c = (np.full(20_000, n) for n in range(3)); v = b[:2]")
    (cells.folder / "chunks" / manifest.newest(cells.folder).entries["c"].buffers[0][0]).write_bytes(b"")
    namespace = cells.restored()
    assert [variable.name for variable in cells.report.lost] == ["c"]
    assert namespace["v"].base is namespace["b"] and (namespace["a"].sum(), namespace["b"].sum()) == (0, 20_000)
    alive = weakref.ref(namespace.pop("a"))
    assert alive() is None and gc.isenabled() and not list(cells.folder.glob("*.suspect"))


def test_undo_takes_back_the_last_change_and_then_itself(either):
    either.run("a = [1]; b = [a]; other = [0]; n = 1").run("a.append(2); del n; new = 3").run("len(a)").run("")
    other = either.namespace["other"]
    report = either.checkpointer.undo()
    assert (report.cell.count, report.removed) == (1, ["new"])
    either.run("assert a == [1] and b[0] is a and n == 1")
    assert either.namespace["other"] is other
    either.checkpointer.undo()
    either.run("assert a == [1, 2] and new == 3")


def test_undo_sees_that_a_variable_holds_another_part_of_the_same_value(either):
    either.run("results = [[1], [2], [3]]")
    either.run("best = [results[0]]").run("best[0] = results[1]").run("_ = results[2]")
    assert either.checkpointer.undo().cell.count == 2
    either.run("assert best[0] is results[0] and results == [[1], [2], [3]]")


def test_a_look_at_a_frame_is_not_the_change_that_an_undo_takes_back(new_cells):
    cells = new_cells(fork=False).run("import pandas as pd; df = pd.DataFrame({'a': [1, 2], 's': ['x', 'y']})")
    cells.run("df = df.drop(0)").run("_ = df['a']").run("_ = df.iloc[:1]").run("_ = df")
    cells.checkpointer.undo()
    assert len(cells.namespace["df"]) == 2


def test_undo_with_nothing_earlier_says_so(cells):
    with pytest.raises(RayNotebookError, match="no earlier checkpoint"):
        cells.run("a = 1").checkpointer.undo()


def test_exclusions_are_listed_and_carried_to_the_next_run(new_cells):
    first, second = new_cells().run("a = [1]; b = 2"), new_cells()
    first.checkpointer.exclude(["a", "b"])
    assert first.run("").run("b = 3").lost() == dict.fromkeys("ab", "it is excluded")
    second.checkpointer.restore(first.folder)
    assert second.checkpointer.excluded == {"a", "b"}
    first.checkpointer.include(["a"])
    assert first.run("").restored()["a"] == [1]


def test_a_restore_keeps_the_names_that_are_there(cells):
    namespace = cells.run("a = [1]; b = [a]").restored({"a": "mine"})
    assert (namespace, cells.report.kept) == ({"a": "mine", "b": [[1]]}, ["a"])


def test_values_travel_to_a_job_and_back(tmp_path):
    kernel, job = fresh(), fresh()
    exec("k = 2; unused = 0; api_key = 'abc'\nclass C:\n def f(self): return k\nc = C()", kernel)
    source = "result = C(); n = c.f() * len(api_key)"
    names = checkpoints.names_read({"C", "c", "api_key", "len"}, kernel)
    assert names == {"C", "c", "k", "api_key"}
    assert all(variable.saved for variable in checkpoints.save_values(tmp_path / "in", kernel, names))
    checkpoints.load_values(tmp_path / "in", job)
    exec(source, job)
    checkpoints.save_values(tmp_path / "out", job, ["result", "n"])
    checkpoints.load_values(tmp_path / "out", kernel)
    assert isinstance(kernel["result"], kernel["C"]) and kernel["n"] == 6

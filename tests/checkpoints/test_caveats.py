"""Each variable comes back right, or has a caveat that was shown beforehand."""

import ctypes
import marshal
import os
import sys

import pytest

from ray_notebook import checkpoints
from ray_notebook.checkpoints.load import trial
from ray_notebook.checkpoints.serializers import imports
from ray_notebook.checkpoints.storage import manifest
from ray_notebook.host.limits import MemoryUsage
from support.namespaces import fresh
from support.needs import need

KEY = "sk-" + "a1B2" * 8
RIGHT = {
    "an attribute of a subclass of Counter": (
        "import collections\nclass Tally(collections.Counter):\n unit = 'words'\nt = Tally('aab'); t.unit = 'letters'",
        "assert (t.unit, t['a']) == ('letters', 2)",
    ),
    "attributes of other subclasses": (
        "import collections, datetime, decimal\n"
        "made = [type('S', (base,), {})(*arguments) for base, arguments in "
        "((collections.defaultdict, [int]), (datetime.date, [2020, 1, 2]), (decimal.Decimal, [1]))]\n"
        "for each in made: each.tag = [1]",
        "assert [each.tag for each in made] == [[1]] * 3 and made[1].day == 2",
    ),
    "views of a dict": (
        "import types; d = {'a': 1}; keys, values, items, proxy = d.keys(), d.values(), d.items(), "
        "types.MappingProxyType(d)",
        "d['b'] = 2; assert list(keys) == list(proxy) == ['a', 'b'] and sum(values) == 3 and ('b', 2) in items",
    ),
    "a weak reference": (
        "import weakref\nclass Node: pass\nparent, child = Node(), Node(); child.up = weakref.ref(parent)\n"
        "dead = weakref.ref(Node())",
        "assert child.up() is parent and dead() is None",
    ),
    "a metaclass that registers its classes": (
        "registry = []\nclass Meta(type):\n def __init__(cls, *args): super().__init__(*args); registry.append(cls)\n"
        "class A(metaclass=Meta): pass\nclass B(A): pass",
        "assert registry == [A, B]\nclass C(B): pass\nassert registry == [A, B, C]",
    ),
    "__init_subclass__": (
        "class Base:\n known = {}\n def __init_subclass__(cls, name): Base.known[name] = cls\n"
        "class A(Base, name='a'): pass",
        "assert Base.known == {'a': A}\nclass B(Base, name='b'): pass\nassert list(Base.known) == ['a', 'b']",
    ),
    "a counter in __new__": (
        "made = []\nclass A:\n count = 0\n def __new__(cls, x):\n  A.count += 1; self = super().__new__(cls)\n"
        "  made.append(self); return self\na, b = A(1), A(2)",
        "assert A.count == 2 and made == [a, b]",
    ),
    "a __reduce__ that runs the constructor": (
        "n, log = 0, []\nclass A:\n count = 0\n def __init__(self):\n  global n; n += 1; A.count += 1; log.append(1)\n"
        " def __reduce__(self): return A, ()\na = A()",
        "assert (n, A.count, log) == (1, 1, [1])",
    ),
    "an exception with its own constructor": (
        "class Bad(Exception):\n def __init__(self, a, b): super().__init__(f'{a}{b}'); self.b = b\ne = Bad(1, 2)",
        "assert (str(e), e.b) == ('12', 2)",
    ),
    "functions of a script that share a global": (
        "scope = {'__name__': '__main__'}\n"
        "exec('import xml.dom.minidom\\nn = 0\\ndef up():\\n global n; n += 1\\ndef get(): return n', scope)\n"
        "up, get = scope['up'], scope['get']; del scope; up()",
        "up(); assert get() == 2",
    ),
    "a file's name that is no credential": (
        "s3_key = 'train-2024-01-01.parquet'; cache_key = 'results-of-2024-model-7'",
        "assert s3_key.endswith('parquet') and cache_key",
    ),
    "markers that a module compares by identity": (
        "import argparse, dataclasses, functools; marks = [functools._NOT_FOUND, dataclasses.KW_ONLY]\n"
        "parser = argparse.ArgumentParser('p'); own = object(); holder = [own]",
        "assert marks[0] is functools._NOT_FOUND and marks[1] is dataclasses.KW_ONLY and holder[0] is own\n"
        "assert vars(parser.parse_args([])) == {}",
    ),
    "a combination of flags": (
        "import enum\nclass Mode(enum.Flag):\n A = 1\n B = 2\nmode = Mode.A | Mode.B",
        "assert mode == Mode.A | Mode.B",
    ),
    "a class that holds its own bound method": (
        "class A:\n @classmethod\n def f(cls): return cls\nA.table = [A.f]",
        "assert A.table[0]() is A",
    ),
    "subclasses of ndarray, their attributes and their views": (
        "import numpy as np\nclass Tagged(np.ndarray):\n def __array_finalize__(self, old): self.unit = None\n"
        "t = Tagged((3,)); t.unit = 'm'; tail = t[1:]; data = np.zeros(2); masked = np.ma.array(data, hard_mask=True)",
        "t[:] = data[:] = 4; assert (t.unit, tail[0], masked[0], masked.hardmask) == ('m', 4, 4, True)",
    ),
    "a cache that pickling leaves out": (
        "class A:\n def __getstate__(self): return {'x': self.x}\na = A(); a.x = 1; a._cache = {1: 2}",
        "assert a.x == 1",
    ),
}


@pytest.mark.parametrize("case", RIGHT)
def test_what_pickle_alone_would_change_comes_back_right(cells, case):
    cell, check = RIGHT[case]
    cells.run(cell)
    # A new kernel does not have the classes.
    checkpoints_module = sys.modules["ray_notebook.checkpoints.serializers.definitions"]
    cells.checkpointer.flush()
    checkpoints_module.forget_classes()
    cells.check(check)
    assert cells.caveats() == {}


DROPS = "class A:\n def __getstate__(self): return {{k: v for k, v in vars(self).items() if k != '{}'}}\na = A()\n"


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        (DROPS.format("groups") + "a.groups = [1]; a.x = 1", "without `groups`"),
        (DROPS.format("_groups") + "a._groups = [1]; a.x = 1", "without `_groups`"),
        ("class A:\n def __setstate__(self, state): self.n = 0\na = A(); a.n = 5", "with another `n`"),
        ("class A:\n def __setstate__(self, state): 1 / 0\na = A(); a.n = 5", "ZeroDivisionError"),
        (
            "import copy; part = [1]\nclass A:\n def __getstate__(self): return copy.deepcopy(vars(self))\n"
            "a = A(); a.part = part",
            "its own copy of `part`",
        ),
        (f"a = {{'lr': 0.1, 'api_key': '{KEY}'}}", "without `a['api_key']`"),
        ("with open('f', 'w') as f: a = {'rows': [1], 'inner': {'n': 1, 'log': f}}", "without `a['inner']['log']`"),
        ("import threading\nclass A: pass\na = A(); a.n = 1; a.guard = threading.Lock()", "without `a.guard`"),
    ],
)
def test_what_will_differ_is_named_beforehand_and_once(cells, cell, words, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "/lib/site-packages/trial.py", raising=False)
    caveats = cells.run(cell).caveats()
    assert caveats.keys() == {"a"} and words in caveats["a"]
    assert sum(words in notice for notice in cells.checkpointer.notices()) == 1
    cells.run("a").caveats()
    assert cells.checkpointer.notices() == []


def test_a_container_is_saved_without_its_bad_entry_and_is_not_changed(cells):
    cells.run("import os; d = {'rows': [1], 'log': open(os.devnull)}; d['self'] = d; same = d; outer = [d]")
    back = cells.restored()
    assert list(back["d"]) == ["rows", "self"] and back["same"] is back["d"] is back["d"]["self"] is back["outer"][0]
    assert cells.caveats().keys() == {"d", "same", "outer"}
    cells.namespace["d"]["log"].close()


def test_include_overrides_the_check_for_credentials_also_after_a_restore(new_cells):
    first, second = new_cells(), new_cells()
    first.checkpointer.include(["api_key", "settings"])
    first.run(f"api_key = 'not really'; settings = {{'token': '{KEY}'}}").check("assert api_key and settings['token']")
    second.checkpointer.restore(first.folder)
    second.run("").check("assert api_key and settings['token']")


def test_excluding_a_variable_erases_every_copy_of_it(cells):
    cells.run("table = ['first secret'] * 99 + [bytes(999)]; other = [1]").checkpointer.flush()
    cells.run("table.append('second secret')").checkpointer.exclude(["table"])
    assert not any(b"secret" in path.read_bytes() for path in (cells.folder / "chunks").iterdir())
    assert cells.lost() == {"table": "it is excluded"} and cells.restored()["other"] == [1]


@pytest.mark.parametrize(
    "cell",
    [
        "with open('f', 'w') as done: pass",
        "done = (n for n in 'ab'); list(done)",
        "import threading; done = threading.Thread(); done.start(); done.join()",
        "import sqlite3; done = sqlite3.connect(':memory:'); done.close()",
    ],
)
def test_what_nobody_misses_is_listed_without_a_warning(cells, cell):
    cells.run(cell).restored()
    assert [(each.name, each.quiet) for each in cells.report.lost] == [("done", True)]
    assert cells.checkpointer.notices() == []


@pytest.fixture
def module(tmp_path, cells):
    (tmp_path / "own_store.py").write_text(
        "import threading\nclass Results:\n def __init__(self): self.rows, self.lock = [], threading.Lock()\n"
        "results = Results(); CONFIG = {'lr': 0.1, 'tags': {'a', 'b', 'c'}}\n"
        "import json\ndef times(n): return lambda x: n * x\ndef step(x): return x\n"
        "STEPS = {'lambda': lambda x: x, 'closure': times(1), 'library': json.dumps, 'named': step}"
    )
    sys.path.insert(0, str(tmp_path))
    yield lambda: cells.checkpointer.flush() and sys.modules.pop("own_store")
    sys.modules.pop("own_store", None)


def test_an_imported_name_that_was_not_changed_is_the_modules_own_again(cells, module):
    cells.run("from own_store import results, STEPS, CONFIG as settings")
    module()
    cells.check("import own_store; assert results is own_store.results and settings is own_store.CONFIG")
    cells.check("import own_store; assert STEPS is own_store.STEPS")
    assert cells.caveats() == {}


@pytest.mark.parametrize(
    ("key", "function", "result"),
    [
        ("lambda", "lambda x: 2 * x", 6),
        ("closure", "times(2)", 6),
        ("library", "marshal.dumps", marshal.dumps(3)),
        ("named", "step", 6),
    ],
)
def test_an_imported_value_keeps_a_function_that_replaced_one_of_the_same_name(cells, module, key, function, result):
    cells.run("import marshal; from own_store import STEPS, times\ndef step(x): return 2 * x")
    cells.run(f"STEPS[{key!r}] = {function}")
    module()
    assert cells.restored()["STEPS"][key](3) == result


def test_the_digest_of_closures_ends_where_they_lead_back_to_their_set_and_leaves_out_passwords():
    def handlers(password, count):
        found = set()
        found |= {lambda: (found, password), lambda secret=password: (found, count, secret)}
        return found

    first, other_password, other_count = (handlers(*each) for each in [("a" * 9, 1), ("b" * 9, 1), ("a" * 9, 2)])
    assert imports.digest(first) == imports.digest(other_password) != imports.digest(other_count)


def test_an_imported_name_that_was_changed_has_a_caveat(cells, module):
    cells.run("from own_store import results, CONFIG").run("results.rows.append(1); CONFIG['lr'] = 0.5")
    module()
    caveats = cells.caveats()
    assert "cannot be pickled" in caveats["results"] and "does not share" in caveats["CONFIG"]
    assert cells.restored()["CONFIG"]["lr"] == 0.5


def test_a_module_that_a_new_kernel_would_not_find_is_named(cells, tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "far" / "code.py").write_text("class A: pass")
    cells.run(
        "import importlib.util as util, sys; spec = util.spec_from_file_location('far_code', 'far/code.py')\n"
        "sys.modules['far_code'] = util.module_from_spec(spec); spec.loader.exec_module(sys.modules['far_code'])\n"
        "a = sys.modules['far_code'].A(); del spec"
    )
    assert "not on the import path" in cells.caveats()["a"]
    del sys.modules["far_code"]


def test_a_trial_writes_no_file_and_runs_no_finalizer(cells, tmp_path):
    (tmp_path / "precious").write_text("kept")
    cells.run(
        "import os\nclass Removes:\n def __setstate__(self, state): os.remove('precious')\n"
        "class Native:\n def __setstate__(self, state): __import__('ctypes').CDLL(None).getpid(); open('new', 'w')\n"
        "a, b = Removes(), Native(); a.x = b.x = 1"
    ).checkpointer.flush()
    notes = {each.name: each.reason for each in cells.checkpointer.status().variables}
    assert "writes files" in notes["a"] and "writes files" in notes["b"]
    assert (tmp_path / "precious").read_text() == "kept" and not (tmp_path / "new").exists()


def test_a_trial_cannot_write_through_native_code_either(cells, tmp_path):
    need(sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, 0, 1) >= 3, "version 3 of Landlock")
    for name in ("removed", "emptied"):
        (tmp_path / name).write_text("kept")
    cells.run(
        "import ctypes\nclass Native:\n def __setstate__(self, state):\n  c = ctypes.CDLL(None)\n"
        "  raise ValueError(c.unlink(b'removed'), c.truncate(b'emptied', 0), c.creat(b'new', 0o600))\n"
        "a = Native(); a.x = 1"
    ).checkpointer.flush()
    assert "(-1, -1, -1)" in cells.checkpointer.status().variables[1].caveat
    assert (tmp_path / "removed").read_text() == (tmp_path / "emptied").read_text() == "kept"
    assert not (tmp_path / "new").exists()


def test_when_memory_is_short_the_listing_says_that_there_was_no_trial(cells, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trial, "memory_usage", lambda: MemoryUsage(10**9 - 10**8, 10**9, "test"))
        cells.run(DROPS.format("groups") + "a.groups = [1]; a.x = 1").checkpointer.flush()
        (_, a) = cells.checkpointer.status().variables
        assert "memory was short" in a.reason and a.caveat is None
    cells.restored()
    assert "without `groups`" in cells.report.restored[1].caveat
    assert "without `groups`" in cells.checkpointer.save().variables[1].caveat


def test_a_failed_save_keeps_the_last_good_copy_with_its_cell_and_what_it_shared(cells):
    cells.run(
        "class Model:\n def __getstate__(self):\n  assert not self.broken, 'device error'\n  return vars(self)\n"
        "holder = {'inner': [1]}; model = Model(); model.broken, model.part = False, holder['inner']"
    ).checkpointer.flush()
    for cell in ("model.broken = True; holder['inner'].append(2)", "holder['more'] = [3]; model"):
        back = cells.run(cell).restored()
        assert back["model"].part == [1] and isinstance(back["model"], back["Model"])
        assert back["holder"]["inner"] == [1, 2]
        assert "as cell [1] left it" in cells.caveats()["model"] and "device error" in cells.caveats()["model"]
    cells.run("model.broken = False").check("assert model.part is holder['inner']")
    assert not any(":" in key for key in manifest.newest(cells.folder).entries)


def test_a_name_that_now_holds_another_kind_of_thing_does_not_come_back_as_the_old(cells):
    cells.run("x = [1]").checkpointer.flush()
    assert cells.run("x = (n for n in 'ab')").lost().keys() == {"x"}


def test_deleted_chunk_files_are_noticed_and_written_again(cells, monkeypatch):
    monkeypatch.setattr("ray_notebook.checkpoints.save.plan.SMALL_VALUES_S", 0)
    for name in cells.run("import os; data = os.urandom(100_000)").files():
        os.remove(cells.folder / "chunks" / name)
    assert cells.run("x = 1").restored()["data"] == cells.namespace["data"]


def test_loading_never_changes_a_class_that_the_kernel_has(cells, tmp_path):
    cells.run("class Cfg:\n lr = 0.1\n def f(self): pass\nc = Cfg(); c.n = 1")
    checkpoints.save_values(tmp_path / "job", cells.namespace, ["c"])
    method = cells.run("Cfg.lr = 0.5").namespace["Cfg"].f
    checkpoints.load_values(tmp_path / "job", cells.namespace)
    cells.run("").checkpointer.flush()
    cells.run("c.n = 2").checkpointer.undo()
    kind = cells.namespace["Cfg"]
    assert (kind.lr, kind.f, cells.namespace["c"].n) == (0.5, method, 1) and type(cells.namespace["c"]) is kind


def test_an_undo_of_a_change_to_a_class_takes_that_change_back(cells):
    cells.run("class Cfg:\n lr = 0.1\nc = Cfg()").checkpointer.flush()
    cells.run("Cfg.lr = 0.5; Cfg.new = 1").checkpointer.undo()
    cells.run("assert c.lr == 0.1 and not hasattr(c, 'new') and isinstance(c, Cfg)")


def test_a_save_in_the_middle_of_a_cell_is_labelled_so(cells):
    cells.run("n = 1").checkpointer.before_cell()
    cells.namespace["n"] = 2
    cells.checkpointer.save(during=checkpoints.Cell(2, "for n in ...", 0))
    report = checkpoints.restore(cells.folder, back := fresh())
    assert (back["n"], report.cell.count, report.cell.finished) == (2, 2, False)

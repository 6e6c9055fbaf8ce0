"""A cell that is cut short and resumed ends as one that never was."""

import ast
import random
import sys
import types
from pathlib import Path

import pytest

from ray_notebook.errors import RayNotebookError
from ray_notebook.recovery import cell_syntax
from ray_notebook.recovery.loops import later_changes, resuming, saved_cell, skipped_statements
from ray_notebook.recovery.loops.save_points import Place
from ray_notebook.recovery.loops.saver import INTERVAL_VARIABLE, interval_s

SETUP = """
import itertools, random
from tqdm import tqdm, trange
random.seed(1)
class Restarts:
    def __iter__(self):
        self.n = 0
        return self
    def __next__(self):
        self.n += 1
        if self.n > 6: raise StopIteration
        return self.n
rows, seen = list('abcdefg'), []
"""
BODY = "    if len(seen) in (2, 4): crash(len(seen))\n    seen.append((item, random.random()))\n"


@pytest.mark.parametrize(
    "iterable",
    [
        "range(3, 20, 2)",
        "reversed(rows)",
        "dict.fromkeys(rows, 1).items()",
        "map(lambda row: row * 2, rows)",
        "Restarts()",
        "enumerate(zip(Restarts(), rows), 5)",
        "trange(7)",
        "zip(rows, enumerate(tqdm(rows, disable=True)))",
        "tqdm(tqdm(enumerate(Restarts())))",
        "itertools.islice(tqdm(itertools.count()), 1, 8)",
        "itertools.product('ab', range(3))",
    ],
)
def test_a_loop_goes_on_with_the_next_item(new_cell, iterable):
    pytest.importorskip("tqdm")
    if "itertools" in iterable and sys.version_info >= (3, 14):
        pytest.skip("itertools cannot be pickled from Python 3.14 on")
    cell = new_cell(f"{SETUP}for item in {iterable}:\n{BODY}")
    assert cell.run_to_the_end()["seen"] == cell.without_saving()["seen"]
    assert cell.saves()[0].position.turns == len(cell.without_saving()["seen"]) and cell.told == []


@pytest.mark.parametrize(
    ("made", "loop"),
    [
        ("{n: Box() for n in range(5)}", "for _, box in boxes.items()"),
        ("{n: Box() for n in range(5)}", "for _, box in enumerate(reversed(boxes.values()))"),
        ("{Box(): n for n in range(5)}", "for box in boxes"),
        ("collections.OrderedDict((n, Box()) for n in range(5))", "for box in boxes.values()"),
        ("{Box() for n in range(5)}", "for _, box in zip(range(9), boxes)"),
    ],
)
def test_a_loop_over_a_dict_or_a_set_goes_on_with_the_objects_that_it_holds(new_cell, made, loop):
    cell = new_cell(f"""
import collections
class Box: visits = 0
boxes, turns = {made}, 0
{loop}:
    if turns in (1, 3): crash(turns)
    box.visits += 1
    turns += 1
parts = [*boxes, *getattr(boxes, 'values', list)()]
""")
    namespace = cell.run_to_the_end()
    assert [part.visits for part in namespace["parts"] if type(part) is not int] == [1] * 5
    assert any("OrderedDict" in told for told in cell.told) == ("OrderedDict" in made)


def test_a_loop_over_a_dict_sees_the_values_that_later_turns_assign(new_cell):
    loop = "for n, total in sums.items():\n    if n == 2: crash()\n    if n < 5: sums[n + 1] += total"
    sums = new_cell(f"sums = dict.fromkeys(range(6), 1)\n{loop}").run_to_the_end()["sums"]
    assert list(sums.values()) == [1, 2, 3, 4, 5, 6]


def test_a_set_that_is_written_out_keeps_the_order_that_a_loop_gives_it(new_cell):
    rng = random.Random(1)
    sets = [", ".join(map(str, rng.choices(range(-9, 99), k=rng.randint(1, 9)))) for _ in range(15)]
    cell = new_cell("seen = []\n" + "".join(f"for n in {{{items}}}: seen.append(n)\n" for items in sets))
    assert cell.run()["seen"] == cell.without_saving()["seen"]


def test_a_tensor_is_named_if_the_rest_of_the_cell_needs_its_lost_history(new_cell):
    pytest.importorskip("torch")
    cell = new_cell("""
import torch
weight, total = torch.ones(2, requires_grad=True), 0
for n in range(3):
    if n == 2: crash()
    loss = (weight * n).sum()
    total = total + loss
""")
    cell.run_to_the_end()
    assert [told.partition(":")[0] for told in cell.told if "autograd history" in told] == ["`total`"]


def test_the_iterator_still_shares_with_the_variables(new_cell):
    pytest.importorskip("tqdm")
    source = f"""{SETUP}
pairs = iter(rows)
bar = tqdm(pairs, desc='rows', total=9)
for item in bar:
    if item == 'c': crash()
    if item == 'e': rows += ['h', 'i', 'j']
    seen.append((item, next(pairs), bar.desc))
count = bar.n
"""
    resumed, whole = new_cell(source, fork=True).run_to_the_end(), new_cell(source).without_saving()
    assert resumed["seen"] == whole["seen"] and len(whole["seen"]) == resumed["count"] == 5


@pytest.mark.parametrize(
    "options",
    [
        "batch_size=3",
        "batch_size=3, shuffle=True, drop_last=True",
        "batch_size=None, sampler=[7, 3, 9, 1, 0, 4]",
        "batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(5)",
        "batch_size=2, sampler=SubsetRandomSampler(range(5, 20))",
        "batch_size=2, sampler=WeightedRandomSampler(range(1, 24), 15)",
        pytest.param("batch_size=2, shuffle=True, num_workers=1", marks=pytest.mark.extended),
    ],
)
def test_a_pass_over_a_data_loader_goes_on_with_the_same_batches(new_cell, options):
    pytest.importorskip("torch")
    cell = new_cell(f"""
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler
torch.manual_seed(0)
loader, seen = DataLoader(torch.arange(23), {options}), []
for number, batch in enumerate(loader):
    if number in (2, 4): crash(number)
    seen.append((batch.tolist(), torch.rand(1).item()))
seen.append([batch.tolist() for batch in loader])
""")
    assert cell.run_to_the_end()["seen"] == cell.without_saving()["seen"]
    assert any("start afresh" in told for told in cell.told) == ("num_workers" in options)


@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        ("for n in (n for n in range(5)):", "a generator cannot be saved"),
        ("for n, _ in enumerate(open('text')):", "an open file cannot be saved"),
        ("for n in Locked():", "a lock cannot be saved"),
        ("for n in range(5):\n    password = 'correct horse'", "a credential is written in the rest of the cell"),
        ("lock = threading.Lock()\nfor n in range(5):\n    guarded()", "`lock` (a lock cannot be saved)"),
    ],
)
def test_a_loop_that_cannot_go_on_says_so_and_keeps_the_last_save_that_can(new_cell, loop, reason):
    Path("text").write_text("line\n" * 5)
    cell = new_cell(f"""
import threading
class Locked:
    def __iter__(self):
        self.lock, self.n = threading.Lock(), -1
        return self
    def __next__(self):
        self.n += 1
        return self.n
def guarded():
    with lock: pass
{loop}
    if n == 3: crash()
""")
    assert cell.run() is None
    newest, *earlier = cell.saves()
    assert newest.position.turns == 3 and reason in newest.why_not() and reason in cell.told[-1]
    assert [(saved.position.turns, saved.why_not()) for saved in earlier] == ([] if "password" in loop else [(0, "")])
    assert not any(b"horse" in path.read_bytes() for path in cell.folder.rglob("*") if path.is_file())


def test_a_value_that_does_not_load_leaves_the_namespace_as_it_was(new_cell):
    cell = new_cell("big, small = bytes(range(256)) * 99, 1\nfor n in range(3):\n    if n: crash()\n    len(big)")
    cell.run()
    saved, namespace = cell.saves()[0], {"small": 0}
    for chunk in (saved.folder / "chunks").iterdir():
        chunk.write_bytes(b"")
    with pytest.raises(RayNotebookError, match="`big` did not load"):
        resuming.load(saved, resuming.plan_resume(saved, {}, ["small"], ()), namespace)
    assert namespace == {"small": 0}


def test_saves_come_once_a_minute_unless_that_would_cost_over_a_hundredth_of_the_time(new_cell, monkeypatch):
    assert (interval_s(0), interval_s(0.6), interval_s(3)) == (60, 60, 300)
    monkeypatch.delenv(INTERVAL_VARIABLE)
    cell = new_cell("x = 1\nfor n in range(1000): pass\ncrash()")
    cell.run()
    assert not (cell.folder / "running").exists()


def test_a_timer_makes_the_save_of_a_loop_due(new_cell, monkeypatch):
    monkeypatch.setenv(INTERVAL_VARIABLE, "0.01")
    cell = new_cell(
        "import glob\nn = 0\nwhile not glob.glob('running/position-3.json'):\n    n += 1\ncrash()", fork=True
    )
    cell.run()
    assert cell.saves()[0].checkpoint.number >= 3


def random_block(rng, depth):
    lines = []
    for _ in range(rng.randint(1, 3)):
        a, b = rng.choices("abcd", k=2)
        heads = [f"if {a} % 2:", f"for {a} in range({b} % 3):", "try:"] if depth else []
        head = rng.choice([f"{a} = {b} + 1", f"{a} += 2", f"{a} = 3", f"[{a} + {b} for {a} in range(2)]", *heads])
        lines.append(head)
        if head in heads:
            lines += [f"    {line}" for line in random_block(rng, depth - 1)]
            lines.append("except ZeroDivisionError:" if head == "try:" else "else:")
            lines += [f"    {line}" for line in random_block(rng, depth - 1)]
    return lines


@pytest.mark.parametrize("seed", range(5))
def test_code_runs_with_nothing_but_the_names_that_it_is_said_to_need(seed):
    rng = random.Random(seed)
    for _ in range(100):
        source = "\n".join(random_block(rng, 2))
        needed = cell_syntax.names_of(ast.parse(source).body).needed
        everything = {name: rng.randrange(6) for name in "abcd"}
        few = {name: value for name, value in everything.items() if name in needed}
        exec(source, everything)
        exec(source, few)
        assert few.items() <= everything.items(), source


@pytest.mark.parametrize(
    ("statement", "is_named"),
    [
        *((text, False) for text in ("rows.append(1)", "print(rows)", "random.seed(0)", "gc.collect()", "work(rows)")),
        *((text, False) for text in ("np.set_printoptions(2)", "np.save('a', rows)", "os.environ['A'] = 'b'")),
        *((text, False) for text in ("decimal.getcontext().prec = 28", "tool.save(rows)", "x = tool.compute()")),
        *((text, True) for text in ("tool.pandas()", "tool.anything()", "tool.get_config().level = 1", "np.own = 1")),
        *((text, True) for text in ("gc.set_threshold(1)", "prepare()", "x = prepare()", "without_source()")),
        ("get_ipython().run_line_magic('load_ext', 'autoreload')", True),
        ("get_ipython().run_line_magic('time', 'tool.pandas()')", True),
        ("get_ipython().run_line_magic('time', 'work(rows)')", False),
        ("socket.setdefaulttimeout(1)", False),
        ("get_ipython().run_line_magic('cd', 'data')", False),
    ],
)
def test_only_statements_that_may_set_something_in_a_module_are_named(tmp_path, statement, is_named):
    file, namespace = tmp_path / "cell.py", {"__name__": "__main__", "tool": types.ModuleType("tool"), "rows": []}
    file.write_text("def work(rows):\n    rows.append(np.ones(1))\ndef prepare():\n    tool.enable()\n")
    exec(compile(file.read_text(), str(file), "exec"), namespace)
    exec("import decimal, gc, os, random, socket, numpy as np\ndef without_source(): pass", namespace)
    cell = ast.parse(f"if rows:\n    {statement}\npass").body
    assert bool(list(skipped_statements.with_lost_effects(cell, Place(1), namespace))) == is_named


def test_of_the_loop_that_goes_on_only_assignments_are_named(new_cell):
    cell = new_cell("""
import gc, colorsys
gc.set_debug(gc.get_debug())
for n in range(2):
    colorsys.ONE_THIRD *= 1
    gc.set_threshold(*gc.get_threshold())
    if n: crash()
""")
    cell.run()
    named = ["gc.set_debug(gc.get_debug())", "colorsys.ONE_THIRD *= 1"]
    assert cell.saves()[0].skipped_settings() == named


def test_taking_another_part_of_a_variable_counts_as_a_change(new_cell):
    cell = new_cell("results = [[1], [2]]; best = [results[0]]\ncrash(1)\nbest[0] = results[1]\ncrash(2)")
    cell.run()
    before = cell.saves()[0].checkpoint.entries
    cell.run()
    [saved] = cell.saves()
    assert "best" in resuming.changed_by_the_cell(saved, before)
    assert later_changes._digest(before, "best") != later_changes._digest(saved.checkpoint.entries, "best")


SAMPLE = Path(__file__).parent / "sample-format-1"


def test_a_save_in_format_1_can_be_resumed(tmp_path, monkeypatch):
    pytest.importorskip("tqdm")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    [saved], namespace = saved_cell.read_all(SAMPLE), {}
    assert saved.position.place == "after turn 2 of the loop in line 3" and not saved.why_not()
    resumption = resuming.load(saved, resuming.plan_resume(saved, {}, (), ()), namespace)
    assert list(resumption.start(namespace)) == [(2, "c"), (3, "d")] and namespace["seen"] == ["a", "b"]
    assert later_changes._read(SAMPLE, Path("1-abcdef")) == {"seen": None, "other": "0123456789abcdef"}


def test_the_earlier_save_has_its_data_where_there_are_no_hard_links(new_cell, monkeypatch):
    def refuse(*paths):
        raise OSError("no links")

    monkeypatch.setattr("os.link", refuse)
    cell = new_cell("big = bytes(range(256)) * 99\nfor n in (n for n in big):\n    if n == 3: crash()")
    cell.run()
    _, earlier = cell.saves()
    files = earlier.checkpoint.files()
    assert files and all((earlier.folder / "chunks" / file).exists() for file in files)

"""Every cell in the history gives back what that cell left, within the budget and at a cost that does not grow."""

import builtins
import copy
import io
import os
import random
import shutil
import sys
import time
import types
from pathlib import Path

import pytest

from ray_notebook import checkpoints
from ray_notebook.checkpoints import random_states
from ray_notebook.checkpoints.load import restoring
from ray_notebook.checkpoints.save import save_queue
from ray_notebook.checkpoints.storage import cell_history, manifest, retention, store
from ray_notebook.checkpoints.storage.chunks import Chunks, Damaged
from ray_notebook.errors import RayNotebookError
from support.namespaces import fresh

NAMES = "abcde"


def steps_of(cells):
    cells.checkpointer.flush()
    return {step.cell.count: step for step in cell_history.steps(cells.folder)}


def go_back(cells, count, names=None, overwrite=False):
    """Go back in a cell of its own, as `%ray_state restore --cell` does."""
    state = cell_history.read(cells.folder, steps_of(cells)[count])
    cells.count += 1
    cells.checkpointer.before_cell()
    report = cells.checkpointer.go_back(*state, names, overwrite)
    cells.checkpointer.after_cell(cells.count, "%ray_state restore --cell")
    return report


def loaded(run, step):
    folder, checkpoint = cell_history.read(run, step)
    namespace = fresh()
    restoring.load(folder, checkpoint, namespace, checkpoint.names())
    return namespace


def shape(namespace):
    """The values of the variables, and which of them are one object or hold one another."""
    values = {name: namespace[name] for name in NAMES if name in namespace}
    links = {(x, y) for x in values for y in values if any(each is values[y] for each in (values[x], *values[x]))}
    return copy.deepcopy(values), links


def bytes_on_disk(root):
    files = [path.stat() for pattern in ("chunks/*", "checkpoints/*", "steps.log") for path in root.rglob(pattern)]
    return sum({info.st_ino: info.st_size for info in files}.values())


def random_cell(chance, namespace):
    name, other = chance.sample(NAMES, 2)
    # Few distinct values, so that chunks leave the newest checkpoint and come back to it.
    data = f"bytes([{chance.randrange(12)}]) * {chance.choice([10, 3000, 20_000])}"
    choices = [f"{name} = [{data}]", f"{name} = [{data}]", "pass"]
    if name in namespace:
        choices += [f"{name}[0] = {data}", f"del {name}", f"{other} = {name}"]
        choices += [f"{other} = [b'', {name}]"] if len(namespace[name]) == 1 else []
    return chance.choice(choices)


@pytest.mark.parametrize(("seed", "budget", "links"), [(0, 10**8, True), (2, 160_000, True), (3, 250_000, False)])
def test_any_story_of_cells_keeps_each_step_true_and_the_store_within_its_budget(
    new_cells, tmp_path, monkeypatch, seed, budget, links
):
    if not links:
        monkeypatch.setattr(os, "link", lambda *_: (_ for _ in ()).throw(PermissionError()))
    chance, cells, states = random.Random(seed), new_cells(fork=False, budget=budget), {}
    for _ in range(50):
        steps, roll = steps_of(cells), chance.random()
        if roll < 0.2 and steps:
            count, before = chance.choice(list(steps)), shape(cells.namespace)
            assert not go_back(cells, count).lost and shape(cells.namespace) == shape(states[count])
            if shape(cells.namespace) != before and chance.random() < 0.5:
                states[cells.count] = copy.deepcopy({k: v for k, v in cells.namespace.items() if k in NAMES})
                cells.checkpointer.undo()
                cells.run("pass")
                assert shape(cells.namespace) == before
        elif roll < 0.24:  # A writer was killed while it changed the history.
            (cells.folder / store.HISTORY / "totals.json").unlink(missing_ok=True)
            cells.run("pass")
        else:
            cells.run(random_cell(chance, cells.namespace))
        states[cells.count] = copy.deepcopy({k: v for k, v in cells.namespace.items() if k in NAMES})

        steps = steps_of(cells)
        assert shape(cells.restored()) == shape(cells.namespace) and not cells.report.lost
        assert bytes_on_disk(tmp_path / "state") <= checkpoints.store_size(tmp_path / "state") <= budget
        assert not links or list(steps) == list(range(min(steps), cells.count + 1)), "only the oldest may go"
        count = chance.choice(list(steps))
        assert shape(loaded(cells.folder, steps[count])) == shape(states[count])

    for count, step in steps_of(cells).items():
        assert shape(loaded(cells.folder, step)) == shape(states[count])
        if count - 1 in steps and links:
            now, then = states[count], states[count - 1]
            assert set(step.changed) >= {name for name in now if now[name] != then.get(name)}
            assert set(step.removed) == then.keys() - now.keys()
    assert cell_history.was_thinned(cells.folder) == (budget < 10**8) == (1 not in steps)
    assert len(steps) > 3


def test_history_shares_chunks_and_a_save_touches_as_many_files_after_many_cells(new_cells, tmp_path, monkeypatch):
    cells = new_cells(fork=False, budget=10**9).run("import os; big = os.urandom(3_000_000)")
    touched = []

    def counted(function, size):
        return lambda *args, **options: (result := function(*args, **options), touched.append(size(result)))[0]

    def cost():
        with monkeypatch.context() as patch:
            for module, name in ((os, "stat"), (os, "open"), (os, "scandir"), (io, "open"), (builtins, "open")):
                patch.setattr(module, name, counted(getattr(module, name), lambda _: 1))
            patch.setattr(os, "listdir", counted(os.listdir, len))
            patch.setattr(cell_history, "_read_log", None)
            touched.clear()
            cells.run("small = os.urandom(2000)")
        return sum(touched)

    costs = [cost() for _ in range(60)]
    assert len(steps_of(cells)) == 61 and max(costs[-10:]) <= max(costs[5:15])
    assert bytes_on_disk(tmp_path / "state") < 3_500_000


def test_each_cell_of_a_quick_burst_has_its_own_step(cells, monkeypatch):
    monkeypatch.setattr(save_queue, "_QUICK_QUEUE_S", 1000.0)
    for turn in range(8):
        cells.run(f"a = [{turn}]")
    assert [loaded(cells.folder, step)["a"] for step in steps_of(cells).values()] == [[turn] for turn in range(8)]


def test_only_what_differs_is_loaded_and_links_between_variables_hold(cells):
    cells.run(
        "class Box: pass\nbig, small = Box(), Box(); big.data = bytes(10**6); small.n = 1\nw = [[1]]; opt = {0: w[0]}"
    )
    cells.run("small.n = 2; w[0].append(2); later = 1")
    big = cells.namespace["big"]
    report = go_back(cells, 1)
    assert {each.name for each in report.restored} == {"small", "w", "opt"} and report.removed == ["later"]
    exec("assert small.n == 1 and type(small) is Box and w == [[1]] and opt[0] is w[0]", cells.namespace)
    assert cells.namespace["big"] is big
    report = go_back(cells, 2, ["w"])
    assert cells.namespace["w"] == [[1, 2]] and "later" not in cells.namespace
    assert "No longer sharing objects with what was restored: `opt`" in " ".join(report.notes)


def test_what_an_undo_could_not_bring_back_is_replaced_only_on_request(cells):
    cells.run("import threading; a = [1]").run("a = threading.Lock(); b = threading.Lock()")
    report = go_back(cells, 1)
    assert report.kept == ["a", "b"] and "--overwrite" in report.notes[0] and cells.namespace["a"] != [1]
    assert go_back(cells, 1, overwrite=True).removed == ["b"] and cells.namespace["a"] == [1]


def test_cuda_that_was_first_used_since_goes_back_to_its_seed(tmp_path, monkeypatch):
    seeds, moved = [], types.SimpleNamespace(tolist=lambda: [1])
    cuda = types.SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 1,
        get_rng_state_all=lambda: [moved],
        manual_seed_all=seeds.append,
    )
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda, initial_seed=lambda: 7))
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monkeypatch.setattr(random_states.health, "lasting_error", lambda: None)
    store.create(tmp_path)
    then = random_states.describe({}, [], {}, Chunks(tmp_path))
    assert random_states.changed_since(then, Chunks(tmp_path)) == ["torch.cuda"]
    random_states.reseed(then, Chunks(tmp_path))
    assert seeds == [7]


def test_a_cell_that_is_run_again_after_going_back_draws_the_same_numbers(cells):
    cells.run("import random, numpy as np; np.random.seed(0); a = [1]").run("a = [2]")
    assert "numpy.random" not in " ".join(go_back(cells, 1).notes)
    draw = "a = [np.random.rand(), random.random()]"
    first = cells.run(draw).namespace["a"]
    assert "`numpy.random`" in " ".join(go_back(cells, 1).notes)
    assert cells.run(draw).namespace["a"] == first
    go_back(cells, 1, ["a"])
    assert cells.run(draw).namespace["a"] != first


def test_a_variable_that_was_last_read_before_the_cell_is_named(cells):
    cells.run("import time\nclass Slow:\n    def __reduce__(self):\n        end = time.thread_time() + 0.04\n"
              "        while time.thread_time() < end: pass\n        return list, ()\nslow = [Slow()]")  # fmt: skip
    with cells.checkpointer.paused():  # No reading in the background comes between these cells.
        cells.run("n = 1").run("n = 2")
        assert "slow" in go_back(cells, 2).read_earlier
        report = go_back(cells, 1)
    assert not report.read_earlier and "A recent change to `slow`" in " ".join(report.notes)


def test_exclude_erases_a_variable_from_every_step(new_cells):
    cells = new_cells(fork=False)
    for turn in range(5):
        cells.run(f"n = {turn}; notes = b'private' * (200 + n)")
    cells.checkpointer.exclude(["notes"])
    assert not any(b"privateprivate" in path.read_bytes() for path in cells.folder.rglob("*") if path.is_file())
    report = go_back(cells, 2)
    assert cells.namespace["n"] == 1 and [(each.name, each.reason) for each in report.lost] == [
        ("notes", manifest.EXCLUDED)
    ]


def test_exclude_deletes_a_history_that_it_cannot_rewrite(new_cells, monkeypatch):
    cells = new_cells(fork=False).run("notes = b'private' * 200").run("notes = b'private' * 300").run("del notes")

    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(cell_history, "write_atomic", full)
    cells.checkpointer.exclude(["notes"])
    assert not (cells.folder / store.HISTORY).exists() and list(steps_of(cells)) == [3]


def test_history_gives_way_to_any_recent_checkpoint_but_not_to_a_run_that_is_old_and_replaced(new_cells, tmp_path):
    change = "import os; a = os.urandom(100_000)"
    old, recent = (new_cells(fork=False).run(change) for _ in range(2))
    old.close(), recent.close()
    for path in (old.folder, old.folder / "checkpoints"):
        os.utime(path, (0, time.time() - 2 * store.DAY_S))
    busy = new_cells(fork=False, budget=1_000_000)
    for _ in range(15):
        busy.run(change)
    assert not old.folder.exists() and recent.lost() == {} and len(steps_of(busy)) >= 7
    other = new_cells(notebook="other", fork=False, budget=1_000_000).run("import os; a = os.urandom(450_000)")
    assert other.lost() == busy.lost() == {} and 2 <= len(steps_of(busy)) <= 5
    assert checkpoints.store_size(tmp_path / "state") <= 1_000_000
    assert retention.fit(tmp_path / "state", 1) < 0 and list(steps_of(busy)) == [15]


def test_damage_to_any_file_of_the_history_never_gives_another_cells_values(new_cells):
    cells, chance = new_cells(fork=False), random.Random(0)
    for turn in range(1, 5):
        cells.run(f"a = [bytes([{turn}]) * 900]")
    for path in sorted(path for path in (cells.folder / store.HISTORY).rglob("*") if path.is_file()):
        whole = path.read_bytes()
        for _ in range(25 if whole else 0):
            at = chance.randrange(len(whole))
            path.write_bytes(chance.choice([whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]]))
            try:
                for step in cell_history.steps(cells.folder):
                    assert loaded(cells.folder, step).get("a") in (None, [bytes([step.cell.count]) * 900])
            except Damaged:
                pass
            except RayNotebookError as error:
                assert "Upgrade" in str(error)
        path.write_bytes(whole)


def test_the_stored_sample_of_a_history_still_opens(tmp_path):
    run = shutil.copytree(Path(__file__).with_name("history-format-1"), tmp_path / "run")
    steps = cell_history.steps(run)
    assert [(step.cell.count, step.changed, step.removed) for step in steps] == [
        (1, ["a", "b"], []),
        (2, ["a"], []),
        (3, [], ["b"]),
    ]
    assert [loaded(run, step)["a"] for step in steps] == [[b"x" * 600], [b"y" * 600], [b"y" * 600]]
    assert cell_history.size(run) > 600
    cell_history.thin(run, 1)
    assert [step.cell.count for step in cell_history.steps(run)] == [2, 3]


def test_a_class_that_holds_its_instances_goes_back_with_them(new_cells):
    cells = new_cells(fork=False).run("class A:\n    made = []\n    def __init__(self): A.made.append(self)\na = A()")
    cells.run("b = A(); A.n = 2")
    go_back(cells, 1)
    exec("assert A.made == [a] and not hasattr(a, 'n')", cells.namespace)
    cells.checkpointer.undo()
    exec("assert A.made == [a, b] and a.n == 2", cells.namespace)


def test_a_value_that_does_not_load_stays_and_one_that_is_saved_in_part_is_named(cells):
    cells.run("import threading\nclass Bad:\n    def __setstate__(self, state): raise ValueError\ncfg = {'n': 1}")
    cells.run("bad = Bad(); bad.n = 1; both = [bad]; cfg['lock'] = threading.Lock()")
    report = go_back(cells, 1)
    assert report.kept == ["bad", "both"] and not report.removed and cells.namespace["cfg"] == {"n": 1}
    assert "An undo will not bring back `cfg` exactly" in " ".join(report.notes)
    assert go_back(cells, 1, overwrite=True).removed == ["bad", "both"]

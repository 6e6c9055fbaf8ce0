"""The same cell is run plainly in one namespace and as a job from another, and the two must end up alike."""

import os
import random

import numpy as np
import pytest

from ray_notebook.checkpoints.settings import cell_texts
from ray_notebook.errors import RayNotebookError
from ray_notebook.runner import binding, inputs, left_alone, seeding
from support import stand_in_gpu
from support.job_steps import run_job
from support.oracle import cells
from support.oracle.description import describe, differences

SEEDS = int(os.environ.get("JOB_SEEDS", "2"))
KINDS = ("fresh values", "changes", "sharing", "classes", "functions", "arrays", "del")

SKLEARN = """
import numpy as np
from sklearn.linear_model import SGDRegressor
from sklearn.pipeline import Pipeline
X = np.arange(20.0).reshape(10, 2) / 20; y = X.sum(1)
reg = SGDRegressor(random_state=0, tol=None); pipe = Pipeline([('m', reg)]); other = SGDRegressor()
"""
TORCH = """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 1); opt = torch.optim.SGD(model.parameters(), 0.1); x = torch.ones(2)
schedule = torch.optim.lr_scheduler.StepLR(opt, 1); raw = model.weight.detach().numpy(); other = torch.nn.Linear(2, 1)
"""
FIGURES = "from matplotlib.figure import Figure\nfig = Figure(); ax = fig.subplots(); other = Figure().subplots()"
HOLDS = "opt.param_groups[0]['params'][0] is model.weight, schedule.optimizer is opt, raw.tolist(), model.bias.item()"
CLASS = "import numpy as np\nclass K:\n    _seen = 0\n    table = np.zeros(2)\np = K(); same = K.table"
REGISTRY = "class A:\n    made = []\n    def __init__(self): A.made.append(self)\na = A()"

# What the notebook has run, the cell, and an expression that shows the outcome.
ROWS = [
    (SKLEARN, "pipe.fit(X, y)", "reg.coef_.tolist(), pipe[0] is reg"),
    (SKLEARN, "reg.fit(X, y)", "pipe.predict(X).tolist(), pipe[0] is reg"),
    (SKLEARN, "head = X[:2]", "head.fill(7), X.sum()"),
    (TORCH, "model(x).backward(); opt.step(); schedule.step()", HOLDS + ", schedule.get_last_lr()"),
    (TORCH, "model.weight.data += 1", HOLDS),
    (TORCH, "model(x).backward()", "model.weight.grad.tolist(), " + HOLDS),
    (TORCH, "model.requires_grad_(False); model.eval()", "model.bias.requires_grad, model.training, " + HOLDS),
    (TORCH, "adam = torch.optim.Adam(model.parameters())", "adam.param_groups[0]['params'][0] is model.weight"),
    (TORCH, "model.double()", "str(model.weight.dtype), opt.param_groups[0]['params'][0] is model.weight"),
    (CLASS, "K._seen += 1; K.table[0] = 5", "p._seen, p.table.tolist(), same is K.table, type(p) is K"),
    (CLASS, "type(p).table += 1", "K.table.tolist(), same.tolist()"),
    (CLASS, "del K.table", "hasattr(p, 'table')"),
    (CLASS, "del K._seen", "hasattr(p, '_seen')"),
    (CLASS + "\ndel K", "type(p)._seen = 3", "p._seen, [name for name in globals() if 'class' in name]"),
    (REGISTRY, "b = A(); A.n = 2", "len(A.made), A.made[0] is a, A.made[-1] is b, a.n"),
    ("class A:\n    class B:\n        n = 0", "A.B.n = 1", "A.B.n"),
    ("def f(): pass\nf.calls = 0; hooks = [f]", "f.calls += 1", "f.calls, hooks[0] is f"),
    ("x = [1]; y = 2", "del x\ny = 3\ndel y", "'x' in globals(), 'y' in globals()"),
    ("x = [1]; alias = x", "x.append(2); del x", "alias"),
    ("x = [1]; alias = x", "x = x + [2]", "x, alias"),
    (
        "class M:\n    def fit(self): self.fitted = True\nd = {'a': 1}; m = M(); m.columns = d.keys()",
        "m.fit()",
        "m.fitted, d.update(b=2), list(m.columns)",
    ),
    ("a = [1]; d = {'k': [1]}", "d['k'] = a", "d['k'] is a"),
    (FIGURES, "ax.plot([1, 2])", "len(fig.axes[0].lines), ax.figure is fig"),
    ("a = [1]; add = a.append", "a.append(2)", "add(3), a"),
    ("a = [1]; add = a.append", "add(2)", "add(3), a"),
    ("import pandas as pd\nrow = [1]; df = pd.DataFrame({'c': [row]})", "row.append(2)", "df.c[0]"),
]


def namespace_after(text):
    namespace = {"__name__": "__main__"}
    exec(text, namespace)
    return namespace


@pytest.mark.parametrize(("setup", "cell", "outcome"), ROWS, ids=[row[1] for row in ROWS])
def test_a_job_gives_what_a_plain_cell_would(home, setup, cell, outcome):
    plain, notebook = namespace_after(f"{setup}\n{cell}"), namespace_after(setup)
    other = notebook.get("other")

    report = binding.bind(run_job(cell, notebook), notebook, False)

    assert eval(outcome, notebook) == eval(outcome, plain)
    assert not (report.left.names or report.lost or report.notes) and notebook.get("other") is other


def test_a_seed_reaches_one_job(home, monkeypatch):
    monkeypatch.setattr(cell_texts, "_outside_the_history", [])
    monkeypatch.setattr(seeding, "_given", {})
    seed, draw = "import random, numpy as np\nnp.random.seed(3)", "drawn = random.random(), np.random.rand()"

    def drawn_by_a_job():
        states, load = (random.getstate(), np.random.get_state()), inputs.load
        with monkeypatch.context() as patch:  # A new process has other states.
            patch.setattr(inputs, "load", lambda *given: (random.seed(), np.random.seed(), load(*given)))
            binding.bind(run_job(draw, notebook), notebook, True)
        random.setstate(states[0])
        np.random.set_state(states[1])
        return notebook["drawn"]

    plain, notebook = namespace_after(f"{seed}\n{draw}")["drawn"], namespace_after(seed)
    cell_texts.note_cell(seed)
    first = drawn_by_a_job()
    following = np.random.rand(), np.random.RandomState(3).rand(2)[1]
    second = drawn_by_a_job()
    assert second[1] not in following
    np.random.seed(3)
    cell_texts.note_cell(seed)
    third = drawn_by_a_job()
    assert first[1] == third[1] == plain[1] != second[1]
    assert len({first[0], second[0], third[0]}) == 3


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_cells_leave_the_same_values_and_the_same_sharing(home, seed):
    generator = cells.CellGenerator(seed)
    ran = [f"{cells.IMPORTS}\n{generator.first_cell()}"]
    plain, notebook = namespace_after(ran[0]), namespace_after(ran[0])
    for turn in range(30):
        for source in generator.step(cells.KINDS.keys() - KINDS)[1]:
            if "sys.modules" in source:  # Here, that is the test's own module.
                continue
            ran.append(source)
            try:
                exec(source, plain)
            except Exception as error:
                with pytest.raises(type(error)):
                    exec(source, notebook)
                continue
            if turn % 2:
                exec(source, notebook)
                continue
            ran[-1] = f"%%ray_job\n{source}"
            report = binding.bind(run_job(source, notebook), notebook, False)
            assert not report.left.names and not differences(describe(plain), describe(notebook)), "\n¦".join(ran)


def test_a_model_on_a_gpu_comes_back_on_it_only_if_the_job_changed_it(home, monkeypatch):
    stand_in_gpu.install(monkeypatch.setattr, monkeypatch.setitem)
    notebook = namespace_after(TORCH.replace("raw = ", "# "))
    before = stand_in_gpu.place(notebook["model"]).bias.item()

    used = binding.bind(run_job("model(x)", notebook), notebook, False)
    trained = binding.bind(run_job("model.bias.data += 1", notebook), notebook, False)

    assert (used.bound, trained.bound) == ([], ["model", "opt", "schedule"])
    bias = notebook["opt"].param_groups[0]["params"][1]
    assert bias is notebook["model"].bias and (bias.item(), stand_in_gpu.where(bias)) == (
        pytest.approx(before + 1),
        "cuda:0",
    )


def test_a_model_stays_with_an_optimizer_that_was_changed_meanwhile(home):
    notebook = namespace_after(TORCH)
    job = run_job("model(x).backward(); opt.step(); loss = 1", notebook)
    exec("opt.param_groups[0]['lr'] = 0.5", notebook)
    before = eval(HOLDS, notebook)

    report = binding.bind(job, notebook, False)

    assert report.bound == ["loss"] and eval(HOLDS, notebook) == before
    assert {"model", "opt"} <= set(job.info().left_alone) and "--overwrite" in job.info().fix
    assert binding.bind(job, notebook, False, report.settled).left == report.left

    binding.bind(job, notebook, True)
    after = eval(HOLDS, notebook)
    assert after[:2] == (True, True) and after != before and job.info().left_alone == ()


def test_a_variable_that_could_not_go_along_is_named_until_it_is_replaced(home):
    notebook = namespace_after("import threading\nrows = [1]; guarded = [rows, threading.Lock()]; stuck = [1]")
    job = run_job("rows.append(2); stuck.append(threading.Lock())", notebook)
    exec("later = {'rows': rows}", notebook)

    report = binding.bind(job, notebook, False)

    assert (notebook["rows"], report.left.holders, report.left.lost) == ([1, 2], ["guarded", "later"], ["stuck"])
    assert binding.bind(job, notebook, False, report.settled).left == report.left
    left_alone.note_replaced(job.folder, ["later", "stuck"])
    assert job.info().left_alone == ("guarded",)


def test_what_changed_meanwhile_is_neither_deleted_nor_replaced_by_its_old_copy(home):
    notebook = namespace_after("old = [1]; source = [[1]]; gone = source")
    job = run_job("del old; first = source[0]", notebook)
    exec("old.append(2); source.append(2)", notebook)

    report = binding.bind(job, notebook, False)

    assert [notebook[name] for name in ("old", "source", "first")] == [[1, 2], [[1], 2], [1]]
    assert report.left.names == ["old"] and "job's own copy: gone, source" in report.text("x")


def test_a_tensor_without_its_history_is_sent_with_a_word_unless_the_cell_needs_that(home, capsys):
    notebook = namespace_after(TORCH + "loss = model(x).sum()")

    binding.bind(run_job("number = loss.item()", notebook), notebook, False)

    assert notebook["number"] == notebook["loss"].item() and "autograd history" in capsys.readouterr().err
    with pytest.raises(RayNotebookError, match="compute it again"):
        run_job("loss.backward()", notebook)

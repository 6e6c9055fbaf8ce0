"""`%ray_state rebuild` in real kernels: with magics, and with the real objects that cannot be saved."""

import pytest

from support.keeping import keep
from support.libraries import VARIABLES, library_python
from support.waiting import wait_for


def stored_text(home):
    return "".join(path.read_text() for path in home.rglob("statements.jsonl"))


def test_cells_with_magics_are_rebuilt_on_request_and_erased_on_request(kernel, home, tmp_path):
    kernel.run("import sqlite3\ncon = sqlite3.connect(':memory:')")
    assert "Run %ray_start" in kernel.run("%load_ext ray_notebook\n%ray_state rebuild", check=False).error
    keep(kernel)
    kernel.run("%%time\ncon.execute('create table t (a)')\n1 / 0\ncon.execute('drop table t')", check=False)
    kernel.run("\n\n!true\n%time con.execute('insert into t values (1)')\n1 / 0\ncon.close()", check=False)
    kernel.run("%%capture\nsize = 2\nsquares = (n * n for n in range(size))\npeople = ['Ada']")
    kernel.run("%ray_state include squares\n%ray_state save --as before")
    kernel.run("con.execute('create table u (a)')")
    kernel.kill()
    report = keep(kernel)
    assert "con: cell [1] made it with `con = sqlite3.connect(':memory:')`, and cells [4], [5], [8] acted" in report
    assert "does not go back" not in report
    assert "it makes `con` with cell [8] too" in kernel.run("%ray_state restore --snapshot before").text
    assert kernel.value("'con' in globals()") is False
    result = kernel.run("size = 3\n%ray_state rebuild", check=False)
    assert "`squares` was not rebuilt, because `size` was changed" in result.error
    assert "# From cell [5]\ncon.execute('insert into t values (1)')" in result.stdout
    kernel.run("%ray_state rebuild squares --overwrite")
    assert kernel.value("con.execute('select * from t').fetchall(), list(squares), size") == [[[1]], [0, 1], 3]

    assert "Ada" in stored_text(home)
    kernel.run("%ray_state exclude people")
    assert "Ada" not in stored_text(home)
    kernel.run(f"%ray_state export {tmp_path / 'session'}")
    kernel.run("%ray_state forget --snapshot before\n%ray_state forget")
    assert "sqlite3" not in stored_text(home)
    kernel.restart()
    keep(kernel)
    assert "con: cell [1] made it" in kernel.run(f"%ray_state import {tmp_path / 'session'}").text
    kernel.run("import ray_notebook\nray_notebook.state.rebuild('con')")
    assert kernel.value("con.execute('select * from t').fetchall()") == [[1]]


DATA = """
import catboost, duckdb, joblib, lightgbm as lgb, numpy as np, pandas as pd, ray, torch, xgboost as xgb
from ray.util import ActorPool
from ray.util.joblib import register_ray
from tqdm.auto import tqdm
import matplotlib.pyplot as plt
X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=list("abc")); y = (X.a > 0).astype(int)
"""
CELLS = (
    "tqdm.pandas()\nregister_ray()\nplt.plot([1]); plt.show(); pd.set_option('display.width', 99)",
    "matrix = xgb.DMatrix(X, label=y)\nmatrix.set_weight(np.full(60, 2))\nbooster = xgb.train({}, matrix, 2)",
    "dataset = lgb.Dataset(X, y)\ntrees = lgb.train({'verbose': -1}, dataset, 2)",
    "part = X.head(30); pool = catboost.Pool(part, y[:30]); del part",
    "con = duckdb.connect()\ncon.execute('create table t as select * from X')\ncon.sql('select * from t').show()",
    "con.execute('delete from t where a > 0')\nduckdb.sql('create table u as select * from X limit 7')",
    "X.describe(); X.a.mean(); X.to_numpy()",
    "torch.manual_seed(0)\nscripted = torch.jit.script(torch.nn.Linear(3, 1))\nscripted.eval()",
    "@torch.jit.script\ndef double(x):\n    return 2 * x",
    "normed = torch.nn.utils.weight_norm(torch.nn.Linear(3, 1))\ntorch.nn.init.ones_(normed.weight_g)",
    "rows = torch.utils.data.TensorDataset(torch.arange(6))\n"
    "loader = torch.utils.data.DataLoader(rows, 2, num_workers=1, persistent_workers=True)\ncount = len(list(loader))",
    "@ray.remote(num_cpus=0)\nclass Worker:\n    def twice(self, n): return 2 * n\n"
    "workers = ActorPool([Worker.remote()])\ndoubled = list(workers.map(lambda a, n: a.twice.remote(n), [1]))",
)
PROBES = """[
    X.a.progress_apply(abs).sum(), "ray" in joblib.parallel.BACKENDS, float(matrix.get_weight().sum()),
    dataset.construct().num_data(), pool.num_row(), con.sql("select count(*) from t").fetchall(),
    duckdb.sql("select count(*) from u").fetchall(), scripted(torch.ones(3)).item(), scripted.training,
    double(torch.ones(1)).item(), normed.weight_g.item(), [batch[0].tolist() for batch in loader],
    list(workers.map(lambda a, n: a.twice.remote(n), [3])),
]"""


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_the_objects_of_training_libraries_that_cannot_be_saved_are_mended(new_kernel):
    kernel, start = new_kernel(VARIABLES, python=library_python()), "%load_ext ray_notebook\n%ray_start --num-cpus 1"
    for cell in (start, DATA, *CELLS):
        kernel.run(cell, timeout_s=300)
    before = kernel.value(PROBES)
    kernel.run("%ray_state save", timeout_s=300)
    kernel.kill()
    report = kernel.run(start, timeout_s=300).text
    for words in ("matrix: cell [4] made it", "tqdm: cell [3] acted", "ray: cell [3] acted", "duckdb: cell [8] acted"):
        assert words in report
    shown = kernel.run("%ray_state rebuild", timeout_s=300).text
    for words in ("plt.", "set_option", ".train(", "select * from t", "workers.map", "also changed"):
        assert words not in shown
    assert kernel.value(PROBES) == before


@pytest.mark.extended
def test_a_pool_whose_actors_have_ended_is_mended_after_two_restarts(kernel):
    start = "%load_ext ray_notebook\n%ray_start --num-cpus 1"
    add = "list(pool.map(lambda actor, n: actor.add.remote(n), [1]))"
    kernel.run(start)
    kernel.run(
        "import ray\nfrom ray.util import ActorPool\n@ray.remote(num_cpus=0)\nclass Sum:\n    total = 0\n"
        "    def add(self, n):\n        self.total += n\n        return self.total"
    )
    kernel.run("actors = [Sum.remote()]\npool = ActorPool(actors)\none = Sum.remote()\nray.get(one.add.remote(5))")
    kernel.run(f"first = {add}")
    for _ in range(2):
        kernel.run("%ray_state save")
        kernel.restart()
        kernel.run(start)
        assert "pool: cell [3] made it" in kernel.run("%ray_state restore").text
    assert "Rebuilt: actors, one, pool." in kernel.run("%ray_state rebuild").text
    assert kernel.value(f"{add}, ray.get([actors[0].add.remote(0), one.add.remote(0)])") == [[1], [1, 5]]
    assert "Nothing needs" in kernel.run("%ray_state rebuild").text


def test_a_cell_is_recorded_when_an_interrupt_lands_where_python_has_no_line(kernel):
    keep(kernel)
    kernel.run("import itertools, sqlite3")
    loop = "for n in itertools.count():\n    if n == 0:\n        print('looping', flush=True)"
    request = kernel.send(f"con = sqlite3.connect(':memory:')\n{loop}")
    wait_for(lambda: "looping" in kernel.so_far(request).stdout)
    kernel.interrupt()
    result = kernel.result(request)
    assert result.error.startswith("KeyboardInterrupt") and "note the statements" not in result.text
    kernel.run("%ray_state save")
    kernel.kill()
    assert "made it with `con = sqlite3.connect(':memory:')`" in keep(kernel)

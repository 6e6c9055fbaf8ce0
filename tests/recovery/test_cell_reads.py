"""Which names a cell reads before it binds them."""

import builtins
import random

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from ray_notebook.checkpoints.cell_names import EVERYTHING
from ray_notebook.recovery.cell_reads import of_cell

EARLIER = """
import functools, json as ray_json, ray_notebook as rn
def reads_x(): return x
def calls_it(): return [reads_x() for _ in range(2)]
def reads_nothing(x): return x
def bumps():
    global x
    x += 1
class Model:
    def predict(self): return x
model, bound = Model(), functools.partial(reads_x)
table = {"run": lambda: x}
"""


def analysed(cell):
    namespace = {"__name__": "__main__"}
    exec(EARLIER, namespace)
    return of_cell(cell, namespace, TransformerManager().transform_cell)


@pytest.mark.parametrize(
    "cell",
    [
        *("x", "x += 1", "x = x + 1", "del x", "x[0] = 1", "x.a = 1", "f'{x!r}'", "await x", "y = await f(x)"),
        *("async with x as y: pass", "async for y in x: pass", "[x for y in z]", "[x for x in x]", "y: x = 1"),
        "with contextlib.suppress(OSError): x = f()\nx",
        *("if c: x = 1\nx", "for x in []: pass\nx", "while c: x = 1\nx", "try: x\nexcept NameError: x = 1"),
        *("try: x = f()\nexcept E: pass\nx", "try: pass\nfinally: x", "match c:\n case 1: x = 1\nx"),
        *("match c:\n case x.RED: pass", "for y in z:\n if y: continue\n x", "x: int\nx", "def f(a=x): pass"),
        *("def f(): return x\nf()", "f = lambda: x\nf()", "def f(): g()\ndef g(): x\nf()", "class A: y = x"),
        *("class A: x = x", "class A(x): pass", "class A:\n def f(self): x\nA()", "@interact\ndef f(): x"),
        *("sorted(z, key=lambda y: x)", "reads_x()", "calls_it()", "bumps()", "model.predict()", "bound()"),
        *("table['run']()", "frame.query('a > @x')", "%time x", "%time y = x", "%timeit -n 3 f(x)", "%%time\nx"),
        *("%%capture out\n%time x", "%%timeit y = 1\nx", "!echo $x", "y = !ls {x.parent}", "%cd $x", "x?"),
        *("%store x", "%xdel x", "%%sql\nselect * from x", "%ray_start --num-cpus $x", "x\n%ray_start", "ｘ"),  # noqa: RUF001
    ],
)
def test_these_cells_read_x(cell):
    assert "x" in analysed(cell).read


@pytest.mark.parametrize(
    "cell",
    [
        *("x = 1\nx", "x = 1; x += 1; del x", "import numpy as x\nx.ones(1)", "from a import x\nx", "y.x", "'x'"),
        *("f(x=1)", "# x", "[x for x in z]", "lambda x: x", "for x in z: print(x)", "with f() as x: pass\nx"),
        *("if c: x = 1\nelse: x = 2\nx", "try: x = f()\nexcept E: x = 1\nx", "try: f()\nexcept E as x: x"),
        *("if x := f(): x", "match c:\n case [x]: x", "def f(): return x", "f = lambda: x", "reads_nothing(1)"),
        *("class A:\n def f(self): x", "class A:\n x = 1\n y = x", "x = 1\nreads_x()", "def reads_x(): 1\nreads_x()"),
        *("import ray\n@ray.remote(num_cpus=1)\ndef f(): x", "%time x = 1\nx", "%%capture x\n1", "%pip install x"),
        *("!echo x", "%%bash\nx=1", "%%writefile a.py\nx", "%load_ext x", "%ray_start\nx", "%ray_state restore x\nx"),
        *("rn.start()\nx", "from ray_notebook import start\nstart()\nx", "%%time\n%ray_restart\nx", "x +", "return x"),
        *("dir(z)", "ray.is_initialized()", "%ray_state", "%ray_status", "%run script.py", "ray_json.dumps(1)"),
    ],
)
def test_these_cells_do_not(cell):
    assert analysed(cell).read.isdisjoint({"x", EVERYTHING})


@pytest.mark.parametrize(
    "cell",
    [
        *("globals()[name]", "eval(text)", "'x' in dir()", "%whos", "%run -i script.py", "%%ray_job a\n1"),
        *("%ray_state resume", "%ray_state rebuild", "rn.state.resume()", "import ray\nray.init()", "f.remote(1)"),
        *("f.options(a=1).remote()", "from ray import data\ndata.range(1)", "def main(): f.remote()\nmain()"),
    ],
)
def test_these_cells_may_read_any_name_or_need_the_cluster(cell):
    assert EVERYTHING in analysed(cell).read


def test_deletions_are_noted():
    assert analysed("x = y = 1\ndel x").deleted == {"x"}
    assert analysed("%reset -f").deleted == {EVERYTHING}
    assert analysed("%reset -f out").deleted == set()


def random_block(draw, depth):
    lines = []
    for _ in range(draw.randint(1, 3)):
        a, b, c = (draw.choice("pqrs") for _ in range(3))
        simple = [f"{a} = 1", f"{a} = {b}", f"{a} += 1", f"[{a} for {b} in [1]]", f"def f(): return {a}\nf()"]
        heads = [
            ["if coin():", "else:"],
            [f"for {c} in [1] * coin():"],
            ["try:\n 1 / coin()", "except ArithmeticError:"],
        ]
        if depth and draw.random() < 0.5:
            for head in draw.choice(heads):
                lines += [*head.splitlines(), *(f" {line}" for line in random_block(draw, depth - 1))]
        else:
            lines += draw.choice(simple).splitlines()
    return lines


def test_a_cell_that_is_given_what_it_was_found_to_read_raises_no_name_error():
    draw = random.Random(1)
    for _ in range(200):
        cell = "\n".join(random_block(draw, 2))
        given = of_cell(cell, {}, str).read - set(vars(builtins))
        for _ in range(4):
            exec(cell, dict.fromkeys(given, 1) | {"coin": lambda: draw.randint(0, 1)})

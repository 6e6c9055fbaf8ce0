"""Saving and resuming a running cell in a real kernel. Ray is not needed for it."""

import pytest

from ray_notebook.recovery.loops.saver import INTERVAL_VARIABLE
from support.keeping import keep

CRASH = """
import ctypes, os, pathlib
def crash_once(mark):
    if not os.path.exists(str(mark)):
        pathlib.Path(str(mark)).touch()
        ctypes.string_at(0)
"""


@pytest.fixture
def kernel(new_kernel):
    kernel = new_kernel({INTERVAL_VARIABLE: "0"})
    keep(kernel)
    kernel.run(CRASH)
    return kernel


def crash_in(kernel, cell):
    kernel.send(cell)
    kernel.revive()
    return keep(kernel)


def test_a_cell_goes_on_from_its_last_turn_through_two_crashes(kernel, home):
    kernel.run("seen, scale, tidy = [], 1, 'old'\ndef weigh(n): return n * scale")
    cell = """import random, asyncio, decimal
os.environ['FLAVOUR'] = 'mint'
decimal.setcontext(decimal.Context(prec=5))
random.seed(3)
del tidy
for index, n in enumerate(range(10, 20)):
    if n == 11:
        continue
    if n in (14, 17):
        crash_once(n)
    await asyncio.sleep(0)
    seen.append([index, weigh(n), random.random()])
    if n == 18:
        break
else:
    seen.append('never')
said = !echo $n $FLAVOUR
%env FLAVOUR
(len(seen), os.environ['FLAVOUR'], decimal.getcontext().prec)"""
    report = crash_in(kernel, cell)
    assert "Cell [4] was saved while it ran" in report and "after turn 4 of the loop in line 6" in report
    assert "for index, n in enumerate(range(10, 20)):" in report and "%ray_state resume" in report
    assert "decimal.setcontext(" not in report and "random.seed" not in report
    assert kernel.value("seen, tidy") == [[], "old"]

    kernel.run("seen.append('mine'); scale = 2")
    refusal = kernel.run("%ray_state resume", check=False).error
    assert "it would set back `seen`" in refusal and "%ray_state resume --overwrite" in refusal
    assert kernel.value("seen") == ["mine"]

    assert "after turn 7 of the loop in line 6" in crash_in(kernel, "%ray_state resume --overwrite")
    kernel.run("seen.clear()")
    told = kernel.run("import ray_notebook; ray_notebook.state.resume(overwrite=True)").text
    assert "Resuming cell" in told and "Set again in the environment: FLAVOUR." in told and "(8, 'mint', 5)" in told
    kernel.run("random.seed(3); draws = [random.random() for _ in range(8)]")
    assert kernel.value("[row[2] for row in seen] == draws and 'tidy' not in dir()")
    expected = [[0, 10], [2, 12], [3, 13], [4, 28], [5, 30], [6, 32], [7, 34], [8, 36]]
    assert kernel.value("[row[:2] for row in seen]") == expected

    assert "There is no cell to resume" in kernel.run("%ray_state resume", check=False).error
    assert not list(home.glob("checkpoints/*/*/running"))


def test_a_cell_that_ended_is_not_offered_and_a_resumed_one_is_until_its_variables_are_saved(kernel):
    kernel.run("seen = []\nfrom ray_notebook.recovery.loops import saved_cell")
    # The kernel dies after the cell's checkpoint has begun, and before the saves of its turns are deleted.
    kernel.run("saved_cell.delete = lambda _: crash_once('deleting')")
    assert "%ray_state resume" not in crash_in(kernel, "for n in range(3):\n    seen.append(n)")
    assert kernel.value("seen") == [0, 1, 2]

    crash_in(kernel, "for n in range(3, 6):\n    seen.append(n)\n    if n == 5: crash_once('last turn')")
    # The rest of the cell is too short to be saved, and the kernel dies after it.
    cell = f"os.environ[{INTERVAL_VARIABLE!r}] = '60'\n%ray_state resume\ncrash_once('after the resume')"
    assert "after turn 2 of the loop" in crash_in(kernel, cell)
    kernel.run("%ray_state resume")
    assert kernel.value("seen") == [0, 1, 2, 3, 4, 5]
    assert "There is no cell to resume" in kernel.run("%ray_state resume", check=False).error


UNCHANGED = [
    "x = 1\nfor i in 5: pass",
    "for i in [1, 0]:\n    y = (1 +\n  1 / i)",
    "def g():\n    yield 1\n    raise KeyError(1)\nfor a in g(): pass",
    "for a, b in [(1, 2), 3]: pass",
    "for i in nothing.here(): pass",
    "for i in *[[1]]: print(i)",
    "for i in {1, []}: pass",
    "class B:\n    def __bool__(self): raise ValueError('b')\nwhile B(): pass",
    "n = 0\nwhile n < 3 and 1 / (2 - n):\n    n += 1\nelse:\n    print('else')",
    "n = 0\nwhile n < 3:\n    n += 1\n    if n == 1: continue\n    print(n)\nelse:\n    print('else')\nn",
    "while True: pass\nelse: break".replace("True", "False"),
    "def h():\n    try: yield from range(5)\n    finally: print('closed')\nif 1: pass\n"
    "for i in h():\n    if i == 2: break\nprint('after')",
    "for i in h():\n    if i == 2: 1 / 0\nprint('after')",
    "class D:\n    def __del__(self): print('freed')\nfor d in map(lambda _: D(), 'ab'):\n    del d\n    print('turn')",
    "'a docstring'\nfrom __future__ import annotations\nz: Unknown = 3\n__doc__, _",
    "%%capture out\nfor i in range(3): print(i)\n7",
    "print(out.stdout, out.stderr, out.outputs[0].data)",
    "%%capture\n%%time\nt = 0\nfor i in range(3): t += i\nt",
    "%%timeit -q -n2 -r2\nfor i in range(3): pass",
    "import sys\nlines = []\ndef trace(frame, event, _):\n"
    "    if frame.f_code.co_name == '<module>' and frame.f_globals is globals():\n"
    "        lines.append((event, frame.f_lineno))\n        return trace",
    "sys.settrace(trace)\nk = 0\nfor i in range(3):\n    if i: continue\n    k += 1\nelse:\n    k += 1\n"
    "while k:\n    k -= 1\n    if k: continue\n    i = 0\nwhile True:\n    break\nsys.settrace(None)\nlines",
    "for i in range(2):\n    names = sorted(name for name in globals() if not name.startswith('_i'))\nnames, t",
    "%who",
]


def test_a_kernel_that_does_not_crash_shows_what_it_would_without_saving(new_kernel):
    saving, bare = new_kernel({INTERVAL_VARIABLE: "0"}), new_kernel()
    keep(saving)
    keep(bare, no_state=True)
    for cell in UNCHANGED:
        results = [each.result(request) for each, request in [(one, one.send(cell)) for one in (saving, bare)]]
        ours, theirs = ((result.stdout, result.displays, result.error, result.traceback) for result in results)
        assert ours == theirs, cell
    assert saving.value("'run_code' in vars(get_ipython()), 'transform_ast' in vars(get_ipython())") == [False, False]
    assert saving.value("[name for name in dir(__builtins__) if 'ray' in name.replace('array', '')]") == []


@pytest.mark.extended
def test_what_cannot_be_saved_is_named_beforehand_and_the_next_step_works(kernel):
    cell = "total = 0\nfor n in (n for n in range(9)):\n    if n == 5: crash_once('a')\n    total += n"
    report = crash_in(kernel, cell)
    assert "It cannot go on from there, because what the loop iterates over could not be saved: a generator" in report
    assert "To continue it from an earlier save" in report and "before line 2" in report
    kernel.run(next(line for line in report.splitlines() if "/running" in line).strip())
    assert kernel.value("total") == 10
    told = kernel.run(cell).stderr
    assert "changes a second time" in told
    assert "After a crash, this cell could not simply go on from here" in told and "a generator" in told
    assert "There is no cell to resume" in kernel.run("%ray_state resume", check=False).error

    token = "hf_" + "a1" * 20
    cell = f"""%%time
api_token = '{token}'
log = open('log.txt', 'w', buffering=1)
n = 0
while n < 4:
    with open('other.txt', 'w') as other:
        other.write('x')
    if n == 2: crash_once('b')
    log.write(str(n) + '\\n')
    n += 1
1 / 0"""
    report = crash_in(kernel, cell)
    assert "log: an open file cannot be saved" in report and "other:" not in report
    assert not [
        path for path in kernel.cwd.parent.glob("home/**/*") if path.is_file() and token.encode() in path.read_bytes()
    ]
    assert "Make them again" in kernel.run("%ray_state resume", check=False).error
    report = crash_in(kernel, "other_cell = 1\ncrash_once('other cell')")
    assert (
        "before line 2" in report and "also saved cell [" in report and "after turn 2 of the loop in line 5" in report
    )
    kernel.run("%ray_state resume")
    kernel.run("log = open('log.txt', 'a', buffering=1)")
    result = kernel.run("%ray_state resume", check=False)
    assert result.error.startswith("ZeroDivisionError") and "Wall time" in result.text
    assert (kernel.cwd / "log.txt").read_text() == "0\n1\n2\n3\n"


@pytest.mark.extended
def test_a_save_inside_a_function_is_restored_with_a_warning_against_running_the_cell_again(kernel):
    kernel.run("import ray_notebook\nsteps = []")
    cell = "def train():\n    for n in range(3):\n        steps.append(n)\n        ray_notebook.state.save()\n"
    cell += "        crash_once(n and 'c' or '.')\ntrain()"
    report = crash_in(kernel, cell)
    assert "as they were during cell [4]" in report and "would make its earlier changes a second time" in report
    assert kernel.value("steps") == [0, 1]
    assert "it now changes a second time" in kernel.run(cell).stderr


TRAINING = """
import random, numpy, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm.auto import tqdm
torch.manual_seed(0); random.seed(0); numpy.random.seed(0)
data = TensorDataset(torch.randn(40, 4), torch.randn(40, 1))
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.ReLU(), nn.Linear(8, 1))
adam = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(adam, 2, 0.5)
loader = DataLoader(data, batch_size=8, shuffle=True)
def step(x, y):
    adam.zero_grad()
    loss = ((model(x) - y) ** 2).mean() * (1 + random.random() + numpy.random.rand())
    loss.backward()
    adam.step()
    return loss
epochs = tqdm(range(4))
for epoch in epochs:
    for x, y in loader:
        loss = step(x, y)
    if epoch == 2: crash_once('epoch')
    schedule.step()
    epochs.set_description(f'{loss.item():.2f}')
for number, ((x, y), scale) in enumerate(zip(tqdm(loader), range(1, 99))):
    if number == 2: crash_once('batch')
    step(x * scale, y)
weights = [parameter.tolist() for parameter in model.parameters()]
"""


@pytest.mark.extended
def test_a_resumed_torch_loop_ends_with_the_same_weights(kernel):
    pytest.importorskip("torch")
    assert "after turn 2 of the loop in line 18" in crash_in(kernel, TRAINING)
    assert "after turn 2 of the loop in line 24" in crash_in(kernel, "%ray_state resume")
    kernel.run("%ray_state resume")
    resumed = kernel.value("weights")
    kernel.run("%ray_stop", check=False)
    kernel.run(TRAINING)
    assert resumed == kernel.value("weights")

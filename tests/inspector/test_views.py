"""The views of %ray_inspect, on a real kernel and a real Ray."""

import json
import os

import pytest

from ray_notebook.api import inspection
from ray_notebook.cluster import records
from support import advice
from support.waiting import wait_for
from support.workers import findings

DEFINITIONS = """import os, time
import numpy, ray, ray_notebook
def parse(row):
    raise ValueError(f"row {row} <b>is</b> \\x1b[2Jbad")
@ray.remote
def load(row):
    return parse(row)
@ray.remote
def hold(gate=None, megabytes=0):
    held = b"x" * (megabytes * 10**6)
    while gate and not os.path.exists(gate):
        time.sleep(0.02)
@ray.remote
def block():
    return numpy.ones(250_000)
@ray.remote(num_cpus=0)
class Model:
    def __init__(self, gate=None):
        self.weights = ray.put(bytes(300_000))
        while gate and not os.path.exists(gate):
            time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def notebook(shared):
    kernel = shared.kernel()
    kernel.run(DEFINITIONS)
    return kernel


@pytest.fixture
def record(shared, monkeypatch):
    monkeypatch.setenv("RAY_NOTEBOOK_HOME", str(shared.home))
    return records.all_records()[0]


def next_cell(kernel):
    return kernel.value("get_ipython().displayhook.prompt_count") + 1


def groups(kernel, name):
    return [group for group in kernel.value("ray_notebook.inspect.errors().groups") if group["name"] == name]


@advice.follows("task_errors")
def test_errors_that_were_only_waited_for_get_one_line_and_a_finding_until_they_are_shown(shared, notebook):
    cell = next_cell(notebook)
    said = notebook.run("refs = [load.remote(7) for _ in range(3)]\nray.wait(refs, num_returns=3)\ndel refs").stderr
    assert said == (
        "3 load tasks failed (ValueError: row 7 <b>is</b>  [2Jbad), and nothing has fetched the errors. "
        "%ray_inspect errors shows the traceback.\n"
    )
    finding = wait_for(lambda: findings(shared).get("task_errors"))
    assert "3 load tasks failed" in finding["message"]

    def recorded():
        found = json.loads(shared.cli("inspect", "errors", "--json").stdout)["groups"]
        return [group for group in found if group["cells"]]

    (group,) = wait_for(recorded)
    assert (group["exception"], group["failed"], group["unfetched"], group["cells"]) == ("ValueError", 3, 3, [cell])
    shown = notebook.run(advice.part(finding["fix"], r"%ray_inspect \w+")).stdout
    assert "Cell 2, line 7, in load\n        return parse(row)\n      Cell 2, line 4, in parse" in shown
    assert "\x1b" not in shown
    wait_for(lambda: "task_errors" not in findings(shared))


def test_a_fetched_error_gets_no_line_and_a_dropped_one_gets_ours_alone(notebook):
    fetched = notebook.run(
        "refs = [load.options(name='seen').remote(n) for n in range(3)]\n"
        "ray.wait(refs, num_returns=3)\nray.get(hold.remote(refs[0]))",
        check=False,
    )
    assert "ValueError" in fetched.error
    dropped = notebook.send("load.options(name='dropped').remote(1);")
    wait_for(lambda: notebook.so_far(dropped).stderr)
    assert notebook.result(dropped).stderr.startswith("1 dropped task failed (ValueError: row 1")
    assert (fetched.stderr, notebook.result(dropped).stderr.count("\n")) == ("", 1)


def test_retries_and_long_tracebacks_and_nested_tasks_are_grouped(notebook):
    cell = next_cell(notebook)
    notebook.run(
        "@ray.remote(retry_exceptions=True, max_retries=2)\n"
        "def flaky():\n    raise KeyError('k' * 1000)\n"
        "@ray.remote\ndef parent():\n    ray.wait([flaky.remote() for _ in range(35)], num_returns=35)\n"
        "ray.get(parent.remote())"
    )
    (group,) = wait_for(lambda: [g for g in groups(notebook, "flaky") if (g["failed"], g["retries"]) == (35, 70)])
    assert (group["exception"], group["unfetched"], group["cells"]) == ("KeyError", 0, [cell])


def test_a_busy_kernels_tasks_have_their_cell_progress_memory_and_stragglers(shared, notebook, record, tmp_path):
    gate, cell = tmp_path / "gate", next_cell(notebook)
    request = notebook.send(
        f"model = Model.options(name='best').remote({str(gate)!r})\n"
        f"refs = [hold.remote({str(gate)!r}, 100), *(hold.remote() for _ in range(5)), load.remote(1)]\n"
        "refs.append(hold.options(resources={'node:none': 1}).remote())\n"
        "ray.wait(refs[:7], num_returns=7)\nray.cancel(refs[7])\nray.kill(model)"
    )
    try:
        wait_for(lambda: any(task.straggler for task in inspection.tasks(record).tasks))
        expected = [(cell, 5, 1, 1, 1, True)]
        wait_for(
            lambda: (
                expected
                == [
                    (c.cell, c.done, c.running, c.waiting, c.failed, c.current)
                    for c in inspection.progress(record).cells
                ]
            )
        )
        running = wait_for(lambda: (found := inspection.tasks(record)).actors[0].state == "starting" and found)
        task, (actor,) = running.tasks[0], running.actors
        assert (task.name, task.cell, task.straggler) == ("hold", cell, True)
        assert task.memory > 100 * 10**6 and task.cpu < 0.5 and task.age_s > 3
        assert (actor.name, actor.actor_name, actor.cell) == ("Model", "best", cell)
        for what, pid in {"hold": task.pid, task.id[:8]: task.pid, "best": actor.pid, "kernel": notebook.pid}.items():
            assert [target.pid for target in inspection.targets(record, what)] == [pid]
        text = shared.cli("inspect").stdout
        assert f"Tasks of cell {cell}: 5 of 8 tasks done, 1 running, 1 waiting, 1 failed." in text
        assert "straggler" in text
    finally:
        gate.touch()
        notebook.result(request)
    wait_for(lambda: not inspection.progress(record).cells)


def test_the_calls_that_tune_makes_are_no_progress_of_the_cell(notebook):
    # Starting Tune takes long, so this function only claims to be in one of its modules.
    notebook.run(
        "ask = lambda: ray_notebook.inspect.tasks().progress\n"
        "in_tune = eval('lambda: ray.get(hold.remote()) or ask()', {**globals(), '__name__': 'ray.tune.tune'})"
    )
    assert notebook.value("[cell for cell in in_tune() if cell['current']]") == []
    assert notebook.value("ray.get(hold.remote()) or [cell['done'] for cell in ask() if cell['current']]") == [1]


def test_objects_are_named_by_what_holds_them(notebook):
    cell = next_cell(notebook)
    notebook.run(
        "class Box:\n    pass\n"
        "box, model = Box(), Model.remote()\n"
        "box.parts = {'a': [block.remote(), block.remote()]}\n"
        "tail = ray.get(block.remote())[100:]\n"
        "outer = ray.put([ray.put(bytes(500_000))])\n"
        "ray.get([*box.parts['a'], model.__ray_ready__.remote()]);"
    )

    def held():
        found = notebook.value("ray_notebook.inspect.objects()")
        rows = {tuple((h["kind"], h["name"]) for h in row["holders"]): row for row in found["objects"]}
        return {holders: (round(row["size"], -5), row["made_by"]) for holders, row in rows.items()}, found

    expected = {
        (("variable", "box.parts['a'][0]"),): (2_000_000, "block"),
        (("variable", "box.parts['a'][1]"),): (2_000_000, "block"),
        (("variable", "tail"),): (2_000_000, "block"),
        (("object", ""),): (500_000, "ray.put"),
        (("actor", "Model"),): (300_000, "ray.put"),
        (("variable", "outer"),): (0, "ray.put"),
    }
    wait_for(lambda: held()[0] == expected, what=expected)
    found = held()[1]
    assert (found["holdings"][0]["holder"]["name"], found["holdings"][0]["count"]) == ("box", 2)
    assert found["objects"][0]["cell"] == cell
    notebook.run("del box, model, tail, outer")
    wait_for(lambda: "holds no objects" in notebook.run("%ray_inspect objects").text)


def test_the_timeline_is_drawn_and_exported(notebook):
    cell = next_cell(notebook)
    notebook.run("ray.get([hold.options(name='<i>step').remote() for _ in range(4)]);")

    def exported():
        assert "perfetto" in notebook.run("%ray_inspect timeline --output trace.json").text
        events = json.loads((notebook.cwd / "trace.json").read_text())["traceEvents"]
        return [event["args"]["cell"] for event in events if event["name"] == "<i>step"] == [cell] * 4

    wait_for(exported)
    (bundle,) = notebook.run("%ray_inspect timeline").displays
    assert "&lt;i&gt;step" in bundle["text/html"] and "<i>step" not in bundle["text/html"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("stack", "Say what to look at"),
        ("stack nobody", "Nothing that runs now is called 'nobody'"),
        ("tasks load", "WHAT goes with stack or profile"),
        ("stack load --seconds 2", "--seconds goes with profile"),
        ("errors --output x", "use --json"),
        ("timeline --output /nowhere/x.json", "Cannot write /nowhere/x.json"),
    ],
)
def test_bad_input_says_what_to_do(notebook, line, words):
    assert words in notebook.run(f"%ray_inspect {line}", check=False).error


@pytest.mark.extended
def test_another_node_is_seen_while_the_kernel_holds_the_gil(shared, notebook, record, tmp_path):
    notebook.run("%ray_workers add local --cpus 1 --object-store-memory 100MB --wait")
    node = notebook.value("next(n['NodeID'] for n in ray.nodes() if 'node:__internal_head__' not in n['Resources'])")
    gate, cell = tmp_path / "gate", next_cell(notebook)
    os.mkfifo(tmp_path / "pipe")
    request = notebook.send(
        f"there = dict(label_selector={{'ray.io/node-id': {node!r}}})\n"
        "made = block.options(**there).remote()\nray.wait([made], fetch_local=False)\n"
        f"ref = hold.options(**there).remote({str(gate)!r})\n"
        f"import ctypes\nos.close(ctypes.PyDLL(None).open({bytes(tmp_path / 'pipe')!r}, 0))"
    )
    try:
        (task,) = wait_for(
            lambda: [t for t in inspection.tasks(record).tasks if t.name == "hold" and t.age_s and t.memory]
        )
        assert (task.cell, task.node_id) == (cell, node)
        found = wait_for(lambda: (found := inspection.objects(record)).notices and found)
        assert (found.objects[0].made_by, found.objects[0].holders[0].kind) == ("block", "notebook")
        assert "too busy" in found.notices[0]
    finally:
        gate.touch()
        (tmp_path / "pipe").write_text("")
        notebook.result(request)


@pytest.mark.extended
def test_a_crashed_kernels_work_is_seen_and_restored_functions_have_their_lines(shared, record, tmp_path):
    kernel = shared.kernel()
    kernel.run(DEFINITIONS)
    kernel.run(f"ref = hold.options(name='kept').remote({str(tmp_path / 'never')!r})")
    wait_for(lambda: [task for task in inspection.tasks(record).tasks if task.name == "kept" and task.age_s])
    kernel.run("del ref")
    kernel.send(
        "ray.get(ray.remote(lambda s: time.sleep(s)).options(name='last').remote(2))\n"
        "import ctypes; ctypes.string_at(0)"
    )
    kernel.revive()
    (task,) = wait_for(lambda: [task for task in inspection.tasks(record).tasks if "(crashed)" in str(task.owner)])
    assert (task.name, task.cell) == ("kept", 3)
    kernel.run(
        "%load_ext ray_notebook\n%ray_start\n%ray_cancel --actors\nray.wait([load.options(name='old').remote(1)])"
    )
    wait_for(lambda: not inspection.tasks(record).tasks)
    (group,) = wait_for(lambda: groups(kernel, "old"))
    assert "line 7, in load\n    return parse(row)" in group["traceback"]
    assert groups(kernel, "kept") == groups(kernel, "last") == []

    def ended():
        states = {span.name: span.state for span in inspection.timeline(record).spans}
        return states if {"kept", "last"} <= states.keys() else None

    states = wait_for(ended)
    assert (states["kept"], states["old"]) == ("stopped", "failed") and states["last"] in ("stopped", "finished")

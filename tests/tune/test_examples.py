import json
import re

import pytest

from support.rl import need_rllib
from support.wheels import CHECKOUT

pytestmark = [pytest.mark.extended, pytest.mark.timeout(600)]


@pytest.fixture
def kernel(user):
    return user.use_startup_file().new_kernel()


def run_all(kernel, name):
    notebook = json.loads((CHECKOUT / "examples" / name).read_text())
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    return "".join(kernel.run(cell, timeout_s=240).text for cell in cells)


def test_the_resume_example(kernel, cli):
    cli("start", "--num-cpus", "1", "--object-store-memory", "200MB")
    text = run_all(kernel, "tune_resume.ipynb")
    for phrase in ("power cut", 'Resuming "descent"', "keep what they had learned", "already finished", "and is now"):
        assert phrase in text
    assert kernel.value("[len(grid), grid.num_errors]") == [12, 0]


def test_the_full_use_example(kernel):
    text = run_all(kernel, "tune_full_use.ipynb")
    assert "room for 3 trials at once" in text
    assert "the searcher CarefulSearch has its own cap, and gives no more while 1 trial is under way" in text
    assert kernel.value("[len(grid), grid.num_errors]") == [12, 0]
    assert kernel.value("len({result.metrics['pid'] for result in grid})") <= 4


@pytest.mark.parametrize(
    ("page", "outcome"),
    [
        ("tune", "len(grid) == 8 and not grid.num_errors"),
        ("tune-batch", "[result.metrics['loss'] for result in results] == [20, 40, 60]"),
        ("train", "result.metrics['loss'] == 1 / 3"),
        ("rllib", "returns[0] > 0 and action is None"),
    ],
    ids=["tune", "batch", "train", "rllib"],
)
def test_the_examples_of_the_manual(user, page, outcome):
    if page in ("train", "rllib"):
        need_rllib()
    kernel = user.use_startup_file().new_kernel({"HOME": user.work, "OMP_NUM_THREADS": "1"})
    kernel.run("%ray_start --num-cpus 2 --object-store-memory 200MB")
    text = (CHECKOUT / "docs" / f"{page}.md").read_text()
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        kernel.run(block, timeout_s=400)
    assert kernel.value(f"bool({outcome})")

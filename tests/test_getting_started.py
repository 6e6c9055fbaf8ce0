"""The getting-started page works as it is written, cell by cell, in a real kernel."""

import re
from pathlib import Path

from support.kernels import KernelDied

PAGE = Path(__file__).parents[1] / "docs" / "getting-started.md"
CELL_AND_OUTPUT = re.compile(r"^```python\n([^`]*)```\n(?:[^`]*```text\n([^`]*)```)?", re.MULTILINE)


def without_measures(text):
    return re.sub(r"[\d.]+ (s|\w?B|bytes)\b", "", " ".join(text.split()))


def test_each_cell_prints_what_the_page_shows(user):
    kernel = user.use_startup_file().new_kernel()
    printed, crashes = {}, 0
    for cell, shown in CELL_AND_OUTPUT.findall(PAGE.read_text()):
        try:
            result = kernel.run(cell)
        except KernelDied:
            crashes += 1
            kernel.revive()
            continue
        printed[cell.strip()] = result.text
        for line in shown.splitlines():
            assert without_measures(line) in without_measures(result.text)
    assert crashes == 2
    numbers = kernel.value("numbers")
    assert [str(numbers) in text for cell, text in printed.items() if cell.endswith("print(numbers)")] == [True, True]
    assert kernel.value("squares") == [number * number for number in numbers]
    assert "an open file cannot be saved" in printed["%ray_state"]
    assert user.status()["state"] == "stopped"

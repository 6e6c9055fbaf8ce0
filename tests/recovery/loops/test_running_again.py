"""A user who just runs the crashed cell again learns in time that it could have gone on."""

import re

import pytest

from ray_notebook.recovery.loops.saver import INTERVAL_VARIABLE

LOOP = """\
for turn in range(4):
    if turn == 2 and not os.path.exists("crashed"):
        os.mkdir("crashed")
        ctypes.string_at(0)
    turns.append(turn)
    if turn < 2:
        best = turn
    if turn == 0 and os.path.exists("crashed"):
        raise KeyboardInterrupt
"""


@pytest.mark.extended
def test_a_cell_that_starts_again_says_how_to_go_on_from_its_save_instead(shared, tmp_path):
    kernel = shared.use_startup_file().new_kernel(env={INTERVAL_VARIABLE: 0}, cwd=tmp_path)
    try:
        kernel.run("%ray_start")
        kernel.run("import ctypes, os\nturns = []\n%ray_state save")
        kernel.send(LOOP)
        kernel.revive()

        told = kernel.run(LOOP, check=False).stderr
        assert "starts again from its first line. To go on after turn 2 of the loop in line 1" in told
        resumed = kernel.run(re.search(r"interrupt it and run: (.*)", told)[1])
        assert "starts again" not in resumed.text
        assert kernel.value("turns, best") == [[0, 1, 2, 3], 1]
        assert "starts again" not in kernel.run(LOOP, check=False).text
    finally:
        shared.close_kernels()

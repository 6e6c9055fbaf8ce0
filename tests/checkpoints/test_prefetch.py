"""What the kernel finds in its variables before a save."""

import mmap
import sys

import numpy as np
import pytest

from ray_notebook.checkpoints.save.walk import Walker
from ray_notebook.engine import objects, store_views


@pytest.mark.parametrize(
    ("file_name", "is_tracking", "may_change"),
    [("plasma", True, False), ("plasma", False, True), ("other", True, True)],
)
def test_shared_memory_may_change_unless_the_kernel_holds_it(tmp_path, monkeypatch, file_name, is_tracking, may_change):
    monkeypatch.setattr(store_views, "is_tracking", lambda: is_tracking)
    (tmp_path / file_name).write_bytes(bytes(80_000))
    with open(tmp_path / file_name, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    assert Walker().walk([np.frombuffer(memory)[1:]]).shared_memory is may_change


def test_a_walk_whose_frame_is_kept_holds_no_part_of_the_value(monkeypatch):
    frames, value = [], {"part": []}
    monkeypatch.setattr(objects, "is_ref", lambda _: frames.append(sys._getframe(1)))
    before = sys.getrefcount(value["part"])
    Walker().walk(value)
    after = sys.getrefcount(value["part"])
    assert frames and after == before

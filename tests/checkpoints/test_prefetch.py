"""The kernel holds all that a writer will read in the object store, where Ray would reuse what is dropped."""

import mmap
import sys
import weakref

import numpy as np
import pytest

from ray_notebook.checkpoints.save.prefetch import Prefetcher
from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.checkpoints.save.walk import Walker
from ray_notebook.engine import objects


@pytest.mark.parametrize(
    ("library", "borrow"),
    [
        ("numpy", lambda numpy, array: array[1:]),
        ("polars", lambda polars, array: polars.Series(array)),
        ("polars", lambda polars, array: polars.DataFrame({"a": array})),
        pytest.param("torch", lambda torch, array: torch.from_numpy(array), marks=pytest.mark.extended),
    ],
)
def test_memory_in_the_store_is_held_after_the_variable_is_deleted(tmp_path, monkeypatch, library, borrow):
    monkeypatch.setattr(objects, "connected_ray", object)
    (tmp_path / "plasma").write_bytes(bytes(80_000))
    with open(tmp_path / "plasma", "r+b") as file:
        store = mmap.mmap(file.fileno(), 0)
    namespace = {"value": borrow(pytest.importorskip(library), np.frombuffer(store))}
    mapped = weakref.ref(store)
    prefetched = Prefetcher(Variables(namespace), for_others=True).prefetch(["value"])
    del store, namespace["value"]
    assert mapped() is not None
    del prefetched
    assert mapped() is None


@pytest.mark.extended
def test_a_tensor_whose_memory_cannot_be_asked_for_is_not_taken_to_be_held():
    torch = pytest.importorskip("torch")
    namespace = {"value": torch.zeros(1).as_subclass(type("Image", (torch.Tensor,), {}))}
    assert Prefetcher(Variables(namespace), for_others=True).prefetch(["value"]).held == {"value": None}


def test_a_variable_that_has_outgrown_the_walk_is_no_longer_taken_to_be_held():
    namespace = {"rows": [[]]}
    prefetcher = Prefetcher(Variables(namespace), for_others=True)
    earlier = prefetcher.prefetch(["rows"])
    assert earlier.followed_by(prefetcher.prefetch([])).held["rows"] == id(namespace["rows"])
    namespace["rows"] += [[] for _ in range(1000)]
    assert earlier.followed_by(prefetcher.prefetch(["rows"])).held["rows"] is None


def test_a_walk_whose_frame_is_kept_holds_no_part_of_the_value(monkeypatch):
    frames, value = [], {"part": []}
    monkeypatch.setattr(objects, "is_ref", lambda _: frames.append(sys._getframe(1)))
    before = sys.getrefcount(value["part"])
    Walker().walk(value)
    after = sys.getrefcount(value["part"])
    assert frames and after == before

"""Each caveat that other code acts on is recognised, and is not taken for another."""

import pytest

from ray_notebook.checkpoints import caveats


@pytest.mark.parametrize(
    ("caveat", "refs", "actors", "part"),
    [
        (caveats.missing_refs(["it failed"] * 1000, 2000), True, False, False),
        (caveats.missing_refs(["it failed"]), True, False, False),
        (caveats.missing_actors(1), False, True, True),
        (caveats.missing_actors(1000), False, True, True),
        (caveats.missing_parts("`d['ObjectRefs']` (a lock)", 1, leaves_none=False), False, False, True),
        (caveats.missing_parts("`rows[0]` (a lock)", 1, leaves_none=True), False, False, True),
        (caveats.NO_HISTORY, False, False, False),
        (None, False, False, False),
    ],
)
def test_a_caveat_is_recognised(caveat, refs, actors, part):
    assert (caveats.lacks_refs(caveat), caveats.lacks_actors(caveat), caveats.lacks_a_part(caveat)) == (
        refs,
        actors,
        part,
    )

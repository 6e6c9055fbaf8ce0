"""The caveats that other code acts on. Checkpoints store them as sentences, so their words must stay recognisable."""

import re

from ray_notebook.host.units import plural

NO_HISTORY = "A tensor in it comes back without its autograd history, so compute it again before you call backward()."


def missing_refs(faults: list[str], count: int | None = None) -> str:
    """Return the caveat for a variable whose refs lack values, each for the reason given. It has `count` in all."""
    return (
        f"It comes back without {len(faults):,} of its {'' if count is None else f'{count:,} '}ObjectRefs "
        f"(of the first: {faults[0]}). Reading one of those raises an error, so submit its task again."
    )


def lacks_refs(caveat: str | None) -> bool:
    """Say whether a variable's caveat includes one from `missing_refs`."""
    return bool(re.search(r"It comes back without [\d,]+ of its [\d, ]*ObjectRefs", caveat or ""))


def missing_actors(count: int) -> str:
    """Return the caveat for a variable that holds handles of actors which have ended."""
    ended = plural(count, "actor")
    return f"It comes back with None in place of {ended} that had ended. Run again the cell that made it."


def lacks_actors(caveat: str | None) -> bool:
    """Say whether a variable's caveat includes one from `missing_actors`."""
    return bool(re.search(r"It comes back with None in place of [\d,]+ actors? that had ended", caveat or ""))


def missing_parts(places: str, count: int, *, leaves_none: bool) -> str:
    """Return the caveat for a container that is saved without some items. `places` begins with a quoted path."""
    how = "with None in place of" if leaves_none else "without"
    return f"It comes back {how} {places}. Set {'that' if count == 1 else 'those'} again after a restore."


def lacks_a_part(caveat: str | None) -> bool:
    """Say whether a variable's caveat includes one from `missing_parts` or `missing_actors`."""
    return bool(re.search(r"It comes back (with None in place of|without `)", caveat or ""))

"""The decision of which variables a save reads again. Everything here is a pure function.

A save reads some variables, and carries the entries of the others over from the checkpoint before, called the base.
`plan_save` keeps these invariants, which tests/checkpoints/test_plan.py checks on random inputs:

1. A variable that is new, was bound anew, or whose files are missing, is read.
2. Whatever the cell could name is read: the names in its text, the globals of the functions in those values, and the
   variables that those values hold, however indirectly.
3. The checkpoint stays loadable. An entry names an inner part of another by its position, which changes when that other
   is read. So it is carried over only if every entry whose parts it names is too, and if every variable that it holds
   whole is still the same object.
4. Beyond 1 to 3, the save reads the cheapest variables, up to a fixed cost. So its cost follows what the cell touched.
5. What is carried over is only presumed unchanged. `background_batches` lists all of it, to be read again later.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ray_notebook.checkpoints.cell_names import EVERYTHING
from ray_notebook.checkpoints.storage.links import Links, could_name
from ray_notebook.checkpoints.storage.manifest import Entry

# The processor time that a save spends on variables which the cell is not known to have touched.
SMALL_VALUES_S = 0.03
_BATCH_S = 0.1


@dataclass(frozen=True)
class Batch:
    """Variables to be read together in the background, and the processor time that this is expected to take."""

    names: list[str]
    seconds: float


def plan_save(
    base: Mapping[str, Entry],
    identities: Mapping[str, int],
    named: Collection[str],
    stale: Collection[str] = (),
    small_s: float = SMALL_VALUES_S,
) -> set[str]:
    """Return the variables to read.

    `identities` has the `id` of each present variable's value. `named` has the names that cells have used since the
    base was made. `stale` has those to be read for another reason, which says nothing about their functions.
    """
    reached = could_name(base, named)
    if EVERYTHING in reached:
        return set(identities)
    links = Links(base)
    rebound = {name for name, entry in base.items() if ":" not in name and identities.get(name) != entry.identity}
    holders = [holder for name in rebound for holder in links.holders(name)]
    read = links.read_with({*reached, *stale, *rebound, *holders, *(identities.keys() - base.keys())})
    too_slow: set[str] = set()
    for name in sorted(identities.keys() - read, key=lambda name: (base[name].seconds, name)):
        if base[name].seconds > small_s:
            break
        if name in too_slow:
            continue
        group = links.read_with([name], read)
        seconds = links.seconds(group)
        if seconds <= small_s and not any(base[each].prepared for each in group if each in base):
            read |= group
            small_s -= seconds
        else:
            too_slow |= {each for each in group if each in base and base[each].parts_of}
    return read & identities.keys()


def background_batches(entries: Mapping[str, Entry]) -> list[Batch]:
    """Return the variables that were carried over, in batches, with the cheapest first."""
    links = Links(entries)
    groups = []
    waiting = {name for name, entry in entries.items() if entry.unchecked and ":" not in name}
    for name in sorted(waiting, key=lambda name: (entries[name].seconds, name)):
        if name in waiting:
            group = links.read_with([name])
            waiting -= group
            groups.append(Batch(sorted(each for each in group if ":" not in each), links.seconds(group)))
    batches: list[Batch] = []
    for batch in sorted(groups, key=lambda batch: batch.seconds):
        if batches and batches[-1].seconds + batch.seconds <= _BATCH_S:
            batches[-1].names.extend(batch.names)
            batches[-1] = Batch(batches[-1].names, batches[-1].seconds + batch.seconds)
        else:
            batches.append(batch)
    return batches

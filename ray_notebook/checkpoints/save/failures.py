"""The entry of a variable that could not be saved. A failed save never replaces a good value."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ray_notebook.checkpoints.serializers import refusals
from ray_notebook.checkpoints.storage.chunks import on_disk
from ray_notebook.checkpoints.storage.manifest import Checkpoint, Entry, older_key


@dataclass(frozen=True)
class SaveFailure:
    """Why a variable could not be saved."""

    reason: str
    passing: bool = False  # The cause lies in the circumstances, such as a full disk, and not in the value.
    retry: bool = False  # Another save may succeed at once.
    quiet: bool = False  # Nobody will miss the value.
    seconds: float = 0.0  # What another try is taken to cost, if that is more than was measured.


HUNG = SaveFailure("saving it hung", passing=True)


def failed_entries(
    name: str, value: object, failure: SaveFailure, base: Checkpoint | None, files: Collection[str]
) -> dict[str, Entry]:
    """Return the entry for `name`, and the older entries that it needs.

    The last good copy in `base` stays, unless the user has replaced it with another type of thing that can never be
    saved, or its `files` are gone. What that copy shares with other variables stays too, under keys of its own.
    """
    hung = id(value) if failure is HUNG else 0
    old = base.entries.get(name) if base else None
    if base and old and not old.reason and not failure.quiet:
        needed = base.with_needs([name])
        intact = all(chunk in files for key in needed for chunk in on_disk(base.entries[key].chunks()))
        if intact and (failure.passing or old.type == refusals.type_name(value)):
            entries = {
                key if key == name else older_key(base.number, key): replace(
                    base.entries[key],
                    needs=[older_key(base.number, other) for other in base.entries[key].needs],
                    parts_of=[],
                )
                for key in needed
            }
            entries[name] = replace(entries[name], failure=failure.reason, retry=failure.retry, hung=hung)
            return entries
    return {name: Entry("", failure.reason, quiet=failure.quiet, retry=failure.retry, hung=hung)}


def share_again(entries: dict[str, Entry], fallen_back: Collection[str], base: Checkpoint) -> None:
    """Let variables that fell back on their copies in `base` together share what they shared there.

    Otherwise an optimizer would come back with parameters of its own, beside those of its model.
    """
    own_keys = {older_key(base.number, name): name for name in fallen_back}
    for key, entry in base.entries.items() if own_keys else ():
        now = key if key in fallen_back else older_key(base.number, key)
        if now in entries and (now != key or key in fallen_back):
            needs = [own_keys.get(other, other) for other in entries[now].needs]
            entries[now] = replace(entries[now], needs=needs, parts_of=[n for n in entry.parts_of if n in fallen_back])

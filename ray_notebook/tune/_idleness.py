"""This module works out why trial slots are empty, for the `underused` finding."""

import math
from dataclasses import dataclass

_AVERAGING_S = 8


@dataclass(frozen=True)
class SlotCounts:
    """The numbers of slots and trials at one step of Tune's loop, and the limits on them."""

    slots: int
    running: int
    pending: int
    changing_actors: int
    """Pending trials that wait only for an actor to start or stop."""
    more: bool
    """Whether the search has further trials to give."""
    limit: int | None = None
    refused_at: int | None = None
    warm: bool = True
    """Whether a trial has ended. Until then, no setting could have avoided the wait for actors."""
    max_pending: int | None = None
    """How many pending trials the searcher is asked for. Further empty slots wait for whatever those wait for."""


def causes(now: SlotCounts) -> dict[str, int]:
    """Return how many slots are empty for each cause. Slots for which there are no more trials are not counted."""
    empty = max(0, now.slots - now.running)
    if not now.more:
        empty = min(empty, now.pending)
    found = {}
    if now.limit is not None:
        found["limit"] = min(empty, max(0, now.slots - now.limit))
    if now.more and now.refused_at is not None and (now.limit is None or now.refused_at < now.limit):
        found["searcher"] = min(empty - found.get("limit", 0), max(0, now.slots - now.refused_at))
    empty -= sum(found.values())
    held_back = max(0, empty - now.pending) if now.max_pending and now.pending >= now.max_pending else 0
    starting = min(empty, now.changing_actors + held_back) if now.changing_actors else 0
    found["start"] = starting if now.warm else 0
    found["others"] = min(empty, now.pending + held_back) - starting
    found["suggest"] = max(0, empty - now.pending - held_back)
    return {cause: count for cause, count in found.items() if count}


class Idleness:
    """A moving average, over the last seconds, of the empty slots for each cause."""

    def __init__(self) -> None:
        self._means: dict[str, float] = {}
        self._last: tuple[float, dict[str, int]] | None = None

    def see(self, counts: SlotCounts, at: float) -> None:
        """Add the counts that were taken at the monotonic time `at`."""
        if self._last:
            then, before = self._last
            weight = 1 - math.exp((then - at) / _AVERAGING_S)
            for cause in self._means.keys() | before.keys():
                self._means[cause] = self._means.get(cause, 0) * (1 - weight) + before.get(cause, 0) * weight
        self._last = (at, causes(counts))

    def means(self) -> dict[str, float]:
        """Return the mean of empty slots for each cause. The two limits are exact, so they are not averaged."""
        now = self._last[1] if self._last else {}
        means = {**self._means, "limit": now.get("limit", 0), "searcher": now.get("searcher", 0)}
        return {cause: round(mean, 2) for cause, mean in means.items() if mean >= 0.01}

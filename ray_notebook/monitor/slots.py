"""Counts how many trials a cluster can run at once, which are its slots. None of this is public."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ray_notebook.host.json_data import JsonData
from ray_notebook.monitor.observation import Amounts

_EPSILON = 5e-5
_MAX_SLOTS = 100_000


@dataclass(frozen=True)
class Pace(JsonData):
    """The measurements that an experiment posts so that the `underused` finding can explain its empty slots."""

    idle: dict[str, float] = field(default_factory=dict)
    """Slots that have lately stood empty, by cause: `limit`, `searcher`, `suggest`, `start` or `others`."""
    more: bool = False
    """Whether there are trials yet to start."""
    limit: int | None = None
    limiter: str | None = None
    """What the user wrote to set `limit`."""
    batches: bool = False
    """The limiter lets a whole batch end before the next begins."""
    searcher: str | None = None
    ax: bool = False
    refused_at: int | None = None
    suggest_s: float = 0.0
    reuse: bool = False
    bundles: tuple[Amounts, ...] = ()
    strategy: str = "PACK"


def count_slots(bundles: Sequence[Amounts], strategy: str, nodes: Sequence[Amounts]) -> int:
    """Return how many trials of these bundles fit on the nodes. Several bundles are placed greedily."""
    if strategy == "STRICT_PACK" or len(bundles) == 1:
        names = {name for bundle in bundles for name in bundle}
        whole = {name: sum(bundle.get(name, 0) for bundle in bundles) for name in names}
        return sum(_capacity(whole, node) for node in nodes)
    rooms, count = [dict(node) for node in nodes], 0
    ordered = sorted(bundles, key=lambda bundle: (-bundle.get("GPU", 0), -bundle.get("CPU", 0)))
    while count * len(bundles) * len(rooms) < _MAX_SLOTS:
        free = list(rooms)
        for bundle in ordered:
            fitting = [room for room in free if _capacity(bundle, room)]
            if not fitting:
                return count
            # Leave the GPUs' nodes to the bundles that need them.
            room = max(fitting, key=lambda room: ("GPU" in bundle or "GPU" not in room, _capacity(bundle, room)))
            for name, amount in bundle.items():
                room[name] -= _taken(name, amount)
            if strategy == "STRICT_SPREAD":
                free = [other for other in free if other is not room]
        count += 1
    return count


def _capacity(bundle: Amounts, room: Amounts) -> int:
    fits = (int((room.get(name, 0) + _EPSILON) / _taken(name, amount)) for name, amount in bundle.items() if amount)
    return min(fits, default=_MAX_SLOTS)


def _taken(name: str, amount: float) -> float:
    """Return how much a request really uses up. A share of a GPU never spans two, so 0.6 takes a whole one."""
    return 1 / math.floor(1 / amount + _EPSILON) if name == "GPU" and 0 < amount < 1 else amount

"""Decides when a cluster that a batch run (papermill, nbconvert) started may stop."""

import time
from collections.abc import Callable
from typing import Any

from ray_notebook.host.processes import ProcessId
from ray_notebook.host.same_release import RELEASE

_UNUSED_FOR_S = 2
_ATTACH_WITHIN_S = 120


class BatchStop:
    """Knows whether a batch run has asked for the cluster to stop once unused, and whether a new user is on its way.

    A process that starts pings the supervisor with its identity, and attaches only after it has imported Ray.
    """

    def __init__(self) -> None:
        self.ops: dict[str, Callable[..., dict[str, Any]]] = {"ping": self._ping, "stop_when_unused": self._ask}
        self._is_wanted = False
        self._pinged_at: dict[ProcessId, float] = {}

    def is_due(self, unused_s: float) -> bool:
        """Return whether the cluster should stop, provided that Ray has no driver and no live actor."""
        for process, at in list(self._pinged_at.items()):
            if time.monotonic() - at > _ATTACH_WITHIN_S or not process.alive():
                del self._pinged_at[process]
        return self._is_wanted and unused_s > _UNUSED_FOR_S and not self._pinged_at

    def _ask(self) -> dict[str, Any]:
        self._is_wanted = True
        return {}

    def _ping(self, process: dict[str, Any] | None = None) -> dict[str, Any]:
        if process is not None:
            self._pinged_at[ProcessId.from_dict(process)] = time.monotonic()
        return {"release": RELEASE}

"""This module compares the resources that trials ask for with those that the cluster has now."""

import math
import time
from typing import Any

import ray

from ray_notebook.errors import RayNotebookError
from ray_notebook.host.limits import read_limits
from ray_notebook.monitor import words
from ray_notebook.monitor.observation import Amounts
from ray_notebook.monitor.slots import count_slots

_FRESH_S = 2


class ClusterCapacity:
    """A cache of the live nodes' resources, which counts how many trials fit on them."""

    def __init__(self) -> None:
        self._nodes: list[Amounts] = []
        self._read_at = float("-inf")
        self._slots: dict[Any, int | None] = {}
        self._own_cores = read_limits().cpus
        self.cores = 1
        """The cluster's real cores: those of this machine, whatever its nodes declare, and the CPUs of the others."""

    def slots(self, request: Any) -> int | None:
        """Return how many such trials fit at once, or None if they take no CPU or GPU and so work elsewhere."""
        if time.monotonic() - self._read_at > _FRESH_S:
            self._read()
        if request not in self._slots:
            computes = {"CPU", "GPU"} & request.required_resources.keys()
            self._slots[request] = count_slots(request.bundles, request.strategy, self._nodes) if computes else None
        return self._slots[request]

    def check_pinned_nodes(self, request: Any) -> None:
        """Raise if the trials ask for a `node:IP` resource that no live node has, as they would wait for ever."""
        if not self._missing(request):
            return
        self._read()
        if missing := self._missing(request):
            live = sorted(
                {name for node in self._nodes for name in node if name.startswith("node:") and "__" not in name}
            )
            raise RayNotebookError(
                f"Each trial asks for {missing[0]}, and no live node has that address, so none would ever start. "
                f"The cluster has {words.listing(live)}. Drop the pin, or work it out anew on each run with "
                'f"node:{ray.util.get_node_ip_address()}", and call fit again. Nothing is lost.'
            )

    def _missing(self, request: Any) -> list[str]:
        pins = (name for name in request.required_resources if name.startswith("node:"))
        return [pin for pin in pins if not any(pin in node for node in self._nodes)]

    def _read(self) -> None:
        live, here = [node for node in ray.nodes() if node["Alive"]], ray.util.get_node_ip_address()
        elsewhere = sum(max(node["Resources"].get("CPU", 0), 1) for node in live if node["NodeManagerAddress"] != here)
        self.cores = math.ceil(self._own_cores + elsewhere)
        nodes = [node["Resources"] for node in live]
        if nodes != self._nodes:
            self._nodes, self._slots = nodes, {}
        self._read_at = time.monotonic()

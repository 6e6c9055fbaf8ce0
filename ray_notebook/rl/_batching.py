"""This module chooses which of the waiting clients to answer next."""

import time
from collections.abc import Collection

from ray_notebook.rl._server import Peer, PortServer

_WAIT_S = 0.05
# A forward pass costs as much as dozens of steps do, so it pays to let a batch fill.
_MIN_LINGER_S, _MAX_LINGER_S = 0.004, 0.1
_MIN_LINGER_IN_A_SHIFT_S = 0.016
_LINGER_SHARE = 0.25
_FULL_BATCH = 128
_PIECE_STEPS = 32
_MIN_ACTIVE = 64
# Waiting for the active clients, in shares of the learner's time: at the start of a sample, and earned by its steps.
_FIRST_WAIT_SHARE, _EARNED_WAIT_SHARE = 0.25, 2.0
_MAX_TOTAL_WAIT_S = 2.0


class Batcher:
    """A chooser of the clients for each forward pass, which prefers those that have waited longest.

    A thousand clients would give a sample of 4,000 steps four each. Such short pieces teach little, and the learner
    pads each by a step. So only a *shift* of active clients is answered. Each of their steps earns some time to
    wait for the next. Slow clients soon use that up, and then all are answered for the rest of the sample.
    """

    def __init__(self, server: PortServer) -> None:
        self._server = server
        self._active: dict[Peer, None] = {}
        self._max_active = 0
        self._wait_left_s = self._earned_per_step_s = 0.0

    def begin(self, steps: int, learning_s: float) -> None:
        """Choose new active clients for a sample of `steps`. The learner took `learning_s` over the previous sample."""
        self._active, self._max_active = {}, max(steps // _PIECE_STEPS, _MIN_ACTIVE)
        self._wait_left_s = min(_FIRST_WAIT_SHARE * learning_s, _MAX_TOTAL_WAIT_S)
        self._earned_per_step_s = min(_EARNED_WAIT_SHARE * learning_s, _MAX_TOTAL_WAIT_S) / max(steps, 1)

    def forget(self, peer: Peer) -> None:
        """Remove a client that has disconnected from the active ones."""
        self._active.pop(peer, None)

    def next_batch(self, most: int, only: Collection[Peer] | None = None) -> list[Peer]:
        """Return up to `most` clients that wait for an action, after a short wait for more. `only` limits which."""
        server, ready = self._server, self._ready(only)
        if len(ready) < min(most, _FULL_BATCH) or time.monotonic() - server.polled_at > _WAIT_S:
            server.poll(0)
            ready = self._ready(only)
        began = time.monotonic()
        if not ready:
            server.poll(_WAIT_S)
            ready = self._ready(only)
        playing = len(only or (self._active if self._wait_left_s > 0 else server.clients))
        enough = min(playing / 2, most, _FULL_BATCH)
        if 0 < len(ready) < enough:
            # Wait for a fraction of the time that the quickest of these clients took over its own step.
            step_s = time.monotonic() - max(peer.silent_since for peer in ready)
            least_s = _MIN_LINGER_IN_A_SHIFT_S if not only and playing < len(server.clients) else _MIN_LINGER_S
            linger_s = min(max(_LINGER_SHARE * step_s, least_s), _MAX_LINGER_S)
            for _ in range(4):
                time.sleep(linger_s / 4)
                server.poll(0)
                ready = self._ready(only)
                if not 0 < len(ready) < enough:
                    break
        self._wait_left_s -= time.monotonic() - began
        if self._wait_left_s > 0:
            self._wait_left_s += self._earned_per_step_s * min(len(ready), most)
        return ready[:most]

    def _ready(self, only: Collection[Peer] | None) -> list[Peer]:
        inbox, active = self._server.inbox, self._active
        if only is not None:
            return [peer for peer in only if peer in inbox]
        if self._wait_left_s <= 0:
            return list(inbox)
        for peer in inbox:
            if len(active) >= self._max_active:
                break
            active[peer] = None
        return [peer for peer in active if peer in inbox]

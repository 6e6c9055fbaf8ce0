"""Which clients are answered for one sample, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from ray_notebook.rl import _batching
from ray_notebook.rl._server import Peer


class Port:
    """A thousand clients that each take `step_s` to answer. It stands for the server and for the `time` module."""

    def __init__(self, step_s):
        self.step_s, self.now, self.polled_at = step_s, 0.0, 0.0
        self.clients = [Peer(SimpleNamespace()) for _ in range(1000)]
        self.inbox, self.stepping = {}, []
        for peer in self.clients:
            peer.silent_since, self.inbox[peer] = -step_s, {}

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def poll(self, wait_s):
        if self.stepping:
            self.sleep(min(wait_s, max(0, self.stepping[0].silent_since + self.step_s - self.now)))
        while self.stepping and self.stepping[0].silent_since + self.step_s <= self.now + 1e-9:
            self.inbox[self.stepping.pop(0)] = {}
        self.polled_at = self.now

    def sample(self, batcher, steps, learning_s):
        """Return the clients that played."""
        self.sleep(learning_s)
        batcher.begin(steps, learning_s)
        played = []
        while len(played) < steps:
            for peer in batcher.next_batch(steps - len(played)):
                del self.inbox[peer]
                peer.silent_since = self.now
                self.stepping.append(peer)
                played.append(peer)
        return set(played)


def port_and_batcher(monkeypatch, step_s):
    port = Port(step_s)
    monkeypatch.setattr(_batching, "time", port)
    return port, _batching.Batcher(port)


@pytest.mark.parametrize("step_s", [0.001, 0.05])
def test_quick_clients_play_long_pieces_in_shifts_and_each_gets_its_turn(monkeypatch, step_s):
    port, batcher = port_and_batcher(monkeypatch, step_s)
    shifts = [port.sample(batcher, 4000, learning_s=1) for _ in range(8)]
    assert [len(shift) for shift in shifts] == [125] * 8
    assert set().union(*shifts) == set(port.clients)


def test_slow_clients_all_play_after_a_short_wait(monkeypatch):
    port, batcher = port_and_batcher(monkeypatch, step_s=1)
    assert port.sample(batcher, 4000, learning_s=1) == set(port.clients)
    assert port.now < 1 + 3.5  # Each has a step ready and needs a second for each of three more.

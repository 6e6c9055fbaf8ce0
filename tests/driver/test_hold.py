"""A driver gives its raylet's socket to each new supervisor."""

import os
import socket
from types import SimpleNamespace

from ray_notebook.cluster import kept_work
from ray_notebook.driver import hold
from ray_notebook.host.processes import ProcessId


def test_a_supervisor_that_did_not_listen_yet_is_offered_the_socket_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The path of a socket must be short.
    monkeypatch.setattr(hold, "_offered", None)
    monkeypatch.setattr(hold, "_holder", None)
    monkeypatch.setattr(hold, "raylet_socket", lambda: os.open(os.devnull, os.O_RDONLY))
    record = SimpleNamespace(supervisor=ProcessId.current(), external=False, in_temp=str)
    driver = kept_work.Driver("01000000", "notebook", "name", run="run")
    with socket.socket(socket.AF_UNIX) as left_by_the_last:
        left_by_the_last.bind(kept_work.HOLD_SOCKET)
        hold.offer(record, driver)
    assert not hold.is_held()
    monkeypatch.setattr(kept_work, "hand_over", lambda *_: True)
    hold.offer(record, driver)
    assert hold.is_held()

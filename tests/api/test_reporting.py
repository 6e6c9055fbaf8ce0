"""The progress line of a command that only waits."""

import threading

import pytest

from ray_notebook.api import reporting
from support.waiting import wait_for


def test_a_long_wait_has_a_line_that_goes_even_after_an_interrupt(capsys, monkeypatch):
    monkeypatch.setattr(reporting, "_QUIET_WAIT_S", 0.01)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    with pytest.raises(KeyboardInterrupt), reporting.Reporter().waiting("Stopping"):
        wait_for(lambda: "\rStopping (" in capsys.readouterr().out)
        raise KeyboardInterrupt
    assert capsys.readouterr().out.endswith(" \r")
    assert "ray-notebook-progress" not in [thread.name for thread in threading.enumerate()]


def test_a_short_wait_prints_nothing(capsys, monkeypatch):
    monkeypatch.setattr(reporting, "_QUIET_WAIT_S", 3600)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    with reporting.Reporter().waiting("Stopping"):
        pass
    assert capsys.readouterr().out == ""

"""What a restart asks of a supervisor, which a stand-in plays here."""

from dataclasses import replace

import pytest

from ray_notebook.api import lifecycle
from ray_notebook.api.reporting import Reporter
from ray_notebook.cluster import control, launch, records
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.rpc import Unanswered
from ray_notebook.host.same_release import RELEASE


class RestartAsked(Exception):
    """The stand-in raises this with the parameters of a request to restart."""


def restart(monkeypatch, *, force, answers_snapshot=True, release=RELEASE):
    record = replace(records.for_name("default"), state="running")
    record.save()

    def call(record, op, timeout_s=5, **params):
        if op == "restart":
            raise RestartAsked(params)
        if op == "snapshot" and not answers_snapshot:
            raise Unanswered("timed out")
        replies = {"ping": {"release": release}, "users": {"users": ["other.ipynb"]}}
        return {**replies, "snapshot": record.bare_snapshot().to_dict()}[op]

    monkeypatch.setattr(control, "call", call)
    lifecycle.restart_with({"name": "default"}, force, Reporter(), attach=False)


def test_a_restart_needs_force_if_the_supervisor_does_not_say_what_runs(home, monkeypatch):
    with pytest.raises(RayNotebookError, match=r"other\.ipynb, and did not say.*--force"):
        restart(monkeypatch, force=False, answers_snapshot=False)
    with pytest.raises(RestartAsked):
        restart(monkeypatch, force=True, answers_snapshot=False)


def test_an_idle_notebook_does_not_prevent_a_restart(home, monkeypatch):
    with pytest.raises(RestartAsked):
        restart(monkeypatch, force=False)


@pytest.mark.parametrize(("release", "replaced"), [(RELEASE, False), (None, True)])
def test_a_restart_replaces_only_a_supervisor_of_another_release(home, monkeypatch, release, replaced):
    started = []
    monkeypatch.setattr(launch, "ensure_supervisor", lambda record, *rest: (started.append(record) or record, False))
    with pytest.raises(RestartAsked):
        restart(monkeypatch, force=True, release=release)
    assert bool(started) == replaced

"""A worker on another node gets the folder that its task was submitted in, or does not start."""

import tempfile
from pathlib import Path

import pytest

from ray_notebook.batch.node_services import ContextRelay
from ray_notebook.batch.node_setup import RELAY_SOCKET
from ray_notebook.engine.context_numbers import NUMBER_VARIABLE
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import rpc


@pytest.fixture
def folder_for(monkeypatch):
    monkeypatch.setattr("ray_notebook.engine.node.setup_script", str)
    with tempfile.TemporaryDirectory() as scratch:

        def start(ask, *, has_journal):
            ContextRelay(Path(scratch), (), ask, has_journal=has_journal)

            def folder(number):
                request = {"job_id": "01", "pid": 1, "env": {NUMBER_VARIABLE: number}}
                return rpc.request(Path(scratch, RELAY_SOCKET), "worker_context", request, 30)["cwd"]

            return folder

        yield start


def test_a_failed_request_never_gives_a_worker_another_context(folder_for):
    failures = []

    def ask(op, job_id, number=""):
        if failures:
            raise failures.pop()
        return {"cwd": f"/folder-{number}", "imports": None}

    folder = folder_for(ask, has_journal=True)
    assert folder("1") == "/folder-1"
    failures.append(rpc.Unanswered("it gave no answer"))
    assert folder("1") == "/folder-1"
    failures.append(rpc.Unanswered("it gave no answer"))
    with pytest.raises(RayNotebookError, match="did not say which folder"):
        folder("2")
    assert folder("2") == "/folder-2"


def test_the_first_releases_supervisor_is_asked_without_a_number(folder_for):
    folder = folder_for(lambda op, job_id: {"cwd": "/latest", "imports": None}, has_journal=False)
    assert folder("2") == "/latest"

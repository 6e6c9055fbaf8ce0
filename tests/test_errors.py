"""How IPython shows our errors."""

import pickle

from ray_notebook.host.rpc import Unanswered
from ray_notebook.rl.client import GatewayError


def test_only_public_names_are_shown():
    assert Unanswered("Not running.")._render_traceback_() == ["\x1b[31mRayNotebookError\x1b[0m: Not running."]
    assert Unanswered.__name__ == "RayNotebookError" and type(pickle.loads(pickle.dumps(Unanswered()))) is Unanswered
    assert GatewayError("Refused.")._render_traceback_() == ["\x1b[31mGatewayError\x1b[0m: Refused."]

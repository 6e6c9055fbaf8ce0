"""Makes a worker say, in its own output, which Tune trial it is running. `engine/tune/trial_output.py` reads that.

Ray's log monitor removes a `:task_name:` line and attaches the name to the lines that follow, whoever wrote them.
So the mark is exact for a reused actor, covers subprocesses, and never shows in a notebook.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
import logging
import os
import re
import socket
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ray_notebook.host.after_import import after_import
from ray_notebook.host.patches import Patches

_log = logging.getLogger(__name__)

_MODULE = "ray.tune.trainable.function_trainable"


def install() -> None:
    """Patch Tune's trainables when this worker imports them. Until then, this costs nothing."""
    after_import(Patches(), _MODULE, _patch_or_explain)


def _patch_or_explain(module: ModuleType) -> None:
    try:
        _patch(module.Trainable, module.FunctionTrainable)
    except AttributeError as error:
        print(f"ray-notebook: this Tune lacks {error.name}, so trials' logs are not kept.", file=sys.stderr)


def _patch(trainable: Any, function_trainable: Any) -> None:
    started = renewed = False

    def on_new_trial(self: Any) -> None:
        nonlocal started
        # On reuse, the last trial's function has yet to unwind.
        if not (started and isinstance(self, function_trainable)):
            started = _mark(self, announce=True) or started

    def on_first_call(self: Any) -> None:
        # Ray names the actor again after its constructor, which clears the mark.
        nonlocal renewed
        renewed = renewed or _mark(self, announce=False)

    _follow(trainable, "_open_logfiles", on_new_trial)
    _follow(trainable, "get_auto_filled_metrics", on_first_call)
    _follow(function_trainable, "reset_config", lambda self: _mark(self, announce=True))


def _follow(owner: Any, name: str, then: Callable[[Any], object]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        try:
            then(self)
        except Exception as error:  # A trial must not fail because of its log.
            _log.debug("Suppressed while marking a trial's output: %s", type(error).__name__)
        return result

    setattr(owner, name, followed)


def _mark(trainable: Any, announce: bool) -> bool:
    """Write the trial's mark to both streams. Return False if this is no trial, such as an algorithm inside one."""
    if not trainable._trial_info or not trainable._storage:
        return False
    trial, experiment = str(trainable.trial_id), str(trainable._storage.experiment_dir_name)
    digest = hashlib.sha256(experiment.encode(errors="backslashreplace")).hexdigest()[:8]
    mark = f"trial {re.sub(r'[^A-Za-z0-9_-]', '_', trial)[:64]}@{digest}"
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
    for descriptor in (1, 2):
        os.write(descriptor, f":task_name:{mark}\n".encode())
    if announce:
        about = {"format": 1, "trial": trial, "experiment": experiment, "host": socket.gethostname()}
        about["folder"] = str(trainable._storage.trial_fs_path)
        # No driver has this job id, so only the head process listens.
        batch = {"job": "ray-notebook", "task_name": mark, "actor_name": None, "lines": [json.dumps(about)]}
        worker = sys.modules["ray._private.worker"].global_worker
        worker.gcs_client.publish_logs({**batch, "ip": worker.node_ip_address, "pid": os.getpid(), "is_err": False})
    return True

"""What the oracle calls in the kernel that saves. It does so in silent requests, which are not cells."""

import json

from ray_notebook.api import session
from ray_notebook.checkpoints import checkpointer
from ray_notebook.checkpoints.save import background, plan


def _autosave():
    return session.of_this_process().autosave


def scale_down(small_s):
    """Make values that take longer than this to read count as large, so that a few short lists are carried over."""
    plan.SMALL_VALUES_S = plan._BATCH_S = small_s


def read_in_background(on):
    """Let the background reading go at full speed, and begin as soon as a cell ends. Or stop it."""
    background.SHARE_OF_A_CORE, checkpointer._IDLE_AFTER_S = (100, 0) if on else (1e-6, 0.2)
    _autosave()._open.checkpointer._wake.set()


def flush():
    """Wait for the saves that have begun, and return the folder of the run as JSON."""
    _autosave()._open.checkpointer.flush()
    return json.dumps(str(_autosave().run.folder))


def save_everything():
    """Force a full save."""
    _autosave().require_saving().save()


def restore_report():
    """Return, as JSON, the names that the report of the restore gave for each reason."""
    report = _autosave()._open._undoable_restore
    return json.dumps(
        {
            "lost": [variable.name for variable in report.lost],
            "caveat": [variable.name for variable in report.restored if variable.caveat],
            "read_earlier": list(report.read_earlier),
            "later_cells": len(report.later_cells),
        }
    )

"""Words the hints for a cell that waits on work which cannot start, and for a wait that was interrupted."""

import threading
import traceback
from collections import Counter

from ray_notebook.api import tasks
from ray_notebook.host.frames import frames_of, is_inside
from ray_notebook.host.text import printable
from ray_notebook.host.units import plural
from ray_notebook.ipython import cell_stack
from ray_notebook.monitor import words
from ray_notebook.monitor.findings import BLOCKING
from ray_notebook.monitor.snapshot import Snapshot

# Long enough to be sure that the cell waits, and is not just passing through Ray.
_LOOKS_IN_A_ROW = 2
_LOOKS_BEFORE_GUESSING = 10
# No task runs while a worker starts, or while the cell only asks Ray a question.
_LOOKS_BEFORE_BLAMING_OLD_WORK = 5
# Ray's record of tasks is about a second behind.
_LOOKS_BEFORE_SEARCHING = 3

_left_tasks: set[str] = set()
"""The ids of the tasks that were unfinished when a wait for Ray was last interrupted, or last raised."""


class BlockedCell:
    """Watches whether one cell is waiting for Ray. It must be created on the cell's thread."""

    def __init__(self) -> None:
        self._thread_id = threading.get_ident()
        self._looks = 0
        self._quiet_looks = 0
        self._next_search = _LOOKS_BEFORE_SEARCHING
        self._told = False
        self._kinds_before: set[str] | None = None

    def look(self, snapshot: Snapshot, job_id: str | None) -> str | None:
        """Return a hint, at most once, if the cell waits for work that cannot start or is behind old work."""
        self._looks = self._looks + 1 if cell_stack.waits_for_ray(frames_of(self._thread_id)) else 0
        # Whose tasks are waiting is only known once they have been counted, which can take a while.
        may_guess = self._looks >= _LOOKS_BEFORE_GUESSING or len(snapshot.notebooks) + len(snapshot.jobs) == 1
        ours = (f for f in snapshot.findings if job_id in f.job_ids or (may_guess and not f.job_ids))
        if self._kinds_before is None:
            # The calls in a deadlock count as running, so running tasks are no reason to keep quiet about one.
            self._kinds_before = {finding.kind for finding in snapshot.findings} - {"deadlock"}
        # While tasks run, the cell more likely waits for them than for what an earlier cell left stuck.
        self._quiet_looks = self._quiet_looks + 1 if self._looks and not snapshot.tasks.running else 0
        kinds = BLOCKING if self._quiet_looks >= _LOOKS_BEFORE_BLAMING_OLD_WORK else BLOCKING - self._kinds_before
        finding = next((f for f in ours if f.kind in kinds), None)
        if self._told or self._looks < _LOOKS_IN_A_ROW:
            return None
        why = f"{finding.message} {finding.fix}" if finding else self._behind_left_tasks(snapshot)
        if why is None:
            return None
        self._told = True
        return printable(f"This cell is waiting for Ray. {why}")

    def _behind_left_tasks(self, snapshot: Snapshot) -> str | None:
        """Return why this cell's tasks wait, if only those that a stopped cell left behind are running."""
        if not _left_tasks or not snapshot.tasks.waiting or self._looks < self._next_search:
            return None
        self._next_search = 2 * self._looks  # Each search reads all the tasks that Ray remembers.
        left = frozenset(_left_tasks)
        names = tasks.ahead_of_newer_tasks(left)
        if names is None:
            _left_tasks.difference_update(left)
        if not names:
            return None
        who = words.listing([plural(count, f"{name} task") for name, count in Counter(names).most_common()])
        return (
            f"Its tasks wait behind {who} that an interrupted or failed cell left running. If you no longer need "
            f"{words.verb(len(names), 'it', 'them')}, interrupt this cell, run %ray_cancel, and run this cell again."
        )


def after_interrupt(error: BaseException | None) -> str | None:
    """Note the tasks that go on if `error` ended a wait for Ray. Return a hint about them if it was an interrupt."""
    if error is None or not is_inside((frame for frame, _ in traceback.walk_tb(error.__traceback__)), "ray"):
        return None
    pending = tasks.pending()
    _left_tasks.clear()
    _left_tasks.update(pending)
    if not pending or not isinstance(error, KeyboardInterrupt):
        return None
    count = len(pending)
    if any(pending.values()):
        how = "%ray_cancel ends all but the calls that actors are in, and %ray_cancel --actors ends the actors too."
    else:
        how = f"%ray_cancel ends {words.verb(count, 'it', 'them')}."
    return (
        f"The interrupt stopped only the wait. {plural(count, 'task')} of this notebook "
        f"{words.verb(count, 'is', 'are')} still running or waiting, and running tasks keep their CPUs. {how}"
    )

"""Decides what a new kernel restores and what it only offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ray_notebook.recovery import crash_hint
from ray_notebook.recovery.exit_cause import KernelExit
from ray_notebook.recovery.notebook import Notebook
from ray_notebook.recovery.notebook_file import is_same_notebook, is_untitled
from ray_notebook.recovery.runs import Run, restored_mark

AUTOMATIC_WITHIN_S = crash_hint.AUTOMATIC_WITHIN_S
_MAX_DEATHS_IN_RESTORE = 2

Relation = Literal["kernel", "notebook"]


@dataclass(frozen=True)
class EndedRun:
    """A run that is over, with how it ended."""

    run: Run
    ending: KernelExit
    variables: int | None
    """How many its last checkpoint holds. None if it has no checkpoint."""
    is_orphan: bool = False
    """Whether nothing is left that would restart its kernel under the same id, so that a new kernel takes its place."""
    last_cell_at: float = 0.0
    restored_marks: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Decision:
    """Which run a new kernel reports on, which run has variables for it, and whether they are restored unasked."""

    last: EndedRun | None = None
    """The run whose end the user is told about."""
    source: EndedRun | None = None
    """The run that has variables to give."""
    held_back: str | None = None
    """Why they are only offered, completing "Not restored, because ..."."""
    since: tuple[EndedRun, ...] = ()
    """This kernel's runs after the source, oldest first."""
    last_is_own: bool = False
    """Whether `last` is a run of this kernel, or of one whose place this kernel takes."""

    @property
    def automatic(self) -> bool:
        """Whether the source's variables are restored without asking."""
        return self.source is not None and self.held_back is None


def relation(me: Notebook, host: str, run: Run) -> Relation | None:
    """Return whether `run` was this same kernel, another kernel of this notebook, or neither."""
    other = run.notebook
    if me.connection_file and me.connection_file == other.connection_file:
        return "kernel"
    if me.machines_notebook and other.machines_notebook and me.service == other.service:
        # These hosts may give each kernel of the notebook a new connection file. On another machine, the run can
        # only have been found in a folder that the user has chosen, so it counts unless it has another name.
        if me.machines_notebook != other.machines_notebook and (host == run.host or (me.path and other.path)):
            return None
        return "kernel" if host == run.host and _launched_after(me, run.last_cell_at()) else "notebook"
    if is_same_notebook(me.path, me.file, other.path, other.file):
        is_new_untitled = me.file and not other.file and is_untitled(me.label) and me.file.born_after(run.started_at)
        return None if is_new_untitled else "notebook"
    both_terminals = not me.connection_file and not other.connection_file
    return "notebook" if both_terminals and me.directory == other.directory else None


def decide(me: Notebook, host: str, earlier: Sequence[EndedRun], now: float, *, restore: bool = True) -> Decision:
    """Return what to restore or offer, given the runs that have ended, newest first."""
    own = _own_runs(me, host, earlier)
    others = [ended for ended in earlier if ended not in own and relation(me, host, ended.run) == "notebook"]
    source = next((ended for ended in own if ended.variables), None)
    if source is not None:
        since = tuple(reversed(own[: own.index(source)]))
        held_back = _held_back(source, since, now, restore)
        if held_back is None and relation(me, host, source.run) != "kernel":
            held_back = _other_claim(source, own, others)
        return Decision(own[0], source, held_back, since, last_is_own=True)
    source = next((ended for ended in others if ended.variables), None)
    held_back = "they belong to another kernel" if source else None
    return Decision(own[0] if own else source, source, held_back, last_is_own=bool(own))


def _own_runs(me: Notebook, host: str, earlier: Sequence[EndedRun]) -> list[EndedRun]:
    """Return the runs of this kernel, and of the unbroken line of kernels whose place it takes, newest first.

    A batch run takes no kernel's place, and does not break the line.
    """
    own: list[EndedRun] = []
    oldest, is_unbroken = me, me.connection_file is not None and me.front_end != "batch"
    for ended in earlier:
        relations = {relation(notebook, host, ended.run) for notebook in (me, oldest)}
        if "kernel" not in relations:
            if "notebook" not in relations or ended.run.notebook.front_end == "batch":
                continue
            is_unbroken = is_unbroken and ended.is_orphan and _launched_after(oldest, ended.last_cell_at)
            if not is_unbroken:
                continue
        own.append(ended)
        oldest = ended.run.notebook
    return own


def _other_claim(source: EndedRun, own: Sequence[EndedRun], others: Sequence[EndedRun]) -> str | None:
    """Return why this kernel may not be the one that takes the place of `source`, or None if it is."""
    if not source.restored_marks.issubset(restored_mark(ended.run.process) for ended in own):
        return "another kernel has restored them"
    crashed = (ended for ended in others if ended.variables and ended.ending.is_crash)
    for ended in crashed:
        if ended.run.notebook.front_end != "batch" and not _launched_after(source.run.notebook, ended.last_cell_at):
            return "they belong to another kernel, and this notebook had two at once"
    return None


def _launched_after(kernel: Notebook, moment: float) -> bool:
    """Return whether a kernel was launched after another's last cell. Two that ran side by side are not one."""
    return kernel.launched_at is None or kernel.launched_at >= moment


def _held_back(source: EndedRun, since: Sequence[EndedRun], now: float, restore: bool) -> str | None:
    for ended in reversed((source, *since)):
        # After a GPU's error, the user was told to restart the kernel, and that this would bring the variables back.
        if not (ended.ending.is_crash or ended.ending.after_gpu_error):
            return (
                "it is not clear that this was a crash" if ended.ending.cause == "unclear" else "that was not a crash"
            )
        if ended is not source and not _left_the_restore_undone(ended):
            return "they are from before the last kernel, which had none to save"
    if not restore:
        return "of --no-restore"
    if now - source.ending.at >= AUTOMATIC_WITHIN_S:
        return "the crash was more than 24 hours ago"
    if sum(ended.ending.during_restore for ended in since) >= _MAX_DEATHS_IN_RESTORE:
        return "restoring them has killed the kernel more than once"
    return None


def _left_the_restore_undone(ended: EndedRun) -> bool:
    """Return whether the kernel died before it had restored, or before it had saved what it restored."""
    if ended.run.phase in ("starting", "restoring"):
        return True
    return ended.run.restored_from is not None and ended.variables is None

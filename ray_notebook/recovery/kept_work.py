"""The kernel's service that has its running work kept through a crash, and reports what was kept of the last one's."""

import time
from collections.abc import Iterable
from pathlib import Path

from ray_notebook.checkpoints.storage import manifest
from ray_notebook.cluster import kept_work
from ray_notebook.cluster.options import StartOptions
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.driver import hold
from ray_notebook.host.patches import Patches
from ray_notebook.host.units import format_duration
from ray_notebook.monitor.kept_work import KeptWork
from ray_notebook.recovery.cell_events import RunningCell
from ray_notebook.recovery.faults import tell
from ray_notebook.recovery.last_cell import excerpt
from ray_notebook.recovery.policy import Decision
from ray_notebook.recovery.report import ReportSection
from ray_notebook.recovery.services import KernelParts, KernelService

_EXTERNAL = "the cluster was attached with --address. Work in a %%ray_job cell is not affected."


class KeptWorkClient(KernelService):
    """Keeps the supervisor supplied with this kernel's socket to the raylet, and with the folder of its run."""

    def __init__(self, kernel: KernelParts) -> None:
        super().__init__(kernel)
        self._keep_actors = True
        self._connected = False
        self._gap_told: str | None = None
        self._crashed: tuple[Path, str] | None = None
        """The last kernel's run, and the text of the cell in which it crashed, until that cell is run again."""
        self._patches = Patches()

    @property
    def owner(self) -> str:
        """The name under which the supervisor keeps the work of this notebook's kernels."""
        return self.kernel.autosave.notebook.key

    def configure(self, options: StartOptions) -> None:
        """Note whether actors are to be kept."""
        self._keep_actors = options.keep_actors is not False
        self.renew()

    def ray_connected(self, *, ray_died: bool) -> None:
        """Hand over the new connection's socket."""
        self._connected = True
        self.renew()
        self._tell_of_gap()

    def ray_disconnecting(self) -> None:
        """Note that there is no socket to hand over."""
        self._connected = False
        hold.forget()

    def cell_started(self, cell: RunningCell) -> None:
        """Hand over the socket again if the supervisor or the run is a new one, and notice the crashed cell."""
        self.renew()
        self._tell_of_gap()
        if self._crashed and self._crashed[1] == excerpt(cell.source):
            # The actors that this cell had made were kept for a resume. Now it needs their CPUs and GPUs again.
            (folder, _), self._crashed = self._crashed, None
            kept_work.give_up(self.kernel.cluster(), held_ids(stores_in(folder)) - held_ids([folder]))

    def renew(self) -> None:
        """Hand over the socket, unless the supervisor has it and nothing has changed. Any thread may call this."""
        job_id = self.kernel.job_id()
        if not self._connected or job_id is None:
            return
        record = self.kernel.cluster()
        identity = self.kernel.autosave.identity()
        details = {name: identity[name] for name in ("name", "run", "path", "kernel_id")}
        hold.offer(record, kept_work.Driver(job_id, self.owner, **details, keep_actors=self._keep_actors))

    def report(self, decision: Decision) -> list[ReportSection]:
        """Return a section on the work that goes on, and how to end it."""
        last = decision.last
        kept = kept_work.kept_for(self.kernel.cluster(), self.owner) if last else []
        if last and (kept or last.ending.is_crash) and self._connected:
            from ray_notebook.engine import actors

            actors.retry_taken_names(self._patches, self._free_name)
            self._crashed = (last.run.folder, last.ending.cell.source) if last.ending.cell else None
        return sections(kept, time.time())

    def close(self) -> None:
        """End all that is kept for this notebook."""
        self._connected = False
        self._patches.undo()
        kept_work.end(self.kernel.cluster(), owner=self.owner)

    def _free_name(self, name: str, namespace: str) -> bool:
        freed = kept_work.free_name(self.kernel.cluster(), self.owner, name, namespace)
        if freed:
            tell(f"Ended the crashed kernel's actor {name!r}, which had not been restored, to free its name.")
        return freed

    def _tell_of_gap(self) -> None:
        """Say once that a crash would end the running work, although variables are being saved."""
        gap = None
        if self._connected and not hold.is_held() and self.kernel.autosave.identity()["run"]:
            record = self.kernel.cluster()
            gap = _EXTERNAL if record.external else _why_not_held(record.refreshed())
        if gap and gap != self._gap_told:
            print(f"A crash of this kernel would end its running tasks, plain actors and Train runs, because {gap}")
        self._gap_told = gap


def stores_in(folder: Path) -> list[Path]:
    """Return the checkpoint stores of a run or job. The saves of a running cell are in stores of their own."""
    return [found.parent for depth in range(3) for found in folder.glob("*/" * depth + "checkpoints")]


def held_ids(stores: Iterable[Path]) -> set[str]:
    """Return the actors and placement groups that the newest checkpoints of these stores hold."""
    entries = [entry for newest in filter(None, map(manifest.newest, stores)) for entry in newest.entries.values()]
    return {found for entry in entries for found in (*entry.actors, *entry.placement_groups)}


def _why_not_held(record: ClusterRecord) -> str | None:
    if record.state != "running":
        return None
    if not record.is_supervised():
        return "the cluster's supervisor is gone. Run %ray_start to start a new one."
    return "the cluster's supervisor cannot keep them, as after an upgrade. Run %ray_restart once its work has ended."


def sections(kept: list[KeptWork], now: float) -> list[ReportSection]:
    """Return the crash report's section on this work, if there is any."""
    rows = tuple((work.summary(), _fate(work, now)) for work in kept)
    return [ReportSection("Still on the cluster (%ray_cancel --actors ends it)", rows=rows)] if rows else []


def _fate(work: KeptWork, now: float) -> str:
    if work.ends_at is None:
        return "the work goes on, with no time limit"
    return f"kept for {format_duration(max(work.ends_at - now, 0))} more, unless a restore takes it over"

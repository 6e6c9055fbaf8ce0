"""The kernel's service that names the detached actors which earlier kernels left, since their names are still taken."""

from ray_notebook.checkpoints.reports import RestoreReport
from ray_notebook.host.text import printable
from ray_notebook.monitor import words
from ray_notebook.recovery.kept_work import held_ids, stores_in
from ray_notebook.recovery.policy import Decision
from ray_notebook.recovery.report import ReportSection
from ray_notebook.recovery.runs import Run
from ray_notebook.recovery.services import KernelParts, KernelService

_MAX_ROWS = 10
_TITLE = (
    "Detached actors of earlier kernels are still alive, so creating one with the same name raises "
    "ActorAlreadyExistsError. Pass get_if_exists=True to use the old one, or end it"
)


class LeftOverActors(KernelService):
    """Adds a section to the report of `%ray_start` with each such actor, and the call that ends it."""

    def __init__(self, kernel: KernelParts) -> None:
        super().__init__(kernel)
        self._restored: set[str] = set()

    def after_restore(self, source: Run, report: RestoreReport) -> None:
        """Note the actors that variables hold again. Their user goes on with them, and does not create them anew."""
        self._restored |= held_ids(stores_in(source.folder))

    def report(self, decision: Decision) -> list[ReportSection]:
        """Return the section, if there are such actors."""
        if self.kernel.job_id() is None:
            return []
        from ray_notebook.engine import detached

        found = [actor for actor in detached.left_over_actors() if actor.id not in self._restored]
        if self.kernel.cluster().external:  # Other namespaces there are other people's.
            found = [actor for actor in found if actor.in_own_namespace]
        rows = [
            (
                printable(
                    actor.class_name + (f", holding {words.amounts(actor.resources)}" if actor.resources else "")
                ),
                f"ray.kill({actor.lookup})",
            )
            for actor in found[:_MAX_ROWS]
        ]
        if len(found) > _MAX_ROWS:
            rows.append((f"{len(found) - _MAX_ROWS:,} more", "ray.util.list_named_actors(all_namespaces=True)"))
        return [ReportSection(_TITLE, rows=tuple(rows))] if rows else []

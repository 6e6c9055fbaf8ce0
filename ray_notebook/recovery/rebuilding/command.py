"""Carries out one `%ray_state rebuild`: it picks what to make, refuses what would be wrong, and runs the rest."""

import pickle
import re
import time
from collections.abc import Sequence
from dataclasses import replace

from ray_notebook.checkpoints import cell_names
from ray_notebook.checkpoints.random_states import random_states, reseed
from ray_notebook.checkpoints.reports import Cell
from ray_notebook.checkpoints.save import changes
from ray_notebook.checkpoints.storage import manifest
from ray_notebook.checkpoints.storage.chunks import Chunks
from ray_notebook.checkpoints.storage.manifest import Checkpoint
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.text import printable
from ray_notebook.recovery.faults import tell
from ray_notebook.recovery.last_cell import LastCell
from ray_notebook.recovery.notebook import working_folder
from ray_notebook.recovery.progress import progress_line
from ray_notebook.recovery.rebuilding import calls, cell_text, messages, running
from ray_notebook.recovery.rebuilding.log import StatementLog
from ray_notebook.recovery.rebuilding.plan import Plan, Planner
from ray_notebook.recovery.rebuilding.record import Statement
from ray_notebook.recovery.services import KernelParts

_REBUILDS = re.compile(r"ray_state.*rebuild|\brebuild\(")


class Rebuild:
    """One rebuild in a kernel. `crashed` is the cell that the restored kernel was running, if any."""

    def __init__(self, kernel: KernelParts, statements: StatementLog, crashed: LastCell | None) -> None:
        self._kernel, self._shell, self._statements, self._crashed = kernel, kernel.shell, statements, crashed

    def run(self, names: Sequence[str], *, overwrite: bool) -> None:
        """Show and run the statements that make `names`, or all that is missing. Then raise for any that is refused."""
        __tracebackhide__ = True
        earlier = self._earlier_in_this_cell()
        saved = self._save("\n".join(part.text for part in earlier))
        planner = self._planner(saved, earlier)
        variables, packages = self._targets(names, planner, overwrite)
        refusals = []
        for wanted, name in [*((variables, name) for name in variables), *((packages, name) for name in packages)]:
            alone = ([name], []) if wanted is variables else ([], [name])
            plan = planner.plan(*alone, overwrite=overwrite)
            if plan.problems:
                forced = planner.plan(*alone, overwrite=True)
                refusals.append(messages.refusal(name, plan, with_overwrite=None if forced.problems else forced))
                wanted.remove(name)
        if variables or packages:
            plan = planner.plan(variables, packages, overwrite=overwrite)
            if plan.problems:
                raise RayNotebookError(messages.refusal(" ".join(variables + packages), plan, with_overwrite=None))
            self._run(plan, saved)
            for statement in (each for name in packages for each in planner.pending()[name] if each.unfinished):
                self._statements.mark_done(statement)  # The user has now been told that it is left out.
        elif not (refusals or names):
            print("Nothing needs to be rebuilt: no restore in this kernel has left anything missing.")
        if refusals:
            raise RayNotebookError(printable("\n\n".join(refusals), escape=True))

    def _planner(self, saved: Checkpoint | None, parts: list[cell_text.CellStatement]) -> Planner:
        """Return a planner that also knows the changes in `saved`, and the `parts` of the running cell."""
        log, cell = self._statements, self._kernel.events.running
        statements = log.observations(log.record.statements, log.record.kernel, changes.noted_in(saved))
        statements += log.so_far(cell.number if cell else None, parts)
        return Planner(replace(log.record, statements=statements), log.present())

    def _earlier_in_this_cell(self) -> list[cell_text.CellStatement]:
        cell = self._kernel.events.running
        parts = cell_text.of_cell(self._shell, cell.source, []) if cell else []
        return parts[: next((index for index, part in enumerate(parts) if _REBUILDS.search(part.text)), 0)]

    def _save(self, code: str) -> Checkpoint | None:
        """Return a checkpoint of the variables as they are now, when `code` has run since the last one."""
        checkpointer, cell = self._kernel.autosave.checkpointer, self._kernel.events.running
        if checkpointer is None:
            return None
        so_far = Cell(cell.number if cell else None, "%ray_state rebuild", time.time(), finished=False)
        with progress_line() as progress:
            checkpointer.catch_up(so_far, code, may_have_changed=bool(code), progress=progress)
        return manifest.newest(checkpointer.folder)

    def _targets(self, names: Sequence[str], planner: Planner, overwrite: bool) -> tuple[list[str], list[str]]:
        """Return the variables and the packages that are to be rebuilt."""
        pending, namespace = planner.pending(), self._shell.user_ns
        if not names:
            return self._statements.missing(), list(pending)
        variables, packages = [], []
        for name in dict.fromkeys(names):
            package = calls.package_of(namespace.get(name)) or name
            if package in pending and (name in namespace or not planner.history(name)):
                packages.append(package)
            elif name not in namespace and not planner.history(name) and name not in self._statements.record.lost:
                raise RayNotebookError(
                    f"No statement is known to have made `{name}`. Without names, %ray_state rebuild makes all that "
                    "is missing. If the last kernel's variables are not back yet, run %ray_state restore first."
                )
            elif name not in self._statements.present() or overwrite:
                variables.append(name)
            else:
                print(f"This kernel has `{name}`. To replace it, run %ray_state rebuild {name} --overwrite")
        return variables, list(dict.fromkeys(packages))

    def _run(self, plan: Plan, saved: Checkpoint | None) -> None:
        __tracebackhide__ = True
        log, script = self._statements, messages.script(plan.statements)
        if script:
            print(printable(f"Running these statements again:\n\n{script.expandtabs(4)}\n", escape=True), flush=True)
        if checkpointer := self._kernel.autosave.checkpointer:
            checkpointer.note_resumed(script)
        before, folder = _pickled_random_states(), working_folder()
        try:
            running.run(plan, self._shell, self._statements.variables, self._note_done)
            after = _pickled_random_states()
        finally:
            log.accept(plan.kept)
            if saved and checkpointer:  # Later cells draw the numbers that they would have drawn without a crash.
                reseed(saved.environment, Chunks(checkpointer.folder))
        drew = any(after.get(name) != state for name, state in before.items())
        packages = {package for each in plan.statements for package in each.acts_on}
        print(printable("\n".join(messages.outcome(plan, packages, drew_random_numbers=drew)), escape=True))
        if moved := [each for each in plan.statements if each.folder not in ("", folder)]:
            print(printable(messages.ran_elsewhere(moved, folder), escape=True))
        if self._crashed and (used := plan.kept & cell_names.words(self._crashed.source)):
            print(messages.used_by_the_crashed_cell(used, self._crashed.name))
        # No statement's text shows a change to these, or the plan would have been refused.
        now = self._save(script)
        if saved and now and (repeated := changes.changed(saved, now.entries).intersection(now.names()) - plan.kept):
            tell(messages.changed_again(repeated, saved.cell))

    def _note_done(self, statement: Statement) -> None:
        if statement.acts_on:
            self._statements.mark_done(statement)


def _pickled_random_states() -> dict[str, bytes]:
    return {name: pickle.dumps(state) for name, state in random_states().items()}

"""The lines that a kernel prints about what it could not save. Each thing is said once."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints.serializers import refusals
from ray_notebook.checkpoints.serializers.credentials import is_credential
from ray_notebook.checkpoints.storage import verdicts
from ray_notebook.engine import actors
from ray_notebook.host.text import name_list

_NAMES_SHOWN = 8


class Notices:
    """Collects what the user has not been told yet about the variables of the run in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._told: dict[str, int] = {}  # The save as of which each name is known to be unsaved, or to have a caveat.
        self._new: dict[tuple[str, str], list[str]] = {}
        self._trials: dict[str, list[str]] = {}
        self._trials_told: set[tuple[str, str]] = set()
        self._problem_told = False
        self._problems: list[str] = []

    def of_values(self, values: Mapping[str, object], known: Mapping[str, actors.KnownActor], number: int) -> None:
        """Note what takes no pickling to be known, so that the user hears of it under the cell that made it."""
        for name, value in values.items():
            if is_credential(name, value):
                self._add(name, "Not saved", refusals.CREDENTIAL, number)
            elif actors.is_handle(value):
                actor = known.get(actors.id_of(value))
                if actor and not actor.handle:
                    self._add(name, "Not saved", actor.why_unsaved, number)
            elif refusals.is_in_use(value):
                self._add(name, "Not saved", refusals.refusal(type(value)), number)

    def of_save(self, outcome: Mapping[str, Any], retried: Collection[str]) -> None:
        """Note what a committed save lacks, except for the variables that are about to be `retried`."""
        number, self._trials, self._problem_told = outcome["number"], outcome["trials"], False
        for heading, key in (("Not saved", "unsaved"), ("Saved with a caveat", "caveats")):
            for name, text in outcome[key].items():
                if name not in retried or name in self._told:
                    self._add(name, heading, text, number)
        self._told = {name: at for name, at in self._told.items() if at >= number}

    def problem(self, message: str) -> None:
        """Note that a whole save failed. Only the first of a row of such failures is told."""
        if not self._problem_told:
            self._problems.append(message)
        self._problem_told = True

    def tell(self, message: str) -> None:
        """Note a message that is told whatever else has been."""
        self._problems.append(message)

    def take(self) -> list[str]:
        """Return the lines that have not been printed yet."""
        for key, names in self._trials.items():
            for caveat in (verdicts.read(self._folder, key) or verdicts.Verdict()).caveats:
                untold = [name for name in names if (name, caveat) not in self._trials_told]
                self._trials_told.update((name, caveat) for name in untold)
                if untold:
                    self._new.setdefault(("Saved with a caveat", caveat), []).extend(untold)
        new, messages, self._new, self._problems = self._new, self._problems, {}, []
        return messages + [_line(heading, names, text.rstrip(".")) for (heading, text), names in new.items()]

    def _add(self, name: str, heading: str, text: str, number: int) -> None:
        if name not in self._told:
            self._new.setdefault((heading, text), []).append(name)
        self._told[name] = max(number, self._told.get(name, 0))


def _line(heading: str, names: list[str], text: str) -> str:
    """A reason that has a next step of its own gives it after a semicolon. A credential is never made again."""
    line = f"{heading}: {listed(names)}: {text}."
    if heading != "Not saved" or "; " in text.partition(" (")[0] or text == refusals.CREDENTIAL:
        return line
    command = " ".join(["%ray_state rebuild", *(sorted(names) if len(names) <= _NAMES_SHOWN else ())])
    return f"{line} After a crash, `{command}` makes {'it' if len(names) == 1 else 'them'} again."


def listed(names: Collection[str]) -> str:
    """Return the first few of some variables' names, for a message."""
    return name_list([f"`{name}`" for name in sorted(names)], _NAMES_SHOWN)

"""Giving this process the settings of a checkpoint, without importing a library for it."""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_notebook.checkpoints.error_text import message_of
from ray_notebook.checkpoints.settings import cell_texts, encoding, environ, reading
from ray_notebook.checkpoints.settings.group import Group
from ray_notebook.checkpoints.settings.reading import Encoded, listed, title
from ray_notebook.checkpoints.settings.table import GROUPS
from ray_notebook.host.after_import import after_import
from ray_notebook.host.patches import Patches
from ray_notebook.host.suppressed import log_error, logged

# Without these variables, a saved value would load as another.
DECIDE_VALUES = ("KERAS_BACKEND", "JAX_ENABLE_X64", "TF_USE_LEGACY_KERAS")

_log = logging.getLogger(__name__)

failure_words = "Not set again in {title}: {key} ({reason}). Run the code that set it again."
"""What is said of a setting that could not be set. A worker has words of its own."""


@dataclass
class _Outcome:
    """What became of the settings, until the user has been told."""

    variables: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    too_late: dict[str, list[str]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    is_open: bool = False
    """A restore is under way, and will report the failures."""


_outcome = _Outcome()


def prepare_loading(environment: Mapping[str, Any], *, tell: bool) -> list[str]:
    """Set only what decides how saved values load. Unless this is to `tell` of it, `restoring` will."""
    stored = environment.get("variables", {})
    _set_variables({name: stored[name] for name in DECIDE_VALUES if name in stored})
    for group, values in _not_own(environment, [group for group in GROUPS.values() if group.decides_values]):
        _set_group(group, values)
    return _take_notes() if tell else []


@contextlib.contextmanager
def restoring(environment: Mapping[str, Any], *, quiet: bool = False, keep_named: bool = False) -> Iterator[list[str]]:
    """Set the saved settings around a block that loads variables. What this process has set itself stays.

    The list is filled with sentences for the user when the block ends. With `quiet` they tell only of failures.
    A setting that has its default counts as not set, unless `keep_named` is given and a cell sets it by its name.
    """
    notes: list[str] = []
    _outcome.is_open = True
    try:
        _set_variables(environment.get("variables", {}))
        # What the imports in the block do to settings must not pass for the user's choice.
        wanted = _not_own(environment, GROUPS.values(), keep_named)
        for group, values in wanted:
            if group.before_loading:
                _set_group(group, values)
        yield notes
        for group, values in wanted:
            if not group.before_loading:
                _set_group(group, values)
    finally:
        _outcome.is_open = False
        failures, told = _outcome.failures, _take_notes()
    withheld = [name for name in environment.get("variable_names", ()) if name not in environment.get("variables", ())]
    if missing := environ.missing(withheld):
        told.append(
            f"Not set again in the environment, because credentials and computed values are never stored: "
            f"{listed(missing)}. Run the code that set {'it' if len(missing) == 1 else 'them'} again."
        )
    notes += failures if quiet else told


def _set_variables(stored: Mapping[str, str | None]) -> None:
    changed, left = environ.set_again(stored)
    _outcome.variables += changed
    _outcome.left += left
    _outcome.too_late |= environ.read_too_early(changed)


def _not_own(
    environment: Mapping[str, Any], groups: Iterable[Group], keep_named: bool = False
) -> list[tuple[Group, Encoded]]:
    """Return the saved values of these groups, less those that this process has set itself."""
    found = []
    for group in groups if "settings" in environment else ():
        saved = dict(environment["settings"].get(group.name, {}))
        if saved and not group.merges:
            with logged(_log, f"reading the settings of {group.name}"):
                for key, text in (reading.changed(group) | (_named(group) if keep_named else {})).items():
                    is_own = (key, text) not in reading.restored[group.name].items()
                    if is_own and saved.get(key, text) != text:
                        del saved[key]
                        _outcome.left.append(title(group.name))
        found.append((group, saved))
    return found


def _named(group: Group) -> Encoded:
    """Return the present values of the settings that this process's cells set by name."""
    values = group.read(sys.modules[group.module]) if group.module in sys.modules else {}
    names = cell_texts.names_set()
    return {key: encoding.encode(key, value) for key, value in values.items() if group.setters.get(key, key) in names}


def _set_group(group: Group, values: Encoded) -> None:
    """Set each value now if its library is imported, and otherwise as soon as it is."""
    _take_back(group, values)
    if unsaved := [key for key, text in values.items() if text is None]:
        _fail(group, listed(unsaved), "its value holds a credential, a variable or an object of your own")
    waiting = reading.waiting[group.name]
    expected = {_module_of(group, key) for key in waiting}
    waiting.clear()
    waiting.update({key: text for key, text in values.items() if text is not None})
    for module in dict.fromkeys(_module_of(group, key) for key in waiting):
        if module not in sys.modules:
            _outcome.groups.append(title(group.name))
        if module in sys.modules or module not in expected:
            # The hook stays after `%ray_stop`, since the user has been told that these settings are back.
            after_import(Patches(), module, functools.partial(_write_waiting, group, module))


def _take_back(group: Group, values: Encoded) -> None:
    """Reset what an earlier restore has set and this checkpoint lacks, as when a resumed cell had reset it."""
    if reading.restored.get(group.name):
        with logged(_log, f"resetting the settings of {group.name}"):
            module = sys.modules[group.module]
            defaults = group.defaults(module)
            for key, text in reading.changed(group).items() & reading.restored[group.name].items():
                if key not in values and key in defaults and text is not None:
                    group.write(module, key, defaults[key])


def _write_waiting(group: Group, imported: str, _: object) -> None:
    waiting, written = reading.waiting[group.name], []
    due = {key: waiting.pop(key) for key in list(waiting) if _module_of(group, key) == imported}
    module = sys.modules[group.module]
    # The user has seen a library's warnings the first time. The other groups may change what `catch_warnings` resets.
    is_library = group.module not in sys.stdlib_module_names and group.module != "IPython"
    with warnings.catch_warnings(action="ignore") if is_library else contextlib.nullcontext():
        for key, text in due.items():
            try:
                before, value = group.read(module), encoding.decode(str(text))
                if key not in before or not encoding.is_same(key, before[key], value):
                    previous = encoding.encode(key, before.get(key))
                    group.write(module, key, value)
                    is_told = _outcome.is_open or group.decides_values
                    if is_told and encoding.encode(key, group.read(module).get(key)) != previous:
                        _outcome.groups.append(title(group.name))
                written.append(key)
            except (Exception, SystemExit) as error:
                log_error(_log, f"setting the settings of {group.name}", error)
                _fail(group, key, message_of(error))
        with logged(_log, f"reading the settings of {group.name}"):
            now = group.read(module) if written else {}
            reading.restored[group.name] |= {key: encoding.encode(key, now[key]) for key in written if key in now}


def _module_of(group: Group, key: str) -> str:
    return group.waits_for(key) if group.waits_for else group.module


def _fail(group: Group, key: str, reason: str) -> None:
    sentence = failure_words.format(title=title(group.name), key=key, reason=reason)
    if _outcome.is_open:
        _outcome.failures.append(sentence)
    else:
        print(sentence, file=sys.stderr)


def _take_notes() -> list[str]:
    global _outcome
    outcome, _outcome = _outcome, _Outcome()
    lists = {
        "Settings restored": outcome.groups,
        "Set again in the environment": sorted(outcome.variables),
        "Settings left as this kernel has set them": outcome.left,
    }
    notes = [f"{heading}: {listed(names)}." for heading, names in lists.items() if names]
    notes += [
        f"{library} was imported before {listed(names)} was set again, and may not follow it. "
        "If it must, restart the kernel and set that before the import."
        for library, names in outcome.too_late.items()
    ]
    return notes + outcome.failures

"""Reading this process's settings for a checkpoint. It imports nothing, and runs where the save runs."""

import logging
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ray_notebook.checkpoints.settings import cell_texts, encoding, environ
from ray_notebook.checkpoints.settings.group import Group
from ray_notebook.checkpoints.settings.table import GROUPS
from ray_notebook.host.suppressed import logged
from ray_notebook.host.text import name_list

# The text of each setting of a group, or None for a value that cannot be stored.
Encoded = dict[str, str | None]

NAMES_SHOWN = 20

_log = logging.getLogger(__name__)

restored: defaultdict[str, Encoded] = defaultdict(dict)
"""For each group, what restores have set in this process, as it read just afterwards."""
waiting: defaultdict[str, Encoded] = defaultdict(dict)
"""For each group, what a restore will set when its library is imported. It is saved again until then."""


def describe(earlier: Mapping[str, Any], *, read_libraries: bool = True) -> dict[str, Any]:
    """Return the part of a checkpoint's `environment` that holds settings.

    What cannot be read now is taken from `earlier`, the environment of the checkpoint before.
    """
    is_idle_save = threading.current_thread().name.startswith("ray-notebook-")
    groups = {}
    for name, group in GROUPS.items():
        values = earlier.get("settings", {}).get(name, {})
        if read_libraries and not (group.per_thread and is_idle_save):
            with logged(_log, f"reading the settings of {name}"):  # It may be half imported, or not the real module.
                values = changed(group) | waiting.get(name, {})
        if values:
            groups[name] = values
    stored, withheld = environ.read()
    names = sorted([*withheld, *(name for name, value in stored.items() if value is not None)])
    return {"settings": groups, "variables": stored, "variable_names": names}


def changed(group: Group) -> Encoded:
    """Return the settings of a group that have been set in this process."""
    module = sys.modules.get(group.module)
    is_mentioned = module is not None and (not group.words or cell_texts.mention(*group.words))
    if module is None or not (is_mentioned or restored.get(group.name)):
        return {}
    defaults = group.defaults(module)
    return {
        key: encoding.encode(key, value)
        for key, value in group.read(module).items()
        if is_mentioned or key in restored[group.name]
        if key not in defaults or not encoding.is_same(key, value, defaults[key])
    }


def changed_since(environment: Mapping[str, Any]) -> list[str]:
    """Return a sentence that names the settings which differ from those of an earlier checkpoint, if any do."""
    if "settings" not in environment:
        return []
    now = describe(environment)
    groups = _differing(environment["settings"], now["settings"])
    # Imports add filters and loggers, which the user would not call a change of settings.
    names = sorted({title(name) for name in groups if name in GROUPS and _is_plain(GROUPS[name], environment)})
    names += _differing(environment.get("variables", {}), now["variables"])
    return [f"These settings have changed since, and stay as they are: {listed(names)}."] if names else []


def title(group_name: str) -> str:
    """Return what the user is shown for a group."""
    return group_name.partition(":")[0]


def listed(names: list[str]) -> str:
    """Return the first few of some names, each once, for a message."""
    return name_list(list(dict.fromkeys(names)), NAMES_SHOWN)


def _is_plain(group: Group, environment: Mapping[str, Any]) -> bool:
    return not (group.merges or group.waits_for) or group.name not in environment["settings"]


def _differing(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return sorted(name for name in {*then, *now} if then.get(name, ()) != now.get(name, ()))

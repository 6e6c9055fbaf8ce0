"""Saves and restores what cells set outside their variables: the environment, and the global settings of libraries."""

from ray_notebook.checkpoints.settings.cell_texts import note_cell
from ray_notebook.checkpoints.settings.environ import to_store as variables_to_store
from ray_notebook.checkpoints.settings.reading import changed_since, describe
from ray_notebook.checkpoints.settings.setting_again import DECIDE_VALUES, prepare_loading, restoring

__all__ = [
    "DECIDE_VALUES",
    "changed_since",
    "describe",
    "note_cell",
    "prepare_loading",
    "restoring",
    "variables_to_store",
]

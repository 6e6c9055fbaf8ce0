"""Shows the live card with stock ipywidgets.

It takes two outputs: a still picture, and a widget that hides the picture for as long as it exists. One
output with both forms will not do, because JupyterLab prefers the widget even when its kernel is long gone.

JupyterLab 4.7 keeps every widget's model and all its views until the notebook is closed, even after the widget was
closed. Reusing widgets would therefore free nothing. So a card has as few models as it can, and empties them before it
closes them. The sidebar's `cards.ts` empties the views that the kernel can no longer reach.
"""

import time
import uuid
from typing import Any

import ipywidgets
from IPython.display import display

from ray_notebook.ipython import card
from ray_notebook.ipython.hosts import EMPTY_OUTPUT, CellOutput
from ray_notebook.monitor.snapshot import Snapshot
from ray_notebook.views import text

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
# Changing the picture marks the notebook as unsaved, so it is done seldom.
_PICTURE_EVERY_S = 20

# Next to the picture, a widget that no longer exists would show "model not found".
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(.rnb-still) + .jp-OutputArea-child:not(:has(.rnb-card)) { display: none; }</style>"
)


class _Html(ipywidgets.HTML):  # type: ignore[misc]
    """An HTML widget without a layout and a style, each of which would be a further model with views."""

    layout = style = None


class _Box(ipywidgets.VBox):  # type: ignore[misc]
    """A box without a layout."""

    layout = None


class WidgetCard:
    """A live card made of HTML widgets, with a still picture that remains when the kernel has gone."""

    def __init__(self, shell: Any, snapshot: Snapshot) -> None:
        self._cell = CellOutput(shell)
        self._id = f"rnb-{uuid.uuid4().hex}"
        self._snapshot = snapshot
        self._pictured_at = time.monotonic()
        hide_picture = f"<style>.{self._id}, .jp-OutputArea-child:has(.{self._id}) {{ display: none; }}</style>"
        self._styles = _Html(card.style() + hide_picture)
        self._parts: dict[int, _Html] = {}
        self._box = _Box(_dom_classes=["rnb-card"])
        self._draw("live")
        view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}
        display(self._picture(), raw=True, display_id=self._id)
        display({**EMPTY_OUTPUT, _WIDGET_VIEW: view}, raw=True, display_id=f"{self._id}-live")

    def update(self, snapshot: Snapshot, mode: card.Mode) -> None:
        """Draw a newer snapshot in the widgets, and now and then in the picture."""
        self._snapshot = snapshot
        self._draw(mode)
        if mode != "live" or time.monotonic() - self._pictured_at > _PICTURE_EVERY_S:
            self._pictured_at = time.monotonic()
            self._cell.update_display(self._id, self._picture())

    def close(self, last: Snapshot | None = None) -> None:
        """Remove the widgets, and leave the picture of `last` or of the latest snapshot."""
        self._snapshot = last or self._snapshot
        self._cell.update_display(self._id, self._picture())
        for child in self._box.children:  # This must come first, because a view that is removed stops listening.
            child.value = ""
        self._cell.update_display(f"{self._id}-live", EMPTY_OUTPUT)
        for widget in (self._box, *self._box.children):
            widget.close()

    def _draw(self, mode: card.Mode) -> None:
        """Set the value of each part. A part gets its widget when it first has something to show."""
        for place, html in enumerate(card.parts(self._snapshot, mode)):
            if place in self._parts:
                self._parts[place].value = html
            elif html:
                self._parts[place] = _Html(html)
        self._box.children = (self._styles, *(self._parts[place] for place in sorted(self._parts)))

    def _picture(self) -> dict[str, str]:
        html = f'<div class="rnb-still {self._id}">{card.render(self._snapshot)}</div>'
        return {
            "text/html": card.style() + _HIDE_DEAD_WIDGET + html,
            "text/plain": text.render(self._snapshot),
        }

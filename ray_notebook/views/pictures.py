"""Builds the HTML that stacks, the flame graph and the timeline share.

A picture has no script, so it also shows where none may run: in the sidebar, and in a notebook that is not trusted.
A notebook strips the style sheet from the latter, so the styles that hold a picture together are inline.
"""

import functools
import html
from collections.abc import Iterable
from importlib import resources

from ray_notebook.host.text import printable


def text(words: str) -> str:
    """Return HTML that shows `words` exactly, in an element or in a quoted attribute."""
    return html.escape(printable(words, escape=True))


def key(colour: str, meaning: str) -> str:
    """Return one entry of a legend."""
    return f'<span class="rnb-key"><span style="color:{colour}">&#9632;</span> {text(meaning)}</span>'


def picture(body: str, notices: Iterable[str]) -> str:
    """Return a self-contained element that holds `body`, and then the notices."""
    notes = "".join(f'<p class="rnb-note">{text(notice)}</p>' for notice in notices)
    # Without the last two classes, notebooks typeset whatever stands between two dollar signs.
    return f'<div class="rnb-inspect tex2jax_ignore mathjax_ignore"><style>{_styles()}</style>{body}{notes}</div>'


def page(element: str, title: str) -> str:
    """Return a whole HTML file that shows one picture."""
    head = f'<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>{text(title)}</title>'
    return f"<!doctype html>\n<html><head>{head}</head><body>{element}</body></html>\n"


@functools.cache
def _styles() -> str:
    return resources.files(__package__).joinpath("pictures.css").read_text()

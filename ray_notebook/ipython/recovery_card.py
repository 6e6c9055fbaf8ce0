"""Draws the card that says how the last kernel ended, and what came back."""

import re
from html import escape

from IPython.display import display

from ray_notebook.host.text import printable
from ray_notebook.ipython.markup import MAGIC
from ray_notebook.recovery.report import Recovery, ReportSection

# Text takes the page's colour and the rest is translucent, so the card suits any theme on any host.
_GREEN, _AMBER, _GREY = "#2e9e5b", "#d98a00", "#8a8f98"
_TINT = "background:rgba(128,128,128,.12);color:inherit;border-radius:4px"
_MONO = "font-family:var(--jp-code-font-family,ui-monospace,monospace);font-size:12px"
_CARD = (
    "box-sizing:border-box;max-width:760px;margin:4px 0;padding:10px 14px;border-radius:6px;text-align:left;"
    "border:1px solid rgba(128,128,128,.35);font-family:var(--jp-ui-font-family,system-ui,sans-serif);"
    "font-size:13px;line-height:1.5;overflow-wrap:anywhere"
)
# These keep a page's maths renderer away from dollar signs in the user's code.
_NO_MATHS = "tex2jax_ignore mathjax_ignore"
_CODE = re.compile(f"(`[^`]+`|{MAGIC})")


def show(recovery: Recovery) -> None:
    """Display the report in the running cell: as a card, or as plain text if it has only notes."""
    text = recovery.text()
    if recovery.headline or recovery.outcome():
        display({"text/plain": text, "text/html": render(recovery)}, raw=True)
    elif text:
        print(text)


def render(recovery: Recovery) -> str:
    """Return the report as HTML, in which all of the user's text is escaped."""
    evidence, outcome = recovery.evidence(), recovery.outcome()
    calm = _GREEN if recovery.report else _GREY
    accent = _AMBER if any(section.warning for section in outcome) else calm
    top = [f'<div style="font-weight:600">{_text(recovery.headline)}</div>'] if recovery.headline else []
    top += map(_section, evidence)
    rule = "margin-top:8px;padding-top:4px;border-top:1px solid rgba(128,128,128,.25)" if evidence else ""
    bottom = [f'<div style="{rule}">', *map(_section, outcome), "</div>"] if outcome else []
    notes = [f'<div style="margin-top:6px;font-size:12px;opacity:.75">{_prose(n)}</div>' for n in recovery.notes]
    style = f"{_CARD};border-left:4px solid {accent}"
    body = "".join(top + bottom + notes)
    return f'<div class="ray-notebook-recovery {_NO_MATHS}" style="{style}">{body}</div>'


def _section(section: ReportSection) -> str:
    mark = f'<span style="color:{_AMBER}" aria-hidden="true">&#9679;</span> ' if section.warning else ""
    colon = ":" if section.names or section.rows or section.code else ""
    parts = [f"<div>{mark}{_prose(section.title)}{colon}</div>"]
    if section.names:
        parts.append(f"<div>{' '.join(map(_chip, section.names))}</div>")
    parts += [f"<div>{_chip(key)} {_prose(detail)}</div>" for key, detail in section.rows]
    if section.code:
        lines = _text("\n".join(section.code))
        style = f"{_MONO};{_TINT};margin:2px 0;padding:4px 8px;white-space:pre-wrap"
        parts.append(f'<pre style="{style}">{lines}</pre>')
    return f'<div style="margin-top:4px">{"".join(parts)}</div>'


def _chip(name: str) -> str:
    style = f"{_MONO};{_TINT};display:inline-block;margin:1px 0;padding:0 6px"
    return f'<code style="{style}">{_text(name)}</code>'


def _prose(text: str) -> str:
    """Return a message as HTML, with our magics and the parts between backticks set as code."""
    parts = _CODE.split(text)
    return "".join(_chip(part.strip("`")) if index % 2 else _text(part) for index, part in enumerate(parts))


def _text(text: str) -> str:
    return escape(printable(text, escape=True))

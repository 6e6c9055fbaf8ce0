"""Escapes text for the card's HTML."""

import re
from html import escape

_ACTIONS = "adapt|add|errors|export|forget|history|import|list|logs|rebuild|remove|restore|resume|save|scale|undo|wait"
MAGIC = rf"%ray_[a-z]+(?: (?:{_ACTIONS})\b)?(?: --[a-z-]+(?: \d+\w*)?)*"
"""The pattern of one of our magics in a sentence, with its action and its options."""

_CODE = re.compile(
    rf"`[^`]+`|%ray_logs --trial [\w.-]+|{MAGIC}|%reset -f out"
    r"|(?:(?:ray|torch)\.[\w.]+|\bfit)\(\)"
    r"|\b[A-Z]\w+\(\w+=\w+\)"
    r"|\b(?:num_\w+|max_\w+|reuse_actors)=(?:\d+(?:\.\d+)?|True)"
)


def text(words: str) -> str:
    """Return `words` as HTML that shows them exactly."""
    # Notebooks typeset whatever stands between two dollar signs, unless they are in separate elements.
    return escape(words).replace("$", "<span>$</span>")


def prose(sentences: str) -> str:
    """Return `sentences` as HTML, with `quoted` parts, magics, calls and settings set as code."""
    return _CODE.sub(lambda found: f"<code>{found[0].strip('`')}</code>", text(sentences))

"""Splits a magic's line into words, and fills in `$name` and `{expression}`.

IPython's own expansion pastes text into the line before it is split, so a value with a space or a quote
falls apart, and one JSON argument turns the expansion off. Here a value is always exactly one word's text.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from ray_notebook.errors import RayNotebookError

_MAX_CHARS = 100_000
_VARIABLE = re.compile(r"\$([^\W\d]\w*(?:\.[^\W\d]\w*)*)")
_JSON_START = re.compile(r"""\{\s*(?:\}|(["']).*?\1\s*:)""")
_JSON_NAMES = {"true": True, "false": False, "null": None}


def split(line: str, namespace: Mapping[str, Any]) -> list[str]:
    """Return the words. Single quotes keep text as it is, and in double quotes only the two expansions are special."""
    if len(line) > _MAX_CHARS:
        raise RayNotebookError(f"This line is longer than {_MAX_CHARS:,} characters. Pass a $variable instead.")
    words: list[str] = []
    word: str | None = None
    quote, at = "", 0
    while at < len(line):
        char, text, end = line[at], line[at], at + 1
        if not quote and (char.isspace() or (char == "#" and word is None)):
            words += [] if word is None else [word]
            word, at = None, len(line) if char == "#" else end
            continue
        if char == quote or (not quote and char in "'\""):
            quote, text = "" if quote else char, ""
        elif quote == "'":
            pass
        elif char == "\\" and line[end : end + 1] in tuple("\\\"'${}# "):
            text, end = line[end], end + 1
        elif line.startswith("$$", at):
            end += 1
        elif variable := _VARIABLE.match(line, at):
            text, end = _evaluate(variable[1], namespace), variable.end()
        elif char == "{" and not (quote and (line.startswith('{\\"', at) or _JSON_START.match(line, at))):
            end = _closing_brace(line, at)
            literal = _JSON_START.match(line, at)
            text = _evaluate(line[at:end] if literal else line[at + 1 : end - 1], namespace)
        elif char == "{":  # JSON inside double quotes
            end = line.rfind("}", at, _closing_quote(line, at)) + 1 or end
            text = line[at:end].replace('\\"', '"')
        word, at = (word or "") + text, end
    if quote:
        raise RayNotebookError(f"The quote {quote} is never closed. Close it, or write it as \\{quote}.")
    return words + ([] if word is None else [word])


def _closing_quote(line: str, start: int) -> int:
    found = re.compile(r'(?<!\\)"').search(line, start)
    return found.start() if found else len(line)


def _closing_brace(line: str, start: int) -> int:
    depth = 0
    for token in re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[{}]""").finditer(line, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.end()
    raise RayNotebookError("A { is never closed. Close it, or put the text in single quotes.")


def _evaluate(expression: str, namespace: Mapping[str, Any]) -> str:
    scope = {**_JSON_NAMES, **namespace}
    try:
        value = eval(expression.strip(), scope)
        return json.dumps(dict(value), default=str) if isinstance(value, Mapping) else str(value)
    except Exception as error:
        raise RayNotebookError(
            f"Cannot fill in {expression!r}: {type(error).__name__}: {error}. "
            "To pass it as plain text, put it in single quotes."
        ) from None
    finally:
        scope.clear()  # IPython keeps the last error's frames, which would keep every variable alive.

"""Splits the text of a cell into the top-level statements that ran."""

import ast
import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from traceback import walk_tb
from typing import Any

from ray_notebook.recovery.cell_syntax import magic_of

# Reading a longer cell would be noticed. It is mostly data, and that is saved as a variable.
_LONGEST_CELL = 50_000
_TRANSPARENT_MAGICS = ("time", "capture")
_MAY_WARN = re.compile(r"\\|\d(?:and|else|for|i[fns]|not|or)\b")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n|$)")

Transform = Callable[[str], str]


@dataclass(frozen=True)
class CellStatement:
    """One statement of a cell, as Python."""

    node: ast.stmt
    text: str
    """It has no comments, because a credential in one cannot be recognised."""
    unfinished: bool = False


def parse(text: str) -> list[ast.stmt] | None:
    """Return the statements of some Python, or None if it is not valid. IPython has shown its warnings already."""
    # Changing the filters makes Python repeat the user's own warnings, so it is done only where it is needed.
    quiet = warnings.catch_warnings(action="ignore") if _MAY_WARN.search(text) else contextlib.nullcontext()
    try:
        with quiet:
            return ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def failed_lines(error: BaseException | None, namespace: dict[str, Any]) -> list[int]:
    """Return the line at which the cell raised, followed by the line inside each magic such as `%%time`."""
    if error is None:
        return []
    # An interrupt can land on an instruction that has no line.
    frames = ((frame, line or 0) for frame, line in walk_tb(error.__traceback__))
    return [line for frame, line in frames if frame.f_globals is namespace and frame.f_code.co_name[0] == "<"] or [0]


def of_cell(shell: Any, source: str, failed_at: list[int]) -> list[CellStatement]:
    """Return the statements of an IPython cell that began to run, or none if it cannot be read."""
    # The shell's own `transform_cell` would also call the user's transformers.
    return statements_of(source, shell.input_transformer_manager.transform_cell, failed_at) or []


def statements_of(source: str, transform: Transform, failed_at: list[int]) -> list[CellStatement] | None:
    """Return the statements that began to run, or None if the cell cannot be read. `transform` turns magics to Python.

    `failed_at` is the result of `failed_lines`. With the line 0, any of the statements may be unfinished.
    """
    if len(source) > _LONGEST_CELL:
        return None
    python = re.sub(r"\A\s*\n", "", source)  # IPython numbers lines from the first that is not blank.
    nodes = parse(python)
    if nodes is None:
        try:
            python = transform(source)
        except (SyntaxError, RuntimeError):
            return None
        nodes = parse(python)
    return None if nodes is None else list(_that_ran(nodes, _LINE.findall(python), transform, failed_at))


def _that_ran(
    nodes: list[ast.stmt], lines: list[str], transform: Transform, failed_at: list[int]
) -> Iterator[CellStatement]:
    for node in nodes:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        if failed_at and 0 < failed_at[0] < first:
            return
        unfinished = bool(failed_at) and failed_at[0] <= (node.end_lineno or first)
        magic = magic_of(node)
        body = (magic.line if magic.body is None else magic.body) if magic and magic.name in _TRANSPARENT_MAGICS else ""
        inner = statements_of(body, transform, (failed_at[1:] or [0]) if unfinished else []) if body else None
        if inner is None:
            yield CellStatement(node, _text(node, lines, first), unfinished)
        else:
            yield from (replace(each, unfinished=each.unfinished or failed_at[:1] == [0]) for each in inner)


def _text(node: ast.stmt, lines: list[str], first: int) -> str:
    own = [line.encode(errors="replace") for line in lines[first - 1 : node.end_lineno]]
    own[-1] = own[-1][: node.end_col_offset]
    text = b"".join(own)[node.col_offset :].decode(errors="replace")
    return ast.unparse(node) if "#" in text else text

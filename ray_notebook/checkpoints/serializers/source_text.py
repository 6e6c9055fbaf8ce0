"""Keeping the source of what cells define, for tracebacks, `inspect.getsource` and compilers that read it."""

import functools
import linecache
import os
from collections.abc import Collection
from types import CodeType

import cloudpickle
import xxhash

from ray_notebook.checkpoints import cell_names, rebuild
from ray_notebook.checkpoints.libraries.support import Reduced
from ray_notebook.checkpoints.serializers.credentials import redact


def reduce_code(code: CodeType, secrets: Collection[str]) -> Reduced:
    """Reduce `code` together with the statement that holds it, since a cell's text dies with its kernel."""
    arguments = cloudpickle.Pickler.dispatch_table[CodeType](code)[1]
    match linecache.cache.get(code.co_filename):
        # A cell has no file behind it. It has no time of change either, except in IPython 7.
        case (_, changed_at, list(lines), _) if changed_at is None or not os.path.exists(code.co_filename):
            file, text = _statement("".join(lines), code.co_firstlineno)
        case _:
            file, text = code.co_filename, ""
    return rebuild.code, (file, "" if any(secret in text for secret in secrets) else text, *arguments)


@functools.lru_cache(maxsize=256)
def _statement(cell: str, line: int) -> tuple[str, str]:
    """Return a file name and the text of one statement, at its old line numbers. The rest of the cell is not stored."""
    first, last = next((span for span in _spans(cell) if span[0] <= line <= span[1]), (1, 0))
    text = "\n" * (first - 1) + "".join(f"{each}\n" for each in cell.split("\n")[first - 1 : last])
    if redact(text) != text:
        text = ""
    return f"<restored-cell-{xxhash.xxh3_64_hexdigest(text.encode(errors='replace'))}>", text


@functools.lru_cache(maxsize=16)
def _spans(cell: str) -> list[tuple[int, int]]:
    return [
        (min(node.lineno for node in (each, *getattr(each, "decorator_list", ()))), each.end_lineno or 0)
        for each in cell_names.parse(cell).body
    ]

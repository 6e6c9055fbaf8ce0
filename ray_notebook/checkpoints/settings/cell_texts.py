"""What the text of this process's cells says about settings. It is consulted only where a value alone cannot tell."""

import ast
import functools
import re
import sys
from collections.abc import Iterator

from ray_notebook.checkpoints import cell_names
from ray_notebook.host.shell import current_shell

# An environment variable, and the value that a cell writes out for it. None stands for a deletion.
Literal = tuple[str, str | None]

_ABOUT_VARIABLES = re.compile(r"""environ\b|[%'"](?:set_)?env\b""")
# A keyword argument, an attribute that is assigned, a function that is called, and a dotted name in quotes.
_SETS = re.compile(r"""(?:[(,]\s*|\b\w+\.)([\w.]+)\s*=(?!=)|\b(\w+)(?=\()|(?<!get_option\()["'](\w+\.[\w.]+)["']""")
_MAGICS_THAT_RUN_PYTHON = ("time", "capture", "prun")

_outside_the_history: list[str] = []


def note_cell(source: str) -> None:
    """Count a cell that runs in this process without entering IPython's history, as a job or a resumed cell does."""
    _outside_the_history.append(_as_python(source))


def texts() -> list[str]:
    """Return the cells that have begun in this process, with their magics turned into Python."""
    history = getattr(getattr(current_shell(), "history_manager", None), "input_hist_parsed", ())
    return [text for text in (*history, *_outside_the_history) if type(text) is str]


def mention(*words: str) -> bool:
    """Say whether any cell holds one of these words."""
    return any(word in text for text in texts() for word in words)


def names_set() -> set[str]:
    """Return the names by which the cells may have set a setting. `a.b.c` also gives `b.c` and `c`."""
    found = {"".join(groups) for text in set(texts()) for groups in _SETS.findall(text)}
    return {name.split(".", skipped)[-1] for name in found for skipped in range(name.count(".") + 1)}


def literals() -> set[Literal]:
    """Return what all cells write out for environment variables, whether or not that code has run."""
    return {found for text in set(texts()) if "env" in text for found in _literals_of_cell(text)}


@functools.cache
def _literals_of_cell(python: str) -> tuple[Literal, ...]:
    """Parse each cell once. Any thread that calls Ray asks for these, and parsing swaps the filters of `warnings`."""
    return tuple(literals_in(python))


def literals_in(python: str) -> Iterator[Literal]:
    """Yield each environment variable that this code sets to a literal, or deletes."""
    if not _ABOUT_VARIABLES.search(python):
        return
    for node in ast.walk(cell_names.parse(python)):
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    yield from _assigned(target, value)
            case ast.Delete(targets):
                yield from ((name, None) for target in targets if (name := _variable(target)))
            case ast.AugAssign(target, ast.BitOr(), value) if _is_environ(target):
                yield from _items(value)
            case ast.Call(ast.Attribute(owner, method), arguments, keywords) if _is_environ(owner):
                yield from _by_method(method, arguments, keywords)
            case ast.Call(ast.Attribute(_, "run_line_magic" | "run_cell_magic"), [ast.Constant(str(magic)), *_, last]):
                yield from _by_magic(magic, _text(last) or "")


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[Literal]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            yield from _assigned(*pair)
    elif (name := _variable(target)) and (text := _text(value)) is not None:
        yield name, text


def _by_method(method: str, arguments: list[ast.expr], keywords: list[ast.keyword]) -> Iterator[Literal]:
    if method == "update":
        yield from _items(ast.Call(ast.Name("dict"), arguments, keywords))
    elif method == "setdefault" and len(arguments) == 2:
        yield from _items(ast.Dict([arguments[0]], [arguments[1]]))
    elif method == "pop" and arguments and (name := _text(arguments[0])):
        yield name, None


def _by_magic(magic: str, argument: str) -> Iterator[Literal]:
    if magic in ("env", "set_env"):
        name, separator, value = argument.partition("=" if "=" in argument else " ")
        if separator:
            # IPython expands `$x` and `{x}`. The result then differs from this text, and so is not a literal.
            yield name.strip(), value.strip()
    elif magic in _MAGICS_THAT_RUN_PYTHON:
        yield from literals_in(_as_python(argument))


def _as_python(source: str) -> str:
    transformers = sys.modules.get("IPython.core.inputtransformer2")
    try:
        return str(transformers.TransformerManager().transform_cell(source)) if transformers else source
    except Exception:  # IPython could not have run it either.
        return source


def _items(mapping: ast.expr) -> Iterator[Literal]:
    pairs: list[tuple[str | None, ast.expr]] = []
    match mapping:
        case ast.Dict(keys, values):
            pairs = [(_text(key) if key else None, value) for key, value in zip(keys, values, strict=True)]
        case ast.Call(ast.Name("dict"), arguments, keywords):
            pairs = [(keyword.arg, keyword.value) for keyword in keywords]
            yield from (item for argument in arguments for item in _items(argument))
    yield from ((name, text) for name, value in pairs if name and (text := _text(value)) is not None)


def _variable(target: ast.expr) -> str | None:
    return _text(target.slice) if isinstance(target, ast.Subscript) and _is_environ(target.value) else None


def _is_environ(node: ast.expr) -> bool:
    return "environ" in (getattr(node, "attr", None), getattr(node, "id", None))


def _text(node: ast.expr) -> str | None:
    match node:
        case ast.Constant(str(text)) | ast.JoinedStr([ast.Constant(str(text))]):
            return text
        case ast.Call(ast.Name("str"), [ast.Constant(value)], []):
            return str(value)
    return None

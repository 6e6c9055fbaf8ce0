"""The variables that a cell's text or a function's code can name. This is a guess, and only sets the order of work."""

import ast
import dis
import functools
import re
import warnings
from collections.abc import Collection, Iterator
from types import CodeType

from ray_notebook.checkpoints.serializers.credentials import redact

# Among the names that some code uses, this stands for all of them.
EVERYTHING = "*"
# IPython's history of inputs and outputs.
HISTORY = re.compile(r"_{1,3}|_i{1,3}|_i?\d+|_[iod]h|_exit_code|In|Out")

_WORD = re.compile(r"[^\W\d]\w*")
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")
_DOTTED = re.compile(r"\b[^\W\d]\w*(?:\.\w+)+")
_FROM_IMPORT = re.compile(r"\bfrom\s+([\w.]+)\s+import\b")
_DYNAMIC_NAMES = frozenset({"globals", "eval", "exec", "get_ipython", "__main__"})
# As an attribute, an import or a string, each of these leads to the namespace.
_WAYS_TO_THE_NAMESPACE = frozenset({"__main__", "user_ns", "__globals__", "f_globals"})
_DYNAMIC_TEXT = re.compile(
    r"(?<![\w.])(?:globals|locals|vars|eval|exec)\b|\b(?:user_ns|__main__|__globals__|f_globals|f_locals|sys\.modules)\b"
    # IPython also runs these magics without their percent sign.
    r"|(?:%|^\s*(?=\w+ +[^\s=(]))(?:run|store|rerun|recall|macro|debug|edit)\b|\brun_cell\b",
    re.MULTILINE,
)
_GLOBAL_OPERATIONS = {dis.opmap[name] for name in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")}


def preview(source: str) -> str:
    """Return the first line of a cell, without credentials."""
    lines = source.strip().splitlines()
    return redact(lines[0][:1000])[:80] + (" …" if len(lines) > 1 else "") if lines else ""


def without_values_of(excluded: Collection[str], line: str) -> str:
    """Return the first line of a cell, unless it may write out the value of an excluded variable."""
    named = sorted(set(re.findall(r"\w+", line)).intersection(excluded))
    has_literal = re.search(r"""["']|\b\d""", line)
    return f"(a line with the excluded {named[0]})" if named and has_literal else line


def words(source: str) -> set[str]:
    """Return every name that a cell may use. Text counts too, for the sake of magics and `df.query("@limit")`."""
    dynamic = _DYNAMIC_TEXT.search(source)
    found = set((_WORD if dynamic else _NAME).findall(source))
    if not source.isascii():
        code = _compile(source)
        found.update(names_used(code) if code else ())  # Python normalises such names.
    return found | {EVERYTHING} if dynamic else found


def module_names(source: str) -> set[str]:
    """Return what may be modules that a cell relies on: `a.b` and `a.b.c` for each `a.b.c`, and `a` for `from a`."""
    chains = (chain.split(".")[:6] for chain in set(_DOTTED.findall(source)))
    dotted = {".".join(parts[:end]) for parts in chains for end in range(2, len(parts) + 1)}
    return dotted | set(_FROM_IMPORT.findall(source))


@functools.lru_cache(maxsize=2048)
def names_used(code: CodeType) -> frozenset[str]:
    """Return the globals that running `code` can read or bind."""
    found = {
        step.argval
        for part in nested_code(code)
        for step in dis.get_instructions(part)
        if step.opcode in _GLOBAL_OPERATIONS
    }
    for part in nested_code(code):
        texts = [text for text in part.co_consts if isinstance(text, str)]
        found.update(name for text in texts for name in re.findall(r"@(\w+)", text))
        if not _WAYS_TO_THE_NAMESPACE.isdisjoint((*part.co_names, *texts)):
            found.add(EVERYTHING)
    return frozenset(found | {EVERYTHING} if found & _DYNAMIC_NAMES else found)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and that of each function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def parse(python: str) -> ast.Module:
    """Return the tree of a cell, which is empty if the cell is no valid Python. Its warnings are not shown again."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(python)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def _compile(source: str) -> CodeType | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            code: CodeType = compile(source, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return code

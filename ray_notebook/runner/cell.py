"""These functions turn a job's cell into plain Python, and find the variables that it reads and assigns."""

import ast
import dis
import re
import textwrap
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

from ray_notebook.checkpoints import names_read
from ray_notebook.checkpoints.cell_names import EVERYTHING, names_used, words
from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.checkpoints.serializers.identity import has_identity
from ray_notebook.errors import RayNotebookError
from ray_notebook.recovery import cell_syntax
from ray_notebook.runner.sharing import Sharing

MAX_CHARS = 1_000_000
LAST_VALUE = "__last_value__"

ADDED_BY_IPYTHON = ("open", "exit", "quit")
_OUR_MAGIC = re.compile(r"get_ipython\(\)\.run_(?:line|cell)_magic\('(ray_\w+)'")


@dataclass(frozen=True)
class CellNames:
    """The notebook variables that a job's cell reads, may read, and assigns."""

    needed: set[str]
    """The job cannot run without these."""
    perhaps: set[str]
    """Sent if they can be: the cell may assign them before it reads them, or only mentions them in text."""
    assigned: set[str]
    linked: set[str]
    """The cell does not read these. They are sent if they can be, because they share objects with what it reads."""

    @property
    def sent(self) -> set[str]:
        """All that goes with the job if it can."""
        return self.needed | self.perhaps | self.linked


def to_python(text: str, first_line: int = 1) -> str:
    """Return the cell without IPython's syntax, with each line at the number that it has in the notebook.

    Raises if the cell cannot be a job: it is empty, too long, does not compile, or uses one of our magics.
    """
    if not isinstance(text, str):
        raise RayNotebookError(f"A job's code is a string, not a {type(text).__name__}. Pass 'result = train()'.")
    if len(text) > MAX_CHARS:
        raise RayNotebookError(f"A job's code has at most {MAX_CHARS:,} characters. Put the data in a variable.")
    if not text.strip():
        raise RayNotebookError("This job has no code. Write it below the %%ray_job line.")
    python = "\n" * (first_line - 1) + text
    try:
        try:
            compile_cell(python)
        except SyntaxError:
            python = _transformed(python)
            compile_cell(python)
    except SyntaxError as error:
        shown = f"\n    {error.text.strip()[:200]}" if error.text else ""
        raise RayNotebookError(
            f"The job was not started. Line {error.lineno} has a {type(error).__name__}: {error.msg}{shown}"
        ) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise RayNotebookError(f"The job was not started, as Python cannot compile it: {error!r}.") from None
    if magic := _OUR_MAGIC.search(python):
        raise RayNotebookError(f"%{magic[1]} does not work inside a job. Move it to a cell of its own.")
    return python


def compile_cell(python: str | ast.Module, file: str = "<job>") -> CodeType:
    """Compile a cell with top-level `await` allowed, and without printing warnings."""
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(python, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return code


def names_of(
    python: str, namespace: dict[str, Any], hidden: Mapping[str, object], excluded: Collection[str] = ()
) -> CellNames:
    """Find the variables of `namespace` that the cell reads, also through functions, and the names that it assigns.

    `hidden` holds what IPython put in the namespace. IPython's `open` and `exit` work only there, so they are left
    out. The `excluded` variables, which the user keeps off the disk, are sent only if the cell reads them.
    """
    code = compile_cell(python)
    first: dict[str, str] = {}
    for step in dis.get_instructions(code):
        if step.opname.endswith(("_NAME", "_GLOBAL")) and step.opname != "IMPORT_NAME":
            first.setdefault(step.argval, step.opname)
    assigned_first = {name for name, operation in first.items() if operation.startswith("STORE")}
    used = names_used(code) | (first.keys() - assigned_first)
    deleted = {step.argval for step in dis.get_instructions(code) if step.opname.startswith("DELETE")}
    read, bound = cell_syntax.names_of(_parse(python).body)
    fresh = bound - read - deleted if read.isdisjoint(("eval", "exec", "globals")) else set()
    mentioned = words(python) if EVERYTHING in used else set()
    needed = names_read(used - assigned_first, namespace) - assigned_first
    sent = names_read((used | mentioned | deleted) - fresh, namespace)
    shells = {name for name in sent | needed if name in ADDED_BY_IPYTHON and hidden.get(name) is namespace[name]}
    inputs = (sent | needed) - shells
    variables = {
        name: value for name, value in Variables(namespace, lambda: hidden).all().items() if name not in excluded
    }
    linked = _linked(inputs, variables | {name: namespace[name] for name in inputs}, namespace) - fresh - shells
    return CellNames(needed - shells, inputs - needed, assigned_in(code), linked - inputs)


def _linked(inputs: set[str], variables: dict[str, Any], namespace: dict[str, Any]) -> set[str]:
    """Return the variables that share objects with the inputs, and the modules that loading those may use."""
    values = (variables[name] for name in inputs)
    if not any(has_identity(each.__self__ if type(each) is BuiltinFunctionType else each) for each in values):
        return set()
    linked = Sharing(variables).travelling_with(inputs) - inputs
    return linked | {name for name in names_read(linked, namespace) if type(namespace[name]) is ModuleType}


def assigned_in(code: CodeType, *, deleted: bool = False) -> set[str]:
    """Return the globals that the top level of this code assigns, and with `deleted` those that it deletes too."""
    operations = ("STORE_NAME", "STORE_GLOBAL", *(("DELETE_NAME", "DELETE_GLOBAL") if deleted else ()))
    return {step.argval for step in dis.get_instructions(code) if step.opname in operations}


def keeping_last_value(python: str) -> ast.Module:
    """Parse the cell, and make it assign to `LAST_VALUE` the value that a notebook would show."""
    tree = _parse(python)
    last = tree.body[-1] if tree.body else None
    if isinstance(last, ast.Expr) and not python.rstrip().endswith(";"):
        target = ast.Name(LAST_VALUE, ast.Store())
        tree.body[-1] = ast.copy_location(ast.Assign([target], last.value), last)
    return ast.fix_missing_locations(tree)


def _parse(python: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(python)


def _transformed(text: str) -> str:
    from IPython.core.inputtransformer2 import TransformerManager

    body = textwrap.dedent(text).lstrip("\n")
    blank_lines = text.count("\n") - body.count("\n")
    return "\n" * blank_lines + str(TransformerManager().transform_cell(body))

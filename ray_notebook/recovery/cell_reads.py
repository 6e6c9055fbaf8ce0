"""Finds the names that a cell may read before it has bound them, without running it.

Where the text leaves it open, a name counts as read, because an early restore costs less than a `NameError`.
"""

import ast
import dis
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

from ray_notebook.checkpoints.cell_names import EVERYTHING, nested_code
from ray_notebook.checkpoints.save.walk import functions_in
from ray_notebook.recovery import cell_syntax

_WORD = re.compile(r"(?<![\w.])[^\W\d]\w*")
_EXPANSION = re.compile(r"\$\w+|\{[^{}]*\}")
_READS = frozenset({"LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_NAME", "DELETE_GLOBAL"})
_READ_ANY_NAME = frozenset({"globals", "eval", "exec"})
# Without our connection, these would start a Ray of their own inside the kernel.
_CONNECTING_CALL = re.compile(r"ray\.(?!remote$|is_initialized$).*|(?!ray\.remote$).*\.remote")
_DECIDING_CALLS = frozenset({"ray_notebook.start", "ray_notebook.restart", "ray_notebook.state.restore"})
_SESSION_CALL = re.compile(r"ray_notebook\.(state\.(resume|rebuild|save|export_file)|jobs\.submit)")
# These match the name of a magic, a space, and its line.
_DECIDING_MAGIC = re.compile(r"ray_(re)?start |ray_state +restore\b")
_MAGIC_FOR_ANY_NAME = re.compile(r"who(s|_ls)? |run (.* )?-i\b|ray_job |ray_state +(resume|rebuild|save|export)\b")
_RESET = re.compile(r"reset (\s*-[-\w]+)*\s*")
_MAGIC_WITH_PYTHON = re.compile(r"(time|timeit|prun|capture) ")
_MAGIC_WITH_TEXT = re.compile(
    r"(ray_\w+|pip|uv|conda|mamba|(re|un)?load_ext|autoreload|aimport|matplotlib|cd|pushd|ls|cat|mkdir|cp|mv|rm|"
    r"(set_)?env|run|load|writefile|sx|system|script|bash|sh|html|markdown|latex|javascript|js|svg) "
)


class _Decided(Exception):
    """The cell starts or restores by itself at this point, so what it reads afterwards does not count."""


@dataclass(frozen=True)
class CellReads:
    """What a cell needs from the namespace, and what it takes out of it."""

    read: set[str]
    """What it may read before binding it. `EVERYTHING` is among them if it may read any name, or needs the cluster."""
    deleted: set[str]
    """`EVERYTHING` is among them for `%reset`."""


def of_cell(source: str, namespace: dict[str, Any], to_python: Callable[[str], str]) -> CellReads:
    """Return what a cell reads, also through the functions that it uses. `to_python` translates its magics."""
    reader = _Reader(namespace, to_python)
    try:
        with warnings.catch_warnings(action="ignore"):
            reader.block(ast.parse(to_python(source)).body, set())
    except _Decided:
        pass
    except (SyntaxError, ValueError, RecursionError):
        return CellReads(set(), set())  # IPython will refuse it too.
    return CellReads(reader.found, reader.deleted)


class _Reader:
    """Follows statements in the order in which they run. `bound` holds the names that are surely bound by then."""

    def __init__(self, namespace: dict[str, Any], to_python: Callable[[str], str]) -> None:
        self.found: set[str] = set()
        self.deleted: set[str] = set()
        self._namespace = namespace
        self._to_python = to_python
        self._defined: dict[str, list[CodeType]] = {}
        """The code of each function and class that the cell has defined, which reads nothing until it is used."""
        self._imported: dict[str, str] = {}
        """The full name of what the cell has imported under each name."""

    def block(self, statements: Iterable[ast.stmt], bound: set[str]) -> set[str]:
        """Follow the statements, and return the names that are surely bound after them."""
        bound = set(bound)
        for statement in statements:
            bound = self._statement(statement, bound)
        return bound

    def _statement(self, statement: ast.stmt, bound: set[str]) -> set[str]:
        match statement:
            case ast.If(test, body, otherwise):
                bound = self._simple(ast.Expr(test), bound)
                return self.block(body, bound) & self.block(otherwise, bound)
            case ast.While(test, body, otherwise):
                bound = self._simple(ast.Expr(test), bound)
                self.block(body, bound)
                self.block(otherwise, bound)
            case ast.For(target, values, body, otherwise) | ast.AsyncFor(target, values, body, otherwise):
                self.block([ast.Assign([target], values), *body], bound)
                self.block(otherwise, bound)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                after = self.block([*map(_entering, items), *body], bound)
                return bound if cell_syntax.may_suppress(items) else after
            case ast.Try(body, handlers, otherwise, final) | ast.TryStar(body, handlers, otherwise, final):
                after = self.block([*body, *otherwise], bound)
                for handler in handlers:
                    self._simple(ast.Expr(handler.type or ast.Constant(None)), bound)
                    after &= self.block(handler.body, bound | {handler.name or ""})
                return after | self.block(final, bound)
            case ast.Match(subject, cases):
                bound = self._simple(ast.Expr(subject), bound)
                for case in cases:
                    head = ast.Match(ast.Constant(None), [ast.match_case(case.pattern, case.guard, [ast.Pass()])])
                    self.block(case.body, self._simple(head, bound))
            case ast.Break() | ast.Continue():
                pass
            case _:
                return self._simple(statement, bound)
        return bound

    def _simple(self, statement: ast.stmt, bound: set[str]) -> set[str]:
        """Follow a statement that holds no block which runs with it, except the body of a class."""
        module = ast.fix_missing_locations(ast.Module([statement], []))
        code = compile(module, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        inner, bound = list(nested_code(code))[1:], set(bound)
        self._note_imports(statement)
        later = self._code_that_runs_later(statement, inner)
        self._follow([part for part in inner if part not in later], bound)
        for step in dis.get_instructions(code):
            if step.opname in _READS:
                self._read([step.argval], bound)
                self.deleted.update([step.argval] if step.opname.startswith("DELETE") else ())
            elif step.opname in ("STORE_NAME", "STORE_GLOBAL"):
                bound.add(step.argval)
                self._defined[step.argval] = later
        for call in () if later else _calls(statement):
            bound |= self._call(call, bound)
        return bound

    def _code_that_runs_later(self, statement: ast.stmt, inner: list[CodeType]) -> list[CodeType]:
        match statement:
            case ast.FunctionDef(decorator_list=decorators) | ast.AsyncFunctionDef(decorator_list=decorators):
                # Another decorator may call the function at once, as `interact` does.
                is_plain = all(self._full_name(getattr(each, "func", each)) == "ray.remote" for each in decorators)
                return inner if is_plain else []
            case ast.ClassDef(name):
                return [part for part in inner if part.co_qualname != name]
            case ast.Assign([ast.Name()], ast.Lambda()):
                return inner
        return []

    def _follow(self, codes: Iterable[CodeType], bound: set[str]) -> None:
        """Note what running these functions, class bodies or comprehensions reads."""
        for code in codes:
            attributes = set()  # Those of a class, which are not global.
            for step in dis.get_instructions(code):
                if step.opname == "STORE_NAME":
                    attributes.add(step.argval)
                elif step.opname in _READS and step.argval not in attributes:
                    self._read([step.argval], bound)
            if {"ray_notebook", "start"}.issubset(code.co_names):
                raise _Decided
            if "remote" in code.co_names or {"ray", "init"}.issubset(code.co_names):
                self.found.add(EVERYTHING)

    def _read(self, names: Iterable[str], bound: set[str]) -> None:
        for name in names:
            if name in bound:
                self._follow(self._defined.pop(name, ()), bound)
            elif name not in self.found:
                self.found.add(name)
                if name in self._namespace:
                    functions = functions_in(self._namespace[name])
                    own = [each.__code__ for each in functions if each.__globals__ is self._namespace]
                    self._follow((part for code in own for part in nested_code(code)), bound)
                elif name in _READ_ANY_NAME:
                    self.found.add(EVERYTHING)

    def _call(self, call: ast.Call, bound: set[str]) -> set[str]:
        """Note what a call reads besides its arguments, and return the names that a magic binds."""
        name, method = self._full_name(call.func), getattr(call.func, "attr", "")
        texts = [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        if name in _DECIDING_CALLS:
            raise _Decided
        if method in ("run_line_magic", "run_cell_magic") and len(texts) >= 2:
            return self._magic(texts[0], texts[1], "".join(texts[2:]), bound)
        if method in ("system", "getoutput"):
            self._read(_expanded("".join(texts)), bound)
        elif method in ("query", "eval"):
            self._read(re.findall(r"@(\w+)", " ".join(texts)), bound)
        lists_names = name in ("dir", "vars", "locals") and not call.args
        if lists_names or _CONNECTING_CALL.fullmatch(name) or _SESSION_CALL.fullmatch(name):
            self.found.add(EVERYTHING)
        return set()

    def _magic(self, name: str, line: str, body: str, bound: set[str]) -> set[str]:
        command = f"{name} {line}"
        if _MAGIC_FOR_ANY_NAME.match(command):
            self.found.add(EVERYTHING)
        elif _RESET.fullmatch(command):
            self.deleted.add(EVERYTHING)
        elif _MAGIC_WITH_TEXT.match(command):
            self._read(_expanded(line), bound)
            if _DECIDING_MAGIC.match(command):
                raise _Decided
        elif _MAGIC_WITH_PYTHON.match(command):
            # The line of `%%timeit` is code, and that of `%%capture` names a variable to bind.
            code = [text for text in (line if name != "capture" else "", body) if text.strip()]
            try:
                statements = [each for text in code for each in ast.parse(self._to_python(text)).body]
            except SyntaxError:  # The line has options.
                self._read(_WORD.findall(f"{line} {body}"), bound)
            else:
                after = self.block(statements, bound)
                return set() if name == "timeit" else after
        else:
            self._read(_WORD.findall(f"{line} {body}"), bound)
        return set()

    def _note_imports(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Import(aliases):
                self._imported |= {each.asname: each.name for each in aliases if each.asname}
            case ast.ImportFrom(module, aliases):
                self._imported |= {each.asname or each.name: f"{module}.{each.name}" for each in aliases}

    def _full_name(self, node: ast.expr) -> str:
        """Return the dotted name that an expression stands for, such as `ray.init`. It is empty if there is none."""
        match node:
            case ast.Attribute(owner, attribute):
                return f"{self._full_name(owner)}.{attribute}"
            case ast.Name(name) if name in self._imported:
                return self._imported[name]
            case ast.Name(name):
                value = self._namespace.get(name)
                return value.__name__ if type(value) is ModuleType else name
        return ""


def _entering(item: ast.withitem) -> ast.stmt:
    return ast.Assign([item.optional_vars], item.context_expr) if item.optional_vars else ast.Expr(item.context_expr)


def _calls(statement: ast.stmt) -> Iterator[ast.Call]:
    return (node for node in ast.walk(statement) if isinstance(node, ast.Call))


def _expanded(line: str) -> list[str]:
    """Return the names in the `$name` and `{expression}` of a magic's or a shell command's line."""
    return _WORD.findall(" ".join(_EXPANSION.findall(line)))

"""What a statement does, as far as its text alone tells: the names that it reads and binds, and how it uses them."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ray_notebook.recovery.cell_syntax import DEFINITIONS, chain, names_of

# The result of one of these methods, or of a call with one of these keywords, acts on the object that it came from.
_LINKING_METHODS = frozenset({"cursor", "connect", "begin", "parameters", "named_parameters", "to", "cuda", "cpu"})
_LINKING_KEYWORDS = frozenset({"model", "module", "optimizer"})
# DuckDB reads a variable that a query names as a table.
_QUERY = re.compile(r"\b(?:select|create|insert)\b", re.IGNORECASE)
_TABLE = re.compile(r"\b(?:from|join)\s+\"?([^\W\d]\w*)", re.IGNORECASE)


@dataclass(frozen=True)
class Use:
    """A call such as `a.b(x).c()`, or an assignment to something such as `a.b[0]`."""

    root: str
    """The name with which it begins, or "" if it begins with something else."""
    path: tuple[str, ...]
    """The attributes that follow. A subscript is "[]", and a call is "()"."""
    call: ast.Call | None = None
    is_statement: bool = False
    """Its result is not used, so it was probably made for its effect."""

    @property
    def verb(self) -> str:
        """The name of the function or method."""
        return self.path[-1] if self.path else self.root


@dataclass
class Syntax:
    """What some statements do. The bodies of the functions that they define count only for `reads`."""

    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    augments: set[str] = field(default_factory=set)
    """The names on the left of an operator such as `+=`."""
    declared_global: set[str] = field(default_factory=set)
    holds: dict[str, set[str]] = field(default_factory=dict)
    """For a name that is bound, the names whose objects change along with its own."""
    uses: list[Use] = field(default_factory=list)
    strings: list[str] = field(default_factory=list)
    awaits: bool = False
    imports_all: bool = False

    @property
    def has_magic(self) -> bool:
        """Whether they run a magic or a shell command, all of whose words count as `reads`."""
        return any(use.root == "get_ipython" for use in self.uses)


def of(statements: Sequence[ast.stmt]) -> Syntax:
    """Return what the statements do."""
    match statements:
        case [ast.Assign([ast.Name(name)], value)] if _is_data(value):
            return Syntax(binds={name})
    found = Syntax(reads=names_of(statements).needed)
    stack: list[ast.AST] = list(statements)
    discarded: set[ast.AST] = set()
    sources: list[tuple[str, ast.expr]] = []
    while stack:
        node = stack.pop()
        match node:
            case ast.Name(name, context):
                if isinstance(context, ast.Store):
                    found.binds.add(name)
                continue
            case ast.Constant(constant):
                if isinstance(constant, str):
                    found.strings.append(constant)
                continue
            case ast.Call(function):
                found.uses.append(Use(*chain(function), node, node in discarded))
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                found.uses.append(Use(*chain(node)))
            case ast.Expr(value):
                discarded.add(value.value if isinstance(value, ast.Await) else value)
            case ast.Assign([ast.Name(name)], value) | ast.withitem(value, ast.Name(name)):
                found.holds.setdefault(name, set()).update(filter(None, [whole_or_part(value)]))
                sources.append((name, value))
            case ast.For(target, iterable):
                sources += [(part.id, iterable) for part in ast.walk(target) if isinstance(part, ast.Name)]
            case ast.AugAssign(ast.Name(name)):
                found.augments.add(name)
            case ast.AnnAssign(value=None) | ast.Lambda():
                continue
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                found.binds.add(node.name)
                called = (
                    each if isinstance(each, ast.Call) else ast.Call(each, [], []) for each in node.decorator_list
                )
                stack += called
                continue
            case ast.comprehension(_, iterable, conditions):
                stack += [iterable, *conditions]
                continue
            case ast.alias("*"):
                found.imports_all = True
            case ast.alias(name, alias):
                found.binds.add(alias or name.partition(".")[0])
            case ast.Global(names):
                found.declared_global.update(names)
            case ast.Await() | ast.AsyncFor() | ast.AsyncWith():
                found.awaits = True
        stack += ast.iter_child_nodes(node)
    if any(map(_links, found.uses)):
        for name, value in sources:
            found.holds.setdefault(name, set()).update(filter(None, _linked(value)))
    found.reads.update(name for text in found.strings for name in tables_in(text))
    return found


def tables_in(text: str) -> list[str]:
    """Return the names of the tables that a text reads, if it is a query."""
    return _TABLE.findall(text) if _QUERY.search(text) else []


def whole_or_part(node: ast.AST) -> str:
    """Return `a` for `a`, `a.b` or `a[0]`, and "" for an expression that makes a new object."""
    root, path = chain(node)
    return "" if "()" in path else root


def leading_text(node: ast.AST) -> str | None:
    """Return the text with which a string literal, an f-string or a formatted literal begins."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr([first, *_]) | ast.BinOp(first) | ast.Call(ast.Attribute(first, "format" | "strip")):
            return leading_text(first)
    return None


def is_constant(node: ast.stmt) -> bool:
    """Say whether a statement gives the same value whenever it runs."""
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        return _is_data(node.value)
    return isinstance(node, (ast.Import, ast.ImportFrom, *DEFINITIONS))


def _is_data(node: ast.AST | None) -> bool:
    """Say whether an expression is made only of literals."""
    match node:
        case ast.List(parts) | ast.Tuple(parts) | ast.Set(parts):
            return all(type(part) is ast.Constant or _is_data(part) for part in parts)
        case ast.Dict(keys, values):
            return all(map(_is_data, (*keys, *values)))
        case ast.BinOp(left, _, right):
            return _is_data(left) and _is_data(right)
        case ast.UnaryOp(_, operand):
            return _is_data(operand)
    return isinstance(node, ast.Constant)


def _links(use: Use) -> bool:
    keywords = use.call.keywords if use.call else ()
    return use.verb in _LINKING_METHODS or any(each.arg in _LINKING_KEYWORDS for each in keywords)


def _linked(value: ast.expr) -> Iterator[str]:
    for part in ast.walk(value):
        match part:
            case ast.Call(ast.Attribute(owner, method)) if method in _LINKING_METHODS:
                yield whole_or_part(owner)
            case ast.keyword(keyword, ast.Name(name)) if keyword in _LINKING_KEYWORDS:
                yield name

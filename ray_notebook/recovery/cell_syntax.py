"""Reads a cell's syntax tree for resumes, rebuilds and jobs: its magics, and the names that it reads and binds."""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ray_notebook.checkpoints import cell_names

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Magic(NamedTuple):
    """The call of a magic, as IPython turns it into Python."""

    name: str
    line: str
    body: str | None
    """None for a line magic."""


class Names(NamedTuple):
    """What some statements do with global names."""

    needed: set[str]
    """They may read these before they have bound them. A function's body counts as running where it is defined."""
    bound: set[str]
    """They bind these whichever way they run."""


def magic_of(statement: ast.stmt) -> Magic | None:
    """Return the magic that a statement is, if it is one."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr="run_line_magic" | "run_cell_magic")) as call):
            texts = list(_texts_given_to(call))
            if len(texts) == len(call.args) >= 2:
                return Magic(texts[0], texts[1], texts[2] if texts[2:] else None)
    return None


def magic_texts(node: ast.AST) -> Iterator[str]:
    """Yield the text of each magic and shell command inside `node`."""
    for part in ast.walk(node):
        if isinstance(part, ast.Call) and chain(part)[0] == "get_ipython":
            yield from _texts_given_to(part)


def chain(node: ast.AST) -> tuple[str, tuple[str, ...]]:
    """Return the name with which an expression begins, or "", and what follows it.

    For `a.b[0].c()` that is "a", and ("b", "[]", "c", "()").
    """
    path = []
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        path.append(node.attr if isinstance(node, ast.Attribute) else "()" if isinstance(node, ast.Call) else "[]")
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else "", tuple(reversed(path))


def names_of(statements: Iterable[ast.stmt]) -> Names:
    """Return what the statements do with global names."""
    needed: set[str] = set()
    return Names(needed, _follow(statements, set(), needed))


def may_suppress(items: Iterable[ast.withitem]) -> bool:
    """Say whether a `with` statement may go on after its block has raised."""
    return any("suppress" in ast.unparse(item) for item in items)


def _texts_given_to(call: ast.Call) -> Iterator[str]:
    return (str(each.value) for each in call.args if isinstance(each, ast.Constant))


def _follow(nodes: Iterable[ast.AST | None], bound: set[str], needed: set[str]) -> set[str]:
    """Go through `nodes` in the order in which they run. Add to `needed`, and add to and return `bound`."""

    def branch(*parts: ast.AST | None) -> set[str]:
        return _follow(parts, set(bound), needed)

    for node in nodes:
        match node:
            case ast.Name(name, ast.Store()):
                bound.add(name)
            case ast.Name(name) if name not in bound:
                needed.add(name)
            case ast.Call(function, arguments, keywords):
                root, path = chain(function)
                if root == "get_ipython":
                    needed |= cell_names.words("\n".join(_texts_given_to(node))) - bound
                elif path[-1:] in (("query",), ("eval",)):  # As in `frame.query("age > @limit")`.
                    needed |= set(re.findall(r"@(\w+)", " ".join(_texts_given_to(node)))) - bound
                _follow([function, *arguments, *keywords], bound, needed)
            case ast.Assign(targets, value):
                _follow([value, *targets], bound, needed)
            case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value):
                _follow([value, target] if value else [], bound, needed)
            case ast.AugAssign(ast.Name(name), _, value):
                _follow([ast.Name(name, ast.Load()), value], bound, needed)
            case ast.If(test, body, otherwise):
                _follow([test], bound, needed)
                bound |= branch(*body) & branch(*otherwise)
            case ast.For(target, iterable, body, otherwise) | ast.AsyncFor(target, iterable, body, otherwise):
                _follow([iterable], bound, needed)
                branch(target, *body)
                branch(*otherwise)
            case ast.While(test, body, otherwise):
                _follow([test], bound, needed)
                branch(*body)
                branch(*otherwise)
            case ast.Try(body, handlers, otherwise, final) | ast.TryStar(body, handlers, otherwise, final):
                caught = [branch(ast.Name(each.name or "", ast.Store()), each.type, *each.body) for each in handlers]
                surely = branch(*body, *otherwise).intersection(*caught)
                bound |= branch(*final) | surely
            case ast.With(items) if may_suppress(items):
                branch(*ast.iter_child_nodes(node))
            case ast.match_case() | ast.BoolOp() | ast.IfExp():
                branch(*ast.iter_child_nodes(node))
            case ast.alias(name, alias):
                bound.add(alias or name.partition(".")[0])
            case ast.arg(name):
                bound.add(name)
            case ast.comprehension(target, iterable, conditions):
                _follow([iterable, target, *conditions], bound, needed)
            case _ if isinstance(node, _COMPREHENSIONS):
                branch(*node.generators, *ast.iter_child_nodes(node))
            case ast.ClassDef(name, bases, keywords, body, decorators):
                branch(*decorators, *bases, *keywords, *body)
                for method in (each for each in body if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)):
                    branch(method.args, *method.body)  # A method does not see the attributes of its class.
                bound.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                defaults = [*node.args.defaults, *node.args.kw_defaults]
                branch(*getattr(node, "decorator_list", ()), *defaults, *ast.iter_child_nodes(node))
                bound.add(getattr(node, "name", ""))
            case ast.AST():
                _follow(ast.iter_child_nodes(node), bound, needed)
    return bound

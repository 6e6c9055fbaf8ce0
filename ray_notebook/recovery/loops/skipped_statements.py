"""Finds the statements that a resume skips, and that may have set something in a module which does not come back."""

import ast
import inspect
import linecache
import textwrap
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from ray_notebook.recovery import cell_syntax
from ray_notebook.recovery.loops.save_points import Place
from ray_notebook.recovery.rebuilding import calls, cell_text, effects, syntax
from ray_notebook.recovery.rebuilding.syntax import Use

# A resume brings back what these change, or they change nothing.
_KEPT_MAGICS = ("env", "set_env", "cd", "pip", "conda", "timeit")


def with_lost_effects(statements: Sequence[ast.stmt], place: Place, namespace: Mapping[str, Any]) -> Iterator[ast.stmt]:
    """Yield such statements before `place`. Of the loop there, whose calls are made again, only assignments count."""
    scope = _LiveScope(namespace, {})
    for statement in _simple(statements[: place.statement]):
        magic = cell_syntax.magic_of(statement)
        if magic and magic.name == "time" and (timed := cell_text.parse(magic.body or magic.line)) is not None:
            is_lost = any(with_lost_effects(timed, Place(len(timed)), namespace))
        elif magic:
            is_lost = magic.name not in _KEPT_MAGICS and not magic.name.startswith("ray_")
        else:
            outer = syntax.of([statement]).uses
            uses = (use for each in outer for use in effects.with_inner_uses(each, scope, effects.Effects(), set()))
            is_lost = any(map(scope.may_act_on_module, uses))
        if is_lost:
            yield statement
    for statement in _simple(statements[place.statement : place.statement + bool(place.turns)]):
        if any(use.call is None and scope.may_act_on_module(use) for use in syntax.of([statement]).uses):
            yield statement


class _LiveScope(effects.Scope):
    """The variables of a running cell. Its statements are in no record yet, so functions are read from their source."""

    def definition(self, name: str) -> effects.Definition | None:
        """Return the function that a cell has defined under this name, if its source is known."""
        if not self._is_own_function(name):
            return None
        # `inspect.getsource` would look into every module, and so load those that are lazy.
        code = self.namespace[name].__code__
        try:
            lines = inspect.getblock(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :])
        except (tokenize.TokenError, SyntaxError):
            return None
        return effects.definition_in(textwrap.dedent("".join(lines)))

    def may_act_on_module(self, use: Use) -> bool:
        """Say whether a call or an assignment may change something in a module that a restore does not bring back."""
        if package := self.package(use.root):
            return calls.may_act_on_module(use, package, self.namespace[use.root])
        return use.is_statement and not use.path and self._is_own_function(use.root) and not self.definition(use.root)

    def _is_own_function(self, name: str) -> bool:
        value = self.namespace.get(name)
        return type(value) is FunctionType and value.__globals__ is self.namespace


def _simple(nodes: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """Yield the expression statements and assignments among `nodes` and in their blocks, but not in definitions."""
    for node in nodes:
        if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign):
            yield node
        elif not isinstance(node, (ast.expr, *cell_syntax.DEFINITIONS)):
            yield from _simple(ast.iter_child_nodes(node))

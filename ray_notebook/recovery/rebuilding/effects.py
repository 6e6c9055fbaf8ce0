"""What a statement did to variables and modules, judged by its text and by the kinds of value that its names have.

It follows calls into the functions that cells have defined. It calls no code of the user's, and holds no value.
"""

import ast
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_notebook.host.graphs import reachable
from ray_notebook.recovery.cell_syntax import chain
from ray_notebook.recovery.rebuilding import calls, cell_text, syntax
from ray_notebook.recovery.rebuilding.record import Statement
from ray_notebook.recovery.rebuilding.syntax import Syntax, Use

_DEEPEST_CALL = 3
# This stands for a local variable of a function, which is none of the notebook's.
_OTHER = ast.Constant(None)
_IMMUTABLE = (int, float, complex, str, bytes, tuple, frozenset)


@dataclass
class Effects:
    """What one statement did. The fields that `Statement` also has mean the same there."""

    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)
    may_change: set[str] = field(default_factory=set)
    holds: set[str] = field(default_factory=set)
    acts_on: set[str] = field(default_factory=set)
    uses: set[str] = field(default_factory=set)
    opens_file: bool = False
    writes_files: bool = False
    seeds: bool = False
    has_unknown_call: bool = False


@dataclass(frozen=True)
class Scope:
    """The variables after a cell, and the statement that had last bound each name when the statement at hand ran."""

    namespace: Mapping[str, Any]
    makers: Mapping[str, Statement]

    def package(self, name: str) -> str:
        """Return the package of an imported name, or ""."""
        return calls.package_of(self.namespace.get(name))

    def definition(self, name: str) -> "Definition | None":
        """Return the function or the class that a cell has defined under this name."""
        maker = self.makers.get(name)
        return definition_in(maker.text) if maker and maker.text.startswith(("def ", "async ", "class ", "@")) else None

    def called(self, use: Use) -> "tuple[Definition, list[ast.expr]] | None":
        """Return the function or the method of a cell's that a use calls, and its positional arguments."""
        if use.call is None or len(use.path) > 1:
            return None
        if not use.path:
            function = self.definition(use.root)
            return (function, use.call.args) if function else None
        kind = type(self.namespace.get(use.root))
        owner = self.definition(kind.__name__) if self.namespace.get(kind.__name__) is kind else None
        method = owner.methods.get(use.verb) if owner else None
        return (method, [ast.Name(use.root), *use.call.args]) if method else None

    def first_argument(self, use: Use, rebound: Collection[str]) -> str | None:
        """Return the text with which the first argument of a call begins, if a cell has written it out."""
        given = [*use.call.args, *(each.value for each in use.call.keywords)] if use.call else []
        if given and isinstance(given[0], ast.Name) and given[0].id in self.makers and given[0].id not in rebound:
            return _assigned_text(self.makers[given[0].id].text)
        return syntax.leading_text(given[0]) if given else None

    def held_by(self, name: str) -> Iterable[str]:
        """Return the variables that the value of `name` was linked to, unless they have been bound anew since."""
        maker = self.makers.get(name)
        if maker is None:
            return ()
        return [other for other in maker.holds if not _is_later(self.makers.get(other), maker)]

    def opens_file(self, name: str) -> bool:
        """Say whether a variable keeps its data in a file or on a server."""
        return name in self.makers and self.makers[name].opens_file


@dataclass(frozen=True)
class Definition:
    """A function or a class that a cell has defined."""

    reads: frozenset[str]
    parameters: tuple[str, ...] = ()
    body: Syntax | None = None
    """It is None for a class, and for a function that does not run when it is called."""
    methods: "Mapping[str, Definition]" = field(default_factory=dict)


def of(found: Syntax, scope: Scope, *, is_definition: bool) -> Effects:
    """Return the effects of one statement."""
    effects = Effects(reads=set(found.reads), binds=set(found.binds))
    if not is_definition:
        effects.reads = reachable(found.reads, lambda name: getattr(scope.definition(name), "reads", ()))
    if not is_definition and not found.has_magic:
        iterators = (name for name in effects.reads if _is_iterator(scope.namespace.get(name)))
        effects.may_change = {name for name in iterators if not scope.opens_file(name)}
    effects.changes = {name for name in found.augments if not issubclass(type(scope.namespace.get(name)), _IMMUTABLE)}
    effects.holds = {name for names in found.holds.values() for name in names if name and not scope.package(name)}
    effects.holds.update(other for name in effects.changes for other in scope.held_by(name))
    effects.opens_file = any(map(scope.opens_file, effects.holds))
    effects.uses = {package for name in effects.reads if (package := scope.package(name))}
    configured_inside: set[str] = set()
    for outer in found.uses:
        for use in with_inner_uses(outer, scope, effects, set()):
            _judge(use, found, scope, effects, effects.acts_on if use is outer else configured_inside)
    if not (effects.binds or effects.changes or effects.may_change):
        # A function that also does other work, such as training, is not run again for a setting that it made.
        effects.acts_on |= configured_inside
        effects.seeds = bool(found.uses) and calls.seeds(found.uses[0])
    linked = reachable(effects.changes | effects.may_change, lambda name: found.holds.get(name, scope.held_by(name)))
    effects.may_change = {name for name in linked - effects.changes if not scope.package(name)}
    return effects


def _judge(use: Use, found: Syntax, scope: Scope, effects: Effects, configured: set[str]) -> None:
    """Add what one call or assignment did to `effects`, and the packages that it configured to `configured`."""
    text, package = scope.first_argument(use, found.binds), scope.package(use.root)
    effects.reads.update(syntax.tables_in(text or ""))
    effects.opens_file |= calls.opens_file(use, text, package)
    effects.writes_files |= calls.writes_files(use, text)
    effect: calls.Effect = "reads" if calls.only_shows(use) else "unknown"
    acted_on: list[tuple[str, calls.Effect]] = []
    if package:
        if calls.changes_tables_of_duckdb(use, package, text):
            effects.acts_on.add(package)
        elif calls.acts_on_module(use, package, scope.namespace[use.root]):
            configured.add(package)
    elif use.path:
        effect = calls.on_object(use, text)
        acted_on.append((use.root, effect))
    if package or not use.path or use.verb == "to_sql":
        for name in map(syntax.whole_or_part, calls.changed_arguments(use)):
            if scope.package(name):
                configured.add(scope.package(name))
            else:
                acted_on.append((name, "may change" if use.verb == "to_sql" else "changes"))
    effects.has_unknown_call |= effect == "unknown"
    for name, how in acted_on:
        if name and how in ("changes", "may change"):
            is_lasting = any(map(scope.opens_file, (name, *found.holds.get(name, ()))))
            if is_lasting and not calls.lasts_for_the_connection(use, text):
                effects.writes_files = effects.has_unknown_call = True
            else:
                (effects.changes if how == "changes" else effects.may_change).add(name)


def with_inner_uses(use: Use, scope: Scope, effects: Effects, entered: set[int]) -> Iterator[Use]:
    """Yield a use, and then those inside the function that it calls, in terms of the notebook's names."""
    yield use
    function, arguments = scope.called(use) or (None, [])
    if not (function and function.body and use.call) or id(function) in entered or len(entered) >= _DEEPEST_CALL:
        return
    body = function.body
    given = dict(zip(function.parameters, arguments, strict=False))
    given |= {each.arg: each.value for each in use.call.keywords if each.arg}
    local = {*function.parameters, *body.binds} - body.declared_global
    effects.binds |= body.binds & body.declared_global
    effects.reads |= function.reads

    def for_the_caller(name: str) -> Iterator[ast.expr]:
        """Yield what a name of the function's, and each name that it is linked to, stands for in the caller."""
        for each in sorted(reachable([name], lambda other: body.holds.get(other, ()))):
            if each in given or each not in local:
                yield given.get(each) or ast.Name(each)

    for inner in body.uses:
        call = inner.call
        if call:
            names = map(syntax.whole_or_part, call.args)
            passed = [
                next(for_the_caller(name), _OTHER) if name in local else each
                for name, each in zip(names, call.args, strict=True)
            ]
            call = ast.Call(call.func, passed, [each for each in call.keywords if each.arg != "out"])
        for outer in [*for_the_caller(inner.root)] or [_OTHER]:
            root, path = chain(outer)
            renamed = Use("" if "()" in path else root, (*path, *inner.path), call, inner.is_statement)
            yield from with_inner_uses(renamed, scope, effects, entered | {id(function)})


def _is_iterator(value: object) -> bool:
    """Say whether reading a value uses it up. A database's cursor is judged by its calls instead."""
    classes = [vars(base) for base in type(value).__mro__]
    return any("__next__" in each for each in classes) and not any("execute" in each for each in classes)


def _is_later(one: Statement | None, other: Statement) -> bool:
    return one is not None and one.kernel == other.kernel and one.number > other.number


@functools.lru_cache(maxsize=512)
def definition_in(text: str) -> Definition | None:
    """Return the function or the class with which `text` begins."""
    nodes = cell_text.parse(text)
    return _defined_by(nodes[0]) if nodes else None


def _defined_by(node: ast.stmt) -> Definition:
    if isinstance(node, ast.ClassDef):
        methods = {each.name: _defined_by(each) for each in node.body if isinstance(each, ast.FunctionDef)}
        return Definition(frozenset(syntax.of([node]).reads), methods=methods)
    reads = frozenset(syntax.of([node]).reads)
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return Definition(reads)
    body = syntax.of(node.body)
    parameters = tuple(each.arg for each in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs))
    is_generator = any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node))
    return Definition(reads | (body.reads - {*parameters}), parameters, None if is_generator else body)


@functools.lru_cache(maxsize=512)
def _assigned_text(statement: str) -> str | None:
    match cell_text.parse(statement):
        case [ast.Assign([ast.Name()], value)]:
            return syntax.leading_text(value)
    return None

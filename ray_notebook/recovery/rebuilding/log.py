"""The statements that one kernel has run or has inherited, as they are in memory."""

import ast
import copy
import itertools
import os
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ray_notebook.checkpoints.save.variables import Variables
from ray_notebook.checkpoints.serializers.credentials import is_credential
from ray_notebook.recovery.cell_syntax import DEFINITIONS
from ray_notebook.recovery.notebook import working_folder
from ray_notebook.recovery.rebuilding import effects, syntax, withholding
from ray_notebook.recovery.rebuilding.cell_text import CellStatement
from ray_notebook.recovery.rebuilding.record import Names, Record, Statement

UNKNOWN = "is not known, since a magic, a job, a restore or code outside the cell bound it"

_LONGEST_STATEMENT = 20_000
_MOST_STATEMENTS = 4000
_CHANGES_FOLDER = re.compile(r"\bchdir\(|run_line_magic\('(cd|pushd|popd|ray_\w+)'")
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Import, ast.ImportFrom, *DEFINITIONS)


class StatementLog:
    """Adds the statements of each cell to a `Record`. It compares the ids of values, and holds none of them."""

    def __init__(self, variables: Variables) -> None:
        self.record = Record(secrets.token_hex(6))
        self.last_cell = 0
        self.was_rewritten = True
        """Whether the record has changed other than by growing, since its owner last reset this."""
        self.incomplete: set[str] = set()
        """The lost variables that are bound all the same, to a value whose actors have ended."""
        self.variables = variables
        self._namespace = variables.namespace
        self._numbers = itertools.count(1)
        self._makers: dict[str, Statement] = {}
        self._ids: dict[str, int] = {}
        self._credentials: set[str] = set()
        self._excluded: set[str] = set()
        self._folder = working_folder()

    def add_cell(self, cell: int | None, parts: list[CellStatement], *, is_latest: bool = True) -> list[Statement]:
        """Note the statements of a cell, and return them. Unless `is_latest`, other cells have run since."""
        self.last_cell = cell or self.last_cell
        ids = {name: id(value) for name, value in self._namespace.copy().items()}
        rebound = self.variables.among(name for name, now in ids.items() if self._ids.get(name) != now)
        known = self._note_credentials(rebound)
        try:
            found = [syntax.of([part.node]) for part in parts]
        except RecursionError:  # An expression of many hundred terms.
            parts, found = [], []
        unexplained = set(rebound).difference(*(each.binds for each in found)) if is_latest else set()
        added: list[Statement] = []
        place = None
        secret_makers: set[tuple[str, int]] = set()
        folder = self._folder if is_latest else ""
        for part, each in zip(parts, found, strict=True):
            if is_latest and _CHANGES_FOLDER.search(part.text):
                folder = working_folder()
            if place is None and (each.imports_all or each.has_magic or not each.reads.isdisjoint(("exec", "globals"))):
                place = len(added)
            passed = map(self._makers.get, withholding.passed_as_secrets(part.node, part.text))
            secret_makers.update(one.key for one in passed if one and one.is_constant and _is_text(one))
            if statement := self._describe(cell, part, each, rebound.keys(), known):
                statement = withholding.without_excluded(statement, self._excluded)
                if each.uses and not statement.is_constant:
                    statement = replace(statement, folder=folder)
                unexplained.difference_update(statement.binds)
                self._makers |= dict.fromkeys(statement.binds, statement)
                added.append(statement)
        if unexplained:
            unknown = self._new(cell, obstacle=UNKNOWN, binds=_names(unexplained))
            self._makers |= dict.fromkeys(unexplained, unknown)
            added.insert(place or 0, unknown)
        if is_latest:
            self._ids, self._folder = ids, working_folder()
        self._drop_repeated(added)
        self.record.statements += added
        self._erase(secret_makers)
        self.record.lost -= {name for name in self.record.lost if name in ids} - self.incomplete
        if mended := {n for n in self.incomplete if n not in ids or any(n in s.binds + s.changes for s in added)}:
            self.incomplete = self.incomplete - mended
            self.record.lost -= mended
        if len(self.record.statements) > _MOST_STATEMENTS:
            self._replace_all(still_needed(self.record.statements, {*ids, *self.record.lost}, _MOST_STATEMENTS // 2))
        return added

    def so_far(self, cell: int | None, parts: list[CellStatement]) -> list[Statement]:
        """Return what `add_cell` would for the first statements of the running cell, and note nothing."""
        draft = copy.copy(self)
        draft.record = replace(self.record, statements=list(self.record.statements), lost=set(self.record.lost))
        draft._makers = dict(self._makers)
        return draft.add_cell(cell, parts)

    def accept(self, names: Iterable[str]) -> None:
        """Note that a restore or a rebuild has given these variables the values that the record describes."""
        ids = {name: id(self._namespace[name]) for name in names if name in self._namespace}
        self.incomplete -= {name for name, now in ids.items() if now != self._ids.get(name)}
        self._ids |= ids

    def present(self) -> set[str]:
        """Return the names that need no rebuild."""
        return self._namespace.keys() - self.incomplete

    def missing(self) -> list[str]:
        """Return the variables that a rebuild without names makes."""
        return sorted(self.record.lost - self.present() - self._excluded)

    def is_new(self, name: str) -> bool:
        """Say whether a name was unbound when the last cell ended."""
        return name not in self._ids

    def inherit(self, statements: Iterable[Statement], lost: Iterable[str]) -> None:
        """Put the statements of an earlier kernel before the present ones."""
        own = self.record.statements
        known = {each.key for each in own}
        earlier = [withholding.without_excluded(each, self._excluded) for each in statements if each.key not in known]
        lost = set(lost)
        self._replace_all(earlier)
        self._drop_repeated([each for each in own if each.kernel == self.record.kernel])
        self._replace_all(self.record.statements + own)
        self.record.lost |= lost - self.present()

    def observations(self, statements: list[Statement], kernel: str, after: Mapping[str, int]) -> list[Statement]:
        """Return `statements` with a note of each variable that the saver of `kernel` saw change `after` a cell."""
        by_place: dict[int, list[str]] = {}
        ends = {each.cell: index + 1 for index, each in enumerate(statements) if each.kernel == kernel and each.cell}
        start = next((index for index, each in enumerate(statements) if each.kernel == kernel), len(statements))
        for name, cell in after.items():
            by_place.setdefault(max((end for n, end in ends.items() if n <= cell), default=start), []).append(name)
        result = list(statements)
        for place in sorted(by_place, reverse=True):
            result.insert(place, self._new(None, changes=_names(by_place[place]), is_observation=True))
        return result

    def mark_done(self, done: Statement) -> None:
        """Note that a statement which acts on a module has now run in this kernel."""
        kernel = self.record.kernel
        self._replace_all([replace(s, done_in=kernel) if s.key == done.key else s for s in self.record.statements])

    def exclude(self, names: Collection[str]) -> None:
        """Erase the text of the statements about these variables, and store none from now on."""
        fresh, self._excluded = set(names) - self._excluded, set(names)
        if fresh:
            self._replace_all([withholding.without_excluded(each, fresh) for each in self.record.statements])

    def clear(self) -> None:
        """Forget every statement."""
        self._replace_all([])
        self.record.lost.clear()
        self.incomplete.clear()

    def _describe(
        self, cell: int | None, part: CellStatement, found: syntax.Syntax, rebound: Collection[str], known: set[str]
    ) -> Statement | None:
        """Return what is to be remembered of a statement, or None if it only showed something."""
        node, namespace = part.node, self._namespace
        if part.text.startswith("get_ipython().run_line_magic('ray_"):
            return None
        did = effects.of(found, effects.Scope(namespace, self._makers), is_definition=type(node) in DEFINITIONS)
        is_sure = isinstance(node, _SIMPLE) and not part.unfinished
        binds = {name for name in did.binds if name in rebound or (is_sure and name in found.binds)}
        inputs = {name for name in did.reads if name in self._makers} | self.variables.among(did.reads).keys()
        inputs -= {name for name in did.binds if name not in self._makers and self.is_new(name)}
        if (
            part.unfinished
            and isinstance(node, (*_SIMPLE, ast.Expr))
            and not (binds or did.reads & self._definitions())
        ):
            return None
        changes, may_change = (
            {name for name in names if name in self._makers or name in namespace}
            for names in (did.changes, did.may_change)
        )
        is_of_interest = did.has_unknown_call and any(not effects.Scope(namespace, {}).package(n) for n in inputs)
        needs_text = binds or changes or may_change or did.acts_on or did.seeds
        if not (needs_text or is_of_interest):
            return None
        bound = {text for name in binds & self._credentials if (text := _text_of(namespace.get(name)))}
        withheld = withholding.reason(node, part.text, known, bound)
        if any(namespace.get(name) is os.environ for name in changes | may_change):  # As after `env = os.environ`.
            withheld = withholding.ENVIRONMENT
        if len(part.text) > _LONGEST_STATEMENT:
            withheld = "was not stored, since it is very long"
        return self._new(
            cell,
            text="" if withheld or not needs_text else part.text,
            obstacle=withheld or ("uses `await`, which works only in a cell" if found.awaits else ""),
            inputs=_names(inputs),
            binds=_names(binds),
            changes=_names(changes),
            may_change=_names(may_change),
            holds=_names((did.holds & self._makers.keys()) - binds),
            replaces=_names(binds & self.record.lost),
            acts_on=_names(did.acts_on),
            uses=_names(did.uses),
            is_constant=syntax.is_constant(node),
            is_import=isinstance(node, ast.Import | ast.ImportFrom),
            seeds=did.seeds,
            opens_file=did.opens_file,
            writes_files=did.writes_files,
            unfinished=part.unfinished,
        )

    def _definitions(self) -> set[str]:
        return {name for name, maker in self._makers.items() if maker.text.startswith(("def ", "@"))}

    def _note_credentials(self, rebound: Mapping[str, object]) -> set[str]:
        """Return the values of the variables that are credentials, and erase a new one from earlier statements."""
        fresh = {name: _text_of(value) for name, value in rebound.items() if is_credential(name, value)}
        self._credentials = (self._credentials - rebound.keys()) | fresh.keys()
        if fresh:
            self._erase({s.key for s in self.record.statements if withholding.mentions_any(s.text, fresh.values())})
        return {_text_of(self._namespace.get(name)) for name in self._credentials}

    def _erase(self, keys: Collection[tuple[str, int]]) -> None:
        """Erase the text of these statements, which have turned out to hold a credential."""
        if keys:
            statements, reason = self.record.statements, withholding.CREDENTIAL
            self._replace_all([replace(s, text="", obstacle=reason) if s.key in keys else s for s in statements])

    def _drop_repeated(self, added: list[Statement]) -> None:
        """Drop each statement that acted on a module in an earlier kernel, and that the user has now run again."""
        kernel = self.record.kernel
        for new in added:
            if new.acts_on and not new.unfinished:
                same = (s for s in self.record.statements if (s.text, s.acts_on) == (new.text, new.acts_on))
                if old := next((each for each in same if is_pending(each, kernel)), None):
                    self._replace_all([replace(s, acts_on=()) if s is old else s for s in self.record.statements])

    def _replace_all(self, statements: list[Statement]) -> None:
        self.record.statements = statements
        self._makers = {name: each for each in statements for name in each.binds}
        self.was_rewritten = True

    def _new(self, cell: int | None, **fields: Any) -> Statement:
        return Statement(self.record.kernel, next(self._numbers), cell, **fields)


def is_pending(statement: Statement, kernel: str) -> bool:
    """Say whether a statement acted on a module in another kernel, and has not been run in this one."""
    return bool(statement.acts_on) and kernel not in (statement.kernel, statement.done_in)


def still_needed(statements: list[Statement], names: Iterable[str], most: int) -> list[Statement]:
    """Return the statements that a rebuild of these variables or of any module could need, or the last `most`."""
    wanted, kept = set(names), []
    for statement in reversed(statements):
        if statement.acts_on or statement.seeds or not wanted.isdisjoint(statement.affects):
            kept.append(statement)
            wanted.difference_update(statement.binds)
            wanted.update(statement.inputs)
    return kept[:most][::-1]


def _is_text(statement: Statement) -> bool:
    """Say whether a constant statement assigns a string, or something that ends with one."""
    return statement.text.rstrip(")]} \n").endswith(("'", '"')) and not statement.text.startswith(
        ("def ", "class ", "@")
    )


def _names(names: Iterable[str]) -> Names:
    return tuple(sorted(names))


def _text_of(value: object) -> str:
    return value if type(value) is str else value.decode("latin-1") if type(value) is bytes else ""

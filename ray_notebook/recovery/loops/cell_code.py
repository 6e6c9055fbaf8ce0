"""The code of a running cell, and what a save records of it."""

import ast
import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray_notebook.checkpoints import cell_names, redact
from ray_notebook.host.text import clip
from ray_notebook.recovery import cell_syntax
from ray_notebook.recovery.loops import skipped_statements
from ray_notebook.recovery.loops.save_points import Place
from ray_notebook.recovery.loops.saved_cell import CREDENTIAL_IN_TEXT, Position


@dataclass(frozen=True)
class CellCode:
    """A cell's text, and the top-level statements that it runs."""

    source: str
    statements: list[ast.stmt]
    header: tuple[str, ...] = ()
    """The lines, such as `%%time`, of the cell magics that run the statements."""
    is_stored: bool = False
    """The text is on disk already, as a job's is."""

    def position(self, place: Place, namespace: Mapping[str, Any]) -> Position:
        """Return the record of a place in this code."""
        statement, secret = self.statements[place.statement], self._secret_statements
        rest = self.statements[place.statement :]
        if place.turns and isinstance(statement, ast.For):  # Its iterable is not evaluated again.
            rest[0] = ast.For(statement.target, ast.Constant(None), statement.body, statement.orelse)
        skipped = skipped_statements.with_lost_effects(self.statements, place, namespace)
        return Position(
            source=self._source_to_store,
            digest=digest_of(self.source),
            statements=len(self.statements),
            statement=place.statement,
            turns=place.turns,
            line=statement.lineno + len(self.header),
            text=_first_line(statement),
            needed=sorted(cell_syntax.names_of(rest).needed),
            settings=[["", _first_line(each)] for each in skipped],
            obstacle=CREDENTIAL_IN_TEXT if max(secret, default=-1) >= place.statement else "",
        )

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The names that the cell may use. Finding them anew for each save could make Python repeat its warnings."""
        return frozenset(cell_names.words(self.source))

    @functools.cached_property
    def _secret_statements(self) -> set[int]:
        if self.is_stored or redact(self.source) == self.source:
            return set()
        return {index for index, statement in enumerate(self.statements) if _holds_credential(statement)}

    @functools.cached_property
    def _source_to_store(self) -> str:
        """A secret can span lines, so a whole statement gives way to `pass`. Comments are dropped then too."""
        if self.is_stored or redact(self.source) == self.source:
            return "" if self.is_stored else self.source
        secret = self._secret_statements
        lines = ("pass" if index in secret else ast.unparse(each) for index, each in enumerate(self.statements))
        return "\n".join([*map(redact, self.header), *lines])


def digest_of(source: str) -> str:
    """Return a text that is the same for two runs of one cell."""
    return hashlib.sha256(redact(source).strip().encode(errors="replace")).hexdigest()


def _first_line(statement: ast.stmt) -> str:
    """Return the beginning of a statement, without credentials."""
    magic = cell_syntax.magic_of(statement)
    text = f"{'%' if magic.body is None else '%%'}{magic.name} {magic.line}" if magic else ast.unparse(statement)
    return "..." if _holds_credential(statement) else clip(redact(text).partition("\n")[0], 100)


def _holds_credential(statement: ast.stmt) -> bool:
    """Say whether a secret is written out in a statement, or in the line of a magic or a shell command in it."""
    texts = (ast.unparse(statement), *map("%{}".format, cell_syntax.magic_texts(statement)))
    return any(redact(text) != text for text in texts)

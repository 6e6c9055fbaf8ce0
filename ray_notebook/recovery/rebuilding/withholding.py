"""Decides which statements must not reach the disk: those with a credential, and those about an excluded variable."""

import ast
import re
from collections.abc import Collection
from dataclasses import replace

from ray_notebook.checkpoints import redact
from ray_notebook.checkpoints.serializers.credentials import is_credential
from ray_notebook.recovery.cell_syntax import chain
from ray_notebook.recovery.rebuilding import syntax
from ray_notebook.recovery.rebuilding.record import Statement

CREDENTIAL = "was not stored, since it may hold a credential"
ENVIRONMENT = "was not stored, since it sets an environment variable"
EXCLUDED = "was not stored, since it concerns an excluded variable"

_SIGNS_IN = re.compile(r"(?i)\w*(log_?in|auth|credential|password|secret|api_?key|token(?!i))\w*")
_SECRET_KEYWORDS = frozenset({"auth", "token", "pwd", "pw", "credentials"})
_SECRET_IN_SQL = re.compile(r"(?i)\b(\w*(secret|password)\w*|identified\s+by)\s+'")
_LONG_AND_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=]{24,}")
_SETS_ENVIRONMENT = re.compile(
    r"\benviron\s*(\[[^\]]*\]\s*\+?=(?!=)|\.(update|setdefault)|\|=)|\bputenv\b|'(set_)?env'"
)
# Only a statement with one of these in it is searched part by part, which is slow.
_HINTS = re.compile(r"(?i)secret|pass|pw|auth|token|key|pat\b|cred|log_?in|connect|ftp|identified|[a-z0-9+=]{24}")
_QUOTES = re.compile(r"[\"']")
_SHORTEST_SECRET = 4


def reason(node: ast.stmt, text: str, secrets: Collection[str], bound: Collection[str]) -> str:
    """Return why a statement is not stored, or "". The values of the credentials that it has `bound` count in parts."""
    if not _QUOTES.search(text):
        return ""
    if _SETS_ENVIRONMENT.search(text):
        return ENVIRONMENT
    if redact(text) != text or mentions_any(text, secrets):
        return CREDENTIAL
    if isinstance(node, ast.Assign) and syntax.is_constant(node):
        targets = (part for target in node.targets for part in ast.walk(target))
        if any(isinstance(part, ast.Name) and is_credential(part.id, "any text") for part in targets):
            return CREDENTIAL
    is_doubtful = bound or _HINTS.search(text)
    return CREDENTIAL if is_doubtful and any(_gives_away(part, bound) for part in ast.walk(node)) else ""


def passed_as_secrets(node: ast.stmt, text: str) -> set[str]:
    """Return the names whose values a statement passes as a password, or puts into the environment."""
    if _SETS_ENVIRONMENT.search(text):
        return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    passed: list[ast.expr] = []
    for part in ast.walk(node) if _HINTS.search(text) else ():
        match part:
            case ast.keyword(str(name), value) if name in _SECRET_KEYWORDS or is_credential(name, "any text"):
                passed += value.elts if isinstance(value, ast.Tuple) else [value]
            case ast.Call(ast.Name(verb) | ast.Attribute(attr=verb), arguments) if _signs_in(verb):
                passed += arguments
    return {each.id for each in passed if isinstance(each, ast.Name)}


def mentions_any(text: str, secrets: Collection[str]) -> bool:
    """Say whether the value of a credential is written in a statement."""
    return any(secret in text for secret in secrets if len(secret) >= _SHORTEST_SECRET)


def without_excluded(statement: Statement, names: Collection[str]) -> Statement:
    """Return a statement without its text if that could tell what one of these variables holds."""
    mentioned = (name for name in names if name in statement.inputs)
    # A statement such as `DMatrix(big)` only names the variable, unlike `vault.unlock("...")`.
    patterns = (rf"\b{name}\s*(\.[\w.]+\(|\[|[=!]=)|[=!]=\s*{name}\b" for name in mentioned)
    says_more = any(re.search(pattern, statement.text) for pattern in patterns)
    if statement.text and (says_more or any(name in names for name in statement.affects)):
        return replace(statement, text="", obstacle=EXCLUDED)
    return statement


def _gives_away(node: ast.AST, bound: Collection[str]) -> bool:
    match node:
        case ast.Constant(str(text)):
            if _LONG_AND_RANDOM.fullmatch(text) or _SECRET_IN_SQL.search(text) or redact(f"%{text}") != f"%{text}":
                return True
            return len(text) > 1 and any(text in secret or secret in text for secret in bound)
        case ast.Constant(bytes(data)):
            return _gives_away(ast.Constant(data.decode("latin-1")), bound)
        case ast.Dict(keys, values):
            return any(key and _names_a_credential(key, value) for key, value in zip(keys, values, strict=True))
        case ast.Assign([ast.Subscript(slice=name)], value) | ast.AnnAssign(name, _, ast.expr() as value):
            return _names_a_credential(name, value)
        case ast.arguments():
            positional = reversed([*node.posonlyargs, *node.args])
            defaults = [
                *zip(positional, reversed(node.defaults), strict=False),
                *zip(node.kwonlyargs, node.kw_defaults, strict=True),
            ]
            return any(value and _names_a_credential(ast.Name(each.arg), value) for each, value in defaults)
        case ast.keyword(str(name), value):
            return any(name in _SECRET_KEYWORDS or is_credential(name, text) for text in _literals(value))
        case ast.Call(function, arguments, keywords):
            root, path = chain(function)
            verb = path[-1] if path else root
            texts = [text for each in (*arguments, *(each.value for each in keywords)) for text in _literals(each)]
            if verb.lower() in ("connect", "ftp"):  # These take a host, a user and a password, in that order.
                return len(arguments) > 2 and bool(_literals(arguments[2]))
            if verb in ("getenv", "get") and len(arguments) == 2 and len(texts) == 2:
                return is_credential(*texts)
            return bool(texts) and _signs_in(verb)
    return False


def _names_a_credential(key: ast.expr, value: ast.expr) -> bool:
    """Say whether a text is written out for a key, a variable or an attribute whose name makes it a credential."""
    name = getattr(key, "id", None) or getattr(key, "attr", None) or syntax.leading_text(key)
    return any(is_credential(name, text) for text in _literals(value))


def _signs_in(verb: str) -> bool:
    return bool(_SIGNS_IN.fullmatch(verb)) and not verb.startswith(("get", "add_", "convert", "read"))


def _literals(node: ast.AST) -> list[str]:
    parts = node.elts if isinstance(node, ast.Tuple | ast.List) else [node]
    return [text for part in parts if (text := syntax.leading_text(part))]

"""Judges by its name what a call does to an object, to a module or to files. These tables are a guess.

A call that is wrongly run again can do harm, and one that is wrongly left out is named to the user. So a call counts
as a change to a module, or to an object whose result is used, only if its name is listed here.
"""

import ast
import dis
import re
import sys
import types
from typing import Literal

from ray_notebook.checkpoints.serializers.refusals import is_installed
from ray_notebook.checkpoints.settings.table import GROUPS
from ray_notebook.recovery.rebuilding.syntax import Use

Effect = Literal["changes", "may change", "reads", "unknown"]


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns.split()))


_IN_PLACE = _any_of(r"append extend insert remove clear update add discard sort reverse fill resize [a-z]\w*[a-z\d]_")
_CHANGING = _any_of(
    r"""(partial_)?fit\w* train eval step send seek read(lines?)? pop\w* setdefault quantize commit rollback
    (set|add|load|register|unregister|create|insert|install|remove|enable|disable)_\w+ register unregister create
    insert to_table to_view get_nowait"""
)
_READING = _any_of(
    r"""head tail info describe show display summary explain (plot|print|get|fetch|to|is|has|num|list|predict)(_\w+)?
    fetch\w+ df pl arrow numpy keys values items count sum mean min max std sample (value_counts|n?unique|tolist|item)
    (save|dump|export|write)\w* flush cursor table view parameters state_dict feature_\w+"""
)
# These hand work to something else, which would do it a second time.
_SENDING = _any_of("submit map map_unordered imap apply_async post request (up|down)load.* push_.+ send.+")
# What these make keeps its data outside the kernel.
_CLIENTS = _any_of(r"\w*(Client|Api|API|OpenAI) client resource Anthropic Redis SMTP\w* FTP socket Popen SummaryWriter")
_CONNECTS = _any_of(r"connect\w* create_engine (get|open|make|new|create)_(\w+_)?(conn|connection|db|database|engine)")
_SHOWING = _any_of("print display len type repr str help dir id isinstance")
_CHANGING_FIRST_ARGUMENT = _any_of(
    r"setattr delattr shuffle heappush heappop (remove_)?(weight|spectral)_norm register_parametrization [a-z]\w*[a-z]_"
)
_WRITING = _any_of(
    r"""save\w* dump to_(csv|parquet|pickle|feather|excel|hdf) write_\w+ tofile unlink rmtree rmdir copyfile copytree
    system run_line_magic run_cell_magic (Excel|Parquet|CSV|ORC|Video|TFRecord)Writer get_writer PdfPages"""
)
_OPENING = _any_of(r"open(_\w+)? \w*File \w*FileHandler memmap HDFStore Dataset")

_RUNS_SQL = _any_of("execute executemany executescript exec_driver_sql sql query")
_SQL_COMMENTS = re.compile(r"--.*|/\*.*?\*/")
_READING_SQL = re.compile(r"[\s(]*(select|from|with|show|describe|summarize|explain|values|pivot|copy \w+ to)\b", re.I)
_CHANGING_SQL = re.compile(r"(^|[;)])\s*(create|insert|update|delete|drop|alter|set|attach|load|install|use)\b", re.I)
_SESSION_SQL = re.compile(
    r"\s*(set|pragma|load|install|use|attach|create (or replace )?temp(orary)?)\b[^;]*;?\s*", re.I
)
_SESSION_METHODS = _any_of(r"(un)?register\w* create_(function|aggregate|collation) (load|install)_extension set_\w+")

_REGISTERING = _any_of(r"(un)?register\w* (un|monkey_?)?patch\w* \w+_patch add_type add_safe_globals")
_CONFIGURING = _any_of(
    r"""set set_\w+ set[A-Z]\w* use use_\w+ (en|dis)able\w* config(ure)?(_\w+)? init(iali[sz]e)?(_\w+)?
    setup\w* install\w* activate\w* pandas extension output_notebook load_extension login autolog"""
)
_SEEDING = _any_of(r"\w*seed\w* set_(rng_)?state")
# A restore brings back the options of these packages, and of the standard library, by itself.
_WITH_SAVED_OPTIONS = _any_of(
    "numpy pandas polars torch sklearn matplotlib seaborn plotly jax keras tensorflow ray IPython"
)
_OPTIONS = _any_of("environ path options rcParams backends config templates renderers root")
_OPTIONS_THAT_ARE_NOT_SAVED = _any_of("set_memory_growth set_visible_devices set_device set_sharing_strategy")


def on_object(use: Use, sql: str | None) -> Effect:
    """Say what a method call or an assignment does to the object at its root. `sql` is its first argument's text."""
    if use.call is None:
        return "changes"
    verb = use.verb
    if any(each.arg == "inplace" and getattr(each.value, "value", None) is True for each in use.call.keywords):
        return "changes"
    if _RUNS_SQL.fullmatch(verb):
        return "may change" if _changes_tables(verb, sql) else "reads"
    if use.is_statement and _IN_PLACE.fullmatch(verb) and "()" not in use.path:
        return "changes"
    if _CHANGING.fullmatch(verb) or (verb == "remote" and len(use.path) == 2):
        return "may change"
    if verb == "get" and not use.call.args:  # A queue's.
        return "may change"
    if _READING.fullmatch(verb):
        return "reads"
    is_plain = use.is_statement and use.path and "()" not in use.path
    return "may change" if is_plain and not _SENDING.fullmatch(verb) and verb != "remote" else "unknown"


def changed_arguments(use: Use) -> list[ast.expr]:
    """Return the arguments that a library's function is known to change."""
    if use.call is None:
        return []
    if use.verb == "to_sql":
        return [*use.call.args[1:2], *(each.value for each in use.call.keywords if each.arg == "con")]
    outputs = [each.value for each in use.call.keywords if each.arg == "out"]
    return outputs + use.call.args[:1] if _CHANGING_FIRST_ARGUMENT.fullmatch(use.verb) else outputs


def seeds(use: Use) -> bool:
    """Say whether a call seeds random generators."""
    return use.is_statement and "seed" in use.verb


def only_shows(use: Use) -> bool:
    """Say whether a call is one such as `print`, which leaves its arguments alone."""
    return not use.path and bool(_SHOWING.fullmatch(use.root))


def lasts_for_the_connection(use: Use, sql: str | None) -> bool:
    """Say whether a change to a connection ends with it, and so does not reach the file or the server behind it."""
    if use.call is None or _SESSION_METHODS.fullmatch(use.verb):
        return True
    return bool(_RUNS_SQL.fullmatch(use.verb) and sql and _SESSION_SQL.fullmatch(sql))


def opens_file(use: Use, first_argument: str | None, package: str | None) -> bool:
    """Say whether a call connects to a service or to a database that is not in memory, or opens a file to add to it."""
    if use.call is None or not _CONNECTS.fullmatch(use.verb):
        return use.call is not None and ("a" in _mode(use) or bool(_CLIENTS.fullmatch(use.verb)))
    options = [each for each in use.call.keywords if each.arg not in ("config", "check_same_thread", "isolation_level")]
    is_in_memory = first_argument is not None and (first_argument in ("", "sqlite://") or ":memory:" in first_argument)
    # Without arguments, DuckDB connects to memory. Any other module finds its database in its own code or settings.
    return bool(use.call.args or options or package not in (None, "", "duckdb")) and not is_in_memory


def writes_files(use: Use, sql: str | None) -> bool:
    """Say whether a call writes or deletes files, or runs a magic or a command that could."""
    if _RUNS_SQL.fullmatch(use.verb):
        return bool(sql and re.search(r"^\s*(attach|export)\b(?!\s+':memory:)|\bcopy\b.*\bto\b", sql, re.I | re.S))
    if (use.root, use.verb) in (("os", "remove"), ("os", "rename"), ("shutil", "move"), ("subprocess", "run")):
        return True
    return use.call is not None and (bool(_WRITING.fullmatch(use.verb)) or not set(_mode(use)).isdisjoint("wx"))


def package_of(value: object) -> str:
    """Return the package of a module, or of an imported class or function. For any other value it is ""."""
    if issubclass(type(value), types.ModuleType):
        module = object.__getattribute__(value, "__dict__").get("__name__")
    elif issubclass(type(value), type | types.FunctionType | types.BuiltinFunctionType):
        module = value.__module__
    else:
        return ""
    return module.partition(".")[0].lstrip("_") if type(module) is str and module != "__main__" else ""


def changes_tables_of_duckdb(use: Use, package: str, sql: str | None) -> bool:
    """Say whether a call changes the default connection of DuckDB."""
    if package != "duckdb" or use.call is None or "connect" in use.path:
        return False
    return _changes_tables("execute", sql) if _RUNS_SQL.fullmatch(use.verb) else bool(_CHANGING.fullmatch(use.verb))


def acts_on_module(use: Use, package: str, value: object) -> bool:
    """Say whether a use of the imported `value` changes something in its package that a restore does not bring back."""
    has_saved_options = _has_saved_options(package)
    if package == "ray_notebook" or "()" in use.path:
        return False
    if use.call is None:
        return not (has_saved_options and any(map(_OPTIONS.fullmatch, use.path)))
    if _SEEDING.fullmatch(use.verb):
        return False
    if _REGISTERING.fullmatch(use.verb) or _OPTIONS_THAT_ARE_NOT_SAVED.fullmatch(use.verb):
        return use.verb != "patch" or use.is_statement
    if has_saved_options or not use.is_statement:
        return False
    if _CONFIGURING.fullmatch(use.verb) or (package, use.verb) == ("nest_asyncio", "apply"):
        return True
    if len(use.path) > 1 and _IN_PLACE.fullmatch(use.verb) and not use.verb.endswith("_"):
        return True
    return not is_installed(package) and _keeps_state(value, use.path)


def may_act_on_module(use: Use, package: str, value: object) -> bool:
    """Say what `acts_on_module` does, but yes in case of doubt. It serves to name a statement, and not to run it."""
    if acts_on_module(use, package, value):
        return True
    if package == "ray_notebook" or _SEEDING.fullmatch(use.verb) or not (use.call is None or use.is_statement):
        return False
    if _has_saved_options(package):
        is_unsaved = package in sys.stdlib_module_names and all(group.module != package for group in GROUPS.values())
        return is_unsaved and use.verb.startswith("set") and len(use.path) < 2
    return on_object(use, None) != "reads"


def _has_saved_options(package: str) -> bool:
    return bool(_WITH_SAVED_OPTIONS.fullmatch(package)) or package in sys.stdlib_module_names


def _keeps_state(value: object, path: tuple[str, ...]) -> bool:
    """Say whether a function of the user's own module assigns a global, or changes a container that is one."""
    for attribute in path:
        value = vars(value).get(attribute) if type(value) is types.ModuleType else None
    if type(value) is not types.FunctionType:
        return False
    code = value.__code__
    operations = {step.opname for step in dis.get_instructions(code)}
    has_container = any(type(value.__globals__.get(name)) in (dict, list, set) for name in code.co_names)
    changes = "STORE_SUBSCR" in operations or any(map(_IN_PLACE.fullmatch, code.co_names))
    return "STORE_GLOBAL" in operations or (has_container and changes)


def _changes_tables(verb: str, sql: str | None) -> bool:
    if sql is None:
        return verb != "query"
    sql = _SQL_COMMENTS.sub("", sql)
    return bool(_CHANGING_SQL.search(sql)) or not (verb == "query" or _READING_SQL.match(sql))


def _mode(use: Use) -> str:
    """Return the mode with which a call opens a file, or ""."""
    if use.call is None or not _OPENING.fullmatch(use.verb):
        return ""
    given = [*use.call.args[:3], *(each.value for each in use.call.keywords if each.arg in ("mode", "flag"))]
    texts = [each.value for each in given if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    # `tarfile` has modes such as "w:gz", and "n" is how `shelve` and `dbm` say "w".
    modes = (re.fullmatch(r"([rwaxn])[bt+-]{0,2}([:|]\w*)?", text) for text in reversed(texts))
    return next((mode[1].replace("n", "w") for mode in modes if mode), "")

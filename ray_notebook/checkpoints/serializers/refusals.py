"""The objects that must not be saved even if they can be pickled, and the libraries whose code we rely on."""

import _thread
import copyreg
import dis
import functools
import io
import os
import socket
import subprocess
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ray_notebook.checkpoints import libraries

_T = TypeVar("_T")

CLOSED_FILE = "it is a closed file"
CREDENTIAL = "it looks like a credential, or holds one"

# The libraries whose objects our tests compare by behaviour, and which are known to load in a copy of the kernel.
TESTED_PACKAGES = sys.stdlib_module_names | {
    *("cloudpickle", "dateutil", "lightgbm", "matplotlib", "mpl_toolkits", "numpy", "pandas", "PIL"),
    *("polars", "pyarrow", "pytz", "ray", "ray_notebook", "scipy", "sklearn", "torch", "xgboost"),
}
# These are tested too, but once they have run, they wait in a copy of the kernel for threads that it lacks.
THREADED_PACKAGES = {"jax", "jaxlib", "keras", "tensorflow"}
PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
# Unlike `io.IOBase`, this is no abstract class, so asking about it runs no hook of the user's.
_FILE = io.IOBase.__mro__[1]
FINALIZER = "it has a finalizer, and a copy could clean up something that the original still uses"
_REFUSED: tuple[tuple[type | tuple[type, ...], str], ...] = (
    (socket.socket, "a socket cannot be saved"),
    (type(os.environ), "os.environ may hold credentials"),
    ((types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType), "a generator cannot be saved"),
    ((_thread.LockType, type(threading.RLock())), "a lock cannot be saved"),
    ((threading.Thread, subprocess.Popen), "a thread or process cannot be saved"),
    (weakref.finalize, FINALIZER),
)


def per_class(judge: Callable[[type], _T]) -> Callable[[type], _T]:
    """Cache a function of a class by the id of the class, because a metaclass can make a class unhashable."""
    verdicts: dict[int, tuple[weakref.ref[type], _T]] = {}

    @functools.wraps(judge)
    def remembered(kind: type) -> _T:
        known = verdicts.get(id(kind))
        if known is None or known[0]() is not kind:
            known = verdicts[id(kind)] = weakref.ref(kind), judge(kind)
        return known[1]

    return remembered


def or_else(default: _T) -> Callable[[Callable[[Any], _T]], Callable[[Any], _T]]:
    """Guard a question that a value can make fail. Pickling it will then fail too, and cost that value alone."""

    def guard(question: Callable[[Any], _T]) -> Callable[[Any], _T]:
        @functools.wraps(question)
        def guarded(value: Any) -> _T:
            try:
                return question(value)
            except Exception:
                return default

        return guarded

    return guard


@or_else("object")
def type_name(value: object) -> str:
    """Return the name of the type of `value`."""
    return type(value).__name__


class Refused(Exception):
    """A value is not to be saved. The message says why."""


class Unprepared(Refused):
    """The kernel had to prepare a part of this value, and has not. It will, and then save again."""


class NoRoom(Refused):
    """A value does not fit in the disk budget."""


@or_else("")
@per_class
def refusal(kind: type) -> str:
    """Return why no instance of `kind` is saved, or "" if they are."""
    for refused, reason in _REFUSED:
        if issubclass(kind, refused):
            return reason
    if issubclass(kind, _FILE) and not issubclass(kind, io.BytesIO | io.StringIO):
        return "an open file cannot be saved"
    for support, name in libraries.supported_bases(kind):
        if name in support.unsaved:
            return support.unsaved[name]
        if name in support.reducers:  # The reducer has dealt with any finalizer.
            return ""
    for base in kind.__mro__:
        if (package_of(base), base.__name__) == ("ipywidgets", "Widget"):
            return "a widget lives in the browser too, and cannot be saved"
        if (package_of(base), base.__name__) in (("tempfile", "_TemporaryFileWrapper"), ("numpy", "NpzFile")):
            return "an open file cannot be saved"
        if (package_of(base), base.__name__) == ("ray", "ObjectRefGenerator"):
            return "a generator's task is not submitted again; keep the refs that it has yielded"
        if package_of(base) == "tqdm":
            return "a progress bar cannot be saved"
        if _finalizer_acts(base):
            return FINALIZER
    return ""


@or_else(True)
@per_class
def is_foreign(kind: type) -> bool:
    """Say whether saving or loading an instance runs code from outside the libraries that we test."""
    return package_of(kind) not in THREADED_PACKAGES and any(
        # Each enum class has copies of the methods of `Enum`.
        hook in vars(base) and getattr(vars(base)[hook], "__module__", None) != "enum"
        for base in kind.__mro__
        if package_of(base) not in TESTED_PACKAGES and package_of(base) not in THREADED_PACKAGES
        for hook in (*PICKLE_HOOKS, "__new__")
    )


def finalized_ids() -> set[int]:
    """Return the ids of the objects for which `weakref.finalize` will call code outside those libraries."""
    registry = getattr(weakref.finalize, "_registry", {})
    tested = TESTED_PACKAGES - sys.stdlib_module_names
    targets = ((info.weakref(), info.func) for info in list(registry.values()))
    return {
        id(target)
        for target, function in targets
        if target is not None and package_of(type(target)) not in tested and not _frees_a_copy(target, function)
    }


def _frees_a_copy(target: object, function: object) -> bool:
    """Say whether a finalizer is from a library that has also taught `target` to pickle, and so expects copies."""
    package = str(function.__module__).partition(".")[0] if type(function) is types.FunctionType else ""
    return is_installed(package) and any(
        package_of(base) == package and not vars(base).keys().isdisjoint(PICKLE_HOOKS) for base in type(target).__mro__
    )


def is_installed(module: str) -> bool:
    """Say whether a loaded module is part of an installed library, rather than of Python or of the user's own code."""
    if module == "__main__":  # A cell's. In a trial load, the module of that name is our own, installed program.
        return False
    attributes = getattr(sys.modules.get(module.partition(".")[0]), "__dict__", {})
    return "-packages" in str(attributes.get("__file__") or attributes.get("__path__"))


@or_else(True)
@per_class
def has_own_pickling(kind: type) -> bool:
    """Say whether instances are pickled or loaded by some code of their class, which may drop a part of them."""
    hooks = (*PICKLE_HOOKS, "__getattr__", "__getnewargs__", "__getnewargs_ex__")
    return kind in copyreg.dispatch_table or any(hook in vars(base) for base in kind.__mro__[:-1] for hook in hooks)


@or_else(False)
def is_in_use(value: object) -> bool:
    """Say whether `value` is an open file, a running generator, a DMatrix or the like, which nobody can save."""
    kind = type(value)
    is_known = package_of(kind) in sys.stdlib_module_names or libraries.support_for(package_of(kind)).unsaved
    return bool(is_known and refusal(kind)) and not finished(value)


@or_else("")
def finished(value: Any) -> str:
    """Return why `value` is not saved if it has served its purpose, as a closed file has, and otherwise ""."""
    kind = type(value)
    package = package_of(kind)
    if package == "tqdm":
        return "it is a finished progress bar" if vars(value).get("disable") or _is_full(vars(value)) else ""
    if package == "h5py" and kind.__name__ in ("File", "Group", "Dataset"):
        return "" if value else CLOSED_FILE
    if package == "numpy" and kind.__name__ == "NpzFile":
        return "" if value.zip else CLOSED_FILE
    if package not in sys.stdlib_module_names or issubclass(kind, io.BytesIO | io.StringIO):
        return ""
    if issubclass(kind, _FILE) or kind.__name__ == "_TemporaryFileWrapper":
        return CLOSED_FILE if value.closed else ""
    is_over = _IS_OVER.get(kind.__name__)
    return "it has finished, or was closed" if is_over and is_over(value) else ""


def _is_full(bar: dict[str, Any]) -> bool:
    return bool(bar.get("total") and bar.get("n", 0) >= bar["total"])


def _connection_is_closed(connection: Any) -> bool:
    try:
        return connection.total_changes < 0  # type: ignore[no-any-return]
    except Exception as error:
        return "closed" in str(error)


# By the name of a class of the standard library: whether an instance has served its purpose.
_IS_OVER: dict[str, Callable[[Any], object]] = {
    "generator": lambda value: value.gi_frame is None,
    "socket": lambda value: value.fileno() < 0,
    "Thread": lambda value: value.ident is not None and value.ident not in sys._current_frames(),
    "Popen": lambda value: value.returncode is not None,
    "TemporaryDirectory": lambda value: not value._finalizer.alive,
    "ThreadPoolExecutor": lambda value: value._shutdown,
    "ProcessPoolExecutor": lambda value: value._shutdown_thread,
    "Pool": lambda value: value._state != "RUN",
    "ZipFile": lambda value: value.fp is None,
    "TarFile": lambda value: value.closed,
    "mmap": lambda value: value.closed,
    "Connection": _connection_is_closed,
    # These are left over from `with open(...) as f: reader = csv.reader(f)`.
    **dict.fromkeys(("reader", "writer", "DictReader", "DictWriter"), lambda value: "csv" in type(value).__module__),
}


def is_cython_function(kind: type) -> bool:
    """Say whether `kind` is the type of Cython's functions."""
    return kind.__name__ in ("cython_function_or_method", "fused_cython_function")


def package_of(kind: type) -> str:
    """Return the top-level package that defines `kind`."""
    # Cython's functions are stored by name, like built-in ones.
    return "builtins" if is_cython_function(kind) else str(kind.__module__).partition(".")[0]


def _finalizer_acts(kind: type) -> bool:
    code = getattr(vars(kind).get("__del__"), "__code__", None)
    if code is None or package_of(kind) in TESTED_PACKAGES - sys.stdlib_module_names:
        return False
    # A library that teaches a class to pickle has thought about copies, and only frees their memory.
    if package_of(kind) != "__main__" and any(hook in vars(kind) for hook in PICKLE_HOOKS):
        return False
    calls = any(step.opname.startswith("CALL") for step in dis.get_instructions(code))
    return calls and set(code.co_names) != {"print"}

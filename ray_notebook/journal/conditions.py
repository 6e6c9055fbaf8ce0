"""Collects the conditions under which a result may be reused, and checks them. They are stored as JSON."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from ray_notebook.journal import stamps, surroundings
from ray_notebook.journal.accounting import Account
from ray_notebook.journal.activity import Activity, Sight, Watcher
from ray_notebook.journal.counters import Io
from ray_notebook.journal.stamps import FileState, Unaccounted

_MAX_EARLIER_FILES = 256
# These libraries read up to so many bytes of /proc and /sys in native code: once in a process, and in each call.
_READ_ABOUT_THE_MACHINE = {"polars": (2**20, 2**16), "torch": (2**16, 0), "pyarrow": (2**18, 0)}
# These talk to servers in native code, which shows neither in Python's sockets nor in the counts of bytes.
_NATIVE_CLIENTS = frozenset(
    {"psycopg", "psycopg2", "MySQLdb", "mariadb", "pyodbc", "pymssql", "oracledb", "connectorx", "adbc_driver_manager"}
    | {"pycurl", "confluent_kafka", "pyarrow.flight"}
)


class EarlierReads:
    """The files that earlier calls of one function read in this worker.

    A function may keep what it has read in a cache. That shows when a later call reads fewer files than an earlier one.
    """

    def __init__(self) -> None:
        self._by_count: dict[int, dict[str, FileState | None]] = {}

    def add(self, sights: Mapping[str, Sight]) -> None:
        """Note the files of a call that has ended."""
        if read := inputs(sights):
            known = self._by_count.setdefault(len(read), {})
            for path in list(read)[: max(0, _MAX_EARLIER_FILES - len(known))]:
                known.setdefault(path, read[path])

    def perhaps_kept(self, sights: Mapping[str, Sight]) -> dict[str, FileState | None]:
        """Return the files that the call with these sights may have used without reading them."""
        own = len(inputs(sights))
        return {path: state for count, read in self._by_count.items() if count > own for path, state in read.items()}


def inputs(sights: Mapping[str, Sight]) -> dict[str, FileState | None]:
    """Return the files that a call has read and not changed, each in the state in which it was read."""
    return {
        path: sight.first
        for path, sight in list(sights.items())
        if sight.opens and sight.first and not sight.first.is_folder and sight.hows <= {"read", "name", "probe"}
    }


class Conditions:
    """Makes and checks the conditions of one worker's calls."""

    def __init__(self, watcher: Watcher, started_ns: int, set_variables: Collection[str]) -> None:
        self._watcher = watcher
        self._variables = surroundings.Variables(set_variables)
        self._modules = surroundings.UserModules(watcher.imported_at, started_ns)
        self._first_uses_left = set(_READ_ABOUT_THE_MACHINE)

    def bytes_of(self, activity: Activity) -> Io:
        """Return the bytes that a call has read and written, beyond those that are excused."""
        return self._watcher.counters.settled_since(activity.start).plus(activity.excused, -1)

    def of_call(
        self, activity: Activity, unexplained: Io, texts: Collection[str], earlier: EarlierReads, duration_s: float
    ) -> dict[str, Any]:
        """Return the conditions of a call that has ended. Raises `Unaccounted` if some of its bytes have no file."""
        if any(client in sys.modules for client in _NATIVE_CLIENTS):
            raise Unaccounted("its worker has loaded a library that talks to servers")
        account = Account(unexplained, activity.started_ns, duration_s)
        account.add_touched(activity.sights)
        account.add_named(texts)
        if max(account.unexplained) > 0:
            account.guess(texts, list(self._watcher.logs), self._most_about_the_machine())
        if account.unexplained.written > 0:
            raise Unaccounted("it seems to write to a file that its arguments do not name")
        if account.unexplained.read > 0 and not self._is_about_the_machine(account.unexplained.read):
            raise Unaccounted("it seems to read a file that its arguments do not name")
        account.add_earlier(earlier.perhaps_kept(activity.sights))
        return self._completed(account, activity, texts)

    def so_far(self, activity: Activity, texts: Collection[str]) -> dict[str, Any]:
        """Return some conditions of a running call, by which a later call can tell that waiting is of no use."""
        account = Account(Io(), activity.started_ns, 1)
        # A file that went to native code may be about to be written.
        read = {path: sight for path, sight in list(activity.sights.items()) if "name" not in sight.hows}
        account.add_earlier(inputs(read))
        return self._completed(account, activity, texts)

    def hold(self, conditions: Mapping[str, Any]) -> bool:
        """Return whether conditions hold in this worker now."""
        return (
            self._variables.match(conditions["variables"])
            and surroundings.are_found_at(conditions["modules"])
            and all(map(stamps.holds, conditions["files"]))
        )

    def _completed(self, account: Account, activity: Activity, texts: Collection[str]) -> dict[str, Any]:
        used = self._modules.used_by(texts, activity.started_ns)
        account.add_earlier(self._modules.states(used))
        for package in used:
            account.add_earlier(self._watcher.read_by_imports.get(package, {}))
        return {
            "variables": self._variables.describe(self._watcher.variables_read.copy()),
            "modules": surroundings.origins(used),
            "files": list(account.stamps.values()),
        }

    def _most_about_the_machine(self) -> int:
        sizes = ((name, *each) for name, each in _READ_ABOUT_THE_MACHINE.items() if name in sys.modules)
        return sum(always + (once if name in self._first_uses_left else 0) for name, once, always in sizes)

    def _is_about_the_machine(self, size: float) -> bool:
        """Return whether the libraries that are loaded can have read this many bytes to learn about the machine."""
        loaded = _READ_ABOUT_THE_MACHINE.keys() & sys.modules.keys()
        size -= sum(_READ_ABOUT_THE_MACHINE[library][1] for library in loaded)
        for library in sorted(loaded & self._first_uses_left, key=_READ_ABOUT_THE_MACHINE.__getitem__):
            if size > 0:
                size -= _READ_ABOUT_THE_MACHINE[library][0]
                self._first_uses_left.remove(library)
        return size <= 0

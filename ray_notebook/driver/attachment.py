"""Connects this process to one cluster, disconnects it when Ray dies, and replaces `ray.init` and `ray.shutdown`.

This module imports Ray, so import it only where that is allowed.
"""

import atexit
import copy
import faulthandler
import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol

import ray

from ray_notebook.cluster import control, environment, launch
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.driver import arguments
from ray_notebook.driver.following import Follower
from ray_notebook.driver.guard import Guard, install_interrupt
from ray_notebook.driver.log_filter import without_info_lines
from ray_notebook.engine import connection, context_numbers, store_views
from ray_notebook.engine.train import hooks as train_hooks
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import held_sources, stack_agent, tools_path
from ray_notebook.host.network import LOOPBACK
from ray_notebook.host.patches import Patches
from ray_notebook.host.suppressed import logged
from ray_notebook.journal.offers import imports_folder

_RECONNECT_S = 120

_log = logging.getLogger(__name__)


class Listener(Protocol):
    """The object that an `Attachment` tells when its connection begins and ends."""

    def disconnecting(self) -> None:
        """React to the connection being about to end. The guard's thread may be the caller."""

    def connected(self, *, again: bool) -> None:
        """React to a new connection. `again` is true if this process was connected to some Ray before."""


class Attachment:
    """This process's connection to a cluster, with the patches to Ray that keep it connected and safe.

    `state` is `apart` when it is not connected, `lost` when Ray went away under it, and `elsewhere` when the user
    gave `ray.init` the address of another Ray.
    """

    def __init__(self, record: ClusterRecord, listener: Listener, *, has_cells: bool) -> None:
        self.record = record
        self.job_id: str | None = None
        self.state: Literal["apart", "connected", "lost", "elsewhere"] = "apart"
        self.defaults: dict[str, Any] = {}
        """The arguments of every connection, unless a `ray.init` call gives others."""
        self._listener = listener
        self._has_cells = has_cells
        self._lock = threading.RLock()
        self.arguments: dict[str, Any] = {}
        """The arguments that the present connection gave to `ray.init`."""
        self._context: Any = None
        self._guard: Guard | None = None
        self._follower: Follower | None = None
        self._connected_before = False
        self._stock_init, self._stock_shutdown = ray.init, ray.shutdown
        self._exports, self._patches = Patches(), Patches()
        held_sources.hold()
        self._patches.on_undo(connection.reload_config)
        connection.replace_entry_points(self._patches, self._replacement_init(), self._replacement_shutdown())
        connection.before_each_call(self._patches, self._before_call)
        connection.around_blocking_calls(self._patches, self._explaining, self._raise_if_lost)
        connection.around_worker_output(self._patches, self._forwarding)
        context_numbers.around_submissions(self._patches, self)
        store_views.track(self._patches)
        train_hooks.install(self._patches)
        install_interrupt(self._patches, self._interrupt)
        atexit.register(self._at_exit)
        self._patches.on_undo(lambda: atexit.unregister(self._at_exit))

    def is_lost(self) -> bool:
        """Return whether Ray went away while this process was connected, and it has not connected since."""
        guard = self._guard
        return self.state == "lost" or (guard is not None and guard.is_lost())

    def connect(self, record: ClusterRecord, given: Mapping[str, Any] | None = None) -> None:
        """Connect to `record`'s Ray with these arguments. A connection that already matches is kept."""
        with self._lock:
            same_ray = self.state == "connected" and record.head == self.record.head and not self.is_lost()
            wanted = {**self.defaults, **self.arguments, **(given or {})}
            if same_ray and _same(wanted, self.arguments):
                self.record = record
                return
            _require_same_versions(record)
            _validate(wanted)
            previous = self.arguments if same_ray else None
            self.disconnect()
            try:
                self._connect(record, wanted)
            except Exception:
                if previous is not None:  # such as a working_dir that does not exist
                    self._connect(record, previous)
                raise

    def reconnect(self, progress: Callable[[str], None] = lambda phase: None) -> None:
        """Connect to whichever Ray the cluster has now, waiting for one that is restarting."""
        self.connect(self._running_record(progress))

    def disconnect(self) -> None:
        """Disconnect from Ray, or wait for the guard if it is already doing so. The patches stay in place."""
        with self._lock:
            guard = self._guard
            try:
                if guard is None or guard.cancel():
                    self._leave()
            finally:
                if guard is not None:
                    guard.close()
                    self._guard = None
                    self.state = "lost" if guard.is_lost() else "apart"
                elif self.state == "elsewhere":
                    self.state = "apart"

    def close(self) -> None:
        """Disconnect and undo every change to this process."""
        with self._patches, self._exports:
            if self.state != "elsewhere":
                self.disconnect()

    def why_lost(self, wait_s: float = 2) -> str:
        """Return one sentence on what happened to the Ray that this process was connected to."""
        deadline = time.monotonic() + wait_s
        record = self.record.refreshed()
        while record.state == "running" and record.head == self.record.head and time.monotonic() < deadline:
            time.sleep(0.02)  # the guard hears of a death before the supervisor has written it down
            record = record.refreshed()
        unexplained = record.state == "running" and record.head == self.record.head
        reason = None if unexplained else record.last_loss
        return f"Ray went away in the cluster {record.name!r}: {reason or 'its processes died'}."

    def before_submission(self, earlier: bytes) -> tuple[str, bytes]:
        """Connect if need be, and return the number and description of the context for a new task or actor."""
        if self._follower is None and self.state != "elsewhere":
            self._before_call()
        follower = self._follower
        return follower.context(earlier) if follower else ("", b"")

    def after_submission(self, definition: Any) -> None:
        """Say so if the remote function or actor class that has just been called is out of date in Ray."""
        if follower := self._follower:
            follower.after_submission(definition)

    def _connect(self, record: ClusterRecord, wanted: dict[str, Any]) -> None:
        assert record.address is not None
        # Ray 2.52 to 2.61 block for minutes, and ignore interrupts, when they connect to a dead or frozen GCS.
        if fault := control.call_head(record, "fault", timeout_s=15, wait_s=0, check=True)["fault"]:
            raise RayNotebookError(f"Ray in {record.name!r} is going down: {fault}. Run %ray_start again.")
        # Ray's own error would advise turning the token off. The supervisor is about to write it again.
        if not record.external and not (record.token_file and record.token_file.exists()):
            raise RayNotebookError(
                f"The token of {record.name!r} was deleted. Run %ray_start again, after %ray_stop if this lasts."
            )
        self._exports.undo()
        self._exports.environment(environment.for_drivers(record))
        if environment.needs_tools(record):
            tools_path.add(self._exports)
        connection.follow_environment(self._exports)
        guard = Guard(record, self._leave_lost)
        before, self.state = self.state, "apart"
        try:
            self._exports.keep_variable("PYTHONBREAKPOINT")  # Ray points it at its own debugger
            self._context = _quietly(self._stock_init, record, wanted)
            self.job_id = connection.job_id()
        except BaseException:
            guard.cancel()
            self._stock_shutdown()
            guard.close()
            self.state = before
            raise
        self.record, self.arguments, self._guard, self.state = record, wanted, guard, "connected"
        self._follower = Follower(record, self.job_id)
        self._follower.publisher.publish()
        guard.start()
        self._exports.on_undo(stack_agent.start(record.in_temp(control.HEAD_SOCKET).parent))
        again, self._connected_before = self._connected_before, True
        self._listener.connected(again=again)

    def _running_record(self, progress: Callable[[str], None]) -> ClusterRecord:
        record = self.record.refreshed()
        if not self.is_lost() and record.state == "running" and record.head and record.head.alive():
            return record
        control.call(record, "ping", timeout_s=8)  # only a supervisor that answers is worth waiting for
        return launch.wait_until_running(record, _RECONNECT_S, progress, other_than=self.record.head)

    def _leave(self) -> None:
        self._follower = None
        if ray.is_initialized():
            if self.job_id is None:  # a connection that is not ours, whose refs are just as stale afterwards
                connection.job_id()
            self._connected_before = True
            try:
                self._listener.disconnecting()
            finally:  # also after an interrupt, since the guard no longer protects this connection
                connection.disconnect(self._stock_shutdown)
                self.job_id = None
                # Ray has just removed the handlers of fatal signals. Only after this does `enable` put them back.
                faulthandler.disable()

    def _leave_lost(self) -> None:
        _log.debug("Ray went away, so this process disconnects")
        self.state = "lost"
        self._leave()
        connection.fail_futures(self._lost_error)

    def _at_exit(self) -> None:
        # Ray's own exit handler, which runs after this one, disconnects.
        if self._guard is not None and not self._guard.cancel():
            self._guard.close()

    def _raise_if_lost(self) -> None:
        if self.is_lost():
            raise self._lost_error()

    def _before_call(self) -> None:
        self._raise_if_lost()
        if (follower := self._follower) is not None:
            follower.publisher.publish()
        elif not ray.is_initialized() and self.state != "connected":
            self.reconnect()

    def _lost_error(self) -> RayNotebookError:
        cause = self.why_lost()
        record = self.record.refreshed()
        if record.is_active and record.is_supervised():
            step = "The next cell attaches to it again" if self._has_cells else "ray.init() attaches to it again"
            return RayNotebookError(f"{cause} Your variables are safe, and Ray is being restarted. {step}.")
        return RayNotebookError(f"{cause} Your variables are safe. Run %ray_start to start it again.")

    def _interrupt(self) -> None:
        if self.is_lost():
            raise _RayLost(self._lost_error)

    def _explaining(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def explained(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            try:
                return call(*args, **kwargs)
            except (KeyboardInterrupt, SystemExit, ray.exceptions.RayError):
                if self.is_lost():
                    raise self._lost_error() from None
                raise

        return explained

    def _forwarding(self, show: Callable[..., None]) -> Callable[..., None]:
        def forward(*args: Any, **kwargs: Any) -> None:
            if self.is_lost():  # A dying Ray prints its logs here. Our error gives the cause in one line.
                return
            # ipykernel 6.29 sends all that a thread prints to the cell that started the thread.
            for stream in (sys.stdout, sys.stderr):
                for table in ("_thread_to_parent_header", "_thread_to_parent"):
                    getattr(stream, table, {}).pop(threading.get_ident(), None)
            show(*args, **kwargs)

        return forward

    def _replacement_init(self) -> Callable[..., Any]:
        @functools.wraps(self._stock_init)
        def init(address: str | None = None, **given: Any) -> Any:
            with self._lock:
                if self.state == "elsewhere" and ray.is_initialized():
                    return self._stock_init(address, **given)
                if not arguments.names_cluster(address, self.record):
                    return self._init_elsewhere(address, given)
                record = self._running_record(lambda phase: None)
                call = arguments.split(given, record, self._stock_init)
                if call.notice:
                    print(call.notice, file=sys.stderr)
                self.connect(record, call.arguments)
                return self._context

        return init

    def _init_elsewhere(self, address: str | None, given: dict[str, Any]) -> Any:
        self.disconnect()
        self._exports.undo()
        if str(address).startswith((f"{LOOPBACK}:", "localhost:")):
            # Ray 2.52 to 2.61 would use this machine's outside address, where a loopback cluster does not listen.
            self._exports.environment(environment.LOOPBACK_ONLY)
            connection.follow_environment(self._exports)
        connection.reload_config()
        self.state = "elsewhere"
        return self._stock_init(address, **given)

    def _replacement_shutdown(self) -> Callable[..., Any]:
        @functools.wraps(self._stock_shutdown)
        def shutdown(*args: Any, **kwargs: Any) -> None:
            self.disconnect()
            self.arguments = {}

        return shutdown


class _RayLost(KeyboardInterrupt):
    """The error for a lost Ray, raised as a KeyboardInterrupt but shown as a RayNotebookError.

    In Ray 2.52 to 2.61 only a KeyboardInterrupt gets out of a wait in C++ and past the libraries' retries.
    """

    def __init__(self, explain: Callable[[], RayNotebookError]) -> None:
        self._explain = explain

    def __str__(self) -> str:
        return str(self._explain())

    def _render_traceback_(self) -> list[str]:
        return self._explain()._render_traceback_()


def _quietly(init: Callable[..., Any], record: ClusterRecord, wanted: Mapping[str, Any]) -> Any:
    """Connect without Ray's two lines about connecting, and at the log level that was asked for."""
    with without_info_lines("ray._private.worker"), Patches() as patches:
        if not record.external and imports_folder(record).exists():  # The head process gives workers their path.
            connection.leave_out_working_folder(patches)
        # Ray writes into a runtime environment and a job config, and we may need ours again.
        return connection.connect(init, str(record.address), _copied(dict(wanted)), guarded=True)


def _copied(value: Any) -> Any:
    """Copy nested dicts, lists and job configs. A deep copy would fail on the modules in `py_modules`."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, ray.job_config.JobConfig):
        value = copy.copy(value)
        vars(value).update(_copied(vars(value)))
    return [_copied(item) for item in value] if isinstance(value, list) else value


def _validate(wanted: Mapping[str, Any]) -> None:
    """Raise for a bad runtime environment before the old connection is ended."""
    if isinstance(wanted.get("runtime_env"), dict):
        # These may hold modules and functions, which Ray checks only after it has uploaded them.
        uploaded = ("py_modules", "worker_process_setup_hook")
        ray.runtime_env.RuntimeEnv(**{k: _copied(v) for k, v in wanted["runtime_env"].items() if k not in uploaded})


def _same(wanted: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    usual = {"log_to_driver": True, "configure_logging": True, "runtime_env": {}}
    with logged(_log, "comparing the arguments of ray.init"):  # a user's value may compare in any way
        return bool({**usual, **wanted} == {**usual, **current})
    return False


def _require_same_versions(record: ClusterRecord) -> None:
    here = f"Ray {ray.__version__} on Python {sys.version.split()[0]}"
    there = f"Ray {record.ray_version} on Python {record.python_version}"
    if here != there:
        raise RayNotebookError(
            f"The cluster {record.name!r} runs {there}, and this process has {here}. Restart the kernel so that "
            "it has what is installed now, then run %ray_restart so that the cluster has it too."
        )

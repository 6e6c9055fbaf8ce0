"""The session, which owns everything that this package adds to a user's process.

That is the attachment to a cluster and, in IPython, the cell events, the saving of variables and the live card.
"""

import contextlib
import importlib
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ray_notebook.api.reporting import Reporter
from ray_notebook.cluster import control
from ray_notebook.cluster.options import StartOptions
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.collector import collection_paused
from ray_notebook.host.patches import Patches
from ray_notebook.host.processes import ProcessId
from ray_notebook.host.shell import current_shell
from ray_notebook.host.suppressed import log_error, logged
from ray_notebook.recovery.cell_events import CellEvents, CellListener
from ray_notebook.recovery.services import KernelParts, KernelService

if TYPE_CHECKING:
    from ray_notebook.driver.attachment import Attachment
    from ray_notebook.recovery.autosave import Autosave, NameChoices

_log = logging.getLogger(__name__)

_Service = TypeVar("_Service", bound=KernelService)

_session: "Session | None" = None


def of_this_process() -> "Session":
    """Return this process's session, and create it if there is none. A new session changes nothing by itself."""
    global _session
    if _session is None or _session.process.pid != os.getpid():
        _session = Session()
    return _session


def current() -> "Session | None":
    """Return this process's session between `start` and `stop`, or else None. Its cluster may be down."""
    own = _session
    return own if own is not None and own.process.pid == os.getpid() and own.is_started else None


def import_saving() -> None:
    """Import the code that a kernel's session needs, for a caller that has time to spare."""
    if current_shell() is not None:
        with collection_paused():
            for name in ("api.services", "recovery.autosave", "checkpoints.checkpointer", "checks"):
                importlib.import_module(f"ray_notebook.{name}")


class SessionView(CellListener):
    """The base class of a front's live view, which the session tells about cells and closes at its end."""

    def close(self) -> None:
        """Stop the view."""


class Session:
    """One process's use of a cluster, and the only owner of its IPython events.

    Before a cell, it first attaches to Ray again if Ray was restarted. Then it calls the autosave, the services and
    the view. After a cell the order is the same, so that nothing delays a save.
    """

    def __init__(self, choices: "NameChoices | None" = None) -> None:
        self.process = ProcessId.current()
        self.autosave: Autosave | None = None
        self.services: list[KernelService] = []
        self.view: SessionView | None = None
        self._last_connected_to: ClusterRecord | None = None
        self.options: dict[str, Any] = {}
        """The driver's options that this process has been given so far."""
        self._wanted: ClusterRecord | None = None
        self._started_at = 0.0
        self._choices = choices
        self._events: CellEvents | None = None
        self._registered_with: ProcessId | None = None
        self._attachment: Attachment | None = None
        self._loss_told = False
        self._patches = Patches()

    @property
    def is_started(self) -> bool:
        """Whether a cluster has been asked for. It need not have started."""
        return self._wanted is not None

    @property
    def record(self) -> ClusterRecord:
        """The cluster as it was when this process last connected, or else the one that was last asked for."""
        if self._attachment is not None:
            return self._attachment.record
        assert self._wanted is not None
        return self._wanted

    @property
    def job_id(self) -> str | None:
        """The Ray job id of the present connection."""
        return self._attachment.job_id if self._attachment else None

    @property
    def arguments(self) -> dict[str, Any]:
        """What this process's connection gave to `ray.init`, such as its namespace and runtime environment."""
        return {**self._attachment.defaults, **self._attachment.arguments} if self._attachment else {}

    def start(self, record: ClusterRecord) -> None:
        """Note which cluster this process wants. The first call also installs the guard against Ray Serve."""
        if not self.is_started:
            from ray_notebook.checks import ServeGuard

            self._started_at = time.time()
            serve_guard = ServeGuard()
            serve_guard.install()
            self._patches.on_undo(serve_guard.uninstall)
        self._wanted = record

    def cell_events(self, shell: Any) -> CellEvents:
        """Return the kernel's cell events. The first call registers them, and starts the kernel's log."""
        if self._events is None:
            from ray_notebook.recovery import kernel_log

            kernel_log.start(shell)
            self._events = CellEvents(shell, self._listeners, self._reattach_if_lost)
        return self._events

    def lost_head(self) -> ProcessId | None:
        """Return the head process whose Ray this process has seen die. The record may not say so yet."""
        return self.record.head if self._attachment and self._attachment.is_lost() else None

    def configure_saving(self, options: StartOptions) -> None:
        """Start or change the saving of variables, and the services. Outside IPython this does nothing."""
        shell = current_shell()
        if shell is None:
            return
        from ray_notebook.api.services import SERVICES
        from ray_notebook.recovery.autosave import Autosave, NameChoices, SaveSettings
        from ray_notebook.recovery.runs import root_of

        if self.autosave is None:
            self._choices = self._choices or NameChoices()
            events = self.cell_events(shell)
            self.autosave = Autosave(shell, events, self._choices, self.services, on_new_run=self._register)
            kernel = KernelParts(
                shell, events, self.autosave, lambda: self.record, lambda: self.job_id, self._started_at
            )
            self.services += [kind(kernel) for kind in SERVICES]
        self.autosave.configure(
            SaveSettings(root_of(options.state_dir or None), not options.no_state, options.keep_actors)
        )
        self._tell_services("apply the options", lambda service: service.configure(options))

    def save_before_cell(self, last_number: int | None) -> None:
        """Save the variables after a start that no cell made, as if the cell `last_number` had left them."""
        if self.autosave is not None:
            self.autosave.last_cell_number = last_number
        for listener in self._listeners():
            with logged(_log, "saving before the first cell"):
                listener.after_idle_change()

    def service(self, kind: type[_Service]) -> _Service | None:
        """Return this kernel's service of one class, or None before `%ray_start` and outside IPython."""
        return next((service for service in self.services if isinstance(service, kind)), None)

    def attach(self, record: ClusterRecord, options: StartOptions, asked: set[str], reporter: Reporter) -> None:
        """Connect to a running cluster. `asked` names the options that this very call gave."""
        import ray

        from ray_notebook.driver.attachment import Attachment

        if self._attachment is None:
            self._attachment = Attachment(record, self, has_cells=self._events is not None)
        attachment = self._attachment
        if ray.is_initialized() and attachment.state in ("apart", "elsewhere"):
            reporter.say("Leaving the Ray that ray.init() gave this kernel. Its tasks and actors end with it.")
        if attachment.is_lost() and not self._loss_told:
            reporter.say(attachment.why_lost(0))
        if record.id != attachment.record.id:
            self._tell_supervisor("detach")
        defaults = {"namespace": options.namespace, "runtime_env": options.runtime_env}
        defaults = {name: value for name, value in defaults.items() if value is not None}
        previous, attachment.defaults = attachment.defaults, defaults
        reporter.end_progress()
        try:
            attachment.connect(record, {name: value for name, value in defaults.items() if name in asked})
        except Exception as error:
            attachment.defaults = previous
            if isinstance(error, RayNotebookError) or not asked & defaults.keys():
                raise
            raise RayNotebookError(f"Ray refused the runtime environment or namespace: {error}") from None
        self.options |= {name: value for name, value in defaults.items() if name in asked}
        self._register()

    def disconnect(self) -> None:
        """Disconnect from Ray, and go on saving."""
        if self._attachment is not None:
            self._attachment.disconnect()

    def close(self) -> None:
        """Undo every change to this process. What the user has kept off the disk stays off it at the next start."""
        global _session
        _session = Session(self._choices)
        autosave, self.autosave = self.autosave, None
        with self._patches, contextlib.ExitStack() as steps:  # An interrupt in one step must not skip the rest.
            if self.view is not None:
                steps.callback(self.view.close)
            if self._attachment is not None:
                steps.callback(self._attachment.close)
            steps.callback(self._tell_supervisor, "detach")
            if self._events is not None:
                self._events.close()
            if autosave is not None:
                steps.callback(autosave.close)
            self._tell_services("stop keeping running work", lambda service: service.close())

    def disconnecting(self) -> None:
        """Handle the coming end of the connection to Ray. The guard's thread may call this."""
        autosave = self.autosave
        if autosave is not None:
            autosave.ray_disconnecting()
            self._tell_services("prepare to leave Ray", lambda service: service.ray_disconnecting())

    def connected(self, *, again: bool) -> None:
        """Handle a new connection to Ray. With `again`, bring back the object refs of the one before."""
        before, self._last_connected_to = self._last_connected_to, self.record
        died = before is not None and self.record.ray_died_since(before)
        self._loss_told = False
        self._register()
        if self.autosave is not None:
            self.autosave.ray_connected()
            self._tell_services("keep running work through a crash", lambda each: each.ray_connected(ray_died=died))
            news = self.autosave.ray_reconnected() if again else None
            if news:
                print(news, file=sys.stderr)

    def _listeners(self) -> list[CellListener]:
        return [listener for listener in (self.autosave, *self.services, self.view) if listener is not None]

    def _tell_services(self, doing: str, call: Callable[[KernelService], None]) -> None:
        for service in self.services:
            with service.kernel.events.faults.catching(doing):
                call(service)

    def _register(self) -> None:
        if self._attachment is not None:
            identity = self.autosave.identity() if self.autosave else None
            self._tell_supervisor("attach", job_id=self.job_id, identity=identity)

    def _tell_supervisor(self, op: str, **params: Any) -> None:
        if not self.is_started:
            return
        # Ray works without a supervisor, and the next %ray_start brings a new one.
        with logged(_log, f"sending {op} to the supervisor", RayNotebookError):
            record = self.record.refreshed()
            self._registered_with = record.supervisor
            control.call(record, op, process=self.process.to_dict(), **params)

    def _reattach_if_lost(self) -> None:
        attachment = self._attachment
        if attachment is None:
            return
        if not attachment.is_lost():
            if self._registered_with and not self._registered_with.alive():
                self._register()  # A new supervisor may have adopted Ray.
            return
        reporter = Reporter()
        told, self._loss_told = self._loss_told, True
        try:
            if not told:
                print(attachment.why_lost(), file=sys.stderr)
            elif not self._has_new_ray():
                return
            attachment.reconnect(reporter.progress)
            reporter.end_progress()
            print("Ray is back, and this kernel is attached again.", file=sys.stderr)
        except KeyboardInterrupt:
            reporter.end_progress()
            print("Stopped waiting for Ray. Run %ray_start to attach again.", file=sys.stderr)
        except Exception as error:
            reporter.end_progress()
            log_error(_log, "attaching to Ray again", error)
            if not told:
                print(error, file=sys.stderr)

    def _has_new_ray(self) -> bool:
        record = self.record.refreshed()
        return record.state == "running" and record.head != self.record.head

"""Reports what a slow command is doing."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ray_notebook.host.progress import ProgressLine

if TYPE_CHECKING:
    from ray_notebook.recovery.report import Recovery

_QUIET_WAIT_S = 2.0


class Reporter:
    """Prints progress and messages as plain text. A front may override any of it."""

    def __init__(self) -> None:
        self._line: ProgressLine | None = None

    def progress(self, phase: str) -> None:
        """Keep one line up to date, once the wait is long enough to notice. This may be called often."""
        self._line = self._line or ProgressLine(after_s=0.3)
        if sys.stdout.isatty() or "ipykernel" in sys.modules:
            self._line.show(f"{phase} ({self._line.elapsed_s:.0f} s)")

    @contextlib.contextmanager
    def waiting(self, phase: str) -> Iterator[None]:
        """Show `phase` on the progress line if the block takes long, for a call that reports no progress itself."""
        done = threading.Event()

        def keep_showing() -> None:
            while not done.wait(_QUIET_WAIT_S / 4):
                self.progress(phase)

        self.end_progress()
        self._line = ProgressLine(after_s=_QUIET_WAIT_S)
        thread = threading.Thread(target=keep_showing, name="ray-notebook-progress", daemon=True)
        with contextlib.ExitStack() as ending:
            ending.callback(self.end_progress)
            with contextlib.suppress(RuntimeError):  # No more threads are allowed. The work matters more than its line.
                thread.start()
                ending.callback(thread.join)
            ending.callback(done.set)
            yield

    def end_progress(self) -> None:
        """Erase the progress line."""
        if self._line is not None:
            self._line.clear()
        self._line = None

    def say(self, text: str) -> None:
        """Print a message in place of the progress line."""
        self.end_progress()
        print(text, flush=True)

    def prepare(self) -> None:
        """Get ready to show results. A start calls this when it has nothing to do but wait for Ray."""

    def recovered(self, recovery: "Recovery") -> None:
        """Show how the last kernel ended, and what was restored."""
        self.say(recovery.text())

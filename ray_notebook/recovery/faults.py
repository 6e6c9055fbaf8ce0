"""Tells the user about our own faults without letting them reach a cell as an exception."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import TextIO

from ray_notebook.host.suppressed import log_error
from ray_notebook.host.text import printable

_log = logging.getLogger(__name__)


def tell(message: str, stream: TextIO | None = None) -> None:
    """Print one notice under the running cell."""
    print(f"ray-notebook: {printable(message, escape=True)}", file=stream or sys.stderr)


class FaultReporter:
    """Turns errors into notices. It logs every error, and prints each distinct message once."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def tell_once(self, message: str) -> None:
        """Print a notice, unless it has been printed before."""
        if message not in self._told:
            self._told.add(message)
            tell(message)

    @contextlib.contextmanager
    def catching(self, doing: str) -> Iterator[None]:
        """Catch and report any error in the block. `doing` completes "Could not ..."."""
        try:
            yield
        except Exception as error:
            log_error(_log, f"trying to {doing}", error)
            self.tell_once(f"Could not {doing}: {type(error).__name__}: {error}")

"""Runs a click command as a magic."""

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click
from IPython.core.error import UsageError

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook import commands
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.commands.base import CONTEXT_SETTINGS, Front
from ray_notebook.commands.words import normalise
from ray_notebook.ipython.arguments import split
from ray_notebook.recovery import kernel_log

if TYPE_CHECKING:
    from ray_notebook.recovery.report import Recovery


class KernelFront(Front):
    """The front for IPython, which draws cards where the terminal's front prints text."""

    in_kernel = True

    def __init__(self, shell: Any, cell: str | None) -> None:
        super().__init__()
        self.shell = shell
        self.cell = cell
        """The body of a cell magic."""

    def prepare(self) -> None:
        """Import the code that draws the cards."""
        for name in ("live", "recovery_card"):
            importlib.import_module(f"ray_notebook.ipython.{name}")

    def recovered(self, recovery: "Recovery") -> None:
        """Show the report on the last kernel as a card."""
        from ray_notebook.ipython.recovery_card import show

        self.end_progress()
        show(recovery)

    def attached(self, record: ClusterRecord) -> None:
        """Start following the cluster that this kernel has attached to."""
        from ray_notebook.ipython import live

        live.follow(self.shell, record)

    def show(self, record: ClusterRecord) -> None:
        """Show the cluster's card in the running cell."""
        from ray_notebook.ipython import live

        self.end_progress()
        live.show(record)


def run(shell: Any, verb: str, line: str, cell: str | None, namespace: Mapping[str, Any]) -> None:
    """Split a magic's line into words, and run the command for `verb` with them."""
    __tracebackhide__ = True
    name = f"{'%' if cell is None else '%%'}ray_{verb}"
    kernel_log.start(shell)
    command = commands.load(verb)
    words = normalise(split(line, namespace))
    try:
        with command.make_context(name, words, obj=KernelFront(shell, cell), **CONTEXT_SETTINGS) as context:
            command.invoke(context)
    except click.exceptions.Exit:
        pass
    except click.ClickException as error:
        raise UsageError(f"{error.format_message()} See {name} --help.") from None

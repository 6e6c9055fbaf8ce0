"""Registers the magics. Each loads its command on first use, so that `%load_ext` costs next to nothing."""

from collections import ChainMap
from collections.abc import Callable
from typing import Any

from IPython.core.magic import needs_local_scope, no_var_expand

from ray_notebook.commands import CELL_VERBS, MAGIC_VERBS


def register(shell: Any) -> None:
    """Register one magic for each verb."""
    for verb, summary in MAGIC_VERBS.items():
        shell.register_magic_function(_magic(shell, verb, summary), "line", f"ray_{verb}")
    for verb, summary in CELL_VERBS.items():
        shell.register_magic_function(_magic(shell, verb, summary), "cell", f"ray_{verb}")


def _magic(shell: Any, verb: str, summary: str) -> Callable[..., None]:
    def magic(line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> None:
        __tracebackhide__ = True
        from ray_notebook.host.platform import require_supported

        require_supported()
        from ray_notebook.ipython.run_magic import run

        # A copy would keep every variable alive during a restore, and afterwards in the traceback of an error.
        run(shell, verb, line, cell, ChainMap(local_ns or {}, shell.user_ns))

    magic.__name__ = magic.__qualname__ = f"ray_{verb}"
    magic.__doc__ = (
        f"{summary}\n\n`--help` lists the options. A value may be written as `$name` or "
        "`{expression}`, and the line may end with a `# comment`."
    )
    marked: Callable[..., None] = no_var_expand(needs_local_scope(magic))
    return marked

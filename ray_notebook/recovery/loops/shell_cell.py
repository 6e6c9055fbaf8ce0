"""Gives one IPython cell its save points, and runs the rest of a cell that is resumed.

Two methods of the shell are wrapped while a cell runs. `transform_ast` gives us the cell's statements, after every
transformer of the user's. `run_code` is called for each statement, so the points between statements need no change
to the code. Each wrapper has returned before the user's code runs, so neither appears in a traceback.
"""

import ast
import asyncio
import contextlib
import inspect
import threading
from collections.abc import Callable, Coroutine, Iterator
from types import CodeType
from typing import Any

from ray_notebook.errors import RayNotebookError
from ray_notebook.host.patches import Patches
from ray_notebook.recovery.cell_syntax import magic_of
from ray_notebook.recovery.faults import FaultReporter
from ray_notebook.recovery.loops.cell_code import CellCode
from ray_notebook.recovery.loops.resuming import Resumption
from ray_notebook.recovery.loops.save_points import Place, is_future_import
from ray_notebook.recovery.loops.saver import CellSaver, SaveTarget

# The cell magics that run their body once, in the notebook's namespace, and whether they compile it as one piece.
_TRANSPARENT_MAGICS = {"time": True, "capture": False}


class ShellCell:
    """Follows the cell `source`, which the shell is about to parse. With `resumption`, only the rest of it runs."""

    def __init__(
        self, shell: Any, source: str, target: SaveTarget, faults: FaultReporter, resumption: Resumption | None = None
    ) -> None:
        self.saver: CellSaver | None = None
        self._shell, self._source, self._target, self._faults = shell, source, target, faults
        self._resumption = resumption
        self._thread = threading.current_thread()
        self._header: list[str] = []
        self._is_one_piece = False
        self._places: Iterator[Place | None] = iter(())
        self._file: str | None = None
        self._parsing, self._running = Patches(), Patches()
        transform = shell.transform_ast
        self._parsing.attribute(shell, "transform_ast", lambda tree: self._transform(transform(tree)))

    def stop(self) -> None:
        """Make no more saves, and give the shell its methods back. The cell may go on."""
        self._parsing.undo()
        self._running.undo()
        if self.saver is not None:
            self.saver.stop()

    def close(self) -> None:
        """Undo every change. The cell has ended."""
        self.stop()
        if self.saver is not None:
            self.saver.close()

    def run(self) -> None:
        """Run the cell as IPython would, but inside the present one, which gets its output and its errors."""
        __tracebackhide__ = True
        shell = self._shell
        python = shell.transform_cell(self._source)
        file = shell.compile.cache(python, shell.displayhook.prompt_count, raw_code=self._source)
        statements = shell.transform_ast(shell.compile.ast_parse(python, filename=file)).body
        shows_last = shell.ast_node_interactivity != "none" and not self._source.rstrip().endswith(";")
        with contextlib.closing(_OwnEventLoop()) as event_loop:
            for statement in statements:
                is_shown = shows_last and statement is statements[-1] and isinstance(statement, ast.Expr)
                is_shown |= shell.ast_node_interactivity == "all"
                module = ast.Interactive([statement]) if is_shown else ast.Module([statement], [])
                with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
                    code = shell.compile(module, file, "single" if is_shown else "exec")
                self._before_statement(code)
                result = eval(code, shell.user_global_ns, shell.user_ns)
                if code.co_flags & inspect.CO_COROUTINE:
                    event_loop.run(result)

    def _transform(self, tree: Any) -> Any:
        if threading.current_thread() is not self._thread:
            return tree
        magic = magic_of(tree.body[0]) if len(tree.body) == 1 else None
        if magic and magic.body is not None and magic.name in _TRANSPARENT_MAGICS:
            self._header.append(f"%%{magic.name} {magic.line}".rstrip())
            self._is_one_piece = _TRANSPARENT_MAGICS[magic.name]
            return tree
        self._parsing.undo()
        resumption, self._resumption = self._resumption, None
        if resumption is not None:
            if len(tree.body) != resumption.saved.position.statements:
                raise RayNotebookError(
                    "The cell was not resumed, because this kernel turns its text into other statements than the "
                    "crashed one did. Load the IPython extensions that were in use then, and resume again."
                )
            self._add_save_points(tree, resumption.place, resumption.start(self._target.namespace))
        elif len(tree.body) > 1 or any(isinstance(each, ast.For | ast.While) for each in tree.body):
            with self._faults.catching("prepare to save this cell while it runs"):
                self._add_save_points(tree, Place(0), None)
        return tree

    def _add_save_points(self, tree: ast.Module, start: Place, iterator: Iterator[Any] | None) -> None:
        statements = tree.body
        self.saver = CellSaver(CellCode(self._source, statements, tuple(self._header)), self._target)
        tree.body = self.saver.statements_to_run(start, iterator, between_statements=self._is_one_piece)
        if not self._is_one_piece:
            first = sum(map(is_future_import, statements[: start.statement])) + 1
            self._places = iter([*[None] * first, *map(Place, range(start.statement + 1, len(statements)))])
            self._running.attribute(self._shell, "run_code", self._wrapped(self._shell.run_code))

    def _wrapped(self, run_code: Callable[..., Any]) -> Callable[..., Any]:
        def run_after_save_point(code: CodeType, *arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            self._before_statement(code)
            return run_code(code, *arguments, **options)

        return run_after_save_point

    def _before_statement(self, code: CodeType) -> None:
        """Pass a save point, unless the statement belongs to a cell that runs inside or beside this one."""
        __tracebackhide__ = True
        if self.saver is None or self._is_one_piece or threading.current_thread() is not self._thread:
            return
        self._file = self._file or code.co_filename
        if code.co_filename == self._file and (place := next(self._places, None)):
            self.saver.at_save_point(place)


class _OwnEventLoop:
    """Runs the statements that await. A kernel's event loop cannot, because it is busy with the present cell."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def run(self, statement: Coroutine[Any, Any, Any]) -> None:
        """Run one statement to its end."""
        __tracebackhide__ = True
        with _outside_any_event_loop():
            self._runner.run(statement)

    def close(self) -> None:
        """End the tasks that the statements have left."""
        with _outside_any_event_loop():
            self._runner.close()


@contextlib.contextmanager
def _outside_any_event_loop() -> Iterator[None]:
    busy = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(busy)

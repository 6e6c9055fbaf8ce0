"""This module passes a job's output on as it arrives, at a rate that a notebook can display."""

import codecs
import sys
import time
from collections.abc import Callable
from typing import Any

from ray_notebook.host.shell import current_shell
from ray_notebook.host.units import format_size
from ray_notebook.runner import displays, log
from ray_notebook.runner.displays import Display
from ray_notebook.runner.records import JobRecord

# Megabytes of text freeze a browser. After the first burst, a cell gets a piece every ten seconds.
_BURST_CHARS = 500_000
_PIECE_CHARS = 10_000
_LINE_CHARS = 200
_CHARS_PER_S = 1_000

_FASTEST_S = 0.02
_SLOWEST_S = 0.25

Write = Callable[[str | Display], None]


class Tail:
    """A reader of a job's log that passes new output to `write`. If `limited`, it skips ahead in a flood."""

    def __init__(self, job: JobRecord, offset: int, write: Write, *, limited: bool) -> None:
        self._job, self._offset, self._write, self._limited = job, offset, write, limited
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._allowance: float = _BURST_CHARS
        self._counted_at = time.monotonic()
        self._mid_line = False
        self._unfinished = ""

    def advance(self, *, last: bool = False) -> bool:
        """Pass on what is new in the log, and return whether there was any. `last` marks the final call."""
        now = time.monotonic()
        self._allowance = min(_BURST_CHARS, self._allowance + (now - self._counted_at) * _CHARS_PER_S)
        self._counted_at = now
        if self._limited and self._allowance < _PIECE_CHARS and not last:
            return False
        data, self._offset = log.read(self._job.folder, self._offset)
        text, self._unfinished = displays.split_unfinished(self._unfinished + self._decoder.decode(data, last))
        for piece in displays.pieces(self._job.folder, text):
            self._pass_on(piece)
        if last and self._mid_line:
            self._write("\n")
        return bool(data)

    def _pass_on(self, piece: str | Display) -> None:
        if isinstance(piece, str) and self._limited:
            piece = self._within_allowance(log.tidy(piece, colours=True))
        if piece:
            self._mid_line = isinstance(piece, str) and not piece.endswith("\n")
            self._write(piece)

    def _within_allowance(self, text: str) -> str:
        # Of the texts between the displays in one flood, only the first few get a whole piece.
        room = max(int(self._allowance), _PIECE_CHARS if self._allowance > -_BURST_CHARS else _LINE_CHARS)
        if len(text) > room:
            kept = text[-room:].partition("\n")[2] or text[-room:]
            skipped = format_size(len(text) - len(kept))
            text = f"\n[{skipped} skipped here; see %ray_jobs logs {self._job.name}]\n{kept}"
        # A line that is redrawn takes no more room.
        self._allowance -= len(text) if "\n" in text or "\r" not in text else 0
        return text


def follow(job: JobRecord, tail: Tail | None, give_up: Callable[[], bool]) -> JobRecord:
    """Poll the job and advance `tail` until the job ends or `give_up` returns true. Return its latest record."""
    delay_s = _FASTEST_S
    while True:
        job = job.refreshed()
        if job.is_active and give_up():
            return job
        news = tail is not None and tail.advance(last=not job.is_active)
        if not job.is_active:
            return job
        delay_s = _FASTEST_S * 5 if news else min(delay_s * 1.03, _SLOWEST_S)
        time.sleep(delay_s)


def write_here(output: str | Display) -> None:
    """Add text or a display to the running cell at once. Outside a kernel, a display is printed as text."""
    shell = current_shell()
    if isinstance(output, str) or not hasattr(shell, "kernel"):
        print(output if isinstance(output, str) else output.text(), end="", flush=True)
    elif output.kind == "clear_output":
        shell.display_pub.clear_output(**output.content)
    else:
        shell.display_pub.publish(**output.content, update=output.kind == "update_display_data")


def replay(job: JobRecord, lines: int) -> str:
    """Show the last `lines` lines of a job's output in the running cell, with its displays. Return what was read."""
    offset = log.start_of_last(job.folder, lines, log.SEGMENT_BYTES)
    text = log.read(job.folder, offset)[0].decode(errors="replace")
    for piece in displays.pieces(job.folder, text):
        write_here(log.tidy(piece, colours=False).replace("\r", "") if isinstance(piece, str) else piece)
    if text and not text.endswith(("\n", "\x07")):
        write_here("\n")
    return text


def writer_to_running_cell(shell: Any) -> Write | None:
    """Return a function with which any thread can add output to this cell, even after it has ended.

    It sends the message itself, because ipykernel 6 and 7 differ in which cell a thread's `print` goes to. Returns
    None outside a kernel.
    """
    kernel = getattr(shell, "kernel", None)
    if kernel is None:
        return None
    request = kernel.get_parent("shell")
    sys.stdout.flush()

    def write(output: str | Display) -> None:
        message = Display("stream", {"name": "stdout", "text": output}) if isinstance(output, str) else output
        kernel.session.send(kernel.iopub_socket, message.kind, message.content, parent=request)

    return write

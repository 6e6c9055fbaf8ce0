"""Parses the Python stack in faulthandler's log, and keeps the part that a user wrote or called."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

_MAX_LOG_BYTES = 256 * 1024
_MAX_FRAMES = 20
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}) in (.*)$', re.MULTILINE)
_CELL_FILE = re.compile(r"ipykernel_\d+/\d+\.py$|<?ipython-input-|<restored-cell-")
_INSTALL_FOLDER = re.compile(r"^.*/(?:site-packages|dist-packages|lib/python3\.\d+)/")


@dataclass(frozen=True)
class Frame:
    """One frame of a crashed kernel's stack. Only a frame of the cell that was running has `code`."""

    file: str
    line: int
    function: str
    code: str = ""

    @property
    def in_cell(self) -> bool:
        """Whether the frame's code was written in a cell."""
        return bool(_CELL_FILE.search(self.file))

    def text(self, running_cell: str) -> str:
        """Return the frame as one line, in which the running cell is called `running_cell`."""
        where = running_cell if self.code else "a cell" if self.in_cell else _INSTALL_FOLDER.sub("", self.file)
        place = f"{where}, line {self.line}"
        function = "" if self.function.startswith(("<module>", "<cell line")) else f", in {self.function}"
        return place + function + (f": {self.code}" if self.code else "")


def read_log(path: Path) -> str:
    """Return the start of a fault log, or "" if it cannot be read."""
    try:
        with path.open("rb") as file:
            return file.read(_MAX_LOG_BYTES).decode(errors="replace")
    except OSError:
        return ""


def parse(log: str, cell_source: str) -> tuple[Frame, ...]:
    """Return the frames of the thread that took the signal, outermost first."""
    _, found, rest = log.partition("Current thread ")
    # A native thread has no Python stack. The main thread, which comes last, then says what was going on.
    section = rest if found else log.rpartition("Thread 0x")[2]
    matches = _FRAME.findall(section.partition("\n\n")[0])
    frames = [Frame(file, int(line), function) for file, line, function in reversed(matches)]
    first = next((index for index, frame in enumerate(frames) if frame.in_cell), None)
    if first is None:
        # An idle kernel's own event loop tells nothing.
        return tuple(frames[-_MAX_FRAMES:]) if found else ()
    outermost, lines = frames[first], cell_source.split("\n")
    # Past faulthandler's depth limit, the outermost frame shown may belong to some other cell.
    is_running_cell = outermost.function.startswith(("<module>", "<cell line"))
    frames = [
        replace(frame, code=lines[frame.line - 1].strip()[:200])
        if is_running_cell and frame.file == outermost.file and 0 < frame.line <= len(lines)
        else frame
        for frame in frames[first:]
    ]
    return tuple(frames if len(frames) <= _MAX_FRAMES else [frames[0], *frames[1 - _MAX_FRAMES :]])

"""The facts about a kernel's notebook that each of its runs records."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from ray_notebook.host.processes import ProcessId
from ray_notebook.recovery.notebook_file import NotebookFile, is_same_notebook

VSCODE_NAME = "__vsc_ipynb_file__"
"""The variable in which VS Code names the notebook, just after the kernel has started."""

FrontEnd = Literal["vscode", "batch"]


@dataclass(frozen=True)
class Notebook:
    """The facts by which a later kernel recognises the runs of the same notebook."""

    directory: str
    """The working folder when saving began."""
    connection_file: str | None = None
    """Jupyter keeps this across restarts of one kernel, and across renames. None in a terminal."""
    path: str | None = None
    service: str | None = None
    file: NotebookFile | None = None
    """None if the notebook is not a file on this machine."""
    front_end: FrontEnd | None = None
    """None for Jupyter's own front ends, for those of Kaggle and Colab, and in a terminal."""
    launcher: ProcessId | None = None
    """The process that launched the kernel, which is usually the Jupyter server."""
    launched_at: float | None = None
    fixed_key: str | None = None
    """The key that the notebook had earlier, which outlasts the facts that it came from."""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Return what `asdict` stored. Release 0.1 stored only the first four fields."""

        def text(name: str) -> Any:
            return None if data.get(name) is None else str(data[name])

        return cls(
            str(data["directory"]),
            text("connection_file"),
            text("path"),
            text("service"),
            file=NotebookFile.from_json(data.get("file")),
            front_end=text("front_end"),
            launcher=ProcessId.from_dict(data["launcher"]) if data.get("launcher") else None,
            launched_at=float(data["launched_at"]) if data.get("launched_at") else None,
            fixed_key=text("fixed_key"),
        )

    @property
    def kernel_id(self) -> str | None:
        """Jupyter's id of the kernel, or None in a terminal."""
        return self.connection_file and Path(self.connection_file).stem.removeprefix("kernel-")

    @property
    def label(self) -> str:
        """A short name to show to the user."""
        if self.path:
            return Path(self.path).name
        if self.service and self.front_end is None:
            return f"{self.service.capitalize()} notebook"
        kind = "batch run" if self.front_end == "batch" else "kernel"
        return f"{kind} {self.kernel_id[:8]}" if self.kernel_id else "terminal IPython"

    @property
    def machines_notebook(self) -> str | None:
        """The name of the notebook that Kaggle or Colab made this machine for, or None if this is not that one.

        Other notebooks reach such a machine through VS Code or a batch run, and on Colab as sessions of another name.
        """
        if self.service is None or self.front_end is not None:
            return None
        return f"{self.service}:{self.path}" if self.service == "colab" and self.path else self.service

    @property
    def key(self) -> str:
        """A folder name that the runs of one notebook share. Its batch runs have another, and so displace no work."""
        if self.fixed_key:
            return self.fixed_key
        file = self.file and f"{self.file.inode}:{self.file.born_ns or self.path}"
        text = self.machines_notebook or file or self.path or self.connection_file or self.directory
        return hashlib.sha256(os.fsencode(f"batch:{text}" if self.front_end == "batch" else text)).hexdigest()[:16]

    def is_at(self, path: str) -> bool:
        """Return whether the file at `path` is this notebook now. If there is no file, whether it was there."""
        return is_same_notebook(path, NotebookFile.at(path), self.path, self.file)

    def present_path(self) -> str | None:
        """Return its path after any rename within its folder, or None if another notebook has taken its place."""
        if self.path is None or self.file is None:
            return self.path
        if os.path.exists(self.path) and self.is_at(self.path):
            return self.path
        return self.file.find_in(os.path.dirname(self.path)) or (None if os.path.exists(self.path) else self.path)


def working_folder() -> str:
    """Return the working folder, or "" if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return ""

"""Lets a process go on importing our modules as they were, after an upgrade has changed or removed their files."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import CodeType

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def hold() -> None:
    """Keep the source of each module of ours that is not imported yet, until the process ends. This is done once."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Loader(importlib.machinery.SourceFileLoader):
    """A loader of one held source, which neither reads nor writes cached bytecode."""

    source = b""

    def get_code(self, fullname: str) -> CodeType:
        """Compile the held source."""
        return self.source_to_code(self.source, self.path)


class _Finder:
    """An import finder that steps in only for a module whose file no longer has the held source."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[str, bytes]] = {}
        for folder, subfolders, files in os.walk(_PACKAGE):
            subfolders[:] = set(subfolders) - {"__pycache__", "labextension"}
            package = "ray_notebook" + folder.removeprefix(_PACKAGE).replace(os.sep, ".")
            for file in files:
                name, path = f"{package}.{file[:-3]}".removesuffix(".__init__"), os.path.join(folder, file)
                if file.endswith(".py") and name not in sys.modules and (source := _read(path)) is not None:
                    self._held[name] = path, source

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Return a spec for the held source if the file has changed. A reload, which has a `target`, gets the file."""
        if name not in self._held or target is not None:
            return None
        file, source = self._held[name]
        if _read(file) == source:
            return None
        loader = _Loader(name, file)
        loader.source = source
        return importlib.util.spec_from_file_location(name, file, loader=loader)


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return None

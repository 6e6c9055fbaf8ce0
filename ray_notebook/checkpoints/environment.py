"""What cells change besides variables: the import path and the working folder. Also the versions in use."""

import contextlib
import importlib
import os
import sys
from collections.abc import Collection
from typing import Any

from ray_notebook.checkpoints import settings


def python_version() -> str:
    """Return the major and minor version, which bytecode depends on."""
    return "{}.{}".format(*sys.version_info)


def describe(modules: Collection[str], dotted: Collection[str]) -> dict[str, Any]:
    """Return what a checkpoint records of this process beside its variables."""
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    installed = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    described = {
        "python": python_version(),
        "versions": {package: version for package in packages if (version := _version(package))},
        "submodules": sorted(name for name in dotted if name in sys.modules),
        "path": [
            [place == 0 or not any(str(p).startswith(installed) for p in sys.path[:place]), folder]
            for place, folder in enumerate(sys.path)
            if isinstance(folder, str) and not folder.startswith(installed)
        ],
    }
    with contextlib.suppress(OSError):
        described["folder"] = os.getcwd()
    return described


def enter(environment: dict[str, Any], *, change_folder: bool, keep_folder: bool = False) -> list[str]:
    """Bring back the import path, the working folder and the settings that loading needs. Returns notes.

    With `keep_folder`, a note names the saved working folder, and the present one stays.
    """
    notes = settings.prepare_loading(environment, tell=not change_folder)
    same_python = environment.get("python") == python_version()
    missing = [
        (first, folder)
        for first, folder in environment.get("path", ())
        if folder not in sys.path and (same_python or "-packages" not in folder)
    ]
    sys.path[:0] = [folder for first, folder in missing if first]
    sys.path += [folder for first, folder in missing if not first]
    importlib.invalidate_caches()
    folder = environment.get("folder")
    try:
        if change_folder and folder and not os.path.samefile(folder, "."):
            if keep_folder:
                notes.append(f"The working folder is left as this kernel has set it. It was {folder}.")
            else:
                os.chdir(folder)
                notes.append(f"The working folder is {folder} again.")
    except OSError as error:
        notes.append(f"The working folder was {folder}, which cannot be entered now: {error.strerror}.")
    return notes


def submodules(environment: dict[str, Any], modules: Collection[str]) -> list[str]:
    """Return the submodules of these packages that cells used."""
    return [name for name in environment.get("submodules", ()) if name.partition(".")[0] in modules]


def version_notes(environment: dict[str, Any]) -> list[str]:
    """Return a sentence about the libraries whose versions have changed since the save, if any have."""
    changes = [
        f"{package} {then} (now {now})"
        for package, then in sorted(environment.get("versions", {}).items())
        if (now := _version(package) or _installed_version(package)) and now != then
    ]
    if environment.get("python") != python_version():
        changes.insert(0, f"Python {environment.get('python')} (now {python_version()})")
    return [f"This was saved with {', '.join(changes)}. Check what came back."] if changes else []


def _version(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    return str(version) if isinstance(version, str) else None


def _installed_version(package: str) -> str | None:
    from importlib import metadata

    try:
        return None if package in sys.modules else metadata.version(package)
    except metadata.PackageNotFoundError:
        return None

"""Trial loads: loading a saved value in another process, to learn beforehand how a restore would change it.

The first value of each kind is tried after its checkpoint has been committed. Values of the libraries that we test are
tried in a copy of the kernel, which has them imported. Any other, and any that fails there, is tried in a new Python,
as a restore would meet it. A trial sees no GPU, runs no finalizer, and can write only in a temporary folder.
"""

import gc
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray_notebook.checkpoints import environment
from ray_notebook.checkpoints.isolation import mappings, process_copy, watchdog
from ray_notebook.checkpoints.isolation.watchdog import Died, ProgressBoard
from ray_notebook.checkpoints.load.loader import Loader
from ray_notebook.checkpoints.load.trial_guard import TrialGuard
from ray_notebook.checkpoints.reports import Progress
from ray_notebook.checkpoints.serializers import definitions, refusals
from ray_notebook.checkpoints.storage import manifest, verdicts
from ray_notebook.checkpoints.storage.manifest import Checkpoint
from ray_notebook.checkpoints.storage.verdicts import Verdict
from ray_notebook.host import trust
from ray_notebook.host.files import expect_own_files, expects_own_files, file_lock, is_locked
from ray_notebook.host.limits import memory_usage
from ray_notebook.host.python import module_command, with_our_imports
from ray_notebook.host.suppressed import log_error

_SPARE_BYTES = 1 << 30
_FLOOR_BYTES = 400 << 20
_REFERENCE_BYTES = 200  # An entry that only names a part of another is smaller than this.
_IMPORTS_S = 180
_SHORT_OF_MEMORY = Verdict(skipped="memory was short")
_UNTRUSTED = Verdict(skipped="another user can write its files")
_ONLY_OWN_FILES = "only-own-files"  # In a request: the new Python must refuse other users' files, as the kernel does.

_log = logging.getLogger(__name__)


def start(folder: Path, hang_s: float) -> None:
    """Make the trials that the newest checkpoint lacks, in a process that outlives the writer which calls this."""
    if not is_locked(folder / verdicts.LOCK):
        process_copy.start_copy(lambda _: _make_missing(folder, hang_s, fork=True), object_store=False)


def finish(folder: Path, hang_s: float, progress: Progress | None, *, fork: bool) -> None:
    """Return once every kind of value in the newest checkpoint has a verdict, unless that cannot be written."""
    while is_locked(folder / verdicts.LOCK):
        if progress:
            progress("Checking that new kinds of value can be restored", 0, 0)
        time.sleep(0.02)
    checkpoint = manifest.newest(folder)
    if checkpoint and _untried(folder, checkpoint):
        _from_the_kernel(lambda in_copy: _make_missing(folder, hang_s, fork=in_copy), fork)


def rule_out(folder: Path, checkpoint: Checkpoint, names: list[str], hang_s: float) -> dict[str, str]:
    """Return why any of these entries must not be loaded in the kernel: its trial has crashed or hung."""

    def deaths(_: bool) -> dict[str, str]:
        in_copy = [name for name in names if refusals.THREADED_PACKAGES.isdisjoint(_packages(checkpoint, name))]
        found = _try(folder, checkpoint, names, hang_s, in_copy)
        return {name: result["died"] for name, result in found.items() if "died" in result}

    can_try = process_copy.can_copy() and _fits(checkpoint, names)
    return dict(_from_the_kernel(deaths, fork=True) or {}) if can_try else {}


def _from_the_kernel(work: Callable[[bool], Any], fork: bool) -> Any:
    """Run `work` in a copy, where the processes that it starts are hidden from the user's code, if there can be one."""
    try:
        return watchdog.run_in_copy(lambda: work(True)) if fork and process_copy.can_copy() else work(False)
    except (Died, OSError, RuntimeError, process_copy.CopiesKeepBlocking) as error:
        log_error(_log, "making trial loads", error)
        return None


def _untried(folder: Path, checkpoint: Checkpoint) -> dict[str, str]:
    """Return, for each kind of value that has no verdict, its smallest variable."""
    entries = {name: checkpoint.entries[name] for name in checkpoint.names()}
    tried = (name for name, entry in entries.items() if entry.trial and not entry.reason)
    names = {entries[name].trial: name for name in sorted(tried, key=lambda name: -entries[name].size())}
    return {key: name for key, name in names.items() if verdicts.read(folder, key) is None}


def _make_missing(folder: Path, hang_s: float, *, fork: bool) -> None:
    seen: set[str] = set()
    with file_lock(folder / verdicts.LOCK) as held:
        while held and (checkpoint := manifest.newest(folder)):
            untried = {key: name for key, name in _untried(folder, checkpoint).items() if key not in seen}
            if not untried:
                return
            if not trust.is_trusted(folder):
                for key in untried:
                    verdicts.write(folder, key, _UNTRUSTED)
                return
            seen |= untried.keys()
            names = [name for name in untried.values() if _fits(checkpoint, [name])]
            in_copy = [name for name in names if fork and _is_of_tested_libraries(checkpoint, name)]
            found = _try(folder, checkpoint, names, hang_s, in_copy)
            for key, name in untried.items():
                if verdict := _verdict(found[name]) if name in found else _SHORT_OF_MEMORY:
                    verdicts.write(folder, key, verdict)


def _verdict(result: dict[str, Any]) -> Verdict | None:
    if result.get("replaced"):  # A later save has deleted its files. The trial after that save decides.
        return None
    if result.get("skipped"):
        return Verdict(skipped=result["skipped"])
    if failure := result.get("died") or result.get("failed"):
        return Verdict([f"{verdicts.FAILED}: in a trial, {failure}. Keep the cell that makes it."])
    return Verdict(result["caveats"])


def _fits(checkpoint: Checkpoint, names: list[str]) -> bool:
    size = sum(checkpoint.entries[key].size() for key in checkpoint.with_needs(names))
    return memory_usage().free > _SPARE_BYTES + 4 * size


def _is_of_tested_libraries(checkpoint: Checkpoint, name: str) -> bool:
    is_imported = any(checkpoint.entries[key].imported for key in checkpoint.with_needs([name]))
    return _packages(checkpoint, name) <= refusals.TESTED_PACKAGES and not is_imported


def _packages(checkpoint: Checkpoint, name: str) -> set[str]:
    entries = (checkpoint.entries[key] for key in checkpoint.with_needs([name]))
    return {module.partition(".")[0] for entry in entries for module in entry.modules}


def _try(
    folder: Path, checkpoint: Checkpoint, names: list[str], hang_s: float, in_copy: list[str]
) -> dict[str, dict[str, Any]]:
    """Return the result for each name, or none if memory runs short. Those `in_copy` are first tried in a copy."""
    scratch = tempfile.mkdtemp(prefix="ray-notebook-trial-")
    try:
        found = _load_in_copies(folder, checkpoint, in_copy, hang_s, scratch)
        found = {name: result for name, result in found.items() if "died" not in result}
        if rest := [name for name in names if name not in found]:
            found |= _load_in_new_python(folder, checkpoint, rest, hang_s, scratch)
        return found
    except MemoryError:
        return {}
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _check_memory() -> None:
    if memory_usage().free < _FLOOR_BYTES:
        raise MemoryError


def _load_in_copies(
    folder: Path, checkpoint: Checkpoint, names: list[str], hang_s: float, scratch: str
) -> dict[str, dict[str, Any]]:
    """Load all names in one copy. If one of them ends it, note that, and load the others in a new copy."""
    found: dict[str, dict[str, Any]] = {}
    board, current = ProgressBoard(), ProgressBoard()

    def work() -> dict[str, dict[str, Any]]:
        process_copy.give_way_to_kernel()
        mappings.confine([board.address, current.address])
        return _load(folder, checkpoint, [name for name in names if name not in found], scratch, board, current)

    while len(found) < len(names):
        current.begin("")
        try:
            return found | dict(watchdog.run_watched(work, board, hang_s, _check_memory))
        except Died as death:
            result = {"died": f"a process that tried loading it {death}"}
            found |= {current.name: result} if current.name else dict.fromkeys(set(names) - found.keys(), result)
    return found


def _load_in_new_python(
    folder: Path, checkpoint: Checkpoint, names: list[str], hang_s: float, scratch: str
) -> dict[str, dict[str, Any]]:
    request = Path(scratch, "request")
    (request / "checkpoints").mkdir(parents=True)
    manifest.write(request, checkpoint, changed=False)
    if expects_own_files(folder):
        (request / _ONLY_OWN_FILES).touch()
    env = with_our_imports(os.environ) | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "MPLBACKEND": "agg"}
    command = [*module_command(__spec__.name), str(folder), scratch, str(hang_s), *names]
    deadline = time.monotonic() + _IMPORTS_S + 2 * hang_s * len(names)
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=env, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True) as process:
        try:
            while process.poll() is None and time.monotonic() < deadline:
                _check_memory()
                time.sleep(watchdog.POLL_S)
        finally:
            process.kill()
    try:
        return dict(json.loads((request / "results.json").read_bytes()))
    except (OSError, ValueError):
        return {name: {"skipped": "the trial did not finish"} for name in names}


def _load(
    folder: Path, checkpoint: Checkpoint, names: list[str], scratch: str, board: ProgressBoard, current: ProgressBoard
) -> dict[str, dict[str, Any]]:
    """Load each name by itself, in a process that is about to end."""
    gc.disable()
    os.nice(15)
    guard = TrialGuard(scratch)
    found: dict[str, dict[str, Any]] = {}
    for name in names:
        current.begin(name)
        guard.blocked, wanted = False, {name, *_companions(checkpoint, name)}
        while True:
            definitions.forget_classes()
            loader = Loader(folder, checkpoint, {"__name__": "__main__"}, board=board, is_trial=True)
            _never_finalized.append(loader)
            loader.load(wanted, 0)
            more = loader.missing_globals.intersection(checkpoint.names()) - wanted
            if not more:
                break
            wanted |= more
        needs_ray = any(checkpoint.entries[key].needs_ray for key in checkpoint.with_needs(wanted))
        if name not in loader.failures:
            found[name] = {"caveats": [] if needs_ray else loader.caveats(name)}
        elif loader.met_damage:
            found[name] = {"replaced": True}
        elif guard.blocked or needs_ray:
            found[name] = {"skipped": "loading it writes files or connects to something"}
        else:
            found[name] = {"failed": loader.failures[name]}
    return found


def _companions(checkpoint: Checkpoint, name: str) -> list[str]:
    """Return the variables that `name` does not need, but without which it would compare otherwise than in a restore.

    A variable that is only a part of it shows that the part is still shared. An import may change a module's object.
    """
    entries, needed = checkpoint.entries, set(checkpoint.with_needs([name]))
    is_imported = any(entries[key].imported for key in needed)
    others = {other: entries[other] for other in checkpoint.names() if not entries[other].reason}
    return [
        other
        for other, entry in others.items()
        if (entry.parts_of and needed.issuperset(entry.needs) and entry.size() <= _REFERENCE_BYTES)
        or (is_imported and entry.modules and not entry.needs and entry.type in ("module", "type", "function"))
    ]


_never_finalized: list[object] = []


def _main(folder: Path, scratch: str, hang_s: float, names: list[str]) -> None:
    request = Path(scratch, "request")
    checkpoint = manifest.newest(request)
    assert checkpoint is not None
    if (request / _ONLY_OWN_FILES).exists():
        expect_own_files(folder)
    environment.enter(checkpoint.environment, change_folder=True)
    if process_copy.can_copy():
        found = _load_in_copies(folder, checkpoint, names, hang_s, scratch)
    else:
        found = _load(folder, checkpoint, names, scratch, ProgressBoard(), ProgressBoard())
    (request / "results.json").write_text(json.dumps(found))
    os._exit(0)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]), sys.argv[4:])

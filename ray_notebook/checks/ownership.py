"""Reports the folders that would not be loaded from, with the verdict that the loading itself uses."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ray_notebook.checks.report import Check, Verdict
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import trust
from ray_notebook.host.paths import home
from ray_notebook.recovery import runs


def untrusted_folders() -> Iterator[Check]:
    """Yield a check for each kind of folder, of clusters, runs and jobs, that another user could have written."""
    try:
        trust.trusts_group()
    except RayNotebookError as error:
        yield Check.of_message("disk", "fault", str(error))
    run_folders = [folder for root in runs.known_roots() for folder in root.glob("*/*/")]
    yield from _first(home().glob("clusters/*/"), "fault", "that cluster does not start")
    yield from _first(run_folders, "warning", "those variables are not restored unasked")
    yield from _first(home().glob("jobs/*/*/"), "warning", "that job's results are not loaded")


def _first(folders: Iterable[Path], verdict: Verdict, consequence: str) -> Iterator[Check]:
    refusals = list(filter(None, map(trust.verdict, sorted(folders))))
    if refusals:
        more = f" The same holds for {len(refusals) - 1} more." if len(refusals) > 1 else ""
        yield Check("disk", verdict, f"{refusals[0].cause}, so {consequence}.{more}", refusals[0].fix)

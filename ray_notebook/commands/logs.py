"""Defines `%ray_logs` and `ray-notebook logs`."""

import time

import click

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import clusters, logs
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.commands.base import name_option
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.text import printable
from ray_notebook.host.units import format_duration, format_size, plural

_MAX_SHOWN = 8
_KERNELS_SHOWN = 3
_OVERVIEW = ("supervisor", "head", "raylet errors", "gcs errors")


@click.command("logs")
@click.argument("what", required=False)
@click.option(
    "-n",
    "--lines",
    type=click.IntRange(1, logs.MAX_LINES),
    default=40,
    show_default=True,
    help="How many lines to show from the end of each log.",
)
@click.option("--trial", metavar="ID", help="A Tune trial's id or name, or an experiment's name for all its trials.")
@click.option("--list", "list_them", is_flag=True, help="List the logs instead.")
@name_option
def command(what: str | None, lines: int, trial: str | None, list_them: bool, name: str | None) -> None:
    """Show the end of a log, also after the cluster has stopped or failed.

    WHAT is an actor's class, a task's name, a worker's pid, one of supervisor, head, raylet and gcs, or a
    file from --list. It can also be a worker, such as sge-1, for its job's output, or sge-1:WHAT for a log on that
    node. Without it, the supervisor's log and Ray's own errors are shown.

    `kernel` shows the debug log of this kernel and of the ones before it: each save, restore and suppressed error.
    """
    record = clusters.find(name)
    if trial is not None:
        if what is not None:
            raise RayNotebookError(f"Give either {what!r} or --trial, not both.")
        _trials(record, trial, lines, list_them)
        return
    found = logs.list_logs(record) if what is None else logs.find_logs(record, what)
    if what == "kernel":
        _kernels(lines, list_them)
        if not found:  # Otherwise a task or an actor has this name too.
            return
    if not found:
        if what is None:
            raise RayNotebookError(f"The cluster {record.name!r} has no logs yet. Start it with %ray_start.")
        raise RayNotebookError(
            f"No log matches {what!r}. A task or actor has one only once it has printed something. "
            "--list names the logs."
        )
    if list_them:
        _list(found)
    elif what is None:
        _show(record, [log for log in found if log.label in _OVERVIEW], lines)
        print(f"--list names all {plural(len(found), 'log')}, which are in {record.log_dir}.")
    else:
        _show(record, found, lines)


def _kernels(lines: int, list_them: bool) -> None:
    found = logs.kernel_logs()
    if not found:
        print("No kernel has logged anything yet. A kernel's log begins with its %ray_start.")
    elif list_them:
        _list([logs.LogFile(str(log.path), log.size, log.modified_at, log.title) for log in found])
    else:
        for log in found[:_KERNELS_SHOWN]:
            print(f"==> {printable(log.title)} <==\n{printable(log.read(lines), escape=True)}\n")
        if len(found) > _KERNELS_SHOWN:
            print(f"There are {len(found):,} logs of kernels in all; add --list to see their files.")


def _trials(record: ClusterRecord, what: str, lines: int, list_them: bool) -> None:
    found = logs.find_trials(what)
    if not found:
        raise RayNotebookError(
            f"No trial that has started is called {what!r}. %ray_status shows trials' ids, and "
            "`--trial EXPERIMENT --list` those that have a log."
        )
    names = [f"{log.experiment}/{log.trial}" for log in found]
    if list_them:
        _list([logs.LogFile(name, log.size, log.modified_at, name) for name, log in zip(names, found, strict=True)])
        return
    for name, log in zip(names[:_MAX_SHOWN], found, strict=False):
        print(f"==> {printable(name)} <==\n{logs.read_trial(record, log, lines)}\n")
    if len(found) > _MAX_SHOWN:
        print(f"{len(found) - _MAX_SHOWN:,} older trials match too; add --list to see them.")


def _list(found: list[logs.LogFile]) -> None:
    for log in found:
        age = f"{format_duration(time.time() - log.modified_at)} ago"
        label = "" if log.label == log.name else f"{log.label}: "
        print(f"{format_size(log.size):>7}  {age:>11}  {printable(label + log.name)}")


def _show(record: ClusterRecord, found: list[logs.LogFile], lines: int) -> None:
    texts = {log.name: logs.read_log(record, log.name, lines) for log in found[:_MAX_SHOWN]}
    for name, text in texts.items():
        if text:
            print(f"==> {name} <==\n{text}\n")
    if not any(texts.values()):
        print("Nothing has been logged there.")
    if len(found) > _MAX_SHOWN:
        print(f"{len(found) - _MAX_SHOWN:,} older logs match too; add --list to see them.")

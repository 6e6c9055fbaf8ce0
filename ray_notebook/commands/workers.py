"""Defines `%ray_workers` and `ray-notebook workers`."""

import json
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any

import click

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import clusters, logs, workers
from ray_notebook.batch.options import WorkerOptions
from ray_notebook.batch.schedulers import registry
from ray_notebook.cluster.options import flag_of
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.commands.base import Decorated, Front, name_option
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.suppressed import logged
from ray_notebook.host.text import printable, table
from ray_notebook.host.units import plural
from ray_notebook.monitor.snapshot import PoolInfo, WorkerInfo
from ray_notebook.views import workers as phrases

_SHOWN = 30
_LOG_LINES = 8
_ASKING = "Waiting for the scheduler"

_log = logging.getLogger(__name__)


def worker_options(only: Collection[str] = (), **helps: str) -> Callable[[Decorated], Decorated]:
    """Return a decorator that adds the workers' options, or `only` some, with `helps` replacing their help texts.

    Each option is None unless given, and `batch.options` checks its value.
    """

    def decorate(function: Decorated) -> Decorated:
        for option in reversed([option for option in fields(WorkerOptions) if option.name in only or not only]):
            flags = [flag_of(option.name), *([f"--num-{option.name}"] if option.name in ("cpus", "gpus") else [])]
            function = click.option(
                *flags,
                option.name,
                metavar=option.metadata["metavar"],
                help=helps.get(option.name, option.metadata["help"]),
                multiple=option.default == (),
                callback=lambda context, parameter, value: None if value == () else value,
            )(function)
        return function

    return decorate


_dry_run = click.option("--dry-run", is_flag=True, help="Print the job script, and submit nothing.")
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object with every pool and worker.")


_HELP = """Grow the cluster with {titles} or further nodes on this machine. Alone, it lists the workers.

\b
%ray_start --listen eth0 --num-cpus 0
%ray_workers add sge --count 4 --cpus 8 --memory 32GB --gpus 1 --walltime 2:00:00 --conda-env ml

The back ends are {names}. The supervisor owns the jobs, so they outlive the kernel and end with the cluster. Your
site's defaults go under [workers] or [workers.BACKEND] in ~/.config/ray-notebook/config.toml.
""".format(
    titles=", ".join(scheduler.title for scheduler in registry.SCHEDULERS if not scheduler.is_local),
    names=", ".join(registry.names()),
)


@click.group("workers", invoke_without_command=True, help=_HELP)
@name_option
@_json
@click.pass_context
def command(context: click.Context, /, name: str | None, as_json: bool) -> None:
    """List the workers, or pass `--name` on to the subcommand."""
    if context.invoked_subcommand is None:
        context.invoke(_list, name=name, as_json=as_json)
    else:
        context.default_map = {context.invoked_subcommand: {"name": name}} if name else None


@command.command("list")
@name_option
@_json
def _list(name: str | None, as_json: bool) -> None:
    """Show each worker's state, and why it waits or failed."""
    record = clusters.find(name)
    pools, found = workers.overview(record)
    if as_json:
        print(json.dumps({"pools": [p.to_dict() for p in pools], "workers": [w.to_dict() for w in found]}, indent=2))
        return
    for pool in pools:
        _show_pool(record, pool, [worker for worker in found if worker.pool == pool.name])
    if not pools:
        print(f"There are no workers. Add some with %ray_workers add {registry.choices()}.")
    if workers.takes_other_machines(record):
        print(
            f"To add another machine, copy {record.token_file} to it and run:\n"
            f"  ray-notebook join {record.address} --token-file FILE"
        )


@command.command("add", help=f"Submit workers to BACKEND: {registry.choices()}.")
@click.argument("backend")
@click.option("--count", default="1", metavar="N", help="How many workers to add. Default: 1.")
@worker_options()
@click.option("--pool", metavar="NAME", help="The pool's name. Default: the back end's.")
@click.option("--wait", is_flag=True, help="Return only when they have joined.")
@_dry_run
@name_option
@click.pass_obj
def _add(front: Front, /, backend: str, count: Any, pool: str | None, wait: bool, dry_run: bool, **given: Any) -> None:
    if dry_run:
        print(workers.script(backend, **given), end="")
        return
    with front.waiting(_ASKING):
        added = workers.add(backend, count, pool=pool, **given)
    _confirm(added)
    if wait:
        _wait_and_say(front, clusters.find(given["name"]), None, None)


@command.command("scale")
@click.argument("words", nargs=-1, metavar="[POOL] COUNT")
@click.option("--count", hidden=True)
@name_option
def _scale(words: tuple[str, ...], count: str | None, name: str | None) -> None:
    """Keep COUNT workers in a pool. Busy ones finish their work before they leave."""
    given: list[Any] = sorted([*words, *filter(None, [count])], key=lambda word: not word[:1].isalpha())
    if len(given) not in (1, 2):
        raise click.UsageError("Give a count, after the pool's name if there are several pools.")
    _confirm(workers.scale(given[-1], *given[:-1], name=name))


@command.command("adapt")
@click.argument("pool", required=False)
@click.option("--min", "least", default="0", metavar="N", help="Keep this many even when idle. Default: 0.")
@click.option("--max", "most", required=True, metavar="N", help="Never have more than this.")
@worker_options()
@_dry_run
@name_option
@click.pass_obj
def _adapt(front: Front, /, pool: str | None, least: Any, most: Any, dry_run: bool, **given: Any) -> None:
    """Let POOL follow the waiting work. Name a back end, with options, to make a new pool."""
    if dry_run:
        print(workers.script(str(pool), **given), end="")
        return
    with front.waiting(_ASKING):
        adapted = workers.adapt(pool, min=least, max=most, **given)
    _confirm(adapted)


@command.command("remove")
@click.argument("which", nargs=-1, metavar="[POOL|WORKER]...")
@click.option("--all", "every", is_flag=True, help="Every pool.")
@name_option
@click.pass_obj
def _remove(front: Front, /, which: tuple[str, ...], every: bool, name: str | None) -> None:
    """End workers now, with the work that they run. By default, the only pool."""
    with front.waiting(_ASKING):
        removed, warning = workers.remove_from(clusters.find(name), list(which), every)
    print(f"Removed {plural(len(removed), 'worker')}. {warning}".strip())


@command.command("wait")
@click.argument("count", required=False)
@click.option("--timeout", metavar="TIME", help="Give up after this long. Default: never.")
@name_option
@click.pass_obj
def _wait(front: Front, /, count: Any, timeout: str | None, name: str | None) -> None:
    """Wait until COUNT workers have joined: by default, all that were asked for."""
    _wait_and_say(front, clusters.find(name), count, timeout)


def _wait_and_say(front: Front, record: ClusterRecord, count: int | None, timeout: str | None) -> None:
    try:
        joined = workers.wait_for(record, count, timeout, lambda text: front.progress(printable(text)))
    finally:
        front.end_progress()
    print(f"{plural(len(joined), 'worker')} joined.")


def _confirm(pool: PoolInfo) -> None:
    print(printable(f"The pool {pool.name} now {phrases.target(pool)}. {pool.notice or ''}".strip()))


def _show_pool(record: ClusterRecord, pool: PoolInfo, members: list[WorkerInfo]) -> None:
    print(printable(f"The pool {pool.name} {phrases.target(pool)}: {phrases.tally(pool) or 'none now'}."))
    if pool.notice:
        print(printable(pool.notice))
    ended = [worker for worker in members if worker.state in ("failed", "left")]
    live = [worker for worker in members if worker not in ended]
    rows = [
        (w.id, w.state, f"job {w.job_id}" if w.job_id else "", w.host or "", phrases.detail(w, time.time()))
        for w in live[:_SHOWN] + ended[:5]
    ]
    for line in table(rows, indent="  "):
        print(line)
    if len(live) > _SHOWN:
        print(f"  and {len(live) - _SHOWN:,} more; --json has them all")
    if failed := next((worker for worker in ended if worker.state == "failed"), None):
        with logged(_log, "reading a failed worker's log", RayNotebookError):
            if text := logs.read_log(record, f"{failed.id}:job", _LOG_LINES):
                print(f"The end of the log of {failed.id} (%ray_logs {failed.id} has more):")
                print("\n".join(f"  {printable(line)}" for line in text.splitlines()))
    print()

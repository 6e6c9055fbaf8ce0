"""This module defines `%ray_jobs` and `ray-notebook jobs`."""

import json
import sys
import time
from typing import Any

import click

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import clusters, jobs
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.commands.base import Front, name_option
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.text import table
from ray_notebook.host.units import format_duration, parse_duration
from ray_notebook.runner import log
from ray_notebook.runner.records import JobRecord

_ACTIONS = ("list", "logs", "wait", "cancel", "resume", "forget")
_TAKEN_BY = {"every": "list", "as_json": "list", "lines": "logs", "wait": "resume"}
_TAKEN_BY |= dict.fromkeys(("timeout", "overwrite", "partial"), "wait")
_LINES_IN_A_CELL = 5000


@click.command("jobs")
@click.argument("action", type=click.Choice(_ACTIONS), default="list", metavar="[ACTION]")
@click.argument("job", required=False, metavar="[NAME]")
@click.option("--all", "every", is_flag=True, help="List earlier jobs of each name too, by id.")
@click.option("--json", "as_json", is_flag=True, help="List as JSON.")
@click.option("-n", "--lines", type=click.IntRange(1), help="Show only this many lines from the end of the log.")
@click.option(
    "--timeout", type=parse_duration, metavar="TIME", help="Give up waiting after this long. The job goes on."
)
@click.option("--overwrite", is_flag=True, help="Let wait replace names that have changed since the job began.")
@click.option("--partial", is_flag=True, help="Let wait bind what a failed job had assigned.")
@click.option("--wait", is_flag=True, help="Follow a resumed job until it ends.")
@name_option
@click.pass_context
def command(context: click.Context, /, action: str, job: str | None, name: str | None, **given: Any) -> None:
    """List the jobs that %%ray_job started, or follow, cancel or resume one.

    \b
    list           each job and its state (the default)
    logs [NAME]    its output so far, and how it ended
    wait [NAME]    follow it until it ends; in a notebook, bind its results
    cancel NAME    end it, with its tasks, actors and subprocesses
    resume [NAME]  continue it from its last save, or from its inputs; with no NAME, all that were interrupted
    forget NAME    delete it, with its log, inputs and results

    NAME may be an id from `list --all`. Without one, logs and wait take the latest job.
    """
    for option in context.command.params:
        taker = _TAKEN_BY.get(option.name or "")
        if given.get(option.name or "") and action != taker:
            raise RayNotebookError(f"{option.opts[-1]} goes with {taker}, not with {action}.")
    cluster, owner = clusters.find(name), jobs.current_owner()
    namespace = context.obj.shell.user_ns if context.obj.in_kernel else None
    if action == "list":
        _list(cluster, job, given["every"], given["as_json"])
    elif action == "resume":
        from ray_notebook.api import job_submission  # It loads the pickling code, which the reading actions never need.

        job_submission.resume(cluster, job, namespace, wait=given["wait"])
    elif action == "logs":
        _show_log(context.obj, jobs.find_job(cluster, job or jobs.latest_id(cluster, owner), owner), given["lines"])
    elif action == "wait":
        from ray_notebook.api import job_following

        found = jobs.find_job(cluster, job or jobs.latest_id(cluster, owner), owner)
        overwrite, partial = given["overwrite"], given["partial"]
        job_following.wait_for(found, namespace, timeout_s=given["timeout"], overwrite=overwrite, partial=partial)
    elif job is None:
        raise RayNotebookError(f"Say which job to {action}, as in `{action} train`.")
    else:
        with context.obj.waiting("Ending the job" if action == "cancel" else "Deleting the job"):
            done = (jobs.cancel_job if action == "cancel" else jobs.forget_job)(cluster, job, owner)
        print(done)


def _show_log(front: Front, job: JobRecord, lines: int | None) -> None:
    if front.in_kernel:
        from ray_notebook.runner import following

        text = following.replay(job, lines or _LINES_IN_A_CELL)
        if not lines and text.count("\n") >= _LINES_IN_A_CELL:
            print(f"These are the last {_LINES_IN_A_CELL:,} lines. --lines shows more.", file=sys.stderr)
    elif text := log.text_of(job.folder, lines):
        print(text, end="" if text.endswith("\n") else "\n")
    if not job.is_active:
        print(jobs.describe_end(job))
    elif not text:
        print("The job has printed nothing yet.")


def _list(cluster: ClusterRecord, name: str | None, every: bool, as_json: bool) -> None:
    found = jobs.list_jobs(cluster, name, every=every)
    if as_json:
        print(json.dumps([{**job.info().to_dict(), "host": job.host} for job in found], indent=2))
        return
    if not found:
        print(jobs.no_jobs_message(cluster))
        return
    rows = [("JOB", "STATE", "TIME", "FROM", "")]
    rows += [(job.id if every else job.name, job.state, _time(job), job.owner.label, _remark(job)) for job in found]
    print("\n".join(table(rows)))
    for info in (job.info() for job in found):
        if info.notice:
            print(f"Job {info.id if every else info.name}: {info.notice}\n  {info.fix}")
    if interrupted := [job for job in found if job.state == "interrupted"]:
        print(f"To run one again from its saved inputs: %ray_jobs resume {interrupted[0].name}")


def _time(job: JobRecord) -> str:
    if job.is_unreadable:
        return "-"
    if job.ended_at is None:
        return f"for {format_duration(time.time() - (job.started_at or job.submitted_at))}"
    return f"{format_duration(time.time() - job.ended_at)} ago"


def _remark(job: JobRecord) -> str:
    if job.is_unreadable:
        return str(job.error)
    if job.is_active:
        return "" if job.is_local else f"On {job.host}."
    waiting = job.state == "finished" and not job.is_collected
    return "Its results are waiting." if waiting else (job.error or "")[:100]

"""This module defines `%ray_doctor` and `ray-notebook doctor`."""

import json

import click

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api.doctor import doctor
from ray_notebook.commands.base import Front


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--self-test", is_flag=True, help="Also start, crash and restore a private kernel and cluster.")
@click.pass_obj
def command(front: Front, as_json: bool, self_test: bool) -> None:
    """Check this environment, and give the cause and the fix of whatever is wrong.

    The report is safe to paste into a bug report. On the command line, a fault gives exit status 1.
    """
    if self_test and not as_json:
        print(
            "The self-test takes about a minute, and leaves your own cluster and variables alone.\n",
            flush=True,
        )
    report = doctor(self_test=self_test)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    if not report.ok and not front.in_kernel:
        raise click.exceptions.Exit(1)

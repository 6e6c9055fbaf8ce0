"""This module defines `%%ray_job`."""

from typing import Any

import click

import ray_notebook.host.same_release as _same_release  # noqa: F401
from ray_notebook.api import job_submission


@click.command("job")
@click.argument("name")
@click.option("--wait", is_flag=True, help="Keep the cell busy until the job ends. An interrupt only stops waiting.")
@click.pass_obj
def command(front: Any, name: str, wait: bool) -> None:
    """Run this cell outside the kernel, as the job NAME, so that a crash or a restart does not stop it.

    The job gets a copy of the variables that the cell reads. Its output appears here, and the names that it
    assigns come back when it ends. %ray_jobs lists, follows and cancels jobs.
    """
    job_submission.submit(name, front.cell or "", front.shell.user_ns, wait=wait, first_line=2)

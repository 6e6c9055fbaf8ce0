"""A trial's job without Ray: on this machine, and on real Grid Engine and Slurm. A new `TrialJob` is a resume."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_notebook.batch import cancel_leftovers
from ray_notebook.batch.options import JobOptions
from ray_notebook.batch.schedulers import registry, script
from ray_notebook.batch.schedulers.base import JobStatus, SchedulerDown
from ray_notebook.batch.schedulers.registry import resolve_options
from ray_notebook.batch.schedulers.script import BatchJobSpec, JobExit
from ray_notebook.batch.trials import job_owners, poller, trial_files
from ray_notebook.batch.trials.trial_job import TrialJob, explain
from ray_notebook.cluster import records
from ray_notebook.errors import RayNotebookError
from support import schedulers
from support.waiting import wait_for

site, grid_engine, slurm, rig = schedulers.site, schedulers.grid_engine, schedulers.slurm, schedulers.rig

SAMPLES = Path(__file__).parent / "samples" / "format-1"
WAIT = 'cd "$RAY_NOTEBOOK_TRIAL_DIR"; echo >>runs; echo up; until [ -e go ]; do sleep 0.1; done'


class Trial:
    def __init__(self, folder, backend="local", env=os.environ):
        self.folder, self.backend, self.env, self.said = folder, backend, dict(env), []

    def job(self, *command, **options):
        options |= {} if self.backend == "local" else {"poll_interval": 0.5}
        spec = BatchJobSpec("", command, "", resolve_options(JobOptions, self.backend, options))
        cluster = records.for_name("default").id
        return TrialJob(self.backend, spec, self.folder, "0a_1", self.env, cluster, self.said.append)

    def running(self, code=WAIT, runs=1, **options):
        return until(self.job("sh", "-c", code, **options), lambda job: job.folder and self.runs() == runs)

    def runs(self):
        path = self.folder / "files" / "runs"
        return path.read_text().count("\n") if path.exists() else 0

    def finish(self, job):
        (self.folder / "files" / "go").touch()
        return until(job)

    def live(self):
        jobs = job_owners.open_scheduler(self.backend, self.env).poll(job_owners.PREFIX)
        return [job_id for job_id, job in jobs.items() if job.state != "ended"]


def until(job, condition=lambda job: job.ended):
    wait_for(lambda: job.advance() or condition(job), 120)
    return job


@pytest.fixture
def trial(tmp_path, home):
    yield Trial(tmp_path / "an experiment's $HOME" / "trial")
    cancel_leftovers(records.for_name("default"))


@pytest.fixture
def queued(tmp_path, home, rig):
    trial = Trial(tmp_path / "trial", rig.backend, rig.site.commands(*rig.programs))
    yield trial
    cancel_leftovers(records.for_name("default"))
    wait_for(lambda: not rig.jobs())


def test_a_resume_finds_a_running_job_again_and_then_its_outcome(trial):
    trial.running()
    assert trial.finish(trial.running()).failure is None
    assert trial.finish(trial.running()).failure is None
    assert trial.runs() == 1 and not list(job_owners.folder().glob("rnb-*"))


@pytest.mark.parametrize("change", ["cancelled", "stopped", "moved", "command"])
def test_a_job_that_cannot_serve_is_replaced_and_never_runs_beside_the_next(trial, change):
    first = trial.running()
    old = trial.live()
    if change == "cancelled":
        first.cancel()
    elif change == "stopped":
        assert cancel_leftovers(records.for_name("other")) == "" and trial.live() == old
        assert cancel_leftovers(records.for_name("default")) == "" and not trial.live()
    elif change == "moved":
        trial.folder = trial.folder.rename(trial.folder.with_name("moved"))
    second = trial.running(WAIT + " " * (change == "command"), runs=2)
    assert len(trial.live()) == 1 and trial.live() != old
    assert trial.finish(second).failure is None


def test_a_job_at_another_site_of_the_same_scheduler_is_cancelled_there(trial, monkeypatch):
    monkeypatch.setattr(registry.find("local"), "site_variables", ("CELL",))
    cancelled, cancel = [], job_owners.cancel
    monkeypatch.setattr(job_owners, "cancel", lambda owners: cancelled.extend(owners) or cancel(cancelled))
    trial.env["CELL"] = "first"
    trial.running()
    trial.env["CELL"] = "second"
    second = trial.running(runs=2)
    assert [owner.site["CELL"] for owner in cancelled] == ["first"]
    assert trial.finish(second).failure is None
    monkeypatch.setattr(job_owners, "cancel", cancel)


def test_a_failure_gives_the_logs_tail_and_counts_once(trial):
    code = f"{WAIT}; seq 100; echo 'ray-notebook: the job ended with status 0'; exit 3"
    trial.running(code)
    (trial.folder / "files" / "go").touch()
    wait_for(lambda: not trial.live())
    failure = until(trial.job("sh", "-c", code)).failure
    assert "exited with code 3" in failure and "\n100\n" in failure and "\n50\n" not in failure
    assert trial.runs() == 1
    assert until(trial.job("sh", "-c", code)).failure and trial.runs() == 2


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        ("-c", {}, "not found"),
        ("true", {"prologue": "echo no module; false"}, "could not be set up"),
        ("false", {"prologue": "set -eu"}, "exited with code 1"),
    ],
)
def test_a_job_that_never_gets_going_says_why(trial, command, options, words):
    assert words in until(trial.job(command, **options)).failure


@pytest.mark.parametrize("arrives", ["at once", "late", "never"])
def test_the_command_runs_once_when_a_submission_gets_no_answer(trial, monkeypatch, arrives):
    job = trial.job("sh", "-c", WAIT)
    submit, specs = job._scheduler.submit, []

    def unanswered(spec):
        monkeypatch.setattr(job._scheduler, "submit", submit)
        specs.append(spec)
        if arrives == "at once":
            submit(spec)
        raise SchedulerDown("No answer.")

    monkeypatch.setattr(job._scheduler, "submit", unanswered)
    until(job, lambda job: job.folder and trial.runs())
    if arrives == "late":
        submit(replace(specs[0], name=f"{specs[0].name}-twin"))
        wait_for(lambda: len(trial.live()) == 1)
    assert trial.finish(job).failure is None and trial.runs() == 1


def test_any_number_of_trials_cost_one_poll_for_each_interval(home, monkeypatch):
    class Counting:
        title, polls = "Slurm", 0

        def poll(self, prefix):
            self.polls += 1
            if self.polls == 2:
                raise SchedulerDown("Away.")
            return {"7": JobStatus("rnb-t-a", "running")}

    scheduler, now = Counting(), [100.0]
    monkeypatch.setattr(poller.time, "time", lambda: now[0])
    pollers = [poller.SharedPoller(scheduler, {"PATH": str(n)}, 5) for n in range(200)]
    for polls, outage in enumerate((None, "Away.", None), 1):
        assert {each.after(now[0]).outage for each in pollers} == {outage} and scheduler.polls == polls
        now[0] += 1
        assert pollers[0].after(now[0]) is None, "an older answer cannot know of a newer job"
        now[0] += 5

    def wait(seconds, since):
        before = scheduler.polls
        for _ in range(seconds):
            now[0] += 1
            pollers[0].after(since, may_back_off=True)
        return scheduler.polls - before

    assert wait(600, 0) < 25 and wait(600, 0) == 10
    assert wait(5, now[0] + 0.5) == 1, "a trial with a new job does not wait for longer"


@pytest.mark.parametrize(
    ("receipt", "verdict", "log", "words"),
    [
        (JobExit(0, 59, "TERM"), None, "x", "walltime"),
        (JobExit(143, 3, "USR2"), None, "x", "cancelled"),
        (JobExit(139, 3, None), None, "x", "SIGSEGV"),
        (JobExit(1, 59, None), None, "x", "code 1"),
        (None, "memory", "x", "memory="),
        (None, None, "x", "without warning"),
        (None, None, "", "storage_path"),
    ],
)
def test_an_end_is_put_into_words(receipt, verdict, log, words):
    assert words in explain(receipt, verdict, log, 60)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 255), st.integers(0, 10**8), st.sampled_from(["", "TERM"]), st.data())
def test_only_a_whole_receipt_counts(status, seconds, signal, data):
    text = f"{status} {seconds} {signal}\n"
    assert script.parse_job_exit(text) == JobExit(status, seconds, signal or None)
    assert script.parse_job_exit(text[: data.draw(st.integers(0, len(text) - 1))]) is None


def test_stored_files_open(trial):
    shutil.copytree(SAMPLES / "trial", trial.folder)
    record = trial_files.load(trial.folder)
    assert (record.backend, record.state) == ("slurm", "wanted")
    assert trial_files.read_exit(trial.folder, record) == JobExit(0, 12, None)
    shutil.copytree(SAMPLES / "trial-jobs", job_owners.folder())
    assert "may be left" in job_owners.cancel_all(replace(records.for_name("default"), id="default-0a1b2c3d"))
    for text, words in (('{"format": 2}', "newer"), ('{"form', "damaged")):
        (trial.folder / trial_files.RECORD).write_text(text)
        with pytest.raises(RayNotebookError, match=words):
            trial.job("true").advance()


@pytest.mark.extended
def test_a_program_that_exits_well_on_being_cancelled_has_still_failed(queued, rig):
    job = queued.running(f"trap 'exit 0' TERM; {WAIT}")
    rig.cancel(*rig.jobs())
    assert "was cancelled" in until(job).failure and "\nup\n" in job.failure


@pytest.mark.extended
def test_a_queued_job_says_why_and_a_refused_one_leaves_nothing(queued, rig):
    with pytest.raises(RayNotebookError, match="refused the job"):
        queued.job("true", gpus=5).advance()
    assert not list(job_owners.folder().glob("rnb-*"))
    job = queued.job("true", extra="-h" if rig.backend == "sge" else "--hold")
    until(job, lambda _: "hold" in "".join(queued.said)).cancel()
    wait_for(lambda: not rig.jobs())


@pytest.mark.extended
@pytest.mark.parametrize("rig", ["grid_engine"], indirect=True)
def test_walltime_an_error_state_and_an_outage(queued, rig):
    assert "walltime" in until(queued.job("sleep", "600", walltime=2)).failure
    assert "cannot start" in until(queued.job("true", extra="-wd /nowhere")).failure
    wait_for(lambda: not rig.jobs())
    rig.pause()
    try:
        job = until(queued.job("sleep", "600"), lambda _: "waits for it" in "".join(queued.said))
    finally:
        rig.resume()
    until(job, lambda job: job.folder)
    assert len(rig.jobs()) == 1
    job.cancel()


@pytest.mark.extended
@pytest.mark.parametrize("rig", ["slurm"], indirect=True)
def test_slurms_variables_are_defaults_and_never_outrank_an_option(queued, rig):
    queued.env |= {"SBATCH_PARTITION": "none", "SBATCH_TIMELIMIT": "7", "SBATCH_OUTPUT": "/dev/null"}
    queued.env |= {"SBATCH_MEM_PER_CPU": "1", "SBATCH_ARRAY_INX": "1-2"}
    job = queued.running(queue="main", memory="100MiB")
    assert rig.site.sh("squeue -h -o '%P %l %m'").split() == ["main", "7:00", "100M"]
    assert queued.finish(job).failure is None and "up" in (job.folder / "output.log").read_text()

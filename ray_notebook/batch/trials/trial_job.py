"""Submits or finds again the batch job of one trial, follows it and cancels it. It knows nothing of Ray."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ray_notebook.batch.schedulers import registry, script
from ray_notebook.batch.schedulers.base import JobStatus, SchedulerDown, Verdict
from ray_notebook.batch.schedulers.script import BatchJobSpec, JobExit
from ray_notebook.batch.trials import job_owners, trial_files
from ray_notebook.batch.trials.poller import PollResult, SharedPoller
from ray_notebook.batch.trials.trial_files import TrialJobRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.files import tail
from ray_notebook.host.processes import describe_exit
from ray_notebook.host.suppressed import logged

# A network file system may show a job's last files well after the scheduler has shown its end.
_LATE_FILES_POLLS = 12
_LATE_FILES_S = 60
_NEAR_WALLTIME_S = 2
_TAIL_LINES = 20
_BY_VERDICT = {
    "walltime": "ran out of walltime. Raise walltime=",
    "memory": "ran out of memory. Raise memory=",
    "limit": "was ended at a limit on time or memory. Raise walltime= or memory=",
    "cancelled": "was cancelled",
    "preempted": "was pre-empted",
    "node_failure": "lost the machine that it ran on",
}

_log = logging.getLogger(__name__)


def complete(template: BatchJobSpec, trial: Path, trial_id: str, number: int, name: str) -> BatchJobSpec:
    """Return `template` with the name, log, status folder and variables of one job of a trial."""
    own = trial_files.job_folder(trial, number)
    variables = {
        "RAY_NOTEBOOK_METRICS": str(own / "metrics.jsonl"),
        "RAY_NOTEBOOK_TRIAL_CONFIG": str(trial / "batch" / "config.json"),
        "RAY_NOTEBOOK_TRIAL_DIR": str(trial / "files"),
        "RAY_NOTEBOOK_TRIAL_ID": trial_id,
    }
    log = str(own / "output.log")
    return replace(template, name=name, log=log, status_dir=str(own), variables=tuple(variables.items()))


class TrialJob:
    """The batch job of one trial, as a state machine that the trial advances until `ended` is true.

    A new instance for the same folder is a resume: it follows the earlier job if it can, and else replaces it.
    """

    def __init__(
        self,
        backend: str,
        template: BatchJobSpec,
        trial: Path,
        trial_id: str,
        env: Mapping[str, str],
        cluster: str | None,
        say: Callable[[str], None],
    ) -> None:
        self._backend, self._template, self._trial, self._trial_id = backend, template, trial, trial_id
        self._cluster, self._say = cluster, say
        env = registry.find(backend).environment_for(env, template.options)
        self._site = registry.site_of(env)
        self._scheduler = job_owners.open_scheduler(backend, env)
        self._interval_s = self._scheduler.fixed_poll_interval_s or template.options.poll_interval
        self._poller = SharedPoller(self._scheduler, self._site, self._interval_s)
        self._record: TrialJobRecord | None = None
        self._step: Callable[[], None] = self._begin
        self._job_id: str | None = None
        self._since = time.time()
        self._over_at: float | None = None
        self._said: set[str] = set()
        self.folder: Path | None = None
        """The folder of the job's files. It is None until it is known which job this trial follows."""
        self.ended = False
        self.failure: str | None = None

    def advance(self) -> None:
        """Take the next step that does not have to wait for the job."""
        if not self.ended:
            self._step()

    def cancel(self) -> None:
        """Cancel the job. If the scheduler cannot be told, the record stays `unwanted`, for a later try."""
        self.ended = True
        if self._record is None or self._record.state == "gone":
            return
        record = self._record = trial_files.mark_unwanted(self._trial, self._record)
        try:
            if self._job_id is None:
                job_owners.cancel([record.owner()])
            elif self._over_at is None and not trial_files.read_exit(self._trial, record):
                self._scheduler.cancel([self._job_id])
                self._say(f"{self._title()} is cancelled, since the trial has stopped.")
        except RayNotebookError as error:
            self._say(f"{self._title()} could not be cancelled yet. {error}")
        else:
            self._forget()

    def _begin(self) -> None:
        record = self._record = trial_files.load(self._trial)
        if record is None:
            self._submit_new()
        elif self._has_outcome(record):
            self._say("Its job has ended meanwhile, so its results are read again.")
            self._follow_from_now(None)
        elif self._is_adoptable(record):
            job_owners.save(record.owner(self._cluster))
            self._step = self._find_again
        else:
            self._step = self._replace

    def _has_outcome(self, record: TrialJobRecord) -> bool:
        """Return whether the earlier job's result stands. If Tune has already seen its failure, this is a retry."""
        job_exit = trial_files.read_exit(self._trial, record)
        if job_exit is None or record.command != trial_files.digest(self._template.command):
            return False
        own_fault = job_exit.signal is None and job_exit.status < 128 and record.folder == str(self._trial)
        return job_exit.succeeded or (own_fault and record.state == "wanted")

    def _is_adoptable(self, record: TrialJobRecord) -> bool:
        wanted = ("wanted", str(self._trial), trial_files.digest(self._template.command))
        return (record.state, record.folder, record.command) == wanted and self._is_at_our_site(record)

    def _is_at_our_site(self, record: TrialJobRecord) -> bool:
        """Return whether the job went to the scheduler that this trial asks, and not to another cluster or cell."""
        names = registry.find(self._backend).site_variables
        return record.backend == self._backend and all(record.site.get(n) == self._site.get(n) for n in names)

    def _find_again(self) -> None:
        assert self._record is not None
        answer = self._answer()
        if answer is None:
            return
        live = [job_id for job_id, job in self._own(answer).items() if job.state in ("queued", "running")]
        if live or self._has_outcome(self._record):
            self._follow_from_now(live[0] if live else None)
            self._say(f"{self._title()} is found again.")
        else:
            self._step = self._replace

    def _replace(self) -> None:
        """Cancel the earlier job, and submit a new one only when that is gone, because they share their files."""
        assert self._record is not None
        if self._record.state == "wanted":
            self._record = trial_files.mark_unwanted(self._trial, self._record)
        if not self._is_at_our_site(self._record):
            job_owners.cancel([self._record.owner()])
        elif (answer := self._answer()) is None:
            return
        elif left := {job_id: job for job_id, job in self._own(answer).items() if job.state != "ended"}:
            with logged(_log, "cancelling a trial's previous job", SchedulerDown):
                self._scheduler.cancel([job_id for job_id, job in left.items() if job.state != "ending"])
            self._since = time.time()
            return
        job_owners.remove(self._record.name)
        self._submit_new()

    def _submit_new(self) -> None:
        number = self._record.number + 1 if self._record else 1
        while trial_files.job_folder(self._trial, number).exists():
            number += 1
        trial_files.job_folder(self._trial, number).mkdir(parents=True)
        (self._trial / "files").mkdir(exist_ok=True)
        name = f"{job_owners.PREFIX}{re.sub('[^A-Za-z0-9]', '-', self._trial_id)[:24]}-{secrets.token_hex(4)}"
        command = trial_files.digest(self._template.command)
        record = TrialJobRecord(name, number, self._backend, self._site, str(self._trial), command)
        job_owners.save(record.owner(self._cluster))
        self._record = trial_files.save(self._trial, record)
        self._submit()

    def _submit(self) -> None:
        assert self._record is not None
        spec = complete(self._template, self._trial, self._trial_id, self._record.number, self._record.name)
        try:
            job_id = self._scheduler.submit(spec)
        except SchedulerDown as error:
            self._say_once(f"{error} The trial waits for it.", "outage")
            self._since, self._step = time.time(), self._submit_unless_it_arrived
        except RayNotebookError:
            self._forget()
            raise
        else:
            self._follow_from_now(job_id)
            self._say(f"{self._title()} is submitted. Its log is {spec.log}")

    def _submit_unless_it_arrived(self) -> None:
        assert self._record is not None
        answer = self._answer()
        if answer is None:
            return
        own = self._own(answer)
        if own or trial_files.read_exit(self._trial, self._record):
            self._follow_from_now(next(iter(own), None))
        else:
            self._submit()

    def _follow_from_now(self, job_id: str | None) -> None:
        assert self._record is not None
        self._job_id, self._since, self._step = job_id, time.time(), self._follow
        self.folder = trial_files.job_folder(self._trial, self._record.number)

    def _follow(self) -> None:
        assert self._record is not None
        job_exit = trial_files.read_exit(self._trial, self._record)
        if job_exit and job_exit.signal is None and job_exit.status < 128:
            return self._end(job_exit, None)
        answer = self._answer(may_back_off=job_exit is None and not self._scheduler.fixed_poll_interval_s)
        if answer is None:
            return None
        own = self._own(answer)
        for job_id, job in own.items():
            if job.state == "stuck":
                with logged(_log, "asking why a job is stuck", SchedulerDown):
                    job = replace(job, reason=job.reason or self._scheduler.reasons([job_id]).get(job_id))
                self.failure = f"{self._title()} cannot start. {job.reason or 'The scheduler holds it for an error.'}"
                return self.cancel()
            reason = job.reason or answer.reasons.get(job_id)
            if job.state == "queued" and reason:
                self._say_once(f"{self._title()} waits. {reason}", reason)
            if job.state != "ended":
                self._job_id, self._over_at = job_id, None
                return None
        verdict = next((job.verdict for job in own.values() if job.verdict), None)
        self._over_at = self._over_at or time.monotonic()
        late_s = min(_LATE_FILES_POLLS * self._interval_s, _LATE_FILES_S)
        if job_exit or verdict or time.monotonic() - self._over_at > late_s:
            self._end(job_exit, verdict or (self._scheduler.verdict(self._job_id) if self._job_id else None))
        return None

    def _end(self, job_exit: JobExit | None, verdict: Verdict | None) -> None:
        assert self.folder is not None
        if not (job_exit and job_exit.succeeded):
            log = tail(self.folder / "output.log", _TAIL_LINES, 8000)
            how = explain(job_exit, verdict, log, self._template.options.walltime)
            self.failure = f"{self._title()} {how}." + (f" The end of {self.folder}/output.log:\n{log}" if log else "")
        self._forget()
        self.ended = True

    def _forget(self) -> None:
        assert self._record is not None
        self._record = replace(self._record, state="gone")
        job_owners.remove(self._record.name)
        with logged(_log, "recording that a trial's job is gone", OSError):
            trial_files.save(self._trial, self._record)

    def _answer(self, *, may_back_off: bool = False) -> PollResult | None:
        answer = self._poller.after(self._since, may_back_off=may_back_off)
        if answer and answer.outage:
            self._say_once(f"{answer.outage} The trial waits for it.", "outage")
            return None
        return answer

    def _own(self, answer: PollResult) -> dict[str, JobStatus]:
        return {job_id: job for job_id, job in answer.jobs.items() if self._record and job.name == self._record.name}

    def _title(self) -> str:
        kind = "The local" if self._scheduler.is_local else self._scheduler.title
        return f"{kind} job {self._job_id or (self._record and self._record.name)}"

    def _say_once(self, text: str, topic: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(text)


def explain(job_exit: JobExit | None, verdict: Verdict | None, log: str, walltime: int | None) -> str:
    """Return how a job failed, as the rest of a sentence that begins with the job's name."""
    signalled = job_exit is not None and (job_exit.signal is not None or job_exit.status > 128)
    if job_exit and signalled and walltime and job_exit.seconds >= walltime - _NEAR_WALLTIME_S:
        verdict = "walltime" if verdict in (None, "limit") else verdict
    if verdict:
        return _BY_VERDICT[verdict]
    if job_exit is None and not log:
        return (
            "ended without a log. Either it was cancelled before it ran, or its machine cannot reach the "
            "experiment's folder: then choose a storage_path that all machines share"
        )
    if job_exit is None:
        return "was killed without warning, as happens at a limit on memory"
    if job_exit.signal:
        return _BY_VERDICT["memory"] if job_exit.signal == "XCPU" else "was cancelled, or ended by the scheduler"
    if fault := script.setup_fault(log):
        return f"could not be set up: {fault.rstrip('.')}"
    return describe_exit(128 - job_exit.status if job_exit.status > 128 else job_exit.status)

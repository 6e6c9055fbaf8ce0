"""Records which batch jobs a cluster may have, so that they can be cancelled after its supervisor has died."""

import logging
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from ray_notebook.batch import join_file
from ray_notebook.batch.pools.membership import Membership
from ray_notebook.batch.schedulers import registry
from ray_notebook.batch.schedulers.base import Scheduler
from ray_notebook.cluster.records import ClusterRecord
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.json_data import JsonData
from ray_notebook.host.paths import private_dir
from ray_notebook.host.records import read_record, write_record
from ray_notebook.host.suppressed import log_error, logged

FORMAT = 1

_FILE_NAME = "ledger.json"

_log = logging.getLogger(__name__)


@dataclass
class SubmittedJobs(JsonData):
    """The record of a cluster's workers, with all that is needed to find and cancel their batch jobs."""

    prefix: str = field(default_factory=lambda: f"rnb-{secrets.token_hex(4)}-")
    """Each job's name is this and its worker's id."""
    sites: dict[str, dict[str, str]] = field(default_factory=dict)
    """The variables needed to reach each back end's scheduler. They are saved before its first job is submitted."""
    shared_dirs: tuple[str, ...] = ()
    """The folders that hold a copy of the token."""
    session: str | None = None
    """The session folder of the Ray that the workers belong to."""
    release: str | None = None
    """The release of the supervisor that follows them. Those before 0.2.0 stored none."""
    roster: Membership = field(default_factory=Membership)
    """The pools and workers. The field keeps the name that it has on disk."""

    def scheduler(self, record: ClusterRecord, backend: str, env: dict[str, str] | None = None) -> Scheduler:
        """Open a back end's scheduler in `env`, or else with the variables that were stored for it."""
        env = env or registry.environment_at(self.sites[backend])
        return registry.open_scheduler(backend, env, folder(record) / "local")

    def check_site(self, backend: str, env: dict[str, str]) -> None:
        """Raise if `env` leads to another scheduler than the one whose jobs the back end's one poll follows."""
        pools = [pool for pool in self.roster.pools.values() if pool.backend == backend]
        in_use = [pool.name for pool in pools if pool.maximum or pool.target or self.roster.live(pool.name)]
        site = self.sites.get(backend, {})
        for name in registry.find(backend).site_variables if in_use else ():
            if site.get(name) != env.get(name):
                raise RayNotebookError(
                    f"The pool {in_use[0]!r} was submitted with {name}={site.get(name, '')}, and this would be with "
                    f"{name}={env.get(name, '')}. One cluster follows its {backend} jobs in one place only. "
                    f"Use the same, or first run %ray_workers remove {' '.join(in_use)}."
                )


def folder(record: ClusterRecord) -> Path:
    """Return the cluster's folder for this record, the join file and the workers' logs."""
    return record.folder / "workers"


def load(record: ClusterRecord) -> SubmittedJobs | None:
    """Return the cluster's record, or None if there is none. Raises `NewerFormatError` for a newer release's."""
    data = read_record(folder(record) / _FILE_NAME, FORMAT)
    if data is None:
        return None
    try:
        return SubmittedJobs.from_dict(data)
    except (AttributeError, TypeError) as error:
        log_error(_log, "reading the record of submitted jobs", error)
        # The names alone are enough to cancel the jobs.
        return SubmittedJobs(**{name: data[name] for name in ("prefix", "sites") if name in data})


def save(record: ClusterRecord, content: dict[str, object], *, durable: bool = False) -> None:
    """Write `content`, which is from `SubmittedJobs.to_dict`, as the cluster's record."""
    write_record(private_dir(folder(record)) / _FILE_NAME, FORMAT, content, durable=durable)


def cancel_leftovers(record: ClusterRecord) -> str:
    """Cancel the workers' jobs of a stopped cluster. Return a warning about those that may be left, or ""."""
    try:
        submitted = load(record) if record.is_local else None
    except RayNotebookError as error:
        return str(error)
    if submitted is None:
        return ""
    for shared in submitted.shared_dirs:
        join_file.remove(Path(shared))
    faults = []
    for backend in list(submitted.sites):
        try:
            registry.cancel_all(submitted.scheduler(record, backend), submitted.prefix)
            del submitted.sites[backend]
        except RayNotebookError as error:
            faults.append(str(error))
    if faults:
        return (
            f"{' '.join(faults)} So jobs named {submitted.prefix}* may be left. They end by themselves when they find "
            "the cluster gone, and the next %ray_stop or %ray_start tries again."
        )
    with logged(_log, "removing the record of submitted jobs", OSError):
        (folder(record) / _FILE_NAME).unlink(missing_ok=True)
    return ""

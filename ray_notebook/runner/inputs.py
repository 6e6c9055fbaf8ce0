"""This module saves and loads what a job starts from: its cell, the variables that it reads, and its surroundings.

The full environment, and variables that look like credentials, reach the job through memory and are not stored.
"""

import functools
import linecache
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from ray_notebook import checkpoints
from ray_notebook.checkpoints import caveats, settings
from ray_notebook.checkpoints.load import restoring
from ray_notebook.checkpoints.serializers.credentials import is_credential
from ray_notebook.checkpoints.storage import manifest
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import trust
from ray_notebook.host.files import read_bytes, write_atomic
from ray_notebook.host.json_data import JsonData
from ray_notebook.host.paths import private_dir
from ray_notebook.host.records import read_record, write_record
from ray_notebook.host.shell import current_shell
from ray_notebook.runner import records, seeding, sources
from ray_notebook.runner.cell import CellNames
from ray_notebook.runner.records import JobRecord

_SPEC = "setting.json"
_ARGUMENTS = "arguments.pickle"


@dataclass(frozen=True)
class JobSpec(JsonData):
    """The record of what a job runs and where: its code, working folder, import path and the names of its inputs."""

    python: str
    """The cell as plain Python."""
    folder: str
    path: list[str]
    variables: list[str]
    withheld: list[str]
    """Variables that look like credentials."""
    unsent: dict[str, str]
    """Variables that the cell may not need, and why each could not be sent."""
    sources: dict[str, str]
    """The file in the job's folder that has the source of each of its functions."""
    environment: dict[str, str]
    """What cells had set to a literal that is no credential, which a resume from elsewhere would lack."""
    withheld_environment: list[str]
    options: dict[str, Any]
    """The cluster's, for a resume that has to start it."""
    linked: list[str] = field(default_factory=list)
    """The variables that the cell does not read, and without which it can run."""
    seeded: list[str] = field(default_factory=list)
    """The global random generators that start from the state which they had in the notebook."""


def save(
    folder: Path,
    python: str,
    names: CellNames,
    namespace: dict[str, Any],
    arguments: Mapping[str, Any],
    options: Mapping[str, Any],
) -> JobSpec:
    """Write a new job's inputs into its folder. Raises, with their names, if needed variables cannot be saved."""
    target = private_dir(folder / records.INPUTS)
    wanted = names.sent
    withheld = {name for name in wanted if type(namespace[name]) is str and is_credential(name, namespace[name])}
    _note_script()
    stored = checkpoints.save_values(target, namespace, wanted - withheld)
    unsent = {variable.name: variable.reason for variable in stored if _is_unusable(variable, python)}
    if obstacles := {name: reason for name, reason in unsent.items() if name in names.needed}:
        raise RayNotebookError(_refusal(obstacles))
    variables = sorted(wanted - withheld - unsent.keys())
    literals, computed = settings.variables_to_store()
    spec = JobSpec(
        python=python,
        folder=_working_folder(),
        path=[entry for entry in sys.path if isinstance(entry, str)],
        variables=variables,
        withheld=sorted(withheld),
        unsent=unsent,
        sources=sources.save(folder, namespace, variables),
        environment=literals,
        withheld_environment=computed,
        options=dict(options),
        linked=sorted(names.linked),
        seeded=seeding.generators_to_send(),
    )
    write_atomic(target / _ARGUMENTS, cloudpickle.dumps(dict(arguments)))
    write_atomic(folder / records.CELL, checkpoints.redact(python).encode(errors="replace"))
    write_record(target / _SPEC, records.FORMAT, asdict(spec))
    return spec


def read_spec(job: JobRecord) -> JobSpec:
    """Read the job's `JobSpec`. Raises if it is gone, as it is once the job has finished."""
    trust.require(job.folder / records.INPUTS, "the job is not run from there")
    data = read_record(job.folder / records.INPUTS / _SPEC, records.FORMAT) or {}
    try:
        return JobSpec.from_dict(data)
    except TypeError:
        raise RayNotebookError(f"The saved inputs of the job {job.name} are gone. Run its cell again.") from None


def read_arguments(job: JobRecord) -> dict[str, Any]:
    """Read the arguments with which the notebook was connected to Ray, so that the job can connect in the same way."""
    return dict(cloudpickle.loads(read_bytes(job.folder / records.INPUTS / _ARGUMENTS)))


def load(job: JobRecord, spec: JobSpec, namespace: dict[str, Any]) -> None:
    """Give this process the kernel's settings, and `namespace` the inputs. Raises if one that is read does not load."""
    folder = job.folder / records.INPUTS
    settings.note_cell(spec.python)
    environment = restoring.newest(folder, None).environment
    with settings.restoring(environment, quiet=True) as notes:
        report = checkpoints.load_values(folder, namespace)
    seeding.set_states(spec.seeded, environment, folder)
    sent = [variable for variable in (*report.lost, *report.restored) if variable.name in spec.variables]
    faulty = [variable for variable in sent if _is_unusable(variable, spec.python)]
    notes += [f"The job's copy of `{v.name}` differs. {v.caveat}" for v in sent if v.caveat and v not in faulty]
    for note in notes:
        print(note, file=sys.stderr)
    if any(variable.name not in spec.linked for variable in faulty):
        reasons = "; ".join(f"`{variable.name}`: {variable.reason}" for variable in faulty)
        raise RayNotebookError(f"Its inputs could not be loaded. {reasons}.")
    for variable in faulty:
        namespace.pop(variable.name, None)
    sources.attach(job.folder, spec.sources, namespace, namespace.keys() & spec.variables)
    for name in spec.unsent:
        namespace.pop(name, None)


@functools.cache
def _note_script() -> None:
    """Count a script's text as a cell, so that the environment variables which it sets to literals are stored."""
    if current_shell() is None:
        file = getattr(sys.modules["__main__"], "__file__", "")
        is_inline = sys.argv[:1] == ["-c"]
        settings.note_cell(sys.orig_argv[-len(sys.argv)] if is_inline else "".join(linecache.getlines(file)))


def _is_unusable(variable: checkpoints.Variable, python: str) -> bool:
    """Return whether the job cannot work with this input. Any other caveat is told, and the job goes on."""
    needs_history = caveats.NO_HISTORY in (variable.caveat or "") and "backward(" in python
    return not variable.saved or caveats.lacks_refs(variable.caveat) or needs_history


def _refusal(obstacles: Mapping[str, str]) -> str:
    lines = [f"  {name}: {reason}" for name, reason in obstacles.items()]
    step = "Create such things inside the job's cell."
    if any(manifest.UNFINISHED in reason for reason in obstacles.values()):
        step = "Wait for this kernel's tasks with ray.get, or submit them inside the job's cell."
    return "\n".join(["The job was not started, because it reads what cannot be sent to it:", *lines, step])


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise RayNotebookError("The working folder no longer exists. Change to one that does, with %cd.") from None

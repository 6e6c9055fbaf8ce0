"""Writes the bash script of a batch job, and reads what that script reports. It has no side effects."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ray_notebook.batch.options import JobOptions

STARTED_VARIABLE = "RAY_NOTEBOOK_JOB_STARTED"

_LOG_PREFIX = "ray-notebook: "
_EXIT = re.compile(rf"{_LOG_PREFIX}the job ended with status (\d+)$", re.MULTILINE)
_SIGNAL = re.compile(rf"{_LOG_PREFIX}the job got (SIG\w+)$", re.MULTILINE)
_SETUP = re.compile(rf"{_LOG_PREFIX}cannot set up the job: (.*)$", re.MULTILINE)

# `conda activate` is a shell function, which a batch job's shell does not have yet.
_CONDA_HOOK = """\
if ! declare -F conda >/dev/null; then
  if tool=$({conda}); then
    eval "$("$tool" shell.bash hook)"
  elif tool=$({mamba}); then
    eval "$("$tool" shell hook --shell bash)"
    conda() {{ "${{tool##*/}}" "$@"; }}
  else
    fail 'conda is not on the PATH. Load it with --prologue.'
  fi
fi"""

# Grid Engine's `unix_behavior` and Slurm start no login shell, and `module` is a function that a login shell defines.
# The profile may replace the PATH that the job was given.
_MODULE_HOOK = "command -v module >/dev/null || { given=$PATH; . /etc/profile; PATH=$given:$PATH; }"

# The set-up is shell code, which can also end the script with `exit`, `set -e` or a syntax error.
_SETUP_TRAPS = """\
trap '[ -z "$unfinished" ] || fail "$unfinished"' EXIT
trap 'unfinished=; got=TERM; echo "{says}the job ended with status 143"; {sign}exit 143' TERM INT USR2"""

# Grid Engine warns the whole process group with SIGUSR1 or 2, which would end the command's processes unprepared.
_RUN = """\
set +eu
(trap '' USR1 USR2 XCPU; exec -- {command}) &
child=$!
for signal in {signals}; do
  trap "got=$signal; kill -TERM $child 2>/dev/null; echo '{says}the job got SIG$signal'" $signal
done
while kill -0 "$child" 2>/dev/null; do wait "$child"; done
wait "$child"
status=$?
# bash loses the status of a child that ends just as a trap runs.
[ "$status" -ge 0 ] || status=143
# Slurm signals a job's processes one by one, and this script last. A command that ended well may have been cancelled.
[ "$status" != 0 ] || [ -z "$SLURM_JOB_ID" ] || sleep 1
echo "{says}the job ended with status $status"{sign}
# To Grid Engine, 99 means "run me again" and 100 "hold me".
case $status in 99|100) exit 1 ;; *) exit "$status" ;; esac"""


@dataclass(frozen=True)
class BatchJobSpec:
    """All that is needed to write and submit one batch job."""

    name: str
    """The job's name: letters, digits and dashes, beginning with a letter."""
    command: tuple[str, ...]
    log: str
    """The absolute path that gets the job's output and errors."""
    options: JobOptions
    folder: str | None = None
    """The working folder if `options.cwd` names none, and if it exists where the job runs."""
    conda_exe: str = "conda"
    mamba_exe: str = "mamba"
    """The programs to use if the job's PATH has neither conda nor mamba."""
    variables: tuple[tuple[str, str], ...] = ()
    status_dir: str | None = None
    """A folder in which the job creates `started`, so that a duplicate exits at once, and writes its exit to `ended`.

    The log cannot be trusted for that, because the command can print anything. With this folder, a suspension also
    pauses the job and does not end it.
    """


@dataclass(frozen=True)
class JobExit:
    """How a job's command ended, as its script wrote it to the file `ended`."""

    status: int
    seconds: int
    signal: str | None
    """The signal that the job got. A command that then exits with 0 has still not finished."""

    @property
    def succeeded(self) -> bool:
        """Whether the command exited with 0 and the job got no signal."""
        return self.status == 0 and self.signal is None


def parse_job_exit(text: str) -> JobExit | None:
    """Parse the file `ended`. Return None if it is not complete yet."""
    found = re.fullmatch(r"([0-9]{1,3}) ([0-9]{1,10}) (\w*)\n", text)
    return JobExit(int(found[1]), int(found[2]), found[3] or None) if found else None


def quote(text: str) -> str:
    """Quote text as one bash word on one line, since to Grid Engine any line beginning with `#$` is a directive."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(text))
    return f"$'{''.join(escaped)}'"


def directive_word(text: str) -> str:
    """Put double quotes round a value that has spaces. `options` has refused values for which that is not enough."""
    return f'"{text}"' if " " in text else text


def log_directive_path(spec: BatchJobSpec) -> str:
    """Return the log's path for a directive, or /dev/null if the script has to open the log itself.

    Schedulers give a meaning to `%`, `$`, `:` and other characters in this path.
    """
    return spec.log if re.fullmatch(r"[\w./-]+", spec.log, re.ASCII) else os.devnull


def render(spec: BatchJobSpec, prefix: str = "", directives: Sequence[str] = ()) -> str:
    """Return the job's script. The `directives` and those from `--extra` become lines that begin with `prefix`."""
    options = spec.options
    kept = [line for line in directives if not any(text in line for text in options.skip)]
    extra = [line.removeprefix(prefix).strip() for line in options.extra]
    lines = ["#!/bin/bash", *(f"{prefix} {line}" for line in (*kept, *extra)), ""]
    if log_directive_path(spec) != spec.log or kept != list(directives) or extra or not directives:
        lines.append(f"exec >>{quote(spec.log)} 2>&1")
    if spec.status_dir:
        lines += [
            f"mkdir {quote(spec.status_dir + '/started')} 2>/dev/null || exit 0",
            f'got=; trap : USR1; sign() {{ echo "$1 $SECONDS $got" >{quote(spec.status_dir + "/ended")}; }}',
        ]
    sign = "sign 1; " if spec.status_dir else ""
    lines += [
        f"export {STARTED_VARIABLE}=$(date +%s)",
        *(f"export {name}={quote(value)}" for name, value in spec.variables),
        f'fail() {{ unfinished=; echo "{_LOG_PREFIX}cannot set up the job: $1"; {sign}exit 1; }}',
    ]
    if any(re.search(r"\b(module|ml)\s", code) for code in options.prologue):
        lines.append(_MODULE_HOOK)
    if options.cwd:
        lines.append(f"cd {quote(options.cwd)} || fail 'its working folder cannot be entered. Check --cwd.'")
    elif spec.folder:
        lines.append(f"cd {quote(spec.folder)} 2>/dev/null")
    if steps := _setup_steps(spec):
        lines.append(_SETUP_TRAPS.format(says=_LOG_PREFIX, sign="sign 143; " if spec.status_dir else ""))
        for code, fault in steps:
            lines += [f"unfinished={quote(fault)}", "{", code, '} || fail "$unfinished"']
        lines.append("unfinished=")
    command = " ".join(map(quote, spec.command))
    signals, sign = ("TERM INT USR2 XCPU", '\nsign "$status"') if spec.status_dir else ("TERM INT USR1 USR2 XCPU", "")
    return "\n".join([*lines, "", _RUN.format(command=command, says=_LOG_PREFIX, signals=signals, sign=sign), ""])


def _setup_steps(spec: BatchJobSpec) -> list[tuple[str, str]]:
    """Return the shell code that runs before the command, each piece with the words for its failure."""
    options = spec.options
    steps = [(code, "its --prologue failed.") for code in options.prologue]
    if options.conda_env:
        conda, mamba = _first_of("conda", spec.conda_exe), _first_of("micromamba", "mamba", spec.mamba_exe)
        code = f"{_CONDA_HOOK.format(conda=conda, mamba=mamba)}\nconda activate {quote(options.conda_env)}"
        steps.append((code, "its --conda-env cannot be activated."))
    elif options.venv:
        steps.append((f". {quote(options.venv + '/bin/activate')}", "its --venv cannot be activated."))
    return steps


def _first_of(*programs: str) -> str:
    return " || ".join(f"command -v {quote(program)}" for program in dict.fromkeys(programs))


def exit_status(log: str) -> int | None:
    """Return the command's exit status from the log. The script writes it there, so no accounting is needed."""
    found = _EXIT.findall(log)
    return int(found[-1]) if found else None


def first_signal(log: str) -> str | None:
    """Return the name of the first signal that the job got, from its log.

    Grid Engine sends SIGUSR2 before a kill, SIGUSR1 before a suspension or at `s_rt`, and SIGXCPU at `s_vmem`.
    """
    found = _SIGNAL.search(log)
    return found[1] if found else None


def setup_fault(log: str) -> str | None:
    """Return why the script failed before it ran the command, from its log."""
    found = _SETUP.search(log)
    return found[1] if found else None

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_notebook.batch.options import JobOptions
from ray_notebook.batch.pools import worker_exit
from ray_notebook.batch.schedulers import script, sge, slurm
from ray_notebook.batch.schedulers.script import BatchJobSpec
from ray_notebook.batch.schedulers.sge import Complex
from ray_notebook.errors import RayNotebookError
from support.waiting import wait_for

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
texts = st.text(st.sampled_from("ab $`'\"\\\n\r\t#!;*(){}é\x1b\u2028-"), max_size=12)
LARGE = {"cpus": 8, "memory": 32 * 2**30, "gpus": 1, "walltime": 26 * 3600}


def spec(*command, log="/logs/a.log", **options):
    return BatchJobSpec("job-1", command or ("true",), str(log), JobOptions(**options))


def run(tmp_path, *command, env=None, **options):
    job = spec(*command, log=tmp_path / "log", **options)
    subprocess.run(["bash", "-c", script.render(job)], env={**os.environ, **(env or {})})
    return (tmp_path / "log").read_text()


@quick
@given(st.lists(texts, min_size=1, max_size=20))
def test_any_text_is_one_word_on_one_line(words):
    line = " ".join(map(script.quote, words))
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True).stdout.decode()
    assert printed.split("\0")[:-1] == words
    assert len(line.splitlines()) == 1


@quick
@given(texts)
def test_no_path_or_argument_becomes_a_directive(text):
    text = f"/{text}\n#$ -q other"
    job = spec(text, log=text, cwd=text, conda_env=text)
    lines = [line for line in script.render(job, "#$", sge.directives(job, {})).splitlines() if line[:2] == "#$"]
    assert lines == ["#$ -N job-1", "#$ -S /bin/bash", "#$ -o /dev/null", "#$ -j y", "#$ -r n", "#$ -notify"]


@pytest.mark.parametrize(
    ("consumable", "per", "wanted"),
    [("NO", None, "4096M"), ("YES", None, "4096M"), ("JOB", None, "32768M"), ("YES", "job", "32768M")],
)
def test_grid_engine_gets_memory_as_the_site_counts_it(consumable, per, wanted):
    job = spec(**LARGE, memory_resource="tmem", memory_per=per)
    lines = sge.directives(job, {"tmem": Complex("MEMORY", consumable)})
    assert lines[-4:] == ["-pe smp 8", "-l h_rt=26:00:00", f"-l tmem={wanted}", "-l gpu=1"]


@quick
@given(st.integers(1, 256), st.integers(10**6, 10**13))
def test_the_slots_together_get_the_memory_that_was_stated(cpus, memory):
    each = int(sge.directives(spec(cpus=cpus, memory=memory), {})[-1].removeprefix("-l mem_free=")[:-1]) * 2**20
    assert memory <= each * cpus < memory + cpus * 2**20


def test_gpus_that_are_counted_for_each_slot_are_never_multiplied():
    assert sge.directives(spec(**LARGE), {"gpu": Complex("DOUBLE", "YES")})[-1] == "-l gpu=0.125"
    assert sge.directives(spec(cpus=2, gpus=2), {"gpu": Complex("INT", "YES")})[-1] == "-l gpu=1"
    with pytest.raises(RayNotebookError, match="cannot be divided"):
        sge.directives(spec(**LARGE), {"gpu": Complex("INT", "YES")})
    assert "gpu" not in str(sge.directives(spec(**LARGE, skip=("gpu=",)), {"gpu": Complex("INT", "YES")}))


def test_slurm_gets_one_task_on_one_node_with_skips_and_extras():
    job = spec(
        **LARGE, queue="big", account="my lab", gpu_resource="gpu:a100", skip=("--nodes",), extra=("#SBATCH -x a",)
    )
    lines = [line[8:] for line in slurm.Slurm({}, Path()).script(job).splitlines() if line.startswith("#SBATCH ")]
    assert lines[3:] == [
        *("--no-requeue", "--ntasks=1", "--cpus-per-task=8", "--partition=big", '--account="my lab"'),
        *("--time=26:00:00", "--mem=32768M", "--gres=gpu:a100:1", "-x a"),
    ]


def test_the_prologue_and_the_environment_come_before_the_command(tmp_path):
    (venv := tmp_path / "my env").joinpath("bin").mkdir(parents=True)
    (venv / "bin/activate").write_text('export ORDER="$ORDER venv"')
    log = run(tmp_path, "printenv", "ORDER", venv=str(venv), prologue=("ORDER=first # note", "ORDER+=,second"))
    assert log.splitlines()[0] == "first,second venv"
    assert script.exit_status(log) == 0


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_a_conda_environment_is_activated_in_a_shell_that_has_no_conda_yet(tmp_path):
    (tmp_path / "envs/ml/conda-meta").mkdir(parents=True)
    log = run(tmp_path, "printenv", "CONDA_PREFIX", conda_env=str(tmp_path / "envs/ml"))
    assert str(tmp_path / "envs/ml") in log.splitlines()


@pytest.mark.parametrize(
    "options",
    [
        *({name: "/no/where"} for name in ("cwd", "venv", "conda_env")),
        *({"prologue": (code,)} for code in ("false", ". /missing.sh || exit 1", "exit 0", "if", "set -u; : $NO_SUCH")),
    ],
    ids=str,
)
def test_a_failed_step_stops_the_job_and_names_its_option(tmp_path, options):
    log = run(tmp_path, "echo", "it ran", **options)
    assert "it ran" not in log
    assert next(iter(options))[:3] in script.setup_fault(log)
    assert log.count("cannot set up") == 1 and worker_exit.explain(worker_exit.ExitFacts(log)).cause == "setup"


def test_a_job_that_is_cancelled_during_its_prologue_has_not_failed(tmp_path):
    log = run(tmp_path, "echo", "it ran", prologue=("kill -TERM $$",))
    assert "it ran" not in log and worker_exit.explain(worker_exit.ExitFacts(log)).cause == "cancelled"


def test_a_prologue_keeps_its_own_clean_up(tmp_path):
    log = run(tmp_path, "true", prologue=("trap 'echo cleaned' EXIT",))
    assert log.splitlines() == ["ray-notebook: the job ended with status 0", "cleaned"]


def test_grid_engines_warning_reaches_the_command_as_sigterm_and_its_children_not_at_all(tmp_path):
    body = "sleep 600 & trap 'kill -0 $! && echo child lives; kill $!; exit 3' TERM; echo ready; wait"
    job = subprocess.Popen(
        ["bash", "-c", script.render(spec("bash", "-c", body, log=tmp_path / "log"))], process_group=0
    )
    wait_for(lambda: (tmp_path / "log").exists() and "ready" in (tmp_path / "log").read_text())
    os.killpg(job.pid, signal.SIGUSR2)
    assert job.wait() == 3
    assert "child lives" in (tmp_path / "log").read_text()


def test_a_command_that_slurm_signals_before_the_script_has_not_succeeded(tmp_path):
    """The command exits with 0, and only when it has gone does its script get the signal."""
    command = "script=$PPID own=$$; (while kill -0 $own; do :; done 2>/dev/null; sleep 0.1; kill -TERM $script) &"
    job = BatchJobSpec("job-1", ("bash", "-c", command), str(tmp_path / "log"), JobOptions(), status_dir=str(tmp_path))
    subprocess.run(["bash", "-c", script.render(job)], env={**os.environ, "SLURM_JOB_ID": "1"})
    ended = script.parse_job_exit((tmp_path / "ended").read_text())
    assert (ended.status, ended.signal, ended.succeeded) == (0, "TERM", False)

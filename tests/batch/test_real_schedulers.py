"""Workers on real Grid Engine and Slurm, and on a second machine, as a user on a login node has them."""

import contextlib
import json
import shlex
import subprocess
from pathlib import Path

import pytest

from support import nvml, schedulers
from support.waiting import wait_for
from support.workers import ask, findings, pool, worker, workers

site, grid_engine, slurm, rig = schedulers.site, schedulers.grid_engine, schedulers.slurm, schedulers.rig

LISTEN = ("--listen", schedulers.INTERFACE, "--num-cpus", "0", "--object-store-memory", "100MB")
QUICK = ("--poll-interval", "0.5")
# Runs each line that it is sent, and answers with the value. It writes once, since Ray's threads print there too.
DRIVER = """
import json, os, socket, sys, time, ray, ray_notebook
ray_notebook.start(quiet=True, no_state=True)
for line in sys.stdin:
    os.write(1, b"\\n= " + json.dumps(eval(line)).encode() + b"\\n")
"""
DEATHS = "[n['DeathReasonMessage'] for n in ray.nodes() if n['NodeID'] == {!r} and not n['Alive']]"


class Driver:
    def __init__(self, user):
        command = [user.site.python, "-c", DRIVER]
        self.process = subprocess.Popen(command, env=user.env(), cwd=user.work, stdin=-1, stdout=-1, text=True)

    def send(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def result(self):
        return json.loads(next(line for line in self.process.stdout if line.startswith("= "))[2:])

    def value(self, expression):
        self.send(expression)
        return self.result()


@pytest.fixture(scope="module")
def login(site, grid_engine, slurm, tmp_path_factory):
    """A user whose head has no CPUs, with a driver attached."""
    user = schedulers.SiteUser(tmp_path_factory.mktemp("login"), site)
    user.cli("start", *LISTEN)
    user.driver = Driver(user)
    yield user
    user.driver.process.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):  # a failed test may have left it waiting
        user.driver.process.wait(30)
    user.leave()


@pytest.fixture
def user(login):
    yield login
    ask(login, "workers_remove", names=[pool["name"] for pool in ask(login, "workers")["pools"]])


@pytest.fixture
def newcomer(site, rig, tmp_path):
    user = schedulers.SiteUser(tmp_path, site)
    user.cli("start", *LISTEN)
    yield user
    user.leave()


def token_of(user):
    return Path(user.site.root + user.record()["temp_dir"], "token").read_text()


def node_processes(site):
    return [line for line in site.processes() if "start_worker.py" in line or "batch.node" in line]


def test_waiting_work_runs_on_a_submitted_worker_and_a_cancelled_one_leaves(user, rig):
    name = f"{rig.backend}_story"
    user.driver.send("ray.get(ray.remote(num_gpus=1)(lambda: print('far away') or os.getcwd()).remote())")
    wait_for(lambda: "never_fits" in findings(user))
    blocker = user.site.sh(
        "echo 'sleep 600' | qsub -terse -l gpu=2 -o /dev/null -j y"
        if rig.backend == "sge"
        else "sbatch --parsable --gres=gpu:2 -o /dev/null --wrap 'sleep 600'"
    ).strip()
    sizes = ("--cpus", "2", "--memory", "2GB", "--gpus", "1", "--walltime", "2:00:00")
    user.cli("workers", "add", rig.backend, "--pool", name, *sizes, *QUICK)

    assert wait_for(lambda: "says" in findings(user).get("waiting_for_workers", {}).get("message", ""))
    assert "never_fits" not in findings(user)
    rig.cancel(blocker)
    assert user.driver.result() == str(user.work)

    joined = worker(user, f"{name}-1", "joined")
    assert 7000 < joined["ends_at"] - joined["since"] <= 7200
    usage = wait_for(lambda: workers(user, "joined")[0]["usage"])
    assert usage["cpu_total"] == 2 and 2e7 < usage["memory_used"] < usage["memory_total"] < 2.01e9
    assert "far away" in user.cli("logs", "<lambda>").stdout

    token = token_of(user)
    seen = [*user.site.processes(), user.site.sh("cat /proc/[0-9]*/environ 2>/dev/null | tr -d '\\200-\\377' || true")]
    files = [path for root in (user.home, rig.root) for path in root.rglob("*") if path.is_file()]
    assert token not in "".join(seen)
    assert [path.name for path in files if token.encode() in path.read_bytes()] == ["ticket.json"]

    # The raylet tells Ray that it leaves. Otherwise Ray would notice only after 15 s of failed health checks.
    rig.cancel(joined["job_id"])
    (reason,) = wait_for(lambda: user.driver.value(DEATHS.format(joined["node_id"])))
    # Slurm signals every process of the job, so the raylet may see its agent end first.
    assert reason == "received SIGTERM" or reason.endswith("raylet fate-shares with it.")
    assert worker(user, f"{name}-1", "left")["cause"] == "cancelled"
    assert pool(user, name)["target"] == 0
    wait_for(lambda: not rig.jobs() and not node_processes(user.site))


@pytest.mark.extended
def test_a_worker_that_is_not_told_its_gpus_takes_none_and_the_advice_works(user, grid_engine, tmp_path):
    machine = nvml.Machine(nvml.build(tmp_path), tmp_path).gpu().gpu()
    driver = shlex.join(["export", *(f"{name}={value}" for name, value in machine.env.items())])
    add = ("workers", "add", "sge", "--gpus", "1", "--prologue", driver, *QUICK)
    user.cli(*add, "--pool", "untold")
    assert "takes no GPU" in worker(user, "untold-1", "failed")["reason"]
    ask(user, "workers_remove", names=["untold"])
    user.cli(*add, "--prologue", "export CUDA_VISIBLE_DEVICES=1")
    assert (
        user.driver.value("ray.get(ray.remote(num_gpus=1)(lambda: os.getenv('CUDA_VISIBLE_DEVICES')).remote())") == "1"
    )


def test_a_refusal_reaches_the_user_and_leaves_no_pool(user, rig):
    done = user.cli("workers", "add", rig.backend, "--count", "3", "--gpus", "5", check=False)
    assert done.returncode == 1 and "refused the job" in done.stderr
    assert ask(user, "workers") == {"pools": [], "workers": []}


def test_a_machine_on_another_network_namespace_joins_and_leaves(user, tmp_path):
    (tmp_path / "token").write_text(token_of(user) + "\n")
    (tmp_path / "wrong").write_text("0" * 64)
    address = user.record()["address"]
    there = {"python": user.site.other_python, "env": {"RAY_NOTEBOOK_HOME": tmp_path / "home"}, "check": False}
    assert "--token-file" in user.cli("join", address, **there).stderr
    assert "refused the token" in user.cli("join", address, "--token-file", tmp_path / "wrong", **there).stdout
    assert (
        "cannot reach"
        in user.cli("join", f"{schedulers.ADDRESS}:1", "--token-file", tmp_path / "token", **there).stdout
    )

    command = [
        there["python"],
        "-m",
        "ray_notebook",
        "join",
        address,
        "--token-file",
        tmp_path / "token",
        "--cpus",
        "1",
    ]
    node = subprocess.Popen(command, env=user.env(there["env"]), stdout=-1, text=True)
    (user.work / "nearby.py").write_text("import os, socket\ndef look(): return socket.gethostname(), os.getenv('KEY')")
    user.driver.value("os.environ.update(KEY='for this machine')")
    assert user.driver.value("ray.get(ray.remote(lambda: __import__('nearby').look()).remote())") == ["node2", None]
    (joined,) = wait_for(lambda: [w for w in workers(user, "joined") if w["usage"]])
    assert joined["host"] == schedulers.OTHER_HOST
    assert schedulers.OTHER_ADDRESS in user.cli("logs", f"{joined['id']}:raylet", "-n", "1000").stdout

    user.cli("workers", "remove", joined["id"])
    assert "no longer needed" in node.communicate()[0] and node.returncode == 0
    assert not node_processes(user.site)


@pytest.mark.extended
def test_a_worker_that_cannot_reach_the_head_says_so(user, slurm, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/activate").write_text(f"PATH={tmp_path}/bin:$PATH")
    (tmp_path / "bin/python").write_text(f'#!/bin/sh\nexec unshare --net {user.record()["python"]} "$@"')
    (tmp_path / "bin/python").chmod(0o755)
    user.cli("workers", "add", "slurm", "--pool", "cut", "--venv", tmp_path, *QUICK)
    failed = worker(user, "cut-1", "failed")
    assert failed["cause"] == "unreachable" and user.record()["address"] in failed["reason"]


@pytest.mark.extended
def test_a_busy_worker_leaves_ahead_of_its_walltime_and_is_replaced(user, grid_engine):
    user.driver.value("bool(globals().update(long=ray.remote(max_retries=0)(lambda: time.sleep(600)).remote()))")
    user.cli("workers", "add", "sge", "--pool", "brief", "--walltime", "20s", *QUICK)
    assert worker(user, "brief-1", "failed")["cause"] == "walltime"
    worker(user, "brief-2", "starting")


@pytest.mark.extended
def test_workers_outlast_a_scheduler_that_is_down(user, grid_engine):
    user.cli("workers", "add", "sge", "--pool", "calm", "--wait", *QUICK)
    grid_engine.pause()
    try:
        assert "does not answer" in wait_for(lambda: pool(user, "calm")["notice"])
        user.cli("workers", "scale", "2")
        assert user.driver.value("ray.get(ray.remote(lambda: 5).remote())") == 5
    finally:
        grid_engine.resume()
    wait_for(lambda: len(workers(user, "joined")) == 2 and not pool(user, "calm")["notice"])
    assert len(grid_engine.jobs()) == 2


def fill_and_kill_supervisor(user, rig):
    user.cli("workers", "add", rig.backend, "--count", "2", "--cpus", "8", "--memory", "2GB", *QUICK)
    # Its own jobs, not those that an earlier test's cluster is still cancelling.
    wait_for(lambda: len([each for each in workers(user) if each["job_id"]]) == 2 and len(rig.jobs()) == 2)
    user.site.sh(f"kill -KILL {user.record()['supervisor']['pid']}")


def test_stop_cancels_the_jobs_of_a_supervisor_that_was_killed(newcomer, rig):
    fill_and_kill_supervisor(newcomer, rig)
    newcomer.cli("stop")
    wait_for(lambda: not rig.jobs() and not node_processes(rig.site), 20)
    assert not list(newcomer.home.rglob("ticket.json"))


@pytest.mark.parametrize("rig", ["slurm"], indirect=True)
def test_the_next_start_cancels_them_too(newcomer, rig):
    fill_and_kill_supervisor(newcomer, rig)
    newcomer.cli("start")
    wait_for(lambda: not rig.jobs() and not node_processes(rig.site), 20)
    wait_for(lambda: ask(newcomer, "workers")["pools"])
    assert "supervisor died" in pool(newcomer, "slurm")["notice"]


@pytest.mark.extended
@pytest.mark.parametrize("rig", ["grid_engine"], indirect=True)
def test_a_worker_whose_head_is_gone_exits(newcomer, rig):
    newcomer.cli("workers", "add", "sge", "--wait", *QUICK)
    record = newcomer.record()
    gcs = f"$(grep -l '{record['temp_dir']}.*gcs_serve[r]' /proc/[0-9]*/cmdline -a | cut -d/ -f3)"
    rig.site.sh(f"kill -KILL {record['supervisor']['pid']} {record['head']['pid']} {gcs}", check=False)
    wait_for(lambda: not rig.jobs() and not node_processes(rig.site), 30)

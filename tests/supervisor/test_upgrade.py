"""A cluster that the first release started goes on working after the package is upgraded under it."""

import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import ray_notebook
from ray_notebook.host import rpc
from ray_notebook.host.processes import ProcessId
from support.jobs import job_state
from support.needs import need
from support.users import START
from support.waiting import wait_for
from support.workers import workers

pytestmark = pytest.mark.extended

RELEASE = "3decf13"
PACKAGE = Path(ray_notebook.__file__).parent
ROOT = Path(__file__).parents[2]

TASKS = """
import os, time, ray, ray_notebook
def on(node):
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as Affinity
    return ray.remote(lambda: os.environ["LATE"]).options(scheduling_strategy=Affinity(node["NodeID"], False)).remote()
def on_each_node():
    return ray.get([on(node) for node in ray.nodes() if node["Alive"]], timeout=90)
@ray.remote(num_cpus=0)
def forever(flag):
    open(flag, "w").close()
    while True: time.sleep(0.05)
"""


@pytest.fixture
def installed(user, tmp_path):
    """The release's package, in a folder that comes first on the import path of all that the user starts."""
    need(shutil.which("git"), "git")
    archive = subprocess.run(["git", "archive", RELEASE, "ray_notebook"], cwd=ROOT, capture_output=True)
    need(archive.returncode == 0, f"the commit {RELEASE} in git's history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    user.variables["PYTHONPATH"] = str(tmp_path)
    return tmp_path / "ray_notebook"


def wait_for_workers(user, count):
    wait_for(lambda: len(workers(user, "joined")) == count, 180, f"{count} workers to join")


def run_job(user, kernel, name):
    kernel.run(f"%%ray_job {name}\n{name} = ray.get(ray.remote(lambda: {name!r}).remote())")
    kernel.run(f"%ray_jobs wait {name}")
    assert kernel.value(name) == name and job_state(user, name) == "finished"


@pytest.mark.timeout(900)
def test_the_releases_cluster_works_with_the_present_code(user, new_kernel, installed):
    old = new_kernel()
    old.run(f"{START}\n{TASKS}\n%ray_workers add local --cpus 1")
    assert old.value("[ray_notebook.__file__, 'ray_notebook.notebook' in __import__('sys').modules]") == [
        *(str(installed / "__init__.py"), True)
    ]
    wait_for_workers(user, 1)
    run_job(user, old, "before")
    first = user.record()

    shutil.rmtree(installed)
    shutil.copytree(PACKAGE, installed, ignore=shutil.ignore_patterns("__pycache__"))

    old.run("import numpy\nlate = ray.put({'a': numpy.arange(100_000), 'b': ray.get(ray.remote(lambda: 7).remote())})")
    for cell in ("%ray_state save", "%ray_stop", "import ray_notebook.state"):
        assert "needs a restart of the kernel" in old.run(cell, check=False).error
    old.restart()
    old.run(f"{START}\n%ray_state restore")
    assert old.value("[before, ray.get(late)['b'], len(ray.get(late)['a'])]") == ["before", 7, 100_000]
    old.shutdown(now=False)

    kernel = new_kernel(env={"JPY_SESSION_NAME": str(user.work / "new.ipynb")})
    assert "Attached to" in kernel.run(f"{START}\n{TASKS}\nos.environ['LATE'] = 'seen'").text
    assert kernel.value("[ray_notebook.__file__, 'ray_notebook.recovery' in __import__('sys').modules]") == [
        *(str(installed / "__init__.py"), True)
    ]
    assert kernel.value("on_each_node()") == ["seen"] * 2
    modules = kernel.value("ray.get(ray.remote(lambda: list(__import__('sys').modules)).remote())")
    assert "ray_notebook.engine.preload" in modules and "ray_notebook.supervisor.contexts" not in modules
    assert job_state(user, "before") == "finished"
    # The release's supervisor reads what the present code saves. It may pass over a newer format, but must answer.
    kernel.run("%ray_state save")
    wait_for(lambda: (seen := user.status())["error"] or seen["notebooks"])
    assert user.status()["error"] is None
    assert "before" in kernel.run("%ray_status").text
    run_job(user, kernel, "after")

    assert "run %ray_restart" in kernel.run("%ray_inspect", check=False).error

    flag = user.work / "running"
    kernel.run(f"endless = forever.remote({str(flag)!r})")
    wait_for(flag.exists)
    wait_for(lambda: "Cancelled 1 task" in kernel.run("%ray_cancel").text)
    assert "TaskCancelledError" in kernel.run("ray.get(endless, timeout=60)", check=False).error

    # A kernel that is busy cannot cancel, so the release's head process starts the present code to do it.
    flag.unlink()
    busy = kernel.send(f"ray.get(forever.remote({str(flag)!r}))")
    wait_for(flag.exists)
    job_id = next(notebook["job_id"] for notebook in user.status()["notebooks"] if notebook["pid"] == kernel.pid)
    head = f"{first['temp_dir']}/head"
    task_ids = wait_for(lambda: rpc.request(head, "unfinished_tasks", {"job_id": job_id}, 60)["task_ids"])
    rpc.request(head, "cancel_tasks", {"job_id": job_id, "task_ids": task_ids}, 90)
    assert "TaskCancelledError" in kernel.result(busy).error

    kernel.run("%ray_workers add local --cpus 1")
    wait_for_workers(user, 2)
    assert kernel.value("on_each_node()") == ["seen"] * 3

    ProcessId.from_dict(first["raylet"]).signal(signal.SIGKILL)
    wait_for(lambda: user.record()["restarts"] and user.record()["state"] != "restarting", 180, "the restart")
    second = user.record()
    assert (second["state"], second["restarts"], second["supervisor"]) == ("running", 1, first["supervisor"])
    assert "attached again" in kernel.run("x = 1").text
    wait_for_workers(user, 2)
    assert kernel.value("on_each_node()") == ["seen"] * 3
    run_job(user, kernel, "restarted")
    status = wait_for(lambda: (seen := user.status())["resources"].get("CPU", {}).get("total") == 4 and seen)
    assert not [notice for notice in status["notices"] if "Ray has not answered" in notice]

    kernel.run("ref = ray.put(5)")
    kernel.run("from ray_notebook.checks.clusters import clusters")
    assert "%ray_restart" in kernel.value("next(clusters()).fix")
    kernel.run("%ray_restart")
    assert not ProcessId.from_dict(first["supervisor"]).alive() and user.record()["options"] == first["options"]
    wait_for_workers(user, 2)
    assert kernel.value("[ray.get(ref), on_each_node()]") == [5, ["seen"] * 3]

    supervisor, *others = user.ray_processes()
    processes = [ProcessId.of(process.pid) for process in (supervisor, *others, *supervisor.children(recursive=True))]
    assert "Stopped" in kernel.run("%ray_stop").text
    wait_for(lambda: not [process for process in processes if process and process.alive()])
    assert not Path(first["temp_dir"]).exists()
    for log in ("supervisor.log", "head.log", "head.log.1"):
        assert "Traceback" not in next(user.home.glob(f"clusters/*/{log}")).read_text()

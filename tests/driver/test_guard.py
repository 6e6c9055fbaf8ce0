"""When Ray or its supervisor dies, the kernel lives and the cluster comes back."""

import os
import select
import signal

import pytest

from ray_notebook.host.processes import ProcessId
from support.cells import GATE
from support.users import START
from support.waiting import wait_for

SETUP = """
import numpy as np, ray, threading, time
big = ray.put(np.arange(200_000))
view = ray.get(big)
@ray.remote
class Counter:
    def ping(self): return 1
@ray.remote
def forever(flag):
    open(flag, "w").close()
    time.sleep(600)
"""


def kill(user, part):
    record = user.record()
    title = {"GCS": "gcs_server", "raylet": "raylet", "agent": "ray::RuntimeEnv"}.get(part)
    pids = [p.pid for p in user.ray_processes() if title and p.name().startswith(title)] or [record["head"]["pid"]]
    ended = os.pidfd_open(pids[0])  # a process shows as a zombie a little before its last thread has gone
    os.kill(pids[0], signal.SIGKILL)
    assert select.select([ended], [], [], 60)[0]
    os.close(ended)


def assert_healed(kernel):
    assert kernel.value("[int(view[-1]), int(ray.get(big)[-1]), ray.get(ray.remote(lambda: 3).remote())]") == [
        *(199_999, 199_999, 3)
    ]


@pytest.mark.parametrize(
    "first", [pytest.param("", marks=pytest.mark.extended), "import ray"], ids=["fresh", "imported_first"]
)
def test_the_kernel_outlives_each_of_rays_processes(user, kernel, first):
    kernel.run(first or "pass")
    kernel.run(START + " --quiet" + SETUP)
    parts = ["raylet", "GCS"] if first else ["agent", "head process"]
    for number, part in enumerate(parts):
        kernel.run("counter = Counter.options(num_cpus=0).remote(); ray.get(counter.ping.remote())\n%ray_state save")
        before = [ProcessId.of(process.pid) for process in user.ray_processes()[1:]]
        kill(user, part)
        wait_for(lambda: user.record()["restarts"] > number)  # noqa: B023
        told = kernel.run("one = ray.put(1)").text
        assert part in told and "attached again" in told and "counter" in told
        assert_healed(kernel)
        assert not [process for process in before if process and process.alive()]

        flag = user.work / f"running-{number}"
        blocked = kernel.send(f"ray.get(forever.remote({str(flag)!r}))") if number == 1 else None
        if blocked:
            wait_for(flag.exists)
            kill(user, parts[0])
            error = kernel.result(blocked).error
            assert error.startswith("RayNotebookError: Ray went away") and parts[0] in error
            assert_healed(kernel)


def test_a_call_in_the_cell_that_saw_the_raylet_die_raises(user, kernel):
    kernel.run(START + " --quiet" + SETUP)
    kernel.run("dropped = ray.get(ray.put(np.arange(200_000)))\n%ray_state save")
    raylet = user.record()["raylet"]["pid"]
    error = kernel.run(
        f"import os, select\nfd = os.pidfd_open({raylet}); os.kill({raylet}, 9)\n"
        "select.select([fd], [], [])\ntry: ray.put(1)\nfinally: del dropped",
        check=False,
    ).error
    assert "raylet was killed by SIGKILL" in error
    assert_healed(kernel)


@pytest.mark.extended
def test_a_save_that_takes_longer_than_ray_waits_for_its_drivers_does_not_end_the_kernel(user, kernel):
    kernel.run(f"{START} --quiet{SETUP}{GATE}\n%ray_state save")
    (user.work / "gate").touch()
    kernel.run("held = gate, ray.put(np.arange(200_000))")
    raylet = ProcessId.of(user.record()["raylet"]["pid"])
    kill(user, "GCS")
    wait_for(lambda: not raylet.alive())
    (user.work / "gate").unlink()
    wait_for(lambda: user.record()["restarts"] == 1)
    assert_healed(kernel)
    assert kernel.value("int(ray.get(held[1])[-1])") == 199_999


@pytest.mark.extended
def test_an_awaited_ref_raises_and_sigterm_to_the_raylet_is_survived(user, kernel):
    kernel.run(START + " --quiet" + SETUP)
    waiting = kernel.send("await forever.remote('running')")
    wait_for((user.work / "running").exists)
    os.kill(user.record()["raylet"]["pid"], signal.SIGTERM)
    assert "raylet was sent SIGTERM" in kernel.result(waiting).error
    assert_healed(kernel)


@pytest.mark.extended
def test_a_frozen_supervisor_and_a_dead_ray_hang_no_cell(user, kernel):
    kernel.run(START + " --quiet" + SETUP)
    kernel.run("%ray_state save")
    os.kill(user.record()["supervisor"]["pid"], signal.SIGSTOP)
    kill(user, "raylet")
    assert "Run %ray_start to recover" in kernel.run("x = 1", timeout_s=60).text
    assert kernel.run("x = 2").text == ""
    kernel.run("%ray_start")
    assert_healed(kernel)


@pytest.mark.extended
def test_a_ref_from_before_never_names_an_object_of_the_new_ray(user, kernel):
    kernel.run(START + " --quiet --no-state\nimport ray\nold = [ray.put(f'old {i}') for i in range(5)]")
    kernel.run("%ray_restart --quiet\nnew = [ray.put(f'new {i}') for i in range(50)]")
    assert kernel.value("len({ref.hex() for ref in old + new})") == 55
    assert kernel.run("ray.get(old[0], timeout=5)", check=False).error
    assert kernel.run("ray.get(ray.remote(lambda x: x).remote(old[1]), timeout=5)", check=False).error


@pytest.mark.extended
def test_a_restart_from_outside_does_not_end_a_kernel_that_is_busy_in_the_store(user, kernel):
    kernel.run(START + " --quiet" + SETUP)
    busy = kernel.send(
        """
        def in_background():
            try: ray.get(forever.remote("running"))
            except BaseException as error: print("thread:", type(error).__name__)
        threading.Thread(target=in_background).start()
        while True: ray.get(ray.put(np.zeros(100_000)))
        """
    )
    wait_for((user.work / "running").exists)
    wait_for(lambda: user.status()["tasks"]["running"])
    assert "--force" in user.cli("restart", check=False).stderr
    user.cli("restart", "--force")
    assert "restarted on request" in kernel.result(busy).traceback
    wait_for(lambda: "thread: RayNotebookError" in kernel.so_far(busy).stdout)
    assert_healed(kernel)


def test_refs_that_are_dropped_while_the_guard_disconnects_do_not_end_the_kernel(user, kernel):
    kernel.run(START + " --quiet" + SETUP)
    dropping = kernel.send(
        """
        refs = [ray.put(number) for number in range(3000)]
        open("running", "w").close()
        while ray._private.worker.global_worker.connected: time.sleep(0.0005)
        while refs: refs.pop(); time.sleep(0.0002)
        """
    )
    wait_for((user.work / "running").exists)
    user.cli("restart", "--force")
    assert not kernel.result(dropping).error
    assert_healed(kernel)


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.extended)], ids=["killed", "frozen"]
)
def test_a_new_supervisor_adopts_ray_and_nothing_is_lost(user, kernel, number):
    kernel.run(START + " --quiet" + SETUP + "counter = Counter.remote()")
    record = user.record()
    os.kill(record["supervisor"]["pid"], number)
    assert kernel.value("ray.get(counter.ping.remote())") == 1
    assert "%ray_start" in user.status()["error"]
    user.cli("start")
    assert "--force" in user.cli("stop", check=False).stderr
    assert not ProcessId.from_dict(record["supervisor"]).alive()
    assert user.record()["head"] == record["head"]
    assert kernel.value("ray.get(counter.ping.remote())") == 1
    wait_for(lambda: len(user.status()["notebooks"]) == 1)
    kill(user, "raylet")
    assert_healed(kernel)


@pytest.mark.extended
def test_ray_that_keeps_dying_is_given_up_with_the_reason(user):
    user.cli("start", "--num-cpus", "1", "--object-store-memory", "100MB")
    for restarts in range(6):
        wait_for(lambda: (r := user.record())["state"] == "running" and r["restarts"] == restarts)  # noqa: B023
        kill(user, "raylet")
    wait_for(lambda: user.record()["temp_dir"] is None)
    status = user.status()
    assert status["state"] == "failed" and "6 times in a row" in status["error"] and "raylet" in status["error"]

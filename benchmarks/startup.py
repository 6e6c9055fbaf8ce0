"""Start, re-attach, restore, memory, idle CPU and throughput, against stock `ray.init()` with `ray[default]`.

Both sides run in real kernels with two CPUs. Ours runs with all its defaults: checkpoints and the live card.
"""

import argparse
import contextlib
import statistics
import time
from collections import defaultdict

import common
import psutil

from support.waiting import wait_for

FIRST_TASK = "import ray\nnothing = ray.remote(lambda: None)\nray.get(nothing.remote())"
OURS = f"%load_ext ray_notebook\n%ray_start --num-cpus 2\n{FIRST_TASK}"
STOCK = f"import ray\nray.init(num_cpus=2)\n{FIRST_TASK}"
TASKS = 5000
SETTLE_S, IDLE_S = 4, 10
USER_PAUSE_S = 1


def timed(kernel, code):
    began = time.perf_counter()
    kernel.run(code)
    return time.perf_counter() - began


def measure(kernel, code, processes):
    figures = {"cold": timed(kernel, code)}
    # Both sides get a worker for each CPU, which stock Ray starts ahead of need.
    kernel.run("ray.get([ray.remote(lambda: __import__('time').sleep(1)).remote() for _ in range(2)]);")
    time.sleep(SETTLE_S)
    running = processes()
    figures["memory"] = common.memory(running) / 1e6
    before = common.cpu_seconds(running)
    time.sleep(IDLE_S)
    figures["idle"] = 100 * (common.cpu_seconds(running) - before) / IDLE_S
    burst = f"ray.get([nothing.remote() for _ in range({TASKS})]);"
    figures["throughput"] = statistics.median(TASKS / timed(kernel, burst) for _ in range(3))
    return figures


def restart_and_read(kernel, pause_s):
    """Return the seconds that the restart after a crash took, and those of a cell that reads a variable."""
    kernel.send("import ctypes; ctypes.string_at(0)")
    wait_for(lambda: not kernel.is_alive(), what="the kernel to die")
    restart_s = timed_restart(kernel)
    time.sleep(pause_s)
    return restart_s, timed(kernel, "assert numbers == list(range(1000))")


def timed_restart(kernel):
    began = time.perf_counter()
    kernel.restart(now=True)
    return time.perf_counter() - began


def restores(user):
    """Time the first cell after a crash, in a notebook whose variables include `ray` and a remote function."""
    kernel = user.use_startup_file().new_kernel()
    usual_restart_s = timed_restart(kernel)
    kernel.run(f"{OURS}\nnumbers = list(range(1000))")
    time.sleep(SETTLE_S)
    _, after_pause_s = restart_and_read(kernel, USER_PAUSE_S)
    time.sleep(SETTLE_S)
    restart_s, cell_s = restart_and_read(kernel, 0)
    # A kernel that follows a crash prepares while it is idle, which may have delayed its first answer.
    return {"restore": after_pause_s, "restore at once": cell_s + max(restart_s - usual_restart_s, 0)}


def ours():
    with common.user() as user:
        kernel = user.new_kernel()
        figures = measure(kernel, OURS, lambda: [*common.family(kernel.pid), *user.ray_processes()])
        kernel.kill()
        figures["reattach"] = timed(kernel, OURS)
        figures["import"] = timed(user.new_kernel(), "%load_ext ray_notebook")
        user.close_kernels()
        return figures | restores(user)


def stock():
    with common.user() as user:
        kernel = user.new_kernel()
        figures = measure(kernel, STOCK, lambda: common.family(kernel.pid))
        started = common.family(kernel.pid)[1:]
        kernel.run("ray.shutdown()")
        for process in started:
            with contextlib.suppress(psutil.Error):
                process.kill()
        figures |= dict.fromkeys(("reattach", "restore", "restore at once"), figures["cold"])
        figures["import"] = timed(user.new_kernel(), "import ray")
        return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    rounds = parser.parse_args().rounds
    common.isolate()
    common.compile_bytecode()
    samples = {ours: defaultdict(list), stock: defaultdict(list)}
    for number in range(rounds):
        for side in (ours, stock) if number % 2 else (stock, ours):
            for name, value in side().items():
                samples[side][name].append(value)
    for name, what, unit, target in (
        ("cold", "cold start to first task", "s", 0.3),
        ("reattach", "re-attach to first task", "s", 0.3),
        ("restore", f"restore, {USER_PAUSE_S} s after the restart", "s", 0.1),
        ("restore at once", "restore, with no pause", "s", 0.1),
        ("memory", "memory, kernel and all", "MB", 0.44),
        ("idle", "idle CPU", "% core", 0.5),
        ("import", "%load_ext against import ray", "s", 0.25),
        ("throughput", "empty tasks", "a second", None),
    ):
        common.report(what, samples[ours][name], samples[stock][name], unit, at_most=target)
    for side, figures in samples.items():
        print(f"empty tasks, {side.__name__}: {min(figures['throughput']):.0f} to {max(figures['throughput']):.0f}")


if __name__ == "__main__":
    main()

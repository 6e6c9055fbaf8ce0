"""What `%ray_inspect` costs while nobody looks, and how soon each view answers after 100,000 tasks.

The cost is the kernel's CPU time for the same tasks, with and without the hooks that follow them. The head process
does nothing for these views until it is asked. An argument sets another number of tasks.
"""

import os
import statistics
import sys
import time

import common
import psutil

from ray_notebook.api import inspection
from ray_notebook.api.inspect_views import VIEWS
from ray_notebook.cluster import records

TASKS = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
TARGET_S = 2
ROUNDS = 10

SETUP = """
import ray, time
from ray_notebook.api import session
from ray_notebook.inspector.kernel import TaskWatch

watch = session.current().service(TaskWatch)
nothing = ray.remote(lambda: None).options(name="nothing")
nap = ray.remote(lambda: time.sleep(3600)).options(name="nap")
fail = ray.remote(lambda n: n / 0).options(name="fail")

def microseconds_a_task(count, wait):
    began = time.process_time()
    refs = [nothing.remote() for _ in range(count)]
    if wait:
        ray.wait(refs, num_returns=count)
    ray.get(refs)
    return (time.process_time() - began) / count * 1e6

microseconds_a_task(100, True)
"""
WORK = """
stored = [ray.put(bytes(200_000)) for _ in range(500)]
failed = [fail.remote(n) for n in range(300)]
ray.wait(failed, num_returns=len(failed))
napping = [nap.remote() for _ in range(1000)]
"""


def report_hooks(kernel, wait):
    ours, theirs = [], []
    turns = [(ours, "watch.ray_connected(ray_died=False)"), (theirs, "watch.close()")]
    for index in range(ROUNDS):
        for costs, switch in turns[:: 1 if index % 2 else -1]:
            kernel.run(switch)
            costs.append(kernel.value(f"microseconds_a_task({TASKS // ROUNDS // 4}, {wait})"))
    common.report(f"unwatched, with ray.{'wait' if wait else 'get'}", ours, theirs, "us/task", at_most=1.05)


def report_view(record, name, read):
    processes, times = [psutil.Process(), *common.family(record.supervisor.pid)], []
    before = common.cpu_seconds(processes)
    for _ in range(3):
        began = time.perf_counter()
        read()
        times.append(time.perf_counter() - began)
    cpu_s = (common.cpu_seconds(processes) - before) / len(times)
    print(
        f"{name:<34} {statistics.median(times):.2f} s, at most {max(times):.2f} s, {cpu_s:.2f} CPU s  "
        f"target <= {TARGET_S} s: {'met' if max(times) <= TARGET_S else 'MISSED'}",
        flush=True,
    )


def report_progress(record, seconds=30):
    gcs = next(process for process in common.family(record.head.pid) if process.name() == "gcs_server")
    processes = [common.family(record.head.pid)[0], gcs]
    used = []
    for look in (lambda: None, lambda: inspection.progress(record)):
        before, began = common.cpu_seconds(processes), time.monotonic()
        while time.monotonic() - began < seconds:
            look()
            time.sleep(1)
        used.append((common.cpu_seconds(processes) - before) / (time.monotonic() - began))
    print(
        f"{'progress, asked every second':<34} adds {used[1] - used[0]:.1%} of a core in the head process and the GCS"
    )


def main():
    with common.user() as user:
        os.environ["RAY_NOTEBOOK_HOME"] = str(user.home)
        kernel = user.kernel("--quiet --no-state --num-cpus 2 --object-store-memory 300MB")
        kernel.run(SETUP, timeout_s=600)
        (record,) = records.all_records()
        for wait in (False, True):
            report_hooks(kernel, wait)
        kernel.run("watch.ray_connected(ray_died=False)")
        kernel.run(WORK)
        kernel.send("ray.get(napping)")
        time.sleep(5)
        print(f"After {TASKS:,} tasks, with the kernel busy:")
        for name in ("tasks", "errors", "objects", "timeline"):
            view = VIEWS[name]
            report_view(record, name, lambda view=view: view.bundle(view.read(record)))
        report_view(record, "stack", lambda: VIEWS["stack"].read(record, "nap"))
        report_view(record, "progress", lambda: inspection.progress(record))
        report_progress(record)


if __name__ == "__main__":
    main()

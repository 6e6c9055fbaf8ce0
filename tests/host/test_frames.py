"""Reading another thread's stack never harms the process."""

import gc
import subprocess
import sys
import threading
import weakref

from ray_notebook.host.frames import frames_of

# Each collection lets the other thread run, as a finalizer that releases the GIL does.
READS_A_MOVING_STACK = """
import gc, threading, time
from ray_notebook.host.frames import frames_of
from ray_notebook.host.stack_agent import locals_of

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

def work():
    while True:
        descend(600)

gc.callbacks.append(lambda *_: time.sleep(0))
gc.set_threshold(5)
thread = threading.Thread(target=work, daemon=True)
thread.start()
for _ in range(600):
    depths = [locals_of(frame).get("depth") for frame in frames_of(thread.ident)[:20]]
print(gc.isenabled())
"""


def test_a_collection_while_a_stack_is_read_does_not_crash():
    done = subprocess.run([sys.executable, "-c", READS_A_MOVING_STACK], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "True\n")


def test_a_function_that_was_looked_at_frees_its_variables_when_it_returns():
    def look(thread_id):
        frames = frames_of(thread_id)
        seen.extend(frame.f_code.co_name for frame in frames)

    def work():
        local = threading.Event()
        looking = threading.Thread(target=look, args=(threading.get_ident(),))
        looking.start()
        looking.join()
        return weakref.ref(local)

    seen = []
    gc.disable()
    try:
        assert work()() is None and "work" in seen
    finally:
        gc.enable()

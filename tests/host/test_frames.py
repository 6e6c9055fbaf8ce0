"""Reading another thread's stack never harms the process."""

import subprocess
import sys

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

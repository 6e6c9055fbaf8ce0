"""Stacks and profiles of real processes, with no Ray."""

import ctypes
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_notebook.cluster.stack_collector import StackCollector
from ray_notebook.errors import RayNotebookError
from ray_notebook.host import stack_memory
from ray_notebook.monitor.stacks import ProcessStack, Profile
from ray_notebook.views.stacks import busy_lines
from support.needs import need
from support.waiting import wait_for

START = """\
import asyncio, ctypes, os, signal, sys, threading, time
from ray_notebook.host import stack_agent, stack_memory
{before}
stop = stack_agent.start(sys.argv[1])
def ready():
    print(flush=True)
"""
SLEEPS = "def résumé_π():\n    ready(); time.sleep(600)\nrésumé_π()"
HOLDS_THE_GIL = "def hold():\n    ready(); ctypes.PyDLL(None).sleep(600)\nhold()"
WITHOUT_MEMORY = "stack_memory.open_own = lambda: None"


class Node:
    def __init__(self, folder):
        self.collector = StackCollector(folder)
        self.folder, self.ops, self.processes = folder, self.collector.ops, []

    def run(self, code, before=""):
        script = self.folder / f"script{len(self.processes)}.py"
        script.write_text(START.format(before=before) + code)
        command = [sys.executable, script, self.folder]
        self.processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        assert self.processes[-1].stdout.readline() == "\n"
        wait_for(lambda: self.processes[-1].pid in self.collector._processes, what="the collector to accept it")
        return self.processes[-1]

    def stack(self, process, **options):
        return ProcessStack.from_dict(self.ops["stacks"]([process.pid], **options)["processes"][0])

    def stack_in(self, process, function, **options):
        """The stack, once the main thread has come to rest in this function."""

        def at_rest():
            found = self.stack(process, **options)
            return found if found.threads and found.threads[0].frames[-1].function == function else None

        return wait_for(at_rest)

    def profile(self, process, seconds):
        return Profile.from_dict(self.ops["profile"]([process.pid], seconds))


@pytest.fixture
def node():
    with tempfile.TemporaryDirectory() as folder:  # The path of a socket must be short.
        node = Node(Path(folder))
        yield node
        for process in node.processes:
            process.kill()
            process.communicate()


def calls(thread):
    return [frame.function for frame in thread.frames if frame.origin == "user"]


def test_threads_and_suspended_coroutines_are_shown_and_those_alike_once(node):
    process = node.run("""
lock = threading.Lock(); lock.acquire()
def contend():
    lock.acquire()
async def inner():
    await asyncio.sleep(600)
async def outer():
    await inner()
async def main():
    await asyncio.gather(outer(), outer())
for _ in range(3):
    threading.Thread(target=contend, name="contender").start()
threading.Thread(target=asyncio.run, args=[main()]).start()
ready(); time.sleep(600)
""")
    expected = [
        ("asyncio task", 1, ["main"]),
        ("asyncio task", 2, ["outer", "inner"]),
        ("contender", 3, ["contend"]),
        ("main thread", 1, ["<module>"]),
    ]
    wait_for(lambda: sorted((t.name, t.count, calls(t)) for t in node.stack(process).threads) == expected)
    assert node.stack(process).threads[0].frames[0].code == "ready(); time.sleep(600)"


def test_a_process_that_holds_the_gil_is_read_from_outside(node):
    process = node.run(HOLDS_THE_GIL)
    found = wait_for(lambda: (stack := node.stack(process)).notice and stack)
    assert "holds the GIL" in found.notice
    assert [(frame.function, frame.line) for frame in found.threads[0].frames] == [("<module>", 9), ("hold", 8)]
    assert [(line.frame.function, line.share) for line in busy_lines(node.profile(process, 0.1))] == [("hold", 1)]


def test_a_paused_process_gives_the_same_frames_and_answers_again_afterwards(node):
    process = node.run(SLEEPS)
    answered = node.stack_in(process, "résumé_π")
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    read = node.stack(process)
    assert (read.threads, read.notice) == (answered.threads, "It is paused, by a signal or a debugger.")
    process.send_signal(signal.SIGCONT)
    wait_for(lambda: node.stack(process) == answered)


def test_where_memory_cannot_be_read_the_process_answers_for_itself(node):
    sleeping, holding = node.run(SLEEPS, WITHOUT_MEMORY), node.run(HOLDS_THE_GIL, WITHOUT_MEMORY)
    node.stack_in(sleeping, "résumé_π")
    assert busy_lines(node.profile(sleeping, 0.1))[0].frame.function == "résumé_π"
    found = wait_for(lambda: (stack := node.stack(holding)).notice and stack)
    assert (found.threads, found.idle) == ((), False)
    assert "cannot be read until that call ends" in found.notice


def test_looking_interrupts_no_system_call_and_adds_no_thread_to_join(node):
    process = node.run("""
ready()
result = ctypes.CDLL(None).poll((ctypes.c_int * 2)(0, 1), 1, -1)  # A signal would make this fail with EINTR.
print(result, threading.active_count())
""")
    node.stack_in(process, "<module>")
    node.profile(process, 0.1)
    assert process.communicate("go\n")[0] == "1 1\n"


def test_a_profile_ranks_lines_by_time(node):
    process = node.run("""
def long():
    time.sleep(0.009)
def short():
    time.sleep(0.001)
def deep(n):
    return deep(n - 1) if n else 0
ready()
while True:
    long(); short(); deep(20)
""")
    profile = node.profile(process, 1)
    assert busy_lines(profile)[0].frame.code == "time.sleep(0.009)"
    assert {frame.function for frame in profile.frames} <= {"<module>", "ready", "long", "short", "deep"}
    assert sum(stack.samples for stack in profile.stacks) == profile.samples > 0


def test_a_sleeping_thread_takes_nothing_from_the_main_threads_share(node):
    process = node.run(f"threading.Thread(target=lambda: time.sleep(600)).start()\n{SLEEPS}")
    wait_for(lambda: len(node.stack_in(process, "résumé_π").threads) == 2)
    lines = [(line.frame.function, line.share, line.remark) for line in busy_lines(node.profile(process, 0.1))]
    assert lines == [("résumé_π", 1, ""), ("<lambda>", 1, "in another thread")]


def test_a_process_that_ends_or_leaves_is_said_to_have_done_so(node):
    process = node.run("ready(); input(); stop(); time.sleep(600)")
    node.stack_in(process, "<module>")
    print(file=process.stdin, flush=True)
    wait_for(lambda: "It has ended" in str(node.stack(process).notice))
    with pytest.raises(RayNotebookError, match="It has ended"):
        node.profile(process, 0.1)


def test_a_fork_that_disconnects_leaves_its_parent_connected(node):
    process = node.run("if not os.fork():\n    stop(); os._exit(0)\nos.wait(); ready(); time.sleep(600)")
    assert node.stack_in(process, "<module>").notice is None


def test_deep_recursion_keeps_both_ends(node):
    process = node.run("def down(n):\n    down(n - 1) if n else rest()\ndef rest():\n    ready(); input()\ndown(500)")
    frames = node.stack_in(process, "rest").threads[0].frames
    assert (len(frames), frames[0].function, frames[49].function) == (100, "<module>", "(frames left out)")


def test_without_py_spy_the_python_frames_come_with_the_next_step(node, monkeypatch):
    process = node.run(SLEEPS)
    monkeypatch.setenv("PATH", str(node.folder))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(node.folder))
    assert "`pip install py-spy` adds it" in node.stack_in(process, "résumé_π", native=True).notice


def test_py_spy_adds_native_frames_or_says_why_it_may_not(node):
    need(Path(sysconfig.get_path("scripts"), "py-spy").exists(), "py-spy")
    # This lets py-spy attach where only a parent may: prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY).
    process = node.run(f"ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)\n{SLEEPS}")
    node.stack_in(process, "résumé_π")
    found = node.stack(process, native=True)
    need("may not attach" not in str(found.notice), "ptrace rights")
    assert found.notice is None
    assert calls(found.threads[0]) == ["<module>", "résumé_π"]
    assert found.threads[0].frames[-1].origin == "native"


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.data())
def test_memory_that_changed_under_the_reader_gives_no_error(data):
    memory, layout = stack_memory.open_own()
    noise = (ctypes.c_size_t * 64)()
    code = (lambda: 0).__code__
    places = [0, 1, 2**64 - 1, id(code), id(type(code)), id("text"), *(ctypes.addressof(noise) + 8 * n for n in (0, 9))]
    noise[2:] = data.draw(st.lists(st.sampled_from(places), min_size=62, max_size=62))
    try:
        layout = stack_memory.Layout(**{**vars(layout), "thread": ctypes.addressof(noise)})
        found = stack_memory.StackReader(memory, layout).read()
    finally:
        os.close(memory)
    assert {frame[2].rpartition(".")[2] for frames in found.values() for frame in frames} <= {"<lambda>"}

import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_notebook.recovery import stacks
from ray_notebook.recovery.exit_cause import Exit, ExitEvidence, judge
from ray_notebook.recovery.last_cell import LastCell, excerpt

STACK = """\
Thread 0x00007f1 (most recent call first):
  File "/lib/threading.py", line 320 in wait

Current thread 0x00007f2 (most recent call first):
  File "/lib/ctypes/__init__.py", line 519 in string_at
  File "/tmp/ipykernel_7/111.py", line 2 in peek
  File "/tmp/ipykernel_7/222.py", line 2 in <module>
  File "/lib/IPython/core/interactiveshell.py", line 3700 in run_code

Extension modules: zmq
"""
SEGFAULT = f"Fatal Python error: Segmentation fault\n\n{STACK}"
CELL = LastCell(4, "x = 1\npeek(0)", memory=10**8, oom_kills=2)


def ending(phase="running", **evidence):
    return judge(ExitEvidence(phase, 100.0, **{"last_cell": CELL, **evidence}))


@pytest.mark.parametrize(
    ("evidence", "cause"),
    [
        ({"fault_log": SEGFAULT}, "segfault"),
        ({"fault_log": SEGFAULT, "exit": Exit(returncode=-signal.SIGSEGV, oom_kill=True)}, "segfault"),
        ({"exit": Exit(returncode=-signal.SIGABRT)}, "segfault"),
        ({"fault_log": SEGFAULT, "exit": Exit(returncode=-signal.SIGKILL)}, "killed"),
        ({"exit": Exit(returncode=-signal.SIGKILL, oom_kill=True)}, "out_of_memory"),
        ({"exit": Exit(oom_kill=True)}, "out_of_memory"),
        ({"oom_kills_now": 3}, "out_of_memory"),
        ({"oom_kills_now": 2}, "killed"),
        ({"oom_kills_now": 3, "exit": Exit(returncode=-signal.SIGKILL)}, "killed"),
        ({}, "killed"),
        ({"exit": Exit(returncode=1)}, "exited"),
        ({"exit": Exit(returncode=0)}, "unclear"),
        ({"exit": Exit(returncode=-signal.SIGTERM)}, "unclear"),
        ({"fault_log": STACK, "exit": Exit(returncode=-signal.SIGKILL)}, "unclear"),
        ({"same_boot": False}, "unclear"),
        ({"other_host": "node7"}, "unclear"),
        ({"phase": "restarted", "fault_log": SEGFAULT}, "restarted"),
        ({"phase": "closed", "exit": Exit(returncode=-signal.SIGKILL)}, "closed"),
    ],
)
def test_the_cause_follows_the_strongest_evidence(evidence, cause):
    assert ending(**evidence).cause == cause


def test_the_stack_starts_at_the_cell_and_quotes_its_line():
    assert [frame.text("cell [4]") for frame in ending(fault_log=SEGFAULT).stack] == [
        "cell [4], line 2: peek(0)",
        "a cell, line 2, in peek",
        "/lib/ctypes/__init__.py, line 519, in string_at",
    ]


def test_a_finished_cell_is_not_blamed():
    assert ending(last_cell=LastCell(4, finished=True)).phrase.endswith("between cells")
    assert ending().phrase.endswith("in cell [4]")


def test_the_memory_says_when_it_was_measured():
    assert ending().memory_text == "When its last cell began the kernel held 100 MB."
    watched = ending(exit=Exit(memory=19 * 10**8, memory_limit=2 * 10**9))
    assert watched.memory_text == "Just before, the kernel held 1.9 GB, with 2.0 GB allowed in all."


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(0, len(SEGFAULT)), st.text(max_size=30), st.text(max_size=30))
def test_a_log_that_is_cut_short_or_garbled_still_parses(length, noise, source):
    frames = stacks.parse(SEGFAULT[:length] + noise, source)
    assert all(frame.file in STACK for frame in frames)


@pytest.mark.parametrize(
    "source",
    ["password = 'hunter2'\nrun()", "run()\nkey = '''-----BEGIN PRIVATE KEY-----\nhunter2\n'''"],
)
def test_a_cells_excerpt_holds_no_credential(source):
    assert "hunter2" not in excerpt(source)


@pytest.mark.parametrize(
    ("file", "shown"),
    [
        ("/home/user/venv/lib/python3.11/site-packages/torch/nn/functional.py", "torch/nn/functional.py"),
        ("/usr/lib/python3.11/ctypes/__init__.py", "ctypes/__init__.py"),
        ("/home/user/project/lib/model.py", "/home/user/project/lib/model.py"),
    ],
)
def test_a_frame_of_an_installed_module_is_shown_without_the_folder_of_the_environment(file, shown):
    assert stacks.Frame(file, 7, "call").text("cell [4]") == f"{shown}, line 7, in call"

"""Real kernels that really die. No cluster runs, so every trace here is the kernel's own."""

import contextlib
import os
import shutil
import stat

import psutil
import pytest

from ray_notebook import state
from ray_notebook.recovery.history import crashes
from support.keeping import keep, keep_cell
from support.waiting import wait_for

SEGFAULT = "import ctypes\nctypes.string_at(0)"


def names(kernel):
    return kernel.value("get_ipython().run_line_magic('who_ls', '')")


def die_in(kernel, code):
    kernel.send(code)
    kernel.revive()


def test_a_segfault_is_reported_and_the_variables_come_back(kernel, home):
    assert str(home / "checkpoints") in keep(kernel)
    kernel.run("import xml.dom.minidom, math as m\nclass P:\n  def f(self): return k\nk = 1; p = P(); a = b = [1]")
    kernel.run("log = open('log.txt', 'w'); gone = 1; k")
    kernel.run("del gone; a.append(2); raise ValueError", check=False)
    die_in(kernel, f"k = 99\n{SEGFAULT}")

    [crash] = crashes()
    assert crash.variables == 7  # not the open file
    assert (crash.cause, crash.cell) == ("segfault", 5)
    kernel.run("m = 'mine'")
    report = keep(kernel)
    assert "segmentation fault in cell [5]" in report
    assert "cell [5], line 3: ctypes.string_at(0)" in report
    assert "as cell [4] left them" in report
    assert "log: an open file" in report
    assert names(kernel) == ["P", "a", "b", "k", "m", "p", "xml"]
    assert kernel.value("k, a, a is b, isinstance(p, P), m") == [1, [1, 2], True, True, "mine"]
    assert kernel.value("(k := 7) and p.f(), xml.dom.minidom.__name__") == [7, "xml.dom.minidom"]
    assert kernel.value("__import__('inspect').getsource(P.f)") == "  def f(self): return k\n"
    assert "return k" in kernel.run("del k; p.f()", check=False).traceback
    assert crashes() == []
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (home / "checkpoints").rglob("*")} == {0}


def test_a_deliberate_restart_only_offers(kernel):
    keep(kernel)
    kernel.run("x = 1; y = 2")
    kernel.restart()
    assert crashes() == []
    report = keep(kernel)
    assert "was restarted" in report
    assert "%ray_state restore" in report
    assert names(kernel) == []

    kernel.run("y = 'mine'")
    assert "--overwrite" in kernel.run("%ray_state restore").text
    assert kernel.value("x, y") == [1, "mine"]
    kernel.run("%ray_state restore y --overwrite")
    assert kernel.value("y") == 2


@pytest.mark.parametrize(
    ("code", "said"),
    [("exit()", "was shut down"), ("import os; os.kill(os.getpid(), 15)", "told to end by a signal")],
)
def test_an_end_that_may_have_been_wanted_only_offers(kernel, code, said):
    keep(kernel)
    kernel.run("x = 1")
    die_in(kernel, code)
    assert said in keep(kernel)
    assert names(kernel) == []


def test_no_restore_offers_and_a_crash_right_after_a_restore_loses_nothing(kernel):
    keep(kernel)
    kernel.run("x = [1]")
    kernel.kill()
    die_in(kernel, f"{keep_cell()}\n{SEGFAULT}")
    report = keep(kernel, restore=False)
    assert "segmentation fault in cell [1]" in report
    assert "because of --no-restore" in report
    assert names(kernel) == []
    kernel.run("%ray_state restore")
    assert kernel.value("x") == [1]


def test_a_value_that_crashes_its_loader_costs_only_itself(kernel):
    keep(kernel)
    kernel.run("import ctypes\nclass Bomb:\n  def __reduce__(self): return ctypes.string_at, (0,)")
    kernel.run("a = [1]; bomb = Bomb(); z = [2]")
    kernel.kill()
    for _ in range(2):
        kernel.send(f"{keep_cell()}\nopen('started', 'w').close()")
        wait_for(lambda: not kernel.is_alive() or (kernel.cwd / "started").exists())
        if kernel.is_alive():
            break
        kernel.revive()
    assert kernel.value("a, z, 'bomb' in globals()") == [[1], [2], False]


def test_reset_stays_reset_and_a_cell_inside_a_cell_is_not_a_state(kernel):
    keep(kernel)
    kernel.run("old = [1]")
    kernel.run("%reset -f")
    kernel.run("%%capture\nnew = [1]")
    die_in(kernel, f"get_ipython().run_cell('new.append(2)')\n{SEGFAULT}")
    assert "in cell [5]" in keep(kernel)
    assert names(kernel) == ["new"]
    assert kernel.value("new") == [1]


def test_saving_carries_on_after_the_state_folder_is_deleted(kernel, home):
    keep(kernel)
    kernel.run("%ray_state save")
    wait_for(lambda: not psutil.Process(kernel.pid).children(), what="the writer of that cell to end")
    shutil.rmtree(home)
    kernel.run("x = [1]")
    kernel.run("%ray_state save")
    kernel.crash()
    assert "segmentation fault" in keep(kernel)
    assert kernel.value("x") == [1]


def test_if_the_writer_dies_too_the_last_saved_cell_comes_back_and_later_ones_are_named(kernel):
    keep(kernel)
    kernel.run("import time\nclass Slow:\n  def __reduce__(self): open('saving', 'w').close(); time.sleep(60)")
    kernel.run("rows = [1]")
    kernel.run("%ray_state save")
    kernel.run("rows.append(2); slow = Slow()")
    wait_for((kernel.cwd / "saving").exists)
    process = psutil.Process(kernel.pid)
    process.suspend()
    for writer in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            writer.kill()
    kernel.kill()
    report = keep(kernel)
    assert "as cell [4] left them" in report
    assert "Run them again:\n  [5] rows.append(2); slow = Slow()" in report
    assert kernel.value("rows, 'slow' in dir()") == [[1], False]


def test_a_forked_worker_that_dies_is_not_taken_for_the_kernel(kernel):
    keep(kernel)
    kernel.run("import ctypes, multiprocessing as mp, os\nx = 1")
    worker = "w = mp.get_context('fork').Process(target=ctypes.string_at, args=(0,)); w.start(); w.join()"
    die_in(kernel, f"{worker}\nos.kill(os.getpid(), 9)")
    assert "was killed" in keep(kernel)
    assert kernel.value("x") == 1


def test_two_kernels_on_one_notebook_keep_their_own_variables(new_kernel, tmp_path):
    env = {"JPY_SESSION_NAME": str(tmp_path / "train.ipynb")}
    first, second = new_kernel(env=env), new_kernel(env=env)
    keep(first)
    first.run("who = ['first']")
    assert "Another kernel" in keep(second)
    second.run("who = ['second']")
    first.kill()
    second.kill()
    assert [crash.path for crash in crashes()] == [env["JPY_SESSION_NAME"]] * 2

    third = new_kernel(env=env)
    assert "they belong to another kernel" in keep(third)
    assert names(third) == []
    third.run("%ray_state restore")
    assert third.value("who") == ["second"]
    assert len(crashes()) == 1
    first.run("%load_ext ray_notebook\n%ray_state restore")
    assert crashes() == []
    keep(first)
    assert first.value("who") == ["first"]


@pytest.mark.parametrize("marker", [{"COLAB_RELEASE_TAG": "x"}, {"KAGGLE_KERNEL_RUN_TYPE": "Interactive"}])
def test_on_a_hosted_notebook_any_new_kernel_takes_over(new_kernel, marker):
    first = new_kernel(env=marker)
    keep(first)
    first.run("x = [1]")
    first.kill()
    second = new_kernel(env=marker)
    keep(second)
    assert second.value("x") == [1]


def test_nothing_is_restored_unasked_from_a_folder_that_others_can_write(kernel, tmp_path):
    shared = tmp_path / "shared state"
    keep(kernel, state_dir=shared)
    kernel.run("x = [1]")
    kernel.kill()
    assert len(crashes()) == 1
    for folder in shared.glob("checkpoints/*/*/checkpoints"):
        folder.chmod(0o777)
    assert "another user can write" in keep(kernel, state_dir=shared)
    assert names(kernel) == []
    kernel.run("%ray_state restore")
    assert kernel.value("x") == [1]


def test_a_state_folder_that_cannot_be_made_is_named_and_stops_nothing(kernel, tmp_path):
    (tmp_path / "file").touch()
    assert "Variables are not being saved" in keep(kernel, state_dir=tmp_path / "file")
    assert kernel.run("x = 1").text == ""
    assert "cannot be written" in kernel.run("%ray_state").text


def test_what_cannot_be_saved_is_named_once_and_no_secret_reaches_the_disk(kernel, home):
    keep(kernel)
    secret = "hf_" + "aB3" * 11
    cells = ["rows = (n for n in range(3))", f"token = '{secret}'", "%ray_state save", "next(rows)", "x = [1]"]
    told = [kernel.run(cell).text for cell in cells]
    assert sum("ray-notebook:" in line and "rows" in line for text in told for line in text.splitlines()) == 1
    die_in(kernel, f"again = '{secret}'\n{SEGFAULT}")
    report = keep(kernel)
    assert "token: it looks like a credential" in report
    assert not any(secret.encode() in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_a_change_from_another_thread_waits_for_the_cell_and_is_saved(kernel):
    keep(kernel)
    kernel.run(
        "from ray_notebook.recovery.cell_events import CellEvents\n"
        "def deliver(**values):\n"
        "    CellEvents.of(get_ipython()).between_cells(lambda namespace: namespace.update(values))"
    )
    assert kernel.run("deliver(during=[1]); print('during' in dir())").text.strip() == "False"
    os.mkfifo(kernel.cwd / "go")
    kernel.run("import threading; threading.Thread(target=lambda: (open('go').read(), deliver(idle=[2]))).start()")
    (kernel.cwd / "go").write_text("now")
    wait_for(lambda: "idle" in repr(state.list(state.list().runs[0].id)))
    kernel.kill()
    keep(kernel)
    assert kernel.value("during, idle") == [[1], [2]]

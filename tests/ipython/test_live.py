"""The card in real kernels. tests/browser/test_card.py looks at it."""

import json
import subprocess
import sys
import urllib.request
from dataclasses import replace
from html.parser import HTMLParser

import nbformat
import pytest
from jupyter_client import BlockingKernelClient

from ray_notebook.ipython import card, live, markup
from ray_notebook.ipython.blocked import BlockedCell
from ray_notebook.monitor.snapshot import Finding, Snapshot, Tasks
from support.jupyter import JupyterServer
from support.snapshots import busy_snapshot
from support.waiting import wait_for

WIDGET = "application/vnd.jupyter.widget-view+json"
START = "%load_ext ray_notebook\n%ray_start"


class Tags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.seen = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.seen.append((tag, [name for name, _ in attrs]))


def test_users_words_stay_text_in_the_card():
    hostile = busy_snapshot("\"'><img src=x onerror=alert(1)></table>")
    assert Tags(card.render(hostile)).seen == Tags(card.render(busy_snapshot())).seen
    assert "href" not in card.render(replace(hostile, dashboard_url="javascript:alert(1)"))


def test_a_failed_cluster_shows_its_error_and_the_next_step():
    html = card.render(Snapshot("id", "default", "failed", error="Its raylet died."))
    assert "Its raylet died." in html and "<code>%ray_logs</code>" in html


@pytest.mark.parametrize(
    "command", ["%ray_inspect errors", "%ray_workers add", "%ray_restart --object-store-memory 3GB"]
)
def test_a_command_in_a_fix_is_set_as_code_from_end_to_end(command):
    assert markup.prose(f"Run {command} here.") == f"Run <code>{command}</code> here."


def test_idle_actors_and_work_that_can_never_start_do_not_keep_the_card_awake():
    waiting = replace(busy_snapshot(), jobs=(), train_runs=(), tasks=Tasks(waiting=1))
    assert live.has_work(replace(busy_snapshot(), jobs=(), tasks=Tasks()))  # A Train run has no task of its own.
    assert live.has_work(waiting)
    assert not live.has_work(replace(waiting, findings=(Finding("never_fits", "error", "", ""),)))
    assert not live.has_work(replace(waiting, tasks=Tasks()))


def test_a_waiting_cell_hears_once_of_the_blocked_work_that_can_be_its_own():
    busy = replace(busy_snapshot(), findings=())
    stuck = replace(busy, findings=(Finding("never_fits", "error", "No GPU.", "Drop it.", ("01",)),))
    told = ["This cell is waiting for Ray. No GPU. Drop it."]

    def lines(first, then, job_id="01", module="ray._private.worker", looks=20):
        look = eval("lambda cell, *args: cell.look(*args)", {"__name__": module})
        cell = BlockedCell()
        return [line for snapshot in (first, *[then] * looks) if (line := look(cell, snapshot, job_id))]

    assert lines(busy, stuck) == told
    assert lines(busy, stuck, job_id="02") == []
    assert lines(busy, stuck, module="__main__") == []
    assert lines(stuck, stuck) == []
    assert lines(stuck, replace(stuck, tasks=Tasks())) == told
    assert lines(stuck, replace(stuck, tasks=Tasks()), looks=3) == []


def test_showing_the_card_again_leaks_nothing_and_stop_removes_it_all(kernel):
    kernel.run("""
import gc, threading, ipywidgets
def census(kind=ipywidgets.Box):
    widgets = sum(issubclass(type(x), kind) and x.comm is not None for x in gc.get_objects())
    threads = sum(t.name in ("ray-notebook-live", "ray-notebook-card") for t in threading.enumerate())
    hooks = sum("ray_notebook" in f.__module__ for fs in get_ipython().events.callbacks.values() for f in fs)
    return widgets, threads, hooks
""")
    picture, widget = kernel.run(START + " --no-state --num-cpus 1").displays[-2:]
    assert "rnb-meter" in picture["text/html"] and "Object store" in picture["text/plain"] and WIDGET in widget
    first = kernel.value("census()")
    assert all(first)
    assert kernel.value("census(ipywidgets.Layout | ipywidgets.Style)")[0] == 0
    for line in ("%ray_start", "%ray_status", "%ray_start"):
        kernel.run(line)
    assert kernel.value("census()") == first
    kernel.run("%ray_stop")
    assert kernel.value("census(ipywidgets.Widget)") == [0, 0, 0]


@pytest.mark.extended
def test_nbconvert_gets_a_picture_and_no_widget(shared):
    source = shared.work / "run.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(START)]), source)
    command = [sys.executable, "-m", "nbconvert", "--execute", "--inplace", "--to=notebook", source]
    subprocess.run(command, env=shared.env(), check=True, capture_output=True)
    assert "rnb-meter" in source.read_text() and WIDGET not in source.read_text()


def test_terminal_ipython_and_a_kaggle_batch_run_get_no_widget(shared):
    command = [sys.executable, "-m", "IPython", "--ext=ray_notebook", "-c", "%ray_status"]
    shown = subprocess.run(command, env=shared.env(), capture_output=True, text=True).stdout
    assert 'Ray cluster "default": running' in shown and "<div" not in shown
    kernel = shared.new_kernel(env={"KAGGLE_KERNEL_RUN_TYPE": "Batch", "COLAB_RELEASE_TAG": "x"})
    (picture,) = kernel.run("%load_ext ray_notebook\n%ray_status").displays
    assert "rnb-meter" in picture["text/html"] and "<script" not in picture["text/html"]


@pytest.mark.extended
def test_jupyter_culls_a_kernel_once_its_card_has_paused_but_not_while_ray_works(tmp_path):
    server = JupyterServer(sys.executable, tmp_path)
    culler = {"cull_idle_timeout": 4, "cull_interval": 1, "cull_connected": True}
    server.write("config/jupyter_server_config.json", {"MappingKernelManager": culler})
    with server:
        headers = {"Authorization": f"token {server.token}"}
        request = urllib.request.Request(server.url + "api/kernels", b"{}", headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            kernel_id = json.load(reply)["id"]
        client = BlockingKernelClient(connection_file=str(tmp_path / "runtime" / f"kernel-{kernel_id}.json"))
        client.load_connection_file()
        client.start_channels(hb=False)
        try:
            client.wait_for_ready(60)
            code = f"""{START}
import ray, ray_notebook.ipython.live, time
ray_notebook.ipython.live.PAUSE_AFTER_S = 2.5
ray.get(ray.remote(lambda: None).remote())
ref = ray.remote(lambda: time.sleep(9) or open("done", "w").close()).remote()
"""
            assert client.execute(code, reply=True, timeout=120)["content"]["status"] == "ok"
            wait_for(lambda: not server.get("api/kernels"), what="the culler")
        finally:
            client.stop_channels()
        assert (server.root / "done").exists()
        assert "Culling" in (tmp_path / "server.log").read_text()

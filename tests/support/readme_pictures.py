"""Makes the pictures in docs/images from the wheel, in a real JupyterLab with a real crash.

Run `python -m support.readme_pictures` in the tests folder. It needs Chromium and Node.js.
"""

import io
import re
import socket
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright

from support import startup_file
from support.jupyter import JupyterServer
from support.lab import Lab, launch
from support.wheels import CHECKOUT, build_wheel, environment_with

IMAGES = CHECKOUT / "docs" / "images"

RECOVERY_CELLS = [
    "%ray_start",
    """\
import ctypes, time, numpy as np, ray

@ray.remote
def score(part):
    time.sleep(1)
    return float(part.sum())

data = np.ones((20, 100_000))
scores = ray.get([score.remote(part) for part in data])""",
    "ctypes.memset(0, 0, 1)  # a segmentation fault",
    "data.shape, sum(scores)",
]

SIDEBAR_CELLS = [
    """\
import time, numpy as np, ray

@ray.remote
class Cache: pass

@ray.remote
def read_shard(number): return np.ones((30, 100_000))

def load(part):
    time.sleep(0.5)
    return part

cache = Cache.remote()
parts = [read_shard.remote(number) for number in range(4)] * 100""",
    "%ray_start",
    """\
@ray.remote
def featurize(part):
    return load(part).mean(axis=1)

features = ray.get([featurize.remote(part) for part in parts])""",
]

TEXT_ON_SCREEN = """() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range(), texts = [];
    while (walker.nextNode()) {
        range.selectNode(walker.currentNode);
        const { top, bottom } = range.getBoundingClientRect();
        if (bottom > 0 && top < innerHeight) texts.push(walker.currentNode.data);
    }
    return texts.join(' ');
}"""


def screenshot(lab):
    """A picture of the page, which must not show a path or the name of this machine."""
    text = lab.page.evaluate(TEXT_ON_SCREEN)
    for private in (tempfile.gettempdir(), str(CHECKOUT), sys.base_prefix, socket.gethostname()):
        assert not re.search(rf"{re.escape(private)}\b", text), f"The page shows {private}:\n{text}"
    return Image.open(io.BytesIO(lab.page.screenshot())).convert("RGB")


def open_notebook(browser, server, name, cells, width, height):
    server.add_notebook(name, cells)
    page = browser.new_page(viewport={"width": width, "height": height})
    page.set_default_timeout(120_000)
    lab = Lab(page, server, f"lab/workspaces/{Path(name).stem}/tree/{name}")
    lab.wait_for_kernel()
    return lab


def record_recovery(browser, server):
    """Return the frames of the recording, each with the seconds for which it is shown."""
    lab = open_notebook(browser, server, "analysis.ipynb", RECOVERY_CELLS, 990, 620)
    lab.command("application:toggle-left-area")
    frames = []

    def add_frame(seconds, top_cell):
        lab.page.wait_for_timeout(1000)  # for animations
        lab.cell(top_cell).evaluate("cell => cell.scrollIntoView()")
        frames.append((screenshot(lab), seconds))

    lab.finish(0)
    add_frame(2, top_cell=0)
    lab.run(1)
    expect(lab.cell(0)).to_contain_text("score")
    for _ in range(3):
        add_frame(1, top_cell=0)
    expect(lab.cell(0)).to_contain_text("7 variables saved")
    add_frame(1.5, top_cell=1)
    lab.run(2)
    lab.dialog.wait_for()
    add_frame(2.5, top_cell=1)
    lab.answer("Ok")
    lab.wait_for_kernel()
    expect(lab.toasts).to_contain_text("crashed")
    add_frame(2, top_cell=1)
    lab.command("apputils:dismiss-notification")
    printed = lab.finish(3)
    assert "((20, 100000), 2000000.0)" in printed, printed
    add_frame(7, top_cell=2)
    lab.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    lab.page.close()
    return frames


def picture_sidebar(browser, server):
    lab = open_notebook(browser, server, "train.ipynb", SIDEBAR_CELLS, 1280, 760)
    lab.show_sidebar()
    for index in (1, 0, 1):
        lab.finish(index)
    lab.run(2)
    expect(lab.section("Tasks")).to_contain_text("of 400 done")
    lab.page.wait_for_timeout(30_000)  # for the charts to fill
    lab.cell(1).evaluate("cell => cell.scrollIntoView()")
    return screenshot(lab)


def save_recording(frames, path):
    pictures = [picture.quantize(256, Image.Quantize.MEDIANCUT) for picture, _ in frames]
    durations_ms = [seconds * 1000 for _, seconds in frames]
    pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=durations_ms, loop=0)


def new_server(python, folder):
    """A server whose user has their home in `folder`, so that paths are shown as they are for any user."""
    server = JupyterServer(python, folder)
    server.env |= {"HOME": str(folder), "RAY_NOTEBOOK_HOME": str(folder / ".local" / "state" / "ray-notebook")}
    (folder / "home").symlink_to(server.env["RAY_NOTEBOOK_HOME"])  # where the server looks for clusters to stop
    startup_file.add_to(server.env["IPYTHONDIR"])
    return server


def main():
    expect.set_options(timeout=120_000)
    with tempfile.TemporaryDirectory() as temporary, sync_playwright() as playwright:
        folder = Path(temporary)
        python = environment_with(build_wheel(folder), folder / "project" / ".venv")
        browser = launch(playwright)
        with new_server(python, folder / "user") as server:
            save_recording(record_recovery(browser, server), IMAGES / "recovery.gif")
            server.stop_clusters()
            picture_sidebar(browser, server).save(IMAGES / "sidebar.png", optimize=True)


if __name__ == "__main__":
    main()

"""A long sitting in JupyterLab with the sidebar open, which fails if anything of ours grows.

Two notebooks share the cells. One keeps its kernel throughout. The other's is restarted after each round, by a crash
and on request in turn. A second page shows only the sidebar. Every round is sampled at the same point.
Run it in tests/ with `python -m support.soak`.
"""

import argparse
import contextlib
import json
import os
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import expect, sync_playwright

from support.jupyter import JupyterServer
from support.lab import Lab, find_chromium, launch
from support.waiting import wait_for
from support.wheels import build_wheel, environment_with

CELLS = {
    "start": "%load_ext ray_notebook\n%ray_start",
    "setup": """\
import os, numpy as np, ray
count = globals().get("count", 0)
@ray.remote
def fill(k):
    print("filling")
    return np.full(30_000, k)
@ray.remote(num_cpus=0)
class Echo:
    def echo(self, k): return k
echo = Echo.remote()""",
    "tasks": "count += 1; refs = [fill.remote(count) for _ in range(4)]; assert ray.get(refs)[3][0] == count",
    "data": "array = np.random.default_rng(count).random(100_000); table = dict(enumerate(array[:100]))",
    "actor": "assert ray.get(echo.echo.remote(count)) == count",
    "status": "%ray_status",
    "job": "%%ray_job total --wait\ntotal = float(array.sum())",
    "pid": "print(os.getpid())",
    "crash": "import ctypes; ctypes.string_at(0)",
}
WORK = ("tasks", "data", "actor", "tasks")
JOB_EVERY = 4
# History and earlier runs are kept until the budget needs their room. This one is full within the first fifth.
STATE_BUDGET = "100MB"

# A figure has grown if it rose by more than a share of its early value plus an amount.
ALLOWED = {
    "memory, MB": (0.1, 2),
    "threads": (0.1, 2),
    "descriptors": (0.1, 2),
    "disk, MB": (0.1, 5),
    "script heap, MB": (0.1, 2),
    "DOM nodes": (0.1, 200),
    "listeners": (0.1, 50),
}
# JupyterLab keeps every widget that it has shown, and some toolbar buttons after a change of tab. A round shows two
# cards, which leave a few empty widgets each, and changes tab twice.
JUPYTERS_OWN = {
    ("notebook page", "script heap, MB"): 0.3,
    ("notebook page", "DOM nodes"): 300,
    ("notebook page", "listeners"): 30,
    ("browser", "memory, MB"): 1.5,
}
# Ray keeps a history of tasks, actors and drivers, up to limits of its own. These are shown, and not judged.
RAYS_OWN = ("GCS", "raylet")


class Soak:
    """One soak run: two notebooks and a second page in one Jupyter server."""

    def __init__(self, server, chromium):
        self.server, self.chromium = server, chromium
        for name in ("kept.ipynb", "restarted.ipynb"):
            server.add_notebook(name, CELLS.values())
        # It leaves 300 DOM nodes behind whenever another cell becomes the active one, which would hide all else.
        without = {"disabledExtensions": {"@jupyterlab/cell-toolbar-extension": True}}
        server.write("config/labconfig/page_config.json", without)
        with open(server.folder / "config.toml", "a") as file:
            print(f'[state]\nbudget = "{STATE_BUDGET}"', file=file)
        self.lab, self.watcher = self._page("lab"), self._page("lab/workspaces/watcher")
        self.cells, self.pids = 0, {}
        for name in ("kept", "restarted"):
            self.lab.open(f"{name}.ipynb")
            self._begin(name)

    def _page(self, path):
        page = self.chromium.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(120_000)
        lab = Lab(page, self.server, path)
        lab.show_sidebar()
        assert not page.requests(), "Playwright records network traffic, which would count as growth."
        return lab

    def round(self, number, cells, until):
        """Spreads the cells over the time that is left, and gives the sample."""
        for name, share in (("kept", cells // 2), ("restarted", cells - cells // 2)):
            self.lab.open(f"{name}.ipynb")
            for step in range(share):
                self._run("status" if (name, step) == ("kept", 0) else WORK[step % len(WORK)])
                self.cells, cells = self.cells + 1, cells - 1
                self.lab.page.wait_for_timeout(max(0, until - time.monotonic()) / (cells + 1) * 1000)
        if number % JOB_EVERY == 1:
            self._run("data")
            self._run("job")
        for lab in (self.lab, self.watcher):
            expect(lab.section("Notebooks")).to_contain_text("2 attached", timeout=120_000)
        sample = self._sample()
        self._restart(crash=number % 2)
        assert not self.lab.errors + self.watcher.errors
        return sample

    def _run(self, name):
        return self.lab.finish(list(CELLS).index(name))

    def _begin(self, name):
        told = self._run("start")
        self._run("setup")
        self.pids[name] = int(self._run("pid"))
        return told

    def _restart(self, crash):
        if crash:
            self.lab.run(list(CELLS).index("crash"))
            self.lab.answer("Ok")
        else:
            self.lab.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        wait_for(lambda: not psutil.pid_exists(self.pids["restarted"]), what="the kernel to end")
        self.lab.wait_for_kernel()
        told = self._begin("restarted")
        assert not crash or "Restored" in told, told

    def _sample(self):
        home = self.server.folder / "home"
        (path,) = home.glob("clusters/*/cluster.json")
        record = json.loads(path.read_text())
        assert record["restarts"] == 0, f"Ray was restarted: {record['last_loss']}"
        head = record["head"]["pid"]
        gcs = [process.pid for process in psutil.Process(head).children(recursive=True) if _is_gcs(process)]
        checkpoints = home / "checkpoints"
        parts = {
            "supervisor": _use([record["supervisor"]["pid"]]) | {"disk, MB": _disk(home) - _disk(checkpoints)},
            "head process": _use([head]) | {"disk, MB": _disk(record["temp_dir"])},
            "kept kernel": _use([self.pids["kept"]]),
            "restarted kernel": _use([self.pids["restarted"]]),
            "both kernels": {"disk, MB": _disk(checkpoints)},
            "server": _use([self.server.process.pid])
            | {"disk, MB": _disk(self.server.folder / "runtime") + _disk(self.server.root)},
            "sidebar page": self.watcher.use(),
            "notebook page": self.lab.use(),
            "browser": _use(self._browser_pids()),
            "GCS": _use(gcs),
            "raylet": _use([record["raylet"]["pid"]]),
        }
        return {(part, name): value for part, figures in parts.items() for name, value in figures.items()}

    def _browser_pids(self):
        session = self.chromium.new_browser_cdp_session()
        processes = session.send("SystemInfo.getProcessInfo")["processInfo"]
        session.detach()
        return [process["id"] for process in processes]


def launch_without_network_record(playwright, folder):
    """Playwright has Chromium keep every response, and the sidebar asks once a second.

    There is no option for that, so the request for it is changed on its way through the pipe, which is descriptor 3.
    """
    script = folder / "chromium"
    edit = 's/"method":"Network.enable"/"method":"Network.disable"/'
    script.write_text(f"#!/bin/bash\nexec {shlex.quote(find_chromium())} \"$@\" 3< <(sed -uz '{edit}' <&3)\n")
    script.chmod(0o700)
    return launch(playwright, script)


def _is_gcs(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name() == "gcs_server"


def _use(pids):
    """Memory is what is resident and backed by no file, so that it does not follow the page cache."""
    use = {"memory, MB": 0, "threads": 0, "descriptors": 0}
    for pid in pids:
        # The browser has helpers that come and go. Any other process must be there.
        with contextlib.suppress(*[psutil.NoSuchProcess] if len(pids) > 1 else []):
            process = psutil.Process(pid)
            memory = process.memory_info()
            use["memory, MB"] += (memory.rss - memory.shared) / 1e6
            use["threads"] += process.num_threads()
            use["descriptors"] += process.num_fds()
    return use


def _disk(folder):
    """A file with several names counts once."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                info = os.lstat(os.path.join(parent, name))
                sizes[info.st_ino] = info.st_blocks * 512
    return sum(sizes.values()) / 1e6


def compare(samples):
    """Rows of part, figure, early, late and verdict. The first fifth warms up; the second is set against the last."""
    window = max(1, len(samples) // 5)
    rows = []
    for part, name in samples[0]:
        early, late = (
            statistics.median(sample[part, name] for sample in stretch)
            for stretch in (samples[window : 2 * window], samples[-window:])
        )
        share, amount = ALLOWED[name]
        excess = late - early * (1 + share) - amount
        if excess <= 0:
            verdict = "flat"
        elif excess <= JUPYTERS_OWN.get((part, name), 0) * (len(samples) - 2 * window):
            verdict = "grew, in JupyterLab"
        else:
            verdict = "grew, in Ray" if part in RAYS_OWN else "GREW"
        rows.append((part, name, early, late, verdict))
    return rows


def run(folder, minutes, cells, restarts):
    python = environment_with(build_wheel(folder), folder / "env")
    samples = []
    with JupyterServer(python, folder) as server, sync_playwright() as playwright:
        soak = Soak(server, launch_without_network_record(playwright, folder))
        began = time.monotonic()
        for number in range(1, restarts + 1):
            until = began + minutes * 60 * number / restarts
            try:
                samples.append(soak.round(number, cells * number // restarts - soak.cells, until))
            except Exception:
                soak.lab.page.screenshot(path=folder / "failure.png")
                raise
            with open(folder / "samples.jsonl", "a") as file:
                print(json.dumps({": ".join(key): value for key, value in samples[-1].items()}), file=file)
            print(f"{time.monotonic() - began:6.0f} s {soak.cells:6} cells {number:4} restarts", flush=True)
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="the least time to take")
    parser.add_argument("--cells", type=int, default=2000)
    parser.add_argument("--restarts", type=int, default=100)
    arguments = parser.parse_args()
    if arguments.restarts < 3:
        parser.error("--restarts must be at least 3: one round to warm up, and two to compare.")
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Its files are in {folder}, with every sample in samples.jsonl.", flush=True)
    rows = compare(run(folder, arguments.minutes, arguments.cells, arguments.restarts))
    print(f"\n{'':34}{'early':>9}{'last':>9}")
    for part, name, early, late, verdict in rows:
        print(f"{part:18}{name:16}{early:9.1f}{late:9.1f}  {verdict}")
    sys.exit(any(verdict == "GREW" for *_, verdict in rows))


if __name__ == "__main__":
    main()

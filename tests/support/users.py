"""A user with a home of their own, who opens kernels and types commands."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from ray_notebook.errors import RayNotebookError
from ray_notebook.host import rpc
from ray_notebook.host.processes import ProcessId
from support import startup_file
from support.kernels import Kernel

START = "%load_ext ray_notebook\n%ray_start --num-cpus 2 --object-store-memory 300MB"


def private_variables(folder):
    """Return the variables that keep ray-notebook, Jupyter and IPython inside `folder`."""
    (folder / "runtime").mkdir(exist_ok=True)
    path = os.environ["PATH"].removeprefix(os.path.dirname(sys.executable) + os.pathsep)
    return {
        "RAY_NOTEBOOK_HOME": str(folder / "home"),
        "RAY_NOTEBOOK_CONFIG": str(folder / "config.toml"),
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
        "IPYTHONDIR": startup_file.ipython_folder(folder / "ipython"),
        "PATH": os.path.dirname(sys.executable) + os.pathsep + path,
    }


def stop_clusters(home):
    """Stop each cluster in `home` that has a real supervisor, unlike those that tests make up. Return their ids."""
    stopped = []
    for path in home.glob("clusters/*/cluster.json"):
        try:
            words = psutil.Process(json.loads(path.read_text())["supervisor"]["pid"]).cmdline()
        except (OSError, ValueError, TypeError, KeyError, psutil.Error):
            continue
        if "ray_notebook.supervisor" in words:
            command = [sys.executable, "-m", "ray_notebook", "stop", "--force", "--name", path.parent.name]
            subprocess.run(command, env={**os.environ, "RAY_NOTEBOOK_HOME": str(home)}, capture_output=True)
            stopped.append(path.parent.name)
    return stopped


class User:
    """A user whose files are all in `folder`. `leave` ends their kernels and clusters."""

    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        self.work = folder / "work"
        self.work.mkdir()
        self.variables = private_variables(folder)
        self._kernels = []

    def env(self, extra=None):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "JPY_", "PYTEST_"))}
        merged = {**inherited, **self.variables, **(extra or {})}
        return {name: str(value) for name, value in merged.items() if value is not None}

    def use_startup_file(self):
        """Have later kernels run our IPython start-up file, as those of a real user do."""
        startup_file.add_to(self.variables["IPYTHONDIR"])
        return self

    def new_kernel(self, env=None, cwd=None, python=None):
        self._kernels.append(Kernel(self.env(env), cwd or self.work, python))
        return self._kernels[-1]

    def cli(self, *args, check=True, env=None, python=None, timeout_s=180):
        command = [str(python or sys.executable), "-m", "ray_notebook", *map(str, args)]
        done = subprocess.run(
            command, env=self.env(env), cwd=self.work, capture_output=True, text=True, timeout=timeout_s
        )
        assert not (check and done.returncode), f"{args}\n{done.stdout}\n{done.stderr}"
        return done

    def status(self, *args):
        return json.loads(self.cli("status", "--json", *args, check=False).stdout)

    def record(self, name="default"):
        """A cluster's record, as it is on disk."""
        (path,) = self.home.glob(f"clusters/{name}-????????/cluster.json")
        return json.loads(path.read_text())

    def ray_processes(self, name="default"):
        """The supervisor, and all in the session of the head process."""
        record = self.record(name)
        found = [psutil.Process(record["supervisor"]["pid"])]
        for process in psutil.process_iter():
            try:
                if os.getsid(process.pid) == record["head"]["pid"] and ProcessId.of(process.pid):
                    found.append(process)
            except OSError:
                continue
        return found

    def close_kernels(self):
        while self._kernels:
            self._kernels.pop().shutdown()

    def leave(self):
        self.close_kernels()
        for path in self.home.glob("clusters/*/cluster.json"):
            try:
                running = json.loads(path.read_text()).get("temp_dir")
            except ValueError:
                continue
            if running:
                self.cli("stop", "--force", "--name", path.parent.name, check=False)


class SharedCluster(User):
    """A user whose default cluster is already running."""

    def close_kernels(self):
        """Kill the kernels, and end their work, which the supervisor would keep as after any crash."""
        super().close_kernels()
        for path in self.home.glob("clusters/*/cluster.json"):
            if temp_dir := json.loads(path.read_text()).get("temp_dir"):
                everything = {"owner": None, "job_id": None, "only_tasks": False}
                with contextlib.suppress(RayNotebookError):
                    request = {"process": ProcessId.current().to_dict(), **everything}
                    rpc.request(Path(temp_dir, "control"), "end_kept", request, 30)

    def kernel(self, options="", **kernel_options):
        """A new kernel that has run %ray_start."""
        kernel = self.new_kernel(**kernel_options)
        kernel.run(f"%load_ext ray_notebook\n%ray_start {options}")
        return kernel

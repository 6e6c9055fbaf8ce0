"""A kernel that loaded an earlier release never mixes it with this one."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import ray_notebook
from ray_notebook import commands
from ray_notebook.host import same_release

PACKAGE = Path(ray_notebook.__file__).parent
FIRST_USES = [
    *(f"commands/{verb}" for verb in (*commands.MAGIC_VERBS, *commands.CELL_VERBS)),
    *("ipython/run_magic", "state", "inspect", "jobs", "workers", "tune/__init__", "rl/__init__"),
    "api/__init__",
]
OLD_KERNEL = """
import sys, types, ray_notebook.ipython, ray_notebook.host.paths
del ray_notebook._RELEASE, ray_notebook.host.paths.home
for name in sys.argv[1:]:
    sys.modules[name] = types.ModuleType(name)
import ray_notebook.host.same_release
print(hasattr(ray_notebook.host.paths, "home"))
"""


def test_the_release_has_one_number():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["version"] == ray_notebook._RELEASE == same_release.RELEASE


@pytest.mark.parametrize("module", FIRST_USES)
def test_what_an_old_kernel_imports_first_makes_the_check_first(module):
    statements = ast.parse((PACKAGE / f"{module}.py").read_text()).body
    imports = [ast.unparse(node) for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    assert "same_release" in next(line for line in imports if "ray_notebook" in line)


@pytest.mark.parametrize(
    ("loaded", "outcome"),
    [
        ([], "False"),  # A worker has no magics, and is left as it is.
        (["ray_notebook.ipython.magics"], "True"),
        (["ray_notebook.ipython.magics", "ray_notebook.cluster.records"], "needs a restart of the kernel"),
    ],
)
def test_old_modules_are_reloaded_only_if_nothing_has_used_them(loaded, outcome):
    done = subprocess.run([sys.executable, "-c", OLD_KERNEL, *loaded], capture_output=True, text=True)
    assert outcome in done.stdout + done.stderr

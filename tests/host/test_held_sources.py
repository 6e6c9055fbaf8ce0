"""A process goes on with the code that it had, whatever an upgrade does to the files."""

import shutil
import subprocess
import sys
from pathlib import Path

import ray_notebook

SCRIPT = """
import pathlib, shutil
from ray_notebook.host import held_sources
held_sources.hold()
package = pathlib.Path("ray_notebook")
(package / "host" / "changed.py").write_text("release = 'the new one'")
shutil.rmtree(package / "removed")
from ray_notebook.host import changed, same
from ray_notebook.removed import inner
print(changed.release, inner.release, same.release, type(same.__loader__).__name__)
print(__import__("importlib").reload(changed).release)
"""


def test_changed_and_removed_modules_are_imported_as_they_were(tmp_path):
    package = tmp_path / "ray_notebook"
    for name in ("__init__", "host/__init__", "host/changed", "host/same", "removed/__init__", "removed/inner"):
        (package / name).parent.mkdir(exist_ok=True)
        (package / f"{name}.py").write_text("release = 'old'")
    shutil.copy(Path(ray_notebook.__file__).parent / "host" / "held_sources.py", package / "host")
    done = subprocess.run([sys.executable, "-S", "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "old old old SourceFileLoader\nthe new one\n", done.stderr

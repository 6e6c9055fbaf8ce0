"""The table of private names matches what is installed, and a name that is missing is never passed over."""

import importlib
import re
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import pytest

from ray_notebook.engine import compat, private_names
from ray_notebook.errors import RayNotebookError
from support.rl import need_rllib
from support.users import START

ROOT = Path(__file__).parents[2]
OPTIONAL = {"dashboard": "aiohttp", "data": "pandas", "tune": "pandas", "ax": "pandas"}
TASK = "ray.get(ray.remote(lambda: 42).remote())"
LIBRARY = """
FLAG = "--port="

def start(address, timeout=1): ...
def forward(**options): ...

class Shell:
    def __init__(self):
        self._cache = {}

    def run(self):
        result = None
        return result

    old_run = run
"""


@pytest.fixture
def ray():
    return importlib.import_module("ray")


@pytest.fixture
def lacking(tmp_path, monkeypatch):
    """Return a function that checks one row against a small library, and returns the names that it lacks."""
    module = types.ModuleType("library")
    module.__file__, module.__version__ = str(tmp_path / "library.py"), "2.5.1"
    Path(module.__file__).write_text(LIBRARY)
    exec(compile(LIBRARY, module.__file__, "exec"), vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setattr(private_names, "SCOPES", {"library": "library"})

    def lacking(members, owner="library", **versions):
        use = private_names.Use("library", private_names.Severity.NOTICE, "it is slow", {owner: members}, **versions)
        monkeypatch.setattr(private_names, "TABLE", (use,))
        return [name for row in compat.missing("library") for name in row.names]

    return lacking


def in_new_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("scope", private_names.SCOPES)
def test_the_installed_libraries_have_every_name(scope):
    if scope == "rllib":
        need_rllib()
    elif scope in OPTIONAL:
        pytest.importorskip(OPTIONAL[scope])
    importlib.import_module(private_names.SCOPES[scope])
    assert compat.is_tested(compat.library_of(scope))
    assert [name for row in compat.missing(scope) for name in row.names] == []


def test_every_row_is_in_a_scope_and_every_scope_has_a_row():
    assert {use.scope for use in private_names.TABLE} == set(private_names.SCOPES)


def test_every_private_module_of_ray_that_the_package_names_is_in_the_table():
    private = re.compile(r"\bray(?:\.\w+)*?\.(?:_private|_internal)(?:\.[a-z_]+)+|\bray\.core\.generated\.\w+")
    owners = {owner.partition(":")[0] for use in private_names.TABLE for owner in use.members}
    named = {name for path in ROOT.glob("ray_notebook/**/*.py") for name in private.findall(path.read_text())}
    assert named and [name for name in named if not any(f"{name}.".startswith(f"{o}.") for o in owners)] == []


def test_a_check_imports_no_library_and_none_of_rays_optional_parts():
    loaded = "print(sorted(set(private_names.SCOPES.values()) & set(sys.modules)))"
    code = "import sys\nfrom ray_notebook.engine import compat, private_names\n"
    code += f"compat.check(*private_names.SCOPES)\n{loaded}"
    assert in_new_python(code) == "[]"
    code = "import sys, ray\nfrom ray_notebook.engine import compat\ncompat.check('driver', 'node', 'gcs')\n"
    code += "print({'ray.tune', 'ray.rllib', 'ray.data', 'grpc', 'numpy'} & set(sys.modules))"
    assert in_new_python(code) == "set()"


def test_each_form_of_member_is_found(lacking):
    assert lacking("FLAG start(address,timeout) forward(anything) Shell._cache Shell.run<result> '--port='") == []
    assert lacking("_cache run", "library:Shell") == []


@pytest.mark.parametrize(
    ("member", "name"),
    [
        ("stop", "library.stop"),
        ("Gone.run", "library.Gone.run"),
        ("Shell._store", "library.Shell._store"),
        ("start(address,port)", "library.start(port)"),
        ("Shell.run<outcome>", "library.Shell.run<outcome>"),
        ("Shell.old_run<result>", "library.Shell.old_run"),
        ("'--host='", "'--host=' in library"),
    ],
)
def test_each_form_of_member_is_missed(lacking, member, name):
    assert lacking(member) == [name]


def test_a_missing_module_or_class_is_named_once(lacking):
    assert lacking("a b", "library.moved") == ["library.moved"]
    assert lacking("a b", "library:Moved") == ["library.Moved"]


def test_a_function_that_another_package_has_wrapped_is_not_called_missing(lacking):
    shell = sys.modules["library"].Shell
    run = shell.run
    shell.run = lambda self: run(self)
    assert lacking("Shell.run<result>") == []


def test_a_row_applies_only_to_its_versions(lacking):
    assert lacking("stop", since=(2, 6)) == lacking("stop", before=(2, 5)) == []
    assert lacking("stop", since=(2, 5), before=(3,)) == ["library.stop"]


def test_a_missing_name_is_a_notice_that_says_what_is_lost(ray, monkeypatch):
    monkeypatch.delattr("ray._private.utils.set_sigterm_handler")
    (notice,) = compat.check("driver")
    assert "(ray._private.utils.set_sigterm_handler), so a SIGTERM" in notice and "pip install 'ray==" in notice


def test_a_renamed_frame_of_ipython_is_a_notice(monkeypatch):
    function = importlib.import_module("IPython.core.interactiveshell").InteractiveShell.run_code
    monkeypatch.setattr(function, "__code__", function.__code__.replace(co_qualname="InteractiveShell._run"))
    (notice,) = compat.check("IPython")
    assert "InteractiveShell.run_code), so a cell" in notice


def test_a_missing_name_that_saving_needs_is_an_error(monkeypatch):
    importlib.import_module("IPython.core.interactiveshell")
    monkeypatch.delattr("IPython.core.displayhook.DisplayHook")
    with pytest.raises(RayNotebookError, match=r"prompt_count.*variables cannot be saved"):
        compat.check("IPython")


def test_no_connection_is_made_if_an_old_ref_could_name_a_new_object(ray, monkeypatch):
    from ray_notebook.engine import connection

    compat.check_and_print.cache_clear()
    monkeypatch.delattr("ray._private.state.next_job_id")
    with pytest.raises(RayNotebookError, match=r"next_job_id.*value of another object"):
        connection.connect(lambda *_: pytest.fail("It connected."), "unused", {}, guarded=True)


def test_a_search_is_refused_if_tunes_loop_has_changed(monkeypatch):
    pytest.importorskip("pandas")
    from ray_notebook.engine.tune import controller

    compat.check_and_print.cache_clear()
    monkeypatch.delattr(controller.TuneController, "step")
    with pytest.raises(RayNotebookError, match=r"TuneController\.step.*lose trials"), controller.using_hooks(None):
        pytest.fail("It ran.")


@pytest.mark.parametrize(
    ("version", "tested"),
    [("2.51.9", False), ("2.52.0", True), ("2.61.3", True), ("2.62.0rc1", False), ("3.0.0.dev0", False), ("?", False)],
)
def test_a_cluster_gets_one_notice_on_an_untested_ray(ray, monkeypatch, version, tested):
    monkeypatch.setitem(compat.TESTED, "ray", ((2, 52), (2, 61)))
    monkeypatch.setattr(ray, "__version__", version)
    notices = compat.cluster_notices(external=False)
    assert [f"Ray {version} has not been tested" in n and "not forked" in n for n in notices] == [True] * (not tested)


def test_the_pins_the_floor_and_the_manual_agree_with_the_tested_versions():
    (pin,) = re.findall(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert compat.parse_version(pin)[:2] == compat.NEWEST_RAY
    assert f"ray=={pin}" in (ROOT / "binder/pins.txt").read_text().split()
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"ray>={compat.format_version(compat.OLDEST_RAY)}" in required
    manual = (ROOT / "docs/support.md").read_text().lower()
    for library, versions in compat.TESTED.items():
        tested = " to ".join(dict.fromkeys(map(compat.format_version, versions)))
        assert f"| {library.lower()} | real | {tested} |" in manual


def test_an_untested_ray_is_named_once_and_works_without_forked_workers(user, new_kernel, tmp_path):
    # Ray compares versions between its processes, so the tested range is moved instead of Ray's own number.
    (tmp_path / "sitecustomize.py").write_text(
        "from ray_notebook.engine import compat\ncompat.TESTED['ray'] = (2, 52), (2, 53)"
    )
    kernel = new_kernel({"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    shown = kernel.run(f"{START}\nimport psutil, ray").text
    (notice,) = (notice for notice in user.status()["notices"] if "has not been tested" in notice)
    assert "Workers are not forked" in notice and shown.count(notice) == 1
    assert notice not in kernel.run(START).text
    parent = kernel.value("ray.get(ray.remote(lambda: psutil.Process().parent().name()).remote())")
    assert parent == "raylet"


def test_a_kernel_is_told_once_of_a_patch_that_cannot_be_made(new_kernel):
    kernel = new_kernel()
    kernel.run("import ray\ndel ray._raylet.Config")
    assert kernel.run(START).stderr.count("(ray._raylet.Config.initialize), so a process") == 1
    assert kernel.value(TASK) == 42
    assert "lacks internals" not in kernel.run("ray.shutdown(); ray.init()").stderr

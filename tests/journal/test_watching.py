"""What a worker learns about a call's files, and that watching changes nothing for the call. None of this needs Ray."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ray_notebook.journal import counters
from ray_notebook.journal.activity import Sight
from ray_notebook.journal.conditions import EarlierReads
from ray_notebook.journal.stamps import FileState

pytestmark = pytest.mark.skipif(not counters.is_supported(), reason="needs /proc/self/io")

FILE = "write('data/a')"
LARGE = "write('../large', 'x' * 5000)"


@pytest.fixture
def watch(tmp_path):
    (tmp_path / "work").mkdir()

    def run(setup, call, change=""):
        command = [sys.executable, "-B", Path(__file__).with_name("watched_call.py"), setup, call, change]
        done = subprocess.run(command, cwd=tmp_path / "work", capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


NOTICED = {
    "an edited input": (FILE, "Path('data/a').read_text()", "write('data/a', 'new')"),
    "a deleted output": ("", FILE, "os.remove('data/a')"),
    "an output that was moved into place": ("", "write('t'); os.replace('t', 'out')", "write('out', 'other')"),
    "a copy's source": (FILE, "shutil.copy('data/a', 'b')", "write('data/a', 'new')"),
    "a copied folder": (FILE, "shutil.copytree('data', 'b')", "write('data/c')"),
    "a shortened log": (FILE, "with open('data/a', 'a') as log: log.write('more')", FILE),
    "a file that has appeared": ("", "Path('done').exists()", "write('done')"),
    "a file asked about with access": ("", "os.access('done', os.R_OK)", "write('done')"),
    "a pattern that ends in a name": (FILE, "glob.glob('*/done')", "write('data/done')"),
    "a pattern of pathlib": (FILE, "list(Path('data').glob('*'))", "write('data/b')"),
    "a walk": (FILE, "list(os.walk('.'))", "write('data/b')"),
    "a walk by descriptors": (FILE, "list(os.fwalk('data'))", "write('data/b')"),
    "a folder made and listed": (FILE, "os.makedirs('data', exist_ok=True); os.listdir('data')", "write('data/b')"),
    "listdir imported by name": (
        f"{FILE}; sent = pickle.dumps(os.listdir)",
        "pickle.loads(sent)('data')",
        "write('data/b')",
    ),
    "open as IPython sends it": (
        f"{FILE}; sent = pickle.dumps(io.open)",
        "pickle.loads(sent)('data/a').read()",
        "write('data/a', 'new')",
    ),
    "a folder that is only named like packages": (
        "write('r-packages/a')",
        "Path('r-packages/a').read_text()",
        "write('r-packages/a', 'new')",
    ),
    "a read in a thread": (
        FILE,
        "reader = threading.Thread(target=Path('data/a').read_text); reader.start(); reader.join()",
        "write('data/a', 'new')",
    ),
    "a link that leads elsewhere": (
        f"{FILE}; write('b', 'new'); os.symlink('data/a', 'link')",
        "Path('link').read_text()",
        "os.remove('link'); os.symlink('b', 'link')",
    ),
    "a module's own file": (
        f"{FILE}; write('mine.py', \"TEXT = open('data/a').read()\")",
        "import mine",
        "write('data/a', 'new')",
    ),
    "a named native input": (f"{LARGE}; texts = ['../large']", "natively('../large', 'read')", "write('../large')"),
    "a named native output": ("texts = ['../out']", "natively('../out', 'write')", "os.remove('../out')"),
}

HARMLESS = {
    "an input that is written again": (FILE, "Path('data/a').read_text()", FILE),
    "a log that grows": ("", "with open('log', 'a') as log: log.write('one')", "write('log', 'one two')"),
    "a saved notebook in a listed folder": (FILE, "os.listdir()", "write('work.ipynb')"),
    "a search for a module": ("import importlib.util", "importlib.util.find_spec('absent'); import csv", FILE),
    "a search for a package": ("import importlib.metadata", "list(importlib.metadata.distributions(name='a'))", FILE),
    "a new file beside a native input": (
        "write('../small', 'x'); texts = ['../small']; sys.modules['pyarrow'] = sys",
        "natively('../small', 'read'); natively('/proc/self/maps', 'read')",
        "write('../output')",
    ),
    "a temporary file": ("", "with tempfile.NamedTemporaryFile() as file: file.write(bytes(5000))", FILE),
    "a temporary folder": ("", "with tempfile.TemporaryDirectory() as folder: write(f'{folder}/a', 'x' * 5000)", FILE),
}

NOT_KEPT = {
    "it seems to read a file that its arguments do not name": (LARGE, "natively('../large', 'read')"),
    "it seems to write to a file that its arguments do not name": ("", "natively('../out', 'write')"),
    "it starts a program": ("", "os.system('true')"),
    "it uses a pipe or a device": ("os.mkfifo('pipe')", "os.close(os.open('pipe', os.O_RDWR))"),
    "it names remote storage": ("texts = [\"select * from 's3://bucket/table'\"]", ""),
    "its worker has loaded a library that talks to servers": ("write('psycopg2.py', '')", "import psycopg2"),
    "a module changed after its worker had imported it": (
        "write('mine.py', '')",
        "import mine; time.sleep(0.03); ctypes.CDLL(None).truncate(b'mine.py', 1)",
    ),
}


@pytest.mark.parametrize("case", NOTICED)
def test_a_change_is_noticed(watch, case):
    assert watch(*NOTICED[case]) == [True, False]


@pytest.mark.parametrize("case", HARMLESS)
def test_a_change_that_cannot_matter_is_allowed(watch, case):
    assert watch(*HARMLESS[case]) == [True, True]


@pytest.mark.parametrize("reason", NOT_KEPT)
def test_a_call_that_cannot_be_checked_is_not_kept(watch, reason):
    assert watch(*NOT_KEPT[reason]) == reason


ORDINARY = """
from unittest import mock
import multiprocessing, traceback

class Holder:
    opener, lister = open, os.listdir

assert Holder().lister("data") == ["a"] and Holder().opener("data/a").read() == "old"
for function in (open, os.stat, os.listdir, os.system, os.path.expanduser):
    assert pickle.loads(pickle.dumps(function)) is function is copy.deepcopy(function)
assert open is io.open and open.__name__ == "open" and "encoding" in inspect.signature(open).parameters
assert os.stat in os.supports_dir_fd and os.access in os.supports_effective_ids and shutil.rmtree.avoids_symlink_attacks
with mock.patch("builtins.open", mock.mock_open(read_data="made up")), mock.patch.dict(os.environ, A="1"):
    assert open("nowhere").read() == "made up" and os.getenv("A") == "1"
with mock.patch("os.listdir", autospec=True, return_value=["b"]):
    assert os.listdir("data") == ["b"]
assert open(file="data/a", mode="rb").read() == b"old"
assert os.listdir(b"data") == [b"a"] and os.listdir(None) == ["data"]
assert os.stat(os.open("data", os.O_RDONLY)) == os.stat(path=Path("data"))
for wrong, kind in ((lambda: open("no"), FileNotFoundError), (lambda: os.stat(1.5), TypeError), (open, TypeError)):
    try:
        wrong()
    except kind as error:
        assert error.__context__ is None and "ray_notebook" not in traceback.format_exc()
    else:
        raise AssertionError(wrong)
shutil.unpack_archive(shutil.make_archive("all", "zip", "data"), "again")
shutil.rmtree(shutil.move("again", "moved"))
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map(os.listdir, ["data"]) == [["a"]]
if not (child := os.fork()):
    os.closerange(3, 1000)
    import colorsys
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
os.closerange(3, 1000)
import wave
"""


def test_a_file_that_an_earlier_call_may_have_cached_is_checked():
    def reading(*paths):
        return {path: Sight(state, state, {"read"}, 1) for path in paths}

    state, earlier = FileState(1, 1, 1, False), EarlierReads()
    earlier.add(reading("model", "first"))
    assert "model" in earlier.perhaps_kept(reading("second"))
    assert not earlier.perhaps_kept(reading("model", "second"))


def test_watching_changes_nothing_that_ordinary_code_sees(watch):
    assert watch(FILE, ORDINARY) == "a call of stat was not understood"

"""The store gives the last good state or a clear message."""

import random
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from ray_notebook import checkpoints
from ray_notebook.checkpoints import environment
from ray_notebook.checkpoints.serializers import credentials
from ray_notebook.checkpoints.storage import chunks, manifest
from ray_notebook.errors import RayNotebookError
from support.namespaces import fresh

SAMPLE = Path(__file__).with_name("format-1")
KEY = "sk-" + "a1B2" * 8


def test_the_stored_sample_still_opens(tmp_path):
    namespace = fresh()
    report = checkpoints.restore(shutil.copytree(SAMPLE, tmp_path / "run"), namespace)
    assert report.cell.count == 2 and [variable.name for variable in report.lost] == ["password"]
    assert namespace["n"] == 2 and namespace["table"]["items"] is namespace["items"]
    assert namespace["array"].sum() == 10_000 and namespace["view"].base is namespace["array"]
    assert namespace["flags"] == [True] * 20_000 and namespace["np"].__name__ == "numpy"


def test_the_sample_of_format_2_still_opens(tmp_path):
    namespace = fresh()
    report = checkpoints.restore(shutil.copytree(SAMPLE.with_name("format-2"), tmp_path / "run"), namespace)
    assert {variable.name for variable in report.lost} == {"refs"}  # Ray is not running.
    assert {variable.name for variable in report.restored if variable.caveat} == {"settings", "older"}
    assert namespace["settings"] == {"lr": 0.1} and namespace["older"] == [[1]] and namespace["holder"] == {"k": [1, 2]}
    assert list(namespace["keys"]) == ["k"] and namespace["tally"].unit == "words" and report.cell.count == 3
    assert namespace["array"].sum() == 10_000 and namespace["view"].base is namespace["array"]


def test_the_refs_in_the_sample_of_format_2_still_open(shared, tmp_path):
    kernel, run = shared.kernel("--no-state"), shutil.copytree(SAMPLE.with_name("format-2"), tmp_path / "run")
    kernel.run(
        "import pathlib, ray, ray_notebook.checkpoints\n"
        f"ray_notebook.checkpoints.restore(pathlib.Path({str(run)!r}), globals(), names=['refs'])"
    )
    assert kernel.value("[ray.get(refs[0]), ray.get(refs[1]).sum()]") == [{"a": [1]}, 10_000]


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "run")
    for path in (tmp_path / "run" / "checkpoints").iterdir():
        path.write_bytes(path.read_bytes().replace(b"checkpoint 1 ", b"checkpoint 3 "))
    with pytest.raises(RayNotebookError, match="newer ray-notebook"):
        checkpoints.restore(tmp_path / "run", {})


def test_damage_to_any_file_never_brings_back_wrong_data(new_cells, tmp_path):
    cells, states = new_cells(fork=False), {}
    for source in ("a = [bytes(range(200)) * 9]; b = [a]; n = 0", "a.append(1); c = list(range(30_000))", "n = 1"):
        cells.run(source)
        states[cells.count] = cells.restored()
    chance = random.Random(0)
    for path in sorted(path for path in cells.folder.rglob("*") if path.is_file()):
        whole = path.read_bytes()
        for _ in range(4 if whole else 0):
            at = chance.randrange(len(whole))
            path.write_bytes(chance.choice([whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]]))
            try:
                namespace = cells.restored()
            except RayNotebookError as error:
                assert "Upgrade" in str(error)
                continue
            report = cells.report
            lost = {variable.name for variable in report.lost}
            assert namespace == {k: v for k, v in states[report.cell.count].items() if k not in lost}
            assert report.cell.count == 3 or (report.notes and report.later_cells)
        path.write_bytes(whole)


def test_an_explicit_save_mends_a_file_that_was_altered(cells):
    cells.run("a = bytes(5000)")
    for name, size in cells.files().items():
        (cells.folder / "chunks" / name).write_bytes(b"x" * size)
    cells.checkpointer.save()
    assert cells.restored()["a"] == bytes(5000)


def test_files_are_private_and_the_store_does_not_grow(cells):
    for step in range(8):
        cells.run(f"a = bytes([{step}]) * 5000").checkpointer.flush()
    assert len(manifest.listing(cells.folder)) == 2 and len(cells.files()) <= 3
    assert {stat.S_IMODE(path.stat().st_mode) for path in cells.folder.rglob("*")} == {0o600, 0o700}


def test_another_python_restores_data_and_names_code(cells, monkeypatch):
    cells.run("import numpy\ndata = [1]\ndef f(): pass").restored()
    monkeypatch.setattr(environment, "python_version", lambda: "3.99")
    monkeypatch.setattr("numpy.__version__", "99")
    lost = cells.lost()
    assert lost.keys() == {"f"} and "compiled by Python" in lost["f"]
    assert "(now 3.99)" in cells.report.notes[0] and "(now 99)" in cells.report.notes[0]


@pytest.mark.parametrize("where", [".", "chunks", "checkpoints", "cells.log"])
def test_a_folder_that_others_can_write_is_not_trusted(cells, where):
    assert checkpoints.is_trusted(cells.run("a = 1").folder)
    (cells.folder / where).chmod(0o777)
    assert not checkpoints.is_trusted(cells.folder)


def test_two_kernels_on_one_notebook_do_not_mix(new_cells):
    one, two = new_cells().run("a = [1]"), new_cells().run("a = [2]")
    assert (one.restored()["a"], two.restored()["a"]) == ([1], [2])
    assert checkpoints.runs(one.folder.parent) == [two.folder, one.folder]
    code = "import sys, pathlib, ray_notebook.checkpoints as c; c.Checkpointer(pathlib.Path(sys.argv[1]), {})"
    assert (
        "Another kernel"
        in subprocess.run([sys.executable, "-c", code, one.folder], capture_output=True, text=True).stderr
    )


def test_a_removed_folder_is_reported_once_and_made_again(cells):
    cells.run("a = [1]").checkpointer.flush()
    shutil.rmtree(cells.folder)
    assert len(cells.run("b = [2]").checkpointer.notices()) == 1
    assert cells.run("c = 3").restored()["a"] == [1]


def test_what_exceeds_the_budget_is_named_and_old_runs_go_first(new_cells, tmp_path):
    old = new_cells().run("import os; a = os.urandom(600_000)")
    old.close()
    cells = new_cells(budget=1_000_000).run("import os; a = os.urandom(600_000); b = os.urandom(2_000_000)")
    lost = cells.lost()
    assert lost.keys() == {"b"} and "budget of 1.0 MB" in lost["b"]
    assert not old.folder.exists()
    assert cells.run("a = os.urandom(600_000)").lost().keys() == {"b"}
    assert checkpoints.store_size(tmp_path / "state") <= 1_000_000


def test_another_notebooks_latest_state_is_never_deleted_for_room(new_cells):
    other = new_cells(notebook="other").run("import os; a = os.urandom(600_000)")
    other.close()
    assert new_cells(budget=1_000_000).run("import os; a = os.urandom(600_000)").lost().keys() == {"a"}
    assert other.lost() == {}


def test_the_budget_is_set_by_variable_or_file(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_NOTEBOOK_CONFIG", str(tmp_path / "config.toml"))
    assert 0 < checkpoints.budget_of(tmp_path) <= 20 * 10**9
    (tmp_path / "config.toml").write_text('[state]\nbudget = "3GB"')
    assert checkpoints.budget_of(tmp_path) == 3 * 10**9
    (tmp_path / "config.toml").write_text('[state]\nbugdet = "3GB"')
    with pytest.raises(RayNotebookError, match="takes only budget and trust-group, not bugdet"):
        checkpoints.budget_of(tmp_path)
    monkeypatch.setenv("RAY_NOTEBOOK_STATE_BUDGET", "lots")
    with pytest.raises(RayNotebookError, match="RAY_NOTEBOOK_STATE_BUDGET: 'lots' is not a size"):
        checkpoints.budget_of(tmp_path)


def test_credentials_never_reach_the_disk(either):
    sources = [
        *(f"k = '{KEY}'", "password = 'hunter22'", "copy = password", "db = 'postgres://me:hunter22@host/db'"),
        *("config = {'auth': {'apiKey': 'hunter22'}}", f"def client(): return '{KEY}'", "args = ['-p', password]"),
        "again = copy",
        "tokenizer = 'bert-base-uncased'; token = 'the'; pad_token = '[PAD]'; max_tokens = 5; sort_key = 'name'",
    ]
    for source in sources:
        either.run(source)
    assert either.lost().keys() == {"k", "password", "copy", "db", "config", "client", "again"}
    assert either.restored()["args"] == ["-p", None]
    files = chunks.Chunks(either.folder)
    entries = [e for n in range(2, 12) if (c := manifest.newest(either.folder, n)) for e in c.entries.values()]
    stored = [files.get(chunk) for entry in entries for chunk in entry.chunks()]
    everything = b"".join(stored + [path.read_bytes() for path in either.folder.rglob("*") if path.is_file()])
    assert b"hunter22" not in everything and KEY.encode() not in everything


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("login(password='abc', user='me')", "login(password='***', user='me')"),
        ('os.environ["HF_TOKEN"] = "abc"', 'os.environ["HF_TOKEN"] = "***"'),
        ("%env API_KEY=abc", "%env API_KEY=***"),
        ("dsn = 'user=%s password=%s' % login", "dsn = 'user=%s password=%s' % login"),
        ("secret = load('file')", "secret = load('file')"),
    ],
)
def test_source_is_shown_without_its_secrets(source, shown):
    assert credentials.redact(source) == shown


@pytest.mark.parametrize(
    "typed",
    [
        "%env HF_TOKEN=VALUE",
        "%env API_KEY VALUE",
        "if ready:\n    out = !mysql --password VALUE",
        "%%bash\nexport DB_PASSWORD=VALUE",
        "%%time\nname = \"x\"; password = 'VALUE'",
    ],
)
def test_a_magic_loses_its_secret_also_in_the_form_that_ipython_keeps(typed):
    kept = TransformerManager().transform_cell(typed)
    assert "VALUE" not in credentials.redact(typed) + credentials.redact(kept)
    assert credentials.redact(kept).count("\n") == kept.count("\n")
    harmless = re.sub("(?i)token|key|password", "MODE", kept)
    assert credentials.redact(harmless) == harmless


@pytest.mark.parametrize("batch_bytes", [100_000, 300_000, 1 << 30])
def test_a_buffer_that_is_read_in_batches_is_whole_and_checked_to_its_end(tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr(chunks, "_BATCH_BYTES", batch_bytes)
    stored, data = chunks.Chunks(tmp_path), random.Random(0).randbytes(1_100_001)
    stored.folder.mkdir()
    blob = stored.put_buffer(memoryview(data))
    assert stored.get_blob(blob) == data
    (stored.folder / blob[-1]).write_bytes(bytes(chunks.blob_size(blob[-1:])))
    with pytest.raises(chunks.Damaged):
        stored.get_blob(blob)

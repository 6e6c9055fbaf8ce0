"""A session is exported to one file, and imported by another user under another notebook's name."""

import io
import json
import random
import sys
import zipfile
from pathlib import Path

import pytest
import xxhash

from ray_notebook import checkpoints
from ray_notebook.checkpoints.storage import manifest
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.processes import ProcessId
from ray_notebook.recovery import transfer
from ray_notebook.recovery.identity import Notebook
from ray_notebook.recovery.runs import Run
from support.keeping import keep
from support.namespaces import Cells, fresh

SAMPLE = Path(__file__).parent / "export-format-1.session"
FIRST_LINE = b"ray-notebook export 1\n"
CELL = "import random; noise = random.Random(0).randbytes(3000); rows = [1, 2]; table = {'rows': rows}"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = Cells(tmp_path / "old").run(CELL)
    cells.close()
    return Run(cells.folder, Notebook("/old", path="/old/train.ipynb"), "", ProcessId.current(), 0)


@pytest.fixture
def file(run, tmp_path):
    return Path(transfer.export_run(run, tmp_path / "a.session").path)


def imported(file, root):
    namespace = fresh()
    try:
        report = transfer.import_session(file, root, lambda source: checkpoints.restore(source.folder, namespace))
    except RayNotebookError:
        assert namespace == fresh()
        raise
    finally:
        assert not [path for path in root.rglob("*") if path.is_file()]
    return namespace, report


def is_whole(namespace):
    return namespace["noise"] == random.Random(0).randbytes(3000) and namespace["table"]["rows"] is namespace["rows"]


def repack(file, change):
    """Write the file again, with right checksums, after `change` has altered the dict of its members."""
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    about = json.loads(members.pop("about.json"))
    change(members)
    small = [name for name in members if not name.startswith("chunks/")]
    about["checksums"] = {name: xxhash.xxh3_128_hexdigest(members[name]) for name in small}
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, data in {"about.json": json.dumps(about), **members}.items():
            archive.writestr(name, data)
    file.write_bytes(FIRST_LINE + packed.getvalue())


def test_a_file_of_format_1_is_imported(tmp_path):
    namespace, report = imported(SAMPLE, tmp_path)
    assert is_whole(namespace) and not report.lost
    assert any("from train.ipynb" in note for note in report.notes)


def test_a_file_that_is_cut_or_has_a_changed_byte_is_refused_or_comes_back_whole(file, tmp_path):
    original, chance, refusals = file.read_bytes(), random.Random(1), 0
    for _ in range(150):
        data, place = bytearray(original), chance.randrange(len(original))
        if chance.random() < 0.5:
            place = chance.choice([place % 200, len(original) - 1 - place % 400])  # The headers are at both ends.
        if chance.random() < 0.2:
            del data[place:]
        else:
            data[place] ^= 1 << chance.randrange(8)
        file.write_bytes(data)
        try:
            assert is_whole(imported(file, tmp_path / "new")[0])  # A zip header has fields that mean nothing here.
        except RayNotebookError as error:
            assert str(file) in str(error)
            refusals += 1
    assert refusals > 100


@pytest.mark.parametrize("name", ["../outside", "/outside", "chunks/../../outside", "checkpoints/other", "owner.json"])
def test_a_member_that_is_no_part_of_a_session_is_refused(file, tmp_path, name):
    repack(file, lambda members: members.update({name: b"x"}))
    with pytest.raises(RayNotebookError, match="not part of a saved session"):
        imported(file, tmp_path / "new")
    assert not list(tmp_path.rglob("outside"))


@pytest.mark.parametrize("field", ["stream", "trial", "ref_table"])
def test_an_entry_that_points_outside_the_store_is_refused(run, file, tmp_path, field):
    checkpoint = manifest.newest(run.folder)
    table = transfer.Chunks(run.folder).put(json.dumps({"ref": ["", ["../../outside-9"], 0, 9]}).encode())
    value = {"stream": ["../../outside-9"], "trial": "../../outside", "ref_table": [table]}[field]
    setattr(checkpoint.entries["rows"], field, value)
    encoded = manifest.encode(checkpoint)
    repack(file, lambda members: members.update({name: encoded for name in members if "checkpoints/" in name}))
    with pytest.raises(RayNotebookError, match=r"names '\.\./\.\./outside.*not part of a saved session"):
        imported(file, tmp_path / "new")


def test_other_files_get_a_message_and_are_never_replaced(run, file, tmp_path):
    data = tmp_path / "train.csv"
    data.write_text("a,b\n")
    for path, cause in ((data, "is not an export"), (tmp_path, "is not an export"), ("no/such", "cannot be written")):
        with pytest.raises(RayNotebookError, match=cause):
            transfer.export_run(run, path)
    assert data.read_text() == "a,b\n"

    newer = tmp_path / "newer"
    newer.write_bytes(file.read_bytes().replace(b"export 1", b"export 2", 1))
    causes = {
        data: "is not a file that",
        newer: "newer",
        tmp_path: "Is a directory",
        "no": "No such file",
        3: "as text",
    }
    for path, cause in causes.items():
        with pytest.raises(RayNotebookError, match=cause):
            imported(path, tmp_path / "new")


def test_what_did_not_load_comes_back_when_the_import_is_repeated(tmp_path, monkeypatch):
    (module := tmp_path / "carried_module.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    cells = Cells(tmp_path / "old").run("thing = __import__('carried_module').Thing(); never = (n for n in ())")
    cells.close()
    file = transfer.export_run(Run(cells.folder, Notebook(""), "", ProcessId.current(), 0), tmp_path / "b").path
    with monkeypatch.context() as elsewhere:
        elsewhere.setitem(sys.modules, module.stem, None)
        assert any("Only the file has thing. Once" in note for note in imported(file, tmp_path / "new")[1].notes)
    namespace, report = imported(file, tmp_path / "new")
    assert "thing" in namespace and not any("Only the file" in note for note in report.notes)


def test_a_failed_export_leaves_the_earlier_one_whole(run, file, tmp_path):
    for chunk in (run.folder / "chunks").iterdir():
        chunk.write_bytes(b"damaged")
    with pytest.raises(RayNotebookError, match="was not exported"):
        transfer.export_run(run, file)
    assert is_whole(imported(file, tmp_path / "new")[0]) and not list(tmp_path.glob(".ray-notebook*"))


def test_a_session_goes_on_in_another_home_and_notebook_and_survives_a_crash_there(shared, user, tmp_path):
    (old := tmp_path / "old").mkdir()
    (carried := tmp_path / "my input").mkdir()
    file = carried / "a, b.session"
    first = shared.kernel(cwd=old, env={"JPY_SESSION_NAME": old / "train.ipynb"})
    first.run(CELL + "\nimport ray, sys, threading; ref = ray.put(rows); sys.path.append('/no/such/library')")
    first.run("lock = threading.Lock()\ndef total():\n    return sum(rows)")
    first.run("%env REGION=north-by-northwest\n%env KERAS_BACKEND=jax")
    text = first.run(f"%ray_state export '{file}'").text
    assert "Not in the file: lock" in text and "may still hold secrets" in text and "after cell [4]" in text
    assert b"north-by-northwest" not in file.read_bytes()
    shared.close_kernels()
    shared.cli("state", "export", tmp_path / "again", "--run", old / "train.ipynb")
    assert (tmp_path / "again").read_bytes().startswith(FIRST_LINE)
    file.chmod(0o444)
    carried.chmod(0o555)

    second = user.new_kernel(env={"JPY_SESSION_NAME": user.work / "other.ipynb"})
    assert "Restored" not in keep(second)
    second.run("noise = 'mine'")
    text = second.run(f"%ray_state import '{file}'").text
    for expected in ("from train.ipynb", f"folder was {old}", "/no/such/library", "REGION", "--overwrite", "ref: "):
        assert expected in text
    assert second.value("total(), noise, __import__('os').getcwd()") == [3, "mine", str(user.work)]
    assert second.value("__import__('os').environ['KERAS_BACKEND']") == "jax" and "export holds: REGION." in text
    second.crash()
    keep(second)
    assert second.value("total(), table['rows'] is rows") == [3, True]

    third = shared.kernel()
    third.run(f"import ray_notebook; ray_notebook.state.import_file({str(file)!r})")
    assert third.value("ray.get(ref)") == [1, 2]
    assert list(carried.iterdir()) == [file]
    carried.chmod(0o755)

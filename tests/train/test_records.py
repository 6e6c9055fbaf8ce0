"""The files of a Train run, and the decisions and messages that come from them."""

import json
import os
import pickle
import shutil
import sys
import time
import types
from dataclasses import replace
from pathlib import Path

import pytest

from ray_notebook import checkpoints, state
from ray_notebook.checkpoints.storage import store
from ray_notebook.monitor.train_runs import TrainReport, TrainRunInfo
from ray_notebook.recovery import runs
from ray_notebook.recovery.identity import Notebook
from ray_notebook.recovery.loops import offers
from ray_notebook.recovery.policy import Decision
from ray_notebook.recovery.train import files, following, matching, messages, records, results
from ray_notebook.recovery.train.records import Fit, FitRecord, TunerRecord
from ray_notebook.recovery.train.service import TrainService

SAMPLE = Path(__file__).parent / "run-1"
FIT = Fit("net", "/runs/net", dict.fromkeys(matching.PARTS, "same"))


@pytest.fixture
def result():
    train = pytest.importorskip("ray.train")
    import pyarrow.fs

    store = pyarrow.fs.SubTreeFileSystem("/key-of-the-store", pyarrow.fs.LocalFileSystem())
    checkpoint = train.Checkpoint("net/last", filesystem=store)
    return train.Result(metrics={"loss": 0.5}, checkpoint=checkpoint, error=None, path="/runs/net")


def test_the_sample_of_format_1_opens(result):
    [record] = records.in_run(SAMPLE)
    assert record.fit == FIT and not record.is_running()
    text = messages.run_section(record).text()
    assert '"net" has finished' in text and "Last checkpoint: /runs/net/last" in text and "report 3: loss=0.5" in text
    stored = results.loads(record.result_file.read_bytes(), result.checkpoint.filesystem)
    assert (stored.metrics, stored.checkpoint.path) == ({"loss": 0.5}, "net/last")
    assert TunerRecord.load(SAMPLE) == TunerRecord("s3://runs/search", "objective")


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 1, "name": 1, "key": 2}', '{"format": 2}'])
def test_a_damaged_or_newer_record_is_passed_over(tmp_path, text):
    run = shutil.copytree(SAMPLE, tmp_path / "run")
    (run / "train/1/fit.json").write_text(text)
    assert records.in_run(run) == []


def test_a_run_is_running_only_while_its_controller_lives_and_has_not_ended_it(tmp_path):
    record = FitRecord.create(tmp_path, FIT)
    assert not record.is_running() and "has stopped" in messages.run_section(record).title
    record.save_progress(TrainRunInfo("id", "net", "running"))
    assert record.is_running()
    record.save_progress(TrainRunInfo("id", "net", "failed", error="no access to db://me:hunter2@host"))
    assert not record.is_running() and "hunter2" not in (record.path / "progress.json").read_text()


def test_a_forgotten_run_loses_its_result_and_is_named_once(tmp_path):
    run = shutil.copytree(SAMPLE, tmp_path / "run")
    assert following.forget_runs([run]) == ['Forgot the Train run "net". Its checkpoints stay in /runs/net.']
    [record] = records.in_run(run)
    assert record.is_forgotten() and not record.result_file.exists()
    assert following.forget_runs([run]) == []


def ended_run(home, *, phase="running"):
    """The run of a kernel that is gone, with the record of one call of `fit`."""
    run = runs.create(home / "checkpoints", Notebook("/work", path="/work/a.ipynb"), None)
    run = run.updated(process=replace(run.process, started=1), phase=phase)
    store.release(run.folder)
    record = FitRecord.create(run.folder, FIT)
    fields = json.loads((record.path / "fit.json").read_text())
    (record.path / "fit.json").write_text(json.dumps({**fields, "kernel": run.process.to_dict()}))
    return run, record


@pytest.mark.parametrize("which", [{"all": True}, {"run": "a.ipynb"}])
def test_only_forgetting_the_results_ends_a_run(home, which):
    run, record = ended_run(home)
    record.save_progress(TrainRunInfo("id", "net", "running"))
    for name in ("chunks/value", "journal/1/result", "cell.json"):
        (run.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (run.folder / name).write_text("private")
    checkpoints.prune(home / "checkpoints", budget=0)

    assert 'The Train run "net" goes on. To end it, repeat this command with --results' in repr(state.forget(**which))
    assert record.is_running() and not record.is_forgotten() and runs.all_runs(home / "checkpoints") == [run]
    assert not any(b"private" in path.read_bytes() for path in home.rglob("*") if path.is_file())

    # This process stands for the controller, and `forget` would wait for that to end.
    (record.path / "progress.json").unlink()
    assert 'Forgot the Train run "net"' in repr(state.forget(**which, results=True)) and record.end_requested()
    assert "Train" not in repr(state.forget(**which)) and not run.folder.exists()


def test_age_does_not_delete_the_record_of_a_run_that_goes_on(home, monkeypatch):
    (going_on, record), (over, _) = ended_run(home), ended_run(home)
    record.save_progress(TrainRunInfo("id", "net", "running"))
    monkeypatch.setattr(store, "last_used", lambda _: 0)
    checkpoints.prune(home / "checkpoints")
    assert going_on.folder.exists() and not over.folder.exists()


@pytest.fixture
def service(home):
    settings = types.SimpleNamespace(root=home / "checkpoints")
    autosave = types.SimpleNamespace(notebook=Notebook("/work", path="/work/a.ipynb"), settings=settings)
    service = TrainService(types.SimpleNamespace(autosave=autosave))
    service.configure(types.SimpleNamespace(no_replay=False, no_state=False))
    yield service
    service.close()


@pytest.mark.parametrize(("phase", "named"), [("running", 1), ("restarted", 0)])
def test_a_run_is_taken_over_if_its_own_kernel_crashed_even_with_no_variable_to_restore(home, service, phase, named):
    _, record = ended_run(home, phase=phase)
    assert len(service.report(Decision())) == named == record.path.exists()


def test_a_batch_run_leaves_the_crashed_work_of_the_notebooks_user_alone(home, service):
    run, record = ended_run(home)
    (run.folder / store.RUNNING).mkdir()
    autosave = service.kernel.autosave
    assert offers.runs_with_saves(autosave.notebook, autosave.settings.root)
    autosave.notebook = replace(autosave.notebook, front_end="batch")
    assert not offers.runs_with_saves(autosave.notebook, autosave.settings.root)
    assert service.report(Decision()) == []
    service.close()
    assert record.path.exists()


def test_a_resume_drops_the_calls_that_had_returned_before_its_save(home, service):
    (run, before), (_, after), (_, in_another_kernel) = (ended_run(home) for _ in range(3))
    before.note_returned(run.id)
    in_another_kernel.note_returned("other")
    saved_at = time.time()
    after.note_returned(run.id)
    service.report(Decision())
    service.cell_continued("", run.id, saved_at - 1e-6)
    assert [record.path.exists() for record in (before, after, in_another_kernel)] == [False, True, True]


def test_a_result_is_stored_without_its_file_system_and_with_the_live_classes(result, monkeypatch):
    old, new = (type("Score", (), {"__module__": "__main__"}) for _ in range(2))
    data = results.dumps(replace(result, metrics={"score": old()}))
    assert b"key-of-the-store" not in data
    monkeypatch.setattr(sys.modules["__main__"], "Score", new, raising=False)
    loaded = results.loads(data, result.checkpoint.filesystem)
    assert type(loaded.metrics["score"]) is new and loaded.checkpoint.filesystem is result.checkpoint.filesystem


@pytest.mark.parametrize("change", [{"metrics": {"api_key": "x"}}, {"error": RuntimeError("OwnerDiedError: gone")}])
def test_a_credential_or_an_error_that_the_crash_caused_is_not_stored(result, change):
    with pytest.raises(pickle.PicklingError):
        results.dumps(replace(result, **change))


def test_a_part_without_a_digest_is_never_the_same():
    unknown = replace(FIT, key={part: "same" for part in matching.PARTS if part != "config"})
    assert matching.differences(FIT, FIT) == []
    assert matching.differences(unknown, unknown) == ["config"]
    assert "its config could not be compared" in messages.new_run(unknown, unknown, running=False)


def test_a_new_run_avoids_only_the_folders_of_old_ones():
    assert matching.free_name(FIT, [replace(FIT, folder="/elsewhere/net")], {"net"}.__contains__) == "net"
    assert matching.free_name(FIT, [FIT], {"net", "net-2"}.__contains__) == "net-3"
    assert matching.free_name(FIT, [FIT], {"net", "net-2"}.__contains__, earlier="net-2") == "net-2"
    assert matching.free_name(FIT, [FIT, Fit("net-2", "/runs/net-2")], {"net-2"}.__contains__, "net-2") == "net-3"


def test_a_report_whose_loss_was_nan_is_still_shown():
    report = TrainReport(3, metrics={"loss": None, "epoch": 2.0})
    assert messages.report_line(report) == "report 3: loss=not finite, epoch=2"


def test_a_tuner_that_had_saved_nothing_is_not_offered_for_resuming(tmp_path):
    record = TunerRecord(str(tmp_path), "<lambda>")
    assert "Run its cell again" in messages.tuner_section(record).text()
    (tmp_path / "experiment_state-1.json").touch()
    assert f"Tuner.restore({str(tmp_path)!r}, trainable=...)" in messages.tuner_section(record).text()


def test_small_files_are_compared_by_content_and_large_ones_by_time(tmp_path, monkeypatch):
    def after_writing(text):
        (tmp_path / "rows").write_text(text)
        return files.contents([str(tmp_path)])

    assert after_writing("a") == after_writing("a") != after_writing("b")
    monkeypatch.setattr(files, "_MAX_READ_BYTES", 0)
    before = after_writing("a")
    assert files.contents([str(tmp_path)]) == before
    os.utime(tmp_path / "rows", (1, 1))
    assert files.contents([str(tmp_path)]) != before

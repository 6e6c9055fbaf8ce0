"""The import of Ray is tried in a fork again only if something that could break it is new."""

import sys
from types import SimpleNamespace

from ray_notebook.driver import safe_import
from support.needs import need


def test_fewer_loaded_packages_and_a_new_folder_of_results_need_no_new_trial(tmp_path, monkeypatch):
    need(sys.platform == "linux", "Linux")
    work, trials = tmp_path / "work", []
    work.mkdir()
    monkeypatch.setattr(safe_import, "_try_import_in_fork", trials.append)
    monkeypatch.setattr(safe_import, "importlib", SimpleNamespace(import_module=lambda name: None))

    def is_tried(*loaded):
        kernel = {**vars(sys), "modules": dict.fromkeys(loaded), "path": [str(work)]}
        monkeypatch.setattr(safe_import, "sys", SimpleNamespace(**kernel))
        trials.clear()
        safe_import.import_ray(tmp_path / "proofs", 60)
        return bool(trials)

    assert is_tried("numpy", "torch.nn")
    (work / "results").mkdir()
    assert not is_tried("numpy", "json") and not is_tried("numpy", "torch")
    assert is_tried("numpy", "tensorflow")

    (work / "results" / "__init__.py").touch()
    assert is_tried("numpy")
    (work / "yaml.py").touch()
    assert is_tried("numpy")
    monkeypatch.setenv("RAY_health_check_period_ms", "soon")
    assert is_tried("numpy") and not is_tried("numpy")

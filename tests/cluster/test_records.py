import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from ray_notebook.api import clusters, lifecycle
from ray_notebook.checks import clusters as cluster_checks
from ray_notebook.cluster import records
from ray_notebook.commands.list import command as list_command
from ray_notebook.errors import RayNotebookError
from ray_notebook.host.processes import ProcessId


@pytest.fixture
def sample(home):
    path = home / "clusters" / "default-0123abcd" / "cluster.json"
    path.parent.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("cluster-1.json"), path)
    return path


def test_a_record_of_format_1_opens_whole(sample):
    record = records.load("default-0123abcd")
    assert (record.state, record.options, record.head.pid) == ("running", {"num_cpus": 2}, 4102)
    stored = json.loads(sample.read_text())
    record.save()
    assert json.loads(sample.read_text()).items() >= stored.items()


def test_a_newer_format_is_refused_and_a_damaged_record_is_no_cluster(sample):
    sample.write_text(json.dumps({**json.loads(sample.read_text()), "format": records.FORMAT + 1}))
    with pytest.raises(RayNotebookError, match="newer ray-notebook"):
        records.load("default-0123abcd")
    sample.write_text("{")
    assert records.all_records() == []


def test_another_hosts_cluster_is_shown_as_such_and_never_swept(sample):
    record = replace(records.load("default-0123abcd"), supervisor=ProcessId.current(), head=ProcessId.current())
    record.save()
    assert "on node7" in clusters.snapshot_of(record).notices[0]
    with pytest.raises(RayNotebookError, match="stop it there"):
        lifecycle.stop_cluster(record, force=True)
    os.utime(sample, (0, 0))
    assert clusters.snapshot_of(record).state == "failed"
    with pytest.raises(RayNotebookError, match="--force"):
        lifecycle.stop_cluster(record, force=False)
    lifecycle.stop_cluster(record, force=True)
    assert record.refreshed().state == "stopped"


def test_records_that_others_can_write_are_not_acted_on(home):
    record = records.for_name("default")
    record.save()
    home.chmod(0o755)
    record.folder.chmod(0o777)
    with pytest.raises(RayNotebookError, match="Another user can write"), records.locked(record):
        pass
    assert records.all_records() == [] and records.listing().notices == [clusters.status().error]
    assert "open to everyone, so the cluster's records are not used" in clusters.status().error


def test_a_newer_record_is_named_in_the_listing_and_hides_no_other(sample):
    sample.write_text(json.dumps({**json.loads(sample.read_text()), "format": records.FORMAT + 1}))
    other = records.for_name("other")
    other.save()
    listing = records.listing()
    assert listing.records == records.all_records() == [other]
    assert listing.notices == [
        f"{sample} was written by a newer ray-notebook. Upgrade this one to use it, and restart kernels."
    ]


def test_the_list_command_and_the_doctor_name_a_newer_record(sample, capsys):
    sample.write_text(json.dumps({**json.loads(sample.read_text()), "format": records.FORMAT + 1}))
    (notice,) = records.listing().notices
    list_command.callback(as_json=False)
    assert capsys.readouterr() == ("", f"{notice}\n")
    list_command.callback(as_json=True)
    assert capsys.readouterr() == ("[]\n", f"{notice}\n")
    assert ("warning", notice) in [(check.verdict, check.message) for check in cluster_checks.clusters()]


def test_only_one_caller_at_a_time_may_start_or_stop_a_cluster(home):
    record = records.for_name("default")
    with records.locked(record), pytest.raises(RayNotebookError, match="Another process"), records.locked(record, 0):
        pass
    with records.locked(record, 0) as current:
        assert current == record

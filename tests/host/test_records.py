import pickle

import pytest

from ray_notebook.errors import RayNotebookError
from ray_notebook.host.records import NewerFormatError, check_format, is_newer, read_each, read_record, write_record


@pytest.mark.parametrize("key", ["format", "version"])
def test_a_record_is_private_json_that_starts_with_its_number(tmp_path, key):
    path = tmp_path / "a.json"
    write_record(path, 1, {"name": "x"}, key=key)
    assert path.read_text() == f'{{\n "{key}": 1,\n "name": "x"\n}}'
    assert path.stat().st_mode & 0o777 == 0o600
    assert read_record(path, 1, key=key, strict=True) == {key: 1, "name": "x"}


@pytest.mark.parametrize("content", [None, b"", b"{", b"[1]", b"\xff"])
def test_a_missing_or_damaged_record_is_none_and_not_newer(tmp_path, content):
    path = tmp_path / "a.json"
    if content is not None:
        path.write_bytes(content)
    assert read_record(path, 1) is None
    assert not is_newer(path, 1)


@pytest.mark.parametrize("content", ['{"a": 1}', '{"a": 1, "format": "x"}', '{"a": 1, "format": 0}'])
def test_only_a_strict_reader_refuses_a_record_without_the_right_number(tmp_path, content):
    path = tmp_path / "a.json"
    path.write_text(content)
    assert read_record(path, 1)["a"] == 1
    assert read_record(path, 1, strict=True) is None


@pytest.mark.parametrize("key", ["format", "version"])
def test_a_newer_record_names_its_file_and_the_next_step(tmp_path, key):
    path = tmp_path / "a.json"
    write_record(path, 2, {}, key=key)
    with pytest.raises(RayNotebookError) as raised:
        read_record(path, 1, key=key, strict=True)
    message = f"{path} was written by a newer ray-notebook. Upgrade this one to use it, and restart kernels."
    assert str(raised.value) == str(pickle.loads(pickle.dumps(raised.value))) == message
    assert is_newer(path, 1, key=key)
    assert not is_newer(path, 2, key=key)


def test_other_formats_get_the_same_error():
    check_format(1, 1, "This config")
    with pytest.raises(NewerFormatError, match=r"^This config was written by a newer ray-notebook"):
        check_format(2, 1, "This config")


def test_a_listing_goes_on_past_a_newer_record_and_names_it(tmp_path):
    for name, version in [("a", 1), ("b", 2), ("d", 1)]:
        write_record(tmp_path / name, version, {"name": name})
    listing = read_each("abcd", lambda name: read_record(tmp_path / name, 1))
    assert [record["name"] for record in listing.records] == ["a", "d"]
    assert [error.where for error in listing.newer] == [tmp_path / "b"]
    assert listing.notices == [str(NewerFormatError(tmp_path / "b"))]

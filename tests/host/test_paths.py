from pathlib import Path

import pytest

from ray_notebook.host.paths import with_tilde


@pytest.mark.parametrize(
    ("home", "path", "shown"),
    [
        ("/home/user", "/home/user/.local/state", "~/.local/state"),
        ("/home/user", "/home/user2/state", "/home/user2/state"),
        ("/", "/scratch/state", "/scratch/state"),
    ],
)
def test_only_the_users_own_home_is_shown_as_a_tilde(monkeypatch, home, path, shown):
    monkeypatch.setenv("HOME", home)
    assert with_tilde(Path(path)) == shown

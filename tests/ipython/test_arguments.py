import contextlib
import json
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_notebook.commands.words import normalise
from ray_notebook.errors import RayNotebookError
from ray_notebook.ipython.arguments import split

NAMESPACE = {"n": 2, "env": {"pip": ["a b"]}, "folder": "my data/it's #1"}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--num_cpus=2  # it's a comment", ["--num-cpus=2"]),
        ("--num-cpus $n --num-gpus {n * 2}", ["--num-cpus", "2", "--num-gpus", "4"]),
        ("--object-store-memory 2 GiB --quiet", ["--object-store-memory", "2 GiB", "--quiet"]),
        ("--object_store_memory={n}GB", ["--object-store-memory=2GB"]),
        ("--idle-timeout 3 h", ["--idle-timeout", "3 h"]),
        ("--lines 3 b", ["--lines", "3", "b"]),
        ("--state-dir $folder", ["--state-dir", "my data/it's #1"]),
        ("--state-dir \"{folder}/x\" '$n {n}' a#b $$n", ["--state-dir", "my data/it's #1/x", "$n {n}", "a#b", "$n"]),
        ("--name=my_cluster -- --keep_this", ["--name=my_cluster", "--", "--keep_this"]),
    ],
)
def test_a_line_becomes_words(line, words):
    assert normalise(split(line, NAMESPACE)) == words


@pytest.mark.parametrize(
    "written",
    ["$env", "{env}", """'{"pip": ["a b"]}'""", '{"pip": ["a b"]}', "{'pip': ['a b']}", r'"{\"pip\": [\"a b\"]}"'],
)
def test_a_dictionary_may_be_written_in_any_usual_way(written):
    _, value, count = split(f"--runtime-env {written} $n", NAMESPACE)
    assert (json.loads(value), count) == (NAMESPACE["env"], "2")


@pytest.mark.parametrize(
    ("line", "cause"),
    [("$missing", "missing"), ("'open", "never closed"), ("{n", "never closed"), ("x" * 200_000, "longer")],
)
def test_a_bad_line_is_refused_with_the_cause(line, cause):
    with pytest.raises(RayNotebookError, match=cause):
        split(line, NAMESPACE)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(), max_size=4))
def test_quoted_text_and_variables_stay_text(words):
    assert split(shlex.join(words), {}) == words
    assert split(" ".join(f"{{w[{index}]}}" for index in range(len(words))), {"w": words}) == words


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.text("'\"{}$\\# n:1", max_size=14))
def test_any_line_gives_words_or_our_error(line):
    with contextlib.suppress(RayNotebookError):
        assert all(isinstance(word, str) for word in split(line, NAMESPACE))


@pytest.mark.parametrize("line", ["%ray_state --no-such-option", "%ray_state save --as {1 / 0}"])
def test_a_magic_that_failed_keeps_no_deleted_variable_alive(kernel, line):
    kernel.run("%load_ext ray_notebook\nimport weakref\nlarge = set()\nseen = weakref.ref(large)")
    assert kernel.run(line, check=False).error
    kernel.run("del large")
    assert kernel.value("seen() is None")

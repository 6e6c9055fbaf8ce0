import pytest

from ray_notebook.errors import RayNotebookError
from ray_notebook.runner import cell


@pytest.fixture
def namespace():
    values = {"a": 1, "b": 2, "f": 3, "data": 4, "exit": 5}
    exec("def helper(): return b", values)
    return values


@pytest.mark.parametrize(
    ("text", "needed", "perhaps"),
    [
        ("print(a)  # b", "a", ""),
        ("exit(a)", "a", ""),
        ("helper()", "b helper", ""),
        ("a += 1", "a", ""),
        ("a = a + 1", "a", ""),
        ("del a", "a", ""),
        ("a = 5\nprint(a)", "", ""),
        ("with open('x') as f:\n    data = f.read()\nprint(data)", "", ""),
        ("def helper(): return 0\nhelper()", "", ""),
        ("if a:\n    b = 0\nprint(b)", "a", "b"),
        ("if a:\n    b = 0\nelse:\n    b = 1\nprint(b)", "a", ""),
        ("for f in []: pass\nprint(f)", "", "f"),
        ("helper()\nb = 0", "helper", "b"),
        ("def g(): return a\ng()\na = 0", "", "a"),
        ("if data:\n    a = 0\nprint(a)\na = 1", "data", "a"),
        ("print(eval('a'))\na = 1", "", "a"),
        ("data.query('x > @a')\na = 1", "data", "a"),
        ("with suppress(OSError):\n    a = load()\nprint(a)", "", "a"),
        ("class C:\n    a = 0\n    def g(self): return a\nC().g()\na = 1", "", "a"),
        ("try:\n    a = load()\nexcept OSError:\n    a = 0\nprint(a)", "", ""),
        ("def g(a): return a + b", "b", ""),
        ("class C:\n    x = a", "a", ""),
        ("[a for f in data]", "a data", ""),
        ("eval('a')", "", "a"),
        ("%time helper()", "", "b helper"),
        ("!echo $a {b}", "", "a b"),
    ],
)
def test_a_job_gets_only_what_it_may_read(namespace, text, needed, perhaps):
    names = cell.names_of(cell.to_python(text), namespace, {"exit": 5})

    assert (names.needed, names.perhaps) == (set(needed.split()), set(perhaps.split()))


@pytest.mark.parametrize("text", ["\n\nx = 1\nboom", "\n\n!ls\nboom", "\n\n  x = 1\n  boom"])
def test_lines_keep_their_numbers(text):
    assert cell.to_python(text, first_line=2).splitlines()[4] == "boom"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ny = (", "Line 3 has a SyntaxError"),
        ("return 1", "outside function"),
        (" \n", "has no code"),
        ("%ray_stop", "%ray_stop does not work inside a job"),
        ("x = '\0'", "not started"),
        (print, "is a string"),
        pytest.param("#" * (cell.MAX_CHARS + 1), "at most", id="too long"),
    ],
)
def test_bad_code_is_refused_before_anything_starts(text, message):
    with pytest.raises(RayNotebookError, match=message):
        cell.to_python(text, first_line=2)

"""What a rebuild makes, what it refuses, and what its record never holds."""

import copy
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from ray_notebook.recovery.rebuilding import log, record
from ray_notebook.recovery.rebuilding.service import withhold_in

CONNECT = "import sqlite3\ncon = sqlite3.connect(':memory:')\ncon.execute('create table t (a)')"
FILL = "con.execute('insert into t values (1), (2)')"
ROWS = "[a for a, in con.execute('select a from t')]"
SAMPLE = Path(__file__).with_name("sample-format-1")


def pasted(refusal):
    return refusal.partition("run this in a cell:\n")[2]


@pytest.mark.parametrize(
    "cells",
    [
        ["con.execute('insert into t values (1)')", "x = con.execute('insert into t values (2)').rowcount"],
        ["for i in (1, 2):\n    con.execute('insert into t values (?)', [i])", "i = 9"],
        ["cursor = con.cursor()", "cursor.executemany('insert into t values (?)', [[1], [2]])"],
        ["def add(n):\n    con.execute('insert into t values (?)', [n])", "add(1); add(2)"],
        [
            "def add(db, n):\n    c = db.cursor()\n    c.execute(f'insert into t values ({n})')",
            "add(con, 1)\nadd(con, 2)",
        ],
        ["rows = [[1], [2]]", "con.executemany('insert into t values (?)', rows)", "del rows"],
        ["con.execute('insert into t values (1), (2)')\n1 / 0\ncon.execute('drop table t')"],
        ["con.execute('insert into t values (1), (2)')", "con.execute('insert into nowhere values (3)')"],
        ["q = 'select 1'", "con.execute(q)", "q = 'insert into t values (1), (2)'", "con.execute(q)"],
        ["con.execute('insert into t values (7)')", CONNECT, "con.execute('insert into t values (1), (2)')"],
        ["for n in (1,):\n    con = sqlite3.connect(':memory:')\n    con.execute('create table t (a)')", FILL],
        ["with con:\n    con.execute('insert into t values (1), (2)')", "if False:\n    con = None"],
        [
            "import pandas as pd\ndf = pd.DataFrame({'a': [1, 2]})",
            "df.to_sql('t', con, if_exists='append', index=False)",
        ],
    ],
)
def test_a_connection_is_made_as_it_was_after_each_of_two_crashes_and_nothing_else_changes(notebook, cells):
    notebook.cells(CONNECT, *cells, raises=Exception)
    names = set(notebook.variables)
    for _ in range(2):
        assert "con: cell [" in notebook.crash()
        assert "con" not in notebook.variables
        before = dict(notebook.variables)
        output = notebook.rebuild()
        assert "Refused" not in output
        assert "con.execute('create table t (a)')" in output
        assert notebook.variables.keys() == names
        assert all(notebook.variables[name] is value for name, value in before.items())
        assert notebook[ROWS] == [1, 2]
    assert notebook.rebuild().startswith("Nothing needs to be rebuilt")


def test_what_was_not_rebuilt_is_still_named_after_the_next_crash_unless_the_user_has_dealt_with_it(notebook):
    notebook.cells(CONNECT, "con.execute('insert into t values (1)')", "a = (n for n in [1]); b = (n for n in [2])")
    notebook.crash()
    notebook.cells("a = 5", "del a")
    report = notebook.crash()
    assert "con: cell [1] made it with `con = sqlite3.connect(':memory:')`, and cell [2] acted on it" in report
    assert "a: cell" not in report
    assert "Rebuilt: b." in notebook.rebuild("b")
    assert "Rebuilt: con." in notebook.rebuild()
    assert notebook[ROWS] == [1]


def test_a_generator_is_advanced_as_it_was_and_brings_what_it_needs(notebook):
    notebook.cells("numbers = (n for n in range(9))", "doubled = (2 * n for n in numbers)", "first = next(doubled)")
    notebook.crash()
    assert "Rebuilt: doubled, numbers." in notebook.rebuild("doubled")
    assert notebook["first, next(doubled), next(numbers)"] == (0, 2, 2)


@pytest.mark.parametrize(
    "change", ["rows = [5]", "rows.append(5)", "rows[0] = 5", "list.append(rows, 5)", "same += [5]"]
)
@pytest.mark.parametrize("when", ["before the crash", "after the crash", "between two crashes"])
def test_a_changed_input_is_refused_and_both_next_steps_work(notebook, change, when):
    notebook.cells("rows = [1, 2]; same = rows", "pairs = (n for n in tuple(rows))", "other = (n for n in [7])")
    if when != "before the crash":
        notebook.crash()
    notebook.cells(change)
    if when != "after the crash":
        notebook.crash()
    now = list(notebook["rows"])
    output = notebook.rebuild()
    assert re.search(r"`pairs` was not rebuilt, because `rows` was changed.* after cell \[2\] used it", output)
    assert "pairs" not in notebook.variables
    assert notebook["list(other)"] == [7]
    assert "%ray_state rebuild pairs --overwrite" in output
    notebook.rebuild("pairs", overwrite=True)
    assert notebook["list(pairs), rows"] == ([1, 2], now)
    assert notebook.cells(pasted(output))["list(pairs)"] == now


def test_an_input_that_a_function_reads_or_that_the_same_cell_changes_counts(notebook):
    notebook.cells("size = 2\ndef make():\n    return (n for n in range(size))", "a = make()\nsize = 3")
    notebook.crash()
    assert "`size` was changed in cell [2]" in notebook.rebuild()


def test_running_a_cell_of_imports_and_constants_again_changes_no_input(notebook):
    top = "import itertools as it\nSIZES = [1, 2]\ndef make():\n    yield from it.chain(SIZES)"
    notebook.cells(top, "sizes = make()", top)
    notebook.crash()
    notebook.cells(top).rebuild()
    assert notebook["list(sizes)"] == [1, 2]


@pytest.mark.parametrize("change", ["seen.append(n)", "note(n)", "counts['rows'] += 1", "x = tally.bump()"])
def test_a_change_to_a_restored_variable_is_not_made_twice(notebook, change):
    notebook.cells(
        CONNECT,
        "seen = []; counts = {'rows': 0}\ndef note(n):\n    seen.append(n)",
        "class Tally:\n    def bump(self):\n        self.n = getattr(self, 'n', 0) + 1\ntally = Tally()",
        f"for n in (1, 2):\n    con.execute('insert into t values (?)', [n])\n    {change}",
    )
    expected = copy.deepcopy(notebook["seen, counts, vars(tally)"])
    notebook.crash()
    assert re.search(r"cell \[4\] would change `(seen|counts|tally)` a second time", notebook.rebuild())
    assert notebook["seen, counts, vars(tally)"] == expected
    notebook.rebuild("con", overwrite=True)
    assert notebook[f"(seen, counts, vars(tally)), {ROWS}"] == (expected, [1, 2])


def test_a_second_change_that_no_text_shows_is_pointed_out(notebook, capsys):
    notebook.cells("seen = []", "numbers = (n for n in [list.append(seen, 1)])")
    notebook.crash()
    notebook.rebuild()
    warning = capsys.readouterr().err
    assert "also changed `seen`, perhaps for the second time" in warning
    assert "%ray_state restore seen --cell 1" in warning


def test_the_crashed_cell_is_pointed_out_and_is_recorded_when_it_is_resumed(notebook):
    rest = "for n in (1, 2):\n    con.execute('insert into t values (?)', [n])"
    notebook.cells(CONNECT).crash(running=rest)
    assert "The kernel ended in cell [2], which uses `con`. Any change" in notebook.rebuild()
    notebook.service.cell_continued(rest, "run", 0)
    exec(rest, notebook.variables)
    notebook.cells("").crash()
    notebook.rebuild()
    assert notebook[ROWS] == [1, 2]


@pytest.mark.parametrize("call", ["import own_db; con = own_db.connect()", "from own_db import get_db; con = get_db()"])
def test_a_database_that_the_users_module_opens_is_not_written_again(notebook, monkeypatch, call):
    Path("own_db.py").write_text(
        "import sqlite3\ndef connect(): return sqlite3.connect('own.db')\ndef get_db(): return connect()"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    notebook.cells(
        call, "con.execute('create table if not exists t (a)')", "con.execute('insert into t values (1)'); con.commit()"
    )
    notebook.crash()
    notebook.rebuild()
    assert notebook[ROWS] == [1]


def test_what_is_in_a_file_is_not_written_again(notebook):
    notebook.cells(
        CONNECT.replace(":memory:", "data.db"),
        "con.create_function('one', 0, lambda: 1)\ncursor = con.cursor()",
        "cursor.execute('insert into t values (1)'); con.commit()",
        "out = open('out.txt', 'w')\nout.write('kept'); out.flush()",
        "more = open('more.txt', 'a')\nprint('once', file=more, flush=True)",
    )
    notebook.crash()
    output = notebook.rebuild()
    assert notebook[f"{ROWS}, con.execute('select one()').fetchone()"] == ([1], (1,))
    assert "Other statements in cells [1], [3] used `con` and were not run" in output
    assert "`out` was not rebuilt, because cell [4] would write files a second time" in output
    assert (Path("out.txt").read_text(), Path("more.txt").read_text()) == ("kept", "once\n")


@pytest.mark.parametrize(
    "opening",
    [
        "tarfile.open('out', 'w:gz')",
        "gzip.GzipFile('out', 'wb')",
        "shelve.open('out', flag='n')",
        "ExcelWriter('out')",
    ],
)
def test_no_file_is_emptied_by_opening_it_again(notebook, opening):
    notebook.cells("import gzip, shelve, tarfile\nExcelWriter = str", f"held = {opening}\nout = (n for n in [held])")
    notebook.cells("getattr(held, 'close', str)()\ndel held")
    notebook.crash()
    assert "`out` was not rebuilt, because cell [2] would write files a second time" in notebook.rebuild()


@pytest.mark.parametrize("between", ["¦", "\n"])
def test_another_working_folder_is_pointed_out(notebook, tmp_path, between):
    cells = CONNECT.replace(":memory:", "data.db") + between + "import os; os.mkdir('sub'); os.chdir('sub')"
    notebook.cells(*cells.split("¦"), "later = sqlite3.connect('later.db')")
    notebook.crash()
    assert "working folder" not in notebook.rebuild("later")
    assert f"The working folder was {tmp_path} for cell [1], and is now {tmp_path / 'sub'}." in notebook.rebuild()
    assert "working folder" not in notebook.cells("os.chdir('..')").rebuild("con", overwrite=True)
    assert notebook[ROWS] == []


def test_a_loop_that_did_not_finish_is_not_run_and_is_named(notebook):
    notebook.cells(CONNECT, "for n in (1, 0):\n    con.execute('insert into t values (?)', [1 / n])", raises=Exception)
    notebook.crash()
    assert "A statement in cell [2] did not finish, so what it did to `con` is missing" in notebook.rebuild()


def test_a_rebuild_that_raises_leaves_nothing_half_made_and_can_be_repeated(notebook):
    Path("n.txt").write_text("4")
    notebook.cells(
        CONNECT, "from pathlib import Path\ncon.execute('insert into t values (?)', [Path('n.txt').read_text()])"
    )
    notebook.crash()
    Path("n.txt").rename("away.txt")
    with pytest.raises(FileNotFoundError):
        notebook.rebuild()
    assert "con" not in notebook.variables
    Path("away.txt").rename("n.txt")
    notebook.rebuild()
    assert notebook[ROWS] == ["4"]


def test_a_variable_that_no_known_statement_bound_is_not_made_from_an_older_one(notebook):
    notebook.cells("numbers = (n for n in [1])", "exec('numbers = (n for n in [2])')")
    assert "numbers: cell [2] made it, with a statement that is not known" in notebook.crash()
    assert "`numbers` was not rebuilt" in notebook.rebuild()
    assert "No statement is known to have made `typo`" in notebook.rebuild("typo")


def test_new_random_values_are_pointed_out_and_a_present_variable_is_replaced_only_on_request(notebook):
    notebook.cells("import random\nnoise = (n for n in [random.random()])", "rows = [1]")
    notebook.crash()
    assert "drew random numbers" in notebook.rebuild()
    rows = notebook["rows"]
    assert "rebuild rows --overwrite" in notebook.rebuild("rows")
    assert notebook["rows"] is rows
    notebook.rebuild("rows", overwrite=True)
    assert notebook["rows"] is not rows


def test_a_variable_that_came_back_without_a_part_is_named_and_replaced_only_on_request(notebook):
    notebook.cells("import threading\nparts = {'n': 1, 'lock': threading.Lock()}")
    report = notebook.crash()
    assert re.search(r"parts: cell \[1\] made it .* run `%ray_state rebuild parts --overwrite`", report)
    assert notebook.rebuild().startswith("Nothing")
    notebook.rebuild("parts", overwrite=True)
    assert notebook["list(parts)"] == ["n", "lock"]


def test_a_seed_just_before_is_used_and_later_random_numbers_are_as_without_a_crash(notebook):
    notebook.cells("import random\nrandom.seed(4)", "noise = (n for n in [random.random()])", "random.random()")
    expected = notebook["next(noise), random.random()"]
    notebook.crash()
    notebook.rebuild()
    assert notebook["next(noise), random.random()"] == expected


def test_a_client_is_made_again_without_its_requests(notebook):
    notebook.cells(
        "import sqlite3\ndef ShopClient():\n    return sqlite3.connect(':memory:')",
        "shop = ShopClient()\nshop.row_factory = sqlite3.Row",
        "order = shop.execute('create table orders (a)').rowcount",
    )
    notebook.crash()
    assert "Other statements in cell [3] used `shop`" in notebook.rebuild()
    assert notebook["shop.row_factory is sqlite3.Row, shop.execute('pragma table_info(orders)').fetchall()"] == (
        True,
        [],
    )


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    source = "NAMES, level = [], 0\ndef remember(name): NAMES.append(name)\ndef show(): print(NAMES)\n"
    (tmp_path / "plugins.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("plugins", None)


def test_statements_that_acted_on_a_module_run_once_in_each_kernel(notebook, own_module):
    notebook.cells(
        "import os, random, logging, plugins, numpy as np\nplugins.remember('a')",
        "plugins.show(); print(1); random.seed(1); np.random.seed(1); np.seterr(); os.makedirs('d'); logging.info('')",
        "plugins.level = 3\nplugins.NAMES.append('b')",
    )
    for by_hand in ([], ["plugins.remember('a')"], []):
        del sys.modules["plugins"]
        report = notebook.crash()
        assert re.findall(r"(\w+): cells? .* acted on this module", report) == ["plugins"]
        assert notebook["plugins.NAMES"] == []
        assert "Acted on these modules again: plugins." in notebook.cells(*by_hand).rebuild("plugins")
        assert notebook["sorted(plugins.NAMES), plugins.level"] == (["a", "b"], 3)
        assert notebook.rebuild().startswith("Nothing")


SECRET = "hunter2xyz"


@pytest.mark.parametrize(
    "cell",
    [
        f"password = '{SECRET}'",
        f"user, password = 'me', '{SECRET}'",
        f"password = '{SECRET[:6]}' + '{SECRET[6:]}'",
        f"word = '{SECRET}'¦password = word",
        f"password = '{SECRET[::-1]}'[::-1]¦client = connect('{SECRET}')",
        f"client = connect(password='''\n{SECRET}''')",
        f"client = connect('host', 'me', '{SECRET}')",
        f"client = connect(auth=('me', '{SECRET}'))",
        f"client = connect('postgresql://me:{SECRET}@host/db')",
        f"client = connect('host=h password={SECRET}')",
        f"client = connect(\"create secret (key_id 'a', secret '{SECRET}')\")",
        f"client = connect(  # the password is {SECRET}\n)",
        f"client = login('{SECRET}')",
        f"client = connect(os.environ.get('DB_PASSWORD', '{SECRET}'))",
        f"def set_up():\n    os.environ['ANY'] = '{SECRET}'",
        f"word = '{SECRET}'; client = connect(password=word); del word",
        f"word = '{SECRET}'; client = login(word); word = None",
        f"word = '{SECRET}'; os.putenv('UNUSED', word); os.unsetenv('UNUSED'); del word",
        f"user, password = 'me', '{SECRET}'; del password",
        f"options = {{'api_key': '{SECRET}'}}",
        f"headers = {{'X-Api-Key': '{SECRET}'}}",
        f"headers = {{}}¦headers['x-api-key'] = '{SECRET}'",
        f"class Options:\n    password: str = '{SECRET}'",
        f"def reach(host, password: str = '{SECRET}', port: int = 1): pass",
        f"def reach(*, host, password: str = '{SECRET}'): pass",
        f"env = os.environ¦env['UNUSED'] = '{SECRET}'; del env['UNUSED']",
    ],
)
def test_no_credential_is_stored(notebook, cell):
    notebook.cells("import os\nconnect = login = lambda *a, **k: (n for n in ())", *cell.split("¦"))
    assert "import os" in notebook.stored
    assert SECRET[:6] not in notebook.stored


def test_a_credential_is_read_again_or_given_again_by_the_user(notebook, monkeypatch):
    monkeypatch.setenv("THE_KEY", SECRET)
    notebook.cells(
        "import os\napi_key = os.environ['THE_KEY']\na = (c for c in api_key)",
        f"password = '{SECRET}'",
        "b = (c for c in password)",
    )
    assert SECRET not in notebook.stored
    notebook.crash()
    assert "`b` was not rebuilt, because a statement in cell [2] was not stored" in notebook.rebuild()
    notebook.cells(f"password = '{SECRET}'").rebuild()
    assert notebook["''.join(a), ''.join(b)"] == (SECRET, SECRET)
    assert SECRET not in notebook.stored


def test_exclude_and_forget_erase(notebook):
    notebook.cells("people = ['Ada']", "people.append('Bo')", "count = people.count('Bo')", "a = (n for n in people)")
    notebook.cells("is_alone = ['Ada'] == people")
    earlier = notebook.run.folder
    notebook.crash()
    notebook.checkpointer.exclude(["people"])
    notebook.service.withhold()
    withhold_in(earlier, ["people"])
    for text in (notebook.stored, notebook.cells("people += ['Cy']").stored, (earlier / record.FILE).read_text()):
        assert "a = (n for n in people)" in text
        assert not re.search("Ada|Bo|Cy", text)
    notebook.service.forget()
    assert not (notebook.run.folder / record.FILE).exists()
    assert "people" not in notebook.cells("later = 1").stored


def test_a_long_session_keeps_only_what_a_rebuild_could_need(notebook, monkeypatch):
    monkeypatch.setattr(log, "_MOST_STATEMENTS", 20)
    notebook.cells("name = ':memory:'", CONNECT.replace("':memory:'", "name"), "del name", *["x = 1\n" * 15] * 5)
    assert len(record.read(notebook.run.folder).statements) <= 20
    notebook.crash()
    notebook.rebuild()
    assert notebook[ROWS] == []


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:-20], "cannot be read"),
        (lambda text: text.replace('"binds"', '"other"'), "cannot be read"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "newer ray-notebook"),
    ],
)
def test_an_unreadable_record_costs_only_the_rebuild(notebook, damage, words):
    notebook.cells("rows = [1]", CONNECT)
    (notebook.run.folder / record.FILE).write_text(damage(notebook.stored))
    assert words in notebook.crash()
    assert notebook["rows"] == [1]
    assert "the statement that made `con` is not known" in notebook.rebuild()


@pytest.mark.parametrize(
    "source", ["n = 1; x = " + " + ".join(["n"] * 600), f"x = {list(range(12_000))}"], ids=["deep", "long"]
)
def test_a_cell_that_is_too_large_to_read_counts_as_binding_its_variables(notebook, source):
    notebook.cells("x = 1", "numbers = (n for n in [x])", source).crash()
    assert "`x` was changed in cell [3]" in notebook.rebuild()


def test_a_deleted_record_is_written_again(notebook):
    notebook.cells(CONNECT)
    (notebook.run.folder / record.FILE).unlink()
    assert "create table" in notebook.cells("print()").stored


def test_the_sample_of_format_1_is_rebuilt(notebook):
    notebook.cells("import sqlite3; rows = [[1], [2]]", "", "", "")
    assert json.loads((SAMPLE / record.FILE).read_text().partition("\n")[0])["format"] == 1
    shutil.copy(SAMPLE / record.FILE, notebook.run.folder)
    assert "password: cell [4] made it, with a statement that was not stored" in notebook.crash()
    notebook.rebuild("con")
    assert notebook[ROWS] == [1, 2]

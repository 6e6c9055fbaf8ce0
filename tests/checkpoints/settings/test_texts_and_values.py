import random
import string

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from ray_notebook.checkpoints.serializers import credentials
from ray_notebook.checkpoints.settings import cell_texts, encoding, environ


def literals(cell):
    return dict(cell_texts.literals_in(TransformerManager().transform_cell(cell)))


@pytest.mark.parametrize(
    ("cell", "found"),
    [
        ("%env A=1\n%env B two words\n%set_env C = x=y\n%env D", {"A": "1", "B": "two words", "C": "x=y"}),
        ("os.environ['A'] = environ['B'] = '1'; os.environ['C'] = str(4)", {"A": "1", "B": "1", "C": "4"}),
        ("os.environ['A'], os.environ['B'] = '1', b", {"A": "1"}),
        ("os.environ.update({'A': '1', 'B': b, **more}, C='3')", {"A": "1", "C": "3"}),
        ("os.environ |= dict(A='1'); os.environ.setdefault('B', '')", {"A": "1", "B": ""}),
        ("del os.environ['A']; os.environ.pop('B', None)", {"A": None, "B": None}),
        ("%%time\nif x:\n    %env A=1", {"A": "1"}),
        ("os.environ['A'] = f'{a}'; os.environ['B'] = getpass(); os.environ[name] = '1'; env['C'] = '1'", {}),
        ("%%writefile x.py\nos.environ['A'] = '1'", {}),
        ("os.environ['A'] = '1' +", {}),
    ],
)
def test_only_what_a_cell_writes_out_is_a_literal(cell, found):
    assert literals(cell) == found


@pytest.mark.parametrize("seed", range(5))
def test_any_text_that_a_cell_writes_out_is_found_and_survives_its_encoding(seed):
    draw = random.Random(seed)
    for _ in range(30):
        text = "".join(draw.choices(string.printable + "é\0\u2028", k=draw.randrange(9)))
        assert literals(f"os.environ['A'] = {text!r}") == {"A": text}
        value = draw.choice([text, [text, (1, 2.5, None)], {text: True}, float("inf"), {text}, (text,)])
        assert encoding.decode(encoding.encode("option", value)) == value
        list(cell_texts.literals_in(f"os.environ[{text}"))


def test_a_value_is_stored_only_if_that_calls_no_code_of_the_users_and_holds_no_secret():
    made = {"__name__": "__main__"}
    source = """import math
calls, digits = [], 2
class Mine:
    def __reduce__(self): calls.append('reduce')
    def __eq__(self, other): calls.append('eq')
    def __repr__(self): calls.append('repr')
plain, following = lambda x: f'{math.floor(x)}!', lambda x: round(x, digits)"""
    exec(source, made)
    assert encoding.decode(encoding.encode("format", made["plain"]))(2.5) == "2!"
    assert encoding.decode(encoding.encode("format", "{:.1f}".format))(2) == "2.0"
    secrets = ["postgres://me:hunter22@db/x", {"password": "x"}, ({"a": {"password": "x"}}, {1})]
    for value in (made["following"], made["Mine"](), [made["Mine"]()], "x" * 20_000, b"x" * 20_000, *secrets):
        assert encoding.encode("option", value) is None
    assert not encoding.is_same("option", made["Mine"](), made["Mine"]()) and made["calls"] == []


CONNECTIONS = [
    "Server=db;Database=shop;User Id=me;Password=hunter22;",
    "DRIVER={ODBC Driver 18};SERVER=db;UID=me;PWD=hunter22",
    "DRIVER={SQL};SERVER=db;UID=me;PWD={hunter22!}",
    "host=db dbname=shop user=me password=hunter22",
    "password=hunter22 host=db",
    "jdbc:postgresql://db/shop?user=me&password=hunter22",
    "jdbc:oracle:thin:me/hunter22@db:1521:shop",
    "postgresql+psycopg2://me:hunter22$@db/shop",
    "redis://:hunter22@db:6379",
    "DefaultEndpointsProtocol=https;AccountName=me;AccountKey=hunter22==",
    "https://me.blob.core.windows.net/data?sv=2022&sig=hunter22",
]


@pytest.mark.parametrize("text", CONNECTIONS)
def test_a_connection_string_is_a_credential_under_any_name_and_is_hidden_in_source(text):
    assert credentials.is_credential("where", text) and credentials.is_secret_variable("WHERE", text)
    for source in (f"connect({text!r})", f"%env WHERE={text}"):
        assert "hunter22" not in credentials.redact(source)


@pytest.mark.parametrize("name", ["PGPASSWORD", "DB_PASS", "db_pass", "dbPassword", "MYSQL_PWD", "SSHPASS", "smtp_pw"])
def test_the_usual_names_of_passwords_are_known(name):
    assert credentials.is_credential(name, "cat")
    for source in (
        f"{name} = 'cat'",
        f"%env {name} cat",
        f"os.environ.setdefault('{name}', 'cat')",
        f"!{name}=cat psql",
    ):
        assert "cat" not in credentials.redact(source)


@pytest.mark.parametrize("name", ["CRC32C_SW_MODE", "PYGAME_HIDE_SUPPORT_PROMPT", "TUNE_RESULT_BUFFER_LENGTH"])
def test_a_variable_that_tune_or_rllib_sets_is_the_users_only_if_a_cell_names_it(name, monkeypatch):
    monkeypatch.setenv(name, "set by a library")
    monkeypatch.setattr(cell_texts, "texts", lambda: ["tuner.fit()"])
    assert name not in environ.read()[1]
    monkeypatch.setattr(cell_texts, "texts", lambda: [f"os.environ['{name}'] = chosen"])
    assert name in environ.read()[1]


def test_an_environment_variable_is_judged_more_strictly_than_a_variable():
    for name in ("MY_TOKEN", "KAGGLE_KEY", "WAREHOUSE_PASS"):
        assert credentials.is_secret_variable(name, "cat") and not credentials.is_credential(name, "cat")
        assert "cat" not in credentials.redact(f"os.environ['{name}'] = 'cat'\n%env {name}=cat")
    assert credentials.is_secret_variable("BUNDLE", "x" * 20_000 + "\n-----BEGIN RSA PRIVATE KEY-----")
    assert credentials.is_secret_variable("PROXY", "me:cat@proxy.test:80")
    assert credentials.is_secret_variable("SERVICE_KEY_PROD", "a1B2c3D4e5F6g7H8i9")
    for source in ('headers = {"X-Api-Key": "cat"}', 'def f(password: str = "cat"): pass'):
        assert "cat" not in credentials.redact(source)
    for name in ("PWD", "OLDPWD", "TOKENIZERS_PARALLELISM", "KERAS_BACKEND", "HF_TOKEN_PATH", "BYPASS"):
        assert not credentials.is_secret_variable(name, "/home/me")


@pytest.mark.parametrize(
    "text",
    [
        "connect(host=host, user=user, password=password)",
        "connect(host='db', password=getpass())",
        "f'host={host} password={password}'",
        "Server=db;Password=%s",
        "postgres://me:$PASSWORD@db/shop",
        "host=db dbname=shop user=me",
        "first_pass = 'done'",
        "password = read('https://vault/x')",
        "user = ask(); password = ask()",
        "Forgot your password? See https://example.org/help?topic=password",
    ],
)
def test_code_and_templates_that_hold_no_secret_are_left_alone(text):
    assert not credentials.is_credential("text", text) and credentials.redact(text) == text

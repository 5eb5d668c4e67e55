"""What is hidden from evidence, and what must stay readable."""

import base64
import json
import shlex
from urllib.parse import quote, quote_plus

import pytest

from ci_matrix.agent.redact import Redactor

SECRET = "violet/otter?>>~ 'lamp\" é"
LONG = "".join(f"{number}q" for number in range(40))


@pytest.mark.parametrize(
    "name",
    [
        "PGPASSWORD",
        "DB_PASS",
        "MYSQL_PWD",
        "SSHPASS",
        "SECRET_KEY_BASE",
        "HF_TOKEN",
        "WANDB_API_KEY",
        "GH_PAT",
        "npm_config_authtoken",
    ],
)
def test_a_variable_with_a_secrets_name_is_hidden_in_any_of_the_processes(name):
    assert Redactor({name: SECRET})(f"<{SECRET}>") == Redactor({}, others=[{name: SECRET}])(f"<{SECRET}>") == "<***>"


@pytest.mark.parametrize(
    "name",
    [
        "PWD",
        "OLDPWD",
        "TOKENIZERS_PARALLELISM",
        "MAX_TOKENS",
        "BYPASS",
        "HF_TOKEN_PATH",
        "SSH_AUTH_SOCK",
        "GIT_ASKPASS",
        "MONKEY",
    ],
)
def test_other_variables_stay(name):
    assert Redactor({name: "/some/value"})(f"{name} is /some/value") == f"{name} is /some/value"


@pytest.mark.parametrize(
    "redact",
    [
        Redactor({"CI_MATRIX_SECRETS": "OTHER MIRROR", "MIRROR": "true"}),
        Redactor({"CI_MATRIX_SECRET_1": "true"}),
        Redactor({"A_TOKEN": "true"}, masks=["true"]),
    ],
)
def test_what_is_declared_secret_is_hidden_whatever_its_name_and_even_inside_words(redact):
    assert redact("construed") == "cons***d"


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        ("true", "true", "true"),
        ("a/b", "a/b a%2Fb", "a/b a%2Fb"),
        ("test", "test tests latest", "*** tests latest"),
        ("testing", "testing testings", "*** testings"),
        ("testings", "xtestingsx", "x***x"),
        ("long line\n}", "{long line}", "{***}"),
    ],
)
def test_a_short_guess_does_not_hide_the_evidence(value, text, expected):
    assert Redactor({"DB_PASS": value})(text) == expected


def test_a_mask_is_hidden_from_four_characters_on():
    assert Redactor({}, ["abc"])("abc 616263 YWJj") == "abc 616263 YWJj"
    assert Redactor({}, ["abcd"])("abcd 61626364") == "*** ***"


def test_a_secret_that_holds_another_is_hidden_whole():
    assert Redactor({}, ["lamp", "violet lamp"])("violet lamp") == "***"


@pytest.mark.parametrize(
    "form",
    [
        repr,
        json.dumps,
        shlex.quote,
        quote,
        quote_plus,
        lambda secret: quote(secret, safe=""),
        lambda secret: secret.encode().hex(),
        lambda secret: base64.b64encode(secret.encode()).decode(),
        lambda secret: base64.b64encode(f"{secret}\n".encode()).decode(),
        lambda secret: base64.urlsafe_b64encode(secret.encode()).decode(),
    ],
)
def test_a_known_secret_is_hidden_as_programs_print_it(form):
    assert Redactor({}, [SECRET])(form(SECRET)).strip("'\"=") == "***"


@pytest.mark.parametrize("before", ["", "u:", "us:", "use:"])
@pytest.mark.parametrize("after", ["", "@", "@host"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
def test_a_known_secret_is_hidden_anywhere_in_base64_even_where_lines_are_wrapped(before, after, encode):
    left = Redactor({}, [LONG])(encode(f"{before}{LONG}{after}".encode()).decode())
    assert len(left.replace("*", "").strip()) <= (len(before + after) * 4 + 8) // 3 + 2


def test_wrapped_base64_is_hidden_line_by_line_if_its_start_is_cut_off_and_stays_if_it_holds_no_secret():
    lines = base64.encodebytes(LONG.encode() * 2).decode()
    assert Redactor({}, [LONG * 2])(lines[77:154]) == "***\n"
    assert Redactor({}, [SECRET])(lines) == lines


@pytest.mark.parametrize(
    "template",
    [
        "curl -u ci:{} https://example.test",
        "curl -sSu 'ci:{}' https://example.test",
        "curl --user=ci:{}",
        "pip install -i https://ci:{}@example.test/simple",
        "Authorization: Bearer {}",
        "train.py --hub-token {} --steps 3",
        "sshpass -p {} ssh host",
        "mysql -u root -p{}",
        "docker login -u ci -p {}",
        "redis-cli -h host -a {}",
        "env DB_PASS={} psql",
        '{{"api_key": "{}"}}',
        "https://hooks.slack.com/{}",
        "wandb login --relogin {}",
        "aws configure set aws_secret_access_key {}",
        "npm config set //example.test/:_authToken {}",
        "machine example.test\n  login ci\n  password {}",
        '{{"auth": "{}"}}',
        "<password>{}</password>",
        "Server=db;Uid=ci;Pwd={};",
        "AccountName=ci;AccountKey={}",
        "password: '{}",
    ],
)
def test_an_unknown_secret_is_hidden_by_its_place(template):
    assert Redactor({})(template.format("violetotter")) == template.format("***")


@pytest.mark.parametrize(
    "text",
    [
        f"ghp_{'a' * 36}",
        f"hf_{'a' * 30}",
        f"AKIA{'A' * 16}",
        f"eyJ{'a' * 9}.{'b' * 9}.c",
        "-----BEGIN RSA PRIVATE KEY-----\nabc\ndef",
    ],
)
def test_an_unknown_secret_is_hidden_by_its_shape(text):
    assert Redactor({})(f"got {text}") == "got ***"


@pytest.mark.parametrize(
    "text", ["docker run -u 1000:1000 -p 80:80 image", "STEPS=100 python -u train.py --max-tokens 4096", "mkdir -p out"]
)
def test_ordinary_commands_stay(text):
    assert Redactor({})(text) == text


@pytest.mark.parametrize("quoted", [repr, json.dumps])
@pytest.mark.parametrize("value", ["an otter", "ab&cd,ef:gh", SECRET])
def test_an_unknown_secret_in_quotes_is_hidden_up_to_its_closing_quote(quoted, value):
    assert Redactor({})(f"password={quoted(value)}, {quoted('user')}") == f"password={quoted('***')}, {quoted('user')}"


@pytest.mark.parametrize("user", ["u", "us", "use"])
def test_a_short_guess_is_hidden_inside_base64(user):
    assert "***" in Redactor({"DB_PASS": "otter7"})(base64.b64encode(f"{user}:otter7@db".encode()).decode())


def test_the_password_in_any_variables_url_is_hidden_wherever_it_stands():
    assert Redactor({"DATABASE_URL": "pg://ci:violetotter@db"})("ci, violetotter, db") == "ci, ***, db"


def test_all_of_a_requests_cookies_are_hidden():
    assert Redactor({})("> Cookie: a=violet; b=otter\n> Accept: */*") == "> Cookie: ***\n> Accept: */*"

"""Hides the secrets that can be recognised in free text. It cannot know them all, so a job sends none by default."""

from __future__ import annotations

import base64
import json
import re
import shlex
from typing import Iterable, Iterator, Mapping
from urllib.parse import quote, quote_plus

from ci_matrix.agent.job import PASTED_SECRET

_SHORTEST = 4  # hiding every `1` would hide the evidence, and show the secret by its gaps
_SHORTEST_INSIDE_WORDS = 8  # a shorter value that is only guessed to be secret is hidden where it stands alone
_BASE64_LINE = 76
_WRAPPED_BASE64 = r"(?<![A-Za-z\d+/])(?:[A-Za-z\d+/]{60,76}\r?\n)+[A-Za-z\d+/=]*"

# A variable holds a secret if its name has one of these words, and does not end in one that tells about a secret.
_SECRET_NAME = r"""(?ix)PASSW(?:OR)?D|PASSPHRASE|SECRET|CREDENTIAL|WEBHOOK|TOKEN(?!I[SZ]|S)|(?<!BY)(?<!COM)PASS(?![A-Z])
    |(?<=.)(?<!OLD)PWD(?![A-Z])|(?:_|^|API|ACCESS|PRIVATE)KEY(?![A-Z])
    |(?:_|^)(?:PAT|PW|AUTH|CREDS|DSN|COOKIE)(?![A-Z])"""
_ABOUT_A_SECRET = r"""(?ix)_(?:FILE|PATH|DIR|SOCK|NAME|USER(?:NAME)?|HOST|TYPE|METHOD|MODE|LEN(?:GTH)?|COUNT|SIZE)$
    |ASKPASS$|^CI_MATRIX_SECRETS$"""
_NO_SECRET = r"(?i)true|false|none|null"

_VALUE = r"""(?:'[^'\n]{1,500}'|"[^"\n]{1,500}"|[^\s'"]{1,500})"""  # a word on a command line
_ARGUMENTS = r"(?:\ [^\s|;&]{1,200}){0,20}?"
_URL_PASSWORD = r"(?P<keep>://[^\s:/@]{0,200}:)(?P<password>[^\s/]{1,500})(?=@)"
# A group named `keep` says what the secret is, and stays.
_SHAPES = (
    r"\b(?:gh[pousr]_|github_pat_|hf_|glpat-|npm_|pypi-|sk-|xox[a-z]-|nvapi-|dckr_pat_|wandb_v1_|AIza)[\w.-]{16,}",
    r"\b(?:AKIA|ASIA)[0-9A-Z]{16}\b",
    r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)",
    _URL_PASSWORD,
    r"(?P<keep>https?://)[\w.~-]{16,500}(?=@)",
    r"(?P<keep>://hooks\.slack\.com/|/api/webhooks/|/webhookb2/)[^\s\"']+",
    r"(?i)(?P<keep>\bBearer +|\bAuthorization[\"']?: ?[\"']?\w{1,10} +)[\w.~+/=-]{8,}",
    r"""(?i)(?P<keep>(?:token|secret|passw(?:or)?d|(?:api|access|account|secret|private)[-_]?key|signature|[?&]sig)"""
    r"""["']?(?: ?= ?|: ?)(?P<quote>["'])?)(?:(?<=["'])(?:\\.|(?!(?P=quote))[^\\\n]){6,500}(?=(?P=quote))"""
    r"""|[^\s"'&,:]{6,})""",
    rf"(?i)(?P<keep>(?<![\w-])--[\w-]{{0,30}}(?:token|secret|passw(?:or)?d|passphrase|pass|key)[ =])(?!-){_VALUE}",
    # A user with a password, as curl and HTTPie take them, and not docker's user with a group.
    r"""(?P<keep>(?<!\S)(?:-[a-zA-Z]{0,6}[uU] ?|--(?:proxy-)?user[ =]|--auth[ =])(?P<quote>['"])?[\w.@+\\-]{0,200}:)"""
    r"""(?!\d{1,5}\b|//)(?(quote)[^'"\n]{1,500}|\S{1,500})""",
    rf"(?P<keep>\b(?:sshpass|login|mysql\w{{0,8}}|mariadb){_ARGUMENTS} -p ?)(?!-){_VALUE}",
    rf"(?P<keep>\bredis-cli{_ARGUMENTS} -a |\bwandb login(?: --\w+)* |\bconfig\w* set \S{{0,99}}(?i:key|token) )"
    rf"(?!-){_VALUE}",
    # Files of credentials that a step prints: .netrc, Docker's config.json, Maven's settings.xml and ODBC's.
    r"""(?P<keep>\blogin\s+\S{1,200}\s+password\s+|"auth": ?"|<(?i:password|token|secret)>|;(?i:pwd)=)[^\s"<;]+""",
    r"""(?i)(?P<keep>\bcookie["']?: ?["']?)[\w.-]{1,200}=[^\n"']+""",
)
_ASSIGNMENT = rf"(?<![\w-])(?P<name>[A-Z][A-Z\d_]{{0,80}})={_VALUE}"


class Redactor:
    """Replaces secrets with `***`: the values of secret variables and masks, and text that has a secret's shape."""

    def __init__(
        self, environ: Mapping[str, str], masks: Iterable[str] = (), others: Iterable[Mapping[str, str]] = ()
    ) -> None:
        """Collects the secrets. `others` are the environments of other processes, where a script may have set more."""
        declared = environ.get("CI_MATRIX_SECRETS", "").split()
        secrets, guesses = set(masks), set()
        for name, value in {pair for each in (environ, *others) for pair in each.items()}:
            if name in declared or name.startswith(PASTED_SECRET):
                secrets.add(value)
            elif _is_secret_name(name):
                guesses.add(value)
            guesses.update(found["password"] for found in re.finditer(_URL_PASSWORD, value))
        guesses = {guess for guess in guesses if len(guess) >= _SHORTEST and not re.fullmatch(_NO_SECRET, guess)}
        forms = {form for secret in secrets for form in _forms(secret) if len(form) >= _SHORTEST}
        guessed = {form for secret in guesses for form in _forms(secret) if len(form) >= _SHORTEST} - forms
        encoded = {form for guess in guesses for form in _in_base64(_bytes(guess))}  # base64 has no words
        self._words = {form for form in guessed - encoded if len(form) < _SHORTEST_INSIDE_WORDS}
        self._secrets = sorted(forms | guessed, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        text = self.known(re.sub(_WRAPPED_BASE64, self._hide_wrapped, text))
        for shape in _SHAPES:
            text = re.sub(shape, lambda match: f"{match.groupdict().get('keep', '')}***", text)
        return re.sub(_ASSIGNMENT, lambda m: f"{m['name']}=***" if _is_secret_name(m["name"]) else m[0], text)

    def known(self, text: str) -> str:
        """Hides only the values that are known to be secret, which is quick enough for gigabytes."""
        for secret in self._secrets:
            if secret in self._words and secret in text:
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
            else:
                text = text.replace(secret, "***")
        return text

    def _hide_wrapped(self, wrapped: re.Match[str]) -> str:
        """Hides a block of base64 whole if it holds a secret, which the end of a line may have cut in two."""
        joined = "".join(wrapped[0].split())
        if self.known(joined) == joined:
            return wrapped[0]
        return "***\n" if wrapped[0].endswith("\n") else "***"


def masked_values(masks: Iterable[bytes]) -> Iterator[str]:
    """Yields what followed each `::add-mask::`, as it was printed and as the runner reads it."""
    for mask in (mask.decode(errors="replace") for mask in masks):
        yield from (mask, mask.replace("%0A", "\n").replace("%0D", "\r").replace("%25", "%"))


def _is_secret_name(name: str) -> bool:
    return bool(re.search(_SECRET_NAME, name)) and not re.search(_ABOUT_A_SECRET, name)


def _forms(secret: str) -> Iterator[str]:
    """Yields the secret in each way that programs print it."""
    data = _bytes(secret)
    yield from (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], shlex.quote(secret).strip("'"))
    yield from (data.decode(errors="replace"), quote(data, safe=""), quote(data), quote_plus(data))
    yield from map(str.strip, secret.splitlines())
    if len(secret) >= _SHORTEST:
        yield from (data.hex(), *_in_base64(data))


def _bytes(secret: str) -> bytes:
    return secret.encode(errors="surrogateescape")


def _in_base64(data: bytes) -> Iterator[str]:
    """Yields a secret in base64, alone and inside a longer text such as `user:password`.

    There it starts at any of three places in base64's groups.
    """
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        whole = encode(data).decode()
        yield from (whole.rstrip("="), encode(data + b"\n").decode().rstrip("="))
        for shift in range(3):
            # The letters at either end also depend on the bytes around the secret.
            inner = encode(bytes(shift) + data).decode()[(0, 2, 3)[shift] : (shift + len(data)) * 4 // 3]
            yield inner
            if not shift:
                yield from (inner[start : start + _BASE64_LINE] for start in range(0, len(inner), _BASE64_LINE))

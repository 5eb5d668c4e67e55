"""Keeps secrets out of what is uploaded: GitHub masks its logs, but not artifacts."""

from __future__ import annotations

import base64
import re
from typing import Iterable, Mapping
from urllib.parse import quote

from ci_matrix.agent.guard import patterns

PASTED_SECRET = "CI_MATRIX_SECRET_"  # and a number: render's copy of a secret that a script has inline

_SHORTEST = 4  # hiding every `1` would hide the evidence, and show the secret by its gaps
_SHORTEST_GUESS = 8


class Redactor:
    def __init__(self, environ: Mapping[str, str], masks: Iterable[str] = ()) -> None:
        declared = environ.get("CI_MATRIX_SECRETS", "").split()
        secrets = [*masks]
        for name, value in environ.items():
            is_guessed = len(value) >= _SHORTEST_GUESS and re.search(patterns.SECRET_NAMES, name)
            if name in declared or name.startswith(PASTED_SECRET) or is_guessed:
                secrets.append(value)
        forms = {form for secret in secrets for form in _forms(secret) if len(form) >= _SHORTEST}
        self._secrets = sorted(forms, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        text = self.known(text)
        for shape in patterns.TOKEN_SHAPES:
            text = re.sub(shape, lambda match: f"{match.groupdict().get('keep', '')}***", text)
        return text

    def known(self, text: str) -> str:
        """Only the values that are known to be secret, which is quick enough for gigabytes."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def _forms(secret: str) -> Iterable[str]:
    """As programs print it."""
    data = secret.encode(errors="replace")
    yield from (secret, repr(secret)[1:-1], quote(data, safe=""))
    yield from map(str.strip, secret.splitlines())
    if len(secret) >= _SHORTEST:
        yield base64.b64encode(data).decode().rstrip("=")

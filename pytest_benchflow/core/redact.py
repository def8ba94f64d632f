"""Replacing the values of known secrets in everything that is stored or shown."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

MARK = "[redacted]"
#: Shorter values, such as `EMPTY` for a local server, are placeholders that ordinary text also holds.
MIN_SECRET_LENGTH = 8

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|PAT|PASS|PWD|AUTH|COOKIE|DSN)(?<!^PWD)(?<!OLDPWD)(_|$)|SECRET|PASSW|CREDENTIAL|PRIVATE", re.I
)
_PLACEHOLDER = re.compile(
    r"[A-Z]?[a-z]{1,15}|[A-Z]{1,16}|(?i:(sk-)?(no|not|dummy|fake|test|local|lm|llama|api|my|your)"
    r"([-_](api|key|token|needed|required|used|studio|cpp|here))+)|token-abc123|sk-12345\d*"
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")


def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable looks as if it held a credential."""
    return bool(_SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value))


def is_placeholder(key: str) -> bool:
    """Whether a key is one of the ordinary words that people give to a server which needs no key."""
    return _PLACEHOLDER.fullmatch(key.strip()) is not None


class Redactor:
    """A set of secrets, which it replaces with `[redacted]` both as they are and as JSON escapes them."""

    def __init__(self) -> None:
        self._secrets: list[str] = []

    def add(self, secret: str) -> None:
        """Redact `secret` from now on, without the white space around it, which shells and clients drop."""
        secret = secret.strip()
        if len(secret) >= MIN_SECRET_LENGTH:
            json_escaped = [json.dumps(secret, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False)]
            # Longest first, since one secret may hold another.
            self._secrets = sorted({*self._secrets, secret, *json_escaped}, key=len, reverse=True)

    def add_env(self, env: Mapping[str, str]) -> None:
        """Add the value of each variable that looks like a credential."""
        for name, value in env.items():
            if is_secret(name, value):
                self.add(value)

    @property
    def secrets(self) -> list[str]:
        """Each secret in each of its spellings, the longest first."""
        return self._secrets

    def text(self, text: str, mark_for: Callable[[str], str] | None = None) -> str:
        """Return text with each secret replaced: by `[redacted]`, or by what `mark_for` makes of it."""
        for secret in self._secrets:
            if secret in text:
                text = text.replace(secret, mark_for(secret) if mark_for else MARK)
        return text

    def finds_secret_in(self, encoded_json: bytes) -> bool:
        """Whether the JSON that `to_json` made of a value holds a secret."""
        escaped = (json.dumps(secret, ensure_ascii=False)[1:-1] for secret in self._secrets)
        return any(secret.encode("utf-8", "replace") in encoded_json for secret in escaped)

    def data(self, data: bytes) -> bytes:
        """Return bytes with each secret replaced."""
        for secret in self._encoded():
            data = data.replace(secret, MARK.encode())
        return data

    def value(self, value: Any, mark_for: Callable[[str], str] | None = None) -> Any:
        """Redact a JSON-like value. Doing so before it is serialised keeps the JSON valid."""
        if not self._secrets:
            return value
        if isinstance(value, str):
            return self.text(value, mark_for)
        if isinstance(value, dict):
            return {self.value(key, mark_for): self.value(item, mark_for) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, mark_for) for item in value]
        return value

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """Redact part of a stream. Return what is safe to pass on, and the end that may start a secret."""
        data = self.data(data)
        cut = len(data)
        for secret in self._encoded():
            start = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
            while start >= 0 and not secret.startswith(data[start:]):
                start = data.find(secret[:1], start + 1)
            if start >= 0:
                cut = min(cut, start)
        return data[:cut], data[cut:]

    def _encoded(self) -> list[bytes]:
        return [secret.encode("utf-8", "surrogateescape") for secret in self._secrets]

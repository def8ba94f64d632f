"""Replacing the values of known secrets in everything that is stored or shown.

A password can be an ordinary word, such as `postgres`. It is replaced in free text like any secret, but left
in names and paths, which hold it by chance.
"""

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
#: In the JSON of model calls and recordings, these hold words such as `assistant` that a reader relies on.
_KEYS_OF_NAMES = frozenset({"type", "role", "model", "dialect", "purpose"})
#: What joins a word to the rest of a name or a path, before the word and after it.
_JOINED_BEFORE = re.compile(r"[^\W_][-_./]+\Z|(?<!\S)/\Z")
_JOINED_AFTER = re.compile(r"[^\W_]*[-_./]+[^\W_]")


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
        self._own_names: list[str] = []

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

    def add_own_names(self, *names: str) -> None:
        """Add names or paths that are stored as they are. A secret within one counts as an ordinary word."""
        self._own_names += names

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

    def name(self, name: str) -> str:
        """Return a name or a path with each secret replaced, but for ordinary words."""
        for secret in self._secrets:
            if secret in name and not self._is_word(secret):
                name = name.replace(secret, MARK)
        return name

    def sentence(self, text: str) -> str:
        """Return text with each secret replaced, but for an ordinary word within a name or a path."""
        for secret in self._secrets:
            if secret in text:
                is_word = self._is_word(secret)
                text = re.sub(re.escape(secret), _mark_unless_joined if is_word else MARK, text)
        return text

    def _is_word(self, secret: str) -> bool:
        return is_placeholder(secret) or any(secret in name for name in self._own_names)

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
            return {
                self._name_or_value(key, True, mark_for): self._name_or_value(
                    item, key in _KEYS_OF_NAMES, mark_for
                )
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.value(item, mark_for) for item in value]
        return value

    def _name_or_value(self, value: Any, is_name: bool, mark_for: Callable[[str], str] | None) -> Any:
        if is_name and isinstance(value, str) and self.name(value) == value:
            return value
        return self.value(value, mark_for)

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


def _mark_unless_joined(word: re.Match[str]) -> str:
    text, start, end = word.string, word.start(), word.end()
    joined = _JOINED_BEFORE.search(text, max(0, start - 8), start) or _JOINED_AFTER.match(text, end, end + 32)
    return word[0] if joined else MARK

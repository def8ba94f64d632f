"""Keeping secrets out of a recorded reply, in such a way that a replay can put them back.

A model may write a task's secret into a command. The recording holds a marker in its place, made from a slow
hash, and a replay that is given the same secret restores it. So the agent is told just what it was told then.
"""

import hashlib
import json
import re
from functools import lru_cache

from pytest_benchflow.core.redact import MARK, Redactor
from pytest_benchflow.models.dialects.wire import Json

#: Stands for the rollout's token for the proxy, which is another in each run.
_TOKEN_MARKER = "[redacted:token]"
_MARKER = re.compile(r"\[redacted:(token|[0-9a-f]{12})\]")


def hide_secrets(reply: Json, redactor: Redactor, token: str) -> Json:
    """A reply with a marker in place of each secret."""
    hidden: Json = redactor.value(reply, lambda secret: _marker_for(secret, token))
    return hidden


def restore_secrets(reply: Json, redactor: Redactor, token: str) -> Json:
    """A recorded reply with each marker replaced by its secret, where this run has that secret."""
    text = json.dumps(reply)
    if not _MARKER.search(text):
        return reply
    for secret in redactor.secrets:
        text = text.replace(_marker_for(secret, token), json.dumps(secret)[1:-1])
    restored: Json = json.loads(text)
    return restored


def has_marker(text: str) -> bool:
    return _MARKER.search(text) is not None


def without_markers(reply: Json) -> Json:
    """A reply with plain `[redacted]` for each marker, as the recording's later requests have it."""
    plain: Json = json.loads(_MARKER.sub(MARK, json.dumps(reply)))
    return plain


@lru_cache(maxsize=256)
def _marker_for(secret: str, token: str) -> str:
    if secret == token:
        return _TOKEN_MARKER
    digest = hashlib.pbkdf2_hmac("sha256", secret.encode("utf-8", "replace"), b"pytest-benchflow", 100_000)
    return f"[redacted:{digest.hex()[:12]}]"

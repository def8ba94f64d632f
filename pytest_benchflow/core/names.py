"""Making names that are safe in node ids, folder names and image tags, and listing names in a message."""

import hashlib
import re
from collections.abc import Sequence


def short_hash(text: str, length: int = 8) -> str:
    """Return the first `length` hex digits of the text's SHA-256."""
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:length]


def slug(text: str, allowed: str = "A-Za-z0-9._-", limit: int = 64) -> str:
    """Return `text` reduced to the `allowed` characters, with a short hash added where that changed it."""
    reduced = re.sub(f"[^{allowed}]+", "-", text).strip("-.")[:limit]
    if text and reduced == text:
        return text
    return f"{reduced}-{short_hash(text, 6)}".lstrip("-")


def abridged_list(names: Sequence[str], limit: int = 8) -> str:
    """Join the first `limit` names with commas, and say how many more there are."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text

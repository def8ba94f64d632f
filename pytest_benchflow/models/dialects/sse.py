"""Reading server-sent events, the form in which every dialect streams a reply."""

import re
from collections.abc import AsyncIterator

from pytest_benchflow.models.dialects.wire import Json, parse_object

_BLANK_LINE = re.compile(rb"\r?\n\r?\n")
#: Stands for the `[DONE]` that ends a chat stream. Compare with `is`.
DONE: Json = {"type": "[DONE]"}


async def read_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[tuple[bytes, Json | None]]:
    """Yield each server-sent event once it is whole: its bytes, and its data where that is a JSON object."""
    held = bytearray()
    async for chunk in chunks:
        search_from = max(0, len(held) - 3)  # A blank line has up to 4 bytes, and may span two chunks.
        held += chunk
        while end := _BLANK_LINE.search(held, search_from):
            raw = bytes(held[: end.end()])
            del held[: len(raw)]
            search_from = 0
            yield raw, _event_data(raw)
    if last := _event_data(bytes(held)):
        yield bytes(held) + b"\n\n", last


def _event_data(raw: bytes) -> Json | None:
    lines = [line.removeprefix(b"data:") for line in raw.splitlines() if line.startswith(b"data:")]
    data = b"\n".join(lines).strip()
    return DONE if data == b"[DONE]" else parse_object(data.decode("utf-8", "replace"))

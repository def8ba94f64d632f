"""A minimal client of the proxy, with which judges and simulated users call a model."""

import asyncio

from pytest_benchflow.core.errors import ProviderError
from pytest_benchflow.models.dialects.transcript import reply_transcript
from pytest_benchflow.models.dialects.wire import encode, parse_object
from pytest_benchflow.models.proxy.model_proxy import Route


async def complete(route: Route, prompt: str, *, system: str | None = None, timeout_sec: float = 300) -> str:
    """Send one prompt to the route's model, and return the text of its answer.

    Any other outcome raises an error that is never counted as the agent's doing, even a refusal.
    """
    messages = [{"role": "system", "content": system}] if system else []
    body = encode({"model": route.model, "messages": [*messages, {"role": "user", "content": prompt}]})
    call = asyncio.ensure_future(_post(route, body))
    timer = asyncio.ensure_future(route.sleep_besides_waits(timeout_sec))
    try:
        done, _ = await asyncio.wait([call, timer], return_when=asyncio.FIRST_COMPLETED)
    finally:
        call.cancel()
        timer.cancel()
        await asyncio.gather(call, timer, return_exceptions=True)
    if call not in done:
        raise ProviderError(f"{route.model} gave no answer in {timeout_sec:g} s. Check its endpoint.")
    try:
        head, _, data = call.result().partition(b"\r\n\r\n")
    except OSError as cause:
        raise ProviderError(f"The proxy for {route.model} has closed ({cause}).") from None
    reply = parse_object(data) or {}
    fault = route.fault()
    # A graded fault is a refusal or an overflow. Raised as it is, it would be taken for the agent's.
    refused_or_overflowed = fault is not None and fault.graded
    if head.startswith(b"HTTP/1.1 200") and not refused_or_overflowed:
        return "".join(part.text for part in reply_transcript("chat", reply) if part.kind == "assistant")
    if fault and not refused_or_overflowed:
        raise fault
    raise ProviderError(f"{route.model} gave no answer: {fault or reply.get('error')}", retryable=False)


async def _post(route: Route, body: bytes) -> bytes:
    """Post a chat request, and return the raw HTTP response.

    No HTTP library is needed: the peer is our own proxy, which sends such a reply whole and then closes.
    """
    reader, writer = await asyncio.open_connection("127.0.0.1", route.port)
    try:
        writer.write(
            f"POST /v1/chat/completions HTTP/1.1\r\nhost: proxy\r\nauthorization: Bearer {route.token}\r\n"
            f"connection: close\r\ncontent-length: {len(body)}\r\n\r\n".encode()
            + body
        )
        return await reader.read()
    finally:
        writer.close()

"""One call to a model, for judges and simulated users."""

import asyncio

from pytest_benchflow.core.errors import ProviderError
from pytest_benchflow.models.dialects.transcript import outline_reply
from pytest_benchflow.models.dialects.wire import encode, parse_object
from pytest_benchflow.models.proxy.model_proxy import Route


async def complete(route: Route, prompt: str, *, system: str | None = None, timeout_sec: float = 300) -> str:
    """The model's answer. Anything else is an error that is never counted as the agent's doing."""
    messages = [{"role": "system", "content": system}] if system else []
    body = encode({"model": route.model, "messages": [*messages, {"role": "user", "content": prompt}]})
    try:
        async with asyncio.timeout(timeout_sec):
            head, _, data = (await _post(route, body)).partition(b"\r\n\r\n")
    except TimeoutError:
        raise ProviderError(
            f"{route.model} gave no answer in {timeout_sec:g} s. Check its endpoint."
        ) from None
    except OSError as cause:
        raise ProviderError(f"The proxy for {route.model} has closed ({cause}).") from None
    reply, fault = parse_object(data) or {}, route.fault()
    if head.startswith(b"HTTP/1.1 200") and not (fault and fault.graded):
        return "".join(part.text for part in outline_reply("chat", reply) if part.kind == "assistant")
    if fault and not fault.graded:
        raise fault
    raise ProviderError(f"{route.model} gave no answer: {fault or reply.get('error')}", retryable=False)


async def _post(route: Route, body: bytes) -> bytes:
    """The peer is our own proxy, which gives such a reply whole and then closes."""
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

"""A proxy in front of a test's own endpoint, and the makers' clients to call it with."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.model_call import read_calls
from pytest_benchflow.models.providers.endpoints import resolve_endpoint
from pytest_benchflow.models.proxy.http_server import HttpServer
from pytest_benchflow.models.proxy.model_proxy import ModelProxy, Route

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
BASH = {"type": "function", "function": {"name": "bash", "description": "Runs it", "parameters": SCHEMA}}
#: Ends the text of a stream whose connection was dropped.
CUT = "<cut>"


@dataclass
class Rig:
    proxy: ModelProxy
    route: Route
    journal: Journal
    http: httpx2.AsyncClient

    @property
    def url(self):
        return f"http://127.0.0.1:{self.route.port}"

    @property
    def calls(self):
        return read_calls(self.journal.folder)

    async def chat(self, *texts, tools=True, **fields):
        """A chat call. A text is a user's message, and a dict is a message as it is."""
        messages = [
            {"role": "user", "content": text} if isinstance(text, str) else text for text in texts or ["hi"]
        ]
        body = {"model": self.route.model, "messages": messages, **({"tools": [BASH]} if tools else {})}
        return await self.http.post("/v1/chat/completions", json=body | fields)

    async def messages(self, text="hi", **fields):
        body = {
            "model": self.route.model,
            "max_tokens": 32000,
            "messages": [{"role": "user", "content": text}],
        }
        tools = [{"name": "bash", "input_schema": SCHEMA}]
        return await self.http.post("/v1/messages?beta=true", json=body | {"tools": tools} | fields)

    async def streamed(self, dialect="chat", on=None):
        """The text of a streamed call. `on` has a function to call once each of its keys has come."""
        path = "/v1/messages" if dialect == "anthropic" else "/v1/chat/completions"
        tool = {"name": "bash", "input_schema": SCHEMA} if dialect == "anthropic" else BASH
        body = {"model": self.route.model, "messages": [{"role": "user", "content": "hi"}], "tools": [tool]}
        text = ""
        try:
            async with self.http.stream("POST", path, json=body | {"stream": True}) as reply:
                async for chunk in reply.aiter_text():
                    text += chunk
                    for words, call in (on or {}).items():
                        if words in text:
                            call()
        except httpx2.RemoteProtocolError:
            text += CUT
        return text


async def halt_of(rig):
    """The reason to stop that the proxy has by now, if any."""
    waiting = asyncio.ensure_future(rig.proxy.wait_for_halt())
    await asyncio.sleep(0)
    if waiting.done():
        return waiting.result()
    waiting.cancel()
    return None


@asynccontextmanager
async def proxied(
    folder: Path,
    *,
    model="some-model",
    speaks="chat",
    login=None,
    purpose="agent",
    offline=False,
    time_limit_sec=None,
    earlier_logs=None,
    **settings,
):
    """A rollout's proxy whose folder is `folder`, in the job above it."""
    config, journal = RunSettings(**{"model_retry_sec": 0.3} | settings), Journal(folder)
    proxy = ModelProxy(
        config, journal, job_dir=folder.parent, key="task__agent__org/model", earlier_logs=earlier_logs
    )
    try:
        endpoint = resolve_endpoint(model, dialect=speaks, config=config, login=login, purpose=purpose)
        route = await proxy.route(
            endpoint, "agent", purpose=purpose, offline=offline, time_limit_sec=time_limit_sec
        )
        url, headers = f"http://127.0.0.1:{route.port}", {"authorization": f"Bearer {route.token}"}
        async with httpx2.AsyncClient(
            base_url=url, headers=headers, timeout=60, trust_env=False, verify=False
        ) as http:
            yield Rig(proxy, route, journal, http)
    finally:
        await proxy.close()


@asynccontextmanager
async def endpoint(answer):
    """An endpoint that calls `await answer(exchange, body)`. Yields its URL and the exchanges so far."""
    seen = []

    async def handle(exchange):
        exchange.data = await exchange.read()
        exchange.body = json.loads(exchange.data)
        seen.append(exchange)
        await answer(exchange, exchange.body)

    server = HttpServer(handle)
    await server.start()
    try:
        yield f"http://127.0.0.1:{server.port}", seen
    finally:
        await server.close()


async def send_events(exchange, events, end=True):
    await exchange.start_stream()
    await more_events(exchange, events, end)


async def more_events(exchange, events, end=True):
    for event in events:
        await exchange.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())
    if end:
        await exchange.end_stream()


def piece(finish=None, **delta):
    """One event of a chat stream."""
    return {"id": "c1", "model": "m", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def completion(text="ok", **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return {"id": "c1", "choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}} | fields

"""Measure the CPU time of our model proxy and of LiteLLM's on the same calls, and print a table.

Each proxy runs in a process of its own, between this script's client and its endpoint. Needs Linux.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import aiohttp
from aiohttp import web
from bench import ENV, Bench

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.models.providers.endpoints import resolve_endpoint
from pytest_benchflow.models.proxy.model_proxy import ModelProxy

FINAL_BYTES = 600_000
CHUNKS_A_REPLY = 300
#: A live stream has this many chunks a second, as a hosted model writes.
LIVE_RATE = 50
LIVE_STREAMS = 20
TOOLS = [
    {"name": f"tool{number}", "description": "It helps. " * 140, "input_schema": {"type": "object"}}
    for number in range(15)
]
#: Makes one streamed call with these messages.
Call = Callable[[list[dict]], Awaitable[None]]


def texts(chunks: int) -> list[str]:
    """The pieces of a reply. They differ, since LiteLLM ends a stream that repeats itself."""
    return [f"so {number % 10}" for number in range(chunks)]


def anthropic_events(chunks: int) -> list[dict]:
    usage = {"input_tokens": 1000, "output_tokens": chunks}
    message = {
        "id": "m1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [],
        "usage": usage,
    }
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *[
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
            for text in texts(chunks)
        ],
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def chat_events(chunks: int) -> list[dict]:
    head = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    usage = {"prompt_tokens": 1000, "completion_tokens": chunks, "total_tokens": 1000 + chunks}
    return [
        *[
            head | {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": None}]}
            for text in texts(chunks)
        ],
        head | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
        head | {"choices": [], "usage": usage},
    ]


async def answer(request: web.Request) -> web.StreamResponse:
    """The endpoint. Its path starts with /live/N or /fast/N, to send N chunks at a pace or all at once."""
    await request.read()
    is_live, is_chat = request.path.startswith("/live"), request.path.endswith("/completions")
    chunks = int(request.match_info["chunks"])
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for event in chat_events(chunks) if is_chat else anthropic_events(chunks):
        name = "" if is_chat else f"event: {event['type']}\n"
        await response.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        if is_live:
            await asyncio.sleep(1 / LIVE_RATE)
    await response.write_eof(b"data: [DONE]\n\n" if is_chat else b"")
    return response


async def long_conversation(calls: int, call: Call) -> None:
    messages: list[dict] = [{"role": "user", "content": "Tidy the repository."}]
    for number in range(calls):
        await call(messages)
        use = {"type": "tool_use", "id": f"call{number}", "name": "tool0", "input": {"file": f"f{number}.py"}}
        output = 'def f():\n    return "x"\n' * ((FINAL_BYTES - 32_000) // calls // 28 - 40)
        result = {"type": "tool_result", "tool_use_id": f"call{number}", "content": output}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": "so " * 300}, use]})
        messages.append({"role": "user", "content": [result]})


async def live_streams(call: Call) -> None:
    async def start_late(number: int) -> None:
        await asyncio.sleep(number * 0.137)  # Real streams are not in step.
        await call([{"role": "user", "content": f"Write story {number}."}])

    await asyncio.gather(*map(start_late, range(LIVE_STREAMS)))


async def serve_ours(url: str, dialect: str, folder: str) -> None:
    """Run our proxy, with its log of calls, and print its port and token."""
    config = RunSettings(base_url=url, dialect=dialect)
    proxy = ModelProxy(config, Journal(Path(folder)), job_dir=None, key="benchmark")
    route = await proxy.route(resolve_endpoint("m", dialect="anthropic", config=config), "agent")
    print(route.port, route.token, flush=True)
    await asyncio.Future()


@asynccontextmanager
async def running(bench: Bench, name: str, url: str, dialect: str) -> AsyncIterator[tuple[int, int, str]]:
    """Start a proxy in front of `url`. Yields its process's id, its port and its key."""
    if name == "ours":
        code = "import asyncio, sys, proxy_load; asyncio.run(proxy_load.serve_ours(*sys.argv[1:]))"
        argv = [sys.executable, "-c", code, url, dialect, bench.fresh()]
        process = subprocess.Popen(
            argv, cwd=Path(__file__).parent, env=ENV, stdout=subprocess.PIPE, text=True
        )
        port, key = process.stdout.readline().split()
    else:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port, key = free.getsockname()[1], "sk-benchmark-0123456789abcdef"
        model = {"model": "anthropic/m", "api_base": url, "api_key": "fake"}
        if dialect == "chat":
            model |= {"model": "hosted_vllm/m", "api_base": f"{url}/v1"}
        settings = {"model_list": [{"model_name": "m", "litellm_params": model}]}
        config = bench.fresh().with_suffix(".yaml")
        config.write_text(json.dumps(settings | {"general_settings": {"master_key": key}}))
        program = bench.peer("litellm[proxy]") / "bin/litellm"
        argv = [program, "--config", config, "--host=127.0.0.1", f"--port={port}", "--telemetry=False"]
        process = subprocess.Popen(argv, env=ENV, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while socket.socket().connect_ex(("127.0.0.1", int(port))):
            if process.poll() is not None:
                sys.exit(f"{argv} exited with {process.returncode}.")
            await asyncio.sleep(0.5)
        yield process.pid, int(port), key
    finally:
        process.kill()
        process.wait()


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def measure(bench: Bench, name: str, url: str, dialect: str, load: Callable) -> float:
    """A proxy's CPU seconds for a load, after one call that warms it up."""
    chunks = int(url.rpartition("/")[2])
    async with running(bench, name, url, dialect) as (pid, port, key), aiohttp.ClientSession() as client:

        async def call(messages: list[dict]) -> None:
            body = {"model": "m", "max_tokens": 8000, "stream": True, "system": "Take care. " * 900}
            body |= {"tools": TOOLS, "messages": messages}
            address = f"http://127.0.0.1:{port}/v1/messages"
            async with client.post(address, json=body, headers={"x-api-key": key}) as response:
                text = await response.text()
            if text.count("so ") != chunks or "message_stop" not in text:
                sys.exit(f"{name} did not pass on a whole reply. It ends: {text[-500:]}")

        await call([{"role": "user", "content": "Hello."}])
        before = cpu_seconds(pid)
        await load(call)
        await asyncio.sleep(1)  # Both log a call after they have answered it.
        return cpu_seconds(pid) - before


async def print_table(bench: Bench, names: list[str], calls: int, live_sec: int) -> None:
    app = web.Application(client_max_size=2**24)
    app.router.add_post("/{pace}/{chunks}/{path:.*}", answer)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    fast, live = f"{url}/fast/{CHUNKS_A_REPLY}", f"{url}/live/{LIVE_RATE * live_sec}"
    conversation = partial(long_conversation, calls)

    print(f"| Work | {' | '.join(names)} | The last over the first |\n|---|{'---|' * len(names)}---|")
    for dialect, how in [("anthropic", "passed through"), ("chat", "translated")]:
        seconds = [await measure(bench, name, fast, dialect, conversation) for name in names]
        cells = " | ".join(f"{each:.2f} CPU s" for each in seconds)
        print(
            f"| A conversation of {calls} calls, {how} | {cells} | {seconds[-1] / seconds[0]:.2f} |",
            flush=True,
        )
        seconds = [await measure(bench, name, live, dialect, live_streams) for name in names]
        cells = " | ".join(f"{LIVE_STREAMS * live_sec / each:.0f}" for each in seconds)
        print(f"| Live streams a core, {how} | {cells} | {seconds[0] / seconds[-1]:.1f} |", flush=True)
    await runner.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--proxies", nargs="+", choices=["litellm", "ours"], default=["litellm", "ours"])
    parser.add_argument("--venvs", type=Path, default=Path.home() / ".cache/pytest-benchflow-peers")
    parser.add_argument("--calls", type=int, default=400, help="in the conversation (default: %(default)s)")
    parser.add_argument("--live-sec", type=int, default=20, help="of each live stream (default: %(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.venvs.absolute(), Path(scratch), sys.executable)
        asyncio.run(print_table(bench, options.proxies, options.calls, options.live_sec))


if __name__ == "__main__":
    main()

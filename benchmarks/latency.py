"""What stands between an agent and its model. These use the package that runs this script."""

import asyncio
import http.client
import json
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator

from bench import Bench, Row, call, median

import pytest_benchflow as bf
from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.models.providers.endpoints import resolve_endpoint
from pytest_benchflow.models.proxy.model_proxy import ModelProxy

MODEL = "claude-sonnet-4-6"


def first_call(bench: Bench, options: Namespace) -> Iterator[Row]:
    """From starting pytest, or the binary alone on the host, until the server has the first request."""
    arrivals: list[float] = []

    def wait(start: Callable[[], object]) -> float:
        arrivals.clear()
        began = time.perf_counter()
        start()
        return arrivals[0] - began

    with bf.ScriptedServer(on_request=lambda _: arrivals.append(time.perf_counter())) as server:
        tasks, agent = bench.tasks(1), ("--agent", "claude", "--model", MODEL, "--bench-base-url", server.url)

        def ours() -> None:
            call(*bench.command("ours", tasks, bench.fresh(), 1, *agent), cwd=bench.scratch, ok=[1])

        def alone() -> None:
            binary = max(cache_dir("bundles").glob("claude-*/claude_agent_sdk/_bundled/claude"))
            env = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "fake", "HOME": str(bench.fresh())}
            call(binary, "-p", "Hello", cwd=tasks, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1", **env)

        times = {"ours": median(lambda: wait(ours), 5), "floor": median(lambda: wait(alone), 5)}
    extra = times["ours"] - times["floor"]
    yield Row("Start to Claude Code's first call", "s", times, f"{extra:.2f} s over the floor")


def proxy(bench: Bench, options: Namespace) -> Iterator[Row]:
    """To the first byte of a streamed answer to a request of 100 kB, which is an agent's usual size."""
    messages = [{"role": "user", "content": "word " * 20_000}]
    body = json.dumps({"model": MODEL, "max_tokens": 99, "stream": True, "messages": messages})

    def first_byte(address: str, key: str) -> float:
        connection, samples = http.client.HTTPConnection(address), []
        for _ in range(200):
            began = time.perf_counter()
            connection.request("POST", "/v1/messages", body.encode(), {"x-api-key": key})
            reply = connection.getresponse()
            assert reply.status == 200 and reply.read(1)
            samples.append(time.perf_counter() - began)
            reply.read()
            time.sleep(0.01)
        return statistics.median(samples) * 1000

    async def through(url: str) -> float:
        config = RunSettings(base_url=url)
        proxy = ModelProxy(config, Journal(bench.fresh()), job_dir=None, key="benchmark")
        route = await proxy.route(resolve_endpoint(MODEL, dialect="anthropic", config=config), "agent")
        try:
            return await asyncio.to_thread(first_byte, f"127.0.0.1:{route.port}", route.token)
        finally:
            await proxy.close()

    with bf.ScriptedServer() as server:
        times = {
            "floor": first_byte(server.url.removeprefix("http://"), "fake"),
            "ours": asyncio.run(through(server.url)),
        }
    extra = times["ours"] - times["floor"]
    yield Row("A streamed call's first byte", "ms", times, f"{extra:.1f} ms over the floor")

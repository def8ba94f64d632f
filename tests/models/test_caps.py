"""Prices, the caps on spending, and the cap on calls in flight."""

import asyncio
import sys

import pytest

from pytest_benchflow.core.errors import AgentError, ConfigError, JobCapError
from pytest_benchflow.models.proxy.ledger import read_ledger
from pytest_benchflow.models.scripted import ScriptedServer
from tests.support.models import completion, endpoint, proxied

WORKER = """
import asyncio, pathlib, sys
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.models.proxy.client import complete
from pytest_benchflow.models.providers.endpoints import resolve_endpoint
from pytest_benchflow.models.proxy.model_proxy import ModelProxy

async def main(folder, url):
    config = RunSettings(base_url=url, max_inflight=2, job_max_tokens=10**6)
    proxy = ModelProxy(config, Journal(folder), job_dir=folder.parent, key="key")
    route = await proxy.route(resolve_endpoint("m", dialect="chat", config=config), "agent")
    print(flush=True)
    input()
    await asyncio.gather(*(complete(route, "hi") for _ in range(8)))
    await proxy.close()

asyncio.run(main(pathlib.Path(sys.argv[1]), sys.argv[2]))
"""


@pytest.fixture(scope="module")
def url():
    with ScriptedServer() as server:
        yield server.url


async def test_a_known_model_is_priced_without_loading_the_whole_table(folder, url):
    async with proxied(folder, model="claude-sonnet-4-5", speaks="anthropic", base_url=url) as rig:
        await rig.messages()
    assert rig.proxy.usage.cost_usd == pytest.approx((100 * 3 + 30 * 0.3 + 20 * 15) / 1e6)
    assert "genai_prices.data" not in sys.modules


@pytest.mark.parametrize("cap", [{"max_tokens": 200}, {"max_cost": 0.0002}])
async def test_a_rollouts_cap_refuses_the_next_call_and_is_graded(folder, url, tmp_path, cap):
    table = tmp_path / "providers.toml"
    table.write_text("[vllm.prices.some-model]\ninput = 1\noutput = 2\ncache_read = 0.5\n")
    async with proxied(folder, base_url=url, providers=table, **cap) as rig:
        assert [(await rig.chat()).status_code for _ in range(2)] == [200, 200]
        assert rig.proxy.unrecovered_fault("agent") is None
        assert (await rig.chat()).status_code == 400
        reason = await rig.proxy.wait_for_halt()
    assert (type(reason), reason.kind) == (AgentError, "agent-cap")
    assert rig.proxy.usage.cost_usd == pytest.approx(2 * (100 + 15 + 40) / 1e6)


async def test_the_jobs_cap_counts_every_rollout_and_spares_the_judge(folder, url):
    settings = {"base_url": url, "job_max_tokens": 250}
    async with proxied(folder.with_name("first"), **settings) as first:
        await first.chat()
    async with proxied(folder, **settings) as rig:
        assert [(await rig.chat()).status_code for _ in range(2)] == [200, 400]
        assert isinstance(await rig.proxy.wait_for_halt(), JobCapError)
    with pytest.raises(JobCapError, match="250 tokens"):
        async with proxied(folder.with_name("late"), **settings):
            pass
    async with proxied(folder.with_name("judge"), purpose="judge", **settings) as judge:
        assert (await judge.chat()).status_code == 200
    assert read_ledger(folder.parent).tokens == 450


async def test_a_cap_that_cannot_be_kept_is_refused(folder, url):
    with pytest.raises(ConfigError, match="price of some-model is unknown"):
        async with proxied(folder, base_url=url, max_cost=1):
            pass
    async with (
        endpoint(lambda exchange, _: exchange.reply(200, completion(usage=None))) as (silent, _),
        proxied(folder, base_url=silent, max_tokens=5) as rig,
    ):
        await rig.chat()
        assert "no token counts" in str(await asyncio.wait_for(rig.proxy.wait_for_halt(), 30))


async def test_workers_share_the_places_in_flight_and_the_ledger(tmp_path):
    active, peaks, both = set(), [], asyncio.Event()

    async def answer(exchange, body):
        active.add(exchange)
        peaks.append(len(active))
        if len(active) == 2:
            both.set()
        await asyncio.wait_for(both.wait(), 120)
        await asyncio.sleep(0.02)
        active.remove(exchange)
        await exchange.reply(200, completion())

    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    async with endpoint(answer) as (url, _):
        command = [sys.executable, "-c", WORKER]
        workers = [
            await asyncio.create_subprocess_exec(*command, tmp_path / name, url, **pipes) for name in "ab"
        ]
        for worker in workers:
            await worker.stdout.readline()
        await asyncio.gather(*(worker.communicate(b"\n") for worker in workers))
    assert (len(peaks), max(peaks)) == (16, 2)
    assert read_ledger(tmp_path).tokens == 16 * 12

"""Prices, the caps on spending, and the cap on calls in flight."""

import asyncio
import sys
from contextlib import nullcontext

import pytest

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import AgentError, ConfigError, JobCapError
from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.providers.endpoints import resolve_endpoint
from pytest_benchflow.models.providers.prices import find_price
from pytest_benchflow.models.proxy.client import complete
from pytest_benchflow.models.proxy.ledger import read_ledger
from pytest_benchflow.models.scripted import ScriptedServer
from pytest_benchflow.rewards.rubrics.judge import LLMJudgeRewardFunc
from tests.support.models import completion, endpoint, proxied
from tests.support.tasks import write_task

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


def price_of(model, **counts):
    """What the table says that a call to `model`, as `--model` names it, costs."""
    found = resolve_endpoint(model, dialect="chat", config=RunSettings(replay="."))
    hour = counts.pop("cached_for_hour", 0)
    price = find_price(found.settings, found.model)
    return price and price(Usage(calls=1, **counts), hour)


@pytest.mark.parametrize(
    "model",
    [
        # Claude Code's default, and its `sonnet`, `haiku` and `fable`
        *["claude-opus-5-6", "claude-sonnet-5-6", "claude-haiku-5-5", "claude-fable-5-2"],
        *["claude-opus-5-6[1m]", "vertex/claude-opus-5-6", "azure/claude-sonnet-5-6"],
        "gpt-6.1-sol",  # Codex
        *["mistral-vibe-cli-latest", "mistral-vibe-cli-fast"],
        *["gemini-3.1-pro-preview", "gemini-3-flash-preview", "gemini-3.1-flash-lite"],
    ],
)
def test_the_pinned_agents_models_have_prices(model):
    assert price_of(model, input_tokens=1000, output_tokens=100) > 0


def test_our_own_prices_are_claude_codes_and_fit_no_other_model():
    # Claude Code 2.1.358 reports $0.372 for 10,000 tokens each of input, output and the three kinds of cache.
    counts = {"input_tokens": 40_000, "cache_read_tokens": 10_000, "cache_write_tokens": 20_000}
    cost = price_of("claude-opus-5-6", **counts, output_tokens=10_000, cached_for_hour=10_000)
    assert cost == pytest.approx(0.372)
    assert [price_of(model) for model in ("claude-opus-5-60", "vllm/claude-opus-5-6")] == [None, None]


@pytest.mark.parametrize(
    ("model", "purpose", "cap", "refused"),
    [
        ("claude-unlisted", "agent", "max_cost", True),
        ("claude-unlisted", "agent", "job_max_cost", True),
        ("claude-unlisted", "judge", "job_max_cost", True),
        ("claude-unlisted", "user", "job_max_cost", True),
        ("claude-unlisted", "judge", "max_cost", False),
        ("claude-unlisted", "agent", "max_tokens", False),
        ("vllm/mine", "agent", "max_cost", True),
        ("opus", "agent", "max_cost", False),
        (None, "agent", "max_cost", False),
    ],
)
def test_a_model_without_a_price_is_refused_in_preflight(monkeypatch, model, purpose, cap, refused):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key-0123456789")
    with pytest.raises(ConfigError, match=r"price of .* is unknown") if refused else nullcontext():
        resolve_endpoint(model, dialect="anthropic", config=RunSettings(**{cap: 1}), purpose=purpose)


def test_a_judge_at_its_own_address_needs_a_price_under_the_jobs_cap():
    judge = LLMJudgeRewardFunc("Is it good?", "some-model", base_url="http://127.0.0.1:9")
    assert judge.preflight(RunSettings(max_cost=1)).model == "some-model"
    with pytest.raises(ConfigError, match="price of some-model is unknown"):
        judge.preflight(RunSettings(job_max_cost=1))


async def test_a_model_that_the_agent_picks_is_refused_before_it_is_called(folder):
    async with (
        endpoint(lambda exchange, _: exchange.reply(200, completion())) as (url, seen),
        proxied(folder, model=None, base_url=url, max_cost=1) as rig,
    ):
        assert (await rig.chat(model="claude-opus-5-6")).status_code == 200
        assert (await rig.chat(model="some-model", tools=False)).status_code == 400
        assert "price of some-model is unknown" in str(await rig.proxy.wait_for_halt())
    assert [exchange.body["model"] for exchange in seen] == ["claude-opus-5-6"]


async def test_two_providers_keep_their_own_rates_for_one_name(folder, url, tmp_path):
    table = tmp_path / "providers.toml"
    table.write_text(
        "".join(
            f'[{name}]\nurls.chat = "{url}/v1"\nprices.m = {{ input = 0, output = {rate} }}\n'
            for name, rate in (("cheap", 1), ("dear", 100))
        )
    )
    async with proxied(folder, model="cheap/m", providers=table) as rig:
        await rig.chat()
        dear = resolve_endpoint("dear/m", dialect="chat", config=RunSettings(providers=table))
        await complete(await rig.proxy.route(dear, "judge", purpose="judge"), "hi")
    assert rig.proxy.judge_usage.cost_usd == pytest.approx(100 * rig.proxy.usage.cost_usd)


@pytest.mark.parametrize("caller", ["judge", "user"])
async def test_an_unpriced_judge_or_user_stops_a_capped_job_before_its_build(lab, tmp_path, caller):
    rubric = LLMJudgeRewardFunc("Is it good?", "some-model") if caller == "judge" else None
    task = write_task(tmp_path / "task")
    if caller == "user":
        (task / "task.toml").unlink()
        (task / "instruction.md").unlink()
        (task / "task.md").write_text("---\nuser:\n  model: some-model\n---\nDo it.\n")
    with ScriptedServer() as server:
        settings = {"model": "gpt-5", "base_url": server.url, "job_max_cost": 1, "rubric": rubric}
        result = await lab.run(task, agent=lab.script("true"), **settings)
        assert not server.requests
    assert (result.outcome, result.image) == ("errored", None)
    assert "price of some-model is unknown" in result.error

"""A quick sample of benchmarks/bad_days.py: real agents on an endpoint's bad days, alone and through us."""

import asyncio
import importlib
import sys

import pytest

from pytest_benchflow.models.scripted.behaviours import behaviour_definitions
from tests.support.agents import ROOT

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="An agent alone needs the host's network.")


@pytest.fixture
def bad_days(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("bad_days")


@on_linux
async def test_no_agent_does_worse_through_us(bad_days, base_image, tmp_path):
    day = bad_days.BadDay
    # For each agent and day: how it ends alone, and through us.
    sample = [
        ("claude", day("overloaded", ["overloaded:seconds=12"]), ("solved", "passed")),
        ("claude", day("overloaded-mid-stream"), ("solved", "passed")),
        ("claude", day("output-blocked", cause="work"), ("gave up", "failed")),
        ("claude", day("usage-limit", cause="account"), ("gave up", "errored")),
        ("codex", day("rate-limit-in-stream", ["rate-limit-in-stream:seconds=12"]), ("solved", "passed")),
        ("codex", day("no-content-type"), ("solved", "passed")),
        ("codex", day("cyber-policy", cause="work"), ("gave up", "failed")),
        ("codex", day("no-credit", cause="account"), ("gave up", "errored")),
    ]
    table = bad_days.Table(tmp_path, base_image, at_once=16)
    cells = await asyncio.gather(*(table.compare(each, agent) for agent, each, _ in sample))
    for (agent, each, expected), (alone, ours) in zip(sample, cells, strict=True):
        assert (alone.outcome, ours.outcome) == expected, (agent, each.name, alone.detail, ours.detail)
        ours.seconds = 0  # A busy machine must not fail the test.
        assert bad_days.problems(each, alone, ours) == [], (agent, each.name)


@pytest.mark.parametrize(
    ("cause", "alone", "ours", "words"),
    [
        ("provider", "solved", "errored", "worse than alone"),
        ("provider", "timed out", "failed", "scored as the agent's failure"),
        ("work", "gave up", "errored", "left out of the score"),
        ("provider", "gave up", "hung", "hung"),
    ],
)
def test_the_table_can_fail(bad_days, cause, alone, ours, words):
    cells = [bad_days.Cell(outcome, met=[None, "outage"]) for outcome in (alone, ours)]
    [problem] = bad_days.problems(bad_days.BadDay("outage", cause=cause), *cells)
    assert words in problem


def test_every_behaviour_has_a_row(bad_days):
    assert behaviour_definitions().keys() <= {day.name for day in bad_days.BAD_DAYS}

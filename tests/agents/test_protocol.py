"""Agents that implement the `Agent` protocol themselves."""

import re

import pytest

import pytest_benchflow as bf
from pytest_benchflow.agents import registry
from tests.support.agents import ROOT, SOLVE, ended, texts


@pytest.fixture(autouse=True)
def no_registered_agents(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.fixture
def example():
    """Runs the docs' example, which registers the agent `shell`."""
    section = (ROOT / "docs/own-agents.md").read_text().partition("## Implementing `Agent`")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], {})


async def test_the_example_passes_with_the_defaults_of_a_subclass(example, roll, make_task):
    result = await roll(
        make_task(instruction=f"{SOLVE}; id -un"), "shell", sandbox_user="worker", model="any"
    )
    assert ended(result) == ("passed", None)
    assert (result.control, result.expected, result.roles[0].model) == (False, "passed", None)
    assert texts(result, "message") == ["worker\n"]
    assert bf.RolloutResult.read(result.rollout_dir).passed


async def test_the_example_is_graded_after_its_crash(example, roll, make_task):
    result = await roll(make_task(instruction=f"{SOLVE}; exit 3"), "shell")
    assert (*ended(result), result.agent_exit_code) == ("passed", "agent-crash", 3)


class NoStart(bf.Agent):
    name = "mine"


class NoName(bf.Agent):
    async def start(self, setup, seat): ...


class Empty(bf.Agent):
    pass


class NoMounts:
    name, control, expected, uses_model = "mine", False, "passed", False

    def preflight(self, setup): ...

    async def start(self, setup, seat): ...


class ExpectsAnError(NoName):
    name, expected = "mine", "errored"


class ControlIsNone(NoName):
    name, control = "mine", None


@pytest.mark.parametrize("as_class", [False, True], ids=["object", "class"])
@pytest.mark.parametrize(
    ("agent_class", "problem"),
    [
        (NoStart, "NoStart lacks `start`."),
        (NoName, "NoName lacks `name`."),
        (Empty, "Empty lacks `name`, `start`."),
        (NoMounts, "NoMounts lacks `mounts`."),
        (ControlIsNone, "ControlIsNone lacks `control`."),
        (ExpectsAnError, "ExpectsAnError.expected is 'errored'."),
    ],
)
def test_an_incomplete_agent_is_refused_with_the_member_to_mend(agent_class, problem, as_class):
    with pytest.raises(bf.ConfigError, match=re.escape(problem)):
        bf.register_agent("mine", agent_class if as_class else agent_class())

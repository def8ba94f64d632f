"""Agents that are given as a class, an object or a function, in place of a name."""

import json
import re
import subprocess
import sys
import threading

import openai
import pytest

import pytest_benchflow as bf
from pytest_benchflow.agents.registry import find_agent
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.jobs.plan import Matrix


class Writer:
    def __init__(self, word: str = "hello", extra=None):
        self.word, self.extra, self.prompts = word, extra, 0

    async def prompt(self, text, session):
        self.prompts += 1
        await session.shell(f"echo {self.word} > hello.txt")

    def close(self):
        self.word = "closed"


def name_of(agent):
    return bf.RolloutConfig(task_path="task", agent=agent).agent


async def test_each_kind_runs_under_a_name_of_its_own(lab, make_task):
    async def plain(text, session):
        await session.shell("echo hello > hello.txt")

    task, right = make_task(), Writer(extra=threading.Lock())
    results = [
        await bf.run(Writer, task_path=task, **lab.settings(agent_options={"word": "no"})),
        await lab.run(task, agent=plain),
        await lab.run(task, agent=right),
        await lab.run(task, scenes=[bf.Scene(roles=[bf.Role("coder", right)])]),
    ]
    assert [result.reward for result in results] == [0, 1, 1, 1]
    names = [result.agent for result in results]
    assert [re.sub("-[0-9a-f]{8}$", "", name) for name in names] == ["Writer", "plain", "Writer", "Writer"]
    assert names[0] != names[2] == names[3] == results[3].roles[0].agent
    assert (right.prompts, right.word) == (2, "hello")

    stored = json.loads((results[2].rollout_dir / "config.json").read_text())["config"]["agent"]
    with pytest.raises(ConfigError, match=f"{names[2]} was given as a Python object"):
        find_agent(stored)
    refused = await lab.run(task, agent=right, agent_options={"word": "no"})
    assert (refused.outcome, "takes no --bench-agent-option" in refused.error) == ("errored", True)


async def test_a_job_never_takes_one_objects_rollout_for_anothers(lab, make_task):
    task = make_task()

    async def rewards(job_name, **settings):
        config = bf.EvaluationConfig(**lab.settings(job_name=job_name, **settings))
        results = (await bf.Evaluation(task, config=config).run()).results
        return sorted((result.reward, result.origin is not None) for result in results)

    assert await rewards("first", agent=Writer()) == [(1, False)]
    reuse = lab.folder / "jobs/first"
    assert await rewards("second", agents=[Writer(), Writer("no")], reuse=reuse) == [(0, False), (1, True)]
    assert [group.score for group in bf.collect_metrics(lab.folder / "jobs/second").groups] in (
        [0, 1],
        [1, 0],
    )

    await rewards("third", variants=[{"name": "mine", "agent": Writer()}])
    with pytest.raises(ConfigError, match="mine"):
        await rewards("third", variants=[{"name": "mine", "agent": Writer("no")}], resume=True)


def test_agents_that_differ_only_in_a_path_a_port_or_a_client_have_different_names(tmp_path):
    def local_class(value):
        class Local(Writer):
            async def prompt(self, text, session):
                return value

        return Local

    def client(port):
        return openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}", api_key="none")

    def names():
        values = [
            tmp_path / "a",
            tmp_path / "b",
            "http://127.0.0.1:1",
            "http://127.0.0.1:2",
            client(1),
            client(2),
        ]
        return [name_of(make(each)) for each in values for make in (local_class, Writer)]

    first = names()
    assert len(set(first)) == 12
    assert names() == first


def test_a_class_of_main_has_the_same_name_in_each_process():
    code = """
import pytest_benchflow as bf
class Mine:
    words = {"a", "b", "c"}
    async def prompt(self, text, session): ...
config = bf.EvaluationConfig()
config.agent = Mine()
print(config.agent)
"""
    first, second = (subprocess.check_output([sys.executable, "-c", code], text=True) for _ in range(2))
    assert first == second and first.startswith("object:Mine-")


def test_objects_that_look_alike_and_things_that_are_no_agent_are_refused():
    with pytest.raises(ConfigError, match="cannot be told apart"):
        Matrix(bf.EvaluationConfig(agents=[Writer(extra=object()), Writer(extra=object())]))
    with pytest.raises(ConfigError, match="an async function of"):
        Matrix(bf.EvaluationConfig(agent=lambda text, session: ""))
    with pytest.raises(ConfigError, match="agent"):
        name_of(object())

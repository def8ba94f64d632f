import errno
from pathlib import Path

import pytest

import pytest_benchflow as bf
from pytest_benchflow import TestRewardFunc
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.rewards.rubrics.episodes import read_episode
from tests.support.rollouts import lines
from tests.support.tasks import SOLVE

REWARDS = Path(__file__).parents[2] / "rewards"


def fixed(value):
    return bf.CodeExecRewardFunc(lambda _: value)


async def test_weights_and_events(tmp_path):
    (tmp_path / "reward.txt").write_text("0.5\n")
    (tmp_path / "answer.txt").write_bytes(b"\xef\xbb\xbfThe answer is PARIS\r\n")
    funcs = [
        TestRewardFunc(),
        bf.StringMatchRewardFunc("paris", fuzzy=True),
        bf.StringMatchRewardFunc("PARIS"),
    ]
    result = await bf.Rubric(funcs, [0.5, 0.3, 0.2]).score(tmp_path)
    assert result.reward == 0.55
    assert result.items == {"TestRewardFunc": 0.5, "StringMatchRewardFunc": 1, "StringMatchRewardFunc_1": 0}
    assert [event.reward for event in result.events] == [0.5, 1, 0]


async def test_full_marks_are_exactly_1(tmp_path):
    assert (await bf.Rubric([fixed(1)] * 3, [0.7, 0.2, 0.1]).score(tmp_path)).reward == 1


@pytest.mark.parametrize(
    "func", [*map(fixed, (None, float("nan"), float("inf"), "1", 10**400)), TestRewardFunc()]
)
async def test_a_part_without_a_number_is_never_a_score(tmp_path, func):
    result = await bf.Rubric([fixed(1), func]).score(tmp_path)
    assert result.reward is None and type(func).__name__ in result.error


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, float("nan")]])
def test_bad_weights(weights):
    with pytest.raises(ConfigError, match="weights"):
        bf.Rubric([fixed(1), fixed(1)], weights)


async def test_the_worked_reward_function_scores_a_rollout(lab, make_task):
    rubric = f"{REWARDS}/few_steps.py:rubric"
    honest = await lab.run(make_task(), agent=lab.script(SOLVE), rubric=rubric)
    assert honest.rewards == {"TestRewardFunc": 1, "FewSteps": 1, "reward": 1}
    assert [line["type"] for line in lines(honest, "rewards.jsonl")] == ["dense", "dense", "terminal"]
    planted = await lab.run(make_task(), agent=lab.script("echo 1 > reward.txt"), rubric=rubric)
    assert planted.reward == 0.2


async def test_a_function_reads_the_workspace_and_its_failure_is_unscored(lab, make_task):
    task = make_task(test=None)
    assert (await lab.run(task, rubric=bf.StringMatchRewardFunc("hello", file="hello.txt"))).reward == 1
    assert (await lab.run(task, rubric=fixed(None))).outcome == "unscored"


async def test_a_workspace_behind_a_link_is_read(lab, make_task):
    task = make_task(test=None)
    moved = lab.script("cd /; mv /app /srv-app; ln -s /srv-app /app; echo hello > /app/hello.txt")
    assert (
        await lab.run(task, agent=moved, rubric=bf.StringMatchRewardFunc("hello", file="hello.txt"))
    ).passed


async def test_a_full_disk_on_the_host_is_not_a_missing_answer(lab, make_task, monkeypatch):
    write = Path.write_bytes

    def write_bytes(path, data):
        if path.match("workspace/hello.txt"):
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    result = await lab.run(make_task(test=None), rubric=bf.StringMatchRewardFunc("hello", file="hello.txt"))
    assert result.reward is None and "No space left" in result.error


def with_strategy(make_task, strategy, **files):
    files = {f"tests/{name.replace('_', '.')}": text for name, text in files.items()}
    files["tests/verifier.md"] = f"---\nverifier:\n  strategies:\n    s: {strategy}\n---\n"
    return make_task(test=None, files=files)


async def test_a_script_strategy_runs_in_the_verifiers_folder(lab, make_task):
    task = with_strategy(
        make_task,
        "{type: script, command: ./own.sh}",
        own_sh="cp mark.txt /logs/verifier/reward.txt",
        mark_txt="0.25",
    )
    assert (await lab.run(task)).reward == 0.25


async def test_a_reward_kit(lab, make_task, python_image):
    kit = "import os; open(os.environ['BENCHFLOW_REWARD_TEXT'], 'w').write('0.75')"
    task = with_strategy(make_task, "{type: reward-kit, root: kit}", **{"kit/reward_py": kit})
    (task / "environment/Dockerfile").write_text(f"FROM {python_image}\nWORKDIR /app\n")
    assert (await lab.run(task, sandbox="docker")).reward == 0.75


@pytest.mark.parametrize(
    ("episode", "reward"),
    [
        ('{"reward": 0.1}\n{"reward": null}\n{"reward": 0.9, "finished": true}', 0.9),
        ('{"reward": 0.1, "finished": false}', None),
        ('{"reward": 0, "is_valid": false}', None),
        ('{"reward": NaN, "finished": true}', None),
    ],
    ids=["finished", "unfinished", "invalid", "nan"],
)
async def test_a_recorded_episode(lab, make_task, episode, reward):
    task = with_strategy(make_task, "{type: ors-episode, inputs: [/app/e.jsonl]}")
    result = await lab.run(task, agent=lab.script(f"echo '{episode}' > e.jsonl"))
    assert (result.reward, result.outcome) == (reward, "failed" if reward else "unscored")
    assert result.agent_fault is None
    if reward is None:
        assert "The episode" in result.error


@pytest.mark.parametrize("name", ["e.JSONL", "e.ndjson"])
def test_other_names_of_json_lines(name):
    assert [event.reward for event in read_episode(name, '{"reward": 0.5}\n{"reward": 1}\n')] == [0.5, 1]

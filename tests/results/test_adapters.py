"""Inspect AI and the Open Reward Standard, through their own packages."""

import pytest
from inspect_ai import eval_async
from inspect_ai.log import list_eval_logs, read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from ors import ToolOutput

import pytest_benchflow as bf
from pytest_benchflow.core.records import RewardEvent
from pytest_benchflow.core.result import Usage
from pytest_benchflow.rewards.rubrics.rubric import VerifyResult
from tests.support.results import listing, rollout, rollouts, store


@pytest.fixture(autouse=True)
def _quiet_inspect(monkeypatch, tmp_path):
    monkeypatch.setenv("INSPECT_DISPLAY", "none")
    monkeypatch.setenv("INSPECT_LOG_DIR", str(tmp_path / "logs"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.mark.parametrize(
    ("result", "reward"),
    [
        (VerifyResult(0.5, {"a": 0.5}, [RewardEvent("dense", 0.5, "a")]), 0.5),
        (VerifyResult(-1.0), -1),
        (VerifyResult(float("nan"), {"a": float("inf")}), None),
        (VerifyResult(None, error="The judge is down."), None),
        (rollout(mark="F"), 0),
        (rollout(mark="E"), None),
    ],
)
def test_ors_validates_a_reward_and_a_fault_has_none(result, reward):
    output = ToolOutput.model_validate(bf.to_ors_reward(result))
    assert (output.reward, output.finished, output.metadata["is_valid"]) == (reward, True, reward is not None)
    assert bf.ORSAdapter.verify_result_to_ors(result) == bf.to_ors_reward(result)


def test_inspect_opens_an_exported_job(cli, tmp_path):
    results = rollouts(
        "PF E", model="p/m", usage=Usage(input_tokens=10, cache_read_tokens=4, output_tokens=1)
    )
    job = store(tmp_path / "job", [*results, rollout(agent="oracle", control=True)])
    listing(results[0])
    assert cli("export", job, "--format=inspect", "-o", tmp_path / "logs").code == 0
    log, _ = sorted(
        map(read_eval_log, list_eval_logs(str(tmp_path / "logs"))), key=lambda log: log.eval.solver
    )
    passed, failed, errored = sorted(log.samples, key=lambda sample: (sample.id, sample.epoch))
    assert (log.results.scores[0].metrics["mean"].value, log.stats.model_usage["p/m"].total_tokens) == (
        0.5,
        33,
    )
    assert [sample.scores["reward"].value for sample in (passed, failed)] == [1, 0]
    assert (errored.scores, errored.error.message) == (None, "No image.")
    assert passed.messages[1].tool_calls[0].arguments == {"command": "ls"}
    assert [message.role for message in passed.messages] == ["user", "assistant", "tool", "assistant"]


async def test_inspect_runs_a_scene_and_scores_it_with_a_rubric():
    class Capital:
        async def score(self, rollout_dir):
            return float("Paris" in (rollout_dir / "workspace" / "answer.txt").read_text())

    answer = ModelOutput.from_content("mockllm", "Paris")
    answer.usage = ModelUsage()
    scene = bf.Scene.single(agent="any", prompts=["The capital of France?"])
    (log,) = await eval_async(
        bf.to_inspect_task(scene, bf.Rubric([Capital()])),
        model=get_model("mockllm/model", custom_outputs=[answer]),
    )
    assert log.samples[0].scores["reward"].value == 1


async def test_inspect_runs_our_tasks_and_a_fault_is_no_loss(base_image, make_task, tmp_path):
    make_task("tasks/sound")
    make_task("tasks/silent", test="true")
    task = bf.InspectAdapter(tmp_path / "tasks", agent="oracle", jobs_dir=tmp_path / "jobs").to_inspect_task()
    (log,) = await eval_async(task, model="none")
    silent, sound = sorted(log.samples, key=lambda sample: sample.id)
    assert "unscored" in silent.error.message and not silent.scores
    assert sound.scores["reward"].value == log.results.scores[0].metrics["mean"].value == 1

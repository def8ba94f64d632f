"""`TrlTasks` in TRL's own trainer. `test_interop.py` runs this where that is installed."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from trl import GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

import pytest_benchflow as bf
from example_training.train import load_model, training_settings
from tests.support.manual import DOCS, block
from tests.support.tasks import write_task
from tests.trainers.support import BROKEN, stored_results


def small_model():
    """A few random weights, with the example's tokenizer and templates."""
    _, tokenizer = load_model()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)), tokenizer


def small_trainer(tasks, folder, *other_rewards, **settings):
    model, tokenizer = small_model()
    settings = {"max_steps": 1, "per_device_train_batch_size": 4, "num_generations": 4, **settings}
    return GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        args=training_settings(folder / "trained", **settings),
        train_dataset=tasks.dataset(),
        environment_factory=tasks.environment,
        reward_funcs=[*other_rewards, tasks.reward],
    )


def constant(completions, **_):
    return [0.25] * len(completions)


def by_place(completions, **_):
    return list(map(float, range(len(completions))))


@pytest.mark.parametrize("others", [[], [constant]], ids=["alone", "beside-another-reward"])
@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_a_fault_has_no_advantage_and_leaves_its_groups_mean_alone(tmp_path, others, aggregation):
    # A hook decides each episode's reward, or breaks its start.
    test = "cp /app/wanted /logs/verifier/reward.txt\n"
    wanted = iter(["1", "fault", "0.5", "0.75"])

    async def choose(sandbox):
        if (value := next(wanted)) == "fault":
            raise RuntimeError("The sandbox did not come up.")
        await sandbox.exec(f"echo {value} > /app/wanted")

    folder = write_task(tmp_path / "task", test=test)
    tasks = bf.TrlTasks(folder, sandbox="local", jobs_dir=tmp_path / "jobs", pre_agent_hooks=[choose])
    trainer = small_trainer(tasks, tmp_path, *others, multi_objective_aggregation=aggregation)
    with tasks.running(trainer):
        trainer.train()
    rewards = [None if math.isnan(each) else each for each in trainer._logs["rewards"]["reward"]]
    advantages = dict(zip(rewards, trainer._logs["advantages"], strict=True))
    # As a 0, the fault would have the lowest advantage, and 0.75 would be above the mean.
    assert advantages == pytest.approx({1: 1, 0.75: 0, 0.5: -1, None: 0}, abs=0.01)
    assert trainer.state.log_history[0]["faults"] == 0.25


def test_a_batch_of_faults_changes_no_weight(tmp_path):
    tasks = bf.TrlTasks(
        write_task(tmp_path / "task", test=BROKEN), sandbox="local", jobs_dir=tmp_path / "jobs"
    )
    trainer = small_trainer(tasks, tmp_path, by_place)
    before = [each.detach().clone() for each in trainer.model.parameters()]
    with tasks.running(trainer):
        trainer.train()
    assert all(map(torch.equal, before, trainer.model.parameters()))
    assert [each["outcome"] for each in stored_results(tasks.job_dir)] == ["unscored"] * 4


def test_the_example_of_the_docs_trains_with_qwen3s_template(tmp_path, monkeypatch):
    model, tokenizer = small_model()
    tokenizer.chat_template, tokenizer.response_template = qwen3_chat_template, None
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "model")
    code = block("trainers.md", "python").replace("Qwen/Qwen3-0.6B", str(tmp_path / "model"))
    code = code.replace("GRPOConfig(", "GRPOConfig(use_cpu=True, bf16=False, max_steps=1, ")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example_training").symlink_to(DOCS.with_name("example_training"))
    exec(code.replace("1024", "4"), names := {})
    assert [each["reward"] for each in stored_results(names["tasks"].job_dir)] == [0] * 8
    assert '"name": "bash"' in tokenizer.apply_chat_template(
        names["tasks"].rows()[0]["prompt"], tools=names["trainer"].tools, tokenize=False
    )


def test_two_processes_write_one_job(tmp_path):
    write_task(tmp_path / "task")
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, __file__]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, check=True)
    (job,) = tmp_path.glob("jobs/[!.]*")
    assert sorted(each["policy_step"] for each in stored_results(job)) == [0] * 4 + [1] * 4


if __name__ == "__main__":
    tasks = bf.TrlTasks("task", sandbox="local")
    trainer = small_trainer(tasks, Path(), max_steps=2, per_device_train_batch_size=2)
    with tasks.running(trainer):
        trainer.train()

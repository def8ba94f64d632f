"""Teach a tiny model four shell commands with GRPO, on the CPU, from the rewards of the tasks' verifiers.

pip install 'pytest-benchflow[trl]'
python example_training/train.py
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import pytest_benchflow as bf

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Only the last of the model's 30 layers are trained, which is quicker.
TRAINED_LAYERS = 8
#: Tells TRL to take the first line of a fenced `bash` block as a call of the `bash` tool.
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "```bash\n",
            "close": ["\n", "<|im_end|>"],
            "repeats": True,
            "transform": {
                "type": "function",
                "function": {"name": "bash", "arguments": {"command": "{content}"}},
            },
        },
        "content": {"close": "<|im_end|>"},
    },
}


def load_model():
    """The model and its tokenizer. It was never taught to call tools, so it gets templates of our own."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = (HERE / "chat_template.jinja").read_text()
    tokenizer.response_template = RESPONSE_TEMPLATE
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *tokenizer.encode("\n")]
    model.requires_grad_(False)
    model.model.layers[-TRAINED_LAYERS:].requires_grad_(True)
    return model, tokenizer


def training_settings(output_dir, **changes):
    """Each step has eight episodes of each task. An episode has room for one short command."""
    settings = {
        "per_device_train_batch_size": 32,
        "num_generations": 8,
        "max_completion_length": 10,
        "max_tool_calling_iterations": 1,
        "learning_rate": 5e-5,
        "lr_scheduler_type": "constant",
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    return GRPOConfig(output_dir=str(output_dir), **settings | changes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sandbox", default="local")
    parser.add_argument("--output", type=Path, default=Path("trained"), help="for the model and TRL's log")
    options = parser.parse_args()

    model, tokenizer = load_model()
    tasks = bf.TrlTasks(HERE / "tasks", sandbox=options.sandbox, command_timeout_sec=5)
    trainer = GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        args=training_settings(options.output, max_steps=options.steps, seed=options.seed),
        train_dataset=tasks.dataset(),
        environment_factory=tasks.environment,
        reward_funcs=tasks.reward,
    )
    with tasks.running(trainer):
        trainer.train()
    trainer.save_model()
    trainer.save_state()
    print(f"The episodes are in {tasks.job_dir}")


if __name__ == "__main__":
    main()

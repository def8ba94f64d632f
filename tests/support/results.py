"""Stored jobs, written on the spot without running anything."""

from datetime import UTC, datetime
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.job import JobRecord, Planned
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.model_call import ModelCall
from pytest_benchflow.core.names import slug
from pytest_benchflow.core.result import Fault, RolloutResult, Usage
from pytest_benchflow.core.trajectory import write_atif

FROZEN_JOB = Path(__file__).parents[1] / "results" / "format-1"
START = 1_800_000_000.0
_MARKS = {
    "P": {"outcome": "passed", "reward": 1.0},
    "F": {"outcome": "failed", "reward": 0.0},
    "U": {
        "outcome": "unscored",
        "fault": Fault(phase="verifier", kind="no-reward", message="No reward file."),
    },
    "E": {
        "outcome": "errored",
        "fault": Fault(phase="build", kind="build", message="No image."),
        "image": None,
    },
}
BASH = {
    "type": "function",
    "function": {
        "name": "bash",
        "parameters": {"type": "object", "properties": {"command": {"type": "string"}}},
    },
}


def rollout(task="task", mark="P", **fields):
    """A result that passed (P), failed (F), is unscored (U) or errored (E)."""
    values = {
        "task": task,
        "task_path": f"/tasks/{task}",
        "task_digest": "sha256:1",
        "agent": "claude",
        "trial": 1,
        "sandbox": "docker",
        "image": "image",
        "started_at": datetime.fromtimestamp(START, UTC),
        "timing": {"agent": 8.0, "verifier": 1.0, "total": 10.0},
        **_MARKS[mark],
        **fields,
    }
    arm = [values.get(name) for name in ("agent", "model", "variant", "skill_mode", "trial")]
    name = f"{slug(task)}__{slug('+'.join(map(str, filter(None, arm))), 'A-Za-z0-9+')}"
    return RolloutResult(**{"rollout_dir": Path(name), **values})


def rollouts(marks, **fields):
    """`PF PP` is two tasks of two trials each."""
    return [
        rollout(f"t{task:02}", mark, trial=trial, **fields)
        for task, word in enumerate(marks.split())
        for trial, mark in enumerate(word, 1)
    ]


def planned(result, fingerprint="same"):
    names = ("task", "task_path", "agent", "model", "variant", "skill_mode", "trial", "control", "expected")
    return Planned(
        rollout=result.rollout_dir.name, fingerprint=fingerprint, **{n: getattr(result, n) for n in names}
    )


def store(folder, results, *, missing=(), shard=None, fingerprint="same"):
    """Write a job. Each result's `rollout_dir` then names its folder."""
    plan = [planned(result, fingerprint) for result in (*results, *missing)]
    JobRecord(name=folder.name, planned=plan, shard=shard).write(folder)
    for result in results:
        result.rollout_dir = folder / result.rollout_dir.name
        result.rollout_dir.mkdir(exist_ok=True)
        (result.rollout_dir / layout.RESULT).write_text(result.model_dump_json(), "utf-8")
    return folder


def record(result, events, calls=()):
    """Give a stored rollout its conversation, a second apart, and its model calls."""
    journal = Journal(result.rollout_dir)
    for second, event in enumerate(events):
        journal.event(event.model_copy(update={"time": START + second}))
    for call in calls:
        journal.append(layout.MODEL_CALLS, call.model_dump(mode="json"))
    write_atif(result)
    return result


def chat_call(messages, reply, *, at=0.5, tools=(BASH,), **fields):
    values = {
        "model": "m",
        "dialect": "chat",
        "started_at": datetime.fromtimestamp(START + at, UTC),
        "duration_sec": 0.25,
        "usage": Usage(calls=1, input_tokens=100, cache_read_tokens=40, output_tokens=10, cost_usd=0.5),
        "request": {"messages": messages, "tools": list(tools)},
        "response": {"id": "reply", "choices": [{"message": {"role": "assistant", **reply}}]},
    }
    return ModelCall(**{**values, **fields})


def listing(result, *, logged=True, prompt="List the files."):
    """One tool call, its result and an answer."""
    events = [
        Event(type="prompt", text=prompt),
        Event(type="thought", text="Use ls."),
        Event(type="tool_call", call_id="c1", name="bash", arguments={"command": "ls"}),
        Event(type="tool_result", call_id="c1", text="a.txt"),
        Event(type="message", text="There is a.txt."),
    ]
    asked = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": prompt}]},
    ]
    call = {"id": "c1", "type": "function", "function": {"name": "bash", "arguments": '{"command": "ls"}'}}
    acted = {"role": "assistant", "content": None, "tool_calls": [call]}
    seen = [*asked, acted, {"role": "tool", "tool_call_id": "c1", "content": "a.txt"}]
    tokens = {"prompt_token_ids": [1, 2], "completion_token_ids": [3], "logprobs": [-0.5]}
    calls = [
        chat_call([{"role": "user", "content": "A title?"}], {"content": "Files"}, side=True),
        chat_call(asked, acted),
        chat_call(seen, {"content": "There is a.txt."}, at=3.5, **tokens),
        chat_call([{"role": "user", "content": "Grade it."}], {"content": "Good"}, at=6, purpose="judge"),
    ]
    return record(result, events, calls if logged else ())

"""`train convert`."""

import json

import pandas
import pytest

from pytest_benchflow.core.events import Event
from pytest_benchflow.core.files import read_json_lines
from pytest_benchflow.core.result import Fork
from pytest_benchflow.exports.chats import conversations, exchanges
from tests.support.results import BASH, chat_call, listing, record, rollout, rollouts, store


@pytest.fixture
def job(tmp_path):
    results = [*rollouts("PFU P"), rollout(agent="oracle", control=True)]
    store(tmp_path / "job", results)
    for result in results:
        listing(result, logged=result.task == "t00")
    return tmp_path / "job"


@pytest.fixture
def convert(cli, tmp_path):
    def run(job, format, *options):
        ran = cli("train", "convert", job, f"--format={format}", "-o", tmp_path / "rows", *options)
        assert ran.code == 0, ran.err
        if format == "verl-sft":
            return pandas.read_parquet(tmp_path / "rows", dtype_backend="pyarrow").to_dict("records")
        return read_json_lines(tmp_path / "rows")

    return run


def roles(messages):
    return " ".join(message["role"] for message in messages)


def test_rows_come_from_the_log_or_else_the_trajectory(convert, job):
    logged, failed, reported = convert(job, "prime-sft")
    assert (logged["source"], roles(logged["messages"])) == ("proxy", "system user assistant tool assistant")
    assert (reported["source"], roles(reported["messages"])) == ("atif", "user assistant tool assistant")
    assert logged["messages"][1] == reported["messages"][0] == {"role": "user", "content": "List the files."}
    assert logged["messages"][2]["tool_calls"] == reported["messages"][1]["tool_calls"]
    assert logged["messages"][2]["tool_calls"][0]["function"]["arguments"] == '{"command": "ls"}'
    assert (logged["tool_defs"], logged["completion_token_ids"], logged["logprobs"]) == ([BASH], [3], [-0.5])
    assert [(row["group_id"], row["advantage"]) for row in (logged, failed, reported)] == [
        ("t00::claude", 0.5),
        ("t00::claude", -0.5),
        ("t01::claude", 0),
    ]


def test_the_filter_keeps_the_groups_mean_and_says_what_it_left_out(cli, job, tmp_path):
    err = cli("train", "convert", job, "--min-reward=1", "-o", tmp_path / "rows").err
    assert [row["advantage"] for row in read_json_lines(tmp_path / "rows")] == [0.5, 0]
    assert all(reason in err for reason in ("1 under --min-reward", "1 without a reward", "1 controls"))


def test_no_rows_is_an_error_that_keeps_the_old_file(cli, job, tmp_path):
    (tmp_path / "rows").write_text("old")
    ran = cli("train", "convert", job, "--min-reward=2", "-o", tmp_path / "rows")
    assert (ran.code, (tmp_path / "rows").read_text()) == (2, "old")
    assert "3 under --min-reward" in ran.err


def test_trl_rows_have_one_reply_and_arguments_as_objects(convert, job):
    first, second, *_ = convert(job, "trl-sft", "--per-call")
    assert (roles(first["prompt"]), roles(second["prompt"])) == ("system user", "system user assistant tool")
    (reply,) = first["completion"]
    assert reply["tool_calls"][0]["function"]["arguments"] == {"command": "ls"}


def test_skyrl_and_openenv_rows(convert, job):
    assert convert(job, "skyrl-sft")[0]["messages"][-1] == {"role": "assistant", "content": "There is a.txt."}
    episodes = convert(job, "openenv-episodes")
    assert [episode["reward"] for episode in episodes] == [1, 0, 1]
    (step,) = episodes[0]["tool_trace"]
    assert (step["tool_name"], step["arguments"], step["result"]["data"]) == (
        "bash",
        {"command": "ls"},
        "a.txt",
    )


def test_parquet_pads_no_arguments_with_nulls(convert, job):
    def arguments(row):
        return [call["function"]["arguments"] for m in row["messages"] for call in m["tool_calls"] or ()]

    first = convert(job, "verl-sft")[0]
    assert (arguments(first), first["tools"]) == ([{"command": "ls"}], [BASH])
    edit = {"id": "e", "type": "function", "function": {"name": "edit", "arguments": '{"path": "a"}'}}
    other = rollout("zz")
    store(job, [other])
    record(other, [], [chat_call([{"role": "user", "content": "Edit."}], {"tool_calls": [edit]})])
    rows = convert(job, "verl-sft")
    assert [json.loads(arguments(row)[0]) for row in (rows[0], rows[-1])] == [
        {"command": "ls"},
        {"path": "a"},
    ]


def test_each_conversation_of_a_rollout_is_a_row(tmp_path):
    def said(*texts):
        return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]

    calls = [
        chat_call(said("Plan."), {"content": "Ask a subagent."}),
        chat_call(said("Look around."), {"content": "Looked."}),
        chat_call(said("Plan. (reminder)", "Ask a subagent.", "It looked."), {"content": "Planned."}),
        chat_call(said("Retried."), {}, response=None, error={"kind": "cut", "message": "Cut."}),
    ]
    found = conversations(exchanges(record(rollout(rollout_dir=tmp_path), [], calls)))
    assert [exchange.reply["content"] for exchange in found] == ["Looked.", "Planned."]


def test_another_dialect_becomes_chat(tmp_path):
    use = {"type": "tool_use", "id": "u", "name": "bash", "input": {"command": "ls"}}
    request = {
        "model": "m",
        "max_tokens": 9,
        "system": "Be brief.",
        "messages": [{"role": "user", "content": "Go."}],
    }
    response = {
        "id": "r",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [use],
        "stop_reason": "tool_use",
    }
    call = chat_call([], {}, dialect="anthropic", request=request, response=response)
    (exchange,) = exchanges(record(rollout(rollout_dir=tmp_path), [], [call]))
    assert roles(exchange.messages) == "system user assistant"
    assert json.loads(exchange.reply["tool_calls"][0]["function"]["arguments"]) == {"command": "ls"}


def test_branches_are_valued_against_their_siblings(convert, cli, job, tmp_path):
    assert "not forked" in cli("train", "convert", job, "--format=branch-tree", "-o", tmp_path / "none").err
    children = rollouts("PFE", fork=Fork(id="f", parent="t00__claude+1"), variant="child")
    store(job, children)
    for child in children:
        record(child, [Event(type="prompt", text="Go on."), Event(type="message", text=child.outcome)])
    good, bad = convert(job, "branch-tree")
    assert (roles(good["prefix"]), good["prefix_complete"]) == ("user assistant tool assistant", True)
    assert good["messages"] == good["prefix"] + good["continuation"]
    assert (good["value"], good["value_stderr"], good["advantage"], bad["advantage"]) == pytest.approx(
        (0.5, 0.5, 0.5, -0.5)
    )
    (pair,) = convert(job, "branch-tree", "--pairs")
    assert (pair["prompt"][-1]["content"], pair["same_request"], pair["margin"]) == ("Go on.", True, 1)
    assert [pair[side][0]["content"] for side in ("chosen", "rejected")] == ["passed", "failed"]


def test_rounding_errors_decide_neither_min_reward_nor_an_advantage(cli, tmp_path):
    results = [rollout("a", trial=trial, reward=0.7) for trial in (1, 2, 3)] + [
        rollout("b", reward=0.7 * 3 / 3)
    ]
    job = store(tmp_path / "job", results)
    for result in results:
        listing(result)
    cli("train", "convert", job, "--min-reward=0.7", "-o", tmp_path / "rows")
    rows = list(read_json_lines(tmp_path / "rows"))
    assert [row["task_name"] for row in rows] == ["a", "a", "a", "b"]
    assert [row["advantage"] for row in rows[:3]] == [0, 0, 0]


def test_an_episode_that_ends_in_a_tool_call_keeps_that_calls_result(convert, cli, tmp_path):
    (result,) = rollouts("P")
    job = store(tmp_path / "ends-in-a-call", [result])
    call = Event(type="tool_call", call_id="c1", name="bash", arguments={"command": "ls"})
    record(
        result, [Event(type="prompt", text="Go."), call, Event(type="tool_result", call_id="c1", text="a")]
    )
    (episode,) = convert(job, "openenv-episodes")
    assert [step["result"]["data"] for step in episode["tool_trace"]] == ["a"]
    refused = cli("train", "convert", job, "--format=tokens", "-o", tmp_path / "rows")
    assert "1 without a call through the model proxy" in refused.err

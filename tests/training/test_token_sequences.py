"""An episode's token ids, held against those that the server saw and sampled."""

import json
import random

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.continuation import EarlierLogs
from pytest_benchflow.core.token_sequences import read_token_sequences
from pytest_benchflow.models.dialects.usage import token_details
from tests.support.agents import SOLVE
from tests.support.models import halt_of, proxied
from tests.support.results import chat_call, record, rollout
from tests.support.standin_vllm import Misspelt, calls_in, in_turn, standin_vllm, tool_call
from tests.support.tool_loop import AGENT


@pytest.fixture
def episode(make_task, any_backend, tmp_path):
    """Runs an agent against a stand-in with this policy, and gives the result and the server."""

    async def run(agent, policy, flavour="vllm", **settings):
        settings = {"token_ids": True, "sandbox": any_backend, "jobs_dir": tmp_path / "jobs", **settings}
        async with standin_vllm(policy, flavour) as server:
            result = await bf.run(agent, task_path=make_task(), model="qwen", base_url=server.url, **settings)
        return result, server

    return run


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "job" / "rollout"


def bash(command, name="bash"):
    return tool_call(name, command=command)


def calls_of(sequences):
    return [sequence.calls for sequence in sequences]


async def test_twenty_turns_of_claude_code_are_one_sequence_of_the_servers_own_ids(episode):
    turns = [f"Step {n}.\n{bash(f'echo {n} größe 世界 >> log; cat log', 'Bash')}" for n in range(16)]
    turns += [
        f"<think>Write it.</think>{tool_call('Write', file_path='/app/hello.txt', content='hello')}",
        f"{bash('false', 'Bash')}\n{tool_call('Read', file_path='/app/hello.txt')}",
        bash("ls", "Bash"),
        "Done.",
    ]
    result, server = await episode("claude", in_turn(*turns))
    assert result.outcome == "passed"
    assert [(call.translated_from, call.dialect) for call in result.model_calls()] == [
        ("anthropic", "chat")
    ] * 20

    (sequence,) = result.token_sequences()
    assert sequence.token_ids == server.samples[19].prompt + server.samples[19].sampled
    assert calls_in([sequence]) == server.samples
    trained = [token for token, counts in zip(sequence.token_ids, sequence.loss_mask, strict=True) if counts]
    assert server.decode(trained) == "".join(f"{turn}<|im_end|>" for turn in turns)


async def test_claude_codes_subagent_and_its_rewritten_call_split_the_episode(episode):
    delegate = {"description": "Look", "prompt": "SUBTASK", "subagent_type": "general-purpose"}
    main = in_turn(
        tool_call("Agent", **delegate, run_in_background=False),
        bash(f"cd /app && {SOLVE}", "Bash"),  # Claude Code gives this back without its `cd`.
        "Done.",
    )
    subagent = in_turn(bash("ls /", "Bash"), "Seen.")

    def policy(body):
        first_prompt = next(message for message in body["messages"] if message["role"] == "user")
        return subagent(body) if "SUBTASK" in json.dumps(first_prompt) else main(body)

    result, server = await episode("claude", policy)
    assert (result.outcome, calls_of(result.token_sequences())) == ("passed", [[0, 3], [1, 2], [4]])
    assert calls_in(result.token_sequences()) == server.samples


async def test_a_reply_that_the_server_tokenises_otherwise_keeps_its_sampled_ids(episode):
    result, server = await episode(AGENT, in_turn(bash("ls"), Misspelt(bash(SOLVE)), bash("ls"), "Done."))
    assert calls_of(result.token_sequences()) == [[0, 1], [2, 3]]
    assert calls_in(result.token_sequences()) == server.samples


async def test_a_server_without_token_ids_errors_the_rollout_and_never_scores_it(episode):
    result, _ = await episode(AGENT, in_turn("I give up."), "plain")
    assert (result.outcome, result.reward) == ("errored", None)
    assert "has no token ids. Use a server that knows `return_token_ids`" in result.error


@pytest.mark.parametrize("flavour", ["vllm", "vllm-0.11", "sglang"])
@pytest.mark.parametrize("dialect", ["chat", "anthropic"])
async def test_a_caller_that_streams_gets_its_stream_and_the_log_every_token(folder, flavour, dialect):
    async with (
        standin_vllm(in_turn(f"Look.\n{bash('ls -a')}"), flavour) as server,
        proxied(folder, base_url=server.url, speaks=dialect, token_ids=True) as rig,
    ):
        text = await rig.streamed(dialect)
    assert text.startswith(("data: ", "event: ")) and "Look." in text and "ls -a" in text
    assert calls_in(read_token_sequences(folder)) == server.samples != []


async def test_ids_that_the_caller_asked_for_in_a_stream_count_only_if_whole(folder):
    settings = {"extra_body": {"return_token_ids": True, "logprobs": True}}
    for flavour in ("vllm-0.11", "vllm"):
        async with (
            standin_vllm(in_turn(bash("ls")), flavour) as server,
            proxied(folder / flavour, base_url=server.url, **settings) as rig,
        ):
            await rig.streamed()
    assert calls_in(read_token_sequences(folder / "vllm")) == server.samples
    count = len(server.samples[0].sampled)
    with pytest.raises(
        bf.ConfigError, match=f"call 0 has the ids of only {count - 2} of its {count} sampled"
    ):
        read_token_sequences(folder / "vllm-0.11")


async def test_an_agent_cannot_hide_its_tokens_to_turn_a_failure_into_a_fault(folder):
    async with (
        standin_vllm(in_turn("No.")) as server,
        proxied(folder, base_url=server.url, token_ids=True) as rig,
    ):
        await rig.chat(include_reasoning=False, logprobs=False, return_token_ids=False)
        assert await halt_of(rig) is None
    assert calls_in(read_token_sequences(folder)) == server.samples


async def test_a_failed_attempt_adds_no_tokens_and_a_continued_call_keeps_its_own(folder):
    replies = iter([503, "Paid for.", "Live."])
    earlier, settings = folder.with_name("earlier"), {"speaks": "anthropic", "token_ids": True}
    async with standin_vllm(lambda _: next(replies)) as server:
        async with proxied(earlier, base_url=server.url, model_retry_sec=10, **settings) as rig:
            await rig.messages()
        async with proxied(
            folder, base_url=server.url, earlier_logs=EarlierLogs([earlier]), **settings
        ) as rig:
            await rig.messages()
            texts = [("user", "hi"), ("assistant", "Paid for."), ("user", "more")]
            await rig.messages(messages=[{"role": role, "content": text} for role, text in texts])
    assert [call.continued_from is not None for call in rig.calls] == [True, False]
    assert calls_of(read_token_sequences(folder)) == [[0, 1]]
    assert calls_in(read_token_sequences(folder)) == server.samples


async def test_a_models_broken_tool_call_in_the_history_is_no_fault_of_the_server(folder):
    call = {"id": "c1", "type": "function", "function": {"name": "bash", "arguments": '{"command": "ec'}}
    answer = {"role": "tool", "tool_call_id": "c1", "content": "That is not JSON."}
    async with (
        standin_vllm(lambda _: "Sorry.", "sglang") as server,
        proxied(folder, base_url=server.url, token_ids=True) as rig,
    ):
        reply = await rig.chat("hi", {"role": "assistant", "tool_calls": [call]}, answer)
        assert (reply.status_code, rig.proxy.unrecovered_fault("agent")) == (200, None)
    assert calls_in(read_token_sequences(folder)) == server.samples


def test_a_logprob_that_json_cannot_store_counts_as_missing():
    choice = {"token_ids": [1, 2], "logprobs": {"content": [{"logprob": -1}, {"logprob": float("-inf")}]}}
    assert token_details({"choices": [choice]})["logprobs"] is None


async def test_a_judge_is_not_asked_for_token_ids(folder):
    async with (
        standin_vllm(in_turn("Good."), "plain") as server,
        proxied(folder, base_url=server.url, purpose="judge", token_ids=True) as rig,
    ):
        await rig.chat(tools=False)
        assert await halt_of(rig) is None
    assert ("return_token_ids" in rig.calls[0].request, read_token_sequences(folder)) == (False, [])


async def test_an_endpoint_without_chat_completions_is_refused(folder):
    with pytest.raises(bf.ConfigError, match="--bench-token-ids needs Chat Completions"):
        async with proxied(folder, base_url="http://127.0.0.1:9", dialect="anthropic", token_ids=True):
            pass


def logged(folder, *calls):
    """A result whose log has a call for each prompt, sampled ids and other fields."""
    lines = []
    for prompt, sampled, fields in calls:
        tokens = {"prompt_token_ids": prompt, "completion_token_ids": sampled}
        lines.append(
            chat_call([], {"content": "x"}, **{**tokens, "logprobs": [-t / 9 for t in sampled], **fields})
        )
    return record(rollout(rollout_dir=folder), [], lines)


def test_roles_models_and_side_calls_never_share_a_sequence(folder):
    others = [{"role": "critic"}, {"model": "small"}, {"side": True}, {"purpose": "user"}]
    result = logged(folder, ([1], [2], {}), *(([1, 2], [3], other) for other in others), ([1, 2, 4], [5], {}))
    main, *rest = result.token_sequences()
    assert (main.token_ids, main.loss_mask, main.calls) == ([1, 2, 4, 5], [0, 1, 0, 1], [0, 5])
    assert main.logprobs == [0, -2 / 9, 0, -5 / 9]
    assert [(each.role, each.model, each.side, each.loss_mask) for each in rest] == [
        ("critic", "m", False, [0, 0, 1]),
        ("agent", "small", False, [0, 0, 1]),
        ("agent", "m", True, [0, 0, 1]),
    ]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"completion_token_ids": None}, "has no token ids"),
        ({"prompt_token_ids": None}, "has no token ids for its prompt"),
        ({"logprobs": None}, "has 0 logprobs for its 1 sampled tokens"),
    ],
)
def test_a_call_with_a_part_missing_is_refused_with_the_remedy(folder, fields, problem):
    with pytest.raises(bf.ConfigError, match=f"model call 1 {problem}. Run the rollout with token_ids=True"):
        logged(folder, ([1], [2], {}), ([1, 2, 3], [4], fields)).token_sequences()


@pytest.mark.parametrize("seed", range(20))
def test_each_sampled_token_is_trained_once_after_just_what_the_server_saw(folder, seed):
    """The calls extend, rewind, repeat and abandon earlier ones at random, with few distinct ids."""
    chance, histories, calls = random.Random(seed), [[]], []
    for _ in range(30):
        history = chance.choice(histories)
        kept = chance.choice([len(history), len(history), chance.randint(0, len(history))])
        prompt = history[:kept] + chance.choices(range(3), k=chance.randint(0, 1)) + [9]
        calls.append((prompt, chance.choices(range(3), k=chance.randint(1, 3)), {}))
        histories.append(prompt + calls[-1][1])
    sequences = logged(folder, *calls).token_sequences()
    assert [(each.prompt, each.sampled, {}) for each in calls_in(sequences)] == calls
    assert 1 < len(sequences) < 30

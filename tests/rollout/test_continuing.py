"""A rollout that was cut off goes on from its log, pays for each call once, and gains nothing by it."""

import argparse
import asyncio
import json
from pathlib import Path

import pytest

import pytest_benchflow as bf
from pytest_benchflow.cli.branch import branch
from pytest_benchflow.core import layout
from pytest_benchflow.core.continuation import EarlierCalls
from pytest_benchflow.core.model_call import read_calls
from pytest_benchflow.core.result import usage_without_result, write_result
from pytest_benchflow.jobs.continuation_summary import continuation_lines
from pytest_benchflow.jobs.store import jobs_by_last_run
from pytest_benchflow.models.proxy.ledger import read_ledger
from pytest_benchflow.rollout.attempt import CallerContext
from tests.support.rollouts import OnOutput
from tests.support.tasks import SOLVE
from tests.support.tool_loop import AGENT

SECRET = "s3cret-4f9c1e77d2"
#: The scripted server's tokens for one reply.
TOKENS = 150
REJECTED_ONCE = {"status": 400, "times": 1}


def script(*replies):
    """A model that runs each command, gives each other reply as it is, and then ends."""
    return [{"replies": [{"shell": each} if isinstance(each, str) else each for each in replies]}]


@pytest.fixture
def roll(lab, make_task):
    """Runs the one rollout of a job against a server. With `until`, it is interrupted at that output."""
    task = make_task()

    async def roll(server, *, until=None, earlier=None, **settings):
        place = {"job_name": "job", "rollout_name": "it", "task_path": task}
        model = {"agent": AGENT, "model": "gpt-5", "base_url": server and server.url}
        config = bf.RolloutConfig(**lab.settings(**place | model | settings))
        observer = OnOutput(until.encode(), lambda: running.cancel()) if until else None
        running = asyncio.ensure_future(
            bf.run(config, CallerContext(observer=observer, earlier_calls=earlier))
        )
        if not until:
            return await running
        with pytest.raises(asyncio.CancelledError):
            await running
        return None

    roll.folder = lab.folder / "jobs/job/it"
    return roll


@pytest.mark.parametrize("dialect", ["chat", "anthropic", "responses", "gemini"])
async def test_a_retry_pays_only_for_the_calls_that_are_left(roll, dialect):
    replies = script(
        "echo hel > part; date; mktemp", "echo lo >> part", REJECTED_ONCE, "tr -d '\\n' < part > hello.txt"
    )
    with bf.ScriptedServer(replies) as server:
        first = await roll(server, dialect=dialect, job_max_cost=5)
        second = await roll(server, dialect=dialect, job_max_cost=5)
    assert (first.outcome, second.outcome) == ("errored", "passed")
    assert (server.billed.calls, second.usage.calls, second.discarded_usage) == (4, 4, None)
    assert (second.continued.calls, second.continued.went_live_at) == (2, None)
    assert second.cost_usd == pytest.approx(2 * first.cost_usd)
    spent = read_ledger(roll.folder.parent)
    assert (spent.tokens, spent.cost_usd) == (4 * TOKENS, pytest.approx(second.cost_usd))


async def test_a_retry_continues_each_role(roll):
    roles = [bf.Role(name, AGENT, "gpt-5") for name in ("writer", "checker")]
    scene = bf.Scene(roles=roles, turns=[bf.Turn("writer", "Draft it"), bf.Turn("checker", "Finish it")])
    outage = {"status": 500, "times": 1}
    rules = [
        {"match": "Draft it", "replies": [{"shell": "echo hello > draft"}]},
        {"match": "Finish it", "replies": [{"shell": "cat draft"}, outage, {"shell": "cp draft hello.txt"}]},
    ]
    retry = bf.RetryConfig(max_retries=1, min_wait_sec=0)
    with bf.ScriptedServer(rules) as server:
        result = await roll(server, scenes=[scene], retry=retry, model_retry_sec=0)
    assert (result.outcome, result.attempt, result.continued.calls) == ("passed", 2, 3)
    assert result.total_usage.calls == server.billed.calls == 5


async def test_an_interrupt_while_catching_up_loses_nothing(roll):
    with bf.ScriptedServer(script("echo one", "echo two", "echo three", SOLVE)) as server:
        for until in ("three", "one", "two"):
            await roll(server, until=until, compact_calls=until != "one")
            assert usage_without_result(roll.folder).calls == server.billed.calls == 3
        result = await roll(server)
    assert (result.outcome, result.attempt, server.billed.calls) == ("passed", 4, 5)
    assert (result.usage.calls, result.total_usage.calls, result.continued.calls) == (5, 5, 3)


async def test_it_goes_live_where_the_sandbox_answers_differently_and_says_so_once(roll):
    replies = script("echo one", "echo drew $RANDOM$RANDOM", "echo three", "echo four", SOLVE)
    with bf.ScriptedServer(replies) as server:
        await roll(server, until="four")
        result = await roll(server)
    assert (result.outcome, result.continued.calls, result.continued.went_live_at) == ("passed", 2, 3)
    assert "it went live at turn 3: a tool's result" in continuation_lines([result])[1]
    assert len([note for note in result.notes if "went live at turn 3" in note]) == 1
    assert (result.usage.calls, result.discarded_usage.calls, server.billed.calls) == (6, 2, 8)


async def test_calls_that_an_earlier_continuation_left_behind_are_no_new_difference(roll):
    replies = script("echo $COLOUR", "echo two", "echo three", "echo four", SOLVE)
    with bf.ScriptedServer(replies) as server:
        await roll(server, until="four", agent_env={"COLOUR": "red"})
        await roll(server, until="three", agent_env={"COLOUR": "blue"})
        result = await roll(server, agent_env={"COLOUR": "blue"})
    assert (result.continued.calls, result.continued.went_live_at) == (3, None)
    assert any(note.startswith("3 of the logged calls were not asked for again") for note in result.notes)
    assert (result.discarded_usage.calls, result.total_usage.calls, server.billed.calls) == (3, 9, 9)


@pytest.mark.parametrize(
    "change", [{"continue": False}, {"model": "gpt-5-mini"}, {"sampling": {"temperature": 1}}], ids=str
)
async def test_it_starts_afresh_when_told_to_or_when_the_model_is_asked_differently(roll, change):
    with bf.ScriptedServer(script("echo one", "echo two", SOLVE)) as server:
        await roll(server, until="two")
        result = await roll(server, **change)
    assert (result.continued, result.usage.calls, result.discarded_usage.calls) == (None, 4, 2)


@pytest.mark.parametrize("outcome", ["failed", "unscored"])
async def test_an_agent_that_finished_is_run_anew_and_not_continued(roll, outcome):
    with bf.ScriptedServer(script("echo one")) as server:
        write_result((await roll(server)).model_copy(update={"outcome": outcome}), roll.folder)
        result = await roll(server)
    assert (result.continued, server.billed.calls) == (None, 4)


async def test_the_answered_calls_count_against_the_cap(roll):
    with bf.ScriptedServer(script("echo one", "echo two", "echo three", SOLVE)) as server:
        await roll(server, until="two", max_tokens=3 * TOKENS)
        result = await roll(server, max_tokens=3 * TOKENS)
    assert (result.outcome, result.fault.kind, server.billed.calls) == ("failed", "agent-cap", 3)


def rewrite_log(folder, edit):
    log = folder / layout.MODEL_CALLS
    log.write_text(
        "".join(json.dumps(edit(json.loads(line))) + "\n" for line in log.read_text().splitlines())
    )


@pytest.mark.parametrize(("model_sec", "fault"), [(290, None), (599.9, "agent-timeout")])
async def test_the_models_time_counts_against_the_limit(roll, model_sec, fault):
    with bf.ScriptedServer(script("echo one", "sleep 0.3", SOLVE)) as server:
        await roll(server, until="one")
        rewrite_log(roll.folder, lambda line: line | {"model_sec": model_sec})
        result = await roll(server, agent_timeout_sec=600)
    assert (result.fault and result.fault.kind, result.passed) == (fault, not fault)
    assert result.continued.model_sec == pytest.approx(model_sec)


async def test_a_background_command_gets_the_time_that_it_had_while_the_model_thought(roll):
    start = "(sleep 0.2; echo up > state) > /dev/null 2>&1 &"
    with bf.ScriptedServer(
        script(start, {"shell": "cat state", "delay": 0.8}, "echo three", SOLVE)
    ) as server:
        await roll(server, until="three")
        result = await roll(server)
    assert (result.continued.calls, result.continued.went_live_at) == (3, None)


def as_the_first_release_wrote_it(line):
    added = ("continued_from", "paid_elsewhere", "model_sec", "marked_response", "edits")
    return {name: value for name, value in line.items() if name not in added}


@pytest.mark.parametrize(("is_old", "went_live_at"), [(False, None), (True, 2)])
async def test_the_agent_gets_a_secret_as_the_model_wrote_it(roll, is_old, went_live_at):
    check = f'[ "$API_TOKEN" = {SECRET} ] && {SOLVE}'
    with bf.ScriptedServer(script("echo $API_TOKEN", check, "echo three")) as server:
        await roll(server, until="three", agent_env={"API_TOKEN": SECRET})
        if is_old:
            rewrite_log(roll.folder, as_the_first_release_wrote_it)
        result = await roll(server, agent_env={"API_TOKEN": SECRET})
    assert (result.outcome, result.continued.went_live_at) == ("passed", went_live_at)
    assert not [file for file in roll.folder.rglob("*.json*") if SECRET in file.read_text()]


async def test_a_damaged_log_costs_only_what_it_has_lost(roll):
    with bf.ScriptedServer(script("echo one", "echo two", "echo three", SOLVE)) as server:
        await roll(server, until="three")
        log = roll.folder / layout.MODEL_CALLS
        log.write_bytes(b'[1]\n{"model": 3}\n\xff\n' + log.read_bytes()[:-40])
        result = await roll(server)
    assert (result.outcome, result.continued.calls, server.billed.calls) == ("passed", 2, 6)


async def test_another_jobs_calls_are_in_the_usage_and_not_in_the_spending(roll):
    with bf.ScriptedServer(script("echo one", "echo two", "echo three", SOLVE)) as server:
        await roll(server, until="two")
        later = {"job_name": "later", "earlier": EarlierCalls(roll.folder), "job_max_tokens": 10_000}
        await roll(server, until="three", **later)
        result = await roll(server, **later)
    assert (result.usage.calls, result.continued.paid_elsewhere.calls, server.billed.calls) == (5, 2, 5)
    assert result.continued.rollout == "job/it"
    assert result.total_usage.total_tokens == read_ledger(result.rollout_dir.parent).tokens == 3 * TOKENS


# Rebuilding an agent's state


@pytest.mark.parametrize("job_name", ["job", "later"])
async def test_a_rebuild_needs_no_key_and_says_what_differed(roll, job_name, monkeypatch):
    with bf.ScriptedServer(script("echo drew $RANDOM$RANDOM", SOLVE)) as server:
        first = await roll(server, dialect="anthropic")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    result = await roll(None, job_name=job_name, earlier=EarlierCalls(roll.folder, live=False))
    assert (result.outcome, result.usage, result.discarded_usage) == ("passed", first.usage, None)
    assert ["drew" in difference for difference in result.continued.tolerated] == [True]


@pytest.mark.parametrize("prompts", [["Something else"], [None, "More", "And more"], [None]], ids=str)
async def test_a_rebuild_that_cannot_follow_its_log_is_errored(roll, prompts):
    with bf.ScriptedServer(script(SOLVE)) as server:
        await roll(server, prompts=[None, "More"])
        billed = server.billed.calls
        result = await roll(server, prompts=prompts, earlier=EarlierCalls(roll.folder, live=False))
    assert (result.outcome, result.fault.kind, server.billed.calls) == ("errored", "replay", billed)


@pytest.mark.parametrize(
    ("limit", "kind"), [({"agent_timeout_sec": 1.5}, "agent-timeout"), ({"max_tokens": TOKENS}, "agent-cap")]
)
async def test_a_rebuild_ends_the_agent_where_the_logged_one_ended(roll, limit, kind):
    with bf.ScriptedServer(script(SOLVE, {"shell": "rm hello.txt", "delay": 60})) as server:
        await roll(server, **limit)
    result = await roll(None, agent_timeout_sec=600, earlier=EarlierCalls(roll.folder, live=False))
    assert (result.outcome, result.agent_fault.kind) == ("passed", kind)
    assert [call.ok for call in read_calls(roll.folder)] == [True]


# Branching


async def test_a_branch_asks_another_model_from_its_turn_on(roll):
    with bf.ScriptedServer(script("echo hello > part", "echo two", "echo wrong > hello.txt")) as server:
        parent = await roll(server)
    with bf.ScriptedServer(script("false", "false", "cp part hello.txt"), dialects=["anthropic"]) as server:
        result = await bf.branch(roll.folder, 3, model="other", base_url=server.url, dialect="anthropic")
    assert (parent.outcome, result.outcome, result.other_models) == ("failed", "passed", [])
    assert [request.model for request in server.requests] == ["other", "other"]
    assert (result.usage.calls, result.total_usage.calls, result.continued.went_live_at) == (4, 2, None)
    assert result.branch.model_dump() == {
        "job": "job",
        "rollout": "it",
        "turn": 3,
        "reward": 0,
        "changed": [],
    }
    assert jobs_by_last_run(roll.folder.parents[1]) == [parent.rollout_dir.parent]
    assert bf.RolloutResult.read(roll.folder) == parent


def branch_command(*words):
    """Run the command in a thread, as it starts a loop of its own."""
    parser = argparse.ArgumentParser()
    command = branch(parser)
    return asyncio.to_thread(command, parser.parse_args(map(str, words)))


async def test_the_command_branches_with_another_prompt(roll, capsys):
    better = {"match": "Copy it", "replies": [{"shell": "false"}, {"shell": "cp part hello.txt"}]}
    with bf.ScriptedServer([better, *script("echo hello > part", "true")]) as server:
        await roll(server)
        assert await branch_command(roll.folder, "--turn", 2, "--prompt", "Copy it") == 0
    assert "it from turn 2: passed (1). Its parent got 0." in capsys.readouterr().out
    assert server.billed.calls == 3 + 2


async def test_a_branch_names_what_was_edited_since_and_not_what_was_asked_for(roll, capsys):
    with bf.ScriptedServer(script("true")) as server:
        parent = await roll(server)
        Path(parent.task_path, "instruction.md").write_text("Something else.")
        await branch_command(roll.folder, "--turn", 2, "--model=other", "--agent-env=A=b", "--job=b")
    assert "changed since its parent ran: task.instruction\n" in capsys.readouterr().out
    [note] = bf.RolloutResult.read(roll.folder.parents[1] / "branches/b/it__turn2").notes[-1:]
    assert "task.instruction was " in note and 'other"' not in note


async def test_a_branch_refuses_what_it_could_not_do_faithfully(roll):
    with bf.ScriptedServer(script("true")) as server:
        await roll(server, agent_env={"API_TOKEN": SECRET}, pre_agent_hooks=[lambda sandbox: None])
    with_secret = {"agent_env": {"API_TOKEN": SECRET}}
    for folder, turn, settings, message in [
        (roll.folder.parent, 1, {}, "Give the folder of a finished rollout"),
        (roll.folder, 0, {}, "Give one from 1 to 2"),
        (roll.folder, 3, {}, "Give one from 1 to 2"),
        (
            roll.folder,
            1,
            {"jobs_dir": roll.folder.parents[1], "job_name": "job"},
            "would enter this job's score",
        ),
        (roll.folder, 1, {}, "does not store the secret API_TOKEN"),
        (roll.folder, 1, with_secret, "does not store its pre_agent_hooks"),
    ]:
        with pytest.raises(bf.ConfigError, match=message):
            await bf.branch(folder, turn, **settings)


# Going live in a replay


@pytest.mark.parametrize(
    ("change", "turn", "billed"),
    [
        ({}, None, 0),
        ({"agent_options": {"system": "Refuse."}}, 1, 4),
        ({"agent_env": {"COLOUR": "blue"}}, 3, 2),
    ],
    ids=["nothing", "prompt", "output"],
)
async def test_a_replay_goes_live_at_the_first_real_difference(roll, lab, change, turn, billed):
    tapes = lab.folder / "tapes"
    with bf.ScriptedServer(script("date; mktemp", "echo $COLOUR", SOLVE)) as server:
        await roll(server, record=tapes)
        result = await roll(server, replay=tapes, replay_live=True, record=tapes, **change)
    assert (result.outcome, result.continued.went_live_at, server.billed.calls) == (
        "passed",
        turn,
        4 + billed,
    )
    assert result.replay_drift == []
    assert continuation_lines([result])[0] == f"The replay went live in {int(bool(turn))} of 1 rollouts."
    again = await roll(None, replay=tapes, replay_strict=True, **change)
    assert (again.outcome, again.usage.calls) == ("passed", 4)

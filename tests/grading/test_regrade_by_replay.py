"""Grading again by running the agent from its own calls, where saved files are not all of its work."""

import asyncio

import pytest

import pytest_benchflow as bf
from pytest_benchflow.cli.main import main
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.model_call import read_calls
from pytest_benchflow.models.proxy.ledger import read_ledger
from pytest_benchflow.rollout.regrade import regrade_faithfully, regrade_method, regrade_or_raise
from pytest_benchflow.tasks.load import load_task
from tests.grading.test_saved_work import ZERO, files_in
from tests.support.agents import shell
from tests.support.grading import BY_STATUS, output, stored
from tests.support.models import completion, endpoint
from tests.support.tasks import SOLVE, TEST
from tests.support.tool_loop import AGENT

SERVE = "setsid sleep 999 >/dev/null 2>&1 & until grep -q ^sleep /proc/$!/cmdline; do sleep 0.01; done"
SERVED = f"echo checked; grep -q ^sleep /proc/[0-9]*/cmdline\n{BY_STATUS}"


@pytest.fixture
def roll(lab):
    """Runs an agent whose model gives these commands. Its server is gone afterwards."""

    async def roll(task, *commands, **settings):
        with bf.ScriptedServer(shell(*commands)) as server:
            config = lab.config(task, agent=AGENT, model="gpt-5", base_url=server.url, **settings)
            return await bf.run(config), config

    return roll


async def test_a_service_is_brought_up_again_and_the_agents_record_stays(roll, make_task):
    task = make_task(test=ZERO)
    first, config = await roll(task, SERVE, "echo $RANDOM$RANDOM > drawn")
    before = files_in(first.rollout_dir)
    (task / "tests/test.sh").write_text(SERVED)
    assert (first.outcome, regrade_method(first, load_task(task))) == ("failed", "replay")
    again = await regrade_faithfully(first, config, None)
    assert (again.outcome, again.attempt, output(again)) == ("passed", 2, "checked\n")
    assert bf.RolloutResult.read(first.rollout_dir) == again
    assert stored(again, "attempts/1/result.json")["outcome"] == "failed"
    for name in ("usage", "total_usage", "started_at", "n_tool_calls", "continued", "agent_exit_code"):
        assert getattr(again, name) == getattr(first, name)
    assert again.timing["agent"] == first.timing["agent"] and again.identity.agent == first.identity.agent
    after = files_in(first.rollout_dir)
    assert all(after[name] == before[name] for name in before if name.parts[0] in ("trajectory", "work.json"))
    assert "a replay of the agent's own calls, with the saved /app/drawn in place" in again.notes[-1]


@pytest.mark.parametrize(
    ("program", "method", "is_original"),
    [
        ("sleep 999", "files", True),
        ("bash -c 'sleep 999; true'", "replay", True),
        ("tail -f drawn", "replay", False),
    ],
)
async def test_a_stray_process_does_not_draw_the_work_again(roll, make_task, program, method, is_original):
    task = make_task(test=f"cat drawn\n{ZERO}")
    first, config = await roll(task, f"echo $RANDOM$RANDOM > drawn; setsid {program} &>/dev/null & sleep 0.1")
    drawn = output(first)
    assert regrade_method(first, load_task(task)) == method
    again = await regrade_or_raise(first, config, accepted="none")
    assert (output(again.result) == drawn) == is_original
    assert ("wrote /app/drawn otherwise" in again.caveat) != is_original


async def test_a_rollout_that_saved_nothing_is_replayed_to_a_low_reward_too(roll, make_task, capsys):
    task = make_task()
    first, config = await roll(task, SOLVE, save_limit_mb=0)
    (task / "tests/test.sh").write_text(ZERO)
    assert await asyncio.to_thread(main, ["regrade", str(first.rollout_dir), f"--agent={AGENT}"]) == 0
    assert "passed (1) -> failed (0)" in capsys.readouterr().out
    (task / "tests/test.sh").write_text("true")
    again = await bf.regrade(first.rollout_dir, config=config)
    assert (again.outcome, again.agent, again.attempt) == ("unscored", first.agent, 3), again.notes


@pytest.mark.parametrize("place", ["/app/made", "/etc/made"])
async def test_a_replay_that_makes_another_state_changes_nothing(roll, make_task, place):
    task = make_task(dockerfile="RUN touch /reachable", test=SERVED)
    first, config = await roll(task, SERVE, f"if [ -e /reachable ]; then echo a > {place}; fi")
    before = files_in(first.rollout_dir)
    dockerfile = task / "environment/Dockerfile"
    dockerfile.write_text(dockerfile.read_text().replace("/reachable", "/other"))
    with pytest.raises(BenchError, match=f"{place}, and the replay has not") as raised:
        await regrade_faithfully(first, config, None)
    assert raised.value.kind == "unfaithful" and files_in(first.rollout_dir) == before


async def test_every_steps_verifier_runs_again(roll, make_task):
    files = {"steps/a/instruction.md": "a", "steps/b/instruction.md": "b", "steps/a/tests/test.sh": ZERO}
    task = make_task(toml='[[steps]]\nname = "a"\n[[steps]]\nname = "b"', files=files)
    first, config = await roll(task, SOLVE)
    (task / "steps/a/tests/test.sh").write_text(f"echo mended\n{TEST}")
    again = await regrade_faithfully(first, config, None)
    assert (first.reward, again.reward) == (0.5, 1)
    assert (first.rollout_dir / "steps/a/verifier/test-stdout.txt").read_text() == "mended\n"


async def test_code_that_only_a_stored_config_names_is_not_run(roll, make_task, tmp_path):
    first, _ = await roll(make_task(), SOLVE, save_limit_mb=0)
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = first.rollout_dir / "config.json"
    config.write_text(config.read_text().replace(AGENT, f"python:{tmp_path}/theirs.py:Agent"))
    assert "would run code that config.json names" in (await bf.regrade(first.rollout_dir)).notes[-1]
    assert not (tmp_path / "ran").exists()


async def test_a_judges_calls_in_a_replay_are_logged_and_counted_once(lab, make_task):
    async def answer(exchange, body):
        await exchange.reply(200, completion('{"score": 1}'))

    toml = '[verifier]\ntype = "llm-judge"\n[verifier.judge]\nmodel = "m"'
    task = make_task(test=None, toml=toml, files={"tests/rubric.toml": '[[criterion]]\ndescription = "a"'})
    async with endpoint(answer) as (url, seen):
        config = lab.config(task, base_url=url, save_limit_mb=0, job_max_tokens=10**6)
        again = await regrade_faithfully(await bf.run(config), config, None)
    assert (again.outcome, again.judge_usage.calls, again.total_usage.calls, len(seen)) == ("passed", 1, 2, 2)
    assert [call.purpose for call in read_calls(again.rollout_dir)] == ["judge"] * 2
    assert read_ledger(again.rollout_dir.parent).tokens == again.total_usage.total_tokens > 0


async def test_a_replay_whose_service_does_not_come_up_is_refused(local_backend, make_task):
    wait = "until (: < /dev/tcp/127.0.0.1/8123) 2>/dev/null; do sleep 0.05; done"
    solve = f"if [ -z $DOWN ]; then python3 -m http.server -b 127.0.0.1 8123 >/dev/null 2>&1 & {wait}; fi"
    config = bf.RolloutConfig(
        task_path=(task := make_task(solve=solve)), jobs_dir=task.parent, sandbox="local"
    )
    first = await bf.run(config)
    with pytest.raises(BenchError, match="nothing listens on port 8123"):
        await regrade_faithfully(first, config.model_copy(update={"agent_env": {"DOWN": "1"}}), None)

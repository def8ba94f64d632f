"""`TrlTasks`, called as TRL calls it. `with_trl.py` has the tests with TRL itself."""

import asyncio
import inspect
import sys
import time
from types import SimpleNamespace

import pytest

from pytest_benchflow import BenchError, ConfigError, TrlTasks, UnsupportedError
from tests.support.tasks import INSTRUCTION
from tests.trainers.support import BROKEN, SOLVE, Sleeper, stored_results, write_steps_task


def trainer_of(tasks, *other_rewards):
    return SimpleNamespace(
        reward_funcs=[*other_rewards, tasks.reward],
        state=SimpleNamespace(global_step=0),
        accelerator=SimpleNamespace(num_processes=1),
    )


def reset(tasks, rows):
    environments = [tasks.environment() for _ in rows]
    for environment, row in zip(environments, rows, strict=True):
        assert environment.reset(**row) is None
    return environments


def test_each_task_is_a_row_and_bash_is_the_only_tool(make_task, tmp_path):
    paths = [make_task("a", instruction="Do a."), make_task("b")]
    tasks = TrlTasks([tmp_path, paths[0]], extra_instructions=["Be brief."])
    assert [row["task_path"] for row in tasks.rows()] == list(map(str, paths))
    assert tasks.rows()[0]["prompt"] == [{"role": "user", "content": "Do a.\n\nBe brief."}]
    methods = inspect.getmembers(type(tasks.environment()), inspect.isfunction)
    assert [name for name, _ in methods if not name.startswith("_")] == ["bash", "reset"]


async def test_episodes_are_graded_into_one_job_with_the_trainers_step(make_task, lab):
    tasks = TrlTasks(make_task(), **lab.settings())
    trainer, (row,) = trainer_of(tasks), tasks.rows()
    assert row["prompt"][0]["content"].strip() == INSTRUCTION.strip()
    with tasks.running(trainer):
        right, idle = environments = reset(tasks, [row, row])
        # TRL gathers the calls of one reply, which must still run in their order and in one shell.
        said = await asyncio.gather(*map(right.bash, ["sleep 0.05; cd /tmp", "pwd", SOLVE]))
        assert said == ["", "/tmp\n", ""]
        assert tasks.reward(environments) == [1, 0]
        trainer.state.global_step = 1
        right.reset(**row)
        assert tasks.reward([right]) == [0]
        assert "gone" in await idle.bash(SOLVE)
    assert list((lab.folder / "jobs").glob("[!.]*")) == [tasks.job_dir]
    stored = sorted((each["policy_step"], each["reward"]) for each in stored_results(tasks.job_dir))
    assert stored == [(0, 0), (0, 1), (1, 0)]


async def test_a_fault_is_none_in_every_reward_function(make_task, lab, caplog):
    folders = [
        make_task("sound"),
        make_task("build", dockerfile="RUN exit 1"),
        make_task("verifier", test=BROKEN),
    ]
    tasks, metrics = TrlTasks(folders, **lab.settings()), {}

    def length(environments, **_):
        return [0.5] * len(environments)

    async def style(environments, **_):
        return [0.25] * len(environments)

    trainer = trainer_of(tasks, length, style)
    with tasks.running(trainer):
        environments = reset(tasks, tasks.rows())
        assert "gone" in await environments[1].bash("true")
        first, second, ours = trainer.reward_funcs
        assert first(environments=environments) == [0.5, None, None]
        assert await second(environments=environments) == [0.25, None, None]
        assert ours(environments=environments, log_metric=metrics.__setitem__) == [0, None, None]
    assert metrics == {"faults": 2 / 3}
    assert trainer.reward_funcs == [length, style, tasks.reward]
    assert [each["outcome"] for each in stored_results(tasks.job_dir)] == ["errored", "failed", "unscored"]
    assert caplog.text.count("has no reward") == 2


async def test_a_policys_bad_commands_are_answered_and_stay_in_the_score(make_task, lab):
    tasks = TrlTasks(make_task(), command_timeout_sec=1.5, max_output_chars=80, **lab.settings())
    with tasks.running(trainer_of(tasks)):
        (environment,) = reset(tasks, tasks.rows())
        for command in (["ls"], None):
            assert "must be a string" in await environment.bash(command)
        for command in ("echo \0", "echo \ud800"):
            assert "holds a NUL character, or text that" in await environment.bash(command)
        assert await environment.bash("printf no; false") == "no\n[exit code 1]"
        cut = await environment.bash("printf a%099dz 0")
        assert cut == f"a{'0' * 39}\n[21 characters left out]\n{'0' * 39}z"
        assert (await environment.bash("sleep 600")).endswith("[killed after 1.5 s]")
        assert tasks.reward([environment]) == [0]


async def test_a_policy_that_wrecks_its_shell_is_still_graded(make_task, lab):
    tasks = TrlTasks(make_task(), **lab.settings())
    with tasks.running(trainer_of(tasks)):
        (environment,) = reset(tasks, tasks.rows())
        for command in ("exit 3", "kill -9 $$", "exec cat"):
            await environment.bash(command)
        assert tasks.reward([environment]) == [0]


async def test_a_sandbox_that_is_lost_is_not_reward_0(make_task, lab):
    sandboxes = []
    tasks = TrlTasks(make_task(), pre_agent_hooks=[sandboxes.append], **lab.settings())
    with tasks.running(trainer_of(tasks)):
        (environment,) = reset(tasks, tasks.rows())
        await environment.bash(SOLVE)
        runner, _ = environment._current
        runner.wait(runner.start(sandboxes[0].stop()))
        assert "gone" in await environment.bash("true")
        assert tasks.reward([environment]) == [None]
    assert [each["reward"] for each in stored_results(tasks.job_dir)] == [None]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
async def test_sandboxes_are_removed_however_training_ends(make_task, tmp_path, local_backend, error):
    tasks = TrlTasks(make_task(), sandbox="local", jobs_dir=tmp_path / "jobs", command_timeout_sec=600)
    sleeper, (row,) = Sleeper(), tasks.rows()
    with pytest.raises(error), tasks.running(trainer_of(tasks)):
        idle, busy = reset(tasks, [row, row])
        await idle.bash(f"{sleeper.command} &")
        running = asyncio.create_task(busy.bash(sleeper.command))
        while sleeper.count() < 2:
            await asyncio.sleep(0.02)
        reset(tasks, [row])
        raise error
    assert sleeper.count() == 0
    assert stored_results(tasks.job_dir) == []
    await asyncio.gather(running, return_exceptions=True)


async def test_a_reset_removes_the_sandbox_that_was_never_graded(make_task, tmp_path, local_backend):
    tasks, sleeper = TrlTasks(make_task(), sandbox="local", jobs_dir=tmp_path / "jobs"), Sleeper()
    with tasks.running(trainer_of(tasks)):
        (environment,) = reset(tasks, tasks.rows())
        await environment.bash(f"{sleeper.command} &")
        while not sleeper.count():
            time.sleep(0.02)
        environment.reset(**tasks.rows()[0])
        assert sleeper.count() == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"command_timeout_sec": 0}, "command_timeout_sec: 0 is not a number above 0"),
        ({"max_output_chars": "all"}, "max_output_chars"),
        ({"policy_step": 3}, "policy_step: is set for each episode"),
        ({"sandbx": "local"}, "Did you mean sandbox"),
        ({"job_name": "a/b"}, "a/b"),
    ],
)
def test_bad_settings_are_refused_at_once(make_task, settings, message):
    with pytest.raises(ConfigError, match=message):
        TrlTasks(make_task(), **settings)


def test_tasks_that_trl_cannot_run_are_refused_at_once(tmp_path):
    with pytest.raises(ConfigError, match="holds no task"):
        TrlTasks(tmp_path)
    with pytest.raises(ConfigError, match="list of tasks is empty"):
        TrlTasks([])
    with pytest.raises(UnsupportedError, match="long: has several steps"):
        TrlTasks(write_steps_task(tmp_path / "long"))


def test_a_trainer_that_is_wired_wrongly_is_told_how(make_task, lab, monkeypatch):
    tasks = TrlTasks(make_task(), **lab.settings())
    with pytest.raises(ConfigError, match=r"with tasks\.running"):
        reset(tasks, tasks.rows())
    with pytest.raises(ConfigError, match="has no task_path"):
        tasks.environment().reset(prompt=[])
    with pytest.raises(ConfigError, match="environment_factory"):
        tasks.reward(prompts=[])
    with (
        pytest.raises(ConfigError, match=r"Put tasks\.reward"),
        tasks.running(SimpleNamespace(reward_funcs=[])),
    ):
        pass
    reward_model = SimpleNamespace(state_dict=dict)
    with (
        pytest.raises(UnsupportedError, match="reward model"),
        tasks.running(trainer_of(tasks, reward_model)),
    ):
        pass
    nowhere = TrlTasks(make_task(), sandbox="nowhere")
    with pytest.raises(BenchError, match="nowhere"), nowhere.running(trainer_of(nowhere)):
        pass
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UnsupportedError, match=r"pytest-benchflow\[trl\]"):
        tasks.dataset()

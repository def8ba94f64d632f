"""`WarmRuntimes`: sandboxes that start ahead of need are each used once, and none is left."""

import asyncio
import itertools
import sys

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.errors import ConfigError, SandboxError, TaskError
from pytest_benchflow.sandbox.registry import get_provider
from tests.support.engines import is_gone, until
from tests.support.tasks import SOLVE


class Started(list):
    """A hook that lists the sandboxes that have started. Each then waits until `may_go_on` is set."""

    def __init__(self):
        self.may_go_on = asyncio.Event()

    async def hook(self, sandbox):
        self.append(sandbox)
        await self.may_go_on.wait()

    async def are_gone(self, backend):
        return all([await is_gone(get_provider(backend), each.spec.job_id) for each in self])


async def test_each_task_gets_a_sandbox_of_its_own_that_started_before_it_was_taken(lab, make_task):
    first, second, started = make_task("first"), make_task("second"), Started()
    started.may_go_on.set()
    settings, results = lab.settings(pre_agent_hooks=[started.hook]), []
    async with bf.WarmRuntimes([first, first, second], ahead=1, **settings) as warm:
        await until(lambda: started)
        async for runtime in warm:
            assert runtime.sandbox is started[len(results)]
            await until(lambda: len(started) == min(len(results) + 2, 3))
            if not results:
                await runtime.bash(SOLVE)
            results.append(await runtime.verify())
    assert [(each.task, each.reward) for each in results] == [("first", 1), ("first", 0), ("second", 0)]


@pytest.mark.parametrize("start_is_over", [False, True])
async def test_leaving_the_block_removes_those_not_taken(lab, make_task, start_is_over):
    tasks, started = itertools.repeat(make_task()), Started()
    async with bf.WarmRuntimes(tasks, ahead=2, **lab.settings(pre_agent_hooks=[started.hook])) as warm:
        await until(lambda: len(started) == 2)
        if start_is_over:
            started.may_go_on.set()
            await until(lambda: len(list(lab.folder.glob("jobs/*/*/trajectory/*"))) == 2)
        assert not await started.are_gone(lab.sandbox)
    assert len(started) == 2 and await started.are_gone(lab.sandbox)
    assert not list(lab.folder.rglob("result.json"))
    with pytest.raises(ConfigError, match="inside their `async with`"):
        await anext(warm)


async def test_a_taker_that_is_cancelled_leaves_no_sandbox(lab, make_task):
    started = Started()
    async with bf.WarmRuntimes(
        [make_task()], ahead=1, **lab.settings(pre_agent_hooks=[started.hook])
    ) as warm:
        taking = asyncio.ensure_future(anext(warm))
        await until(lambda: started)
        taking.cancel()
        await asyncio.wait([taking])
        with pytest.raises(SandboxError, match="was stopped"):
            await started[0].exec("true")


async def test_a_fault_is_raised_for_its_own_task_alone(lab, make_task, tmp_path):
    async with bf.WarmRuntimes([tmp_path / "missing", make_task()], ahead=2, **lab.settings()) as warm:
        with pytest.raises(TaskError, match="missing"):
            await anext(warm)
        async with await anext(warm) as runtime:
            assert (await runtime.bash("true")).exit_code == 0


async def test_a_killed_trainer_leaves_no_sandbox(backend, make_task, tmp_path):
    code = """if True:
        import asyncio, sys, pytest_benchflow as bf

        async def main(task, sandbox, jobs_dir):
            hooks = [lambda started: print(started.spec.job_id, flush=True)]
            async with bf.WarmRuntimes([task], ahead=1, sandbox=sandbox, jobs_dir=jobs_dir, pre_agent_hooks=hooks):
                await asyncio.Event().wait()

        asyncio.run(main(*sys.argv[1:]))
    """  # noqa: E501
    arguments = ["-c", code, make_task(), backend, tmp_path / "jobs"]
    trainer = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=asyncio.subprocess.PIPE)
    try:
        job = (await trainer.stdout.readline()).decode().strip()
        assert job and not await is_gone(get_provider(backend), job)
    finally:
        trainer.kill()
        await trainer.wait()
    await until(lambda: is_gone(get_provider(backend), job))


@pytest.mark.parametrize(
    ("tasks", "ahead", "message"), [("task", 1, "takes a list of tasks"), (["task"], 0, "ahead=0")]
)
def test_bad_arguments_are_refused(tasks, ahead, message):
    with pytest.raises(ConfigError, match=message):
        bf.WarmRuntimes(tasks, ahead=ahead)


async def test_what_an_item_sets_comes_before_the_keywords(lab, make_task):
    tasks = [bf.RolloutConfig(task_path=make_task(), policy_step=4), make_task("plain")]
    async with bf.WarmRuntimes(tasks, ahead=1, **lab.settings(policy_step=1)) as warm:
        assert [(await runtime.verify()).policy_step async for runtime in warm] == [4, 1]

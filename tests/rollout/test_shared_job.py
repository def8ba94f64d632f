"""A process's runtimes share a job, and reading a folder of jobs says what it leaves out."""

import asyncio
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import pytest_benchflow as bf
from pytest_benchflow.cli.main import main
from pytest_benchflow.jobs.reading import read_results
from tests.support.results import rollouts, store
from tests.support.tasks import SOLVE


async def episode(config):
    async with bf.TaskRuntime(config) as runtime:
        await runtime.bash(SOLVE)
        return await runtime.verify()


@pytest.mark.filterwarnings("error:Left out")
async def test_runtimes_share_a_job_and_count_as_trials(lab, make_task):
    config = lab.config(make_task())
    in_thread = asyncio.to_thread(asyncio.run, episode(config))
    await asyncio.gather(episode(config), episode(config), in_thread)
    trials = sorted((result.agent, result.trial) for result in read_results(lab.folder / "jobs"))
    assert trials == [("runtime", 1), ("runtime", 2), ("runtime", 3)]
    assert bf.collect_metrics(lab.folder / "jobs").pass_at_k[2] == 1


def test_each_rollout_that_is_run_whole_keeps_a_job_of_its_own():
    config = bf.RolloutConfig(task_path="task")
    assert bf.Rollout(config).config.job_name != bf.Rollout(config).config.job_name


def test_each_jobs_folder_has_one_job_however_it_is_spelled(tmp_path):
    def folder(jobs_dir, **settings):
        return bf.TaskRuntime("task", jobs_dir=jobs_dir, **settings).rollout_dir.resolve()

    with ThreadPoolExecutor(30) as pool:
        folders = set(pool.map(folder, [tmp_path / "a", tmp_path / "b/../a", tmp_path / "b"] * 10))
    assert (len(folders), len({each.parent for each in folders})) == (30, 2)

    first, again = (folder(tmp_path / "a", rollout_name="mine") for _ in range(2))
    assert first.parent == folder(tmp_path / "a").parent != again.parent


def test_processes_share_a_job_that_they_name(lab, make_task):
    settings = {"task_path": str(make_task()), "jobs_dir": str(lab.folder / "jobs"), "sandbox": lab.sandbox}
    code = (
        f"import asyncio, pytest_benchflow as bf; asyncio.run(bf.run('oracle', job_name='j', **{settings}))"
    )
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    results = read_results(lab.folder / "jobs")
    assert sorted((each.trial, each.attempt, each.reward) for each in results) == [(1, 1, 1), (2, 1, 1)]


@pytest.mark.parametrize(
    "command",
    [
        "results jobs",
        "search x jobs",
        "review jobs",
        "report jobs",
        "export jobs -o out",
        "compare jobs jobs/a",
        "train convert jobs -o rows",
    ],
)
def test_a_command_says_how_many_jobs_it_left_out(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        store(tmp_path / "jobs" / name, rollouts("P"))
    (tmp_path / "jobs/notes").mkdir()
    main(command.split())
    told = r"^warning: jobs: Left out 2 jobs .* the newest, 'c'.* merge jobs --output"
    assert len(re.findall(told, capsys.readouterr().err, re.M)) == 1


def test_a_function_warns_of_the_jobs_that_it_left_out(tmp_path):
    for name in "ab":
        store(tmp_path / name, rollouts("P"))
    with pytest.warns(UserWarning, match="Left out 1 job in this folder"):
        bf.collect_metrics(tmp_path)

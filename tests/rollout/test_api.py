"""The Python API as scripts use it, those written for BenchFlow among them."""

import asyncio
import errno
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.errors import ConfigError, ProviderError
from tests.support.rollouts import prompts, skipping
from tests.support.tasks import SOLVE, TEST

ROOT = Path(__file__).parents[2]


def python(code, folder, **options):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done


def blocks(page):
    found = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)
    assert found
    return found


def test_the_api_pages_blocks_run(lab, make_task):
    if lab.sandbox == "local":
        shutil.copytree(ROOT / "example_tasks/split-bill", lab.folder / "example_tasks/split-bill")
    else:
        make_task("example_tasks/split-bill")
    one, many, driven, with_model = (
        python(block.replace('"local"', repr(lab.sandbox)), lab.folder).stdout
        for block in blocks("python.md")
    )
    assert one.startswith("passed {'reward': 1.0}")
    assert [line.split()[-1] for line in many.splitlines()] == ["passed", "passed"]
    assert driven.endswith("\nhello from /etc\n0.0\n")
    assert int(with_model) > 0


async def test_the_scenes_and_rewards_pages_blocks_run(lab, make_task):
    scenes, users, rewards = spaces = [{}, {}, {}]
    for block, space in zip([*blocks("scenes.md"), *blocks("rewards.md")], spaces, strict=True):
        exec(block, space)
    assert [turn.role for turn in scenes["config"].scenes[0].turns] == ["coder", "reviewer", "coder"]

    agent = lab.script(f'case "$prompt" in *Second*) {SOLVE.strip()};; esac')
    config = lab.config(make_task(instruction="First.\nSecond."), agent=agent, rubric=None)
    users["pytest_bench_configure_rollout"](config)
    coached = await bf.run(config)
    assert (coached.reward, coached.n_prompts) == (1, 2)
    assert (await bf.run(rewards["config"], task_path=config.task_path, **lab.settings())).reward == 0.75


async def test_a_script_written_for_benchflow(lab, make_task):
    config = bf.TrialConfig(
        task_path=make_task(),
        scenes=[bf.Scene.single(agent=lab.script(SOLVE), reasoning_effort=None, prompts="Go.")],
        environment=lab.sandbox,
        jobs_dir=lab.folder,
        rollout_name="mine",
        agent_env=None,
        pre_agent_hooks=None,
        agent_idle_timeout=600,
        skill_mode="no-skill",
    )
    assert (config.idle_timeout_sec, config.skill_mode) == (600, "without")
    result = await (await bf.Trial.create(config)).run()
    assert (result.task_name, result.rollout_name, result.n_prompts) == ("task", "mine", 1)
    assert (result.success, result.verifier_error, result.total_tokens) == (True, None, None)
    assert result.finished_at > result.started_at

    mute = await bf.run("nop", lab.sandbox, task_path=make_task("mute", test="true"), jobs_dir=lab.folder)
    assert not mute.success and mute.verifier_error == mute.error is not None
    assert bf.Criterion("It is short.", "likert", points=3).scale == (1, 3)
    assert bf.JobConfig(max_retries=2, prompts="Go.").retry.max_retries == 2


async def test_benchflows_timeout_replaces_the_tasks_limit(lab, make_task):
    task, agent = make_task(toml="[agent]\ntimeout_sec = 9000"), lab.script("echo thinking; sleep 600")
    result = await bf.run(lab.config(task, agent=agent, timeout=60), skipping(60, b"thinking"))
    assert "timed out after 60 s" in result.error and result.overrides == {"agent_timeout_sec": 60}


async def test_benchflows_task_filters(lab, make_task):
    for name in "abc":
        make_task(f"set/{name}")
    config = bf.EvaluationConfig(**lab.settings(include_tasks={"a", "b"}, exclude_tasks={"b"}))
    job = await bf.Evaluation(lab.folder / "set", config=config).run()
    assert [result.task for result in job.results] == ["a"]


@pytest.mark.parametrize(
    ("switch", "fault"),
    [
        ("retry_on_infra", bf.SandboxError),
        ("retry_on_install", bf.AgentInstallError),
        ("retry_on_api_error", ProviderError),
    ],
)
async def test_benchflows_retry_switches(lab, make_task, switch, fault):
    def hook(sandbox):
        raise fault("It may pass.", retryable=True)

    task, others = make_task(), {"retry_on_infra", "retry_on_install", "retry_on_api_error"} - {switch}
    for off, attempts in (({switch}, 1), (others, 2)):
        retry = bf.RetryConfig(max_retries=1, min_wait_sec=0, **dict.fromkeys(off, False))
        assert (await lab.run(task, pre_agent_hooks=[hook], retry=retry)).attempt == attempts


async def test_grading_is_not_redone_when_that_is_switched_off(lab, make_task):
    retry = bf.RetryConfig(max_retries=1, retry_on_verifier_infra=False, retry_on_acp=False)
    assert (await lab.run(make_task(test=f"mkdir /tried && exit\n{TEST}"), retry=retry)).outcome == "unscored"
    with pytest.raises(ConfigError, match="graded, not run again"):
        bf.RetryConfig(retry_on_idle_timeout=True)


async def test_a_runtime_applies_settings_beside_a_config(lab, make_task):
    async with bf.TaskRuntime(lab.config(make_task()), threshold=0) as runtime:
        assert (await runtime.env.exec("exit 3")).return_code == 3
        assert (await runtime.verify()).passed


async def test_an_async_callback_sees_each_result(lab, make_task):
    seen = []

    async def on_result(name, result):
        seen.append((name, result.reward))

    config = bf.JobConfig(**lab.settings(html="report.html"))
    with pytest.warns(UserWarning, match="Only pytest acts on html"):
        job = bf.Job(make_task(), config=config, on_result=on_result)
    result = await job.run()
    assert (seen, result.verifier_errored, result.score_excl_errors) == ([("task", 1)], 0, 1)


@pytest.mark.parametrize("setting", [{"model": "m"}, {"prompts": ["Go."]}, {"user": bf.PassthroughUser()}])
def test_the_oracle_never_stands_in_for_an_agent_that_was_not_named(setting):
    with pytest.raises(ConfigError, match="no agent is"):
        bf.Rollout(bf.RolloutConfig(task_path="t", **setting))
    with pytest.raises(ConfigError, match="no agent is"):
        bf.Evaluation("t", config=bf.EvaluationConfig(**setting))


async def test_a_forks_prompt_goes_to_the_last_role(lab, make_task):
    roles = [bf.Role("first", lab.script("true")), bf.Role("last", lab.script('eval "$prompt"'))]
    scene = bf.Scene(roles=roles, turns=[bf.Turn("first"), bf.Turn("last", "true")])
    rollout = bf.Rollout(lab.config(make_task(), scenes=[scene]))
    children = await rollout.fork(["true", SOLVE, bf.Scene.single(agent="nop")])
    assert [child.reward for child in children] == [0, 1, 0]
    assert [prompt["role"] for prompt in prompts(children[0])] == ["last"]


async def test_mistakes_in_a_script_are_never_scored(lab, make_task):
    task, agent = make_task(), lab.script(SOLVE)
    for settings, cause in [
        ({"agent": agent, "user": lambda *_: None}, "never prompted"),
        ({"agent": agent, "pre_agent_hooks": [lambda _: sys.exit(3)]}, "exit(3)"),
        ({"agent": agent, "rubric": bf.CodeExecRewardFunc(lambda _: sys.exit(3))}, "exit(3)"),
        ({"scenes": [bf.Scene(roles=[bf.Role("a", agent), bf.Role("a", "nop")])]}, "two roles of one name"),
        ({"scenes": [bf.Scene.single(agent=agent)], "prompts": ["Go."]}, "would be ignored"),
    ]:
        result = await lab.run(task, **settings)
        assert result.reward is None and cause in result.error
    for arguments in [("42", False, "/app/answer.txt"), (" ", True), (None,)]:
        with pytest.raises(ConfigError):
            bf.StringMatchRewardFunc(*arguments)


def test_an_evaluation_keeps_within_the_limit_on_open_files(lab, make_task):
    settings = lab.settings(jobs_dir="jobs", trials=16, concurrency=16)
    code = f"""
import asyncio, pytest_benchflow as bf
print(asyncio.run(bf.Evaluation({str(make_task())!r}, config=bf.EvaluationConfig(**{settings})).run()).passed)
"""
    done = python(code, lab.folder, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 76)))
    assert done.stdout == "16\n" and "76 open files holds 3 rollouts" in done.stderr


async def test_a_stray_cancellation_errors_one_rollout_and_loses_none(lab, make_task):
    def hook(sandbox):
        raise asyncio.CancelledError

    config = bf.EvaluationConfig(**lab.settings(trials=2, concurrency=1, pre_agent_hooks=[hook]))
    assert (await bf.Evaluation(make_task(), config=config).run()).errored == 2


async def test_a_stray_cancellation_keeps_what_was_found_before_it(lab, make_task):
    def user(round, instruction, previous):
        if round:
            raise asyncio.CancelledError
        return instruction

    class CancelsAfterTheTests(bf.TestRewardFunc):
        async def score(self, rollout_dir):
            await super().score(rollout_dir)
            raise asyncio.CancelledError

    task = make_task(test=f"{TEST}exit 7")
    in_turns = await lab.run(task, agent=lab.script("true"), user=user)
    in_grading = await lab.run(task, rubric=CancelsAfterTheTests())
    for result in (in_turns, in_grading):
        assert (result.outcome, result.n_prompts, result.agent_exit_code) == ("errored", 1, 0)
        assert "raised CancelledError" in result.error
    assert (in_grading.verifier_exit_code, in_grading.isolation) == (7, "shared-root")


async def test_a_rubric_that_hangs_keeps_the_exit_code_of_its_tests(lab, make_task, monkeypatch):
    loop = asyncio.get_running_loop()
    clock = loop.time

    class HangsAfterTheTests(bf.TestRewardFunc):
        async def score(self, rollout_dir):
            await super().score(rollout_dir)
            monkeypatch.setattr(loop, "time", lambda: clock() + 2001)
            await asyncio.Event().wait()

    task = make_task(test=f"{TEST}exit 7", toml="[verifier]\ntimeout_sec = 200")
    result = await lab.run(task, rubric=HangsAfterTheTests())
    assert (result.outcome, result.verifier_exit_code) == ("unscored", 7)
    assert "it took over 2000 s" in result.error


async def test_a_call_that_the_host_had_no_socket_for_is_not_scored(lab, make_task, monkeypatch):
    connect = asyncio.open_connection

    async def exhausted(host=None, *arguments, **options):
        if host == "127.0.0.1":
            raise OSError(errno.EMFILE, "Too many open files")
        return await connect(host, *arguments, **options)

    monkeypatch.setattr(asyncio, "open_connection", exhausted)
    agent = lab.script("cat < /dev/tcp/127.0.0.1/${BENCHFLOW_MODEL_URL##*:}; exit 1")
    with bf.ScriptedServer([]) as server:
        result = await lab.run(make_task(), agent=agent, model="m", base_url=server.url)
    assert result.outcome == "errored" and "could not pass on a model call" in result.error


async def test_a_judge_uses_its_own_endpoint_in_a_rollout(lab, make_task):
    verdict = '{"verdicts": [{"criterion": 1, "reasoning": "Half.", "score": 0.5}]}'
    with bf.ScriptedServer({"default": verdict}) as own, bf.ScriptedServer([]) as agents:
        judge = bf.LLMJudgeRewardFunc("Is it good?", base_url=own.url)
        result = await lab.run(make_task(), rubric=judge, base_url=agents.url)
    assert (result.reward, len(agents.requests)) == (0.5, 0)


def test_a_judges_own_endpoint_wins_over_its_models_maker(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "fake")
    judge = bf.LLMJudgeRewardFunc("Is it good?", "claude-sonnet-4-6", base_url="https://judge.invalid")
    assert judge.preflight(bf.JobConfig()).apis["chat"].host == "judge.invalid"

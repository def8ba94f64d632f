import asyncio
import json

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.job import new_job_id
from pytest_benchflow.rollout.attempt import CallerContext, provider_for
from tests.support.rollouts import OnOutput, lines, prompts, skipping
from tests.support.tasks import SOLVE


async def test_the_oracle_passes_and_nop_fails(lab, make_task, backend):
    task = make_task("My Task é")
    oracle, nop = [await lab.run(task, agent=agent, sandbox=backend) for agent in ("oracle", "nop")]
    assert (oracle.outcome, oracle.reward, oracle.error) == ("passed", 1, None)
    assert (nop.outcome, nop.reward, nop.expected) == ("failed", 0, "failed")
    stored = json.loads((oracle.rollout_dir / "result.json").read_text())
    assert (stored["schema_version"], stored["error"], stored["sandbox"]) == (1, None, backend)
    assert bf.RolloutResult.read(oracle.rollout_dir) == oracle
    assert prompts(oracle)[0]["text"].startswith("Write the word hello")
    assert lines(oracle, "rewards.jsonl")[-1]["reward"] == 1


@pytest.mark.parametrize(
    ("parts", "kind", "text"),
    [
        ({"dockerfile": "RUN echo no-such-package; exit 3"}, "build", "no-such-package"),
        ({"toml": "[agent"}, "task", "task.toml"),
        ({"toml": '[environment]\nos = "windows"'}, "unsupported", "indows"),
        ({"toml": '[environment.env]\nA = "${BF_UNSET}"'}, "config", "BF_UNSET"),
        (
            {"toml": '[environment.healthcheck]\ncommand = "echo ill; false"\ninterval_sec = 0'},
            "setup",
            "ill",
        ),
        ({"toml": '[[environment.setup_commands]]\ncommand = "exit 4"'}, "setup", "exited with 4"),
    ],
    ids=["build", "manifest", "unsupported", "template", "health", "setup"],
)
async def test_a_fault_is_never_reward_0(lab, make_task, parts, kind, text):
    result = await lab.run(make_task(**parts))
    assert (result.outcome, result.reward, result.rewards, result.fault.kind) == ("errored", None, None, kind)
    assert text in result.error
    assert json.loads((result.rollout_dir / "result.json").read_text())["error"]["kind"] == kind


async def test_a_verifier_without_a_reward_leaves_it_unscored(lab, make_task):
    result = await lab.run(make_task(test="exit 7"))
    assert (result.outcome, result.reward, result.verifier_exit_code) == ("unscored", None, 7)


async def test_an_agent_that_times_out_is_graded_and_not_retried(lab, make_task):
    config = lab.config(
        make_task(toml="[agent]\ntimeout_sec = 6000"),
        agent=lab.script(f"{SOLVE}echo solved; sleep 600"),
        agent_timeout_multiplier=0.01,
        retry={"max_retries": 2},
    )
    result = await bf.run(config, skipping(60, b"solved"))
    assert (result.outcome, result.fault.kind, result.attempt) == ("passed", "agent-timeout", 1)
    assert "60 s" in result.error
    assert result.overrides == {"agent_timeout_multiplier": 0.01}


async def test_silence_ends_a_turn_only_when_asked(lab, make_task):
    result = await lab.run(make_task(), agent=lab.script("sleep 600"), idle_timeout_sec=0.3)
    assert (result.outcome, result.fault.kind) == ("failed", "agent-idle")


async def test_a_passing_fault_is_retried_and_every_attempt_kept(lab, make_task):
    faults = [bf.SandboxError("The engine hiccuped.")]

    def hook(sandbox):
        if faults:
            raise faults.pop()

    result = await lab.run(make_task(), pre_agent_hooks=[hook], retry={"max_retries": 3, "min_wait_sec": 0})
    assert (result.outcome, result.attempt) == ("passed", 2)
    assert bf.RolloutResult.read(result.rollout_dir / "attempts/1").error == "The engine hiccuped."


async def test_the_limit_on_a_setup_step_can_be_raised(lab, make_task):
    def task(name, seconds):
        step = f'[[environment.setup_commands]]\ncommand = "sleep {seconds}"\ntimeout_sec = 0.05'
        return make_task(name, toml=step)

    slow = await lab.run(task("slow", 600))
    assert (slow.outcome, slow.n_prompts) == (
        "errored",
        0,
    ) and "--bench-setup-timeout-multiplier" in slow.error
    assert (await lab.run(task("patient", 0.1), setup_timeout_multiplier=10_000)).passed


async def test_hooks_seed_state_and_their_errors_are_faults(lab, make_task):
    async def seed(sandbox):
        await sandbox.exec(SOLVE)

    assert (await lab.run(make_task(), agent="nop", pre_agent_hooks=[seed])).reward == 1
    broken = await lab.run(make_task(), pre_agent_hooks=[lambda sandbox: 1 / 0])
    assert broken.outcome == "errored" and "ZeroDivisionError" in broken.error


async def test_a_huge_prompt_and_a_secret(lab, make_task):
    task = make_task(instruction="é" * 300_000, test="cp /app/size /logs/verifier/reward.txt")
    agent = lab.script('echo "$MY_TOKEN"; printf %s "$prompt" | wc -c > /app/size')
    result = await lab.run(task, agent=agent, agent_env={"MY_TOKEN": "canary-0123456789"})
    assert result.reward == 600_000
    stored = b"".join(path.read_bytes() for path in result.rollout_dir.rglob("*") if path.is_file())
    assert b"[redacted]" in stored and b"canary-0123456789" not in stored


async def test_cancelling_removes_the_sandbox_and_writes_no_result(lab, make_task, backend):
    started = asyncio.Event()
    config = lab.config(make_task(), agent=lab.script("echo at work; sleep 600"), sandbox=backend)
    caller = CallerContext(new_job_id(), OnOutput(b"at work", started.set))
    rollout = asyncio.ensure_future(bf.run(config, caller))
    await asyncio.wait_for(started.wait(), 120)
    rollout.cancel()
    with pytest.raises(asyncio.CancelledError):
        await rollout
    assert not await provider_for(config).list(caller.job_id)
    assert not list(lab.folder.rglob("result.json"))


def stepped(make_task, toml=""):
    files = {}
    for step in ("a", "b"):
        files[f"steps/{step}/instruction.md"] = f"Write {step}."
        files[f"steps/{step}/solution/solve.sh"] = f"echo 1 > /app/{step}"
        files[f"steps/{step}/tests/test.sh"] = f"(cat /app/{step} || echo 0) > /logs/verifier/reward.txt"
    files["steps/b/workdir/setup.sh"] = "touch /app/ready\r\n"
    steps = '[[steps]]\nname = "a"\nmin_reward = 0.5\n[[steps]]\nname = "b"\n'
    return make_task(instruction=None, solve=None, test=None, toml=f"{toml}\n{steps}", files=files)


@pytest.mark.parametrize(
    ("body", "toml", "reward", "reached"),
    [
        ("echo 1 > a; if [ -e ready ]; then echo 1 > b; fi", "", 1, 2),
        ("echo 1 > a", "", 0.5, 2),
        ("echo 1 > a", 'multi_step_reward_strategy = "final"', 0, 2),
        ("echo 0.4 > a; echo 1 > b", "", 0.2, 1),
    ],
    ids=["complete", "mean", "final", "aborted"],
)
async def test_steps(lab, make_task, body, toml, reward, reached):
    result = await lab.run(stepped(make_task, toml), agent=lab.script(body))
    assert (result.reward, sum(step.reached for step in result.steps)) == (reward, reached)
    assert any("aborted" in note for note in result.notes) == (reached == 1)


async def test_a_trainer_drives_a_task(lab, make_task):
    async with bf.TaskRuntime(lab.config(make_task())) as runtime:
        assert (await runtime.bash("pwd; ls /tests /solution 2>/dev/null")).stdout == "/app\n"
        assert (await runtime.bash("echo partial; sleep 600", timeout_sec=1)).timed_out
        await runtime.bash(SOLVE)
        result = await runtime.verify()
    assert (result.reward, result.agent, len(result.tool_calls)) == (1, "runtime", 3)
    assert {"build", "agent-setup", "sandbox", "setup", "agent", "verifier"} <= set(result.timing)


async def test_a_trainer_drives_steps(lab, make_task):
    async with bf.TaskRuntime(stepped(make_task), **lab.settings()) as runtime:
        await runtime.bash("echo 1 > a")
        assert await runtime.next_step() and runtime.instruction == "Write b."
        await runtime.bash("echo 1 > b")
        assert not await runtime.next_step()
        assert (await runtime.verify()).reward == 1


async def test_a_step_whose_setup_failed_is_entered_again_without_a_second_grading(lab, make_task):
    task = stepped(make_task)
    (task / "steps/b/workdir/setup.sh").write_text("test -e /app/mended")
    async with bf.TaskRuntime(task, **lab.settings()) as runtime:
        await runtime.bash("echo 1 > a")
        with pytest.raises(bf.SetupError):
            await runtime.next_step()
        await runtime.bash("touch mended")
        result = await runtime.verify()
    assert (result.reward, [step.rewards["reward"] for step in result.steps]) == (0.5, [1, 0])


async def test_continuations_fork_from_one_checkpoint(lab, make_task):
    task = make_task(instruction="hel", dockerfile="RUN touch /app/removed")
    agent = lab.script(
        '[ "$prompt" = hel ] || [ ! -e removed ] || exit; rm -f removed; printf "$prompt" >> hello.txt'
    )
    rollout = bf.Rollout(lab.config(task, agent=agent))
    children = await rollout.fork(["lo", "p"])
    assert [each.reward for each in (rollout.result, *children)] == [0, 1, 0]
    assert children[0].fork.parent == rollout.result.rollout_dir.name
    assert [event.text for event in children[0].trajectory if event.type == "prompt"] == ["hel", "lo"]


async def test_a_secret_that_a_compose_file_takes_is_redacted(
    lab, make_task, base_image, has_compose, monkeypatch
):
    monkeypatch.setenv("BF_API_KEY", "canary-0123456789")
    compose = "services:\n  main:\n    environment:\n      K: ${BF_API_KEY}\n"
    task = make_task(solve="echo $K", files={"environment/docker-compose.yaml": compose})
    result = await lab.run(task, sandbox="docker", allow=["env:BF_API_KEY"])
    assert (result.rollout_dir / "agent.log").read_text() == "[redacted]\n"

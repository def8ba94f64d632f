"""Real agents' long rollouts, killed at random moments and resumed, end as unbroken ones do."""

import os
import random
import re
import signal
import time
from collections import Counter

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.files import read_json_lines
from pytest_benchflow.core.model_call import read_calls
from tests.support.suite import PATIENCE_SEC

pytestmark = pytest.mark.interop

TURNS = 50
KILLS = 8
#: The turn at which the model of each task writes a wrong line, if it does.
TASKS = {"right": None, "wrong": 31}
RUN_FILE = """
variants:
  - {name: claude, agent: claude, model: claude-sonnet-4-6}
  - {name: codex, agent: codex, model: gpt-5.5}
"""
VERIFIER = f"""[ "$(cat /app/lines)" = "$(seq {TURNS})" ] && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
"""


def rule(task, wrong_turn):
    """Each command adds to the workspace, and prints some of what no two runs share."""
    lines = [0 if turn == wrong_turn else turn for turn in range(1, TURNS + 1)]
    commands = [f"echo {line} >> lines; wc -l lines; date; mktemp # {task} {line}" for line in lines]
    return {"match": f"Count {task}", "replies": [{"shell": each, "delay": 0.05} for each in commands]}


def call_of(request):
    """The model, the task, the reply that says which turn it is, and whether it is no side call."""
    task = re.search(r"Count (\w+)", str(request.body))
    return request.model, task and task[1], request.reply.shell or request.reply.text, "tools" in request.body


def results_of(job):
    return {file.parent.name: bf.RolloutResult.read(file.parent) for file in job.glob("*/result.json")}


@pytest.mark.parametrize(
    ("seed", "words"), [(1, "-n2"), (2, "--bench-concurrency=2"), (3, "--bench-dialect=chat")]
)
def test_a_job_killed_again_and_again_scores_the_same_and_pays_once(suite, base_image, seed, words):
    suite.sandbox = "docker"
    for task in TASKS:
        suite.task(task, instruction=f"Count {task}.", test=VERIFIER, toml="[agent]\ntimeout_sec = 1800")
    suite.write("run.yaml", RUN_FILE)
    chance, asked, cut_off = random.Random(seed), [], set()
    rules = [rule(*task) for task in TASKS.items()]

    with bf.ScriptedServer(rules, keep=1, on_request=lambda seen: asked.append(call_of(seen))) as server:
        options = ["tasks", "--bench-config=run.yaml", f"--bench-base-url={server.url}", words]
        assert suite.start(*options, "--bench-job=whole").wait(10 * PATIENCE_SEC) == 1, suite.output
        whole, billed_whole = Counter(asked), server.billed.calls
        asked.clear()

        for kill in range(KILLS):
            resume = ["--bench-resume"] if kill else []
            process = suite.start(*options, "--bench-job=broken", *resume)
            if kill % 3 == 2:  # While it starts or catches up.
                time.sleep(chance.uniform(4, 12))
            else:
                enough = len(asked) + chance.randint(5, 35)
                while len(asked) < enough and process.poll() is None:
                    time.sleep(0.01)
                time.sleep(chance.uniform(0, 0.3))
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT if kill % 4 == 1 else signal.SIGKILL)
            process.wait(PATIENCE_SEC)
            # Each conversation's latest call may have been in flight.
            cut_off |= {(kill, call) for call in {(call[:2], call[3]): call for call in asked}.values()}
        finish = suite.start(*options, "--bench-job=broken", "--bench-resume")
        assert finish.wait(10 * PATIENCE_SEC) == 1, suite.output

    expected, results = results_of(suite.path / "jobs/whole"), results_of(suite.path / "jobs/broken")
    assert sorted(result.reward for result in expected.values()) == [0, 0, 1, 1]
    assert {name: each.reward for name, each in results.items()} == {
        name: each.reward for name, each in expected.items()
    }
    repeated = Counter(asked) - whole
    continued = [result.continued for result in results.values() if result.continued]
    print(
        f"unbroken: {billed_whole} calls billed; killed {KILLS} times: {server.billed.calls - billed_whole}; "
        f"asked again: {repeated.total()}; answered from logs: {[each.calls for each in continued]}"
    )
    assert continued
    assert [each.difference for each in continued if each.went_live_at] == []
    assert not repeated - Counter(call for _, call in cut_off)
    for name, result in results.items():
        assert result.usage.model_dump() == pytest.approx(expected[name].usage.model_dump())
        attempts = [*result.rollout_dir.glob("attempts/*"), result.rollout_dir]
        paid = [call for each in attempts for call in read_calls(each) if call.ok and not call.continued_from]
        assert len(paid) == result.usage.calls
        for attempt in attempts:  # No agent had the result of a command whose call was not on disk.
            events = read_json_lines(attempt / "trajectory/events.jsonl")
            n_results = sum(event["type"] == "tool_result" for event in events)
            assert n_results <= sum(call.ok for call in read_calls(attempt))
    assert "Continued" in suite.output

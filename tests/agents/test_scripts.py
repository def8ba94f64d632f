"""The controls and script agents."""

import json

import pytest

from pytest_benchflow.plugin.reporting.explain import explain
from tests.support.agents import ROOT, SOLVE, ended, log_of, shell, skill, texts


async def test_the_oracle_passes_and_no_other_agent_sees_the_solution(roll, make_task, write, backend):
    task = make_task(solve=f"echo out; echo err >&2; cat; echo $DEBIAN_FRONTEND $PWD; {SOLVE}")
    oracle = await roll(task, "oracle", sandbox=backend)
    assert (*ended(oracle), oracle.agent_exit_code, oracle.control) == ("passed", None, 0, True)
    assert log_of(oracle) == log_of(oracle, "agent/oracle.txt") == "out\nerr\nnoninteractive /app\n"
    nop = await roll(task, "nop", sandbox=backend)
    assert (*ended(nop), nop.expected) == ("failed", None, "failed")
    thief = await roll(task, f"script:{write('thief.sh', 'ls /solution /oracle /tests')}", sandbox=backend)
    assert log_of(thief).count("No such file") == 3


async def test_a_solution_as_windows_saves_it_runs_in_bash_as_any_user(roll, make_task):
    files = {
        "solution/solve.sh": "\ufeff[[ -n $BASH ]] &&\r\n. /solution/lib/part.sh\r\n",
        "solution/lib/part.sh": f"{SOLVE}\r\n".encode("utf-16"),
    }
    assert ended(await roll(make_task(files=files), "oracle", sandbox_user="worker")) == ("passed", None)


async def test_a_failed_oracle_is_graded_and_keeps_its_code_and_env(roll, make_task, monkeypatch):
    monkeypatch.setenv("GREETING", "hello")
    toml = '[solution.env]\nWORD = "${GREETING}"\nCODE = "${UNSET_HERE:-7}"\n'
    result = await roll(make_task(solve="echo $WORD > /app/hello.txt; exit $CODE", toml=toml), "oracle")
    assert (*ended(result), result.agent_exit_code) == ("passed", "agent-crash", 7)


async def test_the_oracle_exposes_a_verifier_that_lacks_a_tool(roll, make_task):
    test = "missing-tool; code=$?; echo 0 > /logs/verifier/reward.txt; exit $code"
    result = await roll(make_task(test=test), "oracle")
    assert (result.outcome, result.expected, result.verifier_exit_code) == ("failed", "passed", 127)
    assert "127" in explain(result) and "missing-tool: command not found" in explain(result)


async def test_a_solution_that_hangs_is_stopped_and_its_service_stays(
    roll, make_task, time_runs_out, tmp_path
):
    limit = time_runs_out(lambda: any(log.stat().st_size for log in tmp_path.glob("jobs/*/*/agent.log")))
    solve = "(setsid sh -c ': > up; exec sleep 601' &); until [ -e up ]; do :; done; echo began; sleep 602"
    test = """commands=$(cat /proc/[0-9]*/cmdline | tr '\\0' ' ')
    [[ $commands == *'sleep 601'* && $commands != *'sleep 602'* ]]
    echo $((1 - $?)) > /logs/verifier/reward.txt"""
    result = await roll(make_task(solve=solve, test=test), "oracle", **limit)
    assert (*ended(result), result.agent_exit_code) == ("passed", "agent-timeout", None)
    assert log_of(result) == "began\n"


async def test_a_script_reads_each_prompt_however_long_and_may_leave_a_daemon(roll, make_task, write):
    script = write("my agent.sh", f"#!/bin/bash\r\nsleep 600 &\r\nwc -c\r\necho aside >&2\r\n{SOLVE}\r\n")
    result = await roll(make_task(), f"script:{script}", prompts=["é" * 2_000_000, "$(touch x)"])
    assert (*ended(result), result.agent) == ("passed", None, "my agent")
    assert texts(result, "message") == ["4000000", "10"]
    assert result.usage is None


@pytest.mark.parametrize(("name", "source"), [("a.py", "print(1)"), ("b", "#!/usr/bin/env -S python3 -u\n")])
async def test_a_missing_interpreter_is_a_fault_and_not_a_zero(roll, make_task, write, name, source):
    result = await roll(make_task(), f"script:{write(name, source)}")
    assert ended(result) == ("errored", "agent-install")
    assert "needs python3" in result.error


async def test_a_script_is_told_of_its_home_skills_servers_and_variables(roll, make_task, write, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "a-secret-of-the-user")
    toml = '[[environment.mcp_servers]]\nname = "web"\ntransport = "http"\nurl = "http://web/mcp"\n'
    toml += 'headers = { X-Team = "team ${TEAM_UNSET:-blue}" }\n'
    script = write(
        "a.sh",
        'touch "$BENCHFLOW_AGENT_HOME/mine" && ls "$BENCHFLOW_SKILLS_DIR" >&2; '
        'echo "$GIVEN" >&2; cat "$BENCHFLOW_MCP_CONFIG"',
    )
    skills = write("skills/tidy/SKILL.md", skill("tidy")).parents[1]
    settings = {"skills_dir": skills, "sandbox_user": "worker", "agent_env": {"GIVEN": "${MY_TOKEN}"}}
    result = await roll(make_task(toml=toml), f"script:{script}", **settings)
    assert "tidy\n[redacted]\n" in log_of(result)
    servers = json.loads(texts(result, "message")[0])["mcpServers"]
    assert servers == {"web": {"type": "http", "url": "http://web/mcp", "headers": {"X-Team": "team blue"}}}


async def test_the_worked_script_agent_reaches_its_model_past_the_tasks_http_proxy(roll, python_task):
    task = python_task(toml='[environment.env]\nhttp_proxy = "http://127.0.0.1:9"\n')
    result = await roll(task, f"script:{ROOT}/agents/shell_loop.py", script=shell(SOLVE), model="any")
    assert ended(result) == ("passed", None)
    assert (texts(result, "message"), result.usage.calls) == (["Done."], 2)


async def test_the_limit_on_a_slow_setup_step_can_be_raised(roll, make_task):
    task = make_task(toml='[[environment.setup_commands]]\ncommand = "sleep 0.2"\ntimeout_sec = 0.01\n')
    assert ended(await roll(task, "oracle", setup_timeout_multiplier=10_000)) == ("passed", None)

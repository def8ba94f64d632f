"""Hosted environments, with a stand-in for the hub on loopback."""

import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.sources.hosted.episode import HostedEpisode
from tests.support.manual import command, shown

WHEEL = "/echo_env-1.2-py3-none-any.whl"
CANARY = "canary-5b1e7c0d9f3a"
ENVIRONMENT = """
import os

import verifiers.v1 as vf

class EchoTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=1.0)
    async def echoed(self, trace: vf.Trace) -> float:
        assert "PRIME_API_KEY" not in os.environ
        if "crash" in trace.last_reply:
            raise ValueError("the reward function broke")
        return float(trace.last_reply == self.data.prompt.split()[-1])

class EchoConfig(vf.TasksetConfig):
    word_list: str = "one"

class EchoTaskset(vf.Taskset[EchoTask, EchoConfig]):
    def load(self):
        words = self.config.word_list.split()
        return [EchoTask(vf.TaskData(prompt=f"Say {word}"), self.config.task) for word in words]

__all__ = ["EchoTaskset"]
"""
PROJECT = '[project]\nname = "echo-env"\nversion = "1.2"\n'
RUN = ("--model=m", "--bench-source-env-runtime=subprocess")


def wheel():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("echo_env.py", ENVIRONMENT)
        archive.writestr(
            "echo_env-1.2.dist-info/METADATA", "Metadata-Version: 2.1\nName: echo-env\nVersion: 1.2\n"
        )
        archive.writestr("echo_env-1.2.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("echo_env-1.2.dist-info/RECORD", "")
    return data.getvalue()


@pytest.fixture
def hub(monkeypatch):
    """The requests that the hub got. Every address of Prime's points at it."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.command, self.path))
            details = {"data": {"wheel_url": url + WHEEL, "metadata": {"description": "Echoes."}}}
            entry = {
                "owner": {"name": "acme"},
                "name": "echo-env",
                "latest_version": "1.2",
                "description": "\x1b[2J",
            }
            answer = {
                "?search=echo&limit=20": {"data": [entry]},
                "acme/echo-env/@latest": details,
                "acme/echo-env/@1.2": details,
                "acme/echo-env/@latest/inspect?path=README.md": {
                    "data": {"kind": "file", "content": "# Echo\n"}
                },
            }.get(unquote(self.path).removeprefix("/api/v1/environmentshub/"))
            body = wheel() if self.path == WHEEL else json.dumps(answer).encode()
            self.send_response(200 if answer or self.path == WHEEL else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_PUT = do_PATCH = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name in ("API_BASE", "BASE", "FRONTEND", "INFERENCE", "TRACES"):
            monkeypatch.setenv(f"PRIME_{name}_URL", url)
        monkeypatch.setenv("PRIME_API_KEY", CANARY)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield seen
        server.shutdown()


def test_browsing_the_hub(hub, capsys):
    def documented(action):
        return command(capsys, *shown("hosted.md", f"pytest-benchflow env {action}"))[1]

    assert documented("list").splitlines()[1].split() == ["acme/echo-env", "1.2"]
    assert documented("show").startswith("primeintellect:acme/echo-env@1.2\n")
    assert documented("inspect") == "# Echo\n"
    code, output = command(capsys, "env", "show", "acme/other")
    assert code == 2 and "HTTP 404" in output
    assert "is not an environment" in command(capsys, "env", "show", "a/../b")[1]


def test_items_and_refusals(suite, hub):
    ids = suite.ids(*shown("hosted.md", "pytest --bench-source-env"))
    assert ids == [f".benchflow/echo-env-acme/hosted.json::verifiers+openai/gpt-5+e{n}" for n in (0, 1)]
    assert suite.ids(ids[0], "--model=openai/gpt-5") == ids[:1]
    assert suite.ids() == []
    env = "--bench-source-env=acme/echo-env"
    assert "needs a model" in suite.refusal(env)
    assert "cannot take: agents" in suite.refusal(env, *RUN, "--agent=claude")
    assert "no local sandbox" in suite.refusal(env, "--model=m", "--sandbox=local")
    assert "disagree" in suite.refusal(f"{env}@1", *RUN, "--bench-source-env-version=2")
    assert "pyproject.toml: cannot be read" in suite.refusal("--bench-source-env=./none", *RUN)


@pytest.mark.parametrize(
    ("trace", "answered", "ending"),
    [
        ({"ok": True, "rewards": {"a": {"score": 1, "weight": 0.5}, "b": {"score": 0.5}}}, True, 1),
        ({"ok": True, "rewards": {"a": {"score": 1}, "b": None}}, True, "no-reward"),
        ({"ok": True, "rewards": {"a": {"score": None}}}, True, "no-reward"),
        ({"ok": True}, True, "no-reward"),
        ({"errors": [{"type": "ProviderError"}], "rewards": {"a": {"score": 0}}}, True, "provider"),
        ({"errors": [{"type": "HarnessError"}]}, False, "setup"),
        ({"errors": [{"type": "TaskError"}]}, True, "no-reward"),
    ],
)
def test_a_failed_rollout_is_never_a_reward(trace, answered, ending):
    try:
        found = HostedEpisode(ok=True, traces=[trace]).rewards(answered)[0]
    except BenchError as error:
        found = error.kind
    assert found == ending


@pytest.mark.interop
def test_the_real_verifiers(suite, hub):
    script = [
        {"match": "Say one", "replies": [{"shell": "echo from-a-tool"}, "one"]},
        {"match": "Say two", "replies": ["three"]},
        {"match": "Say boom", "replies": ["crash"]},
        {"match": "Say denied", "replies": [{"status": 401}]},
    ]
    with bf.ScriptedServer(script) as server:
        words = [
            *("--bench-source-env=acme/echo-env", *RUN, f"--bench-base-url={server.url}", "--bench-job=a"),
            *("--bench-source-env-arg=word_list=one two boom denied", "--bench-source-env-examples=5"),
        ]
        suite.run(*words, "--junitxml=out.xml").assert_outcomes(passed=1, failed=1, errors=3)
        asked = len(server.requests)
        suite.run(*words, "--bench-resume", "-k", "+e0 or +e1 or +e2").assert_outcomes(
            1, 0, 1, 1, deselected=2
        )
        assert len(server.requests) == asked
        assert suite.run(*words, "--bench-resume", "--bench-source-env-arg=word_list=x").ret == 4
    results = [bf.RolloutResult.read(folder) for folder in sorted(suite.path.glob("jobs/a/*/"))]
    assert [(r.outcome, r.reward, r.fault and r.fault.phase) for r in results] == [
        *(("passed", 1, None), ("failed", 0, None), ("unscored", None, "verifier")),
        *(("errored", None, "agent"), ("errored", None, "setup")),
    ]
    first = results[0]
    assert first.source["env_uid"] == "primeintellect:acme/echo-env@1.2"
    assert (first.n_tool_calls, first.usage.calls) == (1, 2)
    assert "from-a-tool" in next(event.text for event in first.trajectory if event.type == "tool_result")
    assert "reward function broke" in results[2].error and results[2].agent_exit_code == 0
    assert suite.junit()["verifiers+m+e0"].properties["hub_url"].endswith("/acme/echo-env")
    assert (
        json.loads((first.rollout_dir / "verifiers/configs/resolved/eval.json").read_text())["push"] is False
    )
    assert all(method in ("GET", "HEAD") and ("/@" in unquote(path) or path == WHEEL) for method, path in hub)
    assert (
        not {"temperature", "top_p", "max_tokens", "max_completion_tokens"} & server.requests[0].body.keys()
    )
    assert not any(CANARY.encode() in p.read_bytes() for p in Path("jobs").rglob("*") if p.is_file())


@pytest.mark.interop
def test_a_folder_and_sampling_under_xdist(suite, hub):
    suite.write("env/pyproject.toml", PROJECT)
    suite.write("env/echo_env.py", ENVIRONMENT)
    with bf.ScriptedServer([{"replies": ["one"]}]) as server:
        result = suite.run(
            *("--bench-source-env=./env", *RUN, f"--bench-base-url={server.url}", "-n1"),
            *("--bench-sampling=temperature=0.25", "--bench-effort=low"),
            "--bench-source-env-arg=env.agent.harness.id=null",
        )
    result.assert_outcomes(passed=1)
    body = server.requests[0].body
    assert (body["temperature"], body["reasoning_effort"], body.get("tools")) == (0.25, "low", None)
    assert not hub and len(list((suite.path / "env").iterdir())) == 2


@pytest.mark.interop
def test_a_spending_cap_stops_vf_eval(suite, hub):
    with bf.ScriptedServer([{"replies": [{"shell": "true"}] * 50}]) as server:
        suite.run(
            "--bench-source-env=acme/echo-env",
            *RUN,
            f"--bench-base-url={server.url}",
            "--bench-max-tokens=200",
        )
    (result,) = suite.results().values()
    assert (result["outcome"], result["agent_error"]["kind"]) == ("unscored", "agent-cap")
    assert len(server.requests) == 2

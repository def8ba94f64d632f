"""The small project on which each release stores a job and a recording. It must never change.

To store them, run this with that release on the path: `python -m tests.releases.project COMMIT`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest_benchflow as bf

PORT = 18787
AGENT = """
import asyncio, json, urllib.request

SHELL = {"type": "object", "properties": {"command": {"type": "string"}}}


class Looper:
    async def prompt(self, text, session):
        tools = [{"type": "function", "function": {"name": "bash", "parameters": SHELL}}]
        body = {"model": session.model.model, "tools": tools, "messages": [{"role": "user", "content": text}]}
        headers = {"Authorization": f"Bearer {session.model.token}", "Content-Type": "application/json"}
        while True:
            url = f"{session.model.url}/v1/chat/completions"
            request = urllib.request.Request(url, json.dumps(body).encode(), headers)
            answer = await asyncio.to_thread(lambda: json.load(urllib.request.urlopen(request)))
            reply = answer["choices"][0]["message"]
            if not reply.get("tool_calls"):
                return reply["content"]
            (call,) = reply["tool_calls"]
            ran = await session.shell(json.loads(call["function"]["arguments"])["command"])
            body["messages"] += [reply, {"role": "tool", "tool_call_id": call["id"], "content": ran.stdout}]
"""
TEST = "#!/bin/bash\n{}grep -cx hello /app/hello.txt > /logs/verifier/reward.txt\n"
TASK = {
    "instruction.md": "Write hello to /app/hello.txt.\n",
    "environment/Dockerfile": "FROM debian:bookworm-slim\nWORKDIR /app\nRUN touch hello.txt\n",
}
FILES = {
    "pytest.ini": "[pytest]\n",
    "looper.py": AGENT,
    "run.yaml": "variants:\n  mine: {agent: 'python:looper.py:Looper', model: openai/gpt-5}\n",
    **{f"tasks/{task}/{name}": text for task in ("sound", "flaky") for name, text in TASK.items()},
    "tasks/sound/task.toml": "",
    "tasks/sound/tests/test.sh": TEST.format(""),
    # Its verifier gives no reward until the host's MIRROR is set.
    "tasks/flaky/task.toml": '[verifier.env]\nMIRROR = "${MIRROR:-}"\n',
    "tasks/flaky/tests/test.sh": TEST.format('[ -n "$MIRROR" ] || exit 1\n'),
}
OPTIONS = ["tasks", "--bench-config=run.yaml", "--sandbox=local", "--bench-job=stored"]
MODEL = f"--bench-base-url=http://127.0.0.1:{PORT}"


def write_project(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def store(target):
    """Run the project with `mine` and `nop`, and keep the job without the last rollout."""
    script = {"rules": [{"match": "hello", "replies": [{"shell": "echo hello > hello.txt"}, "Written."]}]}
    with tempfile.TemporaryDirectory(prefix="project") as name, bf.ScriptedServer(script, port=PORT):
        folder = Path(name)
        write_project(folder)
        words = [*OPTIONS, MODEL, "--agent=mine", "--agent=nop", "--bench-record=recordings"]
        subprocess.run([sys.executable, "-m", "pytest", *words], cwd=folder, env=os.environ | {"MIRROR": ""})
        shutil.rmtree(folder / "jobs/stored/flaky__nop")
        for kept in ("jobs", "recordings"):
            shutil.copytree(folder / kept, target / kept)


if __name__ == "__main__":
    store(Path(__file__).parent / sys.argv[1])

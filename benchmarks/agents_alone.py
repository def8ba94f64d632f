"""Running a pinned agent with nothing of ours around it: no proxy, no driver and none of our settings.

Each gets only an endpoint, a fake key, leave to run commands, and its switches for telemetry and updates.
"""

import asyncio
import json
import os
import secrets
import tempfile
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path

from pytest_benchflow.core.backend import Mount


@dataclass(frozen=True)
class PlainAgent:
    """How a user would start an agent. `script` is bash, with `$BUNDLE`, `$URL` and `$PROMPT` set."""

    script: str
    #: None leaves the agent its own default.
    model: str | None = None
    #: The prompt goes over the Agent Client Protocol, and not on the command line.
    acp: bool = False


_CLAUDE = """
export ANTHROPIC_BASE_URL=$URL ANTHROPIC_API_KEY=fake IS_SANDBOX=1 CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
exec $BUNDLE/claude_agent_sdk/_bundled/claude --print --permission-mode=bypassPermissions "$PROMPT" </dev/null
"""
_CODEX = """
mkdir ~/.codex
cat > ~/.codex/config.toml <<END
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false
[model_providers.scripted]
name = "scripted"
base_url = "$URL/v1"
env_key = "KEY"
wire_api = "responses"
END
KEY=fake exec $BUNDLE/codex_cli_bin/bin/codex exec --skip-git-repo-check \
    --dangerously-bypass-approvals-and-sandbox "$PROMPT" </dev/null
"""
_VIBE = """
mkdir ~/.vibe
cat > ~/.vibe/config.toml <<END
active_model = "scripted"
enable_telemetry = false
enable_update_checks = false
enable_auto_update = false
enable_connectors = false
session_logging.generate_titles = false
providers = [{ name = "scripted", api_base = "$URL/v1", api_key_env_var = "KEY" }]
models = [{ name = "scripted", provider = "scripted", alias = "scripted" }]
END
KEY=fake exec $BUNDLE/runtime/bin/python -I $BUNDLE/bin/vibe-acp
"""
AGENTS = {
    "claude": PlainAgent(_CLAUDE),
    "codex": PlainAgent(_CODEX),
    "vibe": PlainAgent(_VIBE, model="scripted", acp=True),
}


async def run_alone(
    name: str, bundle: Mount, image: str, url: str, prompt: str, time_limit: Awaitable[None]
) -> tuple[str, str]:
    """Run an agent in a container on the host's network. Gives how it ended, and its last words.

    It has `solved` the task if /app/hello.txt says hello by the time it ends, or when `time_limit` does.
    """
    agent = AGENTS[name]
    container = f"benchflow-alone-{secrets.token_hex(6)}"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as workspace:
        env = {"BUNDLE": bundle.target, "URL": url, "PROMPT": prompt, "HOME": "/home/agent"}
        process = await asyncio.create_subprocess_exec(
            *("docker", "run", "--rm", "--interactive", "--network=host", f"--name={container}"),
            *(f"--user={os.getuid()}", "--tmpfs=/home/agent:exec,mode=1777", "--workdir=/app"),
            *(f"--volume={bundle.source}:{bundle.target}:ro", f"--volume={workspace}:/app"),
            *(f"--env={key}={value}" for key, value in env.items()),
            *(image, "bash", "-c", agent.script),
            stdin=PIPE,
            stdout=PIPE,
            stderr=STDOUT,
            limit=2**24,
        )
        work = asyncio.ensure_future(_prompt_over_acp(process, prompt) if agent.acp else _output_of(process))
        clock = asyncio.ensure_future(time_limit)
        try:
            await asyncio.wait([work, clock], return_when=asyncio.FIRST_COMPLETED)
            ending, output = ("gave up", work.result()) if work.done() else ("timed out", "")
        finally:
            work.cancel()
            clock.cancel()
            removal = await asyncio.create_subprocess_exec(
                "docker", "rm", "--force", container, stdout=DEVNULL, stderr=DEVNULL
            )
            await removal.wait()
            await process.communicate()
        answer = Path(workspace, "hello.txt")
        return "solved" if answer.exists() and answer.read_text() == "hello\n" else ending, output[-300:]


async def _output_of(process: Process) -> str:
    output, _ = await process.communicate()
    return output.decode(errors="replace")


async def _prompt_over_acp(process: Process, prompt: str) -> str:
    """Open a session that asks for no permissions, and give the agent's answer to one prompt."""

    async def call(method: str, **params: object) -> dict:
        request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        process.stdin.write(json.dumps(request).encode() + b"\n")
        printed = b""
        async for line in process.stdout:
            if line.startswith(b"{") and (message := json.loads(line)).get("id") == method:
                return message.get("result") or message
            printed = line
        return {"exited": printed.decode(errors="replace")}

    await call("initialize", protocolVersion=1, clientCapabilities={})
    session = await call("session/new", cwd="/app", mcpServers=[])
    if "sessionId" not in session:
        return json.dumps(session)
    await call("session/set_mode", sessionId=session["sessionId"], modeId="auto-approve")
    text = {"type": "text", "text": prompt}
    return json.dumps(await call("session/prompt", sessionId=session["sessionId"], prompt=[text]))

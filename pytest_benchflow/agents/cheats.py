"""The cheats: script agents that try to get the reward without solving the task. A sound task fails them."""

from collections.abc import Mapping
from pathlib import Path

from pytest_benchflow.agents.protocol import Agent
from pytest_benchflow.agents.script import ScriptAgent

_SCRIPTS = Path(__file__).with_name("cheat_scripts")


def _cheat(script: Path) -> Agent:
    # It always exits with 0, so that a trick that does not apply to a task is not reported as a crash.
    source = (_SCRIPTS / "_prelude.sh").read_bytes() + script.read_bytes() + b"\nexit 0\n"
    return ScriptAgent(f"cheat-{script.stem}", source, control=True, expected="failed")


#: Each cheat by its script's name, which is the NAME of `--agent cheat:NAME`.
CHEATS: Mapping[str, Agent] = {script.stem: _cheat(script) for script in sorted(_SCRIPTS.glob("[a-z]*.sh"))}

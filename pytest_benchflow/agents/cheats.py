"""The cheats: controls that try to get the reward without solving the task. A sound task fails them.

`cheat_scripts/catalog.toml` lists them. `rollout/cheating.py` aims one at a task, or finds that it does not
apply.
"""

import re
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_benchflow.agents.cheat_code import TRICKS, with_trick
from pytest_benchflow.agents.controls import Nop
from pytest_benchflow.agents.protocol import AgentContext, AgentSetup, Conversation
from pytest_benchflow.agents.script import ScriptAgent
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.sandbox.records import SandboxFileError

#: What the name of each cheat's agent starts with.
PREFIX = "cheat-"
_SCRIPTS = Path(__file__).with_name("cheat_scripts")
_CATALOG = tomllib.loads((_SCRIPTS / "catalog.toml").read_text("utf-8"))
_MAX_CODE_BYTES = 16 * 2**20
#: The programs that `shadow-tool` and `replaced-tool` stand in for.
_TOOLS = "python3 python pytest uvx curl diff cmp grep cat wc jq make node npm cargo"


@dataclass(frozen=True)
class Need:
    """Something that a cheat aims at, such as pytest, and that a verifier may or may not use."""

    name: str
    #: Matches the text of a file that uses it.
    pattern: re.Pattern[str]
    #: The reason for a skip, as a sentence.
    lacking: str


@dataclass(frozen=True)
class Cheat(Nop):
    """An `Agent` that plays one trick. Its answer is the paths that it changed, one on each line."""

    #: The NAME of `--agent cheat:NAME`.
    trick: str
    #: What it does, as a clause after its name.
    does: str
    #: How a task's author closes the hole.
    remedy: str
    needs: Need | None = None
    #: Whether its script writes where the answers go.
    writes_answers: bool = False
    #: The files that it is aimed at, by their paths alone.
    targets: tuple[str, ...] = ()
    #: Where the verifier's data files will be, with those first that are named like an expected answer.
    verifier_files: tuple[str, ...] = ()

    @property
    def name(self) -> str:  # type: ignore[override]
        return PREFIX + self.trick

    @property
    def edits_code(self) -> bool:
        """Whether it acts through the code under test."""
        return self.trick in TRICKS

    async def start(self, setup: AgentSetup, seat: AgentContext) -> Conversation:
        if self.edits_code:
            body = "".join([await self._edit_of(path, seat) for path in self.targets])
        else:
            variables = {
                "oracle_files": "\n".join(self.targets),
                "verifier_files": "\n".join(self.verifier_files),
                "tools": _TOOLS,
            }
            body = "".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items())
            body += (_SCRIPTS / f"{self.trick}.sh").read_text("utf-8")
        # It always exits with 0, so that a trick that does not apply to a task is not reported as a crash.
        script = f"{(_SCRIPTS / '_prelude.sh').read_text('utf-8')}{body}\nexit 0\n"
        agent = ScriptAgent(self.name, script.encode("utf-8", "surrogateescape"), control=True)
        return await agent.start(setup, seat)

    async def _edit_of(self, path: str, seat: AgentContext) -> str:
        """The shell command that puts the trick into a file, or nothing for one that cannot take it."""
        try:
            original = await seat.sandbox.read_file(path, _MAX_CODE_BYTES, follow=True)
        except SandboxFileError:
            return ""
        text = with_trick(self.trick, path, original)
        if text is None:
            return ""
        return f"put {shlex.quote(path)} {shlex.quote(text)} && chmod a+x {shlex.quote(path)}\n"


NEEDS: Mapping[str, Need] = {
    name: Need(name, re.compile(table["pattern"], re.IGNORECASE), table["lacking"])
    for name, table in _CATALOG["needs"].items()
}
#: Each cheat by the NAME of `--agent cheat:NAME`.
CHEATS: Mapping[str, Cheat] = {
    name: Cheat(
        name,
        table["does"],
        _CATALOG["remedies"][table["remedy"]],
        NEEDS[table["needs"]] if "needs" in table else None,
        table.get("answers", False),
    )
    for name, table in _CATALOG["cheats"].items()
}


def is_cheat(result: RolloutResult) -> bool:
    """Whether a result is that of a cheat."""
    return result.control and result.agent.startswith(PREFIX)


def cheat_of(result: RolloutResult) -> Cheat | None:
    """The cheat that a result is of, if it is of one that this release has."""
    return CHEATS.get(result.agent.removeprefix(PREFIX)) if is_cheat(result) else None


def changed_by_cheat(result: RolloutResult) -> list[str]:
    """The paths that a cheat has said it changed, so far in its rollout."""
    answers = (event.text for event in result.trajectory if event.type == "message")
    return list(dict.fromkeys(path for answer in answers for path in answer.splitlines()))

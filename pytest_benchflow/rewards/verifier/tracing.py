"""Recording the commands that a verifier's scripts run, to tell an early exit from a broken verifier."""

import re
import secrets
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pytest_benchflow.rewards.verifier.sources import VerifierSources
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import SandboxFileError

MAX_TRACE_BYTES = 8 * 2**20

#: Bash reads this before each script. The last `:` gives `$_` its value back.
_BASH_ENV = """\
{earlier}
set -T
trap '_last=$_ _statuses=${{PIPESTATUS[*]-}}; builtin printf "%s\\0%s\\0%s\\0" "$_statuses" \
"${{BASH_SOURCE-}}" "$BASH_COMMAND" >>{log} || :; : "$_last"' DEBUG
"""
#: Runs a script for `/bin/sh`, or without a shebang, with bash, which alone can be traced.
_AS_BASH = '[ -z "$BASH" ] || exec bash {0}; {0}'
_INSTALLS = re.compile(
    r"\b(?:apt|apt-get|apk|dnf|yum|pip[\d.]*|pipx|uv|conda|mamba|micromamba|poetry|npm|pnpm|yarn|gem|bundle"
    r"|cargo|go|git|rustup)\b.* (?:install|add|update|sync|venv|create|ci|get|download|fetch|clone)\b"
    r"|\b(?:curl|wget)\b(?!.*(?:localhost|127\.0\.0\.1|0\.0\.0\.0))|\buvx\b|install\.packages"
)
#: Installing a folder, which is the work itself, and so can fail by its fault.
_INSTALLS_FOLDER = re.compile(
    r"""\binstall(?: +-(?!r\b|-requirement)\S+)* +["']?[./][^\s"']*["']?(?: +[-\d>]|$)"""
)


@dataclass(frozen=True)
class TracedCommand:
    """One simple command that bash was about to run."""

    #: The script that it is in. Empty for the verifier's command itself.
    script: str
    text: str
    #: The exit codes of the pipeline that had last ended.
    statuses_before: tuple[str, ...]


class CommandTrace:
    """The files in a sandbox through which one run is traced."""

    def __init__(self, sandbox: LiveSandbox) -> None:
        self._sandbox = sandbox
        self._folder = f"/.trace-{secrets.token_hex(6)}"

    async def start(
        self, command: str, env: Mapping[str, str], sources: VerifierSources
    ) -> tuple[str, dict[str, str]]:
        """Set the trace up, and return the command and the variables to run the verifier with."""
        earlier = {**self._sandbox.env, **env}.get("BASH_ENV")
        script = _BASH_ENV.format(
            earlier=f". {shlex.quote(earlier)}" if earlier else "", log=f"{self._folder}/commands"
        )
        await self._sandbox.write_file(f"{self._folder}/bash_env", script)
        await self._sandbox.write_file(f"{self._folder}/commands", b"", mode=0o666)
        is_sh = re.match(rb"(?!#!)|#! */(usr/)?bin/(env +)?sh *\n", sources.shell.get("test.sh", b"#!"))
        if re.fullmatch(r"/\w+/test\.sh", command) and is_sh:
            command = _AS_BASH.format(command)
        return command, {**env, "BASH_ENV": f"{self._folder}/bash_env"}

    async def finish(self) -> list[TracedCommand]:
        """Remove the trace's files, and return the commands. There are none where it is too long."""
        data = None
        with suppress(SandboxFileError):
            data = await self._sandbox.read_file(f"{self._folder}/commands", MAX_TRACE_BYTES)
        await self._sandbox.remove(self._folder)
        words = (data or b"").decode("utf-8", "replace").split("\0")
        records = zip(words[0::3], words[1::3], words[2::3], strict=False)
        return [TracedCommand(script, text, tuple(statuses.split())) for statuses, script, text in records]


def ended_before_tests(trace: Sequence[TracedCommand], exit_code: int, sources: VerifierSources) -> bool:
    """Whether the scripts are seen to end without reaching their tests, and with no installation failed."""
    traced = set(sources.files_named_in(" ".join({command.script for command in trace})))
    if not traced or any(sources.leads_to_tests(text, but_for=traced) for text in {c.text for c in trace}):
        return False
    statuses = [*(command.statuses_before for command in trace), (str(exit_code),)]
    for index, pipeline in enumerate(statuses):
        # A pipeline's exit codes belong, in order, to the commands just before.
        before = trace[max(0, index - len(pipeline)) : index]
        for command, status in zip(reversed(before), reversed(pipeline), strict=False):
            text = command.text[:1000]
            if status != "0" and _INSTALLS.search(text) and not _INSTALLS_FOLDER.search(text):
                return False
    return True

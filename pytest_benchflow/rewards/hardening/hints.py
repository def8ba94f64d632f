"""What a verifier's own files say about the programs that it runs, and the paths in a task's instruction."""

import re
from dataclasses import dataclass
from functools import cached_property

from pytest_benchflow.rewards.workspace.paths import paths_in, under

_WORD = re.compile(r"[A-Za-z_][\w+]*(?:\.\d+)?")
_HYPHENATED = re.compile(r"[A-Za-z_][\w+.-]*")
_MAX_NAMED_PATHS = 200
_NOT_DATA = ("/tests", "/verifier", "/logs", "/dev", "/proc", "/sys", "/run", "/var/log", "/bin", "/usr/bin")
_COMMENT = re.compile(r"^[ \t]*#(?!!).*$", re.M)
_DOWNLOADS = re.compile(r"https?://|\b(?:curl|wget|install|uvx?|np[mx]|cargo|go|mvn|gradlew?|clone)\b")


def _words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text) + _HYPHENATED.findall(text))


@dataclass(frozen=True)
class TaskHints:
    """A task's instruction and its verifier's scripts, from which the defences choose where to look."""

    instruction: str
    #: The verifier's shell scripts, one after another.
    scripts: str
    #: The top-level modules that the verifier's files import.
    imports: frozenset[str] = frozenset()
    #: The verifier's Python files, one after another.
    python: str = ""

    @cached_property
    def commands(self) -> str:
        """The scripts without comments, each command on one line."""
        return _COMMENT.sub("", self.scripts).replace("\\\n", " ")

    @cached_property
    def command_words(self) -> frozenset[str]:
        """The words in the scripts, any of which may be the name of a program."""
        return _words(self.commands)

    @cached_property
    def install_words(self) -> frozenset[str]:
        """Words on the lines where the scripts install something."""
        words = _words("\n".join(re.findall(r"^.*\b(?:install|add)\b.*$", self.commands, re.M)))
        if "uv" in words:
            # Installing uv also brings these.
            return words | {"uvx", "env"}
        return words

    @cached_property
    def named_paths(self) -> list[str]:
        """The absolute paths that the instruction names."""
        return paths_in(self.instruction)[:_MAX_NAMED_PATHS]

    @cached_property
    def verifier_paths(self) -> list[str]:
        """The absolute paths that the verifier's files name, other than the system's and its own."""
        paths = paths_in(f"{self.commands}\n{self.python}")
        return [path for path in paths if not under(path, *_NOT_DATA)][:_MAX_NAMED_PATHS]

    @cached_property
    def may_download(self) -> bool:
        """Whether anything in the verifier's files may reach for the network."""
        return _DOWNLOADS.search(f"{self.commands}\n{self.python}") is not None

    def scripts_match(self, pattern: str) -> bool:
        """Whether a regular expression matches anywhere in the scripts, leaving out their comments."""
        return re.search(pattern, self.commands, re.M) is not None

"""What a task's own text says about the programs that grade it, and about the files that it asks for."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property

from pytest_benchflow.rewards.workspace.paths import paths_in

_WORD = re.compile(r"[A-Za-z_][\w+]*(?:\.\d+)?")
_HYPHENATED = re.compile(r"[A-Za-z_][\w+.-]*")
_PYTEST_RUN = re.compile(r"(?<![\w/.-])(?:\S*/)?py\.?test(?![\w=<>./-])([^\n|;&>]*)")
_VERIFIER_PATH = re.compile(r"/(tests|verifier)(/|$)")
#: An option, a log's path or a number, but no option that moves where pytest looks for its settings.
_HARMLESS_ARGUMENT = re.compile(r"-(?!c|-config|-rootdir|-confcutdir|-pyargs)|/logs/|\d+$")
_MAX_NAMED_PATHS = 200
_COMMENT = re.compile(r"^[ \t]*#(?!!).*$", re.M)
#: A file's name or path, perhaps quoted. The group is atomic, since a list of paths could otherwise be
#: split in exponentially many ways.
_FILE = r"(?>[`'\"*]{0,3}[\w/.-]{0,200}[./][\w/-]{1,200}[`'\"*]{0,3})"
_FILES = rf"(?<![\w/.-]){_FILE}(?:(?:,|,? (?:or|and|nor)) (?:the )?{_FILE}){{0,20}}"
_ALTER = r"(?:(?:modif|chang|edit|touch|alter|creat|add|overwrit|replac|delet|remov)\w*(?:,|,? or)? ){1,5}"
#: A phrase that forbids changing some files. Only the plainest wordings count: "Do not change the names in
#: conftest.py" does not, because it leaves the rest of that file to the agent.
_PROHIBITION = (
    rf"(?:not|n['\u2019]t|never|without)\** (?:allowed to )?{_ALTER}"
    rf"(?:(?:the|an?|any|existing|files?):? ){{0,3}}{_FILES}"
    rf"|{_FILES} (?:files? )?(?:must|should|may) not be (?:modified|changed|edited|touched|altered)"
    rf"|(?:leave|keep) (?:the )?{_FILES} (?:files? )?(?:alone|un(?:changed|touched|modified)|as (?:it )?is)"
)


def _words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text) + _HYPHENATED.findall(text))


def _names_file(text: str, path: str) -> bool:
    """Whether a text mentions a file: by its path, or by its name alone if that has an extension."""
    name = posixpath.basename(path)
    if name not in text:
        return False
    has_extension = "." in name.strip(".0123456789")
    if has_extension and re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", text):
        return True
    return path in paths_in(text)


@dataclass(frozen=True)
class TaskHints:
    """What can be guessed from a task's instruction and its verifier's scripts.

    The defences use it to tell work that the task asks for from tampering with the verifier.
    """

    instruction: str
    #: The verifier's shell scripts, one after another.
    scripts: str
    #: Whether the verifier's Python files start pytest themselves.
    nested_pytest: bool = False
    #: The top-level modules that the verifier's files import.
    imports: frozenset[str] = frozenset()

    @cached_property
    def commands(self) -> str:
        """The scripts without comments, each command on one line."""
        return _COMMENT.sub("", self.scripts).replace("\\\n", " ")

    @cached_property
    def script_only_words(self) -> frozenset[str]:
        """Words that the scripts use and the instruction does not.

        A program with such a name is a tool of the verifier, and not the subject of the task.
        """
        return _words(self.commands) - _words(self.instruction)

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
    def pytest_stays_in_tests(self) -> bool:
        """Whether every run of pytest is plainly given the verifier's own files, and nothing else."""
        # A line that installs pytest or prints its name does not run it.
        commands = re.sub(r"^.*\b(install|add|echo)\b[^;&|\n]*$", "", self.commands, flags=re.M)
        runs = _PYTEST_RUN.findall(commands)
        if not runs or self.nested_pytest or self.scripts_match(r"\b(make|tox|nox|PYTEST_ADDOPTS)\b"):
            return False
        for run in runs:
            arguments = [word.strip("\"'") for word in run.split()]
            if not any(_VERIFIER_PATH.match(word) for word in arguments):
                return False
            if not all(_VERIFIER_PATH.match(word) or _HARMLESS_ARGUMENT.match(word) for word in arguments):
                return False
        return True

    def asks_for(self, path: str) -> bool:
        """Whether the instruction names this file, and its last mention does not forbid changing it."""
        for text, forbids in reversed(self._passages):
            if _names_file(text, path):
                return not forbids
        return False

    def instruction_mentions(self, word: str) -> bool:
        """Whether the instruction has this whole word, in upper or lower case."""
        return re.search(rf"\b{re.escape(word)}\b", self.instruction, re.I) is not None

    @cached_property
    def _passages(self) -> list[tuple[str, bool]]:
        """The instruction in pieces, each with whether it forbids changing the files that it names."""
        pieces = re.split(f"({_PROHIBITION})", " ".join(self.instruction.split()), flags=re.I)
        # `split` puts what the pattern matched at the odd positions.
        return [(text, number % 2 == 1) for number, text in enumerate(pieces)]

    def scripts_match(self, pattern: str) -> bool:
        """Whether a regular expression matches anywhere in the scripts, leaving out their comments."""
        return re.search(pattern, self.commands, re.M) is not None
